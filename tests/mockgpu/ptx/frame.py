"""A case is a few lines of PTX, rows of inputs for its threads, and what each thread must give."""

import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

BLOCK = 64
MAX_ROWS = 256
INPUTS, OUTPUTS = "abcd", "xy"
VERSIONS = {"sm_86": "7.8", "sm_89": "7.8", "sm_90": "8.1", "sm_120": "8.7"}


class Case(NamedTuple):
    """The code reads %a to %d and %t, its thread's index in the block, and writes %x and %y.

    `widths` gives their bits, outputs first, as in "32 1 = 32 32". An expected value is a number, a function that
    judges one, or None where PTX defines none.
    """

    name: str
    code: str
    widths: str
    rows: list[tuple[int, ...]]
    expect: Callable  # From all rows to all results
    since: int = 86
    preamble: str = ""  # For the module's top level


def each(opcode, widths, columns, function, operands=None, since=86):
    """A case in which threads do not meet. They get combinations of the columns' values."""
    outputs, inputs = (len(side.split()) for side in widths.split("="))
    text = operands or ", ".join(f"%{name}" for name in OUTPUTS[:outputs] + INPUTS[:inputs])
    code = opcode if ";" in opcode else f"{opcode} {text};"
    return Case(code, code, widths, combinations(columns), lambda rows: [function(*row) for row in rows], since)


def words_of(text):
    return text.split()


def combinations(columns):
    if np.prod([len(column) for column in columns]) > MAX_ROWS:
        choose = random.Random(0).choice
        return [tuple(map(choose, columns)) for _ in range(MAX_ROWS)]
    rows = list(itertools.product(*columns))
    return list(itertools.islice(itertools.cycle(rows), -(-len(rows) // BLOCK) * BLOCK))


def module(cases, chip):
    """The kernel of case N is `caseN(results, inputs)`."""
    head = f".version {VERSIONS[chip]}\n.target {chip}\n.address_size 64\n"
    return head + "".join(case.preamble + _kernel(f"case{number}", case) for number, case in enumerate(cases))


def inputs_of(case):
    return np.array([[value % 2**64 for value in (*row, 0, 0, 0)[:4]] for row in case.rows], np.uint64)


def differences(case, results):
    """A line about the first few wrong results, or nothing. `results` has two 64-bit words for each row."""
    widths = [int(bits) for bits in case.widths.split("=")[0].split()]
    wrong = []
    for row, expected, found in zip(case.rows, case.expect(case.rows), results.tolist(), strict=True):
        wanted = expected if isinstance(expected, tuple) else (expected,)
        for want, got, bits in zip(wanted, found[: len(widths)], widths, strict=True):
            if want is not None and not (want(got) if callable(want) else int(want) % 2**bits == got):
                told = want.__doc__ if callable(want) else hex(int(want) % 2**bits)
                wrong.append(f"({', '.join(map(hex, row))}) gave {got:#x}, not {told}")
    return [f"{case.name} [{len(wrong)} wrong]: {'; '.join(list(dict.fromkeys(wrong))[:4])}"] if wrong else []


def _kernel(name, case):
    outputs, inputs = ([int(bits) for bits in side.split()] for side in case.widths.split("="))
    registers = [*zip(OUTPUTS, outputs, strict=False), *zip(INPUTS, inputs, strict=False)]
    declarations = [f".reg {'.pred' if bits == 1 else f'.b{bits}'} %{register};" for register, bits in registers]
    loads = [
        f"ld.global.b{bits} %{register}, [%in+{8 * n}];"
        if bits > 1
        else f"ld.global.b32 %word, [%in+{8 * n}]; setp.ne.b32 %{register}, %word, 0;"
        for n, (register, bits) in enumerate(zip(INPUTS, inputs, strict=False))
    ]
    stores = [
        f"st.global.b{bits} [%out+{8 * n}], %{register};"
        if bits > 1
        else f"selp.b32 %word, 1, 0, %{register}; st.global.b32 [%out+{8 * n}], %word;"
        for n, (register, bits) in enumerate(zip(OUTPUTS, outputs, strict=False))
    ]
    return "\n".join(
        [
            f".visible .entry {name}(.param .u64 results, .param .u64 inputs) {{",
            ".reg .b64 %out, %in; .reg .b32 %t, %word;",
            *declarations,
            "ld.param.u64 %out, [results]; ld.param.u64 %in, [inputs];",
            f"mov.u32 %t, %tid.x; mov.u32 %word, %ctaid.x; mad.lo.u32 %word, %word, {BLOCK}, %t;",
            "mad.wide.u32 %out, %word, 16, %out; mad.wide.u32 %in, %word, 32, %in;",
            *loads,
            f"{{\n{case.code}\n}}",
            *stores,
            "ret;\n}\n",
        ]
    )
