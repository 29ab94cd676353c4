"""Checkpoints for Lightning that are checked, and from which a run resumes exactly.

`Trainer(plugins=[CheckpointIO()], callbacks=[ExactResume()])`
"""

import dataclasses
import os
import re
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

try:
    import lightning.pytorch as pl

    # The releases that lack this don't resume mid-epoch exactly.
    from lightning.pytorch.loops.fit_loop import RestartStage  # noqa: F401
except ImportError as error:
    raise ModuleNotFoundError(
        "ckptfmt.lightning needs Lightning 2.5 or later: pip install 'lightning>=2.5'",
        name="lightning",
    ) from error
import torch
from lightning.fabric.plugins import CheckpointIO as _LightningCheckpointIO
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch.utilities.model_helpers import is_overridden

import ckptfmt
from ckptfmt._live import configs, group_settings, omega
from ckptfmt._live.arguments import HyperparameterPolicy, check_hyperparameters
from ckptfmt._live.changed_settings import BUILT_WITH, change, differ, warn_from_callback
from ckptfmt._model.errors import CheckpointError, UsageError, warn
from ckptfmt._model.tree import ATOMS
from ckptfmt._storage.files import is_remote, path_of
from ckptfmt._storage.stores import store_for
from ckptfmt.torch import ResumableLoader, interop

__all__ = ["CheckpointIO", "ExactResume"]

# Where torch has the names of a group's parameters.
_PARAMETER_NAMES = "param_names"
# Where a save has the metrics that ReduceLROnPlateau has yet to see.
_PLATEAUS = "plateaus"

_StandIn = Callable[[Any], Any]


class CheckpointIO(_LightningCheckpointIO):
    """A plug-in that saves atomically and with checksums, in a file that `torch.load` reads.

    It loads any format, and runs nothing from a file.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        """Save Lightning's dict, straight from the live tensors."""
        if storage_options is not None:
            raise UsageError("ckptfmt's CheckpointIO takes no storage_options")
        # Records that were loaded from a file are not trusted, unlike those that are made here.
        _, is_trusted = interop.checkpoint_from(_with_plain_configs(checkpoint, lambda _: None))
        view, _ = interop.checkpoint_from(_with_plain_configs(checkpoint, interop.as_pickled))
        if not is_remote(path):
            Path(path_of(path) or "").parent.mkdir(parents=True, exist_ok=True)
        ckptfmt.save(view, path, format="torch", trust_records=is_trusted)
        _forget_listings(path)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Load Lightning's dict, without running anything in the file.

        Tensors are on the CPU, unless `map_location` is a device and they were on one.
        """
        is_device = isinstance(map_location, str | torch.device)
        device = torch.device(map_location if is_device else "cpu")
        with ckptfmt.load(path) as checkpoint:
            saved: dict[str, Any] = interop.as_loaded(checkpoint, device)
        return saved

    def remove_checkpoint(self, path: str | Path) -> None:
        file = path_of(path) or ""
        store_for(file).remove(file)
        _forget_listings(path)


def _with_plain_configs(checkpoint: dict[str, Any], stand_in: _StandIn) -> dict[str, Any]:
    """Return Lightning's dict with hyperparameters that `load_from_checkpoint` takes unasked."""
    checkpoint = dict(checkpoint)
    for owner in (pl.LightningModule, pl.LightningDataModule):
        key, type_key = owner.CHECKPOINT_HYPER_PARAMS_KEY, owner.CHECKPOINT_HYPER_PARAMS_TYPE
        if key in checkpoint:
            checkpoint[key] = dict(_plain(checkpoint[key], stand_in))
        if type_key in checkpoint:  # Lightning takes any text here for its AttributeDict.
            checkpoint[type_key] = AttributeDict.__name__
    return checkpoint


def _plain(value: Any, stand_in: _StandIn) -> Any:
    """Return a value with each config in it made of what `torch.load` accepts by default.

    Args:
        stand_in: gives what takes the place of an object that no checkpoint can hold.
    """
    if type(value) in ATOMS:
        return value
    if type(value) is dict:
        return {key: _plain(item, stand_in) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_plain(item, stand_in) for item in value)
    if (contents := _contents(value)) is not None:
        contents = _plain(contents, stand_in)
        return _with_attributes(contents) if isinstance(contents, dict) else contents
    try:
        interop.checkpoint_from({"value": [value]})
    except CheckpointError:
        return stand_in(value)
    return value


