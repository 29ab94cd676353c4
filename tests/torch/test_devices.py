"""Runs that are not on the CPU.

torch's lazy device is always there. It has neither streams nor generators, so the tests of those
stand a small module in for a backend's, and only a machine with CUDA runs the real thing.
"""

import sys
import threading
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn

import ckptfmt
from ckptfmt import CheckpointWarning
from ckptfmt.torch import capture, restore
from tests.torch.conftest import lazy_device
from tests.torch.runs import equal, mlp, run, saved, train

pytestmark = pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")


def on_cpu(module):
    return {name: tensor.cpu() for name, tensor in module.state_dict().items()}


def test_only_weights_that_are_one_tensor_are_ties(accelerator):
    source, target = mlp(0, 3), mlp(1, 3)
    for model in (source, target):
        model[2].weight = model[0].weight
    checkpoint = capture(source)
    assert checkpoint.aliases == {"2.weight": "0.weight"}
    equal({n: torch.tensor(t.numpy()) for n, t in checkpoint.weights.items()}, on_cpu(source))
    restore(checkpoint, target)
    equal(on_cpu(target), on_cpu(source))


def test_keyword_tensors_each_get_their_own_value_on_their_device(accelerator):
    def tensors(*values):
        return [torch.full((2,), value).to(accelerator) for value in values]

    live = tensors(0.0, 0.0)
    before = list(live)
    state = restore(
        saved(mlp(0), sums=tensors(1.0, 2.0), rest=tensors(3.0)), mlp(1), sums=live
    ).state
    assert [tensor.tolist() for tensor in before] == [[1, 1], [2, 2]]
    assert state["rest"][0].device.type == accelerator


@pytest.mark.parametrize("steps", [0, 1], ids=["new", "trained"])
def test_nadams_product_is_restored_on_the_cpu(accelerator, steps):
    source, target = run(0, torch.optim.NAdam, 3), run(1, torch.optim.NAdam, steps)
    restore(saved(*source), *target)
    expected, actual = (optimizer.state[model[0].bias] for model, optimizer in (source, target))
    assert actual["mu_product"].is_cpu
    equal(actual, expected)


def with_slots(model, device, value):
    optimizer = torch.optim.Optimizer(model.parameters(), {"lr": 0.1})
    for weight in model.parameters():
        bare, nested = (torch.full(weight.shape, value).to(device) for _ in range(2))
        optimizer.state[weight] = {"bare": bare, "nested": [nested]}
    return model, optimizer


@pytest.mark.parametrize("has_slots", [False, True])
def test_offloaded_slots_stay_on_the_cpu(accelerator, has_slots):
    source, target = with_slots(mlp(0), "cpu", 1.0), with_slots(mlp(1), "cpu", 2.0)
    if not has_slots:
        target[1].state.clear()
    restore(saved(*source), *target)
    equal(target[1].state_dict()["state"], source[1].state_dict()["state"])


def test_offloaded_moments_go_to_the_device_for_torchs_adam(accelerator):
    source, (model, optimizer) = run(0, steps=1), run(1)
    for slots in source[1].state.values():
        slots |= {name: tensor.cpu() for name, tensor in slots.items()}
    restore(saved(*source), model, optimizer)
    assert optimizer.state[model[0].bias]["exp_avg"].device.type == accelerator


def test_a_run_moves_from_the_cpu_to_a_device_and_back(accelerator):
    source = with_slots(mlp(0).cpu(), "cpu", 1.0)
    for device in (accelerator, "cpu"):
        model = mlp(1).to(device)
        target = model, torch.optim.Optimizer(model.parameters(), {"lr": 0.1})
        restore(saved(*source), *target)
        equal(
            target[1].state_dict()["state"], with_slots(model, device, 1.0)[1].state_dict()["state"]
        )
        equal(on_cpu(model), on_cpu(source[0]))
        source = target


