"""A callback with which `fit` saves after each epoch, and resumes by itself."""

import inspect
import os
import traceback
from typing import Any
from weakref import WeakValueDictionary

import keras
from keras.src.trainers.epoch_iterator import EpochIterator

from ckptfmt._live.arguments import HyperparameterPolicy, check_hyperparameters
from ckptfmt._live.manager.manager import Manager
from ckptfmt._live.restore import has_saves
from ckptfmt._model.errors import RefusedError, UnsupportedError, warn
from ckptfmt._storage.files import is_remote
from ckptfmt.keras._capture import save
from ckptfmt.keras._restore import resume
from ckptfmt.keras._settings import note_first_rates

# The entry of the saved state that has what only `fit` knows.
_FIT = "fit"
_OPTIONS = inspect.signature(save).parameters.keys()
# Keras's callbacks that watch a metric → what they remember, and forget whenever `fit` starts.
_MEMORIES = {
    keras.callbacks.EarlyStopping: ("best", "wait", "best_epoch", "best_weights", "stopped_epoch"),
    keras.callbacks.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best",),
}
# A folder → the model that has come to the end of the `fit` that made its last save.
_UP_TO_DATE: WeakValueDictionary[str, Any] = WeakValueDictionary()


class Checkpointer(keras.callbacks.Callback):  # type: ignore[misc]
    """A callback that resumes `fit` from a folder's last sound save, and saves after each epoch.

    The epoch's logs are in each save's state, so a Manager can keep the best by "val_loss".

    Args:
        folder: a Manager; or a path or a URL, in which the last two saves are kept.
        hyperparameters: "keep" resumes with the learning rate and the like that you now give, and
            "restore" with the saved ones. By default it restores, and warns of each change.
        objects: as for `save` and `restore`.

    Attributes:
        manager: the Manager of the saves.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | Manager,
        *,
        hyperparameters: HyperparameterPolicy | None = None,
        **objects: Any,
    ) -> None:
        super().__init__()
        check_hyperparameters(hyperparameters)
        self._hyperparameters = hyperparameters
        self._is_save_of_later_fit = False
        self.manager = folder if isinstance(folder, Manager) else Manager(folder, keep_last=2)
        self._objects = objects
        self._callbacks: list[Any] = []
        self._epochs: Any = None
        self._last_batch = 0

    def on_train_begin(self, logs: Any = None) -> None:
        """Restore the run, if there is a save, and have `fit` begin at the next epoch."""
        callback_list = _in_callers(keras.callbacks.CallbackList)
        callbacks = callback_list.callbacks
        if callbacks[-1] is not self:
            # Others reset themselves now, and change the run at an epoch's end, so this goes last.
            callback_list.callbacks = [*(other for other in callbacks if other is not self), self]
            callbacks.append(self)  # The running loop is over the old list.
            return
        self._callbacks, self._epochs = callbacks, _in_callers(EpochIterator)
        self._is_save_of_later_fit = False
        if _UP_TO_DATE.pop(self._folder_key(), None) is self.model:
            note_first_rates(self.model)
            if has_saves(self.manager):
                self.manager.load().close()  # A new Manager thus goes on pruning the same run.
            return  # The run never stopped, and what was done to it between two fits stands.
        restored = resume(
            self.manager, self.model, hyperparameters=self._hyperparameters, **self._objects
        )
        if restored is None:
            return
        if restored.epoch is None:
            raise RefusedError(
                f"the last save in {self.manager.folder} has no epoch for fit to go on from; "
                "restore it yourself, and give the Checkpointer a new folder"
            )
        self._set_fit_state(restored.state.get(_FIT, {}))
        has_stopped = any(map(_has_stopped_early, callbacks))
        self.model._initial_epoch = self.params["epochs"] if has_stopped else restored.epoch
        if self.model._initial_epoch >= self.params["epochs"]:
            planned = restored.state.get(_FIT, {}).get("epochs", restored.epoch)
            self._is_save_of_later_fit = planned != self.params["epochs"]
            warn(
                f"the run in {self.manager.folder} has ended at epoch {restored.epoch}, so fit "
                "only restores it; a new run needs a new folder"
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.model._initial_epoch = None  # It would shorten the next `fit` too.

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._last_batch = batch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Save, unless a callback has stopped the run before the epoch was complete."""
        steps = self._epochs.num_batches
        is_complete = steps and self._last_batch + self._epochs.steps_per_execution >= steps
        if self.model.stop_training and not is_complete:
            return
        # A metric's name must not be taken for one of save's options.
        scores = {name: value for name, value in (logs or {}).items() if name not in _OPTIONS}
        state = {**scores, **self._objects, _FIT: self._fit_state()}
        save(self.manager, self.model, epoch=epoch + 1, **state)

    def on_train_end(self, logs: Any = None) -> None:
        self.model._initial_epoch = None
        self._callbacks, self._epochs = [], None
        self.manager.wait()
        if not self._is_save_of_later_fit:
            _UP_TO_DATE[self._folder_key()] = self.model

    def _folder_key(self) -> str:
        folder = self.manager.folder
        return str(folder) if is_remote(folder) else os.path.realpath(folder)

    def _watchers(self) -> list[tuple[str, Any, tuple[str, ...]]]:
        """Return each callback that has a memory, with a key and the names of that memory."""
        watchers = []
        for kind, names in _MEMORIES.items():
            callbacks = [callback for callback in self._callbacks if isinstance(callback, kind)]
            for number, callback in enumerate(callbacks):
                watchers.append((f"{kind.__name__} {number} {callback.monitor}", callback, names))
        return watchers

    def _fit_state(self) -> dict[str, Any]:
        epochs = self._epochs
        return {
            "epochs": self.params["epochs"],
            # Arrays are shuffled by the number of epochs that this call of `fit` has run.
            "shuffles": getattr(epochs.data_adapter, "_epoch", None),
            "is_within_data": bool(epochs.steps_per_epoch and epochs._steps_seen),
            "callbacks": {
                key: {name: getattr(callback, name) for name in names}
                for key, callback, names in self._watchers()
            },
        }

    def _set_fit_state(self, state: dict[str, Any]) -> None:
        if state.get("shuffles") is not None and hasattr(self._epochs.data_adapter, "_epoch"):
            self._epochs.data_adapter._epoch = state["shuffles"]
        if state.get("is_within_data"):
            warn(
                "with steps_per_epoch, the run was saved part of the way through its data, which "
                "fit begins again: not an exact resume"
            )
        for key, callback, names in self._watchers():
            memory = state.get("callbacks", {}).get(key, {})
            vars(callback).update({name: memory[name] for name in names if name in memory})


def _has_stopped_early(callback: Any) -> bool:
    is_stopper = isinstance(callback, keras.callbacks.EarlyStopping)
    return is_stopper and bool(callback.stopped_epoch) and callback.wait >= callback.patience


def _in_callers(kind: type) -> Any:
    """Return the nearest caller's local variable of a class. `fit` hands a callback neither."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        for value in frame.f_locals.values():
            if issubclass(type(value), kind):
                return value
    raise UnsupportedError("a Checkpointer works within fit; in a loop of your own, call save")
