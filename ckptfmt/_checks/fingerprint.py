"""A digest of the weights that no container, order or tie can change."""

import hashlib
import struct
from collections.abc import Iterable

from ckptfmt._files import io
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.files import Location
from ckptfmt._storage.threads import for_each


def fingerprint(source: Location | Checkpoint) -> str:
    """Return the SHA-256 of the weights' names, dtypes, shapes and bits, as 64 hex digits."""
    with io.opened(source) as read:
        weights = read.checkpoint.weights
        digests = _data_digests(weights.values())
    hasher = hashlib.sha256()
    for name in sorted(weights, key=str.encode):
        tensor = weights[name]
        for text in (name.encode(), tensor.dtype.encode()):
            hasher.update(struct.pack("<Q", len(text)) + text)
        hasher.update(struct.pack(f"<{1 + tensor.ndim}Q", tensor.ndim, *tensor.shape))
        hasher.update(digests[tensor._identity])
    return hasher.hexdigest()


def _data_digests(tensors: Iterable[Tensor]) -> dict[object, bytes]:
    """Return a tensor's identity → the SHA-256 of its bytes. Tied tensors are read once."""
    digests: dict[object, bytes] = {}

    def add_digest(tensor: Tensor) -> None:
        hasher = hashlib.sha256()
        for chunk in tensor.chunks():
            hasher.update(chunk)
        digests[tensor._identity] = hasher.digest()

    distinct = {tensor._identity: tensor for tensor in tensors}
    for_each(add_digest, distinct.values())
    return digests
