"""The names that a model's parameters have in its files, which are not always the live ones."""

import copy
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.import_utils import is_peft_available

from ckptfmt._model.errors import RefusedError, quote_names

# Where torch has the names of a group's parameters.
_PARAMETER_NAMES = "param_names"


def is_peft(model: Any) -> bool:
    return hasattr(model, "peft_config")


def saved_names(model: torch.nn.Module) -> dict[str, str]:
    """Return each parameter's live name → the name under which `save_pretrained` writes it.

    A parameter that is not written, or is written in pieces, keeps its live name.
    """
    stand_ins = {
        name: torch.empty(parameter.shape, device="meta")
        for name, parameter in model.named_parameters()
    }
    written = {id(value): name for name, value in _as_written(model, dict(stand_ins)).items()}
    return {name: written.get(id(value), name) for name, value in stand_ins.items()}


def _as_written(model: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
    if is_peft(model) and is_peft_available():
        import peft

        if isinstance(model, peft.PeftModel) and not model.active_peft_config.is_prompt_learning:
            state_dict = peft.get_peft_model_state_dict(
                model,
                model.state_dict() | state_dict,
                adapter_name=model.active_adapters[0],
                save_embedding_layers=False,
            )
    elif isinstance(model, PreTrainedModel):
        state_dict = revert_weight_conversion(model, state_dict)
    return state_dict


def load_renamed(model: Any, path: str) -> None:
    """Load weights that are saved under other names, as only `from_pretrained` knows how to."""
    dtypes = {parameter.dtype for parameter in model.parameters()}
    saved, report = type(model).from_pretrained(
        path,
        config=copy.deepcopy(model.config),
        dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise RefusedError(f"it has no weights for {quote_names(missing)}", path=path)
    model.load_state_dict(saved.state_dict())


class SlotNames:
    """Puts the parameters' names into an optimizer's state dicts, and goes by them in a resume."""

    def __init__(self, model: torch.nn.Module) -> None:
        names = saved_names(model)
        self._parameters = {names[name]: value for name, value in model.named_parameters()}
        self._names = {id(value): name for name, value in self._parameters.items()}

    def _of_groups(self, optimizer: Any) -> list[list[str]] | None:
        """Return each group's names; None if the optimizer has tensors that the model lacks."""
        try:
            return [
                [self._names[id(parameter)] for parameter in group["params"]]
                for group in optimizer.param_groups
            ]
        except KeyError:
            return None

    def add_to(self, optimizer: Any, state_dict: dict[str, Any]) -> None:
        """Name the parameters of a state dict's groups, as a hook of `Optimizer.state_dict`."""
        names, groups = self._of_groups(optimizer), state_dict.get("param_groups", [])
        if names is not None and list(map(len, names)) == [len(g["params"]) for g in groups]:
            for group, group_names in zip(groups, names, strict=True):
                group.setdefault(_PARAMETER_NAMES, group_names)

    def rebind(self, optimizer: Any) -> None:
        """Move the slots that torch has loaded by position to the parameters that they name."""
        groups = optimizer.param_groups
        saved = [name for group in groups for name in group.get(_PARAMETER_NAMES, [])]
        live = [name for names in self._of_groups(optimizer) or [] for name in names]
        if not saved or not live or not self._parameters.keys() >= set(saved):
            return  # The names are the user's, or there are none.
        if differing := sorted(set(saved) ^ set(live)):
            raise RefusedError(
                f"the saved optimizer and this one differ in whether they train "
                f"{quote_names(differing)}; to train other weights, start a new run from "
                "from_pretrained(checkpoint)"
            )
        loaded = {
            owner: optimizer.state.pop(self._parameters[holder], None)
            for owner, holder in zip(saved, live, strict=True)
        }
        for name, slots in loaded.items():
            if slots is not None:
                optimizer.state[self._parameters[name]] = slots
        for group in groups:  # An optimizer that has names refuses a further group without them.
            del group[_PARAMETER_NAMES]
