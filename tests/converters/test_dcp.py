"""Folders written by torch.distributed.checkpoint itself."""

import dataclasses
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import ckptfmt
from ckptfmt import CheckpointError, InvalidFileError, UnsupportedError
from ckptfmt._model.blob import CHUNK
from tests.converters.helpers import (
    assert_bound_truly,
    assert_is_torch_tensor,
    assert_same_checkpoint,
    convert,
    flip_bit_in,
    notes_on,
    read_all,
    stepped,
)

pytestmark = [
    pytest.mark.xdist_group("dcp"),
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
]


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """Folders that two processes saved, each beside a torch file of its whole tensors."""
    folder = tmp_path_factory.mktemp("dcp")
    command = [sys.executable, "-P", Path(__file__).with_name("dcp_ranks.py"), folder]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.fixture
def fsdp(sharded, tmp_path):
    return shutil.copytree(sharded / "fsdp", tmp_path / "fsdp")


@pytest.fixture
def training():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    groups = [{"params": model[2].parameters(), "lr": 0.5}, {"params": model[0].parameters()}]
    return model, stepped(torch.optim.AdamW(groups))


def saved(state, folder, **options):
    dcp.save(state, checkpoint_id=folder / "dcp", **options)
    return folder / "dcp"


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    (folder / ".metadata").write_bytes(pickle.dumps(change(metadata) or metadata))


def assert_weights(checkpoint, expected):
    assert list(checkpoint.weights) == list(expected)
    for name, tensor in expected.items():
        assert_is_torch_tensor(checkpoint.weights[name], tensor)


def test_fsdp_converts_without_torch(sharded, tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; import ckptfmt as c; c.convert(*sys.argv[1:])"
    )
    subprocess.run([sys.executable, "-c", script, sharded / "fsdp", tmp_path / "out"], check=True)
    checkpoint, whole = ckptfmt.load(tmp_path / "out"), torch.load(sharded / "fsdp.pt")
    assert_weights(checkpoint, whole["model"])
    optimizer = checkpoint.optimizers["main"]
    assert (optimizer.algorithm, optimizer.binding) == ("adamw", "recorded")
    assert (checkpoint.step, checkpoint.epoch) == (3, 1)
    assert optimizer.slots.keys() == whole["model"].keys()
    for name, slots in whole["optim"]["state"].items():
        for slot, tensor in slots.items():
            assert_is_torch_tensor(optimizer.slots[name][slot], tensor)
    assert_same_checkpoint(checkpoint, ckptfmt.load(sharded / "fsdp"))


def test_any_axis_may_be_sharded(sharded):
    checkpoint, whole = ckptfmt.load(sharded / "axes"), torch.load(sharded / "axes.pt")["model"]
    assert_weights(checkpoint, whole)
    assert (
        checkpoint.weights["tall.weight"][1400:, 499:503]
        == whole["tall.weight"][1400:, 499:503].numpy()
    ).all()


