"""The adapter between a plug-in's public interface and that of the built-in formats."""

from collections.abc import Container
from dataclasses import replace

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.tree import path_text
from ckptfmt._storage.format import Format, ReadResult
from ckptfmt._storage.loss import Loss, of_optimizer
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source


def confined(format: Format) -> Format:
    """Return a plug-in's format as the rest of ckptfmt needs it.

    Its reader returns the notes that it made, and its writer is given only what it `holds`.
    """

    def read(source: Source) -> ReadResult:
        result = format.read_result(source)
        return replace(result, notes=(*result.notes, *source.notes))

    def write(checkpoint: Checkpoint, output: Output) -> None:
        assert format.write is not None
        held, losses = _held_parts(checkpoint, format.holds)
        # Refusing is left to the output, so that one list has the writer's losses too.
        output.lost += losses
        format.write(held, output)
        if output.is_empty:
            output.lose([])  # A loss is the likelier cause, so it is refused first.
            raise UsageError(f"the writer of the format {format.name} wrote nothing")

    return replace(format, read=read, write=None if format.write is None else write)


def _held_parts(checkpoint: Checkpoint, holds: Container[str]) -> tuple[Checkpoint, list[Loss]]:
    """Return the parts of a checkpoint that a format holds, and the others as lost."""
    losses = []
    if "weights" not in holds:
        losses += [Loss(f"weight {name!r}", weights=1) for name in checkpoint.weights]
        checkpoint = replace(checkpoint, weights={})
    optimizers = {}
    for name, optimizer in checkpoint.optimizers.items():
        held, optimizer_losses = _held_of_optimizer(name, optimizer, holds)
        losses += optimizer_losses
        if held is not None:
            optimizers[name] = held
    checkpoint = replace(checkpoint, optimizers=optimizers)
    if "step" not in holds:
        if checkpoint.step is not None:
            losses.append(Loss(f"step {checkpoint.step}", step=True))
        if checkpoint.epoch is not None:
            losses.append(Loss(f"epoch {checkpoint.epoch}"))
        checkpoint = replace(checkpoint, step=None, epoch=None)
    if "state" not in holds:
        losses += [Loss(f"state {path_text((key,))!r}") for key in checkpoint.state]
        checkpoint = replace(checkpoint, state={})
    return checkpoint, losses


def _held_of_optimizer(
    name: str, optimizer: Optimizer, holds: Container[str]
) -> tuple[Optimizer | None, list[Loss]]:
    """Return what a format holds of an optimizer, if anything, and the rest as lost."""
    if "slots" not in holds and "hyperparameters" not in holds:
        return None, [of_optimizer(f"optimizer {name!r}", optimizer)]
    losses = []
    if "slots" not in holds:
        slots = [dict(values) for values in (*optimizer.slots.values(), optimizer.shared)]
        if any(slots):
            losses.append(of_optimizer(f"the slots of optimizer {name!r}", slots))
        optimizer = replace(optimizer, slots={}, roles={}, shared={})
    if "hyperparameters" not in holds:
        settings = [dict(group.hyperparameters) for group in optimizer.groups]
        if any(settings):
            losses.append(of_optimizer(f"the hyperparameters of optimizer {name!r}", settings))
        groups = [Group(group.parameters) for group in optimizer.groups]
        optimizer = replace(optimizer, groups=groups)
    return optimizer, losses
