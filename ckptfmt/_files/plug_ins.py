"""Holding a plug-in's writer to what its format declares."""

from collections.abc import Container
from dataclasses import replace

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.tree import path_text
from ckptfmt._storage.format import Format
from ckptfmt._storage.loss import Loss, of_optimizer
from ckptfmt._storage.output import Output


def confined(format: Format) -> Format:
    """The format, with a writer that is given only what it `holds`; the rest counts as lost."""
    own_write = format.write
    if own_write is None:
        return format

    def write(checkpoint: Checkpoint, output: Output) -> None:
        # Refusing is left to the output, so that one list has the writer's own losses too.
        own_write(_within(checkpoint, format.holds, output.lost), output)
        if output.is_empty:
            output.lose([])
            raise UsageError(f"the writer of the format {format.name} wrote nothing")

    return replace(format, write=write)


def _within(checkpoint: Checkpoint, holds: Container[str], lost: list[Loss]) -> Checkpoint:
    if "weights" not in holds:
        lost += [Loss(f"weight {name!r}", weights=1) for name in checkpoint.weights]
        checkpoint = replace(checkpoint, weights={})
    optimizers = checkpoint.optimizers
    if "slots" not in holds and "hyperparameters" not in holds:
        lost += [of_optimizer(f"optimizer {name!r}", own) for name, own in optimizers.items()]
        checkpoint = replace(checkpoint, optimizers={})
    elif "slots" not in holds or "hyperparameters" not in holds:
        strip = _without_hyperparameters if "slots" in holds else _without_slots
        stripped = {name: strip(name, own, lost) for name, own in optimizers.items()}
        checkpoint = replace(checkpoint, optimizers=stripped)
    if "step" not in holds:
        if checkpoint.step is not None:
            lost.append(Loss(f"step {checkpoint.step}", step=True))
        if checkpoint.epoch is not None:
            lost.append(Loss(f"epoch {checkpoint.epoch}"))
        checkpoint = replace(checkpoint, step=None, epoch=None)
    if "state" not in holds:
        lost += [Loss(f"state {path_text((key,))!r}") for key in checkpoint.state]
        checkpoint = replace(checkpoint, state={})
    return checkpoint


def _without_slots(name: str, optimizer: Optimizer, lost: list[Loss]) -> Optimizer:
    if values := [own for own in (*optimizer.slots.values(), optimizer.shared) if own]:
        lost.append(of_optimizer(f"the slots of optimizer {name!r}", list(map(dict, values))))
    return replace(optimizer, slots={}, roles={}, shared={})


def _without_hyperparameters(name: str, optimizer: Optimizer, lost: list[Loss]) -> Optimizer:
    if values := [group.hyperparameters for group in optimizer.groups if group.hyperparameters]:
        lost.append(of_optimizer(f"the hyperparameters of optimizer {name!r}", values))
    return replace(optimizer, groups=[Group(group.parameters) for group in optimizer.groups])
