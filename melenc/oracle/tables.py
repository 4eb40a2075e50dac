"""The tables of a report, which the terminal and the page share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .errors import Error, Tolerance
from .ranges import Range

if TYPE_CHECKING:
    from .report import TapResult

Table = list[list[str]]  # the first row is the header


def error_tables(taps: Sequence["TapResult"]) -> dict[str, Table]:
    header = ["relative", "limit", "median frame", "limit", "SNR dB", "largest", "worst frame", ""]
    cumulative = [[tap.name, *_cells(tap.cumulative, tap.cumulative_tolerance)] for tap in taps]
    local = [[tap.name, *_cells(tap.local, tap.local_tolerance)] for tap in taps]
    return {"cumulative": [["cumulative error", *header], *cumulative], "local": [["local error", *header], *local]}


def _cells(error: Error, tolerance: Tolerance) -> list[str]:
    figures = error.relative, tolerance.relative, error.median_frame, tolerance.median_frame
    time = "" if error.worst_time is None else f" ({error.worst_time:.2f} s)"
    return [
        *(f"{figure:.1e}" for figure in figures),
        f"{error.snr_db:.1f}",
        f"{error.largest_difference:.2g}",
        f"{error.worst_frame}{time}",
        "ok" if tolerance.used_by(error) <= 1 else "OVER",
    ]


def range_table(ranges: Sequence[Range]) -> Table:
    def times(headroom: float | None) -> str:
        return "" if headroom is None else f"{headroom:.0f}x" if headroom >= 10 else f"{headroom:.2g}x"

    rows = [
        [r.name, f"{r.minimum:.4g}", f"{r.maximum:.4g}", times(r.headroom), times(r.square_headroom)] for r in ranges
    ]
    return [["reference range", "minimum", "maximum", "fp16 headroom", "of its square"], *rows]


def as_text(table: Table) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = ("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table)
    return "\n".join(line.rstrip() for line in lines)
