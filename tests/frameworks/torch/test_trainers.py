"""The layouts of fairseq and of old Lightning."""

from argparse import Namespace
from dataclasses import replace
from functools import reduce
from operator import getitem

import pytest
import torch
from torch import nn

import ckptfmt
from tests.converters.helpers import (
    anatomy,
    assert_bound_truly,
    assert_is_torch_tensor,
    assert_returns_as_saved,
    save,
    stepped,
    there_and_back,
    torch_file,
)


def test_a_fairseq_file_comes_back_in_structure_types_and_bits(corpus, tmp_path, run):
    source = tmp_path / "checkpoint.pt"
    source.write_bytes((corpus[0] / "fairseq/checkpoint_1_3.pt").read_bytes())
    with torch.serialization.safe_globals([Namespace]):
        assert anatomy(torch.load(there_and_back(source))) == anatomy(torch.load(source))
    with ckptfmt.load(tmp_path / "middle") as native:
        assert reduce(getitem, native.origin.layout["position"], native.state) == 3
    shown = run("inspect", source).output
    assert "from fairseq" in shown
    assert "update 3, after 3 batches of epoch 1" in shown


def fp16_run(frozen=0):
    """As fairseq saves one: a single master vector, less any frozen parameters."""
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 3))
    model.register_buffer("version", torch.ones(1))
    flat = nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach()[frozen:])
    optimizer = stepped(torch.optim.Adam([flat])).state_dict()
    optimizer["state"][0]["step"] = 2
    return model, {
        "model": model.state_dict(),
        "optimizer_history": [{"optimizer_name": "FP16Optimizer", "num_updates": 2}],
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 2}},
        "last_optimizer_state": {**optimizer, "loss_scale": 64.0},
    }


def test_flat_slots_are_split_among_the_parameters(tmp_path):
    model, saved = fp16_run()
    loaded = assert_returns_as_saved(saved, tmp_path).optimizers["main"]
    assert (loaded.binding, loaded.step, loaded.shared) == ("inferred", 2, {"loss_scale": 64.0})
    flat = saved["last_optimizer_state"]["state"][0]["exp_avg"]
    nn.utils.vector_to_parameters(flat, model.parameters())
    assert list(loaded.slots) == [name for name, _ in model.named_parameters()]
    for name, part in model.named_parameters():
        assert_is_torch_tensor(loaded.slots[name]["exp_avg"], part)


# The second leaves as many values as one weight has, by chance.
@pytest.mark.parametrize("frozen", [6, 18])
def test_flat_slots_that_span_only_some_parameters_are_shared(tmp_path, frozen):
    loaded = assert_returns_as_saved(fp16_run(frozen)[1], tmp_path).optimizers["main"]
    assert not loaded.slots
    assert loaded.shared["flat"]["exp_avg"].shape == (21 - frozen,)


def test_slots_that_can_no_longer_be_made_flat_are_refused(tmp_path):
    checkpoint = ckptfmt.load(torch_file(fp16_run()[1], tmp_path))
    loaded = checkpoint.optimizers["main"]
    fewer = replace(loaded, slots=dict(list(loaded.slots.items())[1:]))
    with pytest.raises(ckptfmt.CheckpointError, match="cannot be joined"):
        save(replace(checkpoint, optimizers={"main": fewer}), tmp_path / "out.pt")


def test_fairseq_keeps_its_averages_in_the_extra_state(tmp_path):
    model, saved = fp16_run()
    saved["extra_state"]["ema"] = {name: 2 * tensor for name, tensor in saved["model"].items()}
    averages = assert_returns_as_saved(saved, tmp_path).optimizers["extra_state.ema"]
    assert_is_torch_tensor(averages.slots["0.bias"]["average"], 2 * model[0].bias)


class EarlyStopping:
    pass


def test_old_lightning_has_classes_and_ids_for_keys(tmp_path):
    model = nn.Linear(2, 3)
    optimizer = stepped(torch.optim.Adam(model.parameters()))
    by_id = {
        "state": {id(parameter): slots for parameter, slots in optimizer.state.items()},
        "param_groups": [
            {**g, "params": list(map(id, g["params"]))} for g in optimizer.param_groups
        ],
    }
    saved = {
        "epoch": 1,
        "global_step": 2,
        "callbacks": {EarlyStopping: {"best_score": torch.tensor(0.5)}},
        "optimizer_states": [by_id],
        "lr_schedulers": [],
        "state_dict": model.state_dict(),
        "DataModule": {"stats.mean": torch.ones(3)},
    }
    source = torch_file(saved, tmp_path)
    checkpoint = ckptfmt.load(source)
    assert (checkpoint.origin.format, list(checkpoint.weights)) == ("lightning", ["weight", "bias"])
    assert_bound_truly(checkpoint.optimizers["main"], optimizer, model.named_parameters())
    back = torch.load(there_and_back(source, trust_records=True), weights_only=False)
    assert anatomy(back) == anatomy(saved)
