import argparse
import copy
import io
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ckptfmt
from ckptfmt import RefusedError
from ckptfmt.testing import assert_same
from ckptfmt.torch import ResumableLoader, capture, restore, save

pytestmark = pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")


class OwnAdamW(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-2, betas=(0.9, 0.99), weight_decay=0.1):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                s, (b1, b2) = self.state[p], group["betas"]
                s["t"] = s.get("t", 0) + 1
                s["m"] = b1 * s.get("m", 0) + (1 - b1) * p.grad.float()
                s["v"] = b2 * s.get("v", 0) + (1 - b2) * p.grad.float() ** 2
                s |= {"phase": "warm", "seen": torch.tensor(2**24 + 1), "last": (1, [s["m"].sum()])}
                p -= group["lr"] * (s["m"] / (s["v"].sqrt() + 1e-8) + group["weight_decay"] * p)


def mlp(seed, layers=2):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))


def train(model, optimizer, steps=3):
    for step in range(steps):
        optimizer.zero_grad()
        inputs = torch.full((1, 2), step + 1.0, dtype=next(model.parameters()).dtype)
        model(inputs).square().sum().backward()
        optimizer.step()
    return model, optimizer


def run(seed, make=torch.optim.Adam, steps=0, layers=2):
    model = mlp(seed, layers)
    return train(model, make(model.parameters()), steps)


def saved(*arguments, **objects):
    save(stream := io.BytesIO(), *arguments, **objects)
    return stream


def equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def same_slots(a, b):
    (model, optimizer), (other, its_optimizer) = a, b
    for p, q in zip(model.parameters(), other.parameters(), strict=True):
        equal(optimizer.state.get(p, {}), its_optimizer.state.get(q, {}))


@pytest.mark.parametrize("name", ["run.pt", "run.ckptfmt", "run.h5", "run.onnx", None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_user_written_optimizer_comes_back_as_it_was(tmp_path, name, dtype):
    model, fresh = mlp(0).to(dtype), mlp(1).to(dtype)
    _, optimizer = train(model, OwnAdamW(model.parameters()), 10)
    place = tmp_path / name if name else io.BytesIO()
    save(place, model, optimizer, step=10)
    restored = OwnAdamW(fresh.parameters(), lr=5, betas=[0, 0])
    assert restore(place, fresh, restored).step == 10
    equal(fresh.state_dict(), model.state_dict())
    ours, theirs = optimizer.state_dict(), restored.state_dict()
    assert theirs["param_groups"] == ours["param_groups"]
    assert [slots.pop("phase") for side in (ours, theirs) for slots in side["state"].values()] == [
        "warm"
    ] * 8
    equal(theirs["state"], ours["state"])
    assert type(theirs["state"][0]["last"]) is tuple


def test_stock_torch_reads_what_save_writes_to_a_torch_file(tmp_path):
    model, optimizer = run(0, steps=2)
    save(tmp_path / "run.pt", model, optimizer, rng=np.random.default_rng(0))
    loaded = torch.load(tmp_path / "run.pt", weights_only=True)
    equal(loaded["model"], model.state_dict())
    equal(loaded["optimizer"]["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize(
    "name",
    [
        "SGD",
        "AdamW",
        "Adamax",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Adagrad",
        "Adadelta",
        "Adafactor",
        "Rprop",
        "ASGD",
    ],
)
def test_torchs_optimizers_go_on_exactly(name):
    def make(parameters):
        return getattr(torch.optim, name)(parameters, **{"momentum": 0.9} if name == "SGD" else {})

    original, resumed = run(0, make, 3), run(1, make)
    restore(saved(*original), *resumed)
    equal(train(*resumed)[0].state_dict(), train(*original)[0].state_dict())


def test_lbfgs_goes_on_exactly():
    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := model(torch.eye(2)).sin().sum()).backward()
            return loss

        optimizer.step(closure)
        return model.state_dict()

    original, resumed = (run(n, lambda p: torch.optim.LBFGS(p, 0.1, max_iter=3)) for n in (0, 1))
    step(*original)
    restore(saved(*original), *resumed)
    equal(step(*resumed), step(*original))


def test_reordering_parameters_and_groups_is_harmless():
    def build(seed, order):
        model = mlp(seed)
        groups = [{"params": list(model[i].parameters())[::order], "lr": 0.1 + i} for i in (0, 1)]
        optimizer = torch.optim.Adam(groups[::order])
        return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 9)

    (*original, schedule), (*resumed, its_schedule) = build(0, 1), build(1, -1)
    restore(saved(*train(*original), scheduler=schedule), *resumed, scheduler=its_schedule)
    same_slots(original, resumed)
    for pair, scheduler in ((original, schedule), (resumed, its_schedule)):
        scheduler.step()
        train(*pair)
    equal(resumed[0].state_dict(), original[0].state_dict())


def test_a_layer_added_is_refused_and_then_reported():
    original, grown = run(0, steps=2), run(1, layers=3)
    with pytest.raises(RefusedError, match="2.weight"):
        restore(saved(*original), *grown)
    report = restore(saved(*original), *grown, missing="keep").report
    assert [item.name for item in report.kept] == ["2.weight", "2.bias"]
    same_slots(original, (grown[0][:2], grown[1]))


def test_the_file_decides_which_parameters_have_state():
    model, optimizer = run(0)
    model[0].requires_grad_(False)
    resumed = run(1, steps=1)
    restore(saved(*train(model, optimizer)), *resumed)
    same_slots((model, optimizer), resumed)
    assert len(resumed[1].state) == 2


def test_half_present_state_is_refused():
    original = run(0, steps=1)
    del original[1].state[original[0][1].bias]["exp_avg_sq"]
    with pytest.raises(RefusedError, match="1.bias/exp_avg_sq"):
        restore(saved(*original), *run(1))


def test_hyperparameters_and_slots_are_chosen_separately():
    original = run(0, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), 2)
    slower = run(1, lambda p: torch.optim.SGD(p, 0.01, momentum=0.9))
    restore(saved(*original), *slower, hyperparameters="keep")
    same_slots(original, slower)
    assert slower[1].param_groups[0]["lr"] == 0.01
    restore(saved(*original), *slower, optimizer="fresh")
    assert (len(slower[1].state), slower[1].param_groups[0]["lr"]) == (0, 0.01)
    restore(saved(*original), model=slower[0], optimizer=slower[1])
    assert slower[1].param_groups[0]["lr"] == 0.1


