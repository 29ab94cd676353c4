"""Telling optimizers apart, and binding their slots to the right weights or to none."""

from collections import OrderedDict
from itertools import chain, permutations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

import ckptfmt
from ckptfmt._model.binding import possible_owners
from tests.converters.helpers import (
    assert_bound_truly,
    assert_returns_as_saved,
    notes_on,
    save,
    stepped,
    torch_file,
)


def layers(*widths):
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


def read(folder, model, optimizer, **others):
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **others}
    return assert_returns_as_saved(saved, folder).optimizers["main"]


def assert_binds(folder, model, optimizer, binding="inferred"):
    loaded = read(folder, model, optimizer)
    assert loaded.binding == binding
    assert_bound_truly(loaded, optimizer, model.named_parameters())
    return loaded


def assert_unbound(loaded):
    assert loaded.binding == "unbound"
    assert loaded.parameters == [f"#{position}" for position in range(len(loaded.parameters))]


@pytest.mark.parametrize(
    ("name", "options", "algorithm"),
    [
        ("SGD", {}, "sgd"),
        ("SGD", {"momentum": 0.9, "nesterov": True}, "sgd"),
        ("Adam", {}, "adam"),
        ("Adam", {"amsgrad": True, "weight_decay": 0.1, "lr": torch.tensor(0.1)}, "adam"),
        ("Adam", {"decoupled_weight_decay": True}, "adamw"),
        ("AdamW", {}, "adamw"),
        ("Adamax", {}, "adamax"),
        ("NAdam", {}, "nadam"),
        ("RAdam", {}, "radam"),
        ("RMSprop", {"momentum": 0.9, "centered": True}, "rmsprop"),
        ("Adagrad", {}, "adagrad"),
        ("Adadelta", {}, "adadelta"),
        ("Adafactor", {}, "adafactor"),
        ("Muon", {}, "muon"),
        ("ASGD", {}, None),
        ("Rprop", {}, None),
    ],
)
def test_torchs_optimizers(tmp_path, name, options, algorithm):
    model = layers(2, 3, 3, 3)
    parameters = [p for p in model.parameters() if p.ndim == 2 or name != "Muon"]
    optimizer = stepped(getattr(optim, name)(parameters, **options))
    loaded = assert_binds(tmp_path, model, optimizer)
    assert loaded.algorithm == algorithm
    assert loaded.step == (None if name in ("SGD", "Muon") else 2)
    assert loaded.groups[0].hyperparameters.keys() == optimizer.defaults.keys()
    if algorithm:
        assert loaded.roles.keys() == set(chain(*loaded.slots.values())) - {"step"}


def test_lbfgs_keeps_flat_vectors_that_belong_to_no_one_weight(tmp_path):
    model = layers(2, 3)
    optimizer = optim.LBFGS(model.parameters(), max_iter=3)

    def loss():
        optimizer.zero_grad()
        value = model(torch.ones(2)).square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    assert_unbound(read(tmp_path, model, optimizer))


def test_an_old_adam_may_be_an_adamw(tmp_path):
    model = layers(2, 3)
    optimizer = stepped(optim.AdamW(model.parameters()))
    del optimizer.param_groups[0]["decoupled_weight_decay"]
    loaded = read(tmp_path, model, optimizer)
    assert (loaded.algorithm, loaded.variant["weight_decay"]) == ("adam", "unknown")


def test_binding_by_shape_says_what_it_assumed(tmp_path):
    model = layers(3, 3, 3)
    assert_binds(tmp_path, model, stepped(optim.Adam(model.parameters())))
    assert "keep the model's order" in notes_on(tmp_path / "source.pt")


@pytest.mark.parametrize("key", [lambda n: 140_000_000_000_000 - 72 * n, str], ids=["id", "text"])
def test_state_under_other_keys_in_another_order(tmp_path, key):
    model = layers(3, 3, 3)
    optimizer = stepped(optim.Adam(model.parameters()))
    old = optimizer.state_dict()
    saved = {
        "state": {key(n): old["state"][n] for n in (2, 0, 3, 1)},
        "param_groups": [old["param_groups"][0] | {"params": list(map(key, range(4)))}],
    }
    checkpoint = assert_returns_as_saved({"model": model.state_dict(), "opt": saved}, tmp_path)
    assert_bound_truly(checkpoint.optimizers["main"], optimizer, model.named_parameters())


