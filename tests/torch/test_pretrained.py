"""A folder published from a live model, judged by from_pretrained."""

import copy
import json
import os
from pathlib import Path

import peft
import pytest
import schedulefree
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import ckptfmt
import ckptfmt.torch

TOKENS = torch.tensor([[1, 5, 9, 2]])
SIZES = {
    "hidden_size": 8,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def publish(model, *arguments, **options):
    ckptfmt.torch.save("out", model, *arguments, format="huggingface", weights_only=True, **options)


def llama():
    config = transformers.LlamaConfig(**SIZES, vocab_size=20, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).eval()


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, vocab_size=20)).eval()


def mixtral():
    config = transformers.MixtralConfig(
        **SIZES, vocab_size=20, num_key_value_heads=2, num_local_experts=2
    )
    return transformers.MixtralForCausalLM(config).eval()


@pytest.mark.parametrize("build", [llama, bert, mixtral])
def test_the_folder_has_what_save_pretrained_writes(build):
    model = build()
    publish(model, torch.optim.Adam(model.parameters()), step=3)
    assert os.listdir() == ["out"]
    assert torch.equal(type(model).from_pretrained("out")(TOKENS).logits, model(TOKENS).logits)
    model.save_pretrained("expected")
    assert sorted(os.listdir("out")) == sorted(os.listdir("expected"))
    written, expected = (load_file(f"{name}/model.safetensors") for name in ("out", "expected"))
    assert written.keys() == expected.keys()


def test_dtype_shards_and_the_generation_config():
    model = llama()
    model.generation_config.max_new_tokens = 7
    publish(model, dtype=torch.bfloat16, max_shard_size=500)
    loaded = type(model).from_pretrained("out")
    assert Path("out/model.safetensors.index.json").exists()
    assert loaded.generation_config.max_new_tokens == 7
    assert model.dtype == torch.float32
    torch.testing.assert_close(loaded.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)


def test_wrappers_leave_no_trace():
    model = llama()
    expected = model(TOKENS).logits
    model.model.layers[0] = torch.compile(model.model.layers[0])
    publish(nn.DataParallel(torch.compile(model)))
    assert torch.equal(type(model).from_pretrained("out")(TOKENS).logits, expected)


@pytest.mark.parametrize("name", ["default", "french"])
def test_a_peft_model_gives_an_adapter(name):
    llama().save_pretrained("base")
    base = transformers.AutoModelForCausalLM.from_pretrained(os.path.abspath("base"))
    config = peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=["model.norm"])
    model = peft.get_peft_model(base, config, adapter_name=name)
    publish(model)
    assert sorted(os.listdir("out")) == ["adapter_config.json", "adapter_model.safetensors"]
    assert "base_model_name_or_path" not in json.loads(Path("out/adapter_config.json").read_text())
    loaded = peft.PeftModel.from_pretrained(type(base).from_pretrained("base"), "out")
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def test_what_would_not_load_is_refused():
    model = llama()
    with pytest.raises(ckptfmt.RefusedError, match=r"critic\.weight"):
        publish(model, critic=nn.Linear(1, 1))
    optimizer = schedulefree.AdamWScheduleFree(model.parameters())
    optimizer.train()
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    with pytest.raises(ckptfmt.RefusedError, match="train mode"):
        publish(model, optimizer)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), model)
    with pytest.raises(ckptfmt.RefusedError, match="PEFT's layers"):
        publish(model)
    assert os.listdir() == []


def test_a_model_of_diffusers():
    import diffusers

    model = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, latent_channels=1)
    publish(model)
    loaded = diffusers.AutoencoderKL.from_pretrained("out")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_model_with_an_added_adapter_gives_that():
    model = llama()
    model.save_pretrained("base")
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False))
    publish(model)
    ckptfmt.convert("base", "merged", adapter="out")
    merged = type(model).from_pretrained("merged")
    torch.testing.assert_close(merged(TOKENS).logits, model(TOKENS).logits)


