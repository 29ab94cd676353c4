import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import ckptfmt
from ckptfmt import RefusedError
from ckptfmt.testing import assert_same
from ckptfmt.torch import capture, restore, save
from tests.torch.runs import OwnAdamW, equal, mlp, run, same_slots, saved, train

pytestmark = [
    pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning"),
    pytest.mark.usefixtures("device"),
]


@pytest.mark.parametrize("name", ["run.pt", "run.ckptfmt", "run.h5", "run.onnx", None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_user_written_optimizer_comes_back_as_it_was(tmp_path, name, dtype):
    model, fresh = mlp(0).to(dtype), mlp(1).to(dtype)
    _, optimizer = train(model, OwnAdamW(model.parameters()), 10)
    place = tmp_path / name if name else io.BytesIO()
    save(place, model, optimizer, step=10)
    restored = OwnAdamW(fresh.parameters(), lr=5, betas=[0, 0])
    assert restore(place, fresh, restored, hyperparameters="restore").step == 10
    equal(fresh.state_dict(), model.state_dict())
    expected, actual = optimizer.state_dict(), restored.state_dict()
    assert actual["param_groups"] == expected["param_groups"]
    assert [
        slots.pop("phase") for side in (expected, actual) for slots in side["state"].values()
    ] == ["warm"] * 8
    equal(actual["state"], expected["state"])
    assert type(actual["state"][0]["last"]) is tuple


def test_stock_torch_reads_what_save_writes_to_a_torch_file(tmp_path):
    model, optimizer = run(0, steps=2)
    save(tmp_path / "run.pt", model, optimizer, rng=np.random.default_rng(0))
    loaded = torch.load(tmp_path / "run.pt", weights_only=True)
    equal(loaded["model"], model.state_dict(), check_device=False)
    equal(loaded["optimizer"]["state"], optimizer.state_dict()["state"], check_device=False)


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


def test_lbfgs_goes_on_exactly(device):
    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := model(torch.eye(2).to(device)).sin().sum()).backward()
            return loss

        optimizer.step(closure)
        return model.state_dict()

    original, resumed = (run(n, lambda p: torch.optim.LBFGS(p, 0.1, max_iter=3)) for n in (0, 1))
    step(*original)
    restore(saved(*original), *resumed)
    equal(step(*resumed), step(*original))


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
        data[data.index(target[0].detach().cpu().numpy().tobytes())] ^= 1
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


@pytest.mark.parametrize("device", ["cpu"], indirect=True)  # Gloo has no other.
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

    (original, source_objects), (resumed, target_objects) = build(2), build(0)
    restore(saved(*original, **source_objects), *resumed, **target_objects)
    assert_same(capture(*original, **source_objects), capture(*resumed, **target_objects))
    assert {"actor.0.weight", "alpha", "unnamed.0"} <= capture(
        *resumed, **target_objects
    ).weights.keys()
    assert target_objects["alpha"].item() > 2


def test_capture_is_a_copy():
    model, optimizer = run(0, steps=1)
    checkpoint, before = capture(model, optimizer), copy.deepcopy(model)
    train(model, optimizer)
    ckptfmt.reset_weights(model, checkpoint, optimizer="ignore")
    equal(model.state_dict(), before.state_dict())
    assert checkpoint.step == 1


def test_an_expanded_buffer_takes_values_that_repeat_and_refuses_others():
    original, live = run(0, steps=1), run(1)
    live[0].register_buffer("positions", torch.zeros(3).expand(2, 3))
    original[0].register_buffer("positions", torch.arange(6.0).view(2, 3))
    before = capture(*live)
    with pytest.raises(RefusedError, match="expand"):
        restore(saved(*original), *live)
    assert_same(before, capture(*live))
    original[0].positions = torch.arange(3.0).expand(2, 3)
    restore(saved(*original), *live)
    equal(live[0].state_dict(), original[0].state_dict())


def test_live_tensors_can_still_be_resized():
    model = torch.nn.Linear(1, 1)
    model.register_buffer("seen", torch.zeros(2))
    restore(saved(model), model)
    assert model.seen.resize_(1000).shape == (1000,)
