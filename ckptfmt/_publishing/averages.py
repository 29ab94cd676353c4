"""Averaged weights that a library keeps among the weights, or in the state.

Readers leave these where they are, since that is where the library's object expects them in a
restore. Here they become slots, like the averages that a reader does recognise.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ckptfmt._frameworks.torch import owners
from ckptfmt._frameworks.torch.survey import searchable_containers, weights_in
from ckptfmt._model.binding import possible_owners
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.flat import Namer, tree_name
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import AVERAGING, Role, is_average_name
from ckptfmt._model.tensor import Tensor, same_bits
from ckptfmt._model.tree import Path, walk
from ckptfmt.converters.huggingface import configs

# ema-pytorch's wrapper holds both models, and these counters.
ONLINE_MODEL, _EMA_MODEL = "online_model.", "ema_model."
_WRAPPER_COUNTERS = ("initted", "step")
# Latent diffusion's `model_ema` has these, and names each average without its dots.
_DIFFUSION_COUNTERS = ("decay", "num_updates")
# torch-ema and diffusers list the averages in the order of the model's parameters.
_LIST = "shadow_params"
_STATE = "state/"


@dataclass(frozen=True)
class Average:
    """One average of a model.

    Attributes:
        tensors: a weight's name → its average. Empty if it can't be told which is whose.
        copies: the checkpoint's weights that belong to the average, and not to the model.
        is_certain: whether a library's marks show that the model runs without those. A copy that
            is known only by its name may be a teacher that the model uses.
    """

    name: str
    tensors: dict[str, Tensor]
    copies: set[str] = field(default_factory=set)
    is_certain: bool = True


def find_averages(checkpoint: Checkpoint) -> list[Average]:
    """Return the averages that are not yet an optimizer's slots."""
    return [*_named_copies(checkpoint), *_listed_averages(checkpoint)]


def with_slots(checkpoint: Checkpoint, averages: list[Average]) -> Checkpoint:
    """Return a checkpoint that also has an averaging optimizer for each of these."""
    optimizers, namer = dict(checkpoint.optimizers), Namer(checkpoint.optimizers)
    slot = Role.AVERAGE.value
    for average in averages:
        if average.tensors:
            optimizers[namer.claim(average.name)] = Optimizer(
                algorithm=AVERAGING,
                slots={name: {slot: tensor} for name, tensor in average.tensors.items()},
                roles={slot: Role.AVERAGE},
            )
    return replace(checkpoint, optimizers=optimizers)


def _named_copies(checkpoint: Checkpoint) -> Iterator[Average]:
    """Yield each copy of a model whose tensors have a prefix such as "model_ema."."""
    tensors = dict(checkpoint.weights)
    for path, container in searchable_containers(dict(checkpoint.state)):
        place = _STATE + "".join(f"{key}." for key in path)
        tensors |= {f"{place}{key}": tensor for key, tensor in weights_in(container).items()}
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    trained = {}
    for name, tensor in tensors.items():
        prefix = _average_prefix(name)
        if prefix is not None and f".{_LIST}." not in name:
            groups[prefix][name.removeprefix(prefix)] = tensor
        elif name in checkpoint.weights:
            trained[name] = tensor
    for prefix, members in groups.items():
        if any(tensor.ndim for tensor in members.values()) and not prefix.endswith(ONLINE_MODEL):
            average = _as_average(prefix, members, tensors, trained)
            if average.tensors and _is_from_diffusers(prefix, checkpoint):
                average = replace(average, is_certain=True)
            if average.tensors or average.is_certain:
                yield replace(average, copies=average.copies & checkpoint.weights.keys())


def _is_from_diffusers(prefix: str, checkpoint: Checkpoint) -> bool:
    """Tell whether the model with a prefix is a folder that diffusers' EMAModel saved."""
    models = configs.configured(checkpoint)
    return any(model.prefix == prefix and "optimization_step" in model.config for model in models)


def _average_prefix(name: str) -> str | None:
    """Return the part of a name up to where the averaged model's own names start, if it has one."""
    modules = name.split(".")[:-1]
    first = next((at for at, module in enumerate(modules) if is_average_name(module)), None)
    if first is None:
        return None
    end = first + 1
    while end < len(modules) and f"{modules[end]}." in ("module.", _EMA_MODEL, ONLINE_MODEL):
        end += 1
    return "".join(f"{module}." for module in modules[:end])