def test_memory_does_not_grow_with_a_tensor(tmp_path):
    """The chunks are the real library's; only the metadata that joins them is made here."""
    folder = saved({key: torch.ones(4096, 2048) for key in "abcd"}, tmp_path)

    def join(metadata):
        whole = metadata.state_dict_metadata["a"]
        whole.size, chunk = torch.Size([8192, 4096]), whole.chunks[0]
        corners = [torch.Size([row, column]) for row in (0, 4096) for column in (0, 2048)]
        whole.chunks = [dataclasses.replace(chunk, offsets=corner) for corner in corners]
        indices = [dcp.metadata.MetadataIndex("a", corner) for corner in corners]
        places = dict(zip(indices, metadata.storage_data.values(), strict=True))
        return dcp.Metadata({"a": whole}, storage_data=places)

    edit_metadata(folder, join)
    tensor = ckptfmt.load(folder).weights["a"]
    ones = torch.ones(CHUNK // 4).numpy().tobytes()
    tracemalloc.start()
    try:
        assert [bytes(chunk) == ones for chunk in tensor.chunks()] == [True] * 32
        assert tracemalloc.get_traced_memory()[1] < 8 * CHUNK
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("flat", [False, True])
def test_one_process(training, tmp_path, flat):
    model, optimizer = training
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    weights, slots = get_state_dict(model, optimizer, options=options)
    state = {"a.b": {"c": (1, 1.0)}, "list": [{"x": b"y"}, {}, {"x": None}], "pairs": [1, (2, 3)]}
    app = {"model": weights, "optim": slots, "step": 11, "rng": torch.get_rng_state(), **state}
    checkpoint = ckptfmt.load(convert(saved({"app": app}, tmp_path), tmp_path / "out"))
    assert_weights(checkpoint, model.state_dict())
    loaded = checkpoint.optimizers["main"]
    assert (checkpoint.step, loaded.step, loaded.algorithm, loaded.binding) == (
        11,
        2,
        "adamw",
        "recorded",
    )
    assert_bound_truly(loaded, optimizer, model.named_parameters())
    assert [(g.parameters, g.hyperparameters["lr"]) for g in loaded.groups] == [
        (("2.weight", "2.bias"), 0.5),
        (("0.weight", "0.bias"), 0.001),
    ]
    state["list"][1] = None  # torch saves nothing of an empty dict.
    assert {key: checkpoint.state["app"][key] for key in state} == state
    assert_is_torch_tensor(checkpoint.state["app"]["rng"], app["rng"])


def test_an_optimizer_saved_by_position(training, tmp_path):
    model, ambiguous = training
    whole = stepped(torch.optim.SGD(model.parameters(), momentum=0.9))
    fresh = torch.optim.Adam(model.parameters())
    optimizers = {"whole": whole, "ambiguous": ambiguous, "fresh": fresh}
    loaded = ckptfmt.load(saved({"model": model, **optimizers}, tmp_path)).optimizers
    assert_bound_truly(loaded["whole"], whole, model.named_parameters())
    assert (loaded["ambiguous"].binding, len(loaded["ambiguous"].slots)) == ("unbound", 4)
    assert (loaded["fresh"].algorithm, loaded["fresh"].slots) == ("adam", {})


def test_tensors_of_every_kind(tmp_path):
    values = torch.arange(12.0).reshape(3, 4)
    weights = {
        "transposed.weight": values.T,
        "slice.weight": values[1:, 1:],
        "scalar.weight": torch.tensor(2),
        "empty.weight": torch.ones(0, 2),
        "complex.weight": values.to(torch.complex128),
        "float8.weight": values.to(torch.float8_e4m3fn),
    }
    assert_weights(ckptfmt.load(saved(weights, tmp_path)), weights)


def test_a_plain_run_goes_on_in_fsdp(sharded):
    later = torch.load(sharded / "later.pt")
    assert len(later["plain"]) == 6
    torch.testing.assert_close(later["sequel"], later["plain"], rtol=0, atol=0)


class Subclass(dcp.Metadata):
    pass


def test_a_trainer_with_flat_keys_and_its_own_metadata(tmp_path):
    state = {
        "decoder.fc.weight": torch.ones(2, 3),
        "decoder.fc._extra_state/shard_0_1": [b"fp8"],
        "optimizer.state.exp_avg.decoder.fc.weight": torch.zeros(2, 3),
        "optimizer.distributed.bucket_0.param": torch.ones(6),
    }
    folder = saved(state, tmp_path, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    edit_metadata(folder, lambda metadata: Subclass(**vars(metadata)))
    torch.save({"iteration": 40, "optimizer": {"lr": 1}}, folder / "common.pt")
    checkpoint = ckptfmt.load(folder)
    assert (list(checkpoint.weights), checkpoint.step) == (["decoder.fc.weight"], 40)
    assert list(checkpoint.optimizers["main"].slots["decoder.fc.weight"]) == ["exp_avg"]
    assert checkpoint.state["decoder.fc._extra_state/shard_0_1"] == [b"fp8"]
    assert checkpoint.state["common.pt/optimizer"] == {"lr": 1}
    assert "bucket_0" in notes_on(folder)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_is_run_and_no_path_is_kept(tmp_path):
    folder = saved({"fc.weight": torch.ones(2), "trap": Trap("ran")}, tmp_path)
    assert str(folder).encode() not in convert(folder, tmp_path / "out").read_bytes()
    edit_metadata(folder, lambda metadata: setattr(metadata, "extra", Trap(tmp_path / "ran")))
    assert ckptfmt.load(folder).state["trap"].cls.name == "mkdir"
    assert not (tmp_path / "ran").exists()


def chunks_of(metadata):
    return metadata.state_dict_metadata["model.0.weight"].chunks


def place_in(metadata):
    return next(iter(metadata.storage_data.values()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: chunks_of(m).pop() and None, "leave 15 of its values out"),
        (lambda m: setattr(chunks_of(m)[0], "sizes", torch.Size([5, 5])), "overlap"),
        (lambda m: setattr(chunks_of(m)[1], "sizes", torch.Size([4, 5])), "reach outside"),
        (lambda m: setattr(chunks_of(m)[1], "offsets", torch.Size([3, 0])), "doesn't say where"),
        (lambda m: m.state_dict_metadata.pop("epoch") and None, "has no data"),
        (lambda m: m.planner_data.update(epoch=("model",)), "two entries for 'model'"),
        (lambda m: setattr(place_in(m), "length", 5000), "the same bytes"),
        (lambda m: setattr(place_in(m), "relative_path", "../x"), "not a file in its folder"),
        (lambda m: setattr(place_in(m), "transform_descriptors", ["zstd"]), "extension 'zstd'"),
        (
            lambda m: setattr(m.state_dict_metadata["model.0.bias"].properties, "dtype", torch.int),
            r"is float32\[4\], not int32\[4\]",
        ),
    ],
)
def test_metadata_that_does_not_add_up(fsdp, change, message):
    edit_metadata(fsdp, change)
    with pytest.raises(CheckpointError, match=message):
        read_all(fsdp)


def test_a_flipped_bit_names_its_tensor(fsdp, sharded):
    flip_bit_in(fsdp, torch.load(sharded / "fsdp.pt")["model"]["1.weight"][5].numpy().tobytes())
    with pytest.raises(InvalidFileError, match=r"__1_0.distcp: tensor 'model.1.weight' is damaged"):
        read_all(fsdp)
    assert len(read_all(fsdp, verify=False).weights) == 8


def test_an_unfinished_folder_is_named(fsdp):
    (fsdp / "__1_0.distcp").unlink()
    with pytest.raises(CheckpointError, match="__1_0.distcp"):
        ckptfmt.load(fsdp)
    (fsdp / ".metadata").rename(fsdp / ".metadata.tmp")
    with pytest.raises(InvalidFileError, match="unfinished"):
        ckptfmt.load(fsdp)


def test_ranks_that_saved_apart_are_named(tmp_path):
    with pytest.raises(UnsupportedError, match="use_collectives"):
        ckptfmt.load(saved({"w": torch.ones(1)}, tmp_path, use_collectives=False))


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_damage_raises_only_our_errors(tmp_path, name):
    model = nn.Linear(2, 1, bias=False)
    optimizer = {
        "state": {"weight": {"m": torch.ones(1, 2)}},
        "param_groups": [{"params": ["weight"]}],
    }
    folder = saved({"model": model, "optim": optimizer}, tmp_path)
    data, original = (folder / name).read_bytes(), ckptfmt.load(convert(folder, tmp_path / "out"))
    for at in range(0, len(data), len(data) // 300):
        (folder / name).write_bytes(data[:at])
        with pytest.raises(CheckpointError):
            read_all(folder)
        (folder / name).write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        try:
            damaged = read_all(folder)
        except CheckpointError:
            continue
        if name != ".metadata":  # Which has no checksum.
            assert_same_checkpoint(damaged, original)
