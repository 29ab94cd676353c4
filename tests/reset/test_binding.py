"""Slots that a file has only by position, judged by what torch makes of the result."""

import pytest
import torch

import ckptfmt
import ckptfmt.torch
from ckptfmt import RefusedError
from ckptfmt.rules import Move, Rules, Transpose


def in_model_order(model):
    return list(model.parameters())


def layers_swapped(model):
    return [*model[1].parameters(), *model[0].parameters()]


def trained(order, seed=0, widths=(4, 4, 4)):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(*widths[:2]), torch.nn.Linear(*widths[1:]))
    optimizer = torch.optim.Adam(order(model))
    model(torch.randn(8, widths[0])).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def without_names(path, model, optimizer):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return path


def with_names(path, model, optimizer):
    ckptfmt.torch.save(path, model, optimizer)
    return path


def moments(model, optimizer):
    return {name: optimizer.state[p]["exp_avg"].tolist() for name, p in model.named_parameters()}


def test_inferred_names_stay_inferred_through_a_reset(tmp_path):
    source = without_names(tmp_path / "a.pt", *trained(layers_swapped))
    target = with_names(tmp_path / "t.ckptfmt", *trained(in_model_order, 1))
    ckptfmt.reset(target, source, tmp_path / "out.ckptfmt")
    with ckptfmt.load(tmp_path / "out.ckptfmt") as result:
        assert result.optimizers["main"].binding == "inferred"
    # So the program that shows the real order is still stopped.
    with pytest.raises(RefusedError, match="two readings fit"):
        ckptfmt.torch.restore(tmp_path / "out.ckptfmt", *trained(layers_swapped, 2))


def test_a_mapped_slot_brings_its_doubt_along(tmp_path):
    source = without_names(tmp_path / "a.pt", *trained(in_model_order))
    target = with_names(tmp_path / "t.ckptfmt", *trained(in_model_order, 1))
    slot = "optimizers/main/0.weight/exp_avg"
    ckptfmt.reset(target, source, tmp_path / "out.ckptfmt", optimizer="ignore", map={slot: slot})
    with ckptfmt.load(tmp_path / "out.ckptfmt") as result:
        assert result.optimizers["main"].binding == "inferred"


def test_a_target_in_another_order_refuses_an_inferred_source(tmp_path):
    original = trained(layers_swapped)
    source = without_names(tmp_path / "a.pt", *original)
    target = with_names(tmp_path / "t.ckptfmt", *trained(layers_swapped, 1))
    with pytest.raises(RefusedError, match='source.s file has no parameter names.*"order"'):
        ckptfmt.reset(target, source, tmp_path / "out.ckptfmt")
    assert not (tmp_path / "out.ckptfmt").exists()

    order = ["1.weight", "1.bias", "0.weight", "0.bias"]
    ckptfmt.reset(target, source, tmp_path / "out.ckptfmt", assume={"order": order})
    ckptfmt.torch.restore(tmp_path / "out.ckptfmt", *(resumed := trained(layers_swapped, 2)))
    assert moments(*resumed) == moments(*original)


def test_a_source_in_another_order_refuses_an_inferred_target(tmp_path):
    source = with_names(tmp_path / "a.ckptfmt", *trained(layers_swapped))
    target = without_names(tmp_path / "t.pt", *trained(layers_swapped, 1))
    with pytest.raises(RefusedError, match="target's file has no parameter names"):
        ckptfmt.reset(target, source, tmp_path / "out.pt")


def test_an_order_that_the_shapes_rule_out_raises_no_doubt(tmp_path):
    original, resumed = trained(in_model_order, 0, (2, 3, 4)), trained(layers_swapped, 1, (2, 3, 4))
    ckptfmt.torch.restore(without_names(tmp_path / "a.pt", *original), *resumed)
    assert moments(*resumed) == moments(*original)


def test_renaming_rules_raise_no_doubt(tmp_path):
    original, (model, optimizer) = trained(in_model_order), trained(in_model_order, 1)
    source = without_names(tmp_path / "a.pt", *original)
    rules = Rules([Move("*", "body.*")])
    ckptfmt.torch.restore(source, {"body": model}, optimizer, rules=rules)
    assert moments(model, optimizer) == moments(*original)


def test_slots_bound_by_position_follow_their_weights_through_rules(tmp_path):
    original, (model, optimizer) = trained(layers_swapped), trained(layers_swapped, 1)
    source = without_names(tmp_path / "a.pt", *original)
    rules = Rules([Move("0.weight", steps=[Transpose()]), Move("*", "body.*")])
    ckptfmt.torch.restore(source, {"body": model}, optimizer, rules=rules, bind="position")
    transposed = original[1].state[original[0][0].weight]["exp_avg"].T.tolist()
    assert moments(model, optimizer) == moments(*original) | {"0.weight": transposed}


def test_an_assumed_order_replaces_the_note_on_the_readers_guess(tmp_path):
    source = without_names(tmp_path / "a.pt", *trained(in_model_order))
    assert ckptfmt.convert(source, tmp_path / "a.ckptfmt").notes
    order = {"order": ["0.weight", "0.bias", "1.weight", "1.bias"]}
    assert not ckptfmt.convert(source, tmp_path / "a.ckptfmt", assume=order).notes