def test_another_algorithm_is_refused():
    with pytest.raises(RefusedError, match="another algorithm"):
        restore(saved(*run(0, torch.optim.SGD, 1)), *run(1, OwnAdamW))


class Picky:
    def __init__(self):
        self.value = 1

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]
        assert self.value == 1


@pytest.mark.parametrize("fault", ["weight", "slot", "object", "absent object", "shape"])
def test_a_refusal_leaves_everything_untouched(fault):
    original, live = run(0, steps=2), run(1, steps=1)
    objects = {"log": [1], "picky": Picky()}
    objects["picky"].value += fault == "object"
    if fault == "shape":
        original[0].register_buffer("b", torch.ones(1))
        live[0].register_buffer("b", torch.ones(2))
    data = bytearray(saved(*original, **{} if fault == "absent object" else objects).getvalue())
    last = original[0][1].bias
    if target := {"weight": [last], "slot": [original[1].state[last]["exp_avg_sq"]]}.get(fault):
        data[data.index(target[0].detach().numpy().tobytes())] ^= 1
    objects = {"log": [2], "picky": Picky()}
    before = capture(*live, **objects)
    with pytest.raises(ckptfmt.CheckpointError):
        restore(io.BytesIO(data), *live, **objects)
    assert_same(before, capture(*live, **objects))


def test_values_go_into_the_live_tensors_whatever_their_strides():
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(1, 2, 2, 2)).sum().backward()
        optimizer.step()
        return model, optimizer

    original, (model, optimizer) = build(0), build(1)
    tensors = [model.weight, model.bias.grad, optimizer.state[model.bias]["exp_avg"]]
    addresses = [tensor.data_ptr() for tensor in tensors]
    restore(saved(*original), model, optimizer)
    after = [model.weight, model.bias.grad, optimizer.state[model.bias]["exp_avg"]]
    assert [tensor.data_ptr() for tensor in after] == addresses
    assert_same(capture(*original), capture(model, optimizer))


def test_wrappers_dont_change_names_but_a_layer_called_module_keeps_its_own(tmp_path):
    def build(seed):
        return nn.ModuleDict({"module": mlp(seed, 1), "inner": mlp(seed, 1)})

    wrapped = build(0)
    wrapped["inner"] = torch.compile(wrapped["inner"], backend="eager")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        outer = torch.compile(nn.parallel.DistributedDataParallel(wrapped), backend="eager")
        assert list(capture(outer).weights) == list(build(0).state_dict())
        restore(saved(build(1)), outer)
        equal(wrapped["module"].state_dict(), build(1)["module"].state_dict())
        torch.save(outer.state_dict(), old := io.BytesIO())
        restore(old, bare := build(2))
        equal(bare.state_dict(), build(1).state_dict())
    finally:
        torch.distributed.destroy_process_group()


def test_several_models_optimizers_and_a_loose_parameter():
    def build(seed):
        (actor, first), (critic, second) = (
            run(seed, steps=seed),
            run(seed + 5, torch.optim.RMSprop, seed),
        )
        alpha, unlisted = (torch.full((1,), seed + n, requires_grad=True) for n in (0.1, 0.2))
        optimizers = {
            "actor": first,
            "critic": second,
            "alpha": torch.optim.Adam([alpha, unlisted]),
        }
        return ({"actor": actor, "critic": critic}, optimizers), {"alpha": alpha}

    (original, theirs), (resumed, ours) = build(2), build(0)
    restore(saved(*original, **theirs), *resumed, **ours)
    assert_same(capture(*original, **theirs), capture(*resumed, **ours))
    assert {"actor.0.weight", "alpha", "unnamed.0"} <= capture(*resumed, **ours).weights.keys()
    assert ours["alpha"].item() > 2


