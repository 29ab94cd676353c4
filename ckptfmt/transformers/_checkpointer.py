"""The Trainer's callback."""

from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel, TrainerCallback

from ckptfmt._files.runs.trainer_seal import UNFINISHED
from ckptfmt._live import group_settings
from ckptfmt._live.arguments import HyperparameterPolicy, check_hyperparameters
from ckptfmt._live.manager.background import BackgroundJob
from ckptfmt._model.errors import RefusedError, warn
from ckptfmt.converters.safetensors.model_folder import TRAINING_ARGS
from ckptfmt.torch import interop
from ckptfmt.transformers import _names, _saves, _settings, _training_state

# An attribute of the TrainingArguments, with the user's values of those that are overridden. It
# is kept there so that whoever gets the arguments after an exception can put the values back.
_OVERRIDDEN = "_ckptfmt_overridden"


class Checkpointer(TrainerCallback):
    """A callback that names, checksums and commits each save, before any older one is deleted.

    The TrainingArguments still say when to save and how many to keep, and the folders remain
    ones that a Trainer without this callback resumes from.

    Args:
        background: go on training once the weights are written, while a thread does the rest.
        hyperparameters: "keep" resumes with the learning rate and the like that you now give, and
            "restore" with the saved ones. By default it restores, and warns of each change.
    """

    def __init__(
        self, *, background: bool = False, hyperparameters: HyperparameterPolicy | None = None
    ) -> None:
        check_hyperparameters(hyperparameters)
        self._hyperparameters = hyperparameters
        # The settings of an optimizer and a scheduler that the user gave to the Trainer.
        self._given: list[group_settings.Settings] = []
        self._given_scheduler: interop.BuiltSchedulers | None = None
        self._background = background
        self._job: BackgroundJob | None = None
        self._naming_hook: Any = None

    def wait(self) -> None:
        """Return once a background save is durable, or raise its error."""
        if (job := self._job) is not None:
            job.join()
            self._job = None
            job.report()

    def on_init_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        groups = getattr(objects["optimizer"], "param_groups", [])
        self._given = list(map(group_settings.chosen, groups))
        scheduler = objects["lr_scheduler"] if groups else None
        if scheduler is not None:
            self._given_scheduler = interop.BuiltSchedulers(objects["optimizer"], [scheduler])

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """Check and complete what the Trainer has loaded, and have its next saves marked."""
        self.wait()
        _put_back(args)
        self._stop_naming()
        optimizer = _innermost(objects["optimizer"])
        names = _names.SlotNames(objects["model"])
        # Accelerate may have wrapped it.
        scheduler = getattr(objects["lr_scheduler"], "scheduler", objects["lr_scheduler"])
        if state.global_step > 0:
            _complete_resume(args, state, objects)
            names.rebind(optimizer)
            self._settle(args, optimizer, scheduler)
        if state.global_step == 0 or self._hyperparameters == "keep":
            _settings.note_first_rates(optimizer, scheduler)
        if hasattr(optimizer, "_optimizer_state_dict_post_hooks"):  # DeepSpeed's has no hooks.
            self._naming_hook = optimizer.register_state_dict_post_hook(names.add_to)
        if state.is_hyper_param_search:
            warn("a callback is not told a trial's folder, so its saves are left to the Trainer")
        else:
            state.stateful_callbacks[UNFINISHED] = {}

    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        _put_back(args)
        if self._job is not None and not self._job.is_running:
            self.wait()

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """Take over the deleting, and perhaps the optimizer, for a save that may now follow."""
        if state.is_hyper_param_search:
            return
        may_save = control.should_save or (control.should_evaluate and args.save_strategy == "best")
        if may_save:
            self.wait()
        _override(args, save_total_limit=None)
        # A push to the Hub starts before any callback has seen the save.
        is_wanted = self._background and may_save and not args.push_to_hub
        if is_wanted and _is_replicated(args, objects["optimizer"]):
            _override(args, save_only_model=True)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.on_step_end(args, state, control, **objects)

    def on_save(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """Write what the Trainer has left out, commit the save, and delete the surplus."""
        if state.is_hyper_param_search:
            return
        was_model_only = args.save_only_model
        _put_back(args)
        self.wait()
        path = _saves.path_of(args.output_dir, state.global_step)
        files = {}
        if was_model_only and not args.save_only_model:
            _training_state.write(path, _training_state.generators_file(args))
            if args.should_save:
                files = _training_state.shared_files(objects["optimizer"], objects["lr_scheduler"])
        _meet()  # Every process has now written its files.
        if args.should_save:
            _training_state.write(path, {TRAINING_ARGS: args})  # Without our overrides.
            save = _saves.NewSave(
                path, state.global_step, args.save_total_limit, state.best_model_checkpoint
            )
            if self._background:
                self._job = BackgroundJob(partial(_finish, save, files))
            else:
                _finish(save, files)
        if not self._background:
            _meet()
        # At the end of training, a Trainer may delete the last save in favour of the best.
        _override(args, save_total_limit=None)

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """Wait for the last save, and check the best model if the Trainer has loaded it."""
        _put_back(args)
        self._stop_naming()
        state.stateful_callbacks.pop(UNFINISHED, None)
        self.wait()
        _meet()
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            _saves.verify(state.best_model_checkpoint)
            _complete_weights(args, objects, state.best_model_checkpoint)

    def _settle(self, args: Any, optimizer: Any, scheduler: Any) -> None:
        """Keep, or warn of, the settings that the Trainer has replaced by the saved ones."""
        if not hasattr(optimizer, "param_groups"):
            return
        if built := self._given_scheduler or _settings.built_scheduler(args, optimizer, scheduler):
            built.settle(optimizer, [scheduler], self._hyperparameters)
        wanted = self._given or _settings.of_arguments(args, optimizer)
        if self._hyperparameters != "keep":
            wanted = _settings.without_moved_rates(wanted, optimizer, scheduler)
        group_settings.settle(optimizer, [scheduler], wanted, self._hyperparameters)

    def _stop_naming(self) -> None:
        if self._naming_hook is not None:
            self._naming_hook.remove()
            self._naming_hook = None


def _finish(save: _saves.NewSave, files: dict[str, Any]) -> list[str]:
    """Write the remaining files and commit. As a background job, it has no warnings to return."""
    _training_state.write(save.path, files)
    files.clear()
    save.finish()
    return []


def _override(args: Any, **settings: Any) -> None:
    originals = vars(args).setdefault(_OVERRIDDEN, {})
    for name, value in settings.items():
        originals.setdefault(name, getattr(args, name))
        setattr(args, name, value)


def _put_back(args: Any) -> None:
    for name, value in vars(args).pop(_OVERRIDDEN, {}).items():
        setattr(args, name, value)


def _meet() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.barrier()


def _innermost(optimizer: Any) -> Any:
    """Return the optimizer within Accelerate's wrappers, which pile up with each `train`."""
    while hasattr(optimizer, "accelerator_state"):
        optimizer = optimizer.optimizer
    return optimizer


def _is_replicated(args: Any, optimizer: Any) -> bool:
    return hasattr(optimizer, "accelerator_state") and _training_state.is_replicated(
        args, optimizer
    )


def _complete_resume(args: Any, state: Any, objects: dict[str, Any]) -> None:
    """Refuse a save that is unfinished or damaged, and load the weights that were passed over."""
    advice = "resume from ckptfmt.transformers.latest(output_dir)"
    if UNFINISHED in state.stateful_callbacks:
        raise RefusedError(f"the save of step {state.global_step} did not finish; {advice}")
    path = _saves.resumed_folder(args.output_dir, state)
    if path is not None:
        _saves.verify(path)
        _complete_weights(args, objects, path)
    elif _loads_by_name(args, objects):
        names = _names.saved_names(objects["model"])
        if any(live != saved for live, saved in names.items()):
            raise RefusedError(
                "this model's weights are saved under other names than it has, so the Trainer "
                f"has not loaded them, and a callback is not told their folder; {advice}"
            )
    has_stepped = getattr(objects["lr_scheduler"], "last_epoch", None) != 0
    if not has_stepped and not objects["optimizer"].state:
        warn("the checkpoint has no optimizer, so its state and the schedule start again")


def _loads_by_name(args: Any, objects: dict[str, Any]) -> bool:
    """Tell whether the Trainer hands the file's weights to `load_state_dict`, as they are."""
    model = objects["model"]
    is_whole_model = isinstance(model, PreTrainedModel) and not _names.is_peft(model)
    return is_whole_model and _is_replicated(args, objects["optimizer"])


def _complete_weights(args: Any, objects: dict[str, Any], path: str) -> None:
    """Load a save's weights again if some have other names, which a Trainer merely logs."""
    model = objects["model"]
    if _loads_by_name(args, objects) and _saves.weight_names(path) - model.state_dict().keys():
        _names.load_renamed(model, path)
