import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import ckptfmt
import ckptfmt.torch
from ckptfmt import Checkpoint, CheckpointWarning, DType, Manager, RefusedError, UsageError
from ckptfmt._model.blob import CHUNK


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def at(value, step=None, dtype="f4", **state):
    return Checkpoint(weights={"w": np.full(3, value, dtype)}, step=step, state=state)


def mean_of(sources, **options):
    ckptfmt.average(sources, "mean.ckptfmt", fsync=False, **options)
    with ckptfmt.load("mean.ckptfmt") as result:
        return {name: tensor.numpy() for name, tensor in result.weights.items()}


def network():
    return torch.nn.Sequential(
        torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)
    )


@pytest.mark.parametrize("decay", [None, 0.75])
def test_it_equals_torchs_averaged_model_from_three_formats(run, decay):
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    update = None if decay is None else get_ema_multi_avg_fn(decay)
    expected = AveragedModel(model, multi_avg_fn=update, use_buffers=True)
    writers = {
        "1.pt": lambda path: torch.save({"model": model.state_dict(), "step": 1}, path),
        "2.safetensors": lambda path: safetensors.torch.save_file(model.state_dict(), path),
        "3.ckptfmt": lambda path: ckptfmt.torch.save(path, model, optimizer, step=3),
    }
    for path, write in writers.items():
        optimizer.zero_grad()
        model(torch.randn(16, 4)).square().mean().backward()
        optimizer.step()
        expected.update_parameters(model)
        write(path)
    options = [] if decay is None else ["--decay", decay]
    assert "BatchNorm" in run("average", *writers, "-o", "mean.pt", *options).stderr
    wanted = expected.module.state_dict() | {"1.num_batches_tracked": torch.tensor(3)}
    torch.testing.assert_close(dict(torch.load("mean.pt")), wanted, rtol=1e-6, atol=1e-7)


def test_weights_follow_the_sources_and_age_follows_the_steps():
    def counted(value, step):
        return replace(at(value, step), weights={**at(value).weights, "n": np.array(step)})

    sources = [counted(8, 20), counted(0, 10)]
    assert mean_of(sources, weights=[1, 3])["w"][0] == 2
    assert mean_of(sources, decay=0.75)["w"][0] == 2
    assert mean_of(sources)["n"] == 20


def test_it_sums_in_double_precision_across_chunks_and_dtypes():
    assert mean_of([at(2**24), at(3), at(-(2**24))])["w"][0] == 1
    assert mean_of([at(60000, dtype="f2"), at(64000, dtype="f2")])["w"][0] == np.float16(62000)
    assert mean_of([at(0.1, dtype="f8")] * 7)["w"][0] == 0.1
    full = np.random.default_rng(0).normal(size=CHUNK // 3).astype("f4")
    half = full[::-1].astype(DType.BFLOAT16.numpy())
    result = mean_of([Checkpoint(weights={"w": full}), Checkpoint(weights={"w": half})])["w"]
    np.testing.assert_array_equal(
        result, ((full + half.astype("f8")) / 2).astype("f4"), strict=True
    )


def test_dtype_rounds_the_mean_and_not_the_sources():
    halves = [at(2048, dtype="f2"), at(2050, dtype="f2")]
    assert mean_of(halves, dtype="float32")["w"][0] == 2049
    assert mean_of([at(1e6), at(2 - 1e6)], dtype="float16")["w"].tolist() == [1, 1, 1]


def test_a_tie_is_kept_only_if_it_holds_in_every_source():
    ones = np.ones(2)
    tied = Checkpoint(weights={"a": ones, "b": ones})
    for other, aliases, value in [
        ({"a": 3 * ones, "b": 3 * ones}, {"b": "a"}, 2),
        ({"a": 3 * ones}, {"b": "a"}, 2),
        ({"a": 3 * ones, "b": 5 * ones}, {}, 3),
    ]:
        assert mean_of([tied, Checkpoint(weights=other)])["b"][0] == value
        assert ckptfmt.load("mean.ckptfmt").aliases == aliases


def test_hugging_face_loads_the_mean_of_its_folders(run):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16, n_positions=8)
    first, second = GPT2LMHeadModel(config), GPT2LMHeadModel(config)
    first.save_pretrained("first")
    torch.save(second.state_dict(), "second.pt")
    run("average", "first", "second.pt", "-o", "mean")
    loaded = GPT2LMHeadModel.from_pretrained("mean")
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    for name, value in loaded.state_dict().items():
        torch.testing.assert_close(
            value, (first.state_dict()[name] + second.state_dict()[name]) / 2
        )
    run("average", "first", "second.pt", "-o", "half", "--dtype", "bf16")
    assert GPT2LMHeadModel.from_pretrained("half").dtype == torch.bfloat16


