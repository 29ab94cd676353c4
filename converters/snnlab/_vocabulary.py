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
DIGESTED_SECTIONS = (SELECTION, "observation_state", "reporting_state")
# In the selection metadata: the digest of the nested folder's manifest.
SELECTED_DIGEST = "best_manifest_digest"

# The manifest's keys that follow from the rest of a checkpoint, and so are not state.
DERIVED_KEYS = frozenset(
    {"completed_updates", "optimizer_scalars", "tensors", "tensors_file", "tensors_digest"}
    | {f"{name}_digest" for name in DIGESTED_SECTIONS}
)


def digest(chunks: Iterable[Bytes]) -> str:
    """Return the digest of some bytes, as snnlab spells it."""
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return f"sha256:{hasher.hexdigest()}"


def encode(value: Any, *, ensure_ascii: bool = True) -> bytes:
    """Return a value as snnlab's canonical JSON."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=ensure_ascii)
    return f"{text}\n".encode()


def section_digest(section: Any) -> str:
    """Return the digest of one section of the manifest."""
    return digest([encode(section, ensure_ascii=False)])


def step_of(slots: Mapping[str, Mapping[str, Any]]) -> int | None:
    """Return the count of updates that all parameters' slots agree on, if they do."""
    return shared_counter(
        as_counter(values["step"]) for values in slots.values() if "step" in values
    )
