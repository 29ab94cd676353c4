"""Putting a source's optimizers into the terms of the target's, before the two are paired."""

from dataclasses import dataclass, replace

from ckptfmt._frameworks.forms import Impossible
from ckptfmt._frameworks.registry import framework_of
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.findings import Conflict, Finding, Remedy
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.options import option
from ckptfmt._model.variant import Variant
from ckptfmt._optimizers.counterparts import counterparts
from ckptfmt._optimizers.handover import hand_over
from ckptfmt._optimizers.verdict import Handover

_WAYS_OUT = (
    Remedy("starts the target's anew", (option("optimizer", "fresh"),)),
    Remedy("takes the weights alone", (option("optimizer", "ignore"),)),
)


@dataclass(frozen=True)
class Translated:
    """A source whose optimizers are in the target's terms, with a verdict on each that was not."""

    checkpoint: Checkpoint
    handovers: list[Handover]
    findings: list[Finding]


def translate(target: Checkpoint, source: Checkpoint) -> Translated:
    """Put each optimizer that comes from another framework into the terms of its counterpart."""
    optimizers = {
        name: _training_all(optimizer, source) for name, optimizer in source.optimizers.items()
    }
    handovers: list[Handover] = []
    findings: list[Finding] = []
    for name, source_name in counterparts(target, source).items():
        target_optimizer, source_optimizer = target.optimizers[name], optimizers[source_name]
        if not _needs_translating(target_optimizer, source_optimizer):
            continue
        try:
            handed = hand_over(target_optimizer, source_optimizer, name, source_name, source.step)
        except Impossible as reason:
            verdict = Handover(
                optimizer=name,
                source=framework_of(source_optimizer).name,
                target=framework_of(target_optimizer).name,
                verdict="impossible",
                conditions=[str(reason)],
            )
            handovers.append(verdict)
            findings.append(Conflict(f"The {verdict}", _WAYS_OUT))
            # So that the pairing finds nothing more to say of it.
            optimizers[source_name] = target_optimizer
        else:
            handovers.append(handed.verdict)
            findings += handed.findings
            optimizers[source_name] = handed.optimizer
    return Translated(replace(source, optimizers=optimizers), handovers, findings)


def _needs_translating(target: Optimizer, source: Optimizer) -> bool:
    """Tell whether two bound optimizers are of different frameworks that both have a table."""
    if "unbound" in (target.binding, source.binding):
        return False
    target_framework, source_framework = framework_of(target), framework_of(source)
    if not target_framework.forms or not source_framework.forms:
        return False
    return target_framework is not source_framework


def _training_all(optimizer: Optimizer, checkpoint: Checkpoint) -> Optimizer:
    """Take an optimizer that names no parameter to train every weight.

    Plain SGD has no slots, so a file with fixed slots doesn't tell what it trains.
    """
    if not Variant.of(optimizer).fixed_slots or optimizer.parameters or len(optimizer.groups) != 1:
        return optimizer
    group = replace(optimizer.groups[0], parameters=list(checkpoint.weights))
    return replace(optimizer, groups=[group])
