"""npz archives, written and read by NumPy."""

import zipfile

import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, DType, InvalidFileError, UnsupportedError
from ckptfmt._model.blob import CHUNK
from tests.converters.helpers import (
    assert_same_array,
    assert_same_checkpoint,
    convert,
    flip_bit_in,
    notes_on,
    random_tensor,
    read_all,
    rezip,
    save,
)

ARRAY = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "source.npz"


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("endian", "<>")
def test_however_an_array_is_stored(path, savez, order, endian):
    arrays = {d.value: random_tensor(d, (2, 3, 4)).numpy() for d in DType if d.in_numpy}
    arrays |= {"scalar": np.array(1.5), "empty": np.ones((2, 0))}
    savez(path, **{n: a.astype(a.dtype.newbyteorder(endian), order) for n, a in arrays.items()})
    weights = ckptfmt.load(path).weights
    assert list(weights) == list(arrays)
    for name, array in arrays.items():
        assert_same_array(weights[name], array)


def test_a_compressed_fortran_array_of_several_chunks(path):
    array = np.asfortranarray((np.arange(3 * CHUNK // 8) % 251).reshape(-1, 512))
    np.savez_compressed(path, w=array)
    assert_same_array(ckptfmt.load(path).weights["w"], array)


def test_pickled_arrays_are_refused(path):
    np.savez(path, w=ARRAY, settings={"a": 1})
    with pytest.raises(UnsupportedError, match="'settings' is pickled"):
        ckptfmt.load(path)


def test_two_byte_voids_are_bfloat16_with_a_note(path):
    values = ARRAY.astype(DType.BFLOAT16.numpy())
    np.savez(path, w=values)
    assert_same_array(ckptfmt.load(path).weights["w"], values)
    assert "bfloat16" in notes_on(path)


def test_one_byte_voids_could_be_any_float8_and_get_a_note(path):
    np.savez(path, w=ARRAY.astype(DType.FLOAT8_E4M3FN.numpy()))
    assert not ckptfmt.load(path).weights
    assert "'w'" in notes_on(path)


def test_text_and_other_members_are_state(path):
    np.savez(path, w=ARRAY, labels=["a", "bc"])
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("notes.txt", "words")
    checkpoint = ckptfmt.load(path)
    assert list(checkpoint.weights) == ["w"]
    assert checkpoint.state["notes.txt"] == b"words"
    assert_same_array(checkpoint.state["labels"], ["a", "bc"])


@pytest.mark.parametrize("name", ["labels", "names"])
def test_text_added_to_our_file_is_an_edit(path, name):
    with np.load(save(Checkpoint(weights={"w": ARRAY}), path)) as archive:
        arrays = dict(archive)
    np.savez(path, **arrays, **{name: ["a"]})
    with pytest.raises(InvalidFileError, match="ignore_manifest=True"):
        ckptfmt.load(path)


def test_numbered_arrays_take_their_listed_names_and_go_back_numbered(path, tmp_path):
    np.savez(path, names=["b", "a"], **{"0": ARRAY, "1": -ARRAY})
    checkpoint = ckptfmt.load(path)
    assert list(checkpoint.weights) == ["b", "a"]
    assert_same_array(checkpoint.weights["a"], -ARRAY)
    back = convert(convert(path, tmp_path / "middle.pt"), tmp_path / "back.npz")
    assert_same_checkpoint(ckptfmt.load(back), checkpoint)
    with np.load(back) as archive:
        arrays = dict(archive)
    assert arrays["names"].tolist() == ["b", "a"]
    assert_same_array(arrays["1"], -ARRAY)
    np.savez(back, **arrays | {"names": ["a", "b"]})
    with pytest.raises(InvalidFileError, match="ignore_manifest=True"):
        ckptfmt.load(back)


@pytest.mark.parametrize("needle", [ARRAY.tobytes(), b"<f4'"], ids=["data", "header"])
def test_a_bad_crc_names_the_array(path, needle):
    np.savez(path, w=ARRAY)
    flip_bit_in(path, needle)
    with pytest.raises(InvalidFileError, match="'w' is damaged"):
        read_all(path)


def test_a_damaged_directory_does_not_hide_arrays(path):
    np.savez(path, a=ARRAY, b=ARRAY)
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\x01\x02") + 33] = 1  # The first member's comment now covers the second.
    path.write_bytes(data)
    with pytest.raises(InvalidFileError, match="directory"):
        ckptfmt.load(path)


def test_an_array_shorter_than_its_header_says(path):
    np.savez(path, w=ARRAY)
    with pytest.raises(InvalidFileError, match="'w' has 92 bytes"):
        ckptfmt.load(rezip(path, lambda name, data: data[:-4]))


def test_no_name_would_unpack_outside_the_folder(path):
    names = ["../up", "/root", "a/../../b", "..\\up", "C:up"]
    with zipfile.ZipFile(save(Checkpoint(weights=dict.fromkeys(names, ARRAY)), path)) as archive:
        assert not set("/\\:") & set("".join(archive.namelist()))
