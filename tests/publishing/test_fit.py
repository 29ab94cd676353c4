"""A published folder has the weights that its config calls for, judged by from_pretrained."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ckptfmt
from ckptfmt.rules import AddPrefix, Drop, Move, Select, Slice, StripPrefix

TOKENS = torch.tensor([[1, 5, 9, 2]])
SIZES = {
    "vocab_size": 20,
    "hidden_size": 8,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def saved_llama(rename=lambda name: name, extra=(), *, tied=False):
    """Save a model with every name of its state dict, less those that `rename` makes None."""
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=tied)
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained("source")
    weights = {rename(name): value.clone() for name, value in model.state_dict().items()}
    weights.pop(None, None)
    weights |= {name: torch.ones(2) for name in extra}
    save_file(weights, "source/model.safetensors", {"format": "pt"})
    return model


def edit(file="source/config.json", **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def publish(*rules, **options):
    return ckptfmt.convert("source", "out", weights_only=True, rules=list(rules), **options)


def assert_computes(model):
    loaded, info = type(model).from_pretrained("out", output_loading_info=True)
    assert not info["missing_keys"]
    assert torch.equal(loaded(TOKENS)[0], model(TOKENS)[0])
    assert ckptfmt.validate("out", strict=True).ok


def errors():
    return [item.id for item in ckptfmt.validate("source").findings if item.severity == "error"]


@pytest.mark.parametrize(
    "rules",
    [
        [Drop("lm_head.weight")],
        [Drop("model.embed_tokens.weight")],
        [Drop("model.norm.weight")],
        [Drop("model.layers.0.*")],
        [Select("model.*")],
        [Select("model.*"), StripPrefix("model")],
        [AddPrefix("net")],
        [AddPrefix("model")],
        [StripPrefix("model.layers")],
        [Move("*.q_proj.weight", "*.query.weight")],
    ],
)
def test_rules_that_lose_a_weight_are_refused_beside_a_config(rules):
    saved_llama()
    with pytest.raises(ckptfmt.RefusedError, match="config.json calls for"):
        publish(*rules)
    assert not Path("out").exists()
    ckptfmt.convert("source", "part.safetensors", weights_only=True, rules=rules)
    assert any("in order to load" in line for line in publish(*rules, allow_loss=True).dropped)


REPAIRS = {
    "compiled": ({"rename": "_orig_mod.{}".format}, [StripPrefix("_orig_mod")]),
    "compiled, with no rule": ({"rename": "_orig_mod.{}".format}, []),
    "parallel, with no rule": ({"rename": "module.{}".format}, []),
    "in a Lightning module": ({"rename": "model.{}".format}, [StripPrefix("model")]),
    "beside a teacher": (
        {"rename": "student.{}".format, "extra": ["teacher.bias"]},
        [Select("student.*"), StripPrefix("student")],
    ),
    "the backbone's prefix": ({}, [StripPrefix("model")]),
    "a tied copy": ({"tied": True}, [Drop("lm_head.weight")]),
    "a buffer": ({"extra": ["model.layers.0.rotary_emb.inv_freq"]}, [Drop("*.inv_freq")]),
    "a value head": ({"extra": ["v_head.summary.bias"]}, [Drop("v_head.*")]),
}


@pytest.mark.parametrize(("source", "rules"), REPAIRS.values(), ids=REPAIRS)
def test_repairs_are_published(source, rules):
    model = saved_llama(**source)
    publish(*rules)
    assert_computes(model)


def test_a_config_that_was_changed_to_fit_is_taken():
    model = saved_llama()
    edit(num_hidden_layers=1, architectures=["LlamaModel"])
    publish(Drop(["model.layers.1.*", "lm_head.weight"]))
    del model.model.layers[1]
    assert_computes(model.model)


def test_a_config_with_fewer_labels_is_taken():
    config = transformers.BertConfig(**SIZES, num_labels=7)
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained("source")
    edit(id2label=dict(enumerate("abcde")), label2id=None)
    publish(Move("classifier.*", steps=[Slice(stop=5)]))
    loaded = type(model).from_pretrained("out")
    torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits[:, :5])


def test_an_adapter_keeps_its_prefix_and_may_be_given_it():
    peft.get_peft_model(saved_llama(), peft.LoraConfig(r=2)).save_pretrained("adapter")
    stripping = {"weights_only": True, "rules": [StripPrefix("base_model.model")]}
    with pytest.raises(ckptfmt.RefusedError, match="adapter_config.json calls for"):
        ckptfmt.convert("adapter", "bare", **stripping)
    ckptfmt.convert("adapter", "bare", **stripping, allow_loss=True)
    ckptfmt.convert("bare", "out", weights_only=True, rules=[AddPrefix("base_model.model")])
    written, expected = (load_file(f"{x}/adapter_model.safetensors") for x in ("out", "adapter"))
    torch.testing.assert_close(written, expected)


HOLLOW = {
    "PEFT's layers": lambda name: name.replace("q_proj", "q_proj.base_layer"),
    "has 2 layers": lambda name: None if ".1." in name else name,
    "no final norm": lambda name: None if name == "model.norm.weight" else name,
    "untied head": lambda name: None if "lm_head" in name else name,
}


@pytest.mark.parametrize("words", HOLLOW)
@pytest.mark.parametrize("output", ["out", "out.safetensors"])
def test_a_hollow_source_fails_validation_and_is_refused(words, output):
    saved_llama(HOLLOW[words])
    assert errors() == ["hollow"]
    with pytest.raises(ckptfmt.RefusedError, match=words):
        ckptfmt.convert("source", output, weights_only=True)


def test_a_config_may_count_the_passes_through_its_layers():
    saved_llama()
    edit(num_hidden_layers=8, H_cycles=4)
    assert errors() == []


def test_a_model_whose_layers_end_in_a_norm_needs_no_final_one():
    config = transformers.OpenAIGPTConfig(vocab_size=20, n_embd=8, n_layer=1, n_head=1)
    transformers.OpenAIGPTLMHeadModel(config).save_pretrained("source")
    assert errors() == []


def test_wrapped_names_fail_validation():
    saved_llama(lambda name: name.replace("layers.0.", "layers.0._orig_mod."))
    assert errors() == ["hollow"]


def test_a_pipeline_needs_the_weights_of_each_model_that_it_lists():
    for part in ("unet", "vae", "text_encoder"):
        Path("source", part).mkdir(parents=True)
        Path("source", part, "config.json").write_text('{"_class_name": "Net"}')
        if part != "vae":
            save_file({"w": torch.ones(2)}, f"source/{part}/diffusion_pytorch_model.safetensors")
    index = {part: ["diffusers", "Net"] for part in ("unet", "vae", "text_encoder")}
    Path("source/model_index.json").write_text(json.dumps(index))
    assert errors() == ["hollow"]
    with pytest.raises(ckptfmt.RefusedError, match="'vae' has a config and no weights"):
        publish()
    edit("source/model_index.json", vae=[None, None])
    with pytest.raises(ckptfmt.RefusedError, match="'unet' has a config and no weights"):
        publish(Drop("unet.*"))
    assert publish().weights == 2
