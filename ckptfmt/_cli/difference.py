"""What `diff` found as lines of text, with what matters most at the top."""

import re
from collections.abc import Iterator, Sequence

from ckptfmt._checks.diff import Changed, Differing, DiffReport, Ranked
from ckptfmt._checks.movement import Part
from ckptfmt._checks.name_ranges import fold
from ckptfmt._cli.tables import table
from ckptfmt._model.report import counted

_TITLES: dict[Part, str] = {
    "weight": "weights",
    "buffer": "buffers",
    "slot": "optimizer slots",
    "state": "other tensors",
}
_MOST_ROWS = 10
_MOST_MINOR_ROWS = 3
# Repeated layers share a row while their changes are within this factor of the largest.
_ALIKE = 2
# Unlike the 1 of "norm1", which tells two kinds of layer apart.
_LAYER_NUMBER = re.compile(r"(?<![A-Za-z0-9])[0-9]+")


def lines(report: DiffReport, *, everything: bool) -> Iterator[str]:
    """Yield the number of differences, the weights by their change, and then the rest."""
    found = [*report.removed, *report.added, *report.reshaped, *report.changed, *report.values]
    yield "equal" if report.equal else counted(len(found), "difference")
    yield from _ranking(report, "weight", everything)
    others = list(_other_rows(report, everything))
    if others and any(item.part == "weight" for item in report.ranking):
        yield "names, shapes and values:"
    yield from table(others, fit=False)
    for part in ("buffer", "slot", "state"):
        yield from _ranking(report, part, everything)


def percent(ratio: float) -> str:
    """Spell a relative change: "0.25%" or "140%", and a large one as a factor, like "38x"."""
    return f"{100 * ratio:.3g}%" if ratio < 9.995 else f"{ratio:.3g}x"


def _ranking(report: DiffReport, part: Part, everything: bool) -> Iterator[str]:
    pairs = zip(report.ranking, report.changed, strict=True)
    tensors = [(ranked, changed) for ranked, changed in pairs if ranked.part == part]
    if not tensors:
        return
    yield f"{_TITLES[part]}, by relative change:"
    groups = [[pair] for pair in tensors] if everything else _alike_layers(tensors)
    most = len(groups) if everything else _MOST_ROWS if part == "weight" else _MOST_MINOR_ROWS
    yield from table([_group_cells(group) for group in groups[:most]], fit=False)
    if hidden := sum(map(len, groups[most:])):
        yield f"  {_more(hidden)}"


def _alike_layers(tensors: list[tuple[Ranked, Changed]]) -> list[list[tuple[Ranked, Changed]]]:
    """Group ranked tensors that differ only in a layer's number, and have changed about as much.

    The first stands alone, so that the answer to "which layer?" is always one name.
    """
    groups = [tensors[:1]]
    open_groups: dict[tuple[str, bool], list[tuple[Ranked, Changed]]] = {}
    for ranked, changed in tensors[1:]:
        key = (_LAYER_NUMBER.sub("0", ranked.name), ranked.non_finite > 0)
        group = open_groups.get(key)
        if group is None or (
            not ranked.non_finite and ranked.relative * _ALIKE < group[0][0].relative
        ):
            group = open_groups[key] = []
            groups.append(group)
        group.append((ranked, changed))
    return groups


def _group_cells(group: list[tuple[Ranked, Changed]]) -> tuple[str, ...]:
    first, *others = fold(dict.fromkeys(ranked.name for ranked, _ in group))
    name = f"{first} and others like it" if others else first
    size = sum(changed.size for _, changed in group)
    if non_finite := sum(ranked.non_finite for ranked, _ in group):
        return name, "not finite", f"{non_finite:,} of {size:,} turned NaN or infinite"
    lowest, highest = percent(group[-1][0].relative), percent(group[0][0].relative)
    errors = [changed.max_error for _, changed in group if changed.max_error is not None]
    error = f"by up to {max(errors):.3g}" if len(errors) == len(group) else "not finite before"
    count = sum(changed.count for _, changed in group)
    change = highest if lowest == highest else f"{lowest} to {highest}"
    return name, change, f"{count:,} of {size:,}, {error}"


def _other_rows(report: DiffReport, everything: bool) -> Iterator[tuple[str, ...]]:
    # A run's counters and random state always differ, and are not to push a setting out of sight.
    values = sorted(report.values, key=lambda value: "config" not in value.name)
    for verb, details in (
        ("removed", dict.fromkeys(report.removed, "")),
        ("added", dict.fromkeys(report.added, "")),
        ("reshaped", _both_sides(report.reshaped)),
        ("differs", _both_sides(values)),
    ):
        rows = list((details if everything else fold(details)).items())
        most = len(rows) if everything else _MOST_ROWS
        yield from ((verb, name, detail) for name, detail in rows[:most])
        if rows[most:]:
            yield verb, _more(len(rows) - most), ""


def _both_sides(items: Sequence[Differing]) -> dict[str, str]:
    return {item.name: f"{item.a} -> {item.b}" for item in items}


def _more(count: int) -> str:
    return f"and {count:,} more, which --all lists"
