"""`reset_weights`, and the registry of the objects in memory that it takes."""

import copy
from collections.abc import Mapping
from typing import Any

from ckptfmt._files import io
from ckptfmt._files.in_memory import as_source, is_instance, parsed_graph
from ckptfmt._files.merging import AdapterLike, with_adapter
from ckptfmt._frameworks.torch import live_modules
from ckptfmt._model.errors import UsageError
from ckptfmt._reset.arrays import ArraysTarget
from ckptfmt._reset.driver import reset_target
from ckptfmt._reset.policy import ExtraPolicy, MissingPolicy, NameMap, OptimizerPolicy, Policy
from ckptfmt._reset.report import ResetReport
from ckptfmt._reset.samples import CheckLike
from ckptfmt._reset.target import Target
from ckptfmt._rules.files import RulesLike, as_rules


def reset_weights(
    target: Any,
    source: Any,
    *,
    optimizer: OptimizerPolicy = "carry",
    extra: ExtraPolicy = "error",
    missing: MissingPolicy = "error",
    map: NameMap = (),
    rules: RulesLike = None,
    adapter: AdapterLike = None,
    check: CheckLike = None,
    assume: io.Assume = None,
) -> ResetReport:
    """Give a graph, a torch or Keras model or a dict of arrays the source's values, in place.

    A graph is an `onnx.ModelProto`, an onnx_ir model or an `ONNXProgram`. The other arguments are
    those of `reset`. After any error the target is as it was.
    """
    policy = Policy(
        optimizer=optimizer,
        extra=extra,
        missing=missing,
        map=map,
        rules=as_rules(rules),
        check=check,
    )
    in_place = _target_for(target, policy)
    weights = as_source(source)
    if weights is not source and live_modules.is_module(target):
        weights = copy.deepcopy(weights)  # They may be the very tensors that are overwritten.
    with io.opened(weights, assume=assume) as base, with_adapter(base, adapter) as values:
        return reset_target(in_place, values, policy)


def _target_for(live: Any, policy: Policy) -> Target:
    """Wrap an object in the target for its kind, and import only the adapter that it needs."""
    if (graph := parsed_graph(live)) is not None:
        from ckptfmt._reset.onnx_model import OnnxModelTarget

        return OnnxModelTarget(graph)
    if is_instance(live, "keras", "Layer"):  # Before torch: it may be a torch module too.
        from ckptfmt.keras.target import KerasTarget

        return KerasTarget.of_model(live, policy)
    if live_modules.is_module(live):
        from ckptfmt.torch.target import TorchTarget

        return TorchTarget.of_model(live, policy)
    if isinstance(live, Mapping):
        return ArraysTarget(live)
    raise UsageError(
        f"a {type(live).__name__} cannot be reset in place; for a file, use ckptfmt.reset"
    )
