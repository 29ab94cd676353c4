"""A model's own loading code, and models without memory, judged by `load_state_dict`."""

import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from ckptfmt import CheckpointWarning, RefusedError
from ckptfmt.torch import restore
from ckptfmt.torch._deferred import DeferredCopies
from tests.torch.runs import equal, mlp, run, same_slots, saved, train

pytestmark = [
    pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning"),
    pytest.mark.filterwarnings("ignore:.*deprecated"),
]


def pickled(value):
    torch.save(value, stream := io.BytesIO())
    return stream


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_old_weight_norm_names_are_followed_by_their_slots(wrap):
    def build(seed, norm):
        model = mlp(seed)
        norm(model[0])
        return model, torch.optim.Adam(model.parameters())

    old, new = train(*build(0, nn.utils.weight_norm)), build(1, parametrizations.weight_norm)
    restore(saved(*old), wrap(new[0]), new[1])
    equal(train(*new)[0](torch.ones(2)), train(*old)[0](torch.ones(2)))


class Evolved(nn.Module):
    """It once had one fused matrix, a scale in other units, and a mask."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.q, self.k, self.plain = (nn.Linear(2, 2, bias=False) for _ in range(3))
        self.scale = nn.Parameter(torch.ones(1))
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("added", torch.zeros(1))
        self.cache, self.loads = None, 0
        self.register_load_state_dict_post_hook(Evolved.after)

    def _load_from_state_dict(self, state_dict, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            fused = state_dict.pop(prefix + "qk").chunk(2)
            state_dict[prefix + "q.weight"], state_dict[prefix + "k.weight"] = fused
            state_dict[prefix + "scale"] = state_dict[prefix + "scale"] * 10
            del state_dict[prefix + "mask"]
        self.seen = state_dict[prefix + "seen"]
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def after(self, keys):
        self.cache, self.loads = self.q.weight.sum().item(), self.loads + 1
        keys.missing_keys[:] = [key for key in keys.missing_keys if not key.endswith("added")]


def first_version():
    old = nn.Module()
    old.qk, old.scale = nn.Parameter(torch.randn(4, 2)), nn.Parameter(torch.randn(1))
    old.plain = nn.Linear(2, 2, bias=False)
    old.register_buffer("mask", torch.ones(2))
    old.register_buffer("seen", torch.randn(3))
    return old


@pytest.mark.parametrize("make", [first_version, Evolved])
@pytest.mark.parametrize("write", [saved, lambda model: pickled(model.state_dict())])
def test_hooks_do_what_they_do_under_torch(make, write):
    source, live, judge = (nn.Sequential(layer) for layer in (make(), Evolved(), Evolved()))
    restore(write(source), live)
    judge.load_state_dict(source.state_dict())
    equal(live.state_dict(), judge.state_dict())
    assert (live[0].cache, live[0].loads) == (judge[0].cache, 1)


def test_a_refusal_takes_back_what_the_hooks_did():
    class Failing:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            raise ValueError("no")

    live = Evolved()
    before = {name: tensor.clone() for name, tensor in live.state_dict().items()}
    with pytest.raises(RefusedError, match="ValueError: no"):
        restore(saved(first_version(), last=Failing()), live, last=Failing())
    equal(dict(live.state_dict()), before)
    assert (live.cache, live.loads) == (None, 0)


def test_only_what_a_hook_looks_at_is_read_early(monkeypatch):
    deferred, finish = [], DeferredCopies.finish
    monkeypatch.setattr(
        DeferredCopies, "finish", lambda self: deferred.extend(finish(self)) or deferred
    )
    restore(saved(Evolved()), live := Evolved())
    places = [id(tensor) for _, tensor in deferred]
    assert id(live.plain.weight) in places
    assert id(live.q.weight) not in places


def test_an_old_batch_norm_needs_no_counter():
    source = nn.BatchNorm1d(2)
    source(torch.randn(4, 2))
    old = {name: tensor for name, tensor in source.state_dict().items() if tensor.ndim}
    restore(pickled(old), live := nn.BatchNorm1d(2))
    equal(live.running_mean, source.running_mean)


def test_an_entry_that_cannot_be_loaded_must_agree():
    class Stamped(nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "stamp"] = torch.tensor(self.stamp)

    source, live = Stamped(2, 2), Stamped(2, 2)
    source.stamp, live.stamp = 1, 2
    with pytest.raises(RefusedError, match="saves 'stamp', and has no way to load"):
        restore(saved(source), live)
    live.stamp = 1
    restore(saved(source), live)
    equal(live.weight, source.weight)


def lazy_mlp(_seed):
    return nn.Sequential(nn.LazyLinear(2), nn.LazyLinear(2))


def meta_mlp(seed):
    return mlp(seed).to("meta")


@pytest.mark.parametrize("make", [lazy_mlp, meta_mlp])
@pytest.mark.parametrize("is_pickled", [False, True])
def test_a_model_without_memory_resumes(make, is_pickled):
    original, model = run(0, steps=2), make(1)
    optimizer, kinds = torch.optim.Adam(model.parameters()), [type(p) for p in model.parameters()]
    with pytest.raises(RefusedError, match="2.weight"):
        restore(saved(*run(0, layers=3)), model, optimizer)
    assert [type(parameter) for parameter in model.parameters()] == kinds
    assert model[0].weight.is_meta == (make is meta_mlp)
    states = {"model": original[0].state_dict(), "optimizer": original[1].state_dict()}
    restore(pickled(states) if is_pickled else saved(*original), model, optimizer)
    same_slots(train(*original), train(model, optimizer))
    equal(model.state_dict(), original[0].state_dict())


def test_what_gets_no_value_stays_without_memory():
    with pytest.warns(CheckpointWarning, match="'1.weight', '1.bias': still on the meta device"):
        restore(saved(mlp(0, 1)), model := meta_mlp(0), missing="keep")
    assert (model[0].weight.is_meta, model[1].weight.is_meta) == (False, True)
    restore(saved(mlp(0, 1)), model := lazy_mlp(0), missing="keep")
    assert model[1].has_uninitialized_params()
