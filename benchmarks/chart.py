"""The ratios as an SVG chart: a line for each job, on a logarithmic axis."""

from collections.abc import Iterable, Iterator
from html import escape
from math import log

from benchmarks.results import Result

_WIDTH, _LEFT, _RIGHT, _TOP, _LINE = 900, 280, 860, 56, 54
_LABEL_SIZE, _LABEL_CHARACTER = 10, 6
_TICKS = (0.125, 0.25, 0.5, 1, 2, 4, 8, 16)
_BLUE, _GREY = "#1769aa", "#777"


def svg(results: Iterable[Result]) -> str:
    shown = [result for result in results if result.target and not result.is_growth]
    bottom = _TOP + _LINE * len(shown)
    height = bottom + 48
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="12" fill="#222">',
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
        *_legend(),
        *_axis(bottom),
    ]
    for number, result in enumerate(shown):
        parts += _line(result, _TOP + _LINE * number + _LINE // 2 - 5)
    return "\n".join([*parts, "</svg>\n"])


def _legend() -> Iterator[str]:
    marks = {
        "ckptfmt": lambda x: _dot(x, 30, _BLUE),
        "others": lambda x: _ring(x, 30),
    }
    for x, (label, mark) in zip((6, 96), marks.items(), strict=True):
        yield mark(_LEFT + x)
        yield _text(_LEFT + x + 12, 34, label, "start")


def _axis(bottom: int) -> Iterator[str]:
    for tick in _TICKS:
        yield _stroke(_x(tick), _TOP, _x(tick), bottom, "#999" if tick == 1 else "#e8e8e8")
        yield _text(_x(tick), bottom + 16, f"{tick:g}")
    yield _text((_LEFT + _RIGHT) / 2, bottom + 36, "time over the baseline's; left is faster")


def _line(result: Result, y: int) -> Iterator[str]:
    low, high = result.spread
    yield _text(_LEFT - 34, y - 2, result.job, "end")
    yield _text(_LEFT - 34, y + 13, f"against {result.baseline}", "end", _GREY)
    yield _stroke(_LEFT, y, _RIGHT, y, "#e8e8e8")
    yield from _peers(result, y)
    yield _stroke(_x(low), y, _x(high), y, _BLUE, 2)
    yield _dot(_x(result.ratio()), y, _BLUE)
    yield _text(_x(result.ratio()), y - 10, f"{result.ratio():.2f}", colour=_BLUE)


def _peers(result: Result, y: int) -> Iterator[str]:
    """A name goes on the first of two lines that has room for it, or is left to the table."""
    ends = {y + 18: 0.0, y + 28: 0.0}
    for name in sorted(result.peers, key=result.ratio):
        ratio = result.ratio(name)
        label = name if _TICKS[0] <= ratio <= _TICKS[-1] else f"{name} {ratio:.2g}"
        x, half = _x(ratio), len(label) * _LABEL_CHARACTER / 2
        yield _ring(x, y)
        if line := next((line for line, end in ends.items() if end < x - half), None):
            ends[line] = x + half
            yield f'<g font-size="{_LABEL_SIZE}">{_text(x, line, label, colour=_GREY)}</g>'


def _x(ratio: float) -> float:
    part = log(ratio / _TICKS[0]) / log(_TICKS[-1] / _TICKS[0])
    return _LEFT + (_RIGHT - _LEFT) * min(max(part, 0), 1)


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>'


def _stroke(x1: float, y1: float, x2: float, y2: float, colour: str, width: int = 1) -> str:
    ends = f'x1="{x1:.1f}" y1="{y1}" x2="{x2:.1f}" y2="{y2}"'
    return f'<line {ends} stroke="{colour}" stroke-width="{width}"/>'


def _dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y}" r="5" fill="{colour}"/>'


def _ring(x: float, y: float) -> str:
    return f'<circle cx="{x:.1f}" cy="{y}" r="3.5" fill="white" stroke="{_GREY}"/>'
