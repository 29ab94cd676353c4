"""The model's weights: as the model file has them or, in stage 3, put together from the ranks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptfmt._frameworks.torch.vocabulary import tensor_in
from ckptfmt._model.arithmetic import cast
from ckptfmt._model.errors import InvalidFileError, UnsupportedError, quote_names
from ckptfmt._model.tensor import Tensor
from ckptfmt.converters.deepspeed._files import is_extra_state, placeholders_in
from ckptfmt.converters.deepspeed._partitions import cut_in_stripes, shapes_in, tensor_of


class Module(NamedTuple):
    """A module's state dict, sorted.

    Attributes:
        others: its entries that are no tensors.
    """

    weights: dict[str, Tensor]
    kinds: dict[str, str]
    others: dict[str, Any]

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The weights that an optimizer may train, each under its first name."""
        first_names: dict[object, str] = {}
        for name, weight in self.weights.items():
            if self.kinds.get(name) != "buffer":
                first_names.setdefault(weight._identity, name)
        return {name: self.weights[name] for name in first_names.values()}


def stored_in(model: Mapping[Any, Any]) -> Module:
    """Return the module as a model file has it, which in stage 3 is with placeholders."""
    module = Module({}, {}, {})
    buffers = set(model.get("buffer_names") or ())
    for name, value in model["module"].items():
        tensor = tensor_in(value)
        if tensor is None:
            module.others[name] = value
            continue
        module.weights[name] = tensor
        if "buffer_names" in model and not is_extra_state(name):
            module.kinds[name] = "buffer" if name in buffers else "parameter"
    if module.others and not module.weights:
        raise UnsupportedError(
            f"its model has no plain state dict, but {quote_names(module.others)}, as Megatron's "
            "has; load it in the program that trained it, and save the whole model from there"
        )
    return module


def gathered(models: list[Any], masters: Mapping[str, Tensor]) -> Module:
    """Return the module of stage 3. A trained weight is stored only as its master.

    Args:
        models: what each rank's model file holds.
    """
    first = models[0]
    module, aliases = stored_in(first), first.get("shared_params") or {}
    values = {**masters, **_frozen_weights(models)}
    placeholders = placeholders_in(first)
    for name in placeholders:
        if name in values and name not in aliases:
            _check_is_float(name, values[name], module.weights[name])
            module.weights[name] = cast(values[name], module.weights[name].dtype, name)

    lacking = []
    for name in placeholders:
        stored_name = aliases.get(name, name)
        if (
            stored_name not in module.weights
        ):  # It is tied to a weight that was left out on request.
            del module.weights[name]
        elif stored_name in values:
            module.weights[name] = module.weights[stored_name]
        else:
            lacking.append(name)
    if lacking:
        raise UnsupportedError(
            f"DeepSpeed saved no values for {quote_names(lacking)}, which were neither in the "
            "optimizer nor saved as frozen; save the weights with engine.save_16bit_model"
        )
    return module


def _check_is_float(name: str, value: Tensor, placeholder: Tensor) -> None:
    if value.dtype != placeholder.dtype and {value.dtype.kind, placeholder.dtype.kind} != {"float"}:
        raise InvalidFileError(f"{name!r} is {placeholder.dtype}, but was saved as {value.dtype}")


def _frozen_weights(models: list[Any]) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for name, shape in shapes_in(models[0].get("frozen_param_shapes") or {}).items():
        fragments = [tensor_of(model["frozen_param_fragments"][name]) for model in models]
        weights |= cut_in_stripes({name: shape})(fragments)
    return weights
