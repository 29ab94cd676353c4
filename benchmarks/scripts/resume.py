"""Resume the workload in this new process, as one library has it, and take a step.

Usage: python -m benchmarks.scripts.resume LIBRARY PATH SCALE. It prints the seconds from the start
of the load to the end of the step, and a digest of the result.
"""

import sys
import time
from functools import partial

import safetensors.torch
import torch

import ckptfmt
import ckptfmt.torch
from benchmarks.workload import digests, gpt2


def with_ckptfmt(path, model, optimizer):
    ckptfmt.torch.resume(ckptfmt.Manager(path), model, optimizer)


def with_torch(path, model, optimizer, mmap):
    saved = torch.load(path, mmap=mmap)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


def with_safetensors(path, model, optimizer):
    saved = safetensors.torch.load_file(path)
    names = [name for name, _ in model.named_parameters()]
    model.load_state_dict({name: saved[name] for name in names})
    state = {
        number: {slot: saved[f"{name}.{slot}"] for slot in ("step", "exp_avg", "exp_avg_sq")}
        for number, name in enumerate(names)
    }
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})


LOADERS = {
    "ckptfmt": with_ckptfmt,
    "safetensors": with_safetensors,
    "torch.load": partial(with_torch, mmap=False),
    "torch.load(mmap=True)": partial(with_torch, mmap=True),
}


def main(library, path, scale):
    with torch.device("meta"):
        model = gpt2(float(scale))
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().zero_()  # Its memory is in use, as after any initialization.
    gradients = [torch.full_like(parameter, 0.01) for parameter in model.parameters()]
    # The fused step is the quickest, and so hides the least of the load.
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    start = time.perf_counter()
    LOADERS[library](path, model, optimizer)
    loaded = time.perf_counter()
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()
    seconds = time.perf_counter() - start

    weights = [parameter.detach() for parameter in model.parameters()]
    print(seconds, hash(tuple(digests(weights))))
    print(loaded - start, file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