CODES = {"w.weight": np.ones((2, 2), "i1"), "w.weight_scale": np.ones(2, "f4")}


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"v": np.ones(3, "f4")}, "lacks 'w'\n  only it has 'v'"),
        ({"w": np.ones(4, "f4")}, r"is float32\[4\], not float32\[3\]"),
        ({"w": np.ones(3, "i8")}, r"is int64\[3\]"),
        ({"w": np.float32([1, np.nan, 1])}, "'w' holds nan"),
        ({"w": np.float32([1, 1, -np.inf])}, "'w' holds -inf"),
        (CODES, "quantized"),
        ({"fc.weight": np.ones((2, 2), "i1")}, "quantized"),
    ],
)
def test_what_has_no_mean_is_refused(tmp_path, weights, message):
    ckptfmt.save(Checkpoint(weights=weights), "bad.ckptfmt", fsync=False)
    with pytest.raises(RefusedError, match=f"(?s)^bad.ckptfmt: .*{message}"):
        mean_of(["bad.ckptfmt", at(1)], weights=[0, 1])
    assert [path.name for path in tmp_path.iterdir()] == ["bad.ckptfmt"]


def test_a_mask_may_be_infinite_if_it_is_the_same_in_all():
    mask = Checkpoint(weights={"attn.mask": np.float32([0, -np.inf])})
    assert mean_of([mask, mask])["attn.mask"].tolist() == [0, -np.inf]
    with pytest.raises(RefusedError, match="holds -inf"):
        mean_of([mask, Checkpoint(weights={"attn.mask": np.float32([0, 0])})])
    with pytest.raises(RefusedError, match="allow_inf="):
        mean_of([at(np.inf), at(np.inf)])
    assert mean_of([at(np.inf), at(np.inf)], allow_inf="w")["w"][0] == np.inf


def test_saves_without_their_base_keep_its_record():
    def tuned(seed, value):
        torch.manual_seed(seed)
        model = torch.nn.Linear(2, 2)
        model.weight.requires_grad_(False)
        torch.nn.init.constant_(model.bias, value)
        ckptfmt.torch.save(f"{seed}-{value}", model, frozen="skip")
        return model

    base, _, other_base = tuned(0, 1), tuned(0, 3), tuned(1, 3)
    ckptfmt.average(["0-1", "0-3"], "mean")
    ckptfmt.torch.restore("mean", base)
    assert base.bias.tolist() == [2, 2]
    with pytest.raises(RefusedError, match="weight"):
        ckptfmt.torch.restore("mean", other_base)
    with pytest.raises(RefusedError, match="same frozen weights"):
        ckptfmt.average(["0-1", "1-3"], "mean")


@pytest.mark.filterwarnings("ignore:step 1 starts a new run")
def test_a_runs_last_and_best(run):
    Manager("run").save(at(1000, 99, accuracy=1.0))
    manager = Manager("run", metric="accuracy", mode="max")
    for step, accuracy in ((1, 0.25), (2, 0.875), (4, 0.5), (8, 0.75), (16, 0.125)):
        manager.save(at(step, step, accuracy=accuracy))
    assert mean_of("run")["w"][0] == np.float32(31 / 5)
    assert mean_of("run", last=2)["w"][0] == 12
    assert mean_of("run", best=2)["w"][0] == 5
    assert mean_of("run", best=2, mode="min")["w"][0] == 8.5
    report = json.loads(
        run("average", "run", "--last", 2, "--weights", "1,3", "-o", "x", "--json").stdout
    )
    assert [(item["step"], item["share"]) for item in report["sources"]] == [(8, 0.25), (16, 0.75)]
    assert "has only 5" in run("average", "run", "--last", 6, "-o", "y", status=1).stderr

    with pytest.warns(CheckpointWarning):
        manager.save(at(np.nan, 32, accuracy=0.0))
    manager.path(16).write_bytes(manager.path(16).read_bytes()[:-1] + b"!")
    with pytest.warns(CheckpointWarning, match="skipped") as warned:
        assert mean_of("run", last=2)["w"][0] == 6
    assert len(warned) == 2


