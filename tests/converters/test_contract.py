"""What every format must do."""

import argparse
import collections
import io
import math
import pathlib
import time
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ckptfmt
from ckptfmt import Checkpoint, CheckpointError, DType, Group, InvalidFileError, Optimizer
from ckptfmt._model.blob import CHUNK
from tests.converters import libraries
from tests.converters.helpers import (
    FORMATS,
    SHARDS,
    assert_same_array,
    assert_same_checkpoint,
    convert,
    flip_bit_in,
    random_tensor,
    read_all,
    save,
    training_checkpoint,
)

every_format = pytest.mark.parametrize("format", [*FORMATS, SHARDS])
single_files = pytest.mark.parametrize("format", FORMATS)

NAMES = [
    *("a/b/c", "c/w", "c", "c~2", "/root", "end/", "x//y", "back\\slash", "C:drive"),
    *("..", ".", "../up", "a/../b", "", " ", "~", "%", "%2E", "nul\0", "nul\0more", "line\nbreak"),
    *("__metadata__", "__ckptfmt__", "__ckptfmt__/x", "step", "nothing", "names", "data.pkl"),
    *("a", "a.npy", "a.npy.npy", "a%2Enpy", "Weight", "weight", "#0", '"quoted"'),
    *("é", "e\u0301", "重み", "🙂", "long" * 20_000, "long" * 20_000 + "er", "deep/" * 200 + "w"),
    *("optimizers/main/c/m", "optimizers/main", "optimizers", "state/rng"),
]


def round_trip(checkpoint, folder, format):
    loaded = ckptfmt.load(save(checkpoint, folder / "out", format))
    assert_same_checkpoint(loaded, checkpoint)
    return loaded


def contents(path):
    return {f.name: f.read_bytes() for f in path.iterdir()} if path.is_dir() else path.read_bytes()


class Pipe(io.RawIOBase):
    """Cannot seek, and moves a few bytes at a time."""

    def __init__(self, data=b""):
        self.data = bytearray(data)

    def readinto(self, buffer):
        count = min(len(buffer), len(self.data), 1000)
        buffer[:count], self.data = self.data[:count], self.data[count:]
        return count

    def write(self, data):
        self.data += data[:1000]
        return len(data[:1000])


@every_format
def test_a_training_checkpoint_is_kept_whole(tmp_path, format):
    loaded = round_trip(training_checkpoint(), tmp_path, format)
    assert loaded.aliases == {"head.weight": "embed.weight"}


@every_format
@pytest.mark.parametrize(
    "checkpoint",
    [Checkpoint(), Checkpoint(step=0), Checkpoint(step=2**63 - 1, epoch=0, state={"model": 1})],
    ids=["empty", "step 0", "last step"],
)
def test_a_checkpoint_needs_no_tensors(tmp_path, format, checkpoint):
    round_trip(checkpoint, tmp_path, format)


@every_format
def test_every_dtype_in_every_kind_of_shape(tmp_path, format):
    shapes = [(), (0,), (2, 0, 3), (1,), (3, 5), (2, 4)]
    weights = {f"{d}{shape}": random_tensor(d, shape) for d in DType for shape in shapes}
    round_trip(Checkpoint(weights=weights), tmp_path, format)


@every_format
def test_arrays_are_stored_in_logical_order(tmp_path, format):
    array = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    weights = {"transposed": array.T, "big": array.astype(">f4"), "reversed": array[:, ::-1]}
    path = save(Checkpoint(weights=weights), tmp_path / "out", format)
    arrays = libraries.arrays_in(path, format)
    for name, expected in weights.items():
        assert_same_array(arrays[name], expected.astype("<f4"))


