"""A merged adapter, judged by PEFT's merge_and_unload and by the model that was trained."""

import copy
import json
import os
import tracemalloc
from collections import OrderedDict
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from torch import nn

import ckptfmt
import ckptfmt.torch
from ckptfmt._cli.commands import cli

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*rank_pattern")

TOKENS = torch.tensor([[1, 5, 9, 2]])
SIZES = {"vocab_size": 20, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 12}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def llama(*, tied=False, layers=2, **changes):
    sizes = SIZES | changes
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, tie_word_embeddings=tied)
    return transformers.LlamaForCausalLM(config)


def tied_llama():
    return llama(tied=True)


def biased_llama():
    return llama(attention_bias=True)


def gpt2(*, tied=True):
    config = transformers.GPT2Config(
        n_layer=2, n_head=1, n_embd=8, n_positions=8, vocab_size=20, tie_word_embeddings=tied
    )
    return transformers.GPT2LMHeadModel(config)


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, num_hidden_layers=1))


def t5():
    config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    return transformers.T5ForConditionalGeneration(config)


def trained(model, config=None, **settings):
    """Adapt a copy of a model, move all that is trainable, and save the adapter."""
    config = config or peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | settings)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) / 5)
    adapted.save_pretrained("adapter")
    return adapted


def assert_merges(adapted, model_class):
    """Hold the merge of "base" and "adapter" to the adapted model, and to PEFT's merge."""
    ckptfmt.convert("base", "merged", adapter="adapter", weights_only=True)
    loaded, info = model_class.from_pretrained("merged", output_loading_info=True)
    assert not info["missing_keys"]
    torch.testing.assert_close(loaded(TOKENS)[0], adapted(input_ids=TOKENS)[0])
    torch.testing.assert_close(loaded.state_dict(), adapted.merge_and_unload().state_dict())
    return loaded


def edit_config(**changes):
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_refused(words, error=ckptfmt.RefusedError):
    with pytest.raises(error, match=words):
        ckptfmt.convert("base", "merged", adapter="adapter", weights_only=True)
    assert not Path("merged").exists()