def test_one_thread_at_a_time_copies_from_a_device(accelerator, monkeypatch):
    to_cpu, meeting, threads_met = torch.Tensor.cpu, threading.Barrier(2), []

    def copy(tensor):
        try:
            meeting.wait(0.2)
            threads_met.append(True)
        except threading.BrokenBarrierError:
            threads_met.append(False)
        return to_cpu(tensor)

    model = mlp(0, 8)
    monkeypatch.setattr(torch.Tensor, "cpu", copy)
    capture(model)
    assert threads_met == [False] * 16


@pytest.fixture
def queued(monkeypatch):
    """Work that the lazy device does only when it is synchronized, as if on another stream."""
    work = []

    def synchronize(device):
        while work:
            work.pop(0)()

    monkeypatch.setattr(torch, "lazy", SimpleNamespace(synchronize=synchronize), raising=False)
    return work


def test_a_save_waits_for_the_devices_work(queued):
    model, offloaded = mlp(0).to(lazy_device()), torch.zeros(2)
    queued += [lambda: model[0].bias.detach().fill_(7), lambda: offloaded.fill_(8)]
    with ckptfmt.load(saved(model, offloaded=offloaded)) as checkpoint:
        assert checkpoint.weights["0.bias"].numpy().tolist() == [7, 7]
        assert checkpoint.state["offloaded"].numpy().tolist() == [8, 8]


def test_a_restore_follows_the_devices_work_and_waits_for_the_copies(queued, monkeypatch):
    source, target = mlp(0), mlp(1).to(lazy_device())
    stream, copy = saved(source), torch.Tensor.copy_
    queued.append(lambda: target[0].bias.detach().fill_(7))
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *pair: queued.append(lambda: copy(*pair)))
    restore(stream, target)
    assert not queued
    equal(on_cpu(target), source.state_dict())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_save_sees_what_another_cuda_stream_has_queued():
    model = nn.Linear(2, 2).cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        model.bias.detach().fill_(7)
    assert capture(model).weights["bias"].numpy().tolist() == [7, 7]


def stand_in(monkeypatch, kind, count, *, is_started=True):
    """Give a backend this many devices, each with a generator. Returns those."""
    generators = [torch.Generator().manual_seed(index) for index in range(count)]
    backend = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: count,
        get_rng_state=lambda index: generators[index].get_state(),
        set_rng_state=lambda state, index: generators[index].set_state(state),
    )
    if kind != "mps":
        backend.is_initialized = lambda: is_started
    monkeypatch.setattr(torch, kind, backend, raising=False)
    return generators


def draws(generators):
    return [torch.rand(1, generator=generator).item() for generator in generators]


@pytest.mark.parametrize(
    ("kind", "count"), [("cuda", 2), ("mps", 1), ("xpu", 2), ("mtia", 1), ("privateuseone", 2)]
)
def test_every_accelerators_generators_are_restored(monkeypatch, kind, count):
    model = mlp(0)
    generators = stand_in(monkeypatch, kind, count)
    stream = saved(model)
    expected = draws(generators)
    restore(stream, model)
    assert draws(generators) == expected


def test_cudas_states_are_stored_as_a_list_and_that_of_mps_bare(monkeypatch):
    model = mlp(0)
    stand_in(monkeypatch, "cuda", 2)
    stand_in(monkeypatch, "mps", 1)
    stand_in(monkeypatch, "xpu", 1, is_started=False)
    state = capture(model).state["global_rng"]
    assert list(state) == ["python", "numpy", "torch", "cuda", "mps"]
    assert (len(state["cuda"]), type(state["mps"])) == (2, ckptfmt.Tensor)


def test_generators_without_a_device_are_warned_of(monkeypatch):
    model = mlp(0)
    with monkeypatch.context() as patch:
        stand_in(patch, "privateuseone", 2)
        stream = saved(model)
    with pytest.warns(CheckpointWarning, match="had 2 PRIVATEUSEONE devices and now has 0"):
        restore(stream, model)


def test_a_torch_without_dtensor_saves(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.distributed.tensor", ModuleType("tensor"))
    assert capture(*train(*run(0))).step == 3
