"""The guard that keeps a report, a schema or a rules file from replacing a checkpoint."""

import codecs
import os

from ckptfmt._files import registry
from ckptfmt._model.errors import RefusedError
from ckptfmt._storage.files import Location, is_url, name_of, path_of
from ckptfmt._storage.source import Source, accessing
from ckptfmt._storage.stores import store_for


def check_not_a_checkpoint(destination: Location, what: str) -> None:
    """Refuse to write a text, which is `what`, over a checkpoint or over any file of one.

    Only other text may be replaced. That spares what no format detects, such as a damaged
    checkpoint, a graph's data file, a shard or a model's config.
    """
    head = head_of(destination)
    if not head:
        return
    name = name_of(destination)
    if _is_binary(head) or head.lstrip().startswith(b"{") or registry.by_suffix(name) is not None:
        raise RefusedError(
            f"this may be a checkpoint or a part of one, and is never replaced by {what}; "
            "choose another name",
            path=name,
        )


def head_of(destination: Location) -> bytes:
    """Return the first bytes of the file that an output would replace, if there is one."""
    path = path_of(destination)
    if path is None:
        return b""
    with accessing(name_of(path)):
        info = store_for(path).stat(path)
    # A pipe or a device is written to, not replaced.
    if info is None or info.is_folder or not (is_url(path) or os.path.isfile(path)):
        return b""
    with Source(path) as file:
        return file.head


def _is_binary(head: bytes) -> bool:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return False
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(head)
    return any(char == "\ufffd" or (char < " " and not char.isspace()) for char in text)
