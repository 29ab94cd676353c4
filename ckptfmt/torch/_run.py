"""The live objects of a torch training run, sorted by what they are, and seen as a checkpoint."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ckptfmt._live.arguments import named_optimizers
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._model.flat import Namer
from ckptfmt._model.frozen_weights import FROZEN
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import AVERAGING, Role, is_average_name, role_of
from ckptfmt._model.tensor import Tensor
from ckptfmt.torch import _sharding, _tensors, _wrappers
from ckptfmt.torch._masters import find_masters, settle_ties
from ckptfmt.torch._memory import synchronize
from ckptfmt.torch._modules import LiveModule
from ckptfmt.torch._optimizers import LiveOptimizer, Parameter
from ckptfmt.torch._wrappers import is_optimizer

MODEL = "model"


class Run:
    """The modules, optimizers and other objects that were passed to torch's `save` or `restore`.

    Args:
        saved: the checkpoint that is to set the optimizers. It settles names that are in doubt.

    Attributes:
        modules: keyword → the module, and the prefix of its weights' names.
        model_keys: the keys of `modules` that were passed as the model, and are no averages.
        weights: name → live tensor.
        loose_names: the weights that are in no module.
        averages: keyword → weight name → live tensor, for modules that average a model.
        optimizers: name → optimizer, for those whose state dict has torch's usual form.
        objects: the other optimizers, and all else that was passed by keyword.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        objects: Mapping[str, Any],
        saved: Checkpoint | None = None,
    ) -> None:
        self.modules: dict[str, tuple[LiveModule, str]] = {}
        self.weights: dict[str, torch.Tensor] = {}
        self.averages: dict[str, dict[str, torch.Tensor]] = {}
        self.objects: dict[str, Any] = {}
        self.loose_names: list[str] = []
        self._kinds: dict[str, str] = {}
        self._frozen: set[str] = set()
        self._add_models(model)
        self.model_keys = [key for key in self.modules if key not in self.averages]
        optimizers = self._sort_arguments(optimizer, objects)
        # A lone optimizer is "main" however it was passed, unless the source knows its name.
        if len(optimizers) == 1 and not (saved and optimizers.keys() & saved.optimizers.keys()):
            optimizers = {"main": next(iter(optimizers.values()))}
        if clashes := optimizers.keys() & self.averages.keys():
            raise UsageError(f"{clashes.pop()!r} names both an optimizer and an averaged model")
        # A device may also still be copying into CPU memory, as it does for an offloaded state.
        for device in {weight.device for weight in self.weights.values()}:
            synchronize(device)
        parameters = self._name_parameters(optimizers, saved)
        self.optimizers = {
            name: LiveOptimizer(name, live, parameters) for name, live in optimizers.items()
        }

    def _add_models(self, model: Any) -> None:
        if isinstance(model, nn.Module):
            self._add_module(MODEL, model, "")
        elif isinstance(model, Mapping) and all(isinstance(m, nn.Module) for m in model.values()):
            for key, module in model.items():
                self._add_module(key, module, f"{key}.")
        else:
            raise UsageError(f"the model must be a module or a dict of them, not {type(model)}")

    def _sort_arguments(self, optimizer: Any, objects: Mapping[str, Any]) -> dict[str, Any]:
        """Add the modules, weights and objects, and return the optimizers of torch's usual form."""
        optimizers = {}
        for name, live in _checked_optimizers(optimizer).items():
            if _wrappers.is_opaque(live):
                self.objects["optimizer" if name == "main" else name] = live
            else:
                optimizers[name] = live
        for key, value in objects.items():
            is_taken = key in self.modules or key in self.objects
            if is_taken or (key in optimizers and is_optimizer(value)):
                raise UsageError(f"the keyword {key!r} is also the name of a model or an optimizer")
            if isinstance(value, nn.Module):
                self._add_module(key, value, f"{key}.")
            elif _tensors.is_dense(value) and value.requires_grad and value.is_leaf:
                self._add_loose_weight(key, value)
            elif is_optimizer(value) and not _wrappers.is_opaque(value):
                optimizers[key] = value
            else:
                self.objects[key] = value
        return optimizers

    def _add_module(self, key: str, live: nn.Module, prefix: str) -> None:
        module = LiveModule(live)
        is_average = isinstance(live, torch.optim.swa_utils.AveragedModel) or is_average_name(key)
        model_prefix = self._prefix_of_original(module) if is_average and prefix else None
        if model_prefix is not None:
            self._add_average(key, module, model_prefix)
            return
        self.modules[key] = module, prefix
        for name, tensor in module.tensors.items():
            self._add_weight(prefix + name, tensor, module.kind(tensor))
            if module.kind(tensor) == "parameter" and not module.holder(tensor).requires_grad:
                self._frozen.add(prefix + name)

    def _prefix_of_original(self, average: LiveModule) -> str | None:
        """Return the prefix of the model that this is a copy of, if there is exactly one."""
        prefixes = [
            prefix
            for key, (model, prefix) in self.modules.items()
            if key not in self.averages and model.shapes() == average.shapes()
        ]
        return prefixes[0] if len(prefixes) == 1 else None

    def _add_average(self, key: str, module: LiveModule, prefix: str) -> None:
        """Add a module whose tensors are averages of the weights with this prefix."""
        self.modules[key] = module, prefix
        self.averages[key] = {}
        for name in list(module.tensors):
            if prefix + name in self.weights:
                self.averages[key][prefix + name] = module.tensors[name]
            else:
                module.treat_as_state(name)

    def _add_loose_weight(self, name: str, tensor: torch.Tensor) -> None:
        self._add_weight(name, tensor, "parameter")
        self.loose_names.append(name)

    def _add_weight(self, name: str, tensor: torch.Tensor, kind: str | None) -> None:
        if name in self.weights:
            raise UsageError(f"two weights would be named {name!r}; choose another keyword")
        self.weights[name] = tensor
        if kind is not None:
            self._kinds[name] = kind

    def _name_parameters(
        self, optimizers: Mapping[str, Any], saved: Checkpoint | None
    ) -> dict[int, Parameter]:
        """Return a parameter for every optimized tensor, by its id().

        Such a tensor is a weight or a weight's master copy. Any other becomes an unnamed weight.
        """
        parameters: dict[int, Parameter] = {}
        for name, weight in self.weights.items():
            if id(weight) not in parameters:  # A tied weight goes by its first name.
                parameters[id(weight)] = Parameter(name, weight, weight)
        for module, prefix in self.modules.values():
            for name, weight in module.subclassed.items():
                parameters.setdefault(id(weight), Parameter(prefix + name, weight, weight))
        optimized = _optimized_tensors(optimizers.values())
        strays = {key: tensor for key, tensor in optimized.items() if key not in parameters}

        masters = self._take_listed_masters(strays)
        listed = set(map(id, masters.values()))
        narrow = {
            parameter.name: parameter.weight
            for key, parameter in parameters.items()
            if key not in optimized
            and parameter.name not in masters
            and _may_have_master(parameter.weight)
        }
        guessed = find_masters([t for key, t in strays.items() if key not in listed], narrow)
        if saved is not None:
            guessed = settle_ties(guessed, narrow, _master_order(saved, optimizers) or list(narrow))
        for name, master in (masters | guessed).items():
            parameters[id(master)] = Parameter(name, self.weights[name], master)

        strays |= _optimized_tensors(filter(is_optimizer, self.objects.values()))
        unnamed = [tensor for key, tensor in strays.items() if key not in parameters]
        namer = Namer(self.weights)
        for number, tensor in enumerate(unnamed):
            name = namer.claim(f"unnamed.{number}")
            self._add_loose_weight(name, tensor)
            parameters[id(tensor)] = Parameter(name, tensor, tensor)
        return parameters

    def _take_listed_masters(self, strays: Collection[int]) -> dict[str, torch.Tensor]:
        """Return weight name → master copy, as far as a dict that was passed by keyword tells.

        A list or dict of an optimizer's tensors leaves `objects`, since they are saved with it.
        """
        masters: dict[str, torch.Tensor] = {}
        for key, value in list(self.objects.items()):
            members = list(value.values()) if isinstance(value, dict) else value
            if type(members) in (list, tuple) and members and all(id(m) in strays for m in members):
                del self.objects[key]
                if isinstance(value, dict):
                    masters |= {name: value[name] for name in value if name in self.weights}
        return masters

    def loose_parameters(self) -> dict[str, torch.Tensor]:
        """Return the parameters whose gradients are in no optimizer's slots."""
        seen = {
            id(parameter.weight)
            for optimizer in self.optimizers.values()
            for group in optimizer.groups
            for parameter in group
        }
        loose = {}
        for name, weight in self.weights.items():
            if self._kinds.get(name) == "parameter" and id(weight) not in seen:
                seen.add(id(weight))
                loose[name] = weight
        return loose

    def special_state_dict(self) -> dict[str, Any] | None:
        """Return the models as one state dict, if they need more in it than their weights."""
        models = [model for key, model in self.modules.items() if key not in self.averages]
        if not any(module.others or module.subclassed for module, _ in models):
            return None
        state_dict: Any = OrderedDict()
        state_dict._metadata = OrderedDict()
        for module, prefix in models:
            for name, value in module.entries.items():
                state_dict[prefix + name] = value.detach() if torch.is_tensor(value) else value
            for path, version in module.versions().items():
                state_dict._metadata[(prefix + path).removesuffix(".")] = version
        return state_dict or None

    def checkpoint(self, *, gradients: bool = True) -> Checkpoint:
        """Return the weights and optimizers, as views of the live tensors."""
        tied: dict[object, Tensor] = {}
        weights = {}
        for name, live in self.weights.items():
            tensor = _tensors.lazy(live, name)
            if name in self._frozen:
                tensor = tensor._tagged([FROZEN])
            weights[name] = tied.setdefault(_tensors.place_in_memory(live), tensor)
        optimizers = {
            name: optimizer.capture(gradients=gradients)
            for name, optimizer in self.optimizers.items()
        }
        slot = Role.AVERAGE.value
        for key, averages in self.averages.items():
            slots = {name: {slot: _tensors.lazy(live, name)} for name, live in averages.items()}
            optimizers[key] = Optimizer(
                algorithm=AVERAGING, slots=slots, roles={slot: Role.AVERAGE}
            )
        return Checkpoint(weights=weights, kinds=self._kinds, optimizers=optimizers)


