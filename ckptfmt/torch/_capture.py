"""`save` and `capture`, which make a checkpoint of a live torch run."""

from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from ckptfmt._live import per_rank
from ckptfmt._live.arguments import warn_of_misspelt_options
from ckptfmt._live.changed_settings import BUILT_WITH
from ckptfmt._live.generators import GLOBAL_RNG
from ckptfmt._live.manager.manager import Manager
from ckptfmt._live.manager.snapshot import Snapshots
from ckptfmt._live.ranks import ALONE
from ckptfmt._live.save import format_of, published, save_to
from ckptfmt._live.state import OBJECTS
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import shared_counter
from ckptfmt._model.errors import UnsupportedError, UsageError, warn
from ckptfmt._model.flat import entries
from ckptfmt._model.pieces import Part
from ckptfmt._reset.policy import check_choice
from ckptfmt._storage.files import Location
from ckptfmt._storage.sizes import Size
from ckptfmt.converters.safetensors import FORMAT as SAFETENSORS
from ckptfmt.torch import _gradients, _hooks, _rng, _settings, _sharding, _tensors, _wrappers
from ckptfmt.torch._distributed.group import ranks_of
from ckptfmt.torch._dump import view_of
from ckptfmt.torch._frozen import without_frozen
from ckptfmt.torch._objects import KINDS
from ckptfmt.torch._pipeline import has_position
from ckptfmt.torch._pretrained import publish_pretrained, saves_itself
from ckptfmt.torch._run import Run

ORIGIN = "ckptfmt.torch"
_KEEP, _SKIP = "keep", "skip"


def capture(
    model: Any,
    optimizer: Any = None,
    *,
    step: int | None = None,
    epoch: int | None = None,
    gradients: bool = True,
    global_rng: bool = True,
    frozen: Any = _KEEP,
    **objects: Any,
) -> Checkpoint:
    """Copy the run, as it is now, into CPU memory. The arguments are those of `save`."""
    run = Run(model, optimizer, objects | _as_object(frozen))
    view, _ = _view(run, step, epoch, gradients, global_rng)
    if any(type(entry.tensor._blob) is Part for entry in entries(view)):
        raise UnsupportedError("a sharded run is in no one process; save it, and load that")
    if _is_skip(frozen):
        view = without_frozen(view, run, ALONE)
    return Snapshots().take(view)


def save(
    destination: Location | Manager,
    model: Any,
    optimizer: Any = None,
    *,
    step: int | None = None,
    epoch: int | None = None,
    gradients: bool = True,
    global_rng: bool | None = None,
    frozen: Any = _KEEP,
    weights_only: bool = False,
    dtype: Any = None,
    format: str | None = None,
    fsync: bool = True,
    max_shard_size: Size | None = None,
    process_group: Any = None,
    **objects: Any,
) -> None:
    """Save all that an exact resume needs, straight from the live tensors.

    For a model under DistributedDataParallel, or one with DTensors, every rank must call this.
    Each writes its own pieces into one folder.

    Args:
        destination: a path, a URL, a binary file object or a Manager.
        model: a module, or a dict of them, whose keys become name prefixes.
        optimizer: an optimizer, or a list or dict of them.
        step: the updates completed; by default, the count that the optimizers agree on.
        gradients: whether to save the gradients that have not been set to None.
        global_rng: whether to save Python's, NumPy's and torch's global generators. By default
            they are saved, except with a model alone in safetensors, which holds only weights.
        frozen: "skip" leaves out the model's frozen parameters that the run has not trained, and
            records their digests. The save then restores only into a model with the same ones.
        weights_only, dtype: publish the model, as for `ckptfmt.convert`.
        max_shard_size: as for `ckptfmt.save`.
        process_group: the ranks that save together, if they are not the model's own.
        objects: anything with a `state_dict`, random generators, data loaders, and plain values.
    """
    objects |= _as_object(frozen)
    if _is_skip(frozen) and (weights_only or dtype is not None):
        raise UsageError('weights_only and dtype publish a whole model; leave out frozen="skip"')
    ranks = ranks_of([model, *objects.values()], optimizer, process_group)
    with ranks.together():
        run = Run(model, optimizer, objects)
        if weights_only and ranks is ALONE and saves_itself(model, format_of(destination, format)):
            assert not isinstance(destination, Manager)  # Its format is the native one.
            publish_pretrained(
                destination, run, dtype=dtype, fsync=fsync, max_shard_size=max_shard_size
            )
            return
        is_bare = (
            not (run.optimizers or run.objects) and format_of(destination, format) is SAFETENSORS
        )
        if global_rng is None:
            global_rng = not is_bare
        view, is_trusted = _view(run, step, epoch, gradients and not is_bare, global_rng)
        if weights_only and (state_dict := run.special_state_dict()):
            view, is_trusted = view_of(state_dict)
        if weights_only or dtype is not None:
            view = published(
                view,
                destination,
                format,
                weights_only=weights_only,
                dtype=dtype,
                trust_records=is_trusted,
            )
    if _is_skip(frozen):
        view = without_frozen(view, run, ranks)
    save_to(destination, view, format, fsync, max_shard_size, ranks, trust_records=is_trusted)


