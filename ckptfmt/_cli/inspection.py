"""What `inspect` shows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import ceil, prod
from typing import Any

from ckptfmt._cli import terminal, tree
from ckptfmt._cli.tables import BYTE_UNITS, abbreviated, table, wrapped
from ckptfmt._model.flat import slot_name
from ckptfmt._model.report import counted
from ckptfmt._optimizers.order import how_to_bind

# A part of what `inspect --json` prints.
Facts = Mapping[str, Any]

_MOST_ROWS = 20


def lines(facts: Facts, *, everything: bool) -> Iterator[str]:
    """Yield the text for a checkpoint's summary. With `everything`, nothing is folded or cut."""
    yield from wrapped(_headline(facts))
    if "fingerprint" in facts:
        yield f"fingerprint {facts['fingerprint']}"
    yield ""
    yield from table(list(_totals_by_role(facts)), right={1, 2, 3})
    yield ""
    if "stats" in facts:
        yield from _statistics(facts["stats"])
    elif facts["weights"]:
        rows = tree.rows(facts["weights"], everything=everything, unicode=terminal.has_unicode())
        cells = [
            (row.label, row.form, abbreviated(row.values) if row.values else "") for row in rows
        ]
        yield from table(cells, right={2})
    for name, optimizer in facts["optimizers"].items():
        yield ""
        yield from _optimizer(name, optimizer, everything)
    if facts["state"]:
        yield from ("", "state")
        yield from _capped(table(list(facts["state"].items())), everything)
    if facts["notes"]:
        yield ""
    for note in facts["notes"]:
        yield from wrapped(f"note: {note}")


def _headline(facts: Facts) -> str:
    text = f"{facts['path']}: {facts['format']}"
    if facts["origin"] not in (None, facts["format"]):
        text += f" (from {facts['origin']})"
    for counter in ("step", "epoch"):
        if facts[counter] is not None:
            text += f", {counter} {facts[counter]}"
    return text


def _totals_by_role(facts: Facts) -> Iterator[tuple[str, ...]]:
    """Yield a row for the weights, one for the buffers, and one for each kind of slot."""
    by_role = defaultdict(list)
    for weight in facts["weights"].values():
        if weight["alias_of"] is None:
            by_role["buffers" if weight["kind"] == "buffer" else "weights"].append(weight)
    for optimizer in facts["optimizers"].values():
        for slots in optimizer["slots"].values():
            for name, slot in slots.items():
                if "value" not in slot:
                    by_role[optimizer["roles"].get(name, name).replace("_", " ")].append(slot)
    if not by_role:
        by_role["weights"] = []
    for role, tensors in by_role.items():
        values = abbreviated(sum(prod(tensor["shape"]) for tensor in tensors))
        size = abbreviated(sum(tensor["nbytes"] for tensor in tensors), BYTE_UNITS)
        yield role, counted(len(tensors), "tensor"), f"{values} values", size


def _optimizer(name: str, facts: Facts, everything: bool) -> Iterator[str]:
    step = "" if facts["step"] is None else f", step {facts['step']}"
    algorithm = facts["algorithm"] or "unknown algorithm"
    yield from wrapped(f"optimizer {name}: {algorithm}{step}, binding {facts['binding']}")
    details = _capped([_group(*numbered) for numbered in enumerate(facts["groups"])], everything)
    example = next((parameter for parameter, slots in facts["slots"].items() if slots), None)
    if example is not None:
        slots = list(facts["slots"][example])
        details.append(f"  slots: {', '.join(slots)}, as in {slot_name(name, example, slots[-1])}")
    if facts["shared"]:
        details.append(f"  shared: {', '.join(facts['shared'])}")
    if facts["binding"] == "unbound":
        details.append(f"  {how_to_bind()}")
    for detail in details:
        yield from wrapped(detail)


def _group(index: int, group: Facts) -> str:
    text = f"  group {index}, {counted(len(group['parameters']), 'parameter')}"
    # torch records every switch, and most are off.
    settings = [
        f"{key}={value}"
        for key, value in group["hyperparameters"].items()
        if value is not None and value is not False
    ]
    return f"{text}: {' '.join(settings)}" if settings else text


def _statistics(statistics: Mapping[str, Facts]) -> list[str]:
    bars = " ▁▂▃▄▅▆▇█" if terminal.has_unicode() else " .:-=+*#@"
    rows: list[tuple[str, ...]] = [("", "non-finite", "min", "max", "norm", "histogram")]
    for name, tensor in statistics.items():
        tallest = max(tensor["histogram"], default=1)
        heights = (ceil(count * (len(bars) - 1) / tallest) for count in tensor["histogram"])
        figures = (tensor[key] for key in ("min", "max", "norm"))
        rows.append(
            (
                name,
                f"{tensor['non_finite']:,}",
                *("" if figure is None else f"{figure:.3g}" for figure in figures),
                "".join(bars[height] for height in heights),
            )
        )
    return table(rows, right={1, 2, 3, 4})


def _capped(lines: list[str], everything: bool) -> list[str]:
    if everything or len(lines) <= _MOST_ROWS:
        return lines
    shown = lines[: _MOST_ROWS - 1]
    return [*shown, f"  ... {len(lines) - len(shown):,} more; --all lists them"]