@pytest.mark.parametrize("with_groups", [True, False])
def test_unusual_state_goes_back_in_its_order_and_types(tmp_path, with_groups):
    def slots(length):
        return OrderedDict(momentum_buffer=torch.ones(length))

    saved = {"scale": 8.0, "state": OrderedDict({1: slots(3), 0: slots(2)})}
    if with_groups:
        saved["state"] |= {"count": 5, 2: OrderedDict()}
        saved["param_groups"] = [OrderedDict(params=[0, 1, 2], lr=0.1)]
    assert_unbound(assert_returns_as_saved(saved, tmp_path).optimizers["main"])


def test_named_state_without_any_group_is_no_optimizer(tmp_path):
    saved = {"model": layers(2, 3).state_dict(), "other": {"state": {"a": 1}, "param_groups": []}}
    checkpoint = assert_returns_as_saved(saved, tmp_path)
    assert not checkpoint.optimizers
    assert checkpoint.state["other"] == saved["other"]


def test_a_frozen_parameter_holds_a_place_but_no_state(tmp_path):
    model = layers(3, 3, 3, 3)
    model[1].requires_grad_(False)
    loaded = assert_binds(tmp_path, model, stepped(optim.Adam(model.parameters())))
    assert loaded.parameters == [name for name, _ in model.named_parameters()]


def test_an_omitted_layer_of_another_shape(tmp_path):
    model = layers(2, 3, 4)
    assert_binds(tmp_path, model, stepped(optim.Adam(model[1].parameters())))


def test_an_optimizer_that_has_not_stepped(tmp_path):
    model = layers(2, 3, 4)
    assert assert_binds(tmp_path, model, optim.Adam(model.parameters())).step is None


def test_parameters_saved_as_such_rule_out_buffers(tmp_path):
    model = nn.Linear(3, 3)
    model.register_buffer("mask", torch.ones(3))
    optimizer = stepped(optim.Adam(model.parameters()))
    assert_unbound(read(tmp_path, model, optimizer))
    saved = {"model": model.state_dict(keep_vars=True), "optimizer": optimizer.state_dict()}
    loaded = assert_returns_as_saved(saved, tmp_path).optimizers["main"]
    assert_bound_truly(loaded, optimizer, model.named_parameters())


@pytest.mark.parametrize(
    "choose",
    [
        lambda model: model[1].parameters(),
        lambda model: [{"params": model[1].parameters()}, {"params": model[0].parameters()}],
        lambda model: list(model.parameters())[::-1],
        lambda model: [*model.parameters(), nn.Parameter(torch.ones(3))],
    ],
    ids=["an equal layer omitted", "equal layers in two groups", "reversed", "one more"],
)
def test_what_shapes_cannot_tell_is_unbound(tmp_path, choose):
    model = layers(3, 3, 3)
    assert_unbound(read(tmp_path, model, stepped(optim.Adam(choose(model)))))


def test_two_equal_models_leave_their_optimizer_unbound(tmp_path):
    model, twin = layers(2, 3), layers(2, 3)
    assert_unbound(
        read(tmp_path, model, stepped(optim.Adam(twin.parameters())), b=twin.state_dict())
    )


def test_a_tensor_trained_beside_the_model_does_not_lend_its_slots_to_a_weight(tmp_path):
    model, prompt = layers(2, 3), nn.Parameter(torch.ones(3))
    assert_unbound(read(tmp_path, model, stepped(optim.Adam([prompt])), prompt=prompt))


def test_one_parameter_added_by_hand_does_not_make_buffers_of_the_rest(tmp_path):
    model = layers(2, 3)
    weights = {**model.state_dict(), "extra": nn.Parameter(torch.ones(3))}
    saved = {"model": weights, "optimizer": stepped(optim.Adam([model[0].bias])).state_dict()}
    assert_unbound(assert_returns_as_saved(saved, tmp_path).optimizers["main"])