def _contents(value: Any) -> Any:
    """Return the data of a config that has no behaviour to lose; None for any other value."""
    if omega.is_config(value):
        return _resolved(value)
    if isinstance(value, Namespace):
        return vars(value)
    if isinstance(value, AttributeDict):
        return dict(value)
    if isinstance(value, str | int | float) and configs.is_config(value):
        return configs.as_plain(value)
    if dataclasses.is_dataclass(value) and configs.is_config(value):
        fields = configs.as_plain(value)
        if all(name.startswith("_") or name in fields for name in dir(value)):
            return fields
    return None


def _resolved(config: Any) -> Any:
    """Return one level of an OmegaConf container. Text from the environment may be a secret."""
    from omegaconf import OmegaConf, errors

    variables = re.findall(r"oc\.env:\s*(\w+)", repr(config._get_root()))
    secrets = list(filter(None, map(os.environ.get, variables)))
    values: Any = OmegaConf.to_container(config)
    for key in list(values) if isinstance(values, dict) else range(len(values)):
        # A missing value, or one that can't be resolved, stays as it is written.
        with suppress(errors.OmegaConfBaseException):
            value = config[key]
            if not isinstance(value, str) or not any(secret in value for secret in secrets):
                values[key] = value
    return values


def _with_attributes(entries: dict[Any, Any]) -> Any:
    """Return the one kind of dict that keeps attributes through `torch.load`'s default reader."""
    config = OrderedDict(entries)
    names = [key for key in entries if isinstance(key, str) and not hasattr(config, key)]
    vars(config).update({name: entries[name] for name in names})
    return config


def _forget_listings(path: str | Path) -> None:
    """Clear the cache of the client with which Lightning looks for checkpoints."""
    if is_remote(path):
        get_filesystem(path).invalidate_cache()