def test_the_active_adapter_is_the_one_published():
    llama().save_pretrained("base")
    config = peft.LoraConfig(r=2, init_lora_weights=False)
    model = peft.get_peft_model(transformers.LlamaForCausalLM.from_pretrained("base"), config)
    model.add_adapter("french", peft.LoraConfig(r=4, init_lora_weights=False))
    model.set_adapter("french")
    publish(model)
    assert sorted(os.listdir("out")) == ["adapter_config.json", "adapter_model.safetensors"]
    base = transformers.LlamaForCausalLM.from_pretrained("base")
    loaded = peft.PeftModel.from_pretrained(base, "out")
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    model.base_model.set_adapter(["default", "french"])
    with pytest.raises(ckptfmt.RefusedError, match="2 active"):
        publish(model)


@pytest.mark.parametrize(
    ("change", "remove"),
    [
        (parametrizations.weight_norm, parametrize.remove_parametrizations),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), prune.remove),
    ],
)
def test_a_computed_weight_is_refused_until_it_is_made_plain(change, remove):
    model = llama()
    layer = model.model.layers[0].mlp.up_proj
    change(layer)
    with pytest.raises(ckptfmt.RefusedError, match=r"up_proj\.weight' are computed"):
        publish(model)
    remove(layer, "weight")
    publish(model)
    assert torch.equal(type(model).from_pretrained("out")(TOKENS).logits, model(TOKENS).logits)


def test_a_class_may_parametrize_its_own_weights():
    convolutions = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2]}
    config = transformers.Wav2Vec2Config(**SIZES, **convolutions, num_conv_pos_embedding_groups=2)
    model = transformers.Wav2Vec2Model(config)
    publish(model)
    torch.testing.assert_close(type(model).from_pretrained("out").state_dict(), model.state_dict())


def test_subclasses_that_the_config_lacks_go_to_a_torch_file():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = llama()
    quantize_(model.model.layers, Int8WeightOnlyConfig())
    with pytest.raises(ckptfmt.RefusedError, match=r"tensor subclasses.*\.pt file"):
        publish(model)
    ckptfmt.torch.save("out.pt", model, weights_only=True)
    loaded = llama()
    loaded.load_state_dict(torch.load("out.pt"), assign=True)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def conditioned_unet():
    import diffusers

    return diffusers.UNet2DConditionModel(
        block_out_channels=(4,),
        norm_num_groups=2,
        layers_per_block=1,
        cross_attention_dim=4,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
    ).eval()


def test_a_model_of_diffusers_gives_its_lora_and_that_stays_a_folder():
    model = conditioned_unet()
    base = copy.deepcopy(model)
    config = peft.LoraConfig(r=2, lora_alpha=16, target_modules=["to_q"], init_lora_weights=False)
    model.add_adapter(config)
    publish(model)
    ckptfmt.convert("out", "again", weights_only=True)
    file = "pytorch_lora_weights.safetensors"
    assert os.listdir("again") == [file]
    base.load_lora_adapter("again", prefix=None, weight_name=file)
    inputs = torch.randn(1, 4, 4, 4), 1, torch.randn(1, 2, 4)
    assert torch.equal(base(*inputs).sample, model(*inputs).sample)


@pytest.mark.parametrize("ema", [False, True])
def test_a_training_folder_of_diffusers_gives_one_of_its_two_models(ema):
    from diffusers.training_utils import EMAModel

    model = conditioned_unet()
    averaged = copy.deepcopy(model)
    average = EMAModel(model.parameters(), model_cls=type(model), model_config=model.config)
    for parameter in model.parameters():
        parameter.data += 0.1
    model.save_pretrained("run/unet")
    average.save_pretrained("run/unet_ema")
    torch.save(torch.optim.Adam(model.parameters()).state_dict(), "run/optimizer.bin")
    ckptfmt.convert("run", "out", weights_only=True, ema=ema)
    assert os.listdir("out") == ["unet"]
    loaded = type(model).from_pretrained("out/unet")
    torch.testing.assert_close(loaded.state_dict(), (averaged if ema else model).state_dict())
