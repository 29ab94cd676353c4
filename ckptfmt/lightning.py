"""Native checkpoints for Lightning, from which a run resumes exactly.

`Trainer(plugins=[CheckpointIO()], callbacks=[ExactResume()])`
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

try:
    import lightning.pytorch as pl
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ckptfmt.lightning needs Lightning: pip install lightning", name="lightning"
    ) from error
import torch
from lightning.fabric.plugins import CheckpointIO as _Base
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.utilities.model_helpers import is_overridden

import ckptfmt
from ckptfmt._frameworks.torch.assembly import assemble
from ckptfmt._frameworks.torch.containers import emptied, refilled
from ckptfmt._frameworks.torch.layout import split
from ckptfmt._model.errors import UsageError, warn
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.files import is_remote, path_of
from ckptfmt._storage.stores import store_for
from ckptfmt.torch import _pipeline, _rng, _tensors

__all__ = ["CheckpointIO", "ExactResume"]

_NAMES = "param_names"


class CheckpointIO(_Base):
    """Saves in the native format, whatever the suffix, and loads any format. Nothing is run."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise UsageError("ckptfmt's CheckpointIO takes no storage_options")
        if "state_dict" in checkpoint:
            checkpoint = {**checkpoint, "state_dict": _tied(checkpoint["state_dict"])}
        native = split(_tensors.to_tree(checkpoint, ()), lambda note: None)
        if not is_remote(path):
            Path(path_of(path) or "").parent.mkdir(parents=True, exist_ok=True)
        ckptfmt.save(native, path, format="ckptfmt")
        _forget_listings(path)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Tensors are on the CPU, unless `map_location` is a device and they were on one."""
        device = torch.device(
            map_location if isinstance(map_location, str | torch.device) else "cpu"
        )
        with ckptfmt.load(path) as checkpoint:
            saved: dict[str, Any] = _tensors.from_tree(assemble(checkpoint), (), device)
        return saved

    def remove_checkpoint(self, path: str | Path) -> None:
        file = path_of(path) or ""
        store_for(file).remove(file)
        _forget_listings(path)


def _forget_listings(path: str | Path) -> None:
    """Lightning looks for checkpoints with a client of its own, which caches what it has seen."""
    if is_remote(path):
        get_filesystem(path).invalidate_cache()


def _tied(state_dict: Mapping[str, Any]) -> Any:
    """Entries that share their memory become one tensor."""
    tensors: dict[object, Tensor] = {}
    items = dict(state_dict)
    for name, value in state_dict.items():
        if _tensors.is_dense(value):
            place = _tensors.place_in_memory(value)
            items[name] = tensors.setdefault(place, _tensors.to_tree(value, (name,)))
    return refilled(emptied(state_dict), items.items())


class ExactResume(pl.Callback):
    """Adds what Lightning leaves out: parameter names, random generators and the data's order.

    It notes the generators' states as each epoch begins. A run that is resumed mid-epoch starts
    that epoch's data from them, and discards the batches already used.
    """

    def __init__(self) -> None:
        self._trainer: pl.Trainer | None = None
        self._before_loader: Any = None
        self._epoch_start: Any = None
        # What a checkpoint had, until the run has got that far.
        self._pending: Any = None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._trainer, self._pending = trainer, None
        self._before_loader = _rng.global_state()

    def state_dict(self) -> dict[str, Any]:
        if self._trainer is None:
            return {}
        own = self._pending or {
            "now": _generators(self._trainer),
            "before_loader": self._before_loader,
            "epoch_start": self._epoch_start,
        }
        ranks = [own] * self._trainer.world_size
        if len(ranks) > 1:
            torch.distributed.all_gather_object(ranks, own)
        return {"ranks": ranks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        trainer, ranks = self._trainer, state_dict["ranks"]
        if trainer is None or trainer.state.fn != "fit":
            return
        if len(ranks) != trainer.world_size:
            warn(f"the run had {len(ranks)} processes and now has {trainer.world_size}: not exact")
            return
        self._pending = ranks[trainer.global_rank]
        self._before_loader = self._pending["before_loader"]
        _rng.set_global_state(self._before_loader)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        names = {id(parameter): name for name, parameter in pl_module.named_parameters()}
        named = []
        for index, optimizer in enumerate(trainer.optimizers):
            saved = checkpoint["optimizer_states"][index].get("param_groups", [])
            groups = [[names.get(id(p)) for p in g["params"]] for g in optimizer.param_groups]
            fits = [len(group["params"]) for group in saved] == list(map(len, groups))
            if fits and all(map(all, groups)) and not any(_NAMES in group for group in saved):
                saved[:] = [{**g, _NAMES: own} for g, own in zip(saved, groups, strict=True)]
                named.append(index)
        checkpoint["callbacks"][self.state_key]["named"] = named

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        own = checkpoint.get("callbacks", {}).get(self.state_key)
        if own is None:
            if trainer.state.fn == "fit":
                warn("the checkpoint has no random state, so the run won't resume exactly")
            return
        # An optimizer that has names refuses a further group without them.
        for index in own["named"]:
            for group in checkpoint["optimizer_states"][index]["param_groups"]:
                group.pop(_NAMES, None)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # The first epoch's iterator is made as the loader is set up, before any epoch's hook.
        if trainer.train_dataloader is not None:
            return
        if self._pending:
            _rng.set_global_state(self._before_loader)
        else:
            self._before_loader = _rng.global_state()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # No hook comes between the last one that may draw and the making of the iterator.
        loop: Any = trainer.fit_loop.epoch_loop

        def on_run_start(fetcher: Any) -> None:
            self._begin_epoch(trainer, fetcher)
            type(loop).on_run_start(loop, fetcher)

        loop.on_run_start = on_run_start

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._pending:  # The module's own hook follows, and may draw.
            _set_generators(trainer, self._pending["now"])
            self._pending = {**self._pending, "now": None}

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if "on_run_start" in vars(trainer.fit_loop.epoch_loop):
            del trainer.fit_loop.epoch_loop.on_run_start

    def _begin_epoch(self, trainer: pl.Trainer, fetcher: Any) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            self._epoch_start = _generators(trainer)
            return
        if pending["now"] is not None:
            _set_generators(trainer, pending["now"])
        now, loaders = _generators(trainer), _loaders(trainer)
        used = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        self._epoch_start = pending["epoch_start"] if used else now
        if not used and pending["now"] is not None and _works_between_epochs(trainer):
            warn(
                "the checkpoint was saved on an epoch's last batch, after which Lightning resumes "
                "without that epoch's validation and hooks; if those draw random numbers, as a "
                "DataLoader does, the resume is not exact. Save at the end of the epoch instead"
            )
        if any(hasattr(loader, "load_state_dict") for loader in loaders):
            return  # Lightning has restored their positions.
        if any(getattr(loader, "persistent_workers", False) for loader in loaders):
            warn("persistent workers keep random state that cannot be saved: not an exact resume")
        _set_generators(trainer, self._epoch_start)
        if trainer.current_epoch > 0:  # Lightning leaves this out when it resumes.
            iter(fetcher)
        if used:
            with suppress(StopIteration):
                for _ in range(used):
                    next(fetcher)
            fetcher.fetched -= used  # Lightning adds them itself.
            _set_generators(trainer, now)


def _works_between_epochs(trainer: pl.Trainer) -> bool:
    hooks = ("on_train_epoch_end", "on_train_epoch_start")
    overrides = any(is_overridden(hook, trainer.lightning_module) for hook in hooks)
    return overrides or trainer.enable_validation


def _loaders(trainer: pl.Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def _generators(trainer: pl.Trainer) -> dict[str, Any]:
    loaders = [_pipeline.generator_states(loader) for loader in _loaders(trainer)]
    return {"global": _rng.global_state(), "loaders": loaders}


def _set_generators(trainer: pl.Trainer, state: Mapping[str, Any]) -> None:
    _rng.set_global_state(state["global"])
    for loader, own in zip(_loaders(trainer), state["loaders"], strict=False):
        _pipeline.set_generator_states(loader, own)
