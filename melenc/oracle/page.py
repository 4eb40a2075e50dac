"""A report as one HTML page, with inline SVG and no scripts."""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from .errors import Error, Tolerance
from .tables import Table, error_tables, range_table

if TYPE_CHECKING:
    from .report import Report

Series = list[tuple[str, Error, Tolerance]]

WIDTH, LEFT, RIGHT = 960, 150, 20
PLOT_HEIGHT, ROW_HEIGHT, TIME_BINS, MOST_LABELS = 220, 15, 150, 40
FIGURES = {"relative": ("relative error", "#1f6fb2"), "median_frame": ("median frame", "#b8700a")}
# A frame's error over the limit for the median frame: the upper end of each band, and its colour.
BANDS = {
    0.25: "#eef4f9",
    0.5: "#d3e4f1",
    1: "#a9cbe4",
    3: "#f6d98a",
    10: "#ee9b4d",
    100: "#cf3f2c",
    math.inf: "#67102a",
}
INTRODUCTIONS = {
    "local": "Against the reference restarted from the backend's previous tap: this is where a fault arises.",
    "cumulative": "Against the reference from the mel: this is how far it spreads.",
}
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c232b; background: #fff; max-width: 960px; margin: 2em auto;
       padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.3em } h2 { font-size: 1.15em; margin: 2em 0 0 }