def test_a_loss_beside_the_model_is_no_rival(tmp_path):
    model = layers(2, 3)
    model.register_parameter("temperature", nn.Parameter(torch.tensor(1.0)))
    optimizer = stepped(optim.Adam(model.parameters()))
    loaded = read(tmp_path, model, optimizer, loss=torch.tensor(1.0, requires_grad=True))
    assert_bound_truly(loaded, optimizer, model.named_parameters())


def test_names_can_be_given_to_an_optimizer_saved_alone(tmp_path):
    model = layers(3, 3, 3)
    optimizer = stepped(optim.Adam(model.parameters()))
    checkpoint = assert_returns_as_saved(optimizer.state_dict(), tmp_path)
    assert_unbound(checkpoint.optimizers["main"])
    path = save(checkpoint.bind(dict(model.named_parameters())), tmp_path / "bound.pt")
    assert_bound_truly(ckptfmt.load(path).optimizers["main"], optimizer, model.named_parameters())
    torch.testing.assert_close(torch.load(path)["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_recorded_names_overrule_module_order(tmp_path, prefix):
    model = layers(3, 3, 3)
    named = [(prefix + name, parameter) for name, parameter in model.named_parameters()]
    optimizer = stepped(optim.Adam(named[2:] + named[:2]))
    loaded = assert_binds(tmp_path, model, optimizer, "recorded")
    assert "param_names" not in loaded.groups[0].hyperparameters


def test_names_recorded_by_a_submodule(tmp_path):
    model = nn.ModuleDict({"loss": nn.Linear(1, 1), "net": layers(3, 3, 3)})
    assert_binds(tmp_path, model, stepped(optim.Adam(model.net.named_parameters())), "recorded")


def test_names_that_fit_two_submodules_are_unbound(tmp_path):
    model = nn.ModuleDict({"teacher": layers(2, 3), "student": layers(2, 3)})
    assert_unbound(read(tmp_path, model, stepped(optim.Adam(model.student.named_parameters()))))


def test_state_keyed_by_name(tmp_path):
    model = layers(3, 3, 3)
    optimizer = stepped(optim.Adam(model.parameters()))
    named = dict(reversed(list(model.named_parameters())))
    saved = {
        "state": {name: optimizer.state[parameter] for name, parameter in named.items()},
        "param_groups": [optimizer.defaults | {"params": list(named)}],
    }
    checkpoint = assert_returns_as_saved({"model": model.state_dict(), "opt": saved}, tmp_path)
    assert_bound_truly(checkpoint.optimizers["main"], optimizer, model.named_parameters())


def test_a_deep_model_with_a_decay_split_is_bound(tmp_path):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)) for _ in range(150)))
    groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)]
    optimizer = stepped(optim.SGD(groups, momentum=0.9), steps=1)
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    loaded = ckptfmt.load(torch_file(saved, tmp_path)).optimizers["main"]
    assert_bound_truly(loaded, optimizer, model.named_parameters())


def owners_by_brute_force(groups, models):
    wanted = list(chain(*groups))
    group_of = [number for number, group in enumerate(groups) for _ in group]
    owners = [set() for _ in wanted]
    for order in permutations(models):
        weights = list(chain(*order))
        for chosen in permutations(range(len(weights)), len(wanted)):
            fit = all(
                shape in (None, weights[n][1]) for shape, n in zip(wanted, chosen, strict=True)
            )
            placed = list(zip(group_of, chosen, strict=True))
            if fit and placed == sorted(placed):
                for names, n in zip(owners, chosen, strict=True):
                    names.add(weights[n][0])
    return owners


shapes = st.sampled_from([(1,), (2,), (2, 2)])


@settings(max_examples=250)
@given(st.lists(st.lists(shapes, min_size=1, max_size=3), min_size=1, max_size=2), st.data())
def test_the_search_agrees_with_brute_force(shapes_by_model, data):
    models = [
        [(f"{m}.{n}", s) for n, s in enumerate(shapes)] for m, shapes in enumerate(shapes_by_model)
    ]
    # Mostly a true optimizer, since random ones rarely fit.
    groups = [[], [], [], []]
    for _, shape in chain(*models):
        seen_as = data.draw(st.sampled_from([shape, shape, shape, shape, None, (2,)]))
        groups[data.draw(st.integers(0, 3))].append(seen_as)
    assert possible_owners(groups[:3], models) == owners_by_brute_force(groups[:3], models)
