from functools import cache

import pytest
import torch

from tests.torch import runs


@cache
def lazy_device():
    """The one device besides the CPU on which a CPU build of torch computes."""
    pytest.importorskip("torch._lazy.ts_backend").init()
    return "lazy"


ACCELERATORS = [kind for kind in ("cuda", "mps", "xpu") if getattr(torch, kind).is_available()]


def use(kind, monkeypatch):
    monkeypatch.setattr(runs, "DEVICE", lazy_device() if kind == "lazy" else kind)
    return runs.DEVICE


@pytest.fixture(params=["cpu", "lazy", *ACCELERATORS])
def device(request, monkeypatch):
    """Has the models of `runs` built on each device that there is."""
    return use(request.param, monkeypatch)


@pytest.fixture(params=["lazy", *ACCELERATORS])
def accelerator(request, monkeypatch):
    """The same, without the CPU."""
    return use(request.param, monkeypatch)
