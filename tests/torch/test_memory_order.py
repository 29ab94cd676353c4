"""A slot comes back laid out as it was, since matrix products round by their operands' order."""

import io

import pytest
import torch
from torch import nn

from ckptfmt.torch import capture, restore, save
from tests.torch.runs import equal, saved

pytestmark = pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")


class Rotating(torch.optim.Optimizer):
    """Like SOAP, it keeps eigenvectors, which `eigh` returns in column-major order."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state, gradient = self.state[weight], weight.grad
            if not state:
                squares = gradient @ gradient.T, gradient.T @ gradient
                state["Q"] = [torch.linalg.eigh(square)[1] for square in squares]
                state["left"] = state["Q"][0].clone()
                state["cube"] = torch.randn(2, 3, 4).permute(1, 2, 0)
            weight -= 0.01 * state["left"] @ (state["Q"][0].T @ gradient @ state["Q"][1]).sign()


def rotating(seed, steps):
    """The first weight is square, so that its eigenvectors have its shape."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(7, 7, bias=False), nn.Linear(7, 5, bias=False))
    return train(model, Rotating(model.parameters()), steps)


def train(model, optimizer, steps):
    for _ in range(steps):
        model(torch.eye(7)).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def strides(optimizer):
    return [
        [tensor.stride() for tensor in (*slots["Q"], slots["left"], slots["cube"])]
        for slots in optimizer.state_dict()["state"].values()
    ]


def by_torch_save(model, optimizer):
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file := io.BytesIO()
    )
    return file


@pytest.mark.parametrize("live_state", ["none", "same order", "C order"])
@pytest.mark.parametrize("means", ["capture", "torch.save", "a.ckptfmt", "a.pt", "a.h5"])
def test_slots_come_back_in_their_order(tmp_path, means, live_state):
    source, target = rotating(0, 2), rotating(1, 0 if live_state == "none" else 1)
    if live_state == "C order":
        for slots in target[1].state.values():
            slots |= {name: slots[name].contiguous() for name in ("left", "cube")}
    if means.startswith("a."):
        save(checkpoint := tmp_path / means, *source)
    else:
        checkpoint = {"capture": capture, "torch.save": by_torch_save}[means](*source)
    restore(checkpoint, *target)
    assert strides(source[1])[0] == [(1, 7), (1, 7), (1, 7), (4, 1, 12)]
    assert strides(target[1]) == strides(source[1])
    equal(train(*target, 3)[0].state_dict(), train(*source, 3)[0].state_dict())


def test_a_slot_in_c_order_replaces_a_live_one_in_another():
    source, target = rotating(0, 1), rotating(1, 1)
    for slots in source[1].state.values():
        slots["left"] = slots["left"].contiguous()
    restore(saved(*source), *target)
    assert strides(target[1]) == strides(source[1])


def test_tensors_in_the_state_come_back_in_their_order():
    model, basis = nn.Linear(1, 1), torch.arange(6.0).view(2, 3).T
    restored = restore(saved(model, basis=basis), model).state["basis"]
    equal(restored, basis)
    assert restored.stride() == basis.stride()


FORMATS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize("write", [saved, by_torch_save])
@pytest.mark.parametrize("target_format", FORMATS, ids=str)
@pytest.mark.parametrize("source_format", FORMATS, ids=str)
def test_moments_have_the_strides_of_the_live_weight(write, source_format, target_format):
    def build(memory_format):
        model = nn.Conv2d(2, 3, (2, 1)).to(memory_format=memory_format)
        return model, torch.optim.Adam(model.parameters(), fused=True)

    (source, stepped), (target, optimizer) = build(source_format), build(target_format)
    source(torch.randn(1, 2, 2, 2)).sum().backward()
    stepped.step()
    restore(write(source, stepped), target, optimizer)
    moment = optimizer.state[target.weight]["exp_avg"]
    equal(moment, stepped.state[source.weight]["exp_avg"])
    assert moment.stride() == target.weight.stride()
