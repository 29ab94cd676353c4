"""Resetting torch files, judged by the step that torch then takes."""

import pytest
import torch

import ckptfmt

OPTIMIZERS = {
    "sgd": lambda p, lr: torch.optim.SGD(p, lr, momentum=0.9, dampening=0.5),
    "adamw": torch.optim.AdamW,
    "nadam": torch.optim.NAdam,
    "adagrad": lambda p, lr: torch.optim.Adagrad(p, lr, initial_accumulator_value=0.3),
    "rprop": torch.optim.Rprop,
}


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2, 3)).square().sum().backward()
        optimizer.step()


def trained(kind, seed, steps, path=None):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    optimizer = OPTIMIZERS[kind](model.parameters(), 0.01)
    train(model, optimizer, steps)
    if path:
        torch.save({"net": model.state_dict(), "opt": optimizer.state_dict(), "iter": steps}, path)
    return model, optimizer


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(("policy", "target_steps"), [("carry", 2), ("carry", 0), ("fresh", 2)])
def test_training_goes_on_as_it_should(tmp_path, kind, policy, target_steps):
    target, source, out = (tmp_path / name for name in ("target.pt", "source.pt", "out.pt"))
    trained(kind, 0, target_steps, target)
    expected, its_optimizer = trained(kind, 1, 3, source)
    if policy == "fresh":
        its_optimizer = OPTIMIZERS[kind](expected.parameters(), 0.01)
    ckptfmt.reset(target, source, out, optimizer=policy)

    saved, (model, optimizer) = torch.load(out), trained(kind, 2, 0)
    model.load_state_dict(saved["net"])
    optimizer.load_state_dict(saved["opt"])
    train(model, optimizer, 2)
    train(expected, its_optimizer, 2)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert saved["iter"] == {"carry": 3, "fresh": 0}[policy]
