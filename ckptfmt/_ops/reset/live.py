"""Resetting objects in memory."""

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._model.graph import Live
from ckptfmt._ops import io
from ckptfmt._ops.reset.account import ResetReport, require_success
from ckptfmt._ops.reset.planning import plan
from ckptfmt._ops.reset.policy import ExtraPolicy, MissingPolicy, NameMap, OptimizerPolicy, Policy
from ckptfmt._ops.rules.files import RulesLike, as_rules
from ckptfmt._storage.files import Location

# A library, its class, and our module with an `open_model` for it. The object's own library
# is already imported, so none is imported just to ask.
_ADAPTERS = [
    ("onnx", "ModelProto", "ckptfmt.converters.onnx._memory"),
    ("torch.nn", "Module", "ckptfmt.torch._apply"),
]


def reset_weights(
    target: Any,
    source: Location | Checkpoint,
    *,
    optimizer: OptimizerPolicy = "carry",
    extra: ExtraPolicy = "error",
    missing: MissingPolicy = "error",
    map: NameMap = (),
    rules: RulesLike = None,
) -> ResetReport:
    """Give an `onnx.ModelProto`, a torch module or a dict of arrays the source's values, in place.

    The arguments are those of `reset`. After any error the target is as it was.
    """
    policy = Policy(
        optimizer=optimizer, extra=extra, missing=missing, map=map, rules=as_rules(rules)
    )
    live = _open(target)
    with io.opened(source) as (values, notes):
        result, report = plan(live.checkpoint, values, policy, live.graph)
        report.notes.extend(notes)
        require_success(report)
        live.put_back(result)
    return report


def _open(target: Any) -> Live:
    for library, cls, adapter in _ADAPTERS:
        if library in sys.modules and isinstance(target, getattr(sys.modules[library], cls)):
            live: Live = import_module(adapter).open_model(target)
            return live
    if isinstance(target, Mapping):
        return _open_arrays(target)
    raise UsageError(
        f"a {type(target).__name__} cannot be reset in place; for a file, use ckptfmt.reset"
    )


def _open_arrays(arrays: Mapping[str, Any]) -> Live:
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray) or not array.flags.writeable:
            raise UsageError(f"{name!r} is not a writable NumPy array")
    current = Checkpoint(weights=arrays)

    def put_back(result: Checkpoint) -> None:
        # All is read first: the source may be damaged, or be made of these very arrays.
        changed = {n: t.numpy() for n, t in result.weights.items() if t is not current.weights[n]}
        for name, values in changed.items():
            np.copyto(arrays[name], values)

    return Live(current, put_back)
