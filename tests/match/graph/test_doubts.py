"""What the files leave open, and how an answer or a check settles it."""

import pytest
import torch
from torch import nn

import ckptfmt
from ckptfmt import RefusedError, UsageError
from ckptfmt._cli import views
from tests.match.graph.random_models import Formula, train
from tests.match.graph.test_proof import Case

IMAGE = (2, 4, 3, 3)


@pytest.fixture
def case(tmp_path):
    torch.manual_seed(0)
    return lambda *args, **options: Case(tmp_path, *args, **options)


def block(formula):
    torch.manual_seed(0)
    parts = {f"conv{n}": nn.Conv2d(4, 4, 1, bias=False) for n in (1, 2)}
    return Formula(formula, **parts, bn1=nn.BatchNorm2d(4), bn2=nn.BatchNorm2d(4))


def in_order(m, x):
    return m.bn2(m.conv2(m.bn1(m.conv1(x)).relu()))


def crossed(m, x):
    return m.bn1(m.conv2(m.bn2(m.conv1(x)).relu()))


def checked_error(exported):
    return exported.error(check=(exported.model, torch.randn_like(exported.x)))


def test_crossed_norms_leave_the_same_file(case):
    first, second = (case(block(each), IMAGE).graph.read_bytes() for each in (in_order, crossed))
    assert first == second


def test_match_asks_about_untrained_norms_and_takes_the_answer(case):
    exported = case(block(in_order), IMAGE)
    assert any("in-order" in line for line in exported.report.advice)
    report = ckptfmt.match(exported.graph, exported.weights(), assume={"pairs": "in-order"})
    assert not any("in-order" in line for line in report.advice)
    train(exported.model)
    assert exported.error(rules=report.rules) < 1e-5
    with pytest.raises(UsageError, match="must be in-order"):
        ckptfmt.match(exported.graph, exported.weights(), assume={"pairs": "conv1:bn2"})


def test_a_check_settles_which_norm_was_folded(case):
    exported = case(block(in_order), IMAGE)
    train(exported.model)
    with pytest.raises(RefusedError, match="Or pass check="):
        exported.error()
    assert checked_error(exported) < 1e-5

    exported = case(block(crossed), IMAGE)
    train(exported.model)
    with pytest.raises(RefusedError, match="The check failed") as refusal:
        checked_error(exported)
    assert "Or pass" not in str(refusal.value)


def gated(case, formula, exporter="legacy"):
    model = Formula(formula, fc=nn.Linear(4, 4), g=torch.ones(4))
    exported = case(model, (2, 4), exporter, "ort-basic")
    train(model)
    return exported


def test_a_check_settles_whether_a_gate_is_plain(case):
    exported = gated(case, lambda m, x: m.fc(x).sin() * m.g)
    assert any("check=" in line for line in exported.report.advice)
    with pytest.raises(RefusedError, match="Or pass check="):
        exported.error()
    assert checked_error(exported) < 1e-5

    with pytest.raises(RefusedError, match="The check failed"):
        checked_error(gated(case, lambda m, x: m.fc(x).sin() * m.g / m.g.max(), "dynamo"))


def test_the_command_names_a_pinned_weight_that_has_a_place(case):
    exported = gated(case, lambda m, x: m.fc(x).sin() * m.g)
    lines = list(views.matching(exported.report, "rules.toml"))
    assert lines[lines.index("pinned:") + 1].split()[0] == "g"


def test_a_check_settles_nothing_that_its_inputs_may_not_reach(case):
    def formula(m, x):
        return torch.where(x > 9, x.sin() * m.g / m.g.max(), m.fc(x))

    exported = gated(case, formula, "dynamo")
    with pytest.raises(RefusedError, match="'g' has changed") as refusal:
        checked_error(exported)
    assert not refusal.value.report.missing


def test_a_check_of_labels_settles_nothing(case):
    exported = gated(case, lambda m, x: m.fc(x).sin() * m.g > 0)
    with pytest.raises(RefusedError, match="'g' has changed"):
        checked_error(exported)
