import pytest
import torch

from ckptfmt import CheckpointWarning, RefusedError
from ckptfmt.testing import assert_same
from ckptfmt.torch import capture, restore
from tests.torch.runs import OwnAdamW, equal, mlp, run, saved, train

pytestmark = [
    pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning"),
    pytest.mark.usefixtures("device"),
]


class Sam(torch.optim.Optimizer):
    """Shares its groups with the inner optimizer, which its state dict leaves out."""

    def __init__(self, parameters):
        super().__init__(parameters, {"rho": 0.1})
        self.inner = torch.optim.Adam(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups


class Delegating:
    def __init__(self, parameters):
        self.inner, self.state = OwnAdamW(parameters), {}

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Opaque(Delegating):
    def __init__(self, parameters):
        self.inner, self.state = torch.optim.Adam(parameters), {}

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


def test_a_wrapper_goes_on_sharing_its_groups():
    original, resumed = run(0, Sam, 2), run(1, Sam)
    group = resumed[1].param_groups[0]
    restore(saved(*original, inner=original[1].inner), *resumed, inner=resumed[1].inner)
    assert resumed[1].param_groups is resumed[1].inner.param_groups
    original[1].param_groups[0]["lr"] = group["lr"] = 0.5
    equal(train(*resumed)[0].state_dict(), train(*original)[0].state_dict())


def test_state_that_a_wrapper_leaves_out_is_pointed_out():
    with pytest.warns(CheckpointWarning, match="leaves out the Adam"):
        saved(*run(0, Sam, 1))
    model, optimizer = run(0, Delegating, 1)
    optimizer.state[model[0].bias] = {"slow": torch.ones(2)}
    with pytest.warns(CheckpointWarning, match="leaves out 'slow'"):
        saved(model, optimizer)


def test_slots_keep_their_dtype_in_the_inner_optimizer():
    original, resumed = (
        (m, Delegating(m.parameters())) for m in (mlp(0).bfloat16(), mlp(1).bfloat16())
    )
    restore(saved(*train(*original)), *resumed)
    assert_same(capture(*original), capture(*resumed))
    assert resumed[1].state == {}


def test_an_optimizer_with_a_state_dict_of_its_own_form_is_saved_whole():
    original, resumed = run(0, Opaque, 2), run(1, Opaque)
    restore(saved(*original), *resumed, optimizer="ignore")
    assert not resumed[1].inner.state
    restore(saved(*original), *resumed)
    equal(train(*resumed)[0].state_dict(), train(*original)[0].state_dict())
    with pytest.raises(RefusedError, match="initial state of optimizer"):
        restore(saved(*original), *resumed, optimizer="fresh")


def test_a_cast_that_cannot_be_mended_is_pointed_out():
    model, optimizer = run(0, Opaque, 1)
    stream = saved(model.bfloat16(), wrapper=optimizer)
    with pytest.warns(CheckpointWarning, match="changed the dtype"):
        restore(stream, model, wrapper=Opaque(model.parameters()))
