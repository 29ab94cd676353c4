"""A file that lacks its weights fails validation and is never published, and a sound one passes."""

from collections import OrderedDict
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import ckptfmt
from ckptfmt.rules import Select


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))


@contextmanager
def first_of_two_ranks():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        yield init_device_mesh("cpu", (2,))
    finally:
        dist.destroy_process_group()


def distributed(placement, names=("0.weight", "2.weight")):
    saved = network().state_dict()
    with first_of_two_ranks() as mesh:
        for name in names:
            saved[name] = DTensor.from_local(saved[name], mesh, [placement])
    return saved


def replaced(**tensors):
    return network().state_dict() | {key.replace("_", "."): t for key, t in tensors.items()}


def emptied(*names):
    return network().state_dict() | dict.fromkeys(names, torch.empty(0))


def optimizer_alone():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 4)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


NORMS = {f"layers.{number}.norm.weight": torch.ones(4) for number in range(3)}
HOLLOW = {
    "one rank": lambda: {"model": distributed(Shard(0)), "step": 3},
    "a summand": lambda: distributed(Partial()),
    "one of two models": lambda: {
        "critic": network().state_dict(),
        "actor": {"0.weight": distributed(Shard(0))["0.weight"]},
    },
    "meta tensors": lambda: network().to("meta").state_dict(),
    "one meta tensor": lambda: replaced(position=torch.ones(2, device="meta")),
    "a lazy layer": lambda: nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2)).state_dict(),
    "all empty": lambda: emptied(*(name for name, _ in network().named_parameters())),
    "one empty beside its bias": lambda: emptied("2.weight"),
    "an empty projection": lambda: NORMS | {"layers.0.up_proj.weight": torch.empty(0)},
    "a flat embedding": lambda: NORMS | {"embed_tokens.weight": torch.ones(9)},
    "a flat parameter": lambda: OrderedDict(NORMS, **{"0._flat_param": torch.ones(9)}),
    "NumPy arrays": lambda: replaced(**{"0_weight": np.ones((6, 4), "f4")}),
    "codes alone": lambda: {
        "0.weight": torch.ones(8, 1),
        "0.weight.quant_state.bitsandbytes__nf4": torch.ones(8, dtype=torch.uint8),
    },
}
WITHOUT_WEIGHTS = {"an optimizer": optimizer_alone, "settings": lambda: {"lr": 0.1}}


@pytest.mark.parametrize("name", [*HOLLOW, *WITHOUT_WEIGHTS])
def test_a_file_that_lacks_weights(name, tmp_path):
    torch.save((HOLLOW | WITHOUT_WEIGHTS)[name](), tmp_path / "run.pt")
    assert not ckptfmt.validate(tmp_path / "run.pt").ok
    with pytest.raises(ckptfmt.CheckpointError):
        ckptfmt.convert(tmp_path / "run.pt", tmp_path / "w.safetensors", weights_only=True)
    # A rank's file is opened on its own only if its format is named.
    ckptfmt.convert(tmp_path / "run.pt", tmp_path / "copy.ckptfmt", source_format="torch")
    for source, format in ((tmp_path / "run.pt", "torch"), (tmp_path / "copy.ckptfmt", None)):
        findings = ckptfmt.validate(source, format=format).findings
        errors = {item.id for item in findings if item.severity == "error"}
        assert errors == {"hollow" if name in HOLLOW else "no-weights"}
        with pytest.raises(ckptfmt.RefusedError, match="lacks weights|no weights"):
            ckptfmt.convert(
                source,
                tmp_path / "w.safetensors",
                source_format=format,
                weights_only=True,
                allow_loss=True,
            )
        assert not (tmp_path / "w.safetensors").exists()


def test_rules_can_take_the_part_that_is_there(tmp_path):
    torch.save(emptied("2.weight"), tmp_path / "run.pt")
    output = tmp_path / "w.safetensors"
    ckptfmt.convert(tmp_path / "run.pt", output, weights_only=True, rules=[Select("0.*")])
    assert set(load_file(output)) == {"0.weight", "0.bias"}


def test_a_replicated_tensor_is_read(tmp_path):
    torch.save(distributed(Replicate()), tmp_path / "run.pt")
    assert ckptfmt.validate(tmp_path / "run.pt", strict=True).ok
    ckptfmt.convert(tmp_path / "run.pt", tmp_path / "w.pt", weights_only=True, dtype="float32")
    torch.testing.assert_close(torch.load(tmp_path / "w.pt"), network().state_dict())


@pytest.mark.parametrize(
    "layers",
    [
        {"tp.weight": torch.empty(0), "tp.output_mask": torch.ones(3)},
        {
            "tp.weight": torch.empty(0),
            "linear.weight": torch.ones(9),
            "linear.bias": torch.empty(0),
        },
        {"o_proj.weight": torch.ones(9), "o_proj.output_mask": torch.ones(3)},
        {"0.weight": torch.empty(0, 4), "0.bias": torch.empty(0), "dummy": torch.empty(0)},
    ],
)
def test_empty_and_flat_weights_are_legal(layers, tmp_path):
    save_file(layers, tmp_path / "a.safetensors")
    assert ckptfmt.validate(tmp_path / "a.safetensors", strict=True).ok
    ckptfmt.convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors", weights_only=True)
    torch.testing.assert_close(load_file(tmp_path / "b.safetensors"), layers)


def test_a_sparse_buffer_and_extra_state_are_published_only_where_they_load(tmp_path):
    saved = replaced(edges=torch.eye(2).to_sparse())
    saved["0._extra_state"] = {"gain": 2}
    torch.save({"model": saved, "args": "private"}, tmp_path / "run.pt")
    assert ckptfmt.validate(tmp_path / "run.pt", strict=True).ok
    ckptfmt.convert(tmp_path / "run.pt", tmp_path / "w.pt", weights_only=True)
    torch.testing.assert_close(torch.load(tmp_path / "w.pt"), saved)
    with pytest.raises(ckptfmt.RefusedError, match=r"'edges', '0\._extra_state'"):
        ckptfmt.convert(tmp_path / "run.pt", tmp_path / "w.safetensors", weights_only=True)


def shampoo(shape):
    return {f"pre_cond_{axis}": torch.eye(length) for axis, length in enumerate(shape)}


def two_sided_shampoo(shape):
    return dict(zip(("left", "right"), map(torch.eye, shape), strict=False))


def sm3(shape):
    return {
        f"accumulator_{axis}": torch.ones([n if at == axis else 1 for at, n in enumerate(shape)])
        for axis in range(len(shape))
    }


@pytest.mark.parametrize("slots_for", [shampoo, two_sided_shampoo, sm3])
@pytest.mark.parametrize("has_names", [False, True])
def test_slots_for_each_axis_are_healthy(slots_for, has_names, tmp_path):
    parameters = dict(network().named_parameters())
    state = {
        position: {"step": 2, "momentum_buffer": torch.ones_like(weight), **slots_for(weight.shape)}
        for position, weight in enumerate(parameters.values())
    }
    group = {"lr": 0.1, "params": list(state)}
    if has_names:
        group["param_names"] = list(parameters)
    optimizer = {"state": state, "param_groups": [group]}
    torch.save({"model": network().state_dict(), "optimizer": optimizer}, tmp_path / "run.pt")
    assert ckptfmt.validate(tmp_path / "run.pt").findings == []
    with ckptfmt.load(tmp_path / "run.pt") as checkpoint:
        assert checkpoint.optimizers["main"].binding != "unbound" or not has_names
