"""Which optimizer of the source is which of the target, and whether its state can go there."""

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.findings import Conflict, Remedy
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.options import assumption, option
from ckptfmt._model.roles import AVERAGING
from ckptfmt._model.variant import Variant

WEIGHTS_ALONE = Remedy(
    "takes the weights alone", (option("optimizer", "ignore"), option("optimizer", "fresh"))
)


def counterparts(target: Checkpoint, source: Checkpoint) -> dict[str, str]:
    """Map the name of each of the target's optimizers to that of the source's, if it has one.

    They go by name, except that a lone optimizer, or a lone average, needs none.
    """
    source_names = {name: name for name in target.optimizers if name in source.optimizers}
    for is_average in (False, True):
        targets, sources = _names(target, is_average), _names(source, is_average)
        if len(targets) == len(sources) == 1:
            source_names[targets[0]] = sources[0]
    return source_names


def _names(checkpoint: Checkpoint, is_average: bool) -> list[str]:
    return [
        name
        for name, optimizer in checkpoint.optimizers.items()
        if (optimizer.algorithm == AVERAGING) == is_average
    ]


def unexplained_slots(target: Optimizer, source: Optimizer) -> Conflict | None:
    """Object if the meaning of only one side's slots is known. Two unknowns are of one kind."""
    target_needs, source_needs = Variant.of(target).unexplained, Variant.of(source).unexplained
    if bool(target_needs) == bool(source_needs):
        return None
    side = "target" if target_needs else "source"
    return Conflict(
        f"The {side}'s accumulators depend on settings that its file doesn't record",
        (Remedy("gives them", (assumption(*target_needs, *source_needs),)),),
    )
