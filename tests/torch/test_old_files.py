import io

import pytest
import torch

from ckptfmt import RefusedError
from ckptfmt.torch import restore
from tests.torch.runs import equal, mlp, run, same_slots, train

pytestmark = pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")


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
