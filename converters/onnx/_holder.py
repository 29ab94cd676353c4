"""The model that ckptfmt writes where there is no graph: a mere holder of initializers."""

import numpy as np
from onnx import ModelProto, TensorProto, helper

from ckptfmt._model.dtypes import DType
from ckptfmt._model.tensor import Tensor
from ckptfmt._native.packing import Carrier, Packing

# An initializer can't have an empty name.
CARRIER = Carrier(name="onnx", key=lambda name: name or "~")

_GRAPH_NAME = "ckptfmt"

# IR version and opset. onnxruntime lags behind onnx, so they rise only for a dtype's sake.
_BASELINE_VERSIONS = (10, 21)
_VERSIONS_FOR_DTYPE = {
    DType.FLOAT4_E2M1FN: (11, 23),
    DType.FLOAT8_E8M0FNU: (12, 24),
    DType.INT2: (13, 25),
    DType.UINT2: (13, 25),
}


def step_tensor(step: int) -> Tensor:
    """Return the step as the value of an initializer."""
    return Tensor(np.array(step, np.int64))


def is_holder(model: ModelProto) -> bool:
    """Tell whether a model is no more than our holder of initializers."""
    return model.graph.name == _GRAPH_NAME and all(not node.input for node in model.graph.node)


def make_holder(model: ModelProto, packing: Packing, step_name: str | None) -> None:
    """Give a model a graph that computes nothing, and the versions that the tensors need.

    onnxruntime wants an output, which is the step or else a constant. Identity nodes would make
    it load every tensor.
    """
    if step_name is None:
        output_name = packing.reserve("nothing")
        zero = helper.make_tensor("", TensorProto.INT64, [], [0])
        nodes = [helper.make_node("Constant", [], [output_name], value=zero)]
    else:
        output_name, nodes = step_name, []
    output = helper.make_tensor_value_info(output_name, TensorProto.INT64, [])
    model.graph.CopyFrom(helper.make_graph(nodes, _GRAPH_NAME, [], [output]))
    dtypes = {tensor.dtype for tensor in packing.tensors.values()}
    versions = [_VERSIONS_FOR_DTYPE.get(dtype, _BASELINE_VERSIONS) for dtype in dtypes]
    model.ir_version, opset = max(versions, default=_BASELINE_VERSIONS)
    model.producer_name = "ckptfmt"
    del model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("", opset))
