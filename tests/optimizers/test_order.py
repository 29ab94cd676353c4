"""Supplying the order of an optimizer that the file leaves unbound."""

import numpy as np
import pytest
import torch

import ckptfmt


@pytest.fixture
def saved(tmp_path):
    """Its groups are the weights and then the biases, last layer first."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    groups = [{"params": [model[1].weight]}, {"params": [model[0].weight]}]
    optimizer = torch.optim.Adam([*groups, {"params": [model[0].bias, model[1].bias]}])
    model(torch.ones(2)).square().sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "opt": optimizer.state_dict()}, tmp_path / "run.pt")
    return tmp_path / "run.pt", model, optimizer


@pytest.mark.parametrize(
    "text",
    [
        "1.weight\r\n0.weight\r\n0.bias\r\n\r\n1.bias",
        "['1.weight', '0.weight', '0.bias', '1.bias']\n",
    ],
)
def test_by_a_list_of_names(saved, tmp_path, run, text):
    path, model, optimizer = saved
    assert "--assume order=FILE" in run("inspect", path).stdout
    (tmp_path / "names").write_text(text, "utf-16")
    run("convert", path, tmp_path / "out", "--assume", f"order={tmp_path / 'names'}")
    slots = ckptfmt.load(tmp_path / "out").optimizers["main"].slots
    for name, parameter in model.named_parameters():
        np.testing.assert_array_equal(slots[name]["exp_avg"], optimizer.state[parameter]["exp_avg"])


def test_an_order_that_doesnt_settle_it_is_refused(saved):
    path, model, _ = saved
    with pytest.raises(ckptfmt.RefusedError, match="optimizer's own order"):
        ckptfmt.load(path, assume={"order": model})
    with pytest.raises(ckptfmt.RefusedError, match="cannot belong to '0.bias'"):
        ckptfmt.load(path, assume={"order": list(model.state_dict())})
    with pytest.raises(ckptfmt.UsageError, match="'ordre' doesn't apply.* only 'order' can be"):
        ckptfmt.load(path, assume={"ordre": []})