Q = {"target_modules": ["q_proj"]}
PATTERNS = {
    "target_modules": "all-linear",
    "rank_pattern": {"v_proj": 4, r"layers\.1\..*up_proj": 3, "proj": 7},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 1, "q_proj": 20},
}
MERGED = {
    "plain": (llama, Q),
    "rslora and patterns": (llama, PATTERNS | {"use_rslora": True}),
    "patterns": (llama, PATTERNS),
    "some layers": (llama, Q | {"layers_to_transform": [1]}),
    "excluded": (llama, Q | {"exclude_modules": ["0.self_attn.q_proj"]}),
    "a regular expression": (llama, {"target_modules": r".*\.1\..*[qv]_proj"}),
    "embedding and head": (llama, {"target_modules": ["embed_tokens", "lm_head"]}),
    "biases": (biased_llama, Q | {"bias": "all", "lora_bias": True}),
    "orthogonal": (llama, Q | {"init_lora_weights": "orthogonal"}),
    "saved norms": (tied_llama, Q | {"modules_to_save": ["input_layernorm"]}),
    "saved head with a tied bias": (bert, {"modules_to_save": ["cls"]}),
    "saved head": (tied_llama, Q | {"modules_to_save": ["lm_head"]}),
    "saved embedding": (tied_llama, Q | {"modules_to_save": ["embed_tokens"]}),
    "both saved": (tied_llama, Q | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "saved and still tied": (
        tied_llama,
        Q | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "fan_in_fan_out": (gpt2, {"target_modules": ["c_attn", "c_proj"]}),
    "square Conv1D, then Linear": (
        lambda: gpt2(tied=False),
        {"target_modules": ["attn.c_proj", "lm_head"]},
    ),
    "bert": (bert, {"target_modules": ["query", "dense"], "bias": "lora_only"}),
    "tied biases": (bert, {"target_modules": ["query"], "bias": "all"}),
    "all biases and a copy": (
        bert,
        {"target_modules": ["query"], "bias": "all", "modules_to_save": ["transform"]},
    ),
}


@pytest.mark.parametrize(("build", "settings"), MERGED.values(), ids=MERGED)
def test_the_merge_is_pefts(build, settings):
    model = build()
    model.save_pretrained("base")
    adapted = trained(model, **settings)
    loaded = assert_merges(adapted, type(model))
    is_tied = loaded.get_input_embeddings().weight is loaded.get_output_embeddings().weight
    assert loaded.config.tie_word_embeddings == is_tied


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_half_precision_is_rounded_as_peft_does(dtype):
    model = llama().bfloat16()
    model.save_pretrained("base")
    trained(model, target_modules=["q_proj", "embed_tokens"], r=1)
    ckptfmt.convert("base", "merged", adapter="adapter", weights_only=True, dtype=dtype)
    base = type(model).from_pretrained("base", dtype=dtype or "bfloat16")
    expected = peft.PeftModel.from_pretrained(base, "adapter").merge_and_unload().state_dict()
    torch.testing.assert_close(load_file("merged/model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_reach_the_config_and_the_tokenizer(tied):
    model = llama(tied=tied)
    model.save_pretrained("base")
    Path("base/tokenizer.json").write_text("{}")
    Path("base/chat_template.jinja").write_text("old")
    model.resize_token_embeddings(24, mean_resizing=False)
    adapted = trained(model, **Q)
    adapted.save_pretrained("adapter", save_embedding_layers=True)
    Path("adapter/tokenizer.json").write_text('{"added_tokens": []}')
    assert assert_merges(adapted, type(model)).config.vocab_size == 24
    assert "added_tokens" in Path("merged/tokenizer.json").read_text()
    assert not Path("merged/chat_template.jinja").exists()


def test_an_adapter_that_has_its_bases_embedding_tells_another_base():
    model = llama()
    model.save_pretrained("base")
    trained(model.bfloat16(), target_modules=["q_proj", "embed_tokens"])
    ckptfmt.convert("base", "right", adapter="adapter", weights_only=True)
    llama().save_pretrained("base")
    assert_refused("embed_tokens.weight', with other values")


def test_a_new_head_brings_its_class_and_labels():
    gpt2().transformer.save_pretrained("base")  # Its names lack "transformer.", as on the Hub.
    model = transformers.GPT2ForSequenceClassification.from_pretrained("base", num_labels=3)
    loaded = assert_merges(trained(model, task_type="SEQ_CLS"), type(model))
    assert loaded.config.architectures == ["GPT2ForSequenceClassification"]


def test_an_adapter_of_the_backbone_goes_into_the_whole_model():
    model = bert()
    model.save_pretrained("base")
    backbone = trained(model.bert, target_modules=["query"]).merge_and_unload()
    ckptfmt.convert("base", "merged", adapter="adapter", weights_only=True)
    loaded = type(model).from_pretrained("merged")
    torch.testing.assert_close(loaded.bert.state_dict(), backbone.state_dict())


def test_a_model_whose_parts_move_on_loading():
    vision = transformers.CLIPVisionConfig(
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        image_size=32,
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=llama().config, image_token_index=19
    )
    model = transformers.LlavaForConditionalGeneration(config)
    model.save_pretrained("base")
    assert_merges(trained(model, **Q), type(model))


def test_a_model_whose_layers_are_renamed_on_loading():
    config = transformers.ViTConfig(**SIZES, num_hidden_layers=2, image_size=4, patch_size=2)
    model = transformers.ViTForImageClassification(config)
    model.save_pretrained("base")
    adapted = trained(model, target_modules="all-linear", modules_to_save=["classifier"])
    ckptfmt.convert("base", "merged", adapter="adapter")
    loaded = type(model).from_pretrained("merged")
    torch.testing.assert_close(loaded.state_dict(), adapted.merge_and_unload().state_dict())


def layers():
    return nn.Sequential(
        OrderedDict(
            line=nn.Conv1d(3, 4, 3),
            plane=nn.Conv2d(3, 4, (3, 2)),
            point=nn.Conv2d(4, 4, 1),
            volume=nn.Conv3d(2, 3, 2),
            attention=nn.MultiheadAttention(4, 2),
            table=nn.Embedding(4, 4),
            square=nn.Linear(4, 4),
            grouped=nn.Conv2d(4, 4, 3, groups=2),
        )
    )


@pytest.fixture
def expected():
    """Save a plain module and an adapter for it, and return PEFT's merge."""
    model = layers()
    torch.save(model.state_dict(), "base.pt")
    names = [name for name, _ in model.named_children() if name != "grouped"]
    adapted = trained(model, target_modules=names, alpha_pattern={"attention": 1})
    return adapted.merge_and_unload().state_dict()


def test_restore_reset_and_the_commands_merge_every_kind_of_layer(expected):
    restored, in_place = layers(), layers()
    ckptfmt.torch.restore("base.pt", restored, adapter="adapter")
    torch.testing.assert_close(restored.state_dict(), expected)
    ckptfmt.reset_weights(in_place, "base.pt", adapter=Path("adapter/adapter_model.safetensors"))
    torch.testing.assert_close(in_place.state_dict(), expected)
    for command in ("convert base.pt out.pt", "reset base.pt base.pt -o out.pt"):
        result = CliRunner().invoke(cli, [*command.split(), "--adapter", "adapter"])
        assert result.exit_code == 0, result.output
        torch.testing.assert_close(torch.load("out.pt"), expected)
        Path("out.pt").unlink()


@pytest.mark.parametrize("name", ["whole.ckptfmt", "published.safetensors"])
def test_a_converted_adapter_merges(expected, name):
    ckptfmt.convert("adapter", name, weights_only=name.startswith("published"))
    model = layers()
    with ckptfmt.load(name) as adapter:
        ckptfmt.torch.restore("base.pt", model, adapter=adapter)
    torch.testing.assert_close(model.state_dict(), expected)


def test_settings_in_diffusers_header(expected):
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    header = json.dumps({f"unet.{key}": value for key, value in config.items()})
    tensors = load_file("adapter/adapter_model.safetensors")
    tensors = {name.replace("base_model.model", "unet"): value for name, value in tensors.items()}
    save_file(tensors, "lora.safetensors", {"lora_adapter_metadata": header})
    ckptfmt.convert("base.pt", "out.pt", adapter="lora.safetensors")
    torch.testing.assert_close(torch.load("out.pt"), expected)
    save_file(tensors, "bare.safetensors")
    with pytest.raises(ckptfmt.RefusedError, match="scale is unknown"):
        ckptfmt.convert("base.pt", "out.pt", adapter="bare.safetensors")


def test_jax_takes_an_adapter(expected):
    import ckptfmt.jax

    template = {name: np.zeros(value.shape, np.float32) for name, value in expected.items()}
    restored = ckptfmt.jax.restore("base.pt", template, adapter="adapter").model
    np.testing.assert_allclose(restored["plane.weight"], expected["plane.weight"], atol=1e-6)


def test_keras_takes_an_adapter(expected):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    import ckptfmt.keras

    model = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(4, 4)])
    [name] = ckptfmt.keras.capture(model).weights
    options = {"map": {"table.weight": name}, "extra": "ignore"}
    ckptfmt.keras.restore("base.pt", model, adapter="adapter", **options)
    np.testing.assert_allclose(model.get_weights()[0], expected["table.weight"], atol=1e-6)


def test_a_part_of_a_model_is_not_taken_for_another():
    header = json.dumps({"r": 1})
    factors = {
        "text_model.0.lora_A.weight": torch.ones(1, 2),
        "text_model.0.lora_B.weight": torch.ones(2, 1),
    }
    save_file(factors, "adapter", {"lora_adapter_metadata": header})
    save_file({"vision_model.0.weight": torch.ones(2, 2)}, "base")
    assert_refused("another base")


def test_an_object_called_adapter_is_still_restored():
    saved, live = nn.Linear(2, 2), nn.Linear(2, 2)
    ckptfmt.torch.save("run.ckptfmt", nn.Linear(1, 1), adapter=saved)
    ckptfmt.torch.restore("run.ckptfmt", nn.Linear(1, 1), adapter=live)
    assert torch.equal(live.weight, saved.weight)


def test_the_bases_optimizer_is_not_carried(expected):
    model = layers()
    model.load_state_dict(torch.load("base.pt"))
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).mul(0).backward()
    optimizer.step()
    with ckptfmt.Manager("run") as manager:
        ckptfmt.torch.save(manager, model, optimizer)
        with pytest.raises(ckptfmt.RefusedError):
            ckptfmt.torch.resume(manager, model, optimizer, adapter="adapter")
        ckptfmt.torch.resume(manager, model, adapter="adapter")
    torch.testing.assert_close(model.state_dict(), expected)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
    with pytest.raises(ckptfmt.RefusedError, match="weights_only"):
        ckptfmt.convert("run.pt", "out.pt", adapter="adapter")
    assert ckptfmt.convert("run.pt", "out.pt", adapter="adapter", allow_loss=True).slots == 0
    with pytest.raises(ckptfmt.UsageError, match="ema"):
        ckptfmt.convert("run.pt", "out.pt", adapter="adapter", ema=True)


@pytest.mark.parametrize("fan_in_fan_out", [False, True])
def test_a_large_weight_streams(fan_in_fan_out):
    shape = (6001, 3001)  # Its rows straddle the chunks.
    ckptfmt.save(ckptfmt.Checkpoint(weights={"0.weight": np.ones(shape, "f4")}), "base.ckptfmt")
    outputs, inputs = shape[::-1] if fan_in_fan_out else shape
    a, b = torch.randn(2, inputs), torch.randn(outputs, 2)
    header = json.dumps({"r": 2, "lora_alpha": 4, "fan_in_fan_out": fan_in_fan_out})
    factors = {"0.lora_A.weight": a, "0.lora_B.weight": b}
    save_file(factors, "lora.safetensors", {"lora_adapter_metadata": header})
    tracemalloc.start()
    try:
        ckptfmt.convert("base.ckptfmt", "out.safetensors", adapter="lora.safetensors", fsync=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * shape[0] * shape[1]
    update = (b @ a).T if fan_in_fan_out else b @ a
    assert torch.allclose(load_file("out.safetensors")["0.weight"], 1 + 2 * update, atol=1e-5)


REFUSED = {
    "use_dora": (llama, Q | {"use_dora": True}),
    "pissa": (llama, Q | {"init_lora_weights": "pissa"}),
    "olora": (llama, Q | {"init_lora_weights": "olora"}),
    "trainable_token_indices": (llama, Q | {"trainable_token_indices": [1]}),
    "layer_replication": (llama, Q | {"layer_replication": [(0, 2), (1, 2)]}),
    "target_parameters": (llama, {"target_modules": [], "target_parameters": ["q_proj.weight"]}),
    "IA3": (llama, {"config": peft.IA3Config()}),
    "lora_bias": (llama, Q | {"lora_bias": True}),
    "embed_tokens.* tied": (tied_llama, {"target_modules": ["embed_tokens"]}),
    "lm_head.* tied": (gpt2, {"target_modules": ["lm_head"]}),
    "word_embeddings.* tied": (bert, {"target_modules": ["word_embeddings"]}),
    "tied in a t5": (t5, {"target_modules": ["q"], "modules_to_save": ["lm_head"]}),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_is_not_handled_is_refused_by_name(words):
    build, settings = REFUSED[words]
    model = build()
    model.save_pretrained("base")
    trained(model, **settings)
    assert_refused(words)


@pytest.mark.parametrize("changes", [{"layers": 1}, {"layers": 3}, {"hidden_size": 12}])
def test_another_base_is_refused(changes):
    trained(llama(), **Q)
    llama(**changes).save_pretrained("base")
    assert_refused("another base")


def test_a_quantized_base_is_refused():
    model = llama()
    trained(model, **Q)
    name = "model.layers.0.self_attn.q_proj.weight"
    weights = model.state_dict() | {name: torch.zeros(8, 8, dtype=torch.float8_e4m3fn)}
    for scales in ({}, {f"{name}_scale": torch.ones(1)}):
        save_file(weights | scales, "base")
        assert_refused("quantized")


def test_a_grouped_convolution_is_refused():
    torch.save(layers().state_dict(), "base")
    trained(layers(), target_modules=["grouped"])
    assert_refused("grouped convolution")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_future": True}, "use_future"),
        ({"r": 3}, "rank 3"),
        ({"lora_alpha": "6"}, "lora_alpha"),
        ({"alpha_pattern": {"q_proj": float("nan")}}, "finite"),
        ({"alpha_pattern": {"[": 1}}, "broken pattern"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "too long"),
    ],
)
def test_a_bad_config_is_refused(changes, words):
    model = llama()
    model.save_pretrained("base")
    trained(model, **Q)
    edit_config(**changes)
    assert_refused(words, ckptfmt.CheckpointError)
