"""`--plot FILE`: rates over sizes, and the matrix of copies between cards."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from baregpu.core.errors import Error
from baregpu.core.units import format_bytes

FORMATS = (".png", ".svg", ".pdf")
PANELS_ACROSS = 3
PANEL_INCHES = (5.5, 4.2)

Rows = Sequence[Mapping[str, Any]]


class Plot:
    """Made before measuring, so that a bad path or a missing extra loses no results."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        if self._path.suffix.lower() not in FORMATS:
            raise Error(f"cannot plot to {path!r}; end the name with {' or '.join(FORMATS)}")
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise Error("--plot needs matplotlib; install baregpu's extra `plot`") from None
        is_new = not self._path.exists()
        self._path.open("ab").close()
        if is_new:
            self._path.unlink()
        self._figure = Figure(layout="constrained")

    def save(self, title: str, curves: Mapping[str, Rows], columns: Mapping[str, str], matrix: Rows = ()) -> None:
        """A panel for each entry of `curves`, with a line for each of the `columns`, which have labels."""
        count = len(curves) + bool(matrix)
        across, down = min(count, PANELS_ACROSS), math.ceil(count / PANELS_ACROSS)
        self._figure.set_size_inches(across * PANEL_INCHES[0], down * PANEL_INCHES[1])
        self._figure.suptitle(title)
        for number, (name, rows) in enumerate(curves.items(), 1):
            _draw_curves(self._figure.add_subplot(down, across, number), name, rows, columns)
        if matrix:
            _draw_matrix(self._figure.add_subplot(down, across, count), matrix)
        self._figure.savefig(self._path)


def _draw_curves(axes: Any, title: str, rows: Rows, columns: Mapping[str, str]) -> None:
    sizes = [row["bytes"] for row in rows]
    for column, label in columns.items():
        axes.plot(sizes, [row[column] for row in rows], marker="o", label=label)
    axes.set(title=title, xscale="log", ylabel="GB/s", ylim=(0, None))
    axes.set_xticks(sizes, [format_bytes(size).replace(".0", "") for size in sizes], rotation=45)
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()


def _draw_matrix(axes: Any, pairs: Rows) -> None:
    names = list(dict.fromkeys(pair["from"] for pair in pairs))
    rates = [[math.nan] * len(names) for _ in names]
    for pair in pairs:
        row, column = names.index(pair["from"]), names.index(pair["to"])
        rates[row][column] = pair["gb_per_s"]
        axes.text(column, row, f"{pair['gb_per_s']:.1f}{'' if pair['direct'] else '*'}", ha="center", va="center")
    axes.imshow(rates, cmap="Blues", vmin=0, vmax=1.6 * max(pair["gb_per_s"] for pair in pairs))
    axes.set(title="Card to card, GB/s (* through the host)", xlabel="to", ylabel="from")
    axes.set_xticks(range(len(names)), names)
    axes.set_yticks(range(len(names)), names)
