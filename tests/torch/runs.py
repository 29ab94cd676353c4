"""Small runs to save and restore."""

import io

import torch
from torch import nn

from ckptfmt.torch import save

# The fixtures `device` and `accelerator` change it.
DEVICE = "cpu"


class OwnAdamW(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-2, betas=(0.9, 0.99), weight_decay=0.1):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                s, (b1, b2) = self.state[p], group["betas"]
                s["t"] = s.get("t", 0) + 1
                s["m"] = b1 * s.get("m", 0) + (1 - b1) * p.grad.float()
                s["v"] = b2 * s.get("v", 0) + (1 - b2) * p.grad.float() ** 2
                s |= {"phase": "warm", "seen": torch.tensor(2**24 + 1), "last": (1, [s["m"].sum()])}
                p -= group["lr"] * (s["m"] / (s["v"].sqrt() + 1e-8) + group["weight_decay"] * p)


def mlp(seed, layers=2):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))).to(DEVICE)


def train(model, optimizer, steps=3):
    for step in range(steps):
        optimizer.zero_grad()
        inputs = torch.full((1, 2), step + 1.0).to(next(model.parameters()))
        model(inputs).square().sum().backward()
        optimizer.step()
    return model, optimizer


def run(seed, make=torch.optim.Adam, steps=0, layers=2):
    model = mlp(seed, layers)
    return train(model, make(model.parameters()), steps)


def saved(*arguments, **objects):
    save(stream := io.BytesIO(), *arguments, **objects)
    return stream


def equal(a, b, **options):
    torch.testing.assert_close(a, b, rtol=0, atol=0, **options)


def same_slots(a, b):
    (model, optimizer), (other, its_optimizer) = a, b
    for p, q in zip(model.parameters(), other.parameters(), strict=True):
        equal(optimizer.state.get(p, {}), its_optimizer.state.get(q, {}))
