"""Resetting objects in memory."""

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any, cast

import numpy as np

from ckptfmt._files import io
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._model.graph import Live
from ckptfmt._reset.plan import plan
from ckptfmt._reset.policy import ExtraPolicy, MissingPolicy, NameMap, OptimizerPolicy, Policy
from ckptfmt._reset.report import ResetReport, add_notes, require_success
from ckptfmt._rules.files import RulesLike, as_rules
from ckptfmt._storage.files import Location

# A library, its class, and our module with an `open_model` for it, or with a `reset_model` if what
# the object holds depends on the source. The object's own library is already imported, so none is
# imported just to ask. A Keras layer may be a torch module too.
_ADAPTERS = [
    ("onnx", "ModelProto", "ckptfmt.converters.onnx.in_memory"),
    ("keras", "Layer", "ckptfmt.keras._restore"),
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
    """Give an `onnx.ModelProto`, a torch or Keras model or a dict of arrays the source's values.

    It is changed in place. The arguments are those of `reset`. After any error it is as it was.
    """
    policy = Policy(
        optimizer=optimizer, extra=extra, missing=missing, map=map, rules=as_rules(rules)
    )
    adapter = _adapter(target)
    with io.opened(source) as read:
        values, notes = read.checkpoint, [*read.notes, *read.binding_notes]
        if hasattr(adapter, "reset_model"):
            return cast(ResetReport, adapter.reset_model(target, values, notes, policy))
        live: Live = adapter.open_model(target) if adapter else _open_arrays(target)
        result, report = plan(live.checkpoint, values, policy, live.graph)
        add_notes(report, notes)
        require_success(report)
        live.put_back(result)
    return report


def _adapter(target: Any) -> Any:
    """None for a dict of arrays."""
    for library, cls, adapter in _ADAPTERS:
        if isinstance(target, getattr(sys.modules.get(library), cls, ())):
            return import_module(adapter)
    if isinstance(target, Mapping):
        return None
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
