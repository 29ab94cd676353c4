"""`save` and `capture`, which make a checkpoint of JAX trees."""

import operator
from dataclasses import replace
from typing import Any

import jax

from ckptfmt._files import io
from ckptfmt._frameworks.flax.paths import count_in
from ckptfmt._live import generators
from ckptfmt._live.arguments import warn_of_misspelt_options
from ckptfmt._live.manager.manager import Manager
from ckptfmt._live.manager.snapshot import Snapshots
from ckptfmt._live.save import save_to
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.tree import path_text
from ckptfmt._storage.files import Location
from ckptfmt._storage.sizes import Size
from ckptfmt.jax._arrays import is_abstract
from ckptfmt.jax._run import Run


def capture(
    model: Any,
    optimizer: Any = None,
    *,
    step: Any = None,
    epoch: Any = None,
    assume: io.Assume = None,
    global_rng: bool = True,
    **keywords: Any,
) -> Checkpoint:
    """Copy the run, as it is now, into CPU memory. The arguments are those of `save`."""
    return Snapshots().take(_view(Run(model, optimizer, keywords), step, epoch, assume, global_rng))


def save(
    destination: Location | Manager,
    model: Any,
    optimizer: Any = None,
    *,
    step: Any = None,
    epoch: Any = None,
    assume: io.Assume = None,
    global_rng: bool = True,
    format: str | None = None,
    fsync: bool = True,
    max_shard_size: Size | None = None,
    **keywords: Any,
) -> None:
    """Save all that an exact resume needs.

    Args:
        destination: a path, a URL, a binary file object or a Manager.
        model: a pytree of parameters, linen's variables, a TrainState or an nnx module.
        optimizer: an optax state, a dict of them, or an nnx optimizer.
        step: by default the TrainState's, or the count that the optimizers agree on.
        assume: the algorithm and its settings, which an optax state doesn't tell, such as
            {"algorithm": "adam", "learning_rate": 1e-3}. Only another framework needs them.
        global_rng: whether to save Python's and NumPy's global generators.
        format, fsync, max_shard_size: as for `ckptfmt.save`.
        keywords: random keys and other pytrees, plain values, Python's and NumPy's generators,
            and anything with a `state_dict`.
    """
    checkpoint = _view(Run(model, optimizer, keywords), step, epoch, assume, global_rng)
    save_to(destination, checkpoint, format, fsync, max_shard_size)


def _view(run: Run, step: Any, epoch: Any, assume: io.Assume, global_rng: bool) -> Checkpoint:
    """Return the run as a checkpoint whose tensors are the live arrays."""
    _check_readable(run)
    warn_of_misspelt_options(run.plain, "assume")
    given = {"step": step, "epoch": epoch}
    counts = {key: _count(key, value) for key, value in given.items() if value is not None}
    for key, count in counts.items():
        run.add_counter(key, count)
        in_tree = count_in(run.values.get((key,), run.values.get((key, "value"))))
        if in_tree != count:
            raise UsageError(f"{key} is {count}, but the tree's own is {in_tree}; leave it out")
    checkpoint = run.checkpoint(assume)
    state = {generators.GLOBAL_RNG: generators.global_state()} if global_rng else {}
    return replace(
        checkpoint,
        step=counts.get("step", checkpoint.step),
        epoch=counts.get("epoch", checkpoint.epoch),
        state={**checkpoint.state, **state},
    )


def _count(key: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise UsageError(f"{key} must be an integer, not {value!r}") from None


def _check_readable(run: Run) -> None:
    """Refuse arrays whose values this process doesn't have."""
    if empty := [path_text(path) for path, leaf in run.leaves.items() if is_abstract(leaf)]:
        raise UsageError(
            f"{quote_names(empty)}: no values, being shapes only, donated, or inside jit"
        )
    remote = [
        path_text(path)
        for path, leaf in run.leaves.items()
        if isinstance(leaf, jax.Array)
        and not (leaf.is_fully_addressable or leaf.is_fully_replicated)
    ]
    if remote:
        raise UsageError(f"{quote_names(remote)}: partly on other hosts; gather them first")
