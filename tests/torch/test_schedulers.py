import pytest
import torch
from torch import nn

from ckptfmt import CheckpointWarning
from ckptfmt.torch import restore
from tests.torch.runs import equal, mlp, same_slots, saved, train

pytestmark = [
    pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning"),
    pytest.mark.usefixtures("device"),
]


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


class OwnSchedule:
    def __init__(self, optimizer, **more):
        self.optimizer = optimizer
        self.values = {"peaks": [g["lr"] for g in optimizer.param_groups], "ends": [5, 9], **more}

    def state_dict(self):
        return self.values

    def load_state_dict(self, state):
        self.values = state


def two_rates(names, order):
    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in names})
    groups = [
        {"params": model[n].parameters(), "lr": lr} for n, lr in zip(names, (1.0, 0.5), strict=True)
    ]
    return model, torch.optim.SGD(groups[::order])


@pytest.mark.parametrize("names", ["ab", "xy"])
def test_rates_follow_their_weights_through_a_map_and_in_a_list(names):
    original, resumed = two_rates("ab", 1), two_rates(names, -1)
    sources, targets = (
        [torch.optim.lr_scheduler.MultiStepLR(o, [ends]), OwnSchedule(o)]
        for (_, o), ends in ((original, 3), (resumed, 4))
    )
    renames = {f"{old}.weight": f"{new}.weight" for old, new in zip("ab", names, strict=True)}
    with pytest.warns(CheckpointWarning, match="milestones"):
        restore(saved(*original, schedulers=sources), *resumed, schedulers=targets, map=renames)
    assert (targets[0].base_lrs, targets[0].milestones) == ([0.5, 1.0], {3: 1})
    assert targets[1].values == {"peaks": [0.5, 1.0], "ends": [5, 9]}


def test_a_list_that_may_go_by_group_is_pointed_out():
    original, resumed = two_rates("ab", 1), two_rates("ab", -1)
    stream = saved(*original, scheduler=OwnSchedule(original[1], last=[0.2, 0.1]))
    with pytest.warns(CheckpointWarning, match="'last' of scheduler"):
        restore(stream, *resumed, scheduler=OwnSchedule(resumed[1]))
