"""`save` and `capture`, which make a checkpoint of a live Keras run."""

from dataclasses import replace
from typing import Any

from ckptfmt._files import registry
from ckptfmt._frameworks.keras.algorithms import ACCUMULATION
from ckptfmt._frameworks.keras.layout import NAME, SUFFIXES, WEIGHTS
from ckptfmt._live.arguments import warn_of_misspelt_options
from ckptfmt._live.changed_settings import BUILT_WITH
from ckptfmt._live.generators import GLOBAL_RNG
from ckptfmt._live.manager.manager import Manager
from ckptfmt._live.manager.snapshot import Snapshots
from ckptfmt._live.save import save_to
from ckptfmt._live.state import OBJECTS
from ckptfmt._model.checkpoint import Checkpoint, Origin, layout_of
from ckptfmt._model.errors import RefusedError, quote_names, warn
from ckptfmt._storage.files import Location, name_of
from ckptfmt._storage.sizes import Size
from ckptfmt.keras import _rng, _settings, _state
from ckptfmt.keras._objects import KINDS
from ckptfmt.keras._run import Run


def capture(
    model: Any,
    optimizer: Any = None,
    *,
    step: int | None = None,
    epoch: int | None = None,
    global_rng: bool = True,
    **objects: Any,
) -> Checkpoint:
    """Copy the run, as it is now, into CPU memory. The arguments are those of `save`."""
    run = Run(model, optimizer, objects)
    return Snapshots().take(_view(run, step, epoch, _implicit_state(run, global_rng)))


def save(
    destination: Location | Manager,
    model: Any,
    optimizer: Any = None,
    *,
    step: int | None = None,
    epoch: int | None = None,
    global_rng: bool = True,
    format: str | None = None,
    fsync: bool = True,
    max_shard_size: Size | None = None,
    **objects: Any,
) -> None:
    """Save all that an exact resume needs, straight from the live variables.

    Args:
        destination: a path, a URL, a binary file object or a Manager.
        model: a model or a layer, or a dict of them, whose keys become name prefixes.
        optimizer: an optimizer, or a list or dict of them; by default, those that the model holds.
        step: the updates completed; by default, the count that the optimizers agree on.
        global_rng: whether to save Python's, NumPy's and Keras's global generators.
        format, fsync, max_shard_size: as for `ckptfmt.save`.
        objects: generators, metrics, variables, anything with a `state_dict`, and plain values.
    """
    run = Run(model, optimizer, objects)
    if isinstance(destination, Manager) or registry.for_output(destination, format).name != NAME:
        checkpoint = _view(run, step, epoch, _implicit_state(run, global_rng))
    else:
        checkpoint = _as_keras_saves(_view(run, step, epoch, {}), name_of(destination))
        if _state.seed_variables(run):
            warn("a Keras file holds no seed generators, so a resume from it won't be exact")
    save_to(destination, checkpoint, format, fsync, max_shard_size)


def _as_keras_saves(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """Fit a checkpoint to the Keras file of this name. A weights file gets no config."""
    layout = layout_of(checkpoint, NAME)
    if "container" not in layout:
        raise RefusedError(
            "a Keras file holds one model, and its layers' assets and derived values are "
            "written only by model.save; use that, or the native format"
        )
    if not name.lower().endswith(SUFFIXES[WEIGHTS]):
        return checkpoint
    optimizers = {}
    for key, optimizer in checkpoint.optimizers.items():
        (group,) = optimizer.groups
        kept = {k: v for k, v in group.hyperparameters.items() if k == ACCUMULATION}
        optimizers[key] = replace(optimizer, groups=[replace(group, hyperparameters=kept)])
    origin = Origin(NAME, {**layout, "container": WEIGHTS, "config": None})
    return replace(checkpoint, optimizers=optimizers, origin=origin)


def _implicit_state(run: Run, global_rng: bool) -> dict[str, Any]:
    """Return the state that is saved without being passed."""
    generators = {GLOBAL_RNG: _rng.global_generators()} if global_rng else {}
    return _state.model_state(run) | generators


def _view(run: Run, step: int | None, epoch: int | None, state: dict[str, Any]) -> Checkpoint:
    """Return the run as a checkpoint whose tensors are the live variables."""
    warn_of_misspelt_options(run.objects)
    if layers := [name for model in run.models.values() for name in model.with_assets]:
        names = quote_names(layers)
        warn(f"{names}: assets such as vocabularies are not saved; build them as before")
    checkpoint = run.checkpoint(run.open_optimizers())
    stateful = [key for key, value in run.objects.items() if KINDS.stateful_in(value)]
    models = [model.live for model in run.models.values()]
    rates = {name: _settings.first_rate(live, models) for name, live in run.optimizers.items()}
    return replace(
        checkpoint,
        step=checkpoint.step if step is None else step,
        epoch=epoch,
        state=_state.keyword_state(run) | state,
        origin=Origin(NAME, {**layout_of(checkpoint, NAME), OBJECTS: stateful, BUILT_WITH: rates}),
    )
