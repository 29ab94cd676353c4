"""The names under which a file that `torch.save` wrote has a live run's weights and objects."""

import re
from dataclasses import replace

from ckptfmt._model.checkpoint import Checkpoint, rename_parameters

_WRAPPERS = re.compile(r"^module\.|(?<![^.])_orig_mod\.")
_OTHER_SPELLINGS = {"model": ("state_dict", "model_state_dict"), "scheduler": ("lr_scheduler",)}


def without_wrappers(source: Checkpoint, target: Checkpoint) -> Checkpoint:
    """Take out the name parts that DDP and torch.compile add, where the live model lacks them."""
    renamed = {}
    for name in source.weights:
        bare = name
        while bare not in target.weights and _WRAPPERS.search(bare):
            bare = _WRAPPERS.sub("", bare, count=1)
        renamed[name] = bare if bare in target.weights else name
    would_collide = len(set(renamed.values())) < len(renamed)
    if would_collide or all(old == new for old, new in renamed.items()):
        return source
    return replace(
        source,
        weights={renamed[name]: tensor for name, tensor in source.weights.items()},
        optimizers={
            name: rename_parameters(optimizer, renamed)
            for name, optimizer in source.optimizers.items()
        },
    )


def spellings(keyword: str) -> list[str]:
    """Return the keys that an object's state is usually saved under, best first."""
    others = _OTHER_SPELLINGS.get(keyword, ())
    return [keyword, f"{keyword}_state_dict", f"{keyword}_state", *others]
