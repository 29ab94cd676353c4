"""Folders of numbered saves that have no history: DeepSpeed's, TensorFlow's, Orbax's, a loop's."""

import os
import re
from collections import defaultdict

from ckptfmt._files import registry
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._storage.files import Location, name_of, path_of
from ckptfmt._storage.source import Source, accessing
from ckptfmt._storage.stores import store_for

# A format that reads such a folder as its newest save → the names of the saves in it.
_SAVES_OF = {
    "deepspeed": re.compile(r"(global_step)(\d{1,19})()"),
    "tensorflow": re.compile(r"(.*-)(\d{1,19})(\.index|\.ckpt\.index)"),
    "orbax": re.compile(r"(|checkpoint_|step_)(\d{1,19})()"),
}
# A number that follows no such word may be a rank's or a shard's.
_LOOPS_SAVE = re.compile(
    r"(?i)(.*(?:step|epoch|iter|iteration|ckpt|checkpoint)[-_=]?)(\d{1,19})(\.[a-z][a-z0-9.]*)"
)


def numbered_saves(source: Location | Checkpoint) -> list[str]:
    """Return the paths of a folder's saves by their numbers; none unless it has one such series."""
    path = None if isinstance(source, Checkpoint) else path_of(source)
    if path is None:
        return []
    with accessing(name_of(path)):
        info = store_for(path).stat(path)
    if info is None or not info.is_folder:
        return []
    with Source(path) as folder:
        format, names = registry.detect(folder), folder.listing()
    if format is None:
        pattern, names = _LOOPS_SAVE, [name for name in names if registry.by_suffix(name)]
    elif format.name in _SAVES_OF:
        pattern = _SAVES_OF[format.name]
    else:
        return []
    families = defaultdict(list)
    for match in filter(None, map(pattern.fullmatch, names)):
        families[match[1], match[3]].append((int(match[2]), match[0]))
    if len(families) != 1:
        return []
    [saves] = families.values()
    return [os.path.join(path, name) for _, name in sorted(saves)]
