"""ONNX: our models as onnx and onnxruntime see them, and every encoding of theirs."""

import io
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import ckptfmt
import ckptfmt.onnx
from ckptfmt import Checkpoint, CheckpointError, DType, InvalidFileError, UsageError
from ckptfmt._model.blob import CHUNK
from ckptfmt._storage.output import WriteOptions, writing
from ckptfmt.converters import Source
from ckptfmt.converters.onnx import FORMAT, _files
from tests.converters.helpers import (
    assert_same_array,
    assert_same_checkpoint,
    flip_bit_in,
    notes_on,
    random_tensor,
    read_all,
    save,
    training_checkpoint,
)


def graph(initializers=(), nodes=(), **more):
    return helper.make_graph(nodes, "graph", [], [], initializers, **more)


def model_file(folder, *parts, **more):
    path = folder / "model.onnx"
    path.write_bytes(helper.make_model(graph(*parts, **more)).SerializeToString())
    return path


def constant(name, array):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


def run_model(path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, {})


def initializers_in(path):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


@pytest.fixture
def external(monkeypatch):
    """A checkpoint that is large enough for external data."""
    monkeypatch.setattr(_files, "EXTERNAL_FROM", 2000)
    large = {"odd": random_tensor("uint8", (1027,)), "paged": random_tensor("float32", (20_000,))}
    checkpoint = training_checkpoint()
    return replace(checkpoint, weights={**checkpoint.weights, **large, "tie": large["odd"]})


@pytest.mark.parametrize("step", [7, None])
def test_onnxruntime_loads_a_checkpoint(tmp_path, step):
    checkpoint = training_checkpoint()
    weights = {**checkpoint.weights, "step": np.ones(2), "nothing": np.ones(2), "": np.ones(0)}
    path = save(replace(checkpoint, weights=weights, step=step), tmp_path / "out.onnx")
    assert run_model(path) == [step or 0]
    assert "Identity" not in [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize("dtype", DType)
def test_versions_rise_only_for_a_dtype_that_needs_it(tmp_path, dtype):
    tensor = random_tensor(dtype, (3, 5))
    path = save(Checkpoint(weights={"w": tensor}, step=1), tmp_path / "out.onnx")
    model = onnx.load(path)
    later = {"float4_e2m1fn": (11, 23), "float8_e8m0fnu": (12, 24), "int2": (13, 25)}
    later["uint2"] = later["int2"]
    assert (model.ir_version, model.opset_import[0].version) == later.get(dtype, (10, 21))
    assert_same_array(tensor, initializers_in(path)["w"])
    assert run_model(path) == [1]


@pytest.mark.parametrize("raw", [True, False], ids=["raw", "typed"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 3), (71, 71)], ids=str)
def test_every_dtype_in_either_field(tmp_path, raw, shape):
    protos = []
    for dtype in DType:
        array = random_tensor(dtype, shape).numpy()
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        with np.errstate(all="ignore"):
            typed = helper.make_tensor(dtype.value, code, shape, array.reshape(-1))
        protos.append(numpy_helper.from_array(array, dtype.value) if raw else typed)
    weights = ckptfmt.load(model_file(tmp_path, protos)).weights
    for proto in protos:
        assert_same_array(weights[proto.name], numpy_helper.to_array(proto))


