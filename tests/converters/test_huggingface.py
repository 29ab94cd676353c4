"""Hugging Face folders, written and read by transformers, accelerate and peft."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

import ckptfmt
from ckptfmt import Checkpoint, CheckpointError, Global, Record, RefusedError, UsageError
from tests.converters.helpers import anatomy, convert, notes_on, read_all, save, training_checkpoint

pytestmark = pytest.mark.xdist_group("huggingface")

HF = "huggingface"
TOKENS = torch.randint(0, 24, (12, 6), generator=torch.Generator().manual_seed(0))


def llama(seed=0):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"vocab_size": 24, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    config = LlamaConfig(
        **sizes, num_attention_heads=2, attention_dropout=0.3, tie_word_embeddings=True
    )
    return LlamaForCausalLM(config)


def with_adapter(model, name="default"):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return get_peft_model(model, config, adapter_name=name)


def train(model, folder, resume=None):
    """Six updates, with a checkpoint after four, in the middle of the second epoch."""
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        str(folder),
        max_steps=6,
        save_steps=4,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        weight_decay=0.1,
        use_cpu=True,
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def outcome(trainer):
    return anatomy([dict(trainer.model.state_dict()), trainer.optimizer.state_dict()["state"]])


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def round_trip(folder, tmp_path, **options):
    return convert(convert(folder, tmp_path / "middle.ckptfmt"), tmp_path / "back", HF, **options)


def assert_same_folder(actual, expected):
    assert names_in(actual) == names_in(expected)
    for name in names_in(expected):
        if name.endswith(".safetensors"):
            a, b = (
                sorted(safetensors.torch.load_file(f / name).items()) for f in (actual, expected)
            )
        elif name.endswith((".pt", ".pth", ".bin", ".pkl")):
            a, b = (torch.load(f / name, weights_only=False) for f in (actual, expected))
            a, b = (a.to_dict(), b.to_dict()) if name == "training_args.bin" else (a, b)
        else:
            a, b = ((f / name).read_bytes() for f in (actual, expected))
        assert anatomy(a) == anatomy(b), name


def assert_loads_as(folder, model):
    loaded, info = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert anatomy(dict(loaded.state_dict())) == anatomy(dict(model.state_dict()))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return train(llama(), tmp_path_factory.mktemp("trainer"))


@pytest.fixture
def midway(trainer, tmp_path):
    return shutil.copytree(f"{trainer.args.output_dir}/checkpoint-4", tmp_path / "checkpoint-4")


@pytest.fixture
def pickled_shards(tmp_path):
    """As transformers wrote them before version 5, with the tied head."""
    from huggingface_hub import save_torch_state_dict

    folder, model = tmp_path / "shards", llama()
    model.config.save_pretrained(folder)
    save_torch_state_dict(model.state_dict(), folder, max_shard_size=1000, safe_serialization=False)
    return folder


def order_of(trainer):
    names = {parameter: name for name, parameter in trainer.model.named_parameters()}
    return [names[p] for group in trainer.optimizer.param_groups for p in group["params"]]


def test_what_a_trainer_folder_holds(midway):
    checkpoint = ckptfmt.load(midway)
    expected = safetensors.torch.load_file(midway / "model.safetensors")
    assert {n: t.tobytes() for n, t in checkpoint.weights.items()} == {
        name: tensor.numpy().tobytes() for name, tensor in expected.items()
    }
    optimizer = checkpoint.optimizers["main"]
    assert (checkpoint.step, checkpoint.epoch) == (4, 1)
    assert (optimizer.algorithm, optimizer.step, optimizer.binding) == ("adamw", 4, "unbound")
    for position, slots in torch.load(midway / "optimizer.pt")["state"].items():
        for slot, value in slots.items():
            assert optimizer.slots[f"#{position}"][slot].tobytes() == value.numpy().tobytes()
    assert checkpoint.state["scheduler.pt"]["last_epoch"] == 4
    assert notes_on(midway) == ""


@pytest.mark.parametrize("bound", [False, True], ids=["unbound", "bound"])
def test_trainer_resumes_bit_for_bit(trainer, midway, tmp_path, bound):
    assume = {"order": trainer.model} if bound else None
    native = convert(midway, tmp_path / "native", assume=assume)
    back = convert(native, tmp_path / "back", HF)
    assert_same_folder(back, midway)
    actual = outcome(train(llama(1), tmp_path / "ours", back))
    assert actual == outcome(train(llama(2), tmp_path / "theirs", midway)) == outcome(trainer)
    optimizer = ckptfmt.load(back).optimizers["main"]
    assert optimizer.parameters == (order_of(trainer) if bound else [f"#{n}" for n in range(11)])


@pytest.mark.parametrize("name", ["default", "named"])
def test_an_adapter_resumes_and_is_published(tmp_path, name):
    from peft import PeftModel

    trainer = train(with_adapter(llama(), name), tmp_path / "run")
    midway = tmp_path / "run" / "checkpoint-4"
    back = round_trip(midway, tmp_path)
    assert_same_folder(back, midway)
    resumed = (train(with_adapter(llama(), name), tmp_path / "more", f) for f in (back, midway))
    assert outcome(next(resumed)) == outcome(next(resumed))
    public = convert(tmp_path / "run" / "checkpoint-6", tmp_path / "public", weights_only=True)
    inner = "" if name == "default" else f"{name}/"
    assert names_in(public) == [f"{inner}adapter_config.json", f"{inner}adapter_model.safetensors"]
    loaded = PeftModel.from_pretrained(llama(), public / inner, adapter_name=name)
    assert anatomy(dict(loaded.state_dict())) == anatomy(dict(trainer.model.state_dict()))
    with pytest.raises(UsageError, match="adapter from shards"):
        convert(public, tmp_path / "shards", HF, max_shard_size=70)


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
def test_accelerate_resumes_two_models_bit_for_bit(tmp_path, safe):
    from accelerate import Accelerator

    def loop(seed, load=None, store=None):
        torch.manual_seed(seed)
        accelerator = Accelerator(cpu=True)
        models = [torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)]
        optimizers = [
            torch.optim.Adam([models[0].bias, models[0].weight], 0.1),
            torch.optim.SGD(models[1].named_parameters(), 0.1, momentum=0.9),
        ]
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizers[0], [1, 4])
        first, second, *steppers = accelerator.prepare(*models, *optimizers, scheduler)
        accelerator.register_for_checkpointing(extra := torch.nn.BatchNorm1d(4))
        if load:
            accelerator.load_state(load)
        for _ in range(3):
            accelerator.backward(second(extra(first(torch.randn(5, 3)))).square().sum())
            for stepper in steppers:
                stepper.step()
            first.zero_grad(), second.zero_grad()
        if store:
            accelerator.save_state(store, safe_serialization=safe)
        return anatomy([part.state_dict() for part in (*models, *optimizers, extra)])

    loop(0, store=(folder := tmp_path / "state"))
    checkpoint = ckptfmt.load(folder)
    assert sorted(checkpoint.weights) == ["bias", "model_1.bias", "model_1.weight", "weight"]
    assert {
        name: (optimizer.binding, optimizer.parameters)
        for name, optimizer in checkpoint.optimizers.items()
    } == {
        "optimizer": ("inferred", ["bias", "weight"]),
        "optimizer_1": ("recorded", ["model_1.weight", "model_1.bias"]),
    }
    assert checkpoint.step == 3
    back = round_trip(folder, tmp_path)
    assert_same_folder(back, folder)
    assert loop(1, load=back) == loop(2, load=folder)


def test_sorted_keys_are_never_taken_for_module_order(tmp_path):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in ("b", "a")})
    optimizer = torch.optim.Adam([model["b"].weight, model["a"].weight])
    model["a"](model["b"](torch.ones(2))).sum().backward()
    optimizer.step()
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.bin")
    assert ckptfmt.load(tmp_path).optimizers["main"].binding == "unbound"


@pytest.mark.parametrize("way", ["--to", "by default", "from native"])
def test_weights_only_gives_a_folder_for_from_pretrained(trainer, tmp_path, run, way):
    source = f"{trainer.args.output_dir}/checkpoint-6"
    source = convert(source, tmp_path / "native") if way == "from native" else source
    to = [] if way == "by default" else ["--to", HF]
    result = run("convert", source, out := tmp_path / "out", "--weights-only", "--json", *to)
    assert "state 'training_args.bin'" in json.loads(result.stdout)["dropped"]
    assert names_in(out) == ["config.json", "generation_config.json", "model.safetensors"]
    assert_loads_as(out, trainer.model)


def test_a_suffix_still_chooses_a_file(midway, tmp_path):
    assert not ckptfmt.load(convert(midway, tmp_path / "a.ckptfmt", weights_only=True)).state
    assert convert(midway, tmp_path / "b").is_file()


def test_publishing_keeps_the_tokenizer_and_no_path(midway, tmp_path):
    config = json.loads((midway / "config.json").read_text())
    paths = {"_name_or_path": "/home/someone/base", "inner": {"_name_or_path": "../someone"}}
    (midway / "config.json").write_text(json.dumps(config | paths))
    (midway / "tokenizer.json").write_bytes(b'{ "a":1}\r\n')
    (midway / "launch_config.json").write_text('"/home/someone"')
    report = ckptfmt.convert(midway, out := tmp_path / "out", weights_only=True)
    assert "the private paths in state 'config.json'" in report.dropped
    assert (out / "tokenizer.json").read_bytes() == b'{ "a":1}\r\n'
    assert not [path for path in out.iterdir() if b"someone" in path.read_bytes()]


def test_safetensors_shards_come_back(tmp_path):
    (model := llama()).save_pretrained(folder := tmp_path / "shards", max_shard_size=1000)
    back = round_trip(folder, tmp_path)
    assert_same_folder(back, folder)
    assert_loads_as(back, model)
    assert_loads_as(convert(folder, tmp_path / "one", HF, max_shard_size=10**6), model)
    assert "model.safetensors" in names_in(tmp_path / "one")


def test_pickled_shards_come_back(pickled_shards, tmp_path):
    back = round_trip(pickled_shards, tmp_path)
    assert names_in(back) == names_in(pickled_shards)
    assert_loads_as(back, llama())
    by_index = ckptfmt.load(pickled_shards / "pytorch_model.bin.index.json")
    assert by_index.weights.keys() == ckptfmt.load(back).weights.keys()
    public = convert(pickled_shards, tmp_path / "public", weights_only=True)
    assert names_in(public) == ["config.json", "model.safetensors"]


def test_a_tied_head_is_left_out_only_where_the_config_ties_it_again(tmp_path):
    (model := llama()).config.save_pretrained(folder := tmp_path / "old")
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    assert_same_folder(round_trip(folder, tmp_path), folder)
    public = convert(folder, tmp_path / "public", weights_only=True)
    assert "lm_head.weight" not in safetensors.torch.load_file(public / "model.safetensors")
    assert_loads_as(public, model)
    (folder / "config.json").write_text("{}")
    convert(folder, public, weights_only=True, max_shard_size=800)
    assert ckptfmt.load(public).aliases == {"lm_head.weight": "model.embed_tokens.weight"}


def test_the_shard_size_is_honoured(trainer, tmp_path):
    source = f"{trainer.args.output_dir}/checkpoint-6"
    out = convert(source, tmp_path / "out", HF, weights_only=True, max_shard_size=800)
    shards = [safetensors.torch.load_file(path) for path in out.glob("model-*-of-*.safetensors")]
    assert 0 < max(sum(tensor.nbytes for tensor in shard.values()) for shard in shards) <= 800
    assert_loads_as(out, trainer.model)


def test_a_reset_keeps_the_folder(trainer, midway, tmp_path):
    final = f"{trainer.args.output_dir}/checkpoint-6"
    ckptfmt.reset(midway, final, out := tmp_path / "out", optimizer="ignore")
    assert names_in(out) == names_in(midway)
    assert_loads_as(out, trainer.model)
    assert anatomy(torch.load(out / "optimizer.pt")) == anatomy(torch.load(midway / "optimizer.pt"))
    order = order_of(trainer)
    target = save(ckptfmt.load(midway).bind(order), tmp_path / "target", HF)
    ckptfmt.reset(target, ckptfmt.load(final).bind(order), target)
    states = (torch.load(f"{folder}/optimizer.pt")["state"] for folder in (target, final))
    assert anatomy(next(states)) == anatomy(next(states))
    assert json.loads((target / "trainer_state.json").read_text())["global_step"] == 6


STOCK = Global("transformers.training_args", "TrainingArguments")


@pytest.mark.parametrize(
    "arguments",
    [
        Record(Global("mine", "Arguments"), new=True, state={}),
        Record(STOCK, ("folder",)),
        Record(STOCK, new=True, state={"hook": Record(Global("builtins", "print"))}),
        Record(STOCK, new=True, state={"hook": Global("builtins", "print")}),
    ],
    ids=["subclass", "constructor", "call", "function"],
)
def test_only_the_stock_training_arguments_need_no_trust(midway, tmp_path, arguments):
    checkpoint = ckptfmt.load(midway)
    state = {**checkpoint.state, "training_args.bin": arguments}
    native = save(replace(checkpoint, state=state), tmp_path / "native")
    with pytest.raises(RefusedError, match="(?s)training_args.bin.*trust_records=True"):
        convert(native, tmp_path / "out", HF)
    report = ckptfmt.convert(native, tmp_path / "out", format=HF, allow_loss=True)
    assert "training_args.bin" in report.dropped[0]
    assert {*names_in(midway)} - {*names_in(tmp_path / "out")} == {"training_args.bin"}
    assert names_in(convert(native, tmp_path / "out", HF, trust_records=True)) == names_in(midway)


def test_a_pickled_object_in_another_file_needs_trust_and_stays_an_object(midway, tmp_path):
    torch.save({"average": (layer := torch.nn.Linear(2, 2))}, midway / "custom_checkpoint_0.pkl")
    with pytest.raises(RefusedError, match="(?s)custom_checkpoint_0.pkl.*trust_records=True"):
        round_trip(midway, tmp_path)
    back = round_trip(midway, tmp_path, trust_records=True)
    actual = torch.load(back / "custom_checkpoint_0.pkl", weights_only=False)["average"]
    assert anatomy(actual.state_dict()) == anatomy(layer.state_dict())


def test_what_is_passed_over_is_reported(midway, tmp_path):
    torch.save({"stale": torch.ones(1)}, midway / "pytorch_model.bin")
    shutil.copytree(shutil.copytree(midway, tmp_path / "copy"), midway / "checkpoint-2")
    (midway / "pooling").mkdir()
    for name in ("config.json", "weights.h5"):
        (midway / "pooling" / name).write_text("{}")
    notes = notes_on(midway)
    assert all(
        f"'{n}'" in notes for n in ("pytorch_model.bin", "checkpoint-2", "pooling/weights.h5")
    )
    assert "pooling/config.json" in names_in(round_trip(midway, tmp_path))


def test_the_scaler_and_each_ranks_generators_come_back(midway, tmp_path):
    generators = torch.load(midway / "rng_state.pth", weights_only=False)
    (midway / "rng_state.pth").unlink()
    for rank in range(2):
        cuda = torch.Generator().manual_seed(rank).get_state()
        torch.save(generators | {"cuda": [cuda]}, midway / f"rng_state_{rank}.pth")
    torch.save(torch.amp.GradScaler("cpu", 512.0).state_dict(), midway / "scaler.pt")
    assert ckptfmt.load(midway).state["scaler.pt"]["scale"] == 512
    assert_same_folder(round_trip(midway, tmp_path), midway)


def test_no_framework_is_imported(midway, tmp_path):
    script = """
