"""The checkpoint in a save, whose torch files are named after the algorithm's attributes."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ckptfmt._frameworks.torch.optimizers import ParsedOptimizer, is_optimizer, to_optimizer
from ckptfmt._frameworks.torch.survey import weights_in
from ckptfmt._model import limits
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.flat import Namer
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.source import Source, parsing
from ckptfmt.converters.torch import saved_objects

_POLICY = "policy"
# The file of the tensors that are in no module, and its name in the first releases.
_VARIABLES = ("pytorch_variables", "tensors")
_TEXTS = ("data", "_stable_baselines3_version", "system_info.txt")
# A network that follows another, and that no optimizer trains.
_TARGET = re.compile(r"[^.]*_target\.")


def read(source: Source) -> ReadResult:
    source.expect_to_read_all()
    saved = {
        name.removesuffix(".pth"): saved_objects.load(source.member(name))
        for name in source.listing()
        if name.endswith(".pth")
    }
    weights = _take_weights(saved)
    attributes = [name for name, value in saved.items() if is_optimizer(value)]
    optimizers, namer = {}, Namer()
    notes: list[str] = []
    for attribute in attributes:
        owner = re.sub(r"[._]optimizer$", "", attribute)
        parsed = _bound(saved.pop(attribute), owner, weights)
        optimizers[namer.claim("main" if len(attributes) == 1 else owner)] = parsed.optimizer
        notes += parsed.binding_notes
    steps = [optimizer.step for optimizer in optimizers.values() if optimizer.step is not None]
    trained = [name for optimizer in optimizers.values() for name in optimizer.parameters]
    checkpoint = Checkpoint(
        weights=weights,
        kinds=dict.fromkeys(trained, "parameter"),
        optimizers=optimizers,
        step=max(steps, default=None),  # TD3 updates its actor less often than its critic.
        state=saved | _texts(source),
        origin=Origin("sb3"),
    )
    return ReadResult(checkpoint, binding_notes=tuple(dict.fromkeys(notes)), checksums="crc32")


def _take_weights(saved: dict[str, Any]) -> dict[str, Tensor]:
    """Take the policy's tensors and the loose ones out of the files' contents."""
    if not isinstance(saved.get(_POLICY), dict):
        raise InvalidFileError("it has no policy.pth with a state dict")
    weights: dict[str, Tensor] = {}
    for name in (_POLICY, *_VARIABLES):
        if isinstance(saved.get(name), dict):
            taken = {key: t for key, t in weights_in(saved[name]).items() if key not in weights}
            weights |= taken
            if rest := {key: value for key, value in saved.pop(name).items() if key not in taken}:
                saved[name] = rest
    return weights


def _bound(state_dict: Any, owner: str, weights: Mapping[str, Tensor]) -> ParsedOptimizer:
    """Read an optimizer, and bind it within the network or the variable that it is named after."""
    trained = {
        name: tensor
        for name, tensor in weights.items()
        if name.startswith(f"{owner}.") or name in (owner, f"log_{owner}")
    }
    online = {name: tensor for name, tensor in weights.items() if not _TARGET.match(name)}
    parsed = to_optimizer(state_dict, {"": trained or online})
    if parsed.optimizer.binding == "unbound" and not trained:
        # DQN once gave its optimizer the target network too.
        return to_optimizer(state_dict, {"": weights})
    return parsed


def _texts(source: Source) -> dict[str, Any]:
    """Return the settings and the versions. The pickled code among the settings stays text."""
    texts: dict[str, Any] = {}
    for name in _TEXTS:
        if name in source.listing():
            blob = source.sibling(name)
            if blob.size > limits.HEADER_BYTES:
                raise UnsupportedError(f"its file {name!r} has over {limits.HEADER_BYTES:,} bytes")
            with parsing(f"its file {name!r}"):
                text = blob.tobytes().decode()
                texts[name] = json.loads(text) if name == "data" else text
    return texts
