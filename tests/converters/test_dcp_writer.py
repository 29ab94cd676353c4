"""Folders that we write, as torch.distributed.checkpoint loads them."""

import argparse
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import ckptfmt
import ckptfmt.torch
from ckptfmt import Checkpoint, DType, InvalidFileError, Optimizer, RefusedError
from ckptfmt.converters.dcp import _writer
from tests.converters.helpers import (
    anatomy,
    assert_is_torch_tensor,
    convert,
    flip_bit_in,
    random_tensor,
    read_all,
    save,
    stepped,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def run(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    groups = [{"params": model[2].named_parameters("2"), "lr": 0.5 + seed}]
    groups.append({"params": model[0].named_parameters("0")})
    stepped(optimizer := torch.optim.AdamW(groups)).zero_grad()
    return model, optimizer


def loaded_by_torch(folder):
    """Return each key's path and value, as torch's own reader gives them."""
    metadata = dcp.FileSystemReader(folder).read_metadata()
    values = {
        key: torch.empty(item.size, dtype=item.properties.dtype) if hasattr(item, "size") else None
        for key, item in metadata.state_dict_metadata.items()
    }
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    dcp.load(values, checkpoint_id=folder, planner=planner)
    paths = metadata.planner_data or {}
    return {key: (paths.get(key, (key,)), value) for key, value in values.items()}


def contents(folder):
    return {key: anatomy(item) for key, item in loaded_by_torch(folder).items()}


def by_names(model, optimizer):
    weights, slots = get_state_dict(model, optimizer)
    return {"app": {"model": weights, "optim": slots, "step": 2}}, {}


def flattened(model, optimizer):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    weights, slots = get_state_dict(model, optimizer, options=options)
    return {**weights, "optimizer": slots, "train_state": {"step": torch.tensor(2)}}, {}


def by_position(model, optimizer):
    state = {"sizes": [1, (2, torch.ones(2))], "tensors": [torch.ones(1), {"a": None}]}
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **state}, {}


def unflattened(model, optimizer):
    state = {
        "fc.weight": torch.ones(2, 3),
        "optimizer.state.exp_avg.fc.weight": torch.zeros(2, 3),
        "optimizer.distributed.bucket_0.param": torch.ones(6),
        "loader": {"position": 3},
    }
    return state, {"planner": dcp.DefaultSavePlanner(flatten_state_dict=False)}


@pytest.mark.parametrize("layout", [by_names, flattened, by_position, unflattened])
def test_a_folder_goes_back_in_its_own_layout(tmp_path, layout):
    state, options = layout(*run())
    dcp.save(state, checkpoint_id=tmp_path / "old", **options)
    side = {"args": {"seed": 1}, "optimizer": {"lr": 1}}
    if layout is unflattened:
        torch.save(side, tmp_path / "old/common.pt")
    new = convert(convert(tmp_path / "old", tmp_path / "native"), tmp_path / "new", "dcp")
    assert contents(new) == contents(tmp_path / "old")
    assert layout is not unflattened or torch.load(new / "common.pt") == side


def test_a_new_step_goes_where_the_old_one_was(tmp_path):
    dcp.save(by_names(*run())[0], checkpoint_id=tmp_path / "run")
    (tmp_path / "run/notes.txt").write_text("kept")
    save(replace(ckptfmt.load(tmp_path / "run"), step=9), tmp_path / "run", "dcp")
    assert loaded_by_torch(tmp_path / "run")["app.step"] == (("app", "step"), 9)
    assert (tmp_path / "run/notes.txt").read_text() == "kept"


def test_a_folder_is_reset(tmp_path):
    dcp.save(flattened(*run(1))[0], checkpoint_id=tmp_path / "target")
    dcp.save(flattened(*run())[0], checkpoint_id=tmp_path / "expected")
    ckptfmt.torch.save(tmp_path / "source", *run(), step=2)
    ckptfmt.reset(tmp_path / "target", tmp_path / "source", tmp_path / "out", fsync=False)
    assert contents(tmp_path / "out") == contents(tmp_path / "expected")


def test_a_native_checkpoint_has_the_keys_of_get_state_dict(tmp_path):
    ckptfmt.torch.save(tmp_path / "native", *run(), step=2)
    model, optimizer = run(1)
    weights, slots = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": slots}
    dcp.load(state, checkpoint_id=convert(tmp_path / "native", tmp_path / "dcp", "dcp"))
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=slots)
    for restored, original in zip((model, optimizer), run(), strict=True):
        actual, expected = restored.state_dict(), original.state_dict()
        assert actual.pop("param_groups", None) == expected.pop("param_groups", None)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_each_of_several_optimizers_has_the_names_within_its_model(tmp_path):
    maker, judge = nn.Linear(2, 3), nn.Linear(3, 1)
    saved = {"maker": maker.state_dict(), "judge": judge.state_dict()}
    saved["opt_maker"] = stepped(torch.optim.Adam(maker.parameters())).state_dict()
    saved["opt_judge"] = stepped(torch.optim.Adam(judge.parameters())).state_dict()
    del saved["opt_judge"]["param_groups"][0]["fused"]  # As from an older torch.
    torch.save(saved, tmp_path / "run.pt")
    values = loaded_by_torch(convert(tmp_path / "run.pt", tmp_path / "dcp", "dcp"))
    assert values["opt_judge.param_groups.0.params"][1] == ["weight", "bias"]
    assert values["opt_judge.param_groups.0.fused"][1] is None
    moment = saved["opt_maker"]["state"][1]["exp_avg"]
    assert torch.equal(values["opt_maker.state.bias.exp_avg"][1], moment)


