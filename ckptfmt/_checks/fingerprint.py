"""A digest of the weights that no container, order or tie can change."""

import hashlib
import struct

from ckptfmt._files import io
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.files import Location
from ckptfmt._storage.threads import for_each


def fingerprint(source: Location | Checkpoint) -> str:
    """The SHA-256 of the weights' names, dtypes, shapes and bits, as 64 hex digits."""
    with io.opened(source) as read:
        checkpoint = read.checkpoint
        digests: dict[object, bytes] = {}

        def hash_data(tensor: Tensor) -> None:
            hasher = hashlib.sha256()
            for chunk in tensor.chunks():
                hasher.update(chunk)
            digests[tensor._identity] = hasher.digest()

        for_each(hash_data, {t._identity: t for t in checkpoint.weights.values()}.values())
    whole = hashlib.sha256()
    for name in sorted(checkpoint.weights, key=str.encode):
        tensor = checkpoint.weights[name]
        for text in (name.encode(), tensor.dtype.encode()):
            whole.update(struct.pack("<Q", len(text)) + text)
        whole.update(struct.pack(f"<{1 + tensor.ndim}Q", tensor.ndim, *tensor.shape))
        whole.update(digests[tensor._identity])
    return whole.hexdigest()
