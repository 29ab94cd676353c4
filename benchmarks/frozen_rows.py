"""Saving a LoRA run, whose base model is frozen."""

import itertools
from collections.abc import Iterator

import torch
from torch import nn

import ckptfmt
import ckptfmt.torch
from benchmarks.results import OURS, Result
from benchmarks.setting import Setting
from benchmarks.timing import Attempt, Sample, race, timed
from benchmarks.workload import gpt2

_RANK = 8


def lora(setting: Setting) -> Iterator[Result]:
    model = gpt2(setting.scale).requires_grad_(False)
    for block in model["h"]:
        layer = block["attn"]["c_attn"]
        layer.lora_A = nn.Linear(layer.in_features, _RANK, bias=False)
        layer.lora_B = nn.Linear(_RANK, layer.out_features, bias=False)
    factors = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(factors)
    steps = itertools.count(1)

    def saving(name: str, *, share_frozen: bool = True, frozen: str = "keep") -> Attempt:
        manager = ckptfmt.Manager(setting.folder / name, share_frozen=share_frozen)

        def attempt(checking: bool) -> Sample:
            for factor in factors:
                factor.grad = torch.randn_like(factor)
            optimizer.step()
            optimizer.zero_grad()
            step = next(steps)
            sample = timed(
                lambda: ckptfmt.torch.save(manager, model, optimizer, step=step, frozen=frozen)
            )
            if checking:
                expected = ckptfmt.torch.capture(model, frozen=frozen)
                assert ckptfmt.fingerprint(manager.path(step)) == ckptfmt.fingerprint(expected)
            # Untimed, since freeing a whole file would count against the baseline.
            for earlier in manager.steps()[:-1]:
                manager.delete(earlier)
            return sample

        return attempt

    attempts = {
        OURS: saving("shared"),
        "full save": saving("full", share_frozen=False),
        **setting.peers({'frozen="skip"': saving("skipped", frozen="skip")}),
    }
    yield Result("LoRA save after the first", race(attempts, setting.rounds), "full save", 0.5)
