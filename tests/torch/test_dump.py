"""`dump` and `load`, judged by `torch.save` and `torch.load`."""

import argparse
import collections
import dataclasses
import enum
import io
import random
import sys
import typing

import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf
from torch import nn

import ckptfmt
from ckptfmt import CheckpointWarning, InvalidFileError, RefusedError, UsageError
from ckptfmt.torch import dump, load, to_torch
from tests.required import is_met
from tests.torch.runs import equal, run

pytestmark = pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")

DTYPES = [
    getattr(torch, name)
    for name in """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32
    float64 complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz
    """.split()  # noqa: SIM905
]
if is_met("torch>=2.8"):
    DTYPES += [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2]
BUILT = []


class Mode(enum.Enum):
    FAST = 1


class Name(str):
    pass


class Point(typing.NamedTuple):
    x: int
    y: float


class Marked(torch.Tensor):
    pass


@dataclasses.dataclass(frozen=True, slots=True)
class Inner:
    sizes: tuple = (1, 2)


@dataclasses.dataclass
class Config:
    rate: float
    mode: Mode = Mode.FAST
    inner: Inner = dataclasses.field(default_factory=Inner)
    activation: type = nn.GELU

    def __post_init__(self):
        BUILT.append(self)


class Trap:
    def __reduce__(self):
        return BUILT.append, ("ran",)


def of_dtype(dtype):
    return (torch.arange(6 * dtype.itemsize, dtype=torch.uint8) % 2).view(dtype).reshape(2, 3)


def assert_alike(first, second):
    assert type(first) is type(second)
    if isinstance(first, dict):
        assert list(first) == list(second)
        first, second = list(first.values()), list(second.values())
    if isinstance(first, list | tuple):
        for pair in zip(first, second, strict=True):
            assert_alike(*pair)
    elif isinstance(first, torch.Generator):
        equal(first.get_state(), second.get_state())
    elif not torch.is_tensor(first):
        assert first == second
    else:
        for fact in ("dtype", "shape", "layout", "requires_grad", "device"):
            assert getattr(first, fact) == getattr(second, fact)
        if first.is_quantized or first.layout != torch.strided:
            equal(first, second)
        elif not first.is_meta:
            equal(*(t.detach().contiguous().reshape(-1).view(torch.uint8) for t in (first, second)))


def leaves():
    tensor = torch.randn(3, 4)
    return [
        *map(of_dtype, [*DTYPES, torch.complex32]),
        *(tensor.t(), tensor[1], tensor.sum(), tensor[:0], nn.Parameter(tensor)),
        *(tensor.clone().requires_grad_(), tensor.to("meta"), tensor.as_subclass(Marked)),
        *(tensor.to_sparse(), tensor.to_sparse_csr(), tensor.to_sparse_csc()),
        torch.quantize_per_tensor(tensor, 0.1, 3, torch.qint8),
        torch.quantize_per_channel(tensor, torch.ones(3), torch.zeros(3).long(), 0, torch.quint8),
        *(tensor.shape, tensor.dtype, tensor.device, None, 3, 0.5, "text", b"\0", {1, 2}),
        *(Config(0.1), Mode.FAST, Name("a"), Point(1, 2.0), argparse.Namespace(mode=Mode.FAST)),
        OmegaConf.create({"a": 1, "b": {"c": "${a}", "d": [1, 2]}}),
        torch.Generator().manual_seed(3),
        nn.BatchNorm1d(2).state_dict(),
        run(0, steps=1)[1].state_dict(),
    ]


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:.*(quantize|Sparse|ComplexHalf)")
@pytest.mark.parametrize("name", ["a.pt", "a.ckptfmt"])
def test_any_nesting_comes_back_as_from_torch(tmp_path, name):
    rng, values, path = random.Random(0), leaves(), tmp_path / name
    keys = ["model", "optimizer", "step", "epoch", "ema", "a.weight", "state", 0, Mode.FAST]

    def nested(depth):
        kind = rng.choice([dict, collections.OrderedDict, list, tuple, None])
        if kind is None or not depth:
            return rng.choice(values)
        items = {key: nested(depth - 1) for key in rng.sample(keys, rng.randrange(4))}
        return kind(items if issubclass(kind, dict) else items.values())

    for value in [*values, *(nested(3) for _ in range(40))]:
        dump(value, path, fsync=False)
        assert_alike(load(path), value)
        if name == "a.pt":
            assert_alike(torch.load(path, weights_only=False), value)
            torch.save(value, path)
            assert_alike(load(path), value)


