"""A plug-in that uses only the public members of Source and Output."""

import io
import json
import tracemalloc
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, Group, InvalidFileError, Optimizer, RefusedError, UsageError
from ckptfmt._files import registry
from ckptfmt._storage.format import PARTS
from ckptfmt.converters import Format, Source
from ckptfmt.testing import assert_same

WEIGHTS = Checkpoint(weights={"a": np.arange(6.0).reshape(2, 3).T, "b": np.int8([1]), "c": []})
RUN = replace(
    WEIGHTS,
    optimizers={"main": Optimizer(groups=[Group("b", {"lr": 1})], slots={"b": {"m": np.ones(1)}})},
    step=3,
    epoch=1,
    state={"seed": 7},
)


def read(source):
    offset, weights = 8 + int.from_bytes(source.read(4, 4), "little"), {}
    for name, (dtype, shape) in json.loads(source.read(8, offset - 8)).items():
        weights[name] = source.tensor(dtype, shape, offset)
        offset += weights[name].nbytes
    assert offset == source.size
    return Checkpoint(weights=weights)


def write(checkpoint, output):
    header = json.dumps({n: (w.dtype, w.shape) for n, w in checkpoint.weights.items()}).encode()
    output.write([b"TOY!", np.uint32([len(header)]).data, bytearray(header)])
    output.write(iter(checkpoint.weights.values()))


TOY = Format(
    name="toy",
    suffixes=(".toy",),
    summary="a toy",
    detect=lambda source: source.head.startswith(b"TOY!"),
    read=read,
    write=write,
    holds=("weights",),
)


@pytest.fixture
def install(monkeypatch, tmp_path):
    def run(**changes):
        entry = SimpleNamespace(name="toy", value="toy", load=lambda: replace(TOY, **changes))
        real = metadata.entry_points
        monkeypatch.setattr(
            metadata,
            "entry_points",
            lambda **by: [entry] if by.get("group") == registry.ENTRY_POINTS else real(**by),
        )
        registry._plug_ins.cache_clear()

    monkeypatch.chdir(tmp_path)
    ckptfmt.save(RUN, "run.ckptfmt")
    yield run
    registry._plug_ins.cache_clear()


def test_it_goes_to_a_path_and_a_stream_and_back(install):
    install()
    ckptfmt.save(WEIGHTS, "w.toy")
    ckptfmt.save(WEIGHTS, stream := io.BytesIO(), format="toy")
    assert_same(WEIGHTS, "w.toy")
    assert_same(WEIGHTS, stream)


def test_it_goes_to_a_url_and_back(install, tmp_path):
    pytest.importorskip("fsspec")
    install()
    ckptfmt.save(WEIGHTS, url := f"memory://{tmp_path.name}/w.toy")
    assert_same(WEIGHTS, url)


def test_memory_is_bounded(install):
    install()
    large = Checkpoint(weights={"w": np.broadcast_to(np.uint8(1), (64, 2**20))})
    ckptfmt.save(large, "a.toy", fsync=False)
    tracemalloc.start()
    try:
        ckptfmt.convert("a.toy", "b.toy", fsync=False)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()
    assert_same(large, "b.toy")


def test_it_writes_a_folder_and_reads_its_members(install):
    def write_folder(checkpoint, output):
        output.as_folder(lambda name: True)
        with output.member(f"{output.max_shard_size}.part") as member:
            write(checkpoint, member)

    install(
        detect=lambda source: "1000.part" in source.listing(),
        read=lambda source: read(source.member("1000.part")),
        write=write_folder,
        shards=True,
    )
    ckptfmt.save(WEIGHTS, "w.toy", max_shard_size="1kB")
    assert_same(WEIGHTS, "w.toy")


@pytest.mark.parametrize(
    ("lacks", "dropped", "counts"),
    [
        (["weights"], ["weight 'a'", "weight 'b'", "weight 'c'"], (0, 1, 3)),
        (["slots"], ["the slots of optimizer 'main'"], (3, 0, 3)),
        (["hyperparameters"], ["the hyperparameters of optimizer 'main'"], (3, 1, 3)),
        (["slots", "hyperparameters"], ["optimizer 'main'"], (3, 0, 3)),
        (["step"], ["step 3", "epoch 1"], (3, 1, None)),
        (["state"], ["state 'seed'"], (3, 1, 3)),
    ],
)
def test_a_part_that_it_does_not_hold_is_never_lost_silently(
    install, tmp_path, lacks, dropped, counts
):
    install(holds=tuple(part for part in PARTS if part not in lacks))
    with pytest.raises(RefusedError, match=dropped[-1]):
        ckptfmt.save(RUN, "run.toy")
    assert [path.name for path in tmp_path.iterdir()] == ["run.ckptfmt"]
    report = ckptfmt.convert("run.ckptfmt", "run.toy", allow_loss=True)
    assert (report.dropped, (report.weights, report.slots, report.step)) == (dropped, counts)


def test_its_own_losses_are_listed_with_the_others_and_not_counted(install):
    def write_some(checkpoint, output):
        output.lose(["weight 'b'", "weight 'c'"], "Cast them.", weights=2)
        write(replace(checkpoint, weights={"a": checkpoint.weights["a"]}), output)

    install(write=write_some)
    with pytest.raises(RefusedError, match="(?s)optimizer 'main'.*weight 'c'.*Cast them. Convert"):
        ckptfmt.convert("run.ckptfmt", "run.toy")
    assert ckptfmt.convert("run.ckptfmt", "run.toy", allow_loss=True).weights == 1


def test_a_refusal_that_the_writer_catches_stands(install, tmp_path):
    def write_anyway(checkpoint, output):
        write(checkpoint, output)
        with suppress(RefusedError):
            output.lose(["the colour"])

    install(write=write_anyway)
    with pytest.raises(RefusedError, match="the colour"):
        ckptfmt.save(WEIGHTS, "w.toy")
    assert not (tmp_path / "w.toy").exists()


@pytest.mark.parametrize(
    ("writer", "words"),
    [
        (lambda checkpoint, output: None, "wrote nothing"),
        (lambda checkpoint, output: output.write(b"TOY!"), "bytes or a Tensor, not int"),
        (lambda checkpoint, output: output.member("a").__enter__(), "after as_folder"),
    ],
)
def test_a_writers_mistake_is_an_error(install, writer, words):
    install(write=writer)
    with pytest.raises(UsageError, match=words):
        ckptfmt.save(WEIGHTS, "w.toy")


def test_holds_names_known_parts():
    with pytest.raises(UsageError, match="not 'weight'"):
        replace(TOY, holds=("weight",))


@pytest.mark.parametrize(
    ("shape", "offset"), [([3], 0), ([1], 5), ([1], -1), ([1], 0.0), ([-1], 0), ([2**60], 0)]
)
def test_a_tensor_that_the_file_cannot_have_is_refused(shape, offset):
    with Source(io.BytesIO(bytes(8))) as source, pytest.raises(InvalidFileError):
        source.tensor("float32", shape, offset)


def test_a_range_past_the_end_and_an_ambiguous_dtype_are_refused():
    with Source(io.BytesIO(bytes(8))) as source:
        assert source.tensor("int16", np.array([2]), np.int64(4)).shape == (2,)
        with pytest.raises(InvalidFileError, match="only 8"):
            source.read(4, 2**50)
        with pytest.raises(ckptfmt.UnsupportedError, match="no dtype 'i8'"):
            source.tensor("i8", [1], 0)
