"""HDF5 files, written and read by h5py."""

import subprocess
import sys

import h5py
import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, DType, InvalidFileError, UnsupportedError
from tests.converters.helpers import (
    anatomy,
    assert_same_array,
    assert_same_checkpoint,
    convert,
    flip_bit_in,
    notes_on,
    random_tensor,
    read_all,
    save,
)

ARRAY = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "source.h5"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": (3, 4)},
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        {"compression": "lzf"},
        {"dtype": ">f4"},
        {"dtype": ">f4", "chunks": (2, 2), "maxshape": (None, 6)},
    ],
    ids=str,
)
@pytest.mark.parametrize("user_block", [None, 512, 8192])
def test_however_a_dataset_is_stored(path, options, user_block):
    with h5py.File(path, "w", userblock_size=user_block) as file:
        file.create_dataset("layer/w", data=ARRAY, **options)
    weight = ckptfmt.load(path).weights["layer/w"]
    assert_same_array(weight, ARRAY)
    assert_same_array(weight[1:3, 2], ARRAY[1:3, 2])


def test_every_dtype_scalars_and_unwritten_data(path):
    arrays = {d.value: random_tensor(d, (3,)).numpy() for d in DType if d.in_numpy}
    arrays |= {"scalar": np.float64(2), "empty": np.ones((0, 3))}
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file["big scalar"] = np.array(5, ">i2")
        file.create_dataset("unwritten", (2,), "f8", fillvalue=1)
    weights = ckptfmt.load(path).weights
    for name, array in (arrays | {"big scalar": np.int16(5), "unwritten": np.ones(2)}).items():
        assert_same_array(weights[name], array)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_a_dtype_that_hdf5_lacks_is_bits_with_a_tag(path, dtype):
    tensor = random_tensor(dtype, (2, 3))
    save(Checkpoint(weights={"w": tensor}), path)
    with h5py.File(path) as file:
        assert (file["w"].attrs["dtype"], file["w"][()].tobytes()) == (dtype, tensor.tobytes())
    assert_same_array(ckptfmt.load(path, ignore_manifest=True).weights["w"], tensor)


def test_keras_tags_opaque_bits(path):
    values = ARRAY.astype(DType.BFLOAT16.numpy())
    with h5py.File(path, "w") as file:
        file.create_dataset("w", data=values.view("V2")).attrs["dtype"] = "bfloat16"
    assert_same_array(ckptfmt.load(path).weights["w"], values)


