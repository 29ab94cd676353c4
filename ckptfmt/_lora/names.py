"""Where an adapter's modules are in its base.

An adapter names them as the live model did. `from_pretrained` makes those names from a file's: it
adds or removes the backbone's prefix, moves a model's parts, and renames some layers.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from ckptfmt._lora.adapter import Adapter, Layer
from ckptfmt._model.errors import RefusedError, quote_names

ANOTHER_BASE = "it seems to be an adapter for another base"

# These words come and go between a file and the live model.
_WRAPPERS = {"model", "language_model", "vision_model", "text_model"}
# What files of BERT, GPT-NeoX, ViT and their kin have → what the live model has, in this order.
_RENAMED = {
    ".gamma.": ".weight.",
    ".beta.": ".bias.",
    ".embed_out.": ".lm_head.",
    ".encoder.layer.": ".layers.",
    ".attention.attention.query.": ".attention.q_proj.",
    ".attention.attention.key.": ".attention.k_proj.",
    ".attention.attention.value.": ".attention.v_proj.",
    ".attention.output.dense.": ".attention.o_proj.",
    ".intermediate.dense.": ".mlp.fc1.",
    ".output.dense.": ".mlp.fc2.",
}
# A MultiheadAttention has no plain weight.
_WEIGHT_NAMES = ("weight", "in_proj_weight")
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Places:
    """The base's name for each of an adapter's weights.

    Raises:
        RefusedError: unless there is exactly one way in which all the adapter's layers fit.
    """

    def __init__(self, adapter: Adapter, base_names: Collection[str]) -> None:
        self._names = base_names
        self._by_core: dict[str, list[str]] = defaultdict(list)
        for name in base_names:
            self._by_core[_core(name)].append(name)
        self._added, self._removed = self._prefix_change(adapter)

    def find(self, name: str) -> str | None:
        """Return the base's name for a weight of the live model, or None if it has none."""
        moved = self._find(self._added + name.removeprefix(self._removed))
        return moved or self._find(name)  # A head lies outside the backbone.

    def of_layer(self, layer: Layer) -> str:
        """Return the name of the weight that a layer's update is added to."""
        return next(filter(None, map(self.find, _weight_names(layer))))

    def new_name(self, name: str) -> str:
        """Return what to call a weight that the base lacks."""
        return name.removeprefix(self._removed)

    def _find(self, name: str) -> str | None:
        if name in self._names:
            return name
        alike = self._by_core.get(_core(name), [])
        candidates = [other for other in alike if not _are_other_parts(name, other)]
        return candidates[0] if len(candidates) == 1 else None

    def _prefix_change(self, adapter: Adapter) -> tuple[str, str]:
        """Return the prefix to add and the one to remove, of which one at least is empty."""

        def absent(added: str, removed: str) -> Iterator[str]:
            for layer in adapter.layers:
                names = _weight_names(layer)
                moved = [added + name.removeprefix(removed) for name in names]
                is_head = not has_index(layer.module)
                if not any(map(self._find, [*moved, *names] if is_head else moved)):
                    yield layer.module

        for added in (adapter.prefix, "") if adapter.is_alone else (adapter.prefix,):
            if not any(absent(added, "")):
                return added, ""
        changes = []
        if not adapter.prefix:
            modules = (layer.module for layer in adapter.layers)
            changes += [("", prefix) for prefix in _first_words(modules)]
            changes += [(prefix, "") for prefix in _first_words(self._names)]
        fitting = [change for change in changes if not any(absent(*change))]
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            prefixes = quote_names(added or removed for added, removed in fitting)
            raise RefusedError(f"it fits the base under each of {prefixes}; name one model as base")
        raise RefusedError(
            f"the base has no weight for {quote_names(absent(adapter.prefix, ''), 3)}; "
            f"{ANOTHER_BASE}. If transformers renames this base's weights as it loads them, save "
            "the base with save_pretrained(..., save_original_format=False) first."
        )


def has_index(name: str) -> bool:
    """Tell whether a name is within a numbered block."""
    return _NUMBER.search(name) is not None


def unadapted(adapter: Adapter, places: Places, base_names: Collection[str]) -> list[str]:
    """Return the modules in further blocks of the base, which the config says are adapted too."""
    modules = {places.of_layer(layer): layer.module for layer in adapter.layers}
    by_kind = {_NUMBER.sub("{}", name): module for name, module in modules.items()}
    lacking = []
    for name in base_names:
        sibling = by_kind.get(_NUMBER.sub("{}", name))
        if sibling is not None and name not in modules:
            module = _renumbered(sibling, _NUMBER.findall(name))
            if adapter.settings.surely_targets(module):
                lacking.append(module)
    return lacking


def _renumbered(name: str, numbers: list[str]) -> str:
    remaining = iter(numbers)
    return _NUMBER.sub(lambda number: next(remaining, number[0]), name)


def _weight_names(layer: Layer) -> list[str]:
    return [f"{layer.module}.{name}" for name in _WEIGHT_NAMES]


def _core(name: str) -> str:
    """Return what a weight's name in a file and its name in the live model have in common."""
    core = "".join(f".{word}" for word in name.split(".") if word not in _WRAPPERS) + "."
    for old, new in _RENAMED.items():
        core = core.replace(old, new)
    return core


def _are_other_parts(name: str, other: str) -> bool:
    """Tell whether each name has a wrapper that the other lacks, as text's and vision's do."""
    first, second = (_WRAPPERS.intersection(x.split(".")) - {"model"} for x in (name, other))
    return bool(first - second and second - first)


def _first_words(names: Iterable[str]) -> list[str]:
    """Return the prefixes that may be a backbone's."""
    words = {name.partition(".")[0] for name in names if "." in name}
    return [f"{word}." for word in sorted(words - _WRAPPERS) if not word.isdigit()]
