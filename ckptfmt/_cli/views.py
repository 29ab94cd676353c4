"""Reports as lines of text."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from ckptfmt import ConvertReport, MatchReport, ResetReport, ValidationReport
from ckptfmt._cli.terminal import size, table
from ckptfmt._model.flat import slot_name
from ckptfmt._ops.report import counted
from ckptfmt._ops.reset.account import Item
from ckptfmt._ops.rules.moving import Change

Facts = Mapping[str, Any]


def conversion(report: ConvertReport, dry_run: bool) -> Iterator[str]:
    step = "" if report.step is None else f", step {report.step}"
    verb = "would write" if dry_run else "wrote"
    yield (
        f"{verb} {report.destination} ({report.destination_format}): "
        f"{counted(report.weights, 'weight')}, {counted(report.slots, 'optimizer tensor')}{step}"
    )
    yield from _changes(report.changes if dry_run else [])
    yield from (f"  dropped {item}" for item in report.dropped)


def reset(report: ResetReport, output: str | None) -> Iterator[str]:
    totals = f"{counted(len(report.assigned), 'tensor')} set"
    if output is None:
        yield f"would write: {totals}"
        yield from _changes(report.changes)
        yield from table(
            [
                ("set", a.target, f"from {a.source}" * (a.source != a.target))
                for a in report.assigned
            ]
            + [("ignore", item.name, item.role) for item in report.ignored]
            + [("keep", item.name, item.role) for item in report.kept]
            + [("keep", name, "constant") for name in report.constants]
        )
        return
    yield f"wrote {output}: {totals}"
    for verb, items in (("ignored", report.ignored), ("kept", report.kept)):
        if items:
            yield f"  {verb} {_by_role(items)}"


def _changes(changes: list[Change]) -> Iterator[str]:
    for change in changes:
        steps = f" by {', '.join(change.steps)}" * bool(change.steps)
        yield f"  made {', '.join(change.targets)} from {', '.join(change.sources)}{steps}"


def matching(report: MatchReport, output: str) -> Iterator[str]:
    total, proven = len(report.bound) + len(report.unbound), sum(b.proven for b in report.bound)
    yield f"wrote {output}: {len(report.bound)} of {total} weights bound, {proven} proven"
    kinds = Counter((own.evidence, "proven" if own.proven else "unproven") for own in report.bound)
    yield from table(
        [(f"{count:4}", state, why) for (why, state), count in kinds.most_common()], ""
    )
    yield f"  {counted(len(report.constants), 'constant')} left alone"
    for title, reasons in (
        ("unbound in the graph", report.unbound),
        ("unused in the source", report.unused),
    ):
        yield from [f"{title}:", *table(list(reasons.items()))] if reasons else []
    yield from report.advice


def _by_role(items: list[Item]) -> str:
    roles = Counter(item.role for item in items)
    return ", ".join(counted(count, f"{role} tensor") for role, count in roles.items())


def validation(report: ValidationReport) -> Iterator[str]:
    yield f"{report.path}: {'ok' if report.ok else 'FAILED'}"
    for finding in report.findings:
        yield from f"  {finding.severity} [{finding.id}] {finding.message}".split("\n")


def formats(listed: Facts) -> list[str]:
    rows = [
        (name, "read, write" if own["write"] else "read", own["suffixes"][0], own["summary"])
        for name, own in listed.items()
    ]
    return table(rows, indent="")


def inspection(facts: Facts) -> Iterator[str]:
    origin = f" (from {facts['origin']})" if facts["origin"] not in (None, facts["format"]) else ""
    counters = "".join(f", {n} {facts[n]}" for n in ("step", "epoch") if facts[n] is not None)
    yield f"{facts['path']}: {facts['format']}{origin}{counters}"
    if "fingerprint" in facts:
        yield f"fingerprint {facts['fingerprint']}"
    stored = [own for own in facts["weights"].values() if own["alias_of"] is None]
    values = sum(prod(own["shape"]) for own in stored)
    yield ""
    yield f"weights: {counted(len(stored), 'tensor')}, {counted(values, 'value')}, {_size(stored)}"
    yield from table(
        [
            (
                name,
                own["dtype"],
                str(own["shape"]),
                f"tied to {own['alias_of']}" * bool(own["alias_of"]),
            )
            for name, own in facts["weights"].items()
        ]
    )
    for name, optimizer in facts["optimizers"].items():
        yield ""
        yield from _optimizer(name, optimizer)
    if facts["state"]:
        yield from ("", "state", *table(list(facts["state"].items())))
    if facts["notes"]:
        yield from ("", *(f"note: {note}" for note in facts["notes"]))


def _optimizer(name: str, facts: Facts) -> Iterator[str]:
    step = "" if facts["step"] is None else f", step {facts['step']}"
    algorithm = facts["algorithm"] or "unknown algorithm"
    yield f"optimizer {name}: {algorithm}{step}, binding {facts['binding']}"
    slots: dict[str, list[Facts]] = {}
    for own in facts["slots"].values():
        for slot, form in own.items():
            slots.setdefault(slot, []).append(form)
    yield from table(
        [
            (
                slot,
                facts["roles"].get(slot, "").replace("_", " "),
                counted(len(forms), "parameter"),
                _size(forms),
            )
            for slot, forms in slots.items()
        ]
    )
    for index, group in enumerate(facts["groups"]):
        # torch records every switch, and most are off.
        settings = {
            k: v for k, v in group["hyperparameters"].items() if v is not None and v is not False
        }
        listed = " ".join(f"{key}={value}" for key, value in settings.items())
        yield f"  group {index}, {counted(len(group['parameters']), 'parameter')}: {listed}"
    if example := next((p for p, own in facts["slots"].items() if own), None):
        flat = slot_name(name, example, list(facts["slots"][example])[-1])
        yield f"  flat names are like {flat}"


def _size(forms: list[Facts]) -> str:
    return size(sum(form["nbytes"] for form in forms))