def test_varints_that_straddle_a_chunk(tmp_path):
    values = -np.arange(CHUNK // 10 + 100)
    proto = TensorProto(name="w", data_type=TensorProto.INT64, dims=values.shape, int64_data=values)
    assert_same_array(ckptfmt.load(model_file(tmp_path, [proto])).weights["w"], values)


@pytest.mark.parametrize("count", [1, 2, 5, 6, 2001])
def test_popart_packs_two_halves_into_each_entry(tmp_path, count):
    values = -np.arange(1, count + 1, dtype=np.float16)
    packed = np.append(values, np.zeros(count % 2, np.float16)).view(np.int32)
    proto = TensorProto(name="w", data_type=TensorProto.FLOAT16, dims=[count], int32_data=packed)
    assert_same_array(ckptfmt.load(model_file(tmp_path, [proto])).weights["w"], values)


@pytest.mark.parametrize(
    "fields",
    [
        {"data_type": TensorProto.FLOAT, "raw_data": bytes(20)},
        {"data_type": TensorProto.FLOAT, "float_data": [1] * 7},
        {"data_type": TensorProto.FLOAT, "int32_data": [1] * 6},
        {"data_type": TensorProto.FLOAT},
        {"data_type": TensorProto.INT64, "int64_data": [300] * 5},
        {"data_type": TensorProto.INT64, "int64_data": [1] * 7},
        {"data_type": TensorProto.FLOAT16, "int32_data": [1] * 4},
        {"data_type": 99, "raw_data": bytes(6)},
    ],
)
def test_data_that_does_not_fit_its_shape_is_refused_by_name(tmp_path, fields):
    with pytest.raises(CheckpointError, match="'w'"):
        read_all(model_file(tmp_path, [TensorProto(name="w", dims=[6], **fields)]))


def sparse(indices, values=(1.5, -2.0)):
    values = numpy_helper.from_array(np.array(values, np.float32), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]], ids=["linear", "coordinates"])
def test_a_sparse_initializer_is_read_dense(tmp_path, indices):
    weights = ckptfmt.load(model_file(tmp_path, sparse_initializer=[sparse(indices)])).weights
    assert_same_array(weights["w"], np.array([[0, 1.5, 0], [0, 0, -2]], np.float32))


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [[0, 3], [1, 2]], [1], [1.0, 2.0]], ids=str)
def test_bad_sparse_indices(tmp_path, indices):
    with pytest.raises(InvalidFileError, match="'w'"):
        read_all(model_file(tmp_path, sparse_initializer=[sparse(indices)]))


def test_subgraphs_may_use_one_name_for_two_weights(tmp_path):
    def branch(value):
        return graph([numpy_helper.from_array(np.full(500, value, np.float32), "w")])

    inner = helper.make_node("If", ["c"], ["y"], else_branch=branch(1), then_branch=branch(2))
    outer = helper.make_node("Loop", [], ["z"], body=graph(nodes=[inner]))
    weights = ckptfmt.load(model_file(tmp_path, nodes=[outer])).weights
    assert {name: tensor[0] for name, tensor in weights.items()} == {"w": 1, "w~2": 2}


def test_constants_are_weights_unless_they_are_shapes_or_settings(tmp_path):
    nodes = [
        constant("kernel", np.ones((40, 40), np.float32)),
        constant("quantized", np.ones((2, 2), np.int8)),
        helper.make_node("Constant", [], ["listed"], value_floats=[1.0, 2.0]),
        helper.make_node("Constant", [], ["sparse"], sparse_value=sparse([1, 5])),
        constant("shape", np.array([1, -1])),
        constant("epsilon", np.array(1e-5, np.float32)),
    ]
    path = model_file(tmp_path, nodes=nodes)
    sums = {name: tensor.numpy().sum() for name, tensor in ckptfmt.load(path).weights.items()}
    assert sums == {"kernel": 1600, "quantized": 4, "listed": 3, "sparse": -0.5}
    assert "the graph" in notes_on(path)


def test_training_info_is_not_dropped_silently(tmp_path):
    model = helper.make_model(graph())
    model.training_info.add().algorithm.initializer.append(numpy_helper.from_array(np.ones(2), "m"))
    onnx.save(model, tmp_path / "model.onnx")
    assert "training_info" in notes_on(tmp_path / "model.onnx")


