"""The live objects of a training run, sorted by what they are, and seen as a checkpoint."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ckptfmt._live.arguments import named_optimizers
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._model.flat import Namer
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import AVERAGING, Role, is_average_name, role_of
from ckptfmt._model.tensor import Tensor
from ckptfmt.torch import _sharding, _tensors, _wrappers
from ckptfmt.torch._modules import LiveModule
from ckptfmt.torch._naming import find_masters, settle_ties
from ckptfmt.torch._optimizers import LiveOptimizer, Parameter
from ckptfmt.torch._wrappers import is_optimizer

MODEL = "model"


class Run:
    """The arguments of `save` or `restore`.

    Args:
        saved: the checkpoint that is to set the optimizers. It settles names that are in doubt.

    Attributes:
        modules: keyword → the module, and the prefix of its weights' names.
        weights: name → live tensor.
        averages: keyword → weight name → live tensor, for modules that average a model.
        objects: all else that was passed by keyword, and the optimizers whose state dict has
            a form of its own.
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
        self._kinds: dict[str, str] = {}
        if isinstance(model, nn.Module):
            self._add_module(MODEL, model, "")
        elif isinstance(model, Mapping) and all(isinstance(m, nn.Module) for m in model.values()):
            for key, module in model.items():
                self._add_module(key, module, f"{key}.")
        else:
            raise UsageError(f"the model must be a module or a dict of them, not {type(model)}")
        optimizers = _named_optimizers(optimizer)
        for name in [name for name, live in optimizers.items() if _wrappers.is_opaque(live)]:
            self.objects["optimizer" if name == "main" else name] = optimizers.pop(name)
        for key, value in objects.items():
            is_taken = key in self.modules or key in self.objects
            if is_taken or (key in optimizers and is_optimizer(value)):
                raise UsageError(f"the keyword {key!r} is also the name of a model or an optimizer")
            if isinstance(value, nn.Module):
                self._add_module(key, value, f"{key}.")
            elif _tensors.is_dense(value) and value.requires_grad and value.is_leaf:
                self._add_weight(key, value, "parameter")
            elif is_optimizer(value) and not _wrappers.is_opaque(value):
                optimizers[key] = value
            else:
                self.objects[key] = value
        if len(optimizers) == 1 and not (saved and optimizers.keys() & saved.optimizers.keys()):
            optimizers = {"main": next(iter(optimizers.values()))}
        if clashes := optimizers.keys() & self.averages.keys():
            raise UsageError(f"{clashes.pop()!r} names both an optimizer and an averaged model")
        parameters = self._parameters(optimizers, saved)
        self.optimizers = {n: LiveOptimizer(n, live, parameters) for n, live in optimizers.items()}

    def _add_module(self, key: str, module: nn.Module, prefix: str) -> None:
        live = LiveModule(module)
        self.modules[key] = live, prefix
        is_average = isinstance(module, torch.optim.swa_utils.AveragedModel) or is_average_name(key)
        if is_average and prefix and (owner := self._averaged_model(live)) is not None:
            self.modules[key] = live, owner
            self.averages[key] = {}
            for name in list(live.tensors):
                if owner + name in self.weights:
                    self.averages[key][owner + name] = live.tensors[name]
                else:
                    live.others[name] = live.tensors.pop(name)
            return
        for name, tensor in live.tensors.items():
            self._add_weight(prefix + name, tensor, live.kind(tensor))

    def _averaged_model(self, average: LiveModule) -> str | None:
        """The prefix of the one model that this is a copy of."""
        shapes = {name: tensor.shape for name, tensor in average.tensors.items() if tensor.ndim}
        owners = [
            prefix
            for key, (model, prefix) in self.modules.items()
            if model is not average
            and key not in self.averages
            and shapes == {name: t.shape for name, t in model.tensors.items() if t.ndim}
        ]
        return owners[0] if len(owners) == 1 else None

    def _add_weight(self, name: str, tensor: torch.Tensor, kind: str | None) -> None:
        if name in self.weights:
            raise UsageError(f"two weights would be named {name!r}; choose another keyword")
        self.weights[name] = tensor
        self._kinds |= {name: kind} if kind else {}

    def _parameters(
        self, optimizers: Mapping[str, Any], saved: Checkpoint | None
    ) -> dict[int, Parameter]:
        optimized = _optimized(optimizers.values())
        named = {id(t): Parameter(n, t, t) for n, t in reversed(self.weights.items())}
        strays = {key: tensor for key, tensor in optimized.items() if key not in named}
        masters: dict[str, torch.Tensor] = {}
        for key, value in list(self.objects.items()):
            members = list(value.values()) if isinstance(value, dict) else value
            if type(members) in (list, tuple) and members and all(id(m) in strays for m in members):
                del self.objects[key]  # The optimizer's own tensors are saved with it.
                if isinstance(value, dict):
                    masters |= {name: t for name, t in value.items() if name in self.weights}
        claimed = set(map(id, masters.values()))
        narrow = {
            p.name: p.weight
            for key, p in reversed(named.items())
            if p.weight.requires_grad
            and p.weight.element_size() < 4
            and key not in optimized
            and p.name not in masters
        }
        found = find_masters([t for key, t in strays.items() if key not in claimed], narrow)
        if saved is not None:
            found = settle_ties(found, narrow, _master_order(saved, optimizers) or list(narrow))
        masters |= found
        named |= {id(t): Parameter(name, self.weights[name], t) for name, t in masters.items()}
        strays |= _optimized(filter(is_optimizer, self.objects.values()))
        namer = Namer(self.weights)
        for number, tensor in enumerate([t for key, t in strays.items() if key not in named]):
            name = namer.claim(f"unnamed.{number}")
            self._add_weight(name, tensor, "parameter")
            named[id(tensor)] = Parameter(name, tensor, tensor)
        return named

    def loose_parameters(self) -> dict[str, torch.Tensor]:
        """The weights whose gradients are in no optimizer's slots."""
        seen = {id(p.weight) for o in self.optimizers.values() for g in o.groups for p in g}
        loose = {}
        for name, weight in self.weights.items():
            if self._kinds.get(name) == "parameter" and id(weight) not in seen:
                seen.add(id(weight))
                loose[name] = weight
        return loose

    def checkpoint(self, *, gradients: bool = True) -> Checkpoint:
        """The weights and optimizers, as views of the live tensors."""
        tied: dict[object, Tensor] = {}
        weights = {}
        for name, live in self.weights.items():
            tensor = _tensors.lazy(live, name)
            weights[name] = tied.setdefault(_tensors.place_in_memory(live), tensor)
        optimizers = {n: own.capture(gradients=gradients) for n, own in self.optimizers.items()}
        for key, averages in self.averages.items():
            optimizers[key] = Optimizer(
                algorithm=AVERAGING,
                slots={n: {Role.AVERAGE.value: _tensors.lazy(t, n)} for n, t in averages.items()},
                roles={Role.AVERAGE.value: Role.AVERAGE},
            )
        return Checkpoint(weights=weights, kinds=self._kinds, optimizers=optimizers)


def _optimized(optimizers: Iterable[Any]) -> dict[int, torch.Tensor]:
    return {id(p): p for o in optimizers for group in o.param_groups for p in group["params"]}


def _master_order(saved: Checkpoint, live_names: Collection[str]) -> list[str]:
    """The weights that have a saved master copy, in their optimizers' order."""
    names = [name for name in live_names if name in saved.optimizers] or list(saved.optimizers)
    return [
        parameter
        for optimizer in (saved.optimizers[name] for name in names)
        for parameter in optimizer.parameters
        if any(role_of(optimizer, s) == Role.MASTER for s in optimizer.slots.get(parameter, ()))
    ]


def _named_optimizers(given: Any) -> dict[str, Any]:
    named = named_optimizers(given)
    for optimizer in named.values():
        if not is_optimizer(optimizer):
            raise UsageError(f"a {type(optimizer).__name__} is no optimizer; pass it by keyword")
    return {name: _sharding.own_partition(optimizer) for name, optimizer in named.items()}