svg { width: 100%; display: block; margin: .8em 0 } text { font-size: 12px; fill: #4a5561 }
.pass, .fail, .warning { padding: .6em 1em; border-left: 5px solid; margin: .6em 0 }
.pass { background: #e7f5ea; border-color: #2c8745; font-weight: 600 }
.fail { background: #fcebe8; border-color: #cf3f2c; font-weight: 600 }
.warning { background: #fdf6e2; border-color: #d9a514 }
.table { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .15em .6em; text-align: right; white-space: nowrap; border-bottom: 1px solid #e3e7eb }
th:first-child, td:first-child { text-align: left } .over { color: #b3301f; font-weight: 600 }
"""


def render(report: "Report", title: str) -> str:
    parts = [f"<h1>{escape(title)}</h1>", _note("pass" if report.ok else "fail", report.verdict)]
    parts += (_note("warning", warning) for warning in report.warnings)
    for kind, introduction in INTRODUCTIONS.items():
        series = [(tap.name, getattr(tap, kind), getattr(tap, f"{kind}_tolerance")) for tap in report.taps]
        parts += f"<h2>{kind.title()} error</h2><p>{escape(introduction)}</p>", _by_layer(series)
        parts += _by_time(series, report.seconds), _table(error_tables(report.taps)[kind])
    parts += "<h2>Range and fp16 headroom</h2>", _table(range_table(report.ranges))
    if report.ignored:
        parts.append(f"<h2>Ignored keys</h2><p>{escape(', '.join(map(repr, report.ignored)))}</p>")
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    body = "\n".join(parts)
    return (
        f'<!doctype html>\n<html lang="en">{head}<title>{escape(title)}</title><style>{STYLE}</style>\n{body}</html>\n'
    )


def _note(kind: str, text: str) -> str:
    return f'<p class="{kind}">{escape(text)}</p>'


def _table(table: Table) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        inner = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)
        return f'<tr class="over">{inner}</tr>' if cells[-1] == "OVER" else f"<tr>{inner}</tr>"

    return f'<div class="table"><table>{row(table[0], "th")}{"".join(row(r, "td") for r in table[1:])}</table></div>'


def _svg(label: str, height: float, shapes: Sequence[str]) -> str:
    return f'<svg role="img" aria-label="{label}" viewBox="0 0 {WIDTH} {height}">{"".join(shapes)}</svg>'


def _text(x: float, y: float, text: str, anchor: str = "start", turn: int = 0) -> str:
    place = f"translate({x:.1f} {y:.1f}) rotate({turn})"
    return f'<text transform="{place}" text-anchor="{anchor}">{escape(text)}</text>'


def _line(points: Sequence[tuple[float, float]], colour: str, dashed: bool = False) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-dasharray="{"5 4" if dashed else "none"}"/>'


def _shortened(name: str) -> str:
    return name if len(name) <= 24 else f"…{name[-23:]}"


def _by_layer(series: Series) -> str:
    """Error by tap on a logarithmic axis, under its dashed limit. What is off the scale sits at its edge."""
    figures = [getattr(item, figure) for _, *items in series for item in items for figure in FIGURES]
    decades = [math.log10(figure) for figure in figures if 1e-10 < figure < 1e3] or [0]
    low, high = math.floor(min(decades)), math.floor(max(decades)) + 1
    top, step = 30, (WIDTH - LEFT - RIGHT) / len(series)
    xs = [LEFT + (index + 0.5) * step for index in range(len(series))]

    def y(value: float) -> float:
        decade = math.log10(min(max(value, 10.0**low), 10.0**high)) if math.isfinite(value) else high
        return top + PLOT_HEIGHT * (high - decade) / (high - low)

    shapes: list[str] = []
    for decade in range(low, high + 1):
        level = y(10.0**decade)
        shapes += (
            _line([(LEFT, level), (WIDTH - RIGHT, level)], "#e3e7eb"),
            _text(LEFT - 8, level + 4, f"1e{decade}", "end"),
        )
    for index, (figure, (label, colour)) in enumerate(FIGURES.items()):
        for x, text, dashed in (LEFT + 270 * index, label, False), (LEFT + 270 * index + 130, "its limit", True):
            shapes += _line([(x, 10), (x + 24, 10)], colour, dashed), _text(x + 30, 14, text)
        shapes += _curve(series, xs, step, figure, colour, y)
    every = -(-len(series) // MOST_LABELS)
    labels = [(x, _shortened(name)) for x, (name, *_) in zip(xs, series, strict=True)][::every]
    shapes += (_text(x + 4, top + PLOT_HEIGHT + 14, name, "end", -45) for x, name in labels)
    return _svg("error by layer", top + PLOT_HEIGHT + 24 + 5 * max(len(name) for _, name in labels), shapes)


def _curve(
    series: Series, xs: list[float], step: float, figure: str, colour: str, y: Callable[[float], float]
) -> Iterator[str]:
    points = [
        (x, name, getattr(error, figure), getattr(limit, figure))
        for x, (name, error, limit) in zip(xs, series, strict=True)
    ]
    yield _line([(x + side * step, y(limit)) for x, _, _, limit in points for side in (-0.5, 0.5)], colour, True)
    yield _line([(x, y(error)) for x, _, error, _ in points], colour)
    for x, name, error, limit in points:
        look = f'r="3" fill="{colour}"' if error <= limit else f'r="5" fill="#cf3f2c" stroke="{colour}"'
        tip = f"<title>{escape(name)}: {error:.1e}, limit {limit:.1e}</title>"
        yield f'<circle cx="{x:.1f}" cy="{y(error):.1f}" {look}>{tip}</circle>'


def _by_time(series: Series, seconds: float) -> str:
    """A row for each tap. A cell shows the worst of its frames."""
    top, width, colours = 30, WIDTH - LEFT - RIGHT, list(BANDS.values())
    shapes = [_text(LEFT - 8, 14, "frame error / limit", "end")]
    for index, (end, colour) in enumerate(BANDS.items()):
        x = LEFT + 90 * index
        shapes.append(f'<rect x="{x}" y="3" width="14" height="14" fill="{colour}"/>')
        shapes.append(_text(x + 20, 14, f"≤ {end}" if math.isfinite(end) else "more"))
    for row, (name, error, tolerance) in enumerate(series):
        y = top + row * ROW_HEIGHT
        worst = np.array([part.max() for part in np.array_split(error.by_frame, min(TIME_BINS, len(error.by_frame)))])
        bands = np.searchsorted(np.array(list(BANDS)[:-1]) * tolerance.median_frame, worst)
        shapes.append(_text(LEFT - 8, y + ROW_HEIGHT - 4, _shortened(name), "end"))
        starts = np.flatnonzero(np.diff(bands, prepend=-1))
        for start, end in zip(starts, [*starts[1:], len(bands)], strict=True):
            first, last = start / len(bands), end / len(bands)
            tip = f"{escape(name)}, {first * seconds:.1f} to {last * seconds:.1f} s: up to {worst[start:end].max():.1e}"
            box = (
                f'x="{LEFT + first * width:.1f}" y="{y}" width="{(last - first) * width:.1f}" height="{ROW_HEIGHT - 1}"'
            )
            shapes.append(
                f'<rect {box} fill="{colours[bands[start]]}" shape-rendering="crispEdges"><title>{tip}</title></rect>'
            )
    bottom = top + len(series) * ROW_HEIGHT + 16
    shapes += (_text(LEFT + width * tick / 6, bottom, f"{seconds * tick / 6:.3g} s", "middle") for tick in range(7))
    return _svg("error by layer and time", bottom + 6, shapes)
