import pytest
import torch
from torch.optim.swa_utils import AveragedModel

from ckptfmt import CheckpointWarning, RefusedError
from ckptfmt.torch import restore
from tests.torch.runs import OwnAdamW, equal, mlp, run, same_slots, saved, train

pytestmark = [
    pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning"),
    pytest.mark.usefixtures("device"),
]


def test_a_layer_added_is_refused_and_then_reported():
    original, grown = run(0, steps=2), run(1, layers=3)
    with pytest.raises(RefusedError, match="2.weight"):
        restore(saved(*original), *grown)
    report = restore(saved(*original), *grown, missing="keep").report
    assert [item.name for item in report.kept] == ["2.weight", "2.bias"]
    same_slots(original, (grown[0][:2], grown[1]))


def test_hyperparameters_and_slots_are_chosen_separately():
    original = run(0, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), 2)
    slower = run(1, lambda p: torch.optim.SGD(p, 0.01, momentum=0.9))
    restore(saved(*original), *slower, hyperparameters="keep")
    same_slots(original, slower)
    assert slower[1].param_groups[0]["lr"] == 0.01
    restore(saved(*original), *slower, optimizer="fresh")
    assert (len(slower[1].state), slower[1].param_groups[0]["lr"]) == (0, 0.01)
    restore(saved(*original), model=slower[0], optimizer=slower[1], hyperparameters="restore")
    assert slower[1].param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize("policy", ["ignore", "fresh"])
def test_taking_the_weights_alone_leaves_the_global_generators(policy):
    stream, then = saved(mlp(0)), torch.get_rng_state()
    model, now = mlp(1), torch.get_rng_state()
    restore(stream, model, optimizer=policy)
    equal(torch.get_rng_state(), now)
    restore(stream, model, optimizer=policy, global_rng=True)
    equal(torch.get_rng_state(), then)


def test_an_average_is_restored_without_the_optimizer_or_started_anew():
    model, optimizer = run(0)
    average, resumed = AveragedModel(model), AveragedModel(mlp(1))
    for _ in range(2):
        average.update_parameters(train(model, optimizer)[0])
    stream = saved(model, optimizer, ema=average)
    restore(stream, mlp(1), ema=resumed, optimizer="ignore")
    equal(resumed.state_dict(), average.state_dict())
    restore(stream, *run(1), ema=resumed, optimizer="fresh")
    equal(resumed.state_dict(), AveragedModel(model).state_dict())


class Eager(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        for p in self.param_groups[0]["params"]:
            self.state[p] = {"t": 0, "sum": torch.full_like(p, 0.1), "slow": p.detach().clone()}


def test_fresh_keeps_the_state_that_an_optimizer_is_built_with():
    resumed = run(1, Eager)
    restore(saved(mlp(0)), *resumed, optimizer="fresh")
    same_slots(run(0, Eager), resumed)


def test_fresh_says_so_when_it_cannot_know_that_state():
    resumed = run(1, OwnAdamW, 1)
    with pytest.warns(CheckpointWarning, match="was emptied"):
        restore(saved(mlp(0)), *resumed, optimizer="fresh")
    assert not resumed[1].state


def test_one_of_two_optimizers_is_found_by_its_name():
    def build(seed):
        model = mlp(seed)
        return model, {name: torch.optim.Adam(model[n].parameters()) for n, name in enumerate("gd")}

    (model, sources), (resumed, targets) = build(0), build(1)
    for optimizer in sources.values():
        train(model, optimizer)
    restore(saved(model, sources), resumed, {"g": targets["g"]}, extra="ignore")
    same_slots((model, sources["g"]), (resumed, targets["g"]))