def _as_average(
    prefix: str,
    members: dict[str, Tensor],
    tensors: Mapping[str, Tensor],
    trained: Mapping[str, Tensor],
) -> Average:
    """Pair a copy's members with the trained weights. `tensors` has all, also the state's."""
    wrapper = prefix.removesuffix(_EMA_MODEL)
    counters = {wrapper + counter for counter in _WRAPPER_COUNTERS}
    is_wrapped = wrapper != prefix and counters <= tensors.keys()
    copies = {prefix + key for key in members}
    if is_wrapped:
        copies |= counters
        online = wrapper + ONLINE_MODEL
        weights = {
            name: tensor
            for name, tensor in tensors.items()
            if name.startswith(online) and not name.startswith(_STATE)
        }
        pairings = _pairings(members, {**trained, **weights})
        # The wrapper's online model may be saved a second time, on its own.
        if online in pairings and (others := _same_models(pairings, online, tensors)):
            pairings, copies = others, copies | weights.keys()
        elif online in pairings:
            pairings = {online: pairings[online]}
    else:
        pairings = _pairings(members, trained)
    is_certain = is_wrapped or members.keys() >= set(_DIFFUSION_COUNTERS)
    if len(pairings) > 1:  # Then "unet_ema." is of "unet.".
        pairings = {
            model: pairing
            for model, pairing in pairings.items()
            if model and model.removesuffix(".") in prefix
        }
    name = _name_for(wrapper.removesuffix("module.").removeprefix(_STATE))
    if len(pairings) != 1 or (len(members) == 1 and not is_certain):
        return Average(name, {}, is_certain=is_certain)
    [pairing] = pairings.values()
    averages = {weight: members[key] for key, weight in pairing.items()}
    return Average(name, averages, copies, is_certain)


def _pairings(
    members: Mapping[str, Tensor], trained: Mapping[str, Tensor]
) -> dict[str, dict[str, str]]:
    """Return the prefix of each model that has all the members' arrays → member → weight."""
    by_dotless = {name.replace(".", ""): name for name in trained}
    first = next(key for key, tensor in members.items() if tensor.ndim).replace(".", "")
    prefixes = {
        name[:end]
        for dotless, name in by_dotless.items()
        if dotless.endswith(first)
        for end in range(len(name))
        if name[end - 1 : end] in ("", ".") and name[end:].replace(".", "") == first
    }
    pairings = {}
    for prefix in sorted(prefixes):
        pairing = {}
        for key, tensor in members.items():
            name = prefix + key
            if name not in trained:
                name = by_dotless.get(name.replace(".", ""), name)
            if name in trained and trained[name].shape == tensor.shape:
                pairing[key] = name
            elif tensor.ndim:
                break
        else:
            pairings[prefix] = pairing
    return pairings


def _same_models(
    pairings: dict[str, dict[str, str]], model: str, tensors: Mapping[str, Tensor]
) -> dict[str, dict[str, str]]:
    """Return the pairings with the other models that have the very values of this one."""
    return {
        other: pairing
        for other, pairing in pairings.items()
        if other != model
        and all(
            key in pairing and same_bits(tensors[name], tensors[pairing[key]])
            for key, name in pairings[model].items()
        )
    }


def _listed_averages(checkpoint: Checkpoint) -> Iterator[Average]:
    lists: dict[Path, list[Tensor]] = defaultdict(list)
    for path, value in walk(checkpoint.state, (), atoms=False):
        if type(value) is Tensor and len(path) > 1 and path[-2] == _LIST:
            lists[path[:-2]].append(value)
    for path, tensors in lists.items():
        names = _owners(checkpoint, tensors)
        averages = dict(zip(names, tensors, strict=True)) if names else {}
        yield Average(_name_for(tree_name(path)), averages)


def _name_for(place: str) -> str:
    """Return a name for the average at a place, which is one word to a rule's pattern."""
    return re.sub(r"[./]", "_", place).strip("_") or AVERAGING


def _owners(checkpoint: Checkpoint, averages: list[Tensor]) -> list[str]:
    """Return the weight that each average is of, or nothing if shapes and order leave a doubt."""
    weights = {
        name: tensor
        for name, tensor in checkpoint.weights.items()
        if checkpoint.kinds.get(name) != "buffer"
    }
    candidates = owners.candidates({"": weights}, ())
    shapes = [tensor.shape for tensor in averages]
    if configs.model_files(checkpoint):  # A folder's weights have lost their order.
        by_shape = defaultdict(set)
        for name, shape in (candidate for model in candidates for candidate in model):
            by_shape[shape].add(name)
        choices = [by_shape[shape] for shape in shapes]
    else:
        choices = possible_owners([shapes], candidates)
    names = [name for choice in choices if len(choice) == 1 for name in choice if name is not None]
    return names if len(set(names)) == len(averages) else []