def modules_among(model: Any, objects: Mapping[str, Any]) -> dict[str, nn.Module]:
    """Return the modules that were passed, by keyword."""
    models = model if isinstance(model, Mapping) else {MODEL: model}
    passed = {**models, **objects}
    return {key: value for key, value in passed.items() if isinstance(value, nn.Module)}


def _checked_optimizers(given: Any) -> dict[str, Any]:
    """Return the optimizers by name, with this rank's part in place of a partitioned one."""
    optimizers = named_optimizers(given)
    for optimizer in optimizers.values():
        if not is_optimizer(optimizer):
            raise UsageError(f"a {type(optimizer).__name__} is no optimizer; pass it by keyword")
    return {name: _sharding.local_optimizer(optimizer) for name, optimizer in optimizers.items()}


def _optimized_tensors(optimizers: Iterable[Any]) -> dict[int, torch.Tensor]:
    """Return the tensors that these optimizers update, by their id()."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(tensor): tensor for group in groups for tensor in group["params"]}


def _may_have_master(weight: torch.Tensor) -> bool:
    return _tensors.is_dense(weight) and weight.requires_grad and weight.element_size() < 4


def _master_order(saved: Checkpoint, live_names: Collection[str]) -> list[str]:
    """Return the weights that have a saved master copy, in their optimizers' order."""
    names = [name for name in live_names if name in saved.optimizers] or list(saved.optimizers)
    order = []
    for name in names:
        optimizer = saved.optimizers[name]
        for parameter in optimizer.parameters:
            slots = optimizer.slots.get(parameter, {})
            if any(role_of(optimizer, slot) == Role.MASTER for slot in slots):
                order.append(parameter)
    return order
