"""The names and the digests that snnlab uses."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from ckptfmt._model.blob import Bytes
from ckptfmt._model.counters import as_counter, shared_counter

FORMAT_NAME = "snnlab"
MANIFEST = "manifest.json"
TENSORS = "tensors.npz"
SCHEMA = "tools/snnsim.training-checkpoint/v1"
VERSIONS = range(1, 6)
BFLOAT16_BITS = "snnlab.bfloat16-bits/v1"

# Our two keys in the state, beside the manifest's. The second also names the nested folder.
RNG = "rng"
SELECTED = "selected"

# Each of these, if the manifest has it, comes with "<name>_digest".
SELECTION = "selection_metadata"
DIGESTED = (SELECTION, "observation_state", "reporting_state")
# In the selection metadata: the digest of the nested folder's manifest.
PIN = "best_manifest_digest"

# The manifest's keys that follow from the rest of a checkpoint, and so are not state.
DERIVED = frozenset(
    {"completed_updates", "optimizer_scalars", "tensors", "tensors_file", "tensors_digest"}
    | {f"{name}_digest" for name in DIGESTED}
)


def digest(chunks: Iterable[Bytes]) -> str:
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return f"sha256:{hasher.hexdigest()}"


def encode(value: Any, *, ascii: bool = True) -> bytes:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=ascii)
    return f"{text}\n".encode()


def json_digest(value: Any) -> str:
    return digest([encode(value, ascii=False)])


def step_of(slots: Mapping[str, Mapping[str, Any]]) -> int | None:
    return shared_counter(as_counter(own["step"]) for own in slots.values() if "step" in own)