def test_strings_are_state_and_an_edit_where_there_is_a_manifest(tmp_path):
    labels = helper.make_tensor("labels", TensorProto.STRING, [2], [b"a", b"b"])
    assert ckptfmt.load(model_file(tmp_path, [labels])).state == {"labels": [b"a", b"b"]}
    model = onnx.load(save(training_checkpoint(), tmp_path / "out.onnx"))
    model.graph.initializer.append(labels)
    with pytest.raises(InvalidFileError, match="also holds 'labels'"):
        ckptfmt.load(io.BytesIO(model.SerializeToString()))


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_written_by_onnx(tmp_path, one_file):
    arrays = {
        name: np.arange(n, dtype=np.float32) for name, n in [("a", 300), ("b", 400), ("c", 2)]
    }
    model = helper.make_model(graph([numpy_helper.from_array(a, n) for n, a in arrays.items()]))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, all_tensors_to_one_file=one_file)
    assert path.stat().st_size < 1000
    for name, array in arrays.items():
        assert_same_array(ckptfmt.load(path).weights[name], array)
    with pytest.raises(UsageError, match="by path"):
        ckptfmt.load(io.BytesIO(path.read_bytes()))


def referring(folder, **facts):
    proto = TensorProto(name="w", data_type=TensorProto.UINT8, dims=[4])
    proto.data_location = TensorProto.EXTERNAL
    for key, value in facts.items():
        proto.external_data.add(key=key, value=str(value))
    return model_file(folder, [proto])


@pytest.mark.parametrize("location", ["../outside", "sub/../../outside", "{}/outside", "link", "."])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    (tmp_path / "outside").write_bytes(b"data")
    (tmp_path / "model/sub").mkdir(parents=True)
    (tmp_path / "model/link").symlink_to(tmp_path / "outside")
    with pytest.raises(InvalidFileError, match="not a file in its folder"):
        ckptfmt.load(referring(tmp_path / "model", location=location.format(tmp_path)))


@pytest.mark.parametrize(
    "facts",
    [{"offset": 5}, {"offset": -1}, {"offset": "x"}, {"length": 3}, {"location": "absent"}],
    ids=str,
)
def test_external_data_that_is_not_there(tmp_path, facts):
    (tmp_path / "data").write_bytes(bytes(range(8)))
    good = ckptfmt.load(referring(tmp_path, location="data", offset=4))
    assert good.weights["w"].numpy().tolist() == [4, 5, 6, 7]
    with pytest.raises(CheckpointError):
        ckptfmt.load(referring(tmp_path, **{"location": "data"} | facts))


def test_a_large_checkpoint_gets_external_data(tmp_path, external):
    path = save(external, tmp_path / "out.onnx")
    assert len(list(tmp_path.iterdir())) == 2
    assert path.stat().st_size < 20_000
    assert run_model(path) == [7]
    for name, tensor in external.weights.items():
        assert_same_array(tensor, initializers_in(path)[name])
    assert_same_checkpoint(ckptfmt.load(path), external)
    flip_bit_in(tmp_path, external.weights["paged"].tobytes())
    with pytest.raises(InvalidFileError, match="'paged' is damaged"):
        read_all(path)


def test_a_stream_gets_its_data_inline(external):
    stream = save(external, io.BytesIO(), "onnx")
    assert_same_checkpoint(ckptfmt.load(stream), external)


def test_the_old_data_file_goes_only_when_the_new_model_is_whole(tmp_path, external):
    path = save(external, tmp_path / "out.onnx")
    (tmp_path / "out.onnx.data").write_bytes(b"someone else's")
    closed = ckptfmt.load(save(external, tmp_path / "closed"))
    closed.close()
    (tmp_path / "closed").unlink()
    before = set(tmp_path.iterdir())
    changed = replace(external, weights={**external.weights, "paged": np.zeros(20_000)})
    # The small tensor is read last, once the data file is written.
    unreadable = {**changed.weights, "fc.bias": closed.weights["fc.bias"]}
    with pytest.raises(UsageError, match="closed"):
        save(replace(changed, weights=unreadable), path)
    assert set(tmp_path.iterdir()) == before
    for checkpoint, files in [(external, 3), (changed, 3), (training_checkpoint(), 2)]:
        assert_same_checkpoint(ckptfmt.load(save(checkpoint, path)), checkpoint)
        assert len(list(tmp_path.iterdir())) == files