def test_a_tag_for_a_dtype_that_hdf5_has_is_only_an_attribute(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", data=np.ones(2, np.uint16)).attrs["dtype"] = "float16"
    assert_same_array(ckptfmt.load(path).weights["w"], np.ones(2, np.uint16))


def test_numbers_that_are_no_tensor_get_a_note(path):
    with h5py.File(path, "w") as file:
        file["w"] = np.zeros(3, "V2")
    assert "'w'" in notes_on(path)


def structure(path):
    def visit(name, node):
        data = node[()] if isinstance(node, h5py.Dataset) else None
        nodes[name] = anatomy([dict(sorted(node.attrs.items())), data])

    nodes = {}
    with h5py.File(path) as file:
        visit("/", file)
        file.visititems(visit)
    # The manifest keeps its own copy of numeric attributes under "state".
    return {k: v for k, v in nodes.items() if not k.startswith(("__ckptfmt__", "state"))}


@pytest.fixture
def annotated(path):
    with h5py.File(path, "w", libver="latest") as file:
        file.attrs.update(config='{"é": 1}', fixed=np.bytes_("x"), none=h5py.Empty("f"), flag=True)
        file.attrs["long"] = np.arange(10_000.0)
        file.create_group("layers/relu").attrs["weight_names"] = np.array([])
        file["layers/fc/w"] = ARRAY
        file["layers/fc"].attrs.update(names=["w", "é"], fixed=np.array([b"w", b"ab"]))
        file["layers/fc/w"].attrs["scale"] = np.float32(0.5)
        file.update(text="words", labels=["a", "b"], table=np.zeros(2, "i4,f8"))
    return path


@pytest.mark.parametrize("via", ["hdf5", "npz"])
def test_attributes_text_and_empty_groups_go_back(annotated, tmp_path, via):
    back = convert(convert(annotated, tmp_path / "middle", via), tmp_path / "back.h5")
    assert structure(back) == structure(annotated)
    assert_same_checkpoint(ckptfmt.load(back), ckptfmt.load(annotated))


@pytest.mark.parametrize(
    "edit",
    [
        lambda file: file.attrs.update(config="{}"),
        lambda file: file["layers"].attrs.update(new=1),
        lambda file: file.update(new="text"),
    ],
    ids=["changed attribute", "new attribute", "new text"],
)
def test_an_edit_besides_the_tensors_is_not_dropped_silently(annotated, tmp_path, edit):
    output = convert(annotated, tmp_path / "out.h5")
    with h5py.File(output, "r+") as file:
        edit(file)
    with pytest.raises(InvalidFileError, match="ignore_manifest=True"):
        ckptfmt.load(output)


def test_links_within_the_file_are_ties(path):
    with h5py.File(path, "w") as file:
        file["a/w"] = ARRAY
        file.update(hard=file["a/w"], soft=h5py.SoftLink("/a/w"))
        file["a/x"] = h5py.SoftLink("./w")
    assert ckptfmt.load(path).aliases == dict.fromkeys(["a/x", "hard", "soft"], "a/w")


def link_outside(file, other):
    file["w"] = h5py.ExternalLink(other, "/w")


def link_by_way_of_outside(file, other):
    file.update(a=h5py.SoftLink("/z/w"), z=h5py.ExternalLink(other, "/"))


def map_outside(file, other):
    layout = h5py.VirtualLayout(ARRAY.shape, ARRAY.dtype)
    layout[:] = h5py.VirtualSource(other, "w", ARRAY.shape)
    file.create_virtual_dataset("w", layout)


def store_outside(file, other):
    file.create_dataset("w", (8,), "u1", external=[(other, 0, 8)])


@pytest.mark.parametrize(
    "refer", [link_outside, link_by_way_of_outside, map_outside, store_outside]
)
def test_other_files_are_never_read(path, tmp_path, refer):
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["w"] = ARRAY
    with h5py.File(path, "w") as file:
        refer(file, str(tmp_path / "other.h5"))
    with pytest.raises(UnsupportedError, match="other file"):
        ckptfmt.load(path)


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda file: file.update(loop=file["/"]), UnsupportedError),
        (lambda file: file.update(loop=h5py.SoftLink("/loop")), InvalidFileError),
        (lambda file: file.update(dangling=h5py.SoftLink("/absent")), InvalidFileError),
        (lambda file: file.attrs.update(reference=file.ref), UnsupportedError),
        (lambda file: file.create_dataset("w", (2**40,), "f4", chunks=(8,)), UnsupportedError),
        (lambda file: file.create_group("g").create_dataset(b"\xff", data=ARRAY), UnsupportedError),
    ],
    ids=["cycle", "soft cycle", "dangling", "reference", "terabytes of nothing", "name"],
)
def test_what_cannot_be_kept_is_refused(path, build, error):
    with h5py.File(path, "w") as file:
        build(file)
    with pytest.raises(error):
        ckptfmt.load(path)


def test_a_chunk_that_fails_its_own_checksum_is_named(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", data=ARRAY, fletcher32=True)
    flip_bit_in(path, ARRAY.tobytes())
    with pytest.raises(InvalidFileError, match="'w' is damaged"):
        read_all(path)


def test_python_exits_cleanly_with_a_file_still_open(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", data=ARRAY, compression="gzip")
    script = "import ckptfmt, sys; w = ckptfmt.load(sys.argv[1]).weights['w']; print(w[3, 5])"
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "23.0\n", "")
