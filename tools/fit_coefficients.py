"""Writes compiler/tile/maths/coefficients.py: `python -m tools.fit_coefficients`. Needs mpmath.

Each polynomial is a least-squares fit at Chebyshev nodes, weighted by its effect on the function's relative error.
It has the fewest terms that meet its tolerance. Coefficients are rounded one at a time, and the rest fitted again.
"""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from mpmath import mp

OUTPUT = Path(__file__).parent.parent / "baregpu/compiler/tile/maths/coefficients.py"
PRECISION = {32: 24, 64: 53}
WORKING_BITS = 400
NODES = 80
TWO_OVER_PI_BITS = 1216
ERF_SATURATES = {32: 4, 64: 6}


class Fit(NamedTuple):
    name: str
    meaning: str
    start: float
    stop: float
    target: Callable[[Any], Any]
    weight: Callable[[Any], Any]
    spare_bits: int = 3
    """The tolerance is this many bits below half a unit in the last place."""


def odd_tail(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def fits(bits: int) -> list[Fit]:
    atanh_tail, quarter_turn = odd_tail(mp.atanh), 0.795**2  # a little over pi/4: the quotient may round either way
    return [
        Fit("EXP", "exp(r) = 1 + r + r^2 P(r)", -0.35, 0.35, lambda r: (mp.expm1(r) - r) / r**2, abs),
        Fit("LOG", "2 atanh(s) = 2s + s^3 P(s^2)", 0, 0.0295, lambda z: 2 * atanh_tail(z), lambda z: z / 2),
        Fit(
            "LONG_LOG",
            "2 atanh(s) = 2s + 2s^3 / 3 + s^5 P(s^2)",
            0,
            0.0295,
            lambda z: 2 * (atanh_tail(z) - mp.mpf(1) / 3) / z,
            lambda z: z * z / 2,
            13,
        ),
        Fit("SIN", "sin(r) = r + r^3 P(r^2)", 0, quarter_turn, odd_tail(mp.sin), abs),
        Fit(
            "COS",
            "cos(r) = 1 - r^2 / 2 + r^4 P(r^2)",
            0,
            quarter_turn,
            lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2,
            lambda z: z * z,
        ),
        Fit("ASIN", "asin(x) = x + x^3 P(x^2), up to 1/2", 0, 0.25, odd_tail(mp.asin), abs),
        Fit("ATAN", "atan(x) = x + x^3 P(x^2), up to 1", 0, 1, odd_tail(mp.atan), abs),
        Fit("SINH", "sinh(x) = x + x^3 P(x^2), up to 1", 0, 1, odd_tail(mp.sinh), abs),
        Fit("ERF", "erf(x) = x + x P(x^2), up to 1", 0, 1, lambda z: z * odd_tail(mp.erf)(z), lambda _: 1),
        Fit(
            "LOG_ERFC",
            "erf(1 + t) = 1 - exp(P(t)), until it rounds to 1",
            0,
            ERF_SATURATES[bits] - 1,
            lambda t: mp.log(mp.erfc(1 + t)),
            lambda t: mp.erfc(1 + t),
        ),
    ]


def rounded(value: Any, bits: int) -> float:
    with mp.workprec(PRECISION[bits]):
        return float(+value)


def solve(columns: list[list[Any]], wanted: list[Any]) -> Any:
    products = mp.matrix([[mp.fdot(a, b) for b in columns] for a in columns])
    return mp.lu_solve(products, [mp.fdot(column, wanted) for column in columns])


def polynomial(fit: Fit, bits: int) -> list[float]:
    nodes = [fit.start + (fit.stop - fit.start) * (1 + mp.cos(mp.pi * (n + 0.5) / NODES)) / 2 for n in range(NODES)]
    weights = [fit.weight(x) for x in nodes]
    wanted = [weight * fit.target(x) for x, weight in zip(nodes, weights, strict=True)]
    columns: list[list[Any]] = []
    for power in itertools.count():
        columns.append([weight * x**power for x, weight in zip(nodes, weights, strict=True)])
        solution = solve(columns, wanted)
        errors = (mp.fdot(row, solution) - value for *row, value in zip(*columns, wanted, strict=True))
        if max(map(abs, errors)) < 2.0 ** -(PRECISION[bits] + fit.spare_bits):
            break
    coefficients = []
    for power, column in enumerate(columns):
        coefficients.append(rounded(solve(columns[power:], wanted)[0], bits))
        wanted = [value - coefficients[-1] * term for value, term in zip(wanted, column, strict=True)]
    return coefficients


def parts(value: Any, count: int, bits: int) -> list[float]:
    found: list[float] = []
    for _ in range(count):
        found.append(rounded(value - mp.fsum(found), bits))
    return found


def table(name: str, meaning: str, rows: dict[int, list[float]]) -> str:
    lines = [f"{name} = {{  # {meaning}"]
    for bits, row in rows.items():
        groups = [", ".join(map(repr, row[start : start + 4])) for start in range(0, len(row), 4)]
        lines += [f"    {bits}: (", *(f"        {group}," for group in groups), "    ),"]
    return "\n".join([*lines, "}"])


def main() -> None:
    mp.prec = WORKING_BITS
    text = ['"""Written by tools/fit_coefficients.py. Keyed by width; lowest power, or largest part, first."""', ""]
    text.append("# fmt: off")
    for single, double in zip(fits(32), fits(64), strict=True):
        text.append(table(single.name, single.meaning, {32: polynomial(single, 32), 64: polynomial(double, 64)}))
    for name, meaning, value, count in [
        ("HALF_PI", "pi / 2", mp.pi / 2, 3),
        ("LN2", "log(2)", mp.ln2, 2),
        ("LOG2_E", "1 / log(2)", 1 / mp.ln2, 2),
        ("LOG10_E", "1 / log(10)", 1 / mp.ln10, 2),
        ("TWO_THIRDS", "2 / 3", mp.mpf(2) / 3, 2),
    ]:
        text.append(table(name, f"{meaning}, as a sum", {bits: parts(value, count, bits) for bits in PRECISION}))
    with mp.workprec(TWO_OVER_PI_BITS + WORKING_BITS):
        digits = f"{int(mp.ldexp(2 / mp.pi, TWO_OVER_PI_BITS)):x}"
    text.append(f"ERF_SATURATES = {ERF_SATURATES}")
    text.append("TWO_OVER_PI = (  # its hexadecimal digits after the point")
    text += [f'    "{digits[start : start + 80]}"' for start in range(0, len(digits), 80)]
    OUTPUT.write_text("\n".join([*text, ")", "# fmt: on", ""]))


if __name__ == "__main__":
    main()
