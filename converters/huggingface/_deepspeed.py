"""The saves that DeepSpeed makes inside a Trainer's or Accelerate's folder.

They have the optimizer. They have the weights too, which count if the folder has none of its own.
"""

import re
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.torch.optimizers import ParsedOptimizer
from ckptfmt._model.checkpoint import Checkpoint, rename_parameters
from ckptfmt._model.errors import quote_names
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import Role, role_of
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.source import Source
from ckptfmt.converters.deepspeed import masters, reader, tags
from ckptfmt.converters.huggingface import _models, _names
from ckptfmt.converters.huggingface._models import Model
from ckptfmt.converters.safetensors import model_folder

# Accelerate has a tag for each model. Trainer has one, named after the step.
_ACCELERATE_TAG = re.compile(r"pytorch_model(?P<number>_\d+)?")
# PEFT leaves its adapter's name out of the keys that it saves.
_ADAPTER_NAME = re.compile(r"(\.modules_to_save)?\.default(?=\.|$)")


class Engines:
    """DeepSpeed's saves in a folder, of which most folders have none."""

    def __init__(self, folder: Source) -> None:
        self._folder = folder
        self._is_adapter = _names.ADAPTER_CONFIG in folder.listing()
        # The end of its files' stems, such as "" or "_1" → a save.
        self._saves: dict[str, ReadResult] = {}
        all_tags = tags.tags_in(folder)
        if not all_tags or any(map(_names.is_optimizer, folder.listing())):
            return
        newest = tags.newest(folder, all_tags) if self._has_pointer else None
        matches = list(filter(None, map(_ACCELERATE_TAG.fullmatch, all_tags)))
        if matches and newest in (None, *(match[0] for match in matches)):
            chosen = {match["number"] or "": match[0] for match in matches}
        else:
            chosen = {"": tags.newest(folder, all_tags)}
        self._saves = {number: reader.read_tag(folder, tag) for number, tag in chosen.items()}

    @property
    def _has_pointer(self) -> bool:
        return any(name in self._folder.listing() for name in tags.POINTERS)

    @property
    def step(self) -> int | None:
        return next((save.checkpoint.step for save in self._saves.values()), None)

    @property
    def notes(self) -> list[str]:
        return [note for save in self._saves.values() for note in save.notes]

    @property
    def left_out(self) -> list[str]:
        return [item for save in self._saves.values() for item in save.left_out]

    def _stem(self, number: str) -> str:
        return "adapter_model" if self._is_adapter else model_folder.MAIN_STEM + number

    def _key(self, name: str) -> str:
        """Return what the folder's own files call a weight of the live model."""
        return _ADAPTER_NAME.sub("", name) if self._is_adapter else name

    def complete(self, models: list[Model]) -> list[Model]:
        """Return the folder's models, and DeepSpeed's in place of any that is absent or hollow."""
        by_stem = {model.layout["stem"]: model for model in models}
        for number, save in self._saves.items():
            stem = self._stem(number)
            if stem not in by_stem or _is_hollow(by_stem[stem], save.checkpoint):
                by_stem[stem] = self._model_of(stem, save.checkpoint)
        return list(by_stem.values())

    def _model_of(self, stem: str, checkpoint: Checkpoint) -> Model:
        names = [n for n in checkpoint.weights if not self._is_adapter or self._key(n) != n]
        return Model(
            _models.new_layout(stem),
            weights={self._key(name): checkpoint.weights[name] for name in names},
            kinds={self._key(n): checkpoint.kinds[n] for n in names if n in checkpoint.kinds},
        )

    def optimizers(self, models: list[Model]) -> tuple[dict[str, ParsedOptimizer], list[str]]:
        """Return each optimizer by the name of the file that would hold it, and notes."""
        by_stem = {model.layout["stem"]: model for model in models}
        optimizers, unmatched = {}, []
        for number, save in self._saves.items():
            if save.checkpoint.optimizers:
                name = f"optimizer{number}.bin" if len(self._saves) > 1 else "optimizer.pt"
                optimizers[name], lacking = self._bound(save, by_stem[self._stem(number)])
                unmatched += lacking
        note = f"DeepSpeed trained {quote_names(unmatched)}, which the folder's model doesn't name"
        return optimizers, [note] if unmatched else []

    def _bound(self, save: ReadResult, model: Model) -> tuple[ParsedOptimizer, list[str]]:
        """Give an optimizer the names of a model's weights, and return also those that it lacks."""
        [optimizer], weights = save.checkpoint.optimizers.values(), save.checkpoint.weights
        # Of the names of a tied weight, the model's file may have any one.
        keys: dict[object, str] = {}
        for name, weight in weights.items():
            key = self._key(name)
            if key in model.weights and model.weights[key].shape == weight.shape:
                keys.setdefault(weight._identity, key)
        slots, renamed, lacking = dict(optimizer.slots), {}, []
        for name in filter(weights.__contains__, optimizer.parameters):
            stored_key = keys.get(weights[name]._identity)
            renamed[name] = model.layout["prefix"] + (stored_key or name)
            if stored_key is None:
                lacking.append(name)
            elif name in slots and model.weights[stored_key] is not weights[name]:
                slots[name] = self._checked_slots(
                    optimizer, name, weights[name], model.weights[stored_key]
                )
        in_use = {slot for values in slots.values() for slot in values}
        roles = {slot: role for slot, role in optimizer.roles.items() if slot in in_use}
        bound = rename_parameters(replace(optimizer, slots=slots, roles=roles), renamed)
        return ParsedOptimizer(bound, {}, save.binding_notes), lacking

    def _checked_slots(
        self, optimizer: Optimizer, name: str, weight: Tensor, stored: Tensor
    ) -> dict[str, Any]:
        """Return a parameter's slots, which can be read only if the folder's weight is that one."""
        slots = dict(optimizer.slots[name])
        for slot, value in optimizer.slots[name].items():
            # zero_to_fp32.py puts the masters themselves into the folder.
            if role_of(optimizer, slot) == Role.MASTER and value.dtype == stored.dtype:
                weight = slots.pop(slot)
        return masters.checked(slots, name, weight, stored, self._folder.name)

    def state(self) -> dict[str, Any]:
        """Return the saves' other state, by the names of files that the folder could hold it in."""
        state = {}
        has_scheduler = any(name.startswith("scheduler") for name in self._folder.listing())
        for number, save in self._saves.items():
            entries = dict(save.checkpoint.state)
            if save.checkpoint.epoch is not None:
                entries["epoch"] = save.checkpoint.epoch
            if reader.SCHEDULER in entries and not has_scheduler:
                state[f"scheduler{number}.pt"] = entries.pop(reader.SCHEDULER)
            state[f"deepspeed_state{number}.pt"] = entries
        return state


def _is_hollow(model: Model, saved: Checkpoint) -> bool:
    """Tell whether a model was saved under stage 3 without gathering its weights."""
    empty = sum(weight.size == 0 for weight in model.weights.values())
    really_empty = sum(weight.size == 0 for weight in saved.weights.values())
    return not model.weights or empty > really_empty