def test_every_dtype_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(_writer, "_CHUNK_BYTES", 16)
    dtypes = [d for d in DType if d.bits >= 8 and hasattr(torch, d.value) and d != "bool"]
    shapes = [(), (2, 0), (5, 3), (2, 17)]
    weights = {f"{d}{shape}.weight": random_tensor(d, shape) for d in dtypes for shape in shapes}
    folder = save(Checkpoint(weights=weights), tmp_path / "dcp", "dcp")
    values, again = loaded_by_torch(folder), ckptfmt.load(folder).weights
    for name, tensor in weights.items():
        assert_is_torch_tensor(tensor, values[name][1])
        assert_is_torch_tensor(again[name], values[name][1])
    flip_bit_in(folder, weights["float64(5, 3).weight"].tobytes()[:16])
    with pytest.raises(InvalidFileError, match="damaged"):
        read_all(folder)


UNFIT = {
    "torch has no int4": {"weights": {"w": random_tensor("int4", (2,))}},
    "not a torch one": {"optimizers": {"main": Optimizer(variant={"framework": "keras"})}},
    "no names": {"optimizers": {"main": Optimizer(slots={"#0": {"m": 1}}, binding="unbound")}},
    "would import and run": {"state": {"x": ckptfmt.Record(ckptfmt.Global("os", "getcwd"))}},
    "would have the keys 'a.b'": {"state": {"a": {"b": 1}, "a.b": argparse.Namespace()}},
}


@pytest.mark.parametrize("message", UNFIT)
def test_what_has_no_place_is_refused(tmp_path, message):
    with pytest.raises(RefusedError, match=message):
        save(Checkpoint(**UNFIT[message]), tmp_path / "dcp", "dcp")
    assert not any(tmp_path.iterdir())


def test_a_folder_of_other_things_is_left_alone(tmp_path):
    (tmp_path / "meta.pt").write_text("someone's")
    with pytest.raises(RefusedError):
        save(Checkpoint(weights={"w": np.ones(2)}), tmp_path, "dcp")
    assert [path.name for path in tmp_path.iterdir()] == ["meta.pt"]
