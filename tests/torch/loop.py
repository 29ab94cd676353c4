"""A training loop with every kind of state, which can be stopped after any batch.

`python loop.py JOBS` runs `train` on each of a JSON list of arguments.
"""

import json
import math
import random
import sys
import warnings

import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset

import ckptfmt.torch

BATCHES, EPOCHS, ACCUMULATE, TOKENS = 7, 3, 3, 11


class Augmented(Dataset):
    def __len__(self):
        return 4 * BATCHES

    def __getitem__(self, index):
        tokens = (torch.arange(7) * (index + 1) + random.randrange(3)) % TOKENS
        tokens[np.random.randint(7)] = torch.randint(TOKENS, ())
        return tokens


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True)
        self.norm = nn.BatchNorm1d(6)
        self.head = nn.Linear(8, TOKENS, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        logits = self.head(self.norm(self.layer(self.embedding(tokens[:, :-1]))))
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def make_loader(kind):
    settings = {"batch_size": 4, "shuffle": True, "num_workers": 2 * ("workers" in kind)}
    if "generator" in kind:
        settings["generator"] = torch.Generator().manual_seed(torch.initial_seed())
    if "torchdata" in kind:
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(Augmented(), **settings)
    return ckptfmt.torch.ResumableLoader(DataLoader(Augmented(), **settings))


def train(save_to, stop=None, resume_from=None, precision="fp32", loader="plain", omit=None):
    """`stop` is [epoch, batches done in it]; with no batches, the epoch before has ended."""
    seed = 1 if resume_from else 0  # Nothing may depend on how the resumed run was built.
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    model = Transformer()
    weights = optimized = list(model.parameters())
    if precision == "masters":
        optimized = [weight.detach().clone().requires_grad_() for weight in weights]
        model.bfloat16()
    groups = [
        {"params": [p for p in optimized if p.ndim > 1]},
        {"params": [p for p in optimized if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.02)
    objects = {
        "scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (1 + n)),
        # It starts too high, so that updates are skipped and the scale moves both ways.
        "scaler": torch.amp.GradScaler(
            "cpu", 2.0**19, growth_interval=2, enabled=precision == "fp16"
        ),
        "ema": AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9)),
        "loader": make_loader(loader),
        "log": {"loss": [], "norm": [], "updates": 0, "best": math.inf},
    }
    scheduler, scaler, ema, batches, log = objects.values()
    kept = {name: value for name, value in objects.items() if name != omit}
    first_epoch = 0
    if resume_from:
        first_epoch = ckptfmt.torch.restore(
            resume_from,
            model,
            optimizer,
            optimizer="ignore" if omit == "optimizer" else "carry",
            global_rng=omit != "global_rng",
            **kept,
        ).epoch

    def save(epoch):
        everything = objects if stop is None else kept
        gradients = stop is None or omit != "gradients"
        ckptfmt.torch.save(
            save_to,
            model,
            optimizer,
            step=log["updates"],
            epoch=epoch,
            gradients=gradients,
            **everything,
        )

    def update():
        for weight, master in zip(weights, optimized, strict=True):
            master.grad = weight.grad.float()
        scaler.unscale_(optimizer)
        log["norm"].append(nn.utils.clip_grad_norm_(optimized, 1.0).item())
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        for weight, master in zip(weights, optimized, strict=True):
            weight.data.copy_(master)
            weight.grad = master.grad = None
        ema.update_parameters(model)
        log["updates"] += 1

    low = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    for epoch in range(first_epoch, EPOCHS):
        if stop == [epoch, 0]:
            return save(epoch)
        for done, tokens in enumerate(batches, 1):
            with torch.autocast("cpu", low, enabled=bool(low)):
                loss = model(tokens) / ACCUMULATE
            scaler.scale(loss).backward()
            log["loss"].append(loss.item())
            if len(log["loss"]) % ACCUMULATE == 0:
                update()
            if stop == [epoch, done]:
                return save(epoch)
        with torch.no_grad():
            log["best"] = min(
                log["best"], model.eval()(torch.arange(14).view(2, 7) % TOKENS).item()
            )
        model.train()
    return save(EPOCHS)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for arguments in json.loads(sys.argv[1]):
        train(**arguments)
