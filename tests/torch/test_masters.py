import pytest
import torch
from torch import nn

from ckptfmt import RefusedError
from ckptfmt.torch import restore
from tests.torch.runs import equal, mlp, saved

pytestmark = [
    pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning"),
    pytest.mark.usefixtures("device"),
]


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


def with_masters(order):
    """The two norms' weights are equal until they are trained."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.Linear(2, 2), nn.LayerNorm(2))
    model.bfloat16()
    masters = {
        f"{layer}.{name}": weight.detach().float().requires_grad_()
        for layer in order
        for name, weight in model[layer].named_parameters()
    }
    return model, torch.optim.SGD(masters.values()), masters


def trained_with_masters(order):
    model, optimizer, masters = with_masters(order)
    for name, weight in model.named_parameters():
        weight.data.copy_(masters[name].data.normal_())
    return saved(model, optimizer), masters


def test_masters_of_equal_weights_go_by_the_saved_order():
    stream, expected = trained_with_masters([2, 3, 0, 1])
    *resumed, masters = with_masters([2, 3, 0, 1])
    restore(stream, *resumed)
    equal(masters, expected)


def test_masters_that_nothing_tells_apart_must_be_named():
    stream, expected = trained_with_masters([0, 1, 2, 3])
    *resumed, masters = with_masters([2, 3, 0, 1])
    with pytest.raises(RefusedError, match="dict from weight names"):
        restore(stream, *resumed)
    restore(stream, *resumed, masters=masters)
    equal(masters, expected)


def test_gradients_are_kept_beside_a_flat_master(device):
    def build():
        model = mlp(0).bfloat16()
        flat = nn.utils.parameters_to_vector(model.parameters()).detach().float().requires_grad_()
        return model, torch.optim.Adam([flat])

    original, resumed = build(), build()
    original[0](torch.ones(2).bfloat16().to(device)).sum().backward()
    restore(saved(*original), *resumed)
    equal(*([p.grad for p in model.parameters()] for model, _ in (resumed, original)))
