import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ckptfmt
from ckptfmt import DType, Tensor
from ckptfmt._model import strides
from ckptfmt._model.blob import CHUNK, Blob, Generated, InMemory, Joined


class Counting(Blob):
    def __init__(self, data):
        self.inner, self.size, self.reads = InMemory(data), len(data), []

    def read_into(self, buffer, offset):
        self.reads.append(len(buffer))
        self.inner.read_into(buffer, offset)


@given(st.data(), arrays.array_shapes(min_dims=0, max_dims=4, min_side=0))
def test_indexing_agrees_with_numpy(data, shape):
    array = np.arange(np.prod(shape, dtype=int), dtype=np.int16).reshape(shape)
    index = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    np.testing.assert_array_equal(Tensor(array)[index], array[index], strict=True)


@given(st.data(), arrays.array_shapes(max_dims=3, max_side=7))
def test_any_view_is_read_in_c_order(data, shape):
    steps = tuple(data.draw(st.integers(0, 30)) for _ in shape)
    storage = np.arange(700, dtype=np.int32)
    expected = np.lib.stride_tricks.as_strided(storage[5:], shape, [4 * step for step in steps])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strides, "_BLOCK", 24)
        patch.setattr(strides, "CHUNK", 40)
        view = strides.strided(InMemory(storage.tobytes()), 4, 5, shape, steps)
        assert bytes(view.read()) == expected.tobytes()


def test_a_slice_reads_little():
    blob = Counting(bytes(4 * 4096 * 1024))
    Tensor._lazy(DType.FLOAT32, (4096, 1024), blob)[7:9]
    assert sum(blob.reads) == 2 * 4096


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3).T,
        np.arange(6, dtype=">i4")[::-1],
        np.arange(3 * CHUNK // 4, dtype=np.float32).reshape(1024, -1).T,
        np.array(3, ">u2"),
    ],
)
def test_arrays_are_stored_in_logical_order(array):
    expected = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).tobytes()
    assert b"".join(Tensor(array).chunks()) == expected


def test_narrow_elements_are_packed_low_bits_first():
    tensor = Tensor(np.array([1, -2, 7], DType.INT4.numpy()))
    assert tensor.tobytes() == b"\xe1\x07"
    assert np.asarray(tensor).astype(int).tolist() == [1, -2, 7]


def test_the_array_read_is_the_callers_own():
    array = np.zeros(3)
    np.asarray(Tensor(array))[:] = 1
    assert not array.any()


@pytest.mark.parametrize("value", [["a"], [object()], [[1], [1, 2]], np.ma.array([1], mask=[1])])
def test_what_is_no_tensor_is_refused(value):
    with pytest.raises(ckptfmt.UsageError):
        Tensor(value)


@given(st.lists(st.binary(max_size=9), max_size=6), st.data())
def test_pieces_read_as_one_run(pieces, data):
    whole = b"".join(pieces)
    for blob in (Generated(len(whole), lambda: pieces), Joined(list(map(InMemory, pieces)))):
        for _ in range(3):
            start = data.draw(st.integers(0, len(whole)))
            size = data.draw(st.integers(0, len(whole) - start))
            assert bytes(blob.read(start, size)) == whole[start : start + size]


@pytest.mark.parametrize("stated", [3, 5])
def test_generated_data_of_another_length_is_refused(stated):
    with pytest.raises(ckptfmt.InvalidFileError):
        Generated(stated, lambda: [b"ab", b"cd"]).read()
