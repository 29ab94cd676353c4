"""The model that ckptfmt writes where there is no graph: a mere holder of initializers."""

import numpy as np
from onnx import ModelProto, TensorProto, helper

from ckptfmt._model.dtypes import DType
from ckptfmt._model.tensor import Tensor
from ckptfmt._native.packing import Carrier, Packing

CARRIER = Carrier(name="onnx", key=lambda name: name or "~")

_GRAPH_NAME = "ckptfmt"

# IR version and opset. onnxruntime lags behind onnx, so they rise only for a dtype's sake.
_BASELINE = (10, 21)
_NEEDS = {
    DType.FLOAT4_E2M1FN: (11, 23),
    DType.FLOAT8_E8M0FNU: (12, 24),
    DType.INT2: (13, 25),
    DType.UINT2: (13, 25),
}


def step_tensor(step: int) -> Tensor:
    return Tensor(np.array(step, np.int64))


def is_holder(model: ModelProto) -> bool:
    """Whether the model is no more than our holder of initializers."""
    return model.graph.name == _GRAPH_NAME and all(not node.input for node in model.graph.node)


def make_holder(model: ModelProto, packing: Packing, step: str | None) -> None:
    """onnxruntime wants an output. Identity nodes would make it load every tensor."""
    output, nodes = step, []
    if output is None:
        output = packing.reserve("nothing")
        zero = helper.make_tensor("", TensorProto.INT64, [], [0])
        nodes = [helper.make_node("Constant", [], [output], value=zero)]
    scalar = helper.make_tensor_value_info(output, TensorProto.INT64, [])
    model.graph.CopyFrom(helper.make_graph(nodes, _GRAPH_NAME, [], [scalar]))
    needs = [_NEEDS.get(tensor.dtype, _BASELINE) for tensor in packing.tensors.values()]
    model.ir_version, opset = max(needs, default=_BASELINE)
    model.producer_name = "ckptfmt"
    del model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("", opset))
