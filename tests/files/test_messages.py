"""Notes and advice appear only where they are of use."""

import pytest
import torch

import ckptfmt
from ckptfmt._frameworks.torch.optimizers import BY_ORDER
from ckptfmt.rules import Move

SLOT = "optimizers/main/bias/momentum_buffer"


@pytest.fixture
def run(tmp_path):
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(saved, tmp_path / "run.pt")
    return tmp_path / "run.pt"


@pytest.mark.parametrize(
    ("options", "notes"),
    [
        ({}, [BY_ORDER]),
        ({"weights_only": True}, []),
        ({"weights_only": True, "dtype": "bf16"}, []),
        ({"weights_only": True, "rules": [Move(SLOT, "extra")]}, [BY_ORDER]),
    ],
)
def test_convert_tells_how_slots_were_paired_if_it_uses_them(run, options, notes):
    assert ckptfmt.convert(run, run.with_suffix(".npz"), **options).notes == notes


@pytest.mark.parametrize(
    ("options", "notes"),
    [
        ({}, [BY_ORDER]),
        ({"optimizer": "ignore"}, []),
        ({"optimizer": "fresh"}, []),
        ({"optimizer": "ignore", "extra": "ignore", "map": {SLOT: "bias"}}, [BY_ORDER]),
    ],
)
def test_reset_tells_how_slots_were_paired_if_it_uses_them(run, options, notes):
    assert ckptfmt.reset(run, run, None, **options).notes == notes


def test_an_export_that_needs_rules_gets_no_other_advice(tmp_path):
    model, graph = torch.nn.Linear(8, 8), tmp_path / "model.onnx"
    torch.onnx.export(model, (torch.ones(2, 5, 8),), graph, dynamo=False)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    with pytest.raises(ckptfmt.RefusedError, match="(?s)no place.*no value.*ckptfmt.match") as info:
        ckptfmt.reset(graph, tmp_path / "model.pt", None)
    assert not any(option in str(info.value) for option in ("extra=", "missing=", "map="))


def test_an_input_that_takes_no_assumption_says_so(tmp_path):
    ckptfmt.save(ckptfmt.Checkpoint(), tmp_path / "empty")
    with pytest.raises(ckptfmt.UsageError, match="'a' doesn't apply.* nothing can be assumed"):
        ckptfmt.load(tmp_path / "empty", assume={"a": 1})
