"""What `inspect` shows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from ckptfmt._cli import terminal, tree
from ckptfmt._cli.fitting import table, wrapped
from ckptfmt._model.flat import slot_name
from ckptfmt._model.report import counted
from ckptfmt._optimizers.order import HOW_TO_BIND

Facts = Mapping[str, Any]

_MOST_ROWS = 20
_COUNTS, _BYTES = ("", "k", "M", "B", "T"), (" B", " kB", " MB", " GB", " TB")


def lines(facts: Facts, *, everything: bool) -> Iterator[str]:
    origin = f" (from {facts['origin']})" if facts["origin"] not in (None, facts["format"]) else ""
    counters = "".join(f", {n} {facts[n]}" for n in ("step", "epoch") if facts[n] is not None)
    yield from wrapped(f"{facts['path']}: {facts['format']}{origin}{counters}")
    if "fingerprint" in facts:
        yield f"fingerprint {facts['fingerprint']}"
    yield from ("", *table(list(_by_role(facts)), right={1, 2, 3}), "")
    if "stats" in facts:
        yield from _statistics(facts["stats"])
    elif facts["weights"]:
        rows = tree.rows(facts["weights"], everything=everything, unicode=terminal.has_unicode())
        yield from table(
            [(label, form, _number(values) * bool(values)) for label, form, values in rows],
            right={2},
        )
    for name, optimizer in facts["optimizers"].items():
        yield from ("", *_optimizer(name, optimizer, everything))
    if facts["state"]:
        yield from ("", "state", *_capped(table(list(facts["state"].items())), everything))
    if facts["notes"]:
        yield ""
        yield from (line for note in facts["notes"] for line in wrapped(f"note: {note}"))


def _by_role(facts: Facts) -> Iterator[tuple[str, ...]]:
    roles = defaultdict(list)
    for own in facts["weights"].values():
        if own["alias_of"] is None:
            roles["buffers" if own["kind"] == "buffer" else "weights"].append(own)
    for optimizer in facts["optimizers"].values():
        for slots in optimizer["slots"].values():
            for slot, form in slots.items():
                if "value" not in form:
                    roles[optimizer["roles"].get(slot, slot).replace("_", " ")].append(form)
    for role, forms in (roles or {"weights": []}).items():
        values = sum(prod(own["shape"]) for own in forms)
        nbytes = sum(own["nbytes"] for own in forms)
        yield (
            role,
            counted(len(forms), "tensor"),
            f"{_number(values)} values",
            _number(nbytes, _BYTES),
        )


def _optimizer(name: str, facts: Facts, everything: bool) -> Iterator[str]:
    step = "" if facts["step"] is None else f", step {facts['step']}"
    algorithm = facts["algorithm"] or "unknown algorithm"
    yield from wrapped(f"optimizer {name}: {algorithm}{step}, binding {facts['binding']}")
    details = []
    for index, group in enumerate(facts["groups"]):
        # torch records every switch, and most are off.
        settings = group["hyperparameters"].items()
        listed = " ".join(f"{k}={v}" for k, v in settings if v is not None and v is not False)
        details.append(
            f"  group {index}, {counted(len(group['parameters']), 'parameter')}"
            + f": {listed}" * bool(listed)
        )
    details = _capped(details, everything)
    if example := next((parameter for parameter, own in facts["slots"].items() if own), None):
        slots = list(facts["slots"][example])
        details.append(f"  slots: {', '.join(slots)}, as in {slot_name(name, example, slots[-1])}")
    details += [f"  shared: {', '.join(facts['shared'])}"] * bool(facts["shared"])
    details += [f"  {HOW_TO_BIND}"] * (facts["binding"] == "unbound")
    yield from (line for detail in details for line in wrapped(detail))


def _statistics(statistics: Mapping[str, Facts]) -> list[str]:
    bars = " ▁▂▃▄▅▆▇█" if terminal.has_unicode() else " .:-=+*#@"
    rows: list[tuple[str, ...]] = [("", "non-finite", "min", "max", "norm", "histogram")]
    for name, own in statistics.items():
        tallest = max(own["histogram"], default=1)
        histogram = "".join(bars[-(-count * 8 // tallest)] for count in own["histogram"])
        figures = ("" if own[key] is None else f"{own[key]:.3g}" for key in ("min", "max", "norm"))
        rows.append((name, f"{own['non_finite']:,}", *figures, histogram))
    return table(rows, right={1, 2, 3, 4})


def _capped(lines: list[str], everything: bool) -> list[str]:
    if everything or len(lines) <= _MOST_ROWS:
        return lines
    return [
        *lines[: _MOST_ROWS - 1],
        f"  ... {len(lines) - _MOST_ROWS + 1:,} more; --all lists them",
    ]


def _number(count: float, units: tuple[str, ...] = _COUNTS) -> str:
    if count < 999.5 or len(units) == 1:
        return f"{count:.3g}{units[0]}"
    return _number(count / 1000, units[1:])
