"""Weights that are not trained: how a checkpoint marks them, and names those that it leaves out."""

from collections.abc import Mapping
from dataclasses import replace

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import InvalidFileError

# The tag of a parameter that its framework says is not trained.
FROZEN = "frozen"
# The state's entry for the weights that were left out. No keyword can have this name.
SKIPPED = "ckptfmt.skipped"

# A weight's name → its dtype, shape and digest, as in "float32[2, 3] 9f86d081884c7d65".
Signatures = Mapping[str, str]


def skipped_weights(checkpoint: Checkpoint) -> Signatures:
    """Return the signatures of the weights that a save left out."""
    skipped = checkpoint.state.get(SKIPPED, {})
    if not isinstance(skipped, Mapping) or not all(
        type(name) is str and type(signature) is str for name, signature in skipped.items()
    ):
        raise InvalidFileError(f"state[{SKIPPED!r}] must map the names of weights to their digests")
    return skipped


def with_skipped(checkpoint: Checkpoint, skipped: Signatures) -> Checkpoint:
    """Return the checkpoint with these signatures in place of their weights."""
    if not skipped:
        return checkpoint
    weights = {name: tensor for name, tensor in checkpoint.weights.items() if name not in skipped}
    return replace(checkpoint, weights=weights, state={**checkpoint.state, SKIPPED: dict(skipped)})


def without_signatures(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with only the state that belongs to the run."""
    if SKIPPED not in checkpoint.state:
        return checkpoint
    state = {key: value for key, value in checkpoint.state.items() if key != SKIPPED}
    return replace(checkpoint, state=state)