class ExactResume(pl.Callback):
    """A callback that saves what Lightning doesn't: parameter names, generators and data order.

    It notes the generators' states as each epoch begins. A run that is resumed mid-epoch starts
    that epoch's data from them, and discards the batches already used.

    Args:
        hyperparameters: "keep" resumes with the learning rate and the like that you now give, and
            "restore" with the saved ones. By default it restores, and warns of each change.
    """

    def __init__(self, *, hyperparameters: HyperparameterPolicy | None = None) -> None:
        check_hyperparameters(hyperparameters)
        self._hyperparameters = hyperparameters
        # The settings of each optimizer's groups as they were built, here and in the saved run.
        self._built_with: list[list[group_settings.Settings]] = []
        self._saved_built_with: list[list[group_settings.Settings]] | None = None
        self._schedulers: list[interop.BuiltSchedulers] = []
        self._plateaus: dict[int, float] = {}
        self._trainer: pl.Trainer | None = None
        # The generators' states before the loader was made, and as the epoch began.
        self._before_loader: Any = None
        self._epoch_start: Any = None
        # What a checkpoint had, until the run has got that far.
        self._pending: Any = None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._trainer, self._pending = trainer, None
        self._saved_built_with = None
        self._before_loader = interop.global_generators()

    def state_dict(self) -> dict[str, Any]:
        """Return every rank's random states."""
        if self._trainer is None:
            return {}
        local = self._pending or {
            "now": _generators(self._trainer),
            "before_loader": self._before_loader,
            "epoch_start": self._epoch_start,
        }
        ranks = [local] * self._trainer.world_size
        if len(ranks) > 1:
            torch.distributed.all_gather_object(ranks, local)
        return {"ranks": ranks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep this rank's random states, to be set as the resumed run gets to each."""
        trainer, ranks = self._trainer, state_dict["ranks"]
        if trainer is None or trainer.state.fn != "fit":
            return
        if len(ranks) != trainer.world_size:
            warn(f"the run had {len(ranks)} processes and now has {trainer.world_size}: not exact")
            return
        self._pending = ranks[trainer.global_rank]
        self._before_loader = self._pending["before_loader"]
        interop.set_global_generators(self._before_loader)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Add the parameters' names to the optimizers' groups."""
        names = {id(parameter): name for name, parameter in pl_module.named_parameters()}
        named = []
        for index, optimizer in enumerate(trainer.optimizers):
            state_dict = checkpoint["optimizer_states"][index]
            groups = _named_groups(state_dict.get("param_groups", []), optimizer, names)
            if groups is not None:
                state_dict["param_groups"][:] = groups
                named.append(index)
        checkpoint["callbacks"][self.state_key]["named"] = named
        checkpoint["callbacks"][self.state_key][BUILT_WITH] = self._built_with
        checkpoint["callbacks"][self.state_key][_PLATEAUS] = _unseen_metrics(trainer)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Take out the names that were added, or warn if this callback did not save the run."""
        if trainer.state.fn == "fit":
            self._settle_patience(trainer, checkpoint.get("callbacks", {}))
        state = checkpoint.get("callbacks", {}).get(self.state_key)
        self._saved_built_with = (state or {}).get(BUILT_WITH, [])
        self._plateaus = (state or {}).get(_PLATEAUS, {})
        if state is None:
            if trainer.state.fn == "fit":
                warn("the checkpoint has no random state, so the run won't resume exactly")
            return
        # An optimizer that has names refuses a further group without them.
        for index in state["named"]:
            for group in checkpoint["optimizer_states"][index]["param_groups"]:
                group.pop(_PARAMETER_NAMES, None)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Note the optimizers' settings, and note or set the generators for the loader."""
        self._built_with = [
            list(map(group_settings.chosen, optimizer.param_groups))
            for optimizer in trainer.optimizers
        ]
        self._schedulers = [
            interop.BuiltSchedulers(optimizer, _schedulers_of(trainer, optimizer))
            for optimizer in trainer.optimizers
        ]
        # The first epoch's iterator is made as the loader is set up, before any epoch's hook.
        if trainer.train_dataloader is not None:
            return
        if self._pending:
            interop.set_global_generators(self._before_loader)
        else:
            self._before_loader = interop.global_generators()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """See to changed settings, and have the epoch loop call `_begin_epoch`."""
        if self._saved_built_with is not None:
            self._settle(trainer, self._saved_built_with)
            for index, config in enumerate(trainer.lr_scheduler_configs):
                if index in self._plateaus and config.reduce_on_plateau:
                    pl_module.lr_scheduler_step(config.scheduler, self._plateaus[index])
        # No hook comes between the last one that may draw and the making of the iterator.
        loop: Any = trainer.fit_loop.epoch_loop

        def on_run_start(fetcher: Any) -> None:
            self._begin_epoch(trainer, fetcher)
            type(loop).on_run_start(loop, fetcher)

        loop.on_run_start = on_run_start

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Set the generators of a resumed run, before the module's hook can draw from them."""
        if self._pending:
            _set_generators(trainer, self._pending["now"])
            self._pending = {**self._pending, "now": None}

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if "on_run_start" in vars(trainer.fit_loop.epoch_loop):
            del trainer.fit_loop.epoch_loop.on_run_start

    def _settle(self, trainer: pl.Trainer, saved: list[list[group_settings.Settings]]) -> None:
        """Keep, or warn of, the settings that Lightning has replaced by the saved ones."""
        for index, optimizer in enumerate(trainer.optimizers):
            wanted = [dict(settings) for settings in self._built_with[index]]
            # What the saved run was built with too has been moved by training, not by the user.
            for settings, first in zip(wanted, saved[index] if saved else [], strict=False):
                for key in first.keys() & settings.keys():
                    if not differ(settings[key], first[key]):
                        del settings[key]
            driving = _schedulers_of(trainer, optimizer)
            self._schedulers[index].settle(optimizer, driving, self._hyperparameters)
            group_settings.settle(optimizer, driving, wanted, self._hyperparameters)
        if saved and self._hyperparameters != "keep":
            self._built_with = saved  # The run goes on with those.

    def _settle_patience(self, trainer: pl.Trainer, saved: Mapping[str, Any]) -> None:
        """Keep, or warn of, the patience that each EarlyStopping is about to load."""
        for stopper in trainer.early_stopping_callbacks:
            state = saved.get(stopper.state_key, {})
            if state.get("patience", stopper.patience) == stopper.patience:
                continue
            if self._hyperparameters == "keep":
                state["patience"] = stopper.patience
            elif self._hyperparameters is None:
                changed = change("patience", stopper.patience, state["patience"])
                warn_from_callback(type(stopper).__name__, [changed])

    def _begin_epoch(self, trainer: pl.Trainer, fetcher: Any) -> None:
        """Note the generators' states or, in a resumed run, bring the data to where it was."""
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
        if not used:  # Lightning counts the batches, so the loader has not seen its pass end.
            for loader in loaders:
                if isinstance(loader, ResumableLoader):
                    loader.end_epoch()
            loaders = [loader for loader in loaders if not isinstance(loader, ResumableLoader)]
        if any(hasattr(loader, "load_state_dict") for loader in loaders):
            return  # Lightning has restored their positions.
        if any(getattr(loader, "persistent_workers", False) for loader in loaders):
            warn("persistent workers keep random state that cannot be saved: not an exact resume")
        _set_generators(trainer, self._epoch_start)
        # Lightning leaves this out when it resumes mid-epoch, and in later releases at any resume.
        loop = trainer.fit_loop
        is_left_out = loop.epoch_loop.restarting or getattr(loop, "is_resuming", False)
        if trainer.current_epoch > 0 and is_left_out:
            iter(fetcher)
        if used:
            with suppress(StopIteration):
                for _ in range(used):
                    next(fetcher)
            fetcher.fetched -= used  # Lightning adds them itself.
            _set_generators(trainer, now)


def _named_groups(
    saved_groups: list[dict[str, Any]], optimizer: Any, names: Mapping[int, str]
) -> list[dict[str, Any]] | None:
    """Return a state dict's groups with their parameters' names; None if none are to be added."""
    if not saved_groups or len(saved_groups) != len(optimizer.param_groups):
        return None
    groups = []
    for saved, live in zip(saved_groups, optimizer.param_groups, strict=True):
        group_names = [names.get(id(parameter)) for parameter in live["params"]]
        fits = len(group_names) == len(saved["params"]) and None not in group_names
        if not fits or _PARAMETER_NAMES in saved:
            return None
        groups.append({**saved, _PARAMETER_NAMES: group_names})
    return groups


def _schedulers_of(trainer: pl.Trainer, optimizer: Any) -> list[Any]:
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return [scheduler for scheduler in schedulers if scheduler.optimizer is optimizer]


def _unseen_metrics(trainer: pl.Trainer) -> dict[int, float]:
    """Return, by scheduler, the metric that a ReduceLROnPlateau is given just after this save.

    A run that resumes from an epoch's end would go without that step.
    """
    loop: Any = trainer.fit_loop
    progress = loop.epoch_progress.current
    if progress.processed <= progress.completed or not loop.epoch_loop._num_ready_batches_reached():
        return {}
    return {
        index: float(trainer.callback_metrics[config.monitor])
        for index, config in enumerate(trainer.lr_scheduler_configs)
        if config.reduce_on_plateau
        and config.interval == "epoch"
        and (trainer.current_epoch + 1) % config.frequency == 0
        and config.monitor in trainer.callback_metrics
    }


def _works_between_epochs(trainer: pl.Trainer) -> bool:
    """Tell whether any of the user's code runs between two epochs."""
    hooks = ("on_train_epoch_end", "on_train_epoch_start")
    overrides = any(is_overridden(hook, trainer.lightning_module) for hook in hooks)
    return overrides or trainer.enable_validation


def _loaders(trainer: pl.Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def _generators(trainer: pl.Trainer) -> dict[str, Any]:
    """Return the states of the global generators, and of those in the training loaders."""
    loaders = interop.loader_generators(_loaders(trainer))
    return {"global": interop.global_generators(), "loaders": loaders}


def _set_generators(trainer: pl.Trainer, state: Mapping[str, Any]) -> None:
    interop.set_global_generators(state["global"])
    interop.set_loader_generators(_loaders(trainer), state["loaders"])
