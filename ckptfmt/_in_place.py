"""`reset_weights`, and the registry of the objects in memory that it takes."""

import sys
from collections.abc import Mapping
from typing import Any

from ckptfmt._files import io
from ckptfmt._files.merging import AdapterLike, with_adapter
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UsageError
from ckptfmt._reset.arrays import ArraysTarget
from ckptfmt._reset.driver import reset_target
from ckptfmt._reset.policy import ExtraPolicy, MissingPolicy, NameMap, OptimizerPolicy, Policy
from ckptfmt._reset.report import ResetReport
from ckptfmt._reset.target import Target
from ckptfmt._rules.files import RulesLike, as_rules
from ckptfmt._storage.files import Location


def reset_weights(
    target: Any,
    source: Location | Checkpoint,
    *,
    optimizer: OptimizerPolicy = "carry",
    extra: ExtraPolicy = "error",
    missing: MissingPolicy = "error",
    map: NameMap = (),
    rules: RulesLike = None,
    adapter: AdapterLike = None,
    assume: io.Assume = None,
) -> ResetReport:
    """Give an `onnx.ModelProto`, a torch or Keras model or a dict of arrays the source's values.

    It is changed in place. The arguments are those of `reset`. After any error it is as it was.
    """
    policy = Policy(
        optimizer=optimizer, extra=extra, missing=missing, map=map, rules=as_rules(rules)
    )
    in_place = _target_for(target, policy)
    with io.opened(source, assume=assume) as base, with_adapter(base, adapter) as values:
        return reset_target(in_place, values, policy)


def _target_for(live: Any, policy: Policy) -> Target:
    """Wrap an object in the target for its kind, and import only the adapter that it needs."""
    if _is_instance(live, "onnx", "ModelProto"):
        from ckptfmt._reset.onnx_model import OnnxModelTarget

        return OnnxModelTarget(live)
    if _is_instance(live, "keras", "Layer"):  # Before torch: it may be a torch module too.
        from ckptfmt.keras.target import KerasTarget

        return KerasTarget.of_model(live, policy)
    if _is_instance(live, "torch.nn", "Module"):
        from ckptfmt.torch.target import TorchTarget

        return TorchTarget.of_model(live, policy)
    if isinstance(live, Mapping):
        return ArraysTarget(live)
    raise UsageError(
        f"a {type(live).__name__} cannot be reset in place; for a file, use ckptfmt.reset"
    )


def _is_instance(value: Any, library: str, class_name: str) -> bool:
    """Tell an object's class without importing its library, which an instance has imported."""
    return isinstance(value, getattr(sys.modules.get(library), class_name, ()))