def test_it_never_replaces_a_source(run):
    ckptfmt.save(at(1, 1), "a.pt")
    assert "one of the sources" in run("average", "a.pt", "-o", "a.pt", "--force", status=1).stderr


def test_it_never_replaces_a_file_of_a_sources_folder(run):
    Path("model").mkdir()
    safetensors.torch.save_file({"w": torch.ones(2)}, "model/model.safetensors")
    Path("model/config.json").write_text("{}")
    result = run("average", "model", "-o", "model/model.safetensors", "--force", status=1)
    assert "one of the sources" in result.stderr


def test_sparse_tensors_are_kept_only_if_they_are_the_same():
    for name, scale in (("a.pt", 1), ("b.pt", 1), ("c.pt", 2)):
        torch.save({"w": torch.ones(2), "edges": (scale * torch.eye(2)).to_sparse()}, name)
    ckptfmt.average(["a.pt", "b.pt"], "mean.pt")
    assert torch.load("mean.pt")["edges"].to_dense().equal(torch.eye(2))
    with pytest.raises(RefusedError, match="'edges' are no plain tensors, and differ"):
        ckptfmt.average(["a.pt", "c.pt"], "mean.pt")


def test_adapters_of_another_alpha_are_refused():
    for alpha in (1, 2):
        Path(f"lora{alpha}").mkdir()
        weights = {f"base_model.model.fc.lora_{half}.weight": torch.ones(2, 2) for half in "AB"}
        safetensors.torch.save_file(weights, f"lora{alpha}/adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": 2, "lora_alpha": alpha}
        Path(f"lora{alpha}/adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(RefusedError, match="lora_alpha is 2"):
        ckptfmt.average(["lora1", "lora2"], "mean")


@pytest.mark.parametrize(("name", "format"), [("epoch-{}.pt", "torch"), ("{}", "orbax")])
def test_a_folder_of_numbered_saves(name, format):
    Path("saves").mkdir()
    for number in (1, 2, 10):
        ckptfmt.save(at(number), f"saves/{name.format(number)}", format=format)
    assert [value[0] for value in mean_of("saves", last=2).values()] == [6]
    assert len(ckptfmt.report("saves", "page").saves) == 3
    with pytest.raises(RefusedError, match="one checkpoint"):
        mean_of(f"saves/{name.format(1)}")


def test_without_steps_the_epochs_tell_the_newest():
    assert mean_of([replace(at(n), epoch=n) for n in (1, 10, 2)], decay=0)["w"][0] == 10


def test_configs_must_agree_in_what_matters():
    for name, theta in (("a", 100), ("b", 100.0), ("c", 500)):
        Path(name).mkdir()
        safetensors.torch.save_file({"w": torch.ones(2)}, f"{name}/model.safetensors")
        config = {"rope": {"theta": theta}, "transformers_version": name}
        Path(f"{name}/config.json").write_text(json.dumps(config))
    ckptfmt.average(["a", "b"], "mean")
    with pytest.raises(RefusedError, match="rope.theta 500"):
        ckptfmt.average(["a", "c"], "mean")


def test_file_objects():
    source, result = io.BytesIO(), io.BytesIO()
    ckptfmt.save(at(3), source)
    ckptfmt.average([source, at(1)], result)
    assert ckptfmt.diff(result, at(2))


@pytest.mark.parametrize(
    "options",
    [
        {"last": 2},
        {"metric": "loss"},
        {"weights": [1]},
        {"weights": [0, 0]},
        {"weights": [2, -1]},
        {"weights": [1, np.nan]},
        {"decay": 1.5},
        {"decay": 0.5, "weights": [1, 1]},
    ],
)
def test_wrong_usage(options):
    with pytest.raises(UsageError):
        mean_of([at(1), at(2)], **options)