import sys, ckptfmt
sys.modules.update(dict.fromkeys(["torch", "transformers", "accelerate", "peft"]))
ckptfmt.convert(sys.argv[1], sys.argv[2], format="huggingface")
"""
    subprocess.run([sys.executable, "-c", script, midway, tmp_path / "out"], check=True)
    assert_same_folder(tmp_path / "out", midway)


def test_a_whole_checkpoint_is_not_taken_for_a_folders_weights(tmp_path):
    save(training_checkpoint(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(CheckpointError, match="name that file"):
        ckptfmt.load(tmp_path)


def test_a_checkpoint_from_elsewhere(tmp_path):
    checkpoint = training_checkpoint()
    with pytest.raises(RefusedError, match="(?s)state 'rng'.*state 'scheduler'"):
        save(checkpoint, tmp_path / "out", HF)
    out = save(replace(checkpoint, state={}), tmp_path / "out", HF)
    assert names_in(out) == ["model.safetensors", "optimizer.pt", "trainer_state.json"]
    back = ckptfmt.load(out)
    assert (back.step, back.epoch, back.aliases) == (7, 2, checkpoint.aliases)
    assert back.optimizers["main"].parameters == checkpoint.optimizers["main"].parameters


@pytest.mark.parametrize("name", ["../config.json", "/config.json", "model.pkl", "a.index.json"])
def test_state_cannot_become_just_any_file(tmp_path, name):
    state = {name: ckptfmt.Tensor(np.zeros(2, np.uint8))}
    with pytest.raises(CheckpointError, match="not the name of a file|would lose"):
        save(Checkpoint(weights={"w": np.ones(1)}, state=state), tmp_path / "out", HF)
    assert not list(tmp_path.iterdir())


def test_damage_raises_only_our_errors(midway, pickled_shards):
    random, refused = np.random.default_rng(0), 0
    for path in sorted([*midway.iterdir(), *pickled_shards.glob("*.json")]):
        whole = path.read_bytes()
        for at in random.integers(0, len(whole), 6):
            flipped = whole[:at] + bytes([whole[at] ^ 1 << random.integers(8)]) + whole[at + 1 :]
            for damaged in (whole[:at], flipped):
                path.write_bytes(damaged)
                try:
                    read_all(path.parent).close()
                except CheckpointError:
                    refused += 1
        path.write_bytes(whole)
    assert refused > 40