def test_a_model_that_onnx_saves_again_keeps_its_checkpoint(tmp_path, external):
    onnx.save(onnx.load(save(external, tmp_path / "out.onnx")), tmp_path / "again.onnx")
    assert_same_checkpoint(ckptfmt.load(tmp_path / "again.onnx"), external)


def test_our_model_cut_off_just_before_its_manifest(tmp_path):
    path = save(Checkpoint(weights={"w": np.ones(2)}), tmp_path / "out.onnx")
    model, data = onnx.load(path), path.read_bytes()
    del model.metadata_props[:]
    path.write_bytes(data[: model.ByteSize()])
    with pytest.raises(InvalidFileError, match="manifest is gone.*ignore_manifest=True"):
        ckptfmt.load(path)
    source = Checkpoint(weights={"w": np.zeros(2)})
    ckptfmt.reset(path, source, tmp_path / "reset.onnx", ignore_manifest=True)
    assert_same_checkpoint(ckptfmt.load(tmp_path / "reset.onnx"), source)


def test_initializers_for_an_exporters_graph(tmp_path):
    checkpoint = training_checkpoint()
    protos = ckptfmt.onnx.initializers(checkpoint)
    assert [proto.name for proto in protos] == list(checkpoint.weights)
    for proto in protos:
        assert_same_array(checkpoint.weights[proto.name], numpy_helper.to_array(proto))
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, [4, 4])
    exported = helper.make_graph(
        [helper.make_node("Neg", ["fc.weight"], ["y"])], "g", [], [output], protos
    )
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(
        helper.make_model(exported, ir_version=10, opset_imports=opsets), tmp_path / "own.onnx"
    )
    assert_same_array(run_model(tmp_path / "own.onnx")[0], -checkpoint.weights["fc.weight"].numpy())


def test_initializers_with_accumulators():
    checkpoint = training_checkpoint()
    protos = ckptfmt.onnx.initializers(checkpoint, accumulators=True)
    arrays = {proto.name: numpy_helper.to_array(proto) for proto in protos}
    assert len(protos) == len(checkpoint.weights) + 6 + 1
    moment = checkpoint.optimizers["main"].slots["fc.weight"]["exp_avg"]
    assert_same_array(moment, arrays["optimizers/main/fc.weight/exp_avg"])
    assert_same_array(arrays["step"], np.int64(7))


def test_a_merged_weight_keeps_its_value_when_a_reset_in_memory_changes_its_twin():
    nodes = [
        helper.make_node("Identity", ["a.bias"], ["b.bias"]),
        helper.make_node("Sub", ["a.bias", "b.bias"], ["y"]),
    ]
    ones = numpy_helper.from_array(np.ones(2, "f4"), "a.bias")
    model = helper.make_model(graph([ones], nodes), producer_name="pytorch")
    source = Checkpoint(weights={"a.bias": np.full(2, 5, "f4")})
    ckptfmt.reset_weights(model, source, missing="keep")
    values = {proto.name: numpy_helper.to_array(proto)[0] for proto in model.graph.initializer}
    assert values == {"a.bias": 5, "b.bias": 1}


def test_rewriting_a_graph_leaves_what_was_read_of_it_alone(tmp_path):
    zeros = [numpy_helper.from_array(np.zeros(2, "f4"), name) for name in "ab"]
    with Source(model_file(tmp_path, zeros)) as source:
        read = FORMAT.read_result(source)
        for name in "ab":
            weights = {**read.checkpoint.weights, name: np.ones(2, "f4")}
            with writing(tmp_path / "out.onnx", WriteOptions()) as output:
                read.rewrite(Checkpoint(weights=weights), output)
            arrays = initializers_in(tmp_path / "out.onnx")
            assert [key for key, array in arrays.items() if array.any()] == [name]