@every_format
def test_a_tensor_of_several_chunks_is_read_whole_and_by_slice(tmp_path, format):
    array = np.arange(CHUNK // 2 + 6, dtype=np.int32).reshape(-1, 2)
    path = save(Checkpoint(weights={"w": array}), tmp_path / "out", format)
    tensor, edge = ckptfmt.load(path).weights["w"], CHUNK // 8
    assert_same_array(tensor[edge - 1 : edge + 1], array[edge - 1 : edge + 1])
    assert_same_array(tensor, array)
    assert_same_array(libraries.arrays_in(path, format)["w"], array)


@every_format
def test_state_keeps_its_types(tmp_path, format):
    state = {
        "numbers": [1, 1.0, True, -0.0, math.inf, math.nan, 2**200, -(2**70), 1j],
        "empty": [(), [], {}, "", b"", set(), None],
        "text": ["\0", "\udc80", b"\xff\0", bytes(range(256)) * 300],
        "keys": {1: 0, "1": 0, (1, 2): 0, None: 0, 1.5: 0, b"1": 0},
        "numpy": [np.float64(0.1), np.arange(3), np.array(["a", "bc"]), np.array([{}, 1])],
        "objects": [argparse.Namespace(a=1), pathlib.PurePosixPath("/a"), collections.Counter("a")],
        "tensors": [random_tensor("float8_e5m2", (3,)), random_tensor("int4", (3,))],
        "model": "a key that a layout might want",
        3: "an integer key",
    }
    round_trip(replace(training_checkpoint(), state=state), tmp_path, format)


@every_format
def test_several_optimizers_with_any_kind_of_slot(tmp_path, format):
    odd = {"row": np.ones(2), "count": 3, "history": [random_tensor("float32", (2,)), None]}
    optimizers = {
        "b": Optimizer(
            slots={"w": odd, "absent": {}}, shared={"flat": random_tensor("int8", (5,))}
        ),
        "a/b": Optimizer(groups=[Group(["#0", "#1"])], slots={"#1": odd}, binding="unbound"),
        "idle": Optimizer(algorithm="sgd", step=0, groups=[Group([], {"params": 1})]),
    }
    round_trip(Checkpoint(weights={"w": np.ones((2, 3))}, optimizers=optimizers), tmp_path, format)


@every_format
@pytest.mark.parametrize("names", [NAMES, NAMES[::-1]], ids=["forwards", "backwards"])
def test_any_name(tmp_path, format, names):
    weights = {name: np.full(2, number, np.float32) for number, name in enumerate(names)}
    checkpoint = Checkpoint(
        weights=weights,
        optimizers={"main": Optimizer(slots={name: {"m": -weights[name] - 1} for name in names})},
        step=5,
        state={"rng": random_tensor("uint8", (3,))},
    )
    round_trip(checkpoint, tmp_path, format)
    arrays = libraries.arrays_in(tmp_path / "out", format)
    values = {array[0] for array in arrays.values() if array.dtype == np.float32}
    assert values >= set(range(len(names)))
    for name in ("a/b/c", "c/w", "Weight", "weight", "重み", "step", "optimizers/main/c/m"):
        assert_same_array(arrays[name], weights[name])


@every_format
def test_a_manifest_over_64_kb(tmp_path, format):
    state = {"losses": [number / 7 for number in range(10_000)]}
    round_trip(Checkpoint(weights={"w": np.ones(1)}, state=state), tmp_path, format)


@every_format
def test_the_library_finds_each_weight_under_its_names(tmp_path, format):
    tied = np.arange(6, dtype=np.float16).reshape(2, 3)
    weights = {"embed.weight": tied, "head.weight": tied, "n": np.array(3), "none": np.ones((0, 2))}
    weights |= {d.value: np.arange(3).astype(d.numpy()) for d in DType if d.in_numpy}
    del weights["complex128"]  # safetensors lacks it.
    optimizer = Optimizer(slots={"embed.weight": {"m": tied + 1}})
    checkpoint = Checkpoint(weights=weights, optimizers={"main": optimizer}, step=3)
    arrays = libraries.arrays_in(save(checkpoint, tmp_path / "out", format), format)
    if format == "ckptfmt":
        del weights["head.weight"]
    if format != "torch":
        weights["optimizers/main/embed.weight/m"] = tied + 1
    for name, expected in weights.items():
        assert_same_array(arrays[name], expected)


def test_same_content_gives_the_same_bytes_at_another_time(tmp_path):
    def write(stem):
        paths = {f: save(training_checkpoint(), tmp_path / f"{stem}-{f}", f) for f in formats}
        return {format: contents(path) for format, path in paths.items()}

    formats = [*FORMATS, SHARDS]
    first = write("first")
    time.sleep(1.1)  # HDF5 can stamp its objects, to the second.
    assert write("second") == first


@single_files
def test_a_tour_of_all_formats_changes_no_byte(tmp_path, format):
    path = start = save(training_checkpoint(), tmp_path / "start", format)
    for number, stop in enumerate([*FORMATS, format]):
        path = convert(path, tmp_path / str(number), stop)
    assert path.read_bytes() == start.read_bytes()


@single_files
def test_file_objects(tmp_path, format):
    checkpoint = training_checkpoint()
    data = save(checkpoint, tmp_path / "out", format).read_bytes()
    assert save(checkpoint, io.BytesIO(), format).getvalue() == data
    assert save(checkpoint, Pipe(), format).data == data
    after_others = io.BytesIO(b"prefix" + data)
    after_others.seek(6)
    with (tmp_path / "out").open("rb") as file:
        for stream in (file, io.BytesIO(data), after_others, Pipe(data)):
            assert_same_checkpoint(ckptfmt.load(stream), checkpoint)


@every_format
def test_a_file_can_replace_the_one_that_it_is_read_from(tmp_path, format):
    path = save(training_checkpoint(), tmp_path / "out", format)
    save(replace(ckptfmt.load(path), step=8), path, format)
    assert_same_checkpoint(ckptfmt.load(path), replace(training_checkpoint(), step=8))


@every_format
def test_damaged_data_is_refused_by_name(tmp_path, format):
    checkpoint = training_checkpoint()
    path = save(checkpoint, tmp_path / "out", format)
    flip_bit_in(path, checkpoint.weights["fc.weight"].tobytes())
    with pytest.raises(InvalidFileError, match="'fc.weight' is damaged.*ignore_manifest=True"):
        convert(path, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
    unchecked = ckptfmt.load(path, verify=False).weights["fc.weight"]
    assert unchecked.tobytes() != checkpoint.weights["fc.weight"].tobytes()


@every_format
def test_a_damaged_manifest_is_refused(tmp_path, format):
    path = save(training_checkpoint(), tmp_path / "out", format)
    flip_bit_in(path, b"first_moment")
    with pytest.raises(InvalidFileError, match="ignore_manifest=True"):
        ckptfmt.load(path)


@every_format
def test_damage_to_the_name_of_the_manifest_does_not_make_a_plain_file(tmp_path, format):
    path = save(training_checkpoint(), tmp_path / "out", format)
    file = path / libraries.INDEX if format == SHARDS else path
    name = {"torch": b"ckptfmt.json", "hdf5": b"__ckptfmt__", "npz": b"__ckptfmt__"}
    before, key, after = file.read_bytes().rpartition(name.get(format, b"ckptfmt.manifest"))
    file.write_bytes(before + key.replace(b"k", b"j") + after)
    assert_refused_or_intact(path)


def assert_refused_or_intact(source):
    try:
        loaded = read_all(source)
    except CheckpointError:
        return
    assert_same_checkpoint(loaded, training_checkpoint())


@single_files
def test_no_flipped_bit_gives_another_checkpoint(format):
    data = save(training_checkpoint(), io.BytesIO(), format).getvalue()
    random = np.random.default_rng(0)
    for position in random.choice(len(data), 100, replace=False):
        damaged = bytearray(data)
        damaged[position] ^= 1 << random.integers(8)
        assert_refused_or_intact(io.BytesIO(damaged))


EDITS = {
    "values": lambda arrays: arrays | {"w": arrays["w"] + 1},
    "shape": lambda arrays: arrays | {"w": arrays["w"].reshape(3, 2)},
    "dtype": lambda arrays: arrays | {"w": arrays["w"].view(np.int32)},
    "swapped": lambda arrays: {"w": arrays["v"], "v": arrays["w"]},
    "added": lambda arrays: arrays | {"new": np.ones(1)},
    "removed": lambda arrays: {"w": arrays["w"]},
}


@every_format
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_by_the_library_is_refused_until_the_manifest_is_ignored(tmp_path, format, edit):
    weights = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "v": np.ones((2, 3), np.float32)}
    path = save(Checkpoint(weights=weights), tmp_path / "out", format)
    libraries.edit(path, format, EDITS[edit])
    with pytest.raises(InvalidFileError, match="ignore_manifest=True"):
        read_all(path)
    plain, expected = ckptfmt.load(path, ignore_manifest=True), EDITS[edit](weights)
    assert plain.weights.keys() == expected.keys()
    for name, array in expected.items():
        assert_same_array(plain.weights[name], array)


@pytest.mark.parametrize("format", ["onnx", "safetensors", "hdf5", "npz", SHARDS])
@pytest.mark.parametrize("name", ["first", "second"])
def test_an_edit_to_either_copy_of_a_tied_weight_is_refused(tmp_path, format, name):
    weights = dict.fromkeys(["first", "second"], np.ones(3))
    path = save(Checkpoint(weights=weights), tmp_path / "out", format)
    libraries.edit(path, format, lambda arrays: arrays | {name: np.zeros(3)})
    with pytest.raises(InvalidFileError, match="ignore_manifest=True"):
        read_all(path)


@single_files
def test_a_file_cut_short_is_refused(format):
    data = save(training_checkpoint(), io.BytesIO(), format).getvalue()
    for size in {*range(0, len(data), len(data) // 60), *range(len(data) - 24, len(data))}:
        for named in (None, format):
            with pytest.raises(CheckpointError):
                read_all(io.BytesIO(data[:size]), format=named)


names = st.text(st.sampled_from("ab/.~%\0é"), max_size=4) | st.text(max_size=4)
tensors = st.builds(
    random_tensor,
    st.sampled_from(DType),
    st.lists(st.integers(0, 3), max_size=3).map(tuple),
    st.integers(0, 9),
)
atoms = st.none() | st.booleans() | st.integers() | st.floats() | names | st.binary(max_size=3)
keys = names | st.integers()
trees = st.recursive(
    atoms | tensors,
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(keys, inner, max_size=3)
    ),
    max_leaves=4,
)
counters = st.none() | st.integers(0, 2**63 - 1)


@st.composite
def checkpoints(draw):
    # Drawing from a pool ties some of them.
    pool = st.sampled_from(draw(st.lists(tensors, min_size=1, max_size=3)))
    slots = st.dictionaries(names, st.dictionaries(names, pool | atoms, max_size=2), max_size=2)
    optimizers = st.builds(Optimizer, slots=slots, step=counters)
    return Checkpoint(
        weights=draw(st.dictionaries(names, pool, max_size=5)),
        optimizers=draw(st.dictionaries(names, optimizers, max_size=2)),
        step=draw(counters),
        epoch=draw(counters),
        state=draw(st.dictionaries(keys, trees | pool, max_size=2)),
    )


@settings(max_examples=40, suppress_health_check=[HealthCheck.too_slow])
@given(checkpoints())
def test_any_checkpoint_comes_back_from_every_format(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("any")
    for format in [*FORMATS, SHARDS]:
        with ckptfmt.load(save(checkpoint, folder / format, format)) as loaded:
            assert_same_checkpoint(loaded, checkpoint)