def test_a_dumped_run_is_recognised_and_checked(tmp_path):
    model, optimizer = run(0, steps=2)
    model[1].weight = model[0].weight
    saved = {"net": model.state_dict(), "opt": run(0, steps=2)[1].state_dict(), "epoch": 4}
    dump(saved, path := tmp_path / "run.pt")
    with ckptfmt.load(path) as checkpoint:
        assert (checkpoint.epoch, checkpoint.aliases) == (4, {"1.weight": "0.weight"})
        assert checkpoint.optimizers["main"].algorithm == "adam"
        assert_alike(to_torch(checkpoint.weights), dict(model.state_dict()))
    loaded = load(path, "cpu", weights_only=True)
    assert loaded["net"]["0.weight"].data_ptr() == loaded["net"]["1.weight"].data_ptr()
    assert loaded["net"]._metadata == saved["net"]._metadata
    optimizer.load_state_dict(torch.load(path, weights_only=True)["opt"])

    data = path.read_bytes()
    with pytest.raises(UsageError, match="obj/bad"):
        dump({"bad": lambda: 0}, path)
    assert path.read_bytes() == data
    weight = model[0].weight.detach().numpy().tobytes()
    path.write_bytes(data.replace(weight, bytes(len(weight))))
    with pytest.raises(InvalidFileError):
        load(path)


@pytest.mark.parametrize("place", ["meta", {"cpu": "meta"}, torch.device("meta")])
def test_map_location(place):
    dump([torch.ones(2)], stream := io.BytesIO())
    assert load(stream, map_location=place)[0].is_meta
    equal(load(stream, lambda storage, _: storage), [torch.ones(2)])


def test_nothing_is_run_or_passed_on(tmp_path):
    torch.save({"config": Config(0.1), "trap": Trap()}, path := tmp_path / "a.pt")
    BUILT.clear()
    with pytest.warns(CheckpointWarning, match="nothing is imported or run"):
        loaded = load(path)
    assert (BUILT, loaded["config"].rate, type(loaded["trap"])) == ([], 0.1, ckptfmt.Record)
    with pytest.raises(RefusedError, match="would import and run"):
        dump(loaded, path)


def test_a_config_whose_class_is_not_imported_comes_as_its_data(tmp_path):
    config = ckptfmt.Record(ckptfmt.Global("this", "Config"), new=True, state={"rate": 0.1})
    ckptfmt.save(ckptfmt.Checkpoint(state={"config": config}), path := tmp_path / "a.ckptfmt")
    with pytest.warns(CheckpointWarning, match="this.Config"):
        loaded = load(path)["config"]
    assert (loaded, loaded.rate, "this" in sys.modules) == ({"rate": 0.1}, 0.1, False)


def test_omegaconf_keeps_secrets_out_and_resolvers_unrun(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    calls, path = [], tmp_path / "a.pt"
    OmegaConf.register_resolver("noted", lambda n: calls.append(n) or 2 * n, replace=True)
    config = OmegaConf.create({"n": 3, "part": {"key": "${oc.env:TOKEN}", "m": "${noted:${n}}"}})
    dump(config.part, path)
    assert b"hunter2" not in path.read_bytes()
    torch.save(config, tmp_path / "pickled.pt")
    calls.clear()
    assert (load(path).m, load(path).key) == (6, "hunter2")
    assert (load(tmp_path / "pickled.pt").part.m, calls) == ("${noted:${n}}", [])


def test_a_transformers_config_comes_back_without_a_remote_kernel(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.CLIPConfig(projection_dim=3, note="mine")
    dump(config, path := tmp_path / "a.pt")
    assert (type(load(path)), load(path).to_dict()) == (type(config), config.to_dict())
    config._attn_implementation_internal = "someone/kernel"
    dump(config, path)
    assert load(path)._attn_implementation is None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_goes_into_a_checkpoint_and_out(dtype):
    tensor = of_dtype(dtype)
    checkpoint = ckptfmt.Checkpoint(
        weights={"w": nn.Parameter(tensor, dtype.is_complex), "tie": tensor.detach()},
        state={"nested": [tensor]},
    )
    assert checkpoint.aliases == {"tie": "w"}
    assert_alike(to_torch(checkpoint.weights["w"]), tensor)
    assert_alike(to_torch(checkpoint.state), {"nested": [tensor]})


@pytest.mark.parametrize("name", ["a.pt.tmp", "a.pkl", "last", None])
def test_torch_reads_a_dump_whose_name_tells_no_format(tmp_path, name):
    destination = tmp_path / name if name else io.BytesIO()
    dump({"w": torch.ones(2)}, destination)
    data = destination.read_bytes() if name else destination.getvalue()
    equal(torch.load(io.BytesIO(data), weights_only=True), {"w": torch.ones(2)})


@pytest.mark.parametrize(("name", "format"), [("a.safetensors", None), ("a.tmp", "safetensors")])
def test_a_suffix_or_format_chooses_another_format(tmp_path, name, format):
    dump({"w": torch.ones(2)}, tmp_path / name, format=format)
    equal(safetensors.torch.load_file(tmp_path / name), {"w": torch.ones(2)})


def test_a_dump_in_shards_needs_no_format(tmp_path):
    dump(weights := nn.Linear(9, 9).state_dict(), tmp_path / "run", max_shard_size=330)
    equal(load(tmp_path / "run"), weights)