def test_a_master_copy_keeps_what_the_weight_rounds_away():
    def build(value):
        model = nn.Linear(1, 1, bias=False).bfloat16()
        master = torch.full((1, 1), value, requires_grad=True)
        model.weight.data.copy_(master)
        return model, torch.optim.SGD([master]), master

    (*original, master), (*resumed, restored) = build(1.001), build(5.0)
    restore(saved(*original), *resumed)
    assert (resumed[0].weight.item(), restored.item()) == (1.0, master.item())
    without = saved(original[0], torch.optim.SGD(original[0].parameters()))
    with pytest.raises(RefusedError, match="weight/master"):
        restore(without, *resumed)


class WithExtras(nn.Linear):
    def __init__(self, note):
        super().__init__(2, 2)
        self.note = note
        self.register_buffer("sparse", (torch.eye(2) * len(note)).to_sparse())

    def get_extra_state(self):
        return {"note": self.note, "dtype": torch.float16, "size": torch.Size([2])}

    def set_extra_state(self, state):
        self.note = state


def test_extra_state_and_sparse_tensors():
    original, resumed = WithExtras("saved"), WithExtras("new")
    restore(saved(original), resumed)
    assert resumed.note == original.get_extra_state()
    equal(resumed.sparse, original.sparse)
    equal(resumed.weight, original.weight)


def test_generators_and_plain_values():
    def build():
        return {
            "python": random.Random(),
            "legacy": np.random.RandomState(),
            "philox": np.random.Generator(np.random.Philox()),
            "own": torch.Generator().manual_seed(random.getrandbits(32)),
        }

    def draw(python, legacy, philox, own):
        return python.gauss(), legacy.randn(), philox.random(), torch.rand((), generator=own).item()

    values = {"best": 0.5, "args": argparse.Namespace(out=Path("/x")), "loss": torch.tensor(2.0)}
    original, resumed = build(), build()
    draw(**original)
    assert restore(saved(mlp(0), **original, **values), mlp(0), **resumed).state == values
    assert draw(**resumed) == draw(**original)
    with pytest.raises(ckptfmt.UsageError, match=r"state\['best'\]"):
        restore(saved(mlp(0), best=0.5), mlp(0), best=0.0)


def test_a_forgotten_object_and_a_plain_loader_are_pointed_out():
    original = run(0, steps=1)
    with pytest.warns(ckptfmt.CheckpointWarning, match="ResumableLoader"):
        stream = saved(*original, loader=DataLoader(range(4)))
    with pytest.warns(ckptfmt.CheckpointWarning, match="'loader': saved, but not passed") as seen:
        restore(stream, *run(1))
    assert seen[0].filename == __file__


def test_a_loader_that_cannot_continue_says_so():
    loader = ResumableLoader(DataLoader(range(8), batch_size=2))
    next(iter(loader))
    other = ResumableLoader(DataLoader(range(8), batch_size=4))
    with pytest.raises(RefusedError, match="saved mid-epoch"):
        restore(saved(mlp(0), loader=loader), mlp(0), loader=other)
    with pytest.raises(ckptfmt.UsageError, match="persistent"):
        ResumableLoader(DataLoader(range(8), num_workers=1, persistent_workers=True))


def test_capture_is_a_copy():
    model, optimizer = run(0, steps=1)
    checkpoint, before = capture(model, optimizer), copy.deepcopy(model)
    train(model, optimizer)
    ckptfmt.reset_weights(model, checkpoint, optimizer="ignore")
    equal(model.state_dict(), before.state_dict())
    assert checkpoint.step == 1


def old_file(model, optimizer, **more):
    parts = {"model_state_dict": model.state_dict(), "optimizer_state_dict": optimizer.state_dict()}
    torch.save(parts | more, stream := io.BytesIO())
    return stream


def test_a_torch_save_file_restores_in_the_same_call():
    original, resumed = run(0), run(1)
    schedule, its_schedule = (torch.optim.lr_scheduler.StepLR(o, 1) for _, o in (original, resumed))
    train(*original)
    schedule.step()
    stream = old_file(*original, scheduler_state_dict=schedule.state_dict(), epoch=4)
    restored = restore(stream, *resumed, scheduler=its_schedule)
    assert (restored.step, restored.epoch, its_schedule.last_epoch) == (3, 4, 1)
    equal(train(*resumed)[0].state_dict(), train(*original)[0].state_dict())


@pytest.mark.parametrize(
    "groups",
    [
        lambda model: [{"params": layer.parameters()} for layer in model],
        lambda model: [*model[1].parameters(), *model[0].parameters()],
    ],
    ids=["unbound", "ordered by hand"],
)
def test_where_a_file_has_no_names_the_order_is_not_guessed(groups):
    original, resumed = ((m, torch.optim.Adam(groups(m))) for m in (mlp(0), mlp(1)))
    train(*original)
    with pytest.raises(RefusedError, match='bind="position"'):
        restore(old_file(*original), *resumed)
    restore(old_file(*original), *resumed, bind="position")
    same_slots(original, resumed)