def _as_object(frozen: Any) -> dict[str, Any]:
    """Return `frozen=` as an object of the run, such as a module, unless it is the option."""
    if not isinstance(frozen, str):
        return {"frozen": frozen}
    check_choice("frozen", frozen, (_KEEP, _SKIP))
    return {}


def _is_skip(frozen: Any) -> bool:
    return isinstance(frozen, str) and frozen == _SKIP


def _view(
    run: Run, step: int | None, epoch: int | None, gradients: bool, global_rng: bool
) -> tuple[Checkpoint, bool]:
    """Return the run as a checkpoint of the live tensors, and whether to trust its records."""
    if taken := run.objects.keys() & {_gradients.KEY, per_rank.KEY}:
        raise UsageError(f"the keyword {taken.pop()!r} is taken; choose another")
    _warn_of_what_is_lost(run)
    checkpoint = run.checkpoint(gradients=gradients)
    state = {key: module.others for key, (module, _) in run.modules.items() if module.others}
    state |= {key: KINDS.state_of(value) for key, value in run.objects.items()}
    if gradients and (pending := _loose_gradients(run)):
        state[_gradients.KEY] = pending
    if global_rng:  # Last, since reading a loader's state can draw from them.
        state[GLOBAL_RNG] = _rng.global_state()
    if step is None:
        steps = (optimizer.step for optimizer in checkpoint.optimizers.values())
        step = shared_counter(count for count in steps if count is not None)
    stateful = [key for key, value in run.objects.items() if KINDS.stateful_in(value)]
    built_with = {name: _settings.built_with(o.live) for name, o in run.optimizers.items()}
    layout: dict[str, Any] = {OBJECTS: stateful, _hooks.VERSIONS: _later_versions(run)}
    if built_with:
        layout[BUILT_WITH] = built_with
    storer = _tensors.storer(("state",))
    view = replace(
        checkpoint,
        step=step,
        epoch=epoch,
        state=storer.store(state, ("state",)),
        origin=Origin(ORIGIN, layout),
    )
    return view, storer.is_trusted


def _later_versions(run: Run) -> dict[str, Any]:
    """Return the versions of the submodules that are past their first, for their loading hooks."""
    return {
        (prefix + path).removesuffix("."): {"version": facts["version"]}
        for module, prefix in run.modules.values()
        for path, facts in module.versions().items()
        if type(facts.get("version")) is int and facts["version"] != 1
    }


def _warn_of_what_is_lost(run: Run) -> None:
    """Warn of a misspelt option, and of objects that don't show all their state."""
    warn_of_misspelt_options(run.objects, "gradients", "frozen", "weights_only", "process_group")
    for key, value in run.objects.items():
        loaders = [part for part in KINDS.stateful_in(value) if isinstance(part, DataLoader)]
        if not all(map(has_position, loaders)):
            warn(
                f"{key} is a plain DataLoader, so it resumes only at the start of an epoch; "
                "ckptfmt.torch.ResumableLoader(loader) also continues mid-epoch"
            )
    optimizers = [optimizer.live for optimizer in run.optimizers.values()]
    _wrappers.warn_of_unsaved([*optimizers, *filter(_wrappers.is_optimizer, run.objects.values())])


def _loose_gradients(run: Run) -> dict[str, Any]:
    """Return the pending gradients of the weights that no optimizer's slots cover."""
    for module, _ in run.modules.values():
        _sharding.check_no_hidden_gradients(module.live)
    loose = run.loose_parameters()
    return {name: weight.grad for name, weight in loose.items() if weight.grad is not None}
