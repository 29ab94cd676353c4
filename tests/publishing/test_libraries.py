"""Files that the real libraries wrote are published, loaded by those libraries, and run.

Each row writes a source, and says how its library loads the result and what that must compute.
"""

import copy
import json
import logging
import sys
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

import diffusers
import ema_pytorch
import peft
import pytest
import schedulefree
import torch
import torch_ema
import transformers
from diffusers.training_utils import EMAModel
from safetensors.torch import load_file, save_file
from torch import nn
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_

import ckptfmt
from ckptfmt.rules import Drop, Move, Pad

TOKENS = torch.tensor([[1, 5, 9, 2]])
IMAGE = torch.linspace(-1, 1, 64).reshape(1, 1, 8, 8)
INPUTS = torch.linspace(-2, 2, 96).reshape(3, 32)
RIGHT = None


@dataclass
class Case:
    """A source. `run` computes with a model that was loaded, or with the `expected` one."""

    source: Path
    expected: nn.Module
    load: Callable
    run: Callable
    output: str = "published"
    options: dict = field(default_factory=dict)
    rounding_error: float = 0.01


def run_language_model(model):
    return model.eval()(TOKENS).logits[..., :50]


def run_unet(model):
    return model.eval()(IMAGE.to(model.dtype), 3).sample


def run_network(model):
    return model.eval()(INPUTS.to(next(model.parameters(), INPUTS).dtype))


def llama():
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.1,
    )
    return transformers.LlamaForCausalLM(config)


def unet():
    return diffusers.UNet2DModel(
        in_channels=1,
        out_channels=1,
        block_out_channels=(8,),
        down_block_types=("AttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
    )


def network():
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 2))


def load_language_model(path, **options):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        path, output_loading_info=True, **options
    )
    assert not info["missing_keys"]
    return model


def load_network(path):
    model = network()
    model.load_state_dict(load_file(path), assign=True)
    return model


def train(model, optimizer, after_step=lambda: None):
    for _ in range(4):
        optimizer.zero_grad()
        (model(INPUTS) - 1).square().mean().backward()
        optimizer.step()
        after_step()


def pretrained(folder, options=None, **saving):
    model = llama()
    model.save_pretrained(folder / "source", **saving)
    return Case(
        folder / "source", model, load_language_model, run_language_model, options=options or {}
    )


def padded(*names):
    return {"rules": [Move(name, steps=[Pad(axis=0, length=56)]) for name in names]}


def custom_code(folder):
    case = pretrained(folder)
    files = {
        "my_net.py": "from transformers import LlamaForCausalLM\nfrom .gain import GAIN\n"
        "class Net(LlamaForCausalLM):\n    gain = GAIN\n",
        "gain.py": "GAIN = 3\n",
    }
    for name, text in files.items():
        (case.source / name).write_text(text)
    config = json.loads((case.source / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "my_net.Net"}
    (case.source / "config.json").write_text(json.dumps(config))

    def load(path):
        model = load_language_model(path, trust_remote_code=True)
        assert model.gain == 3
        return model

    case.load = load
    return case


def quantized(folder, config):
    llama().save_pretrained(folder / "plain")
    model = load_language_model(folder / "plain", quantization_config=config(), device_map="cpu")
    model.save_pretrained(folder / "source")
    load = partial(load_language_model, device_map="cpu")
    # 8-bit layers quantize their inputs too, where a rounding can move a value by a whole step.
    error = 0.05 if getattr(model, "is_loaded_in_8bit", False) else 0.01
    return Case(folder / "source", model, load, run_language_model, rounding_error=error)


def bitsandbytes(**settings):
    return partial(quantized, config=partial(transformers.BitsAndBytesConfig, **settings))


def lora_config(*modules):
    return peft.LoraConfig(r=2, lora_alpha=16, target_modules=modules, init_lora_weights=False)


def peft_adapter(folder):
    base = llama()
    model = peft.get_peft_model(copy.deepcopy(base), lora_config("q_proj"))
    model.save_pretrained(folder / "source")
    load = partial(peft.PeftModel.from_pretrained, base)
    return Case(folder / "source", model, load, run_language_model)


def conditioned_unet():
    return diffusers.UNet2DConditionModel(
        in_channels=1,
        out_channels=1,
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=32,
        attention_head_dim=2,
    )


def diffusers_lora(folder, output="lora.safetensors", *, by_peft=False):
    base = conditioned_unet()
    model = copy.deepcopy(base)
    if by_peft:
        peft.get_peft_model(model, lora_config("to_v")).save_pretrained(folder / "source")
        source, prefix = folder / "source", "base_model.model"
    else:
        model.add_adapter(lora_config("to_v"))
        model.save_lora_adapter(folder / "source")
        source, prefix = folder / "source" / "pytorch_lora_weights.safetensors", None

    def load(path):
        base.load_lora_adapter(path.parent, weight_name=path.name, prefix=prefix)
        return base

    def run(model):
        return model.eval()(IMAGE.to(model.dtype), 3, INPUTS[None].to(model.dtype)).sample

    return Case(source, model, load, run, output)


def pipeline(folder, **saving):
    whole = diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler())
    whole.save_pretrained(folder / "source", **saving)

    def load(path):
        return diffusers.DDPMPipeline.from_pretrained(path).unet

    return Case(folder / "source", whole.unet, load, run_unet)


def diffusers_average(folder, *, as_folder):
    model = unet()
    average = EMAModel(model.parameters(), model_cls=type(model), model_config=model.config)
    expected = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data += 0.1
    if as_folder:
        diffusers.DDPMPipeline(model, diffusers.DDPMScheduler()).save_pretrained(folder / "source")
        average.save_pretrained(folder / "source" / "unet_ema")

        def load(path):
            assert not (path / "unet_ema").exists()
            return diffusers.DDPMPipeline.from_pretrained(path).unet

        return Case(folder / "source", expected, load, run_unet, options={"ema": True})
    torch.save({"unet": model.state_dict(), "ema": average.state_dict()}, folder / "run.pt")

    def load_weights(path):
        model.load_state_dict(load_file(path), assign=True)
        return model

    return Case(folder / "run.pt", expected, load_weights, run_unet, "w.safetensors", {"ema": True})


def torchao_state_dict(folder, config, output="w.pt", trust=True):
    model = network()
    quantize_(model, config())
    torch.save({"model": model.state_dict(), "step": 3}, folder / "run.pt")

    def load(path):
        loaded = network()
        loaded.load_state_dict(torch.load(path, weights_only=True), assign=True)
        return loaded

    return Case(folder / "run.pt", model, load, run_network, output, {"trust_records": trust})


def dynamic_quantization(folder):
    def make():
        return torch.ao.quantization.quantize_dynamic(network(), {nn.Linear})

    model = make()
    torch.save({"model": model.state_dict(), "step": 3}, folder / "run.pt")

    def load(path):
        loaded = make()
        loaded.load_state_dict(torch.load(path, weights_only=True))
        return loaded

    return Case(folder / "run.pt", model, load, run_network, "w.pt")


def saved_run(folder, saved, trained, averaged, ema):
    torch.save(saved, folder / "run.pt")
    assert not torch.allclose(run_network(trained), run_network(averaged), atol=0.1)
    expected = averaged if ema else trained
    options = {"ema": ema}
    return Case(folder / "run.pt", expected, load_network, run_network, "w.safetensors", options)


def mmengine_modules():
    """Its hooks import OpenCV, for pictures that are not drawn here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cv2", ModuleType("cv2"))
        return import_module("mmengine.hooks"), import_module("mmengine.runner")


def mmengine_run(folder, ema):
    hooks, runner = mmengine_modules()
    model, hook = network(), hooks.EMAHook(momentum=0.1)
    hook.before_run(SimpleNamespace(model=model))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    train(model, optimizer, lambda: hook.ema_model.update_parameters(model))
    saved = {"meta": {"iter": 4}, "state_dict": model.state_dict()}
    saved["optimizer"] = optimizer.state_dict()
    hook.before_save_checkpoint(None, saved)
    case = saved_run(folder, saved, model, hook.ema_model.module, ema)
    runner.save_checkpoint(saved, str(case.source))

    def load(path):
        loaded = network()
        runner.load_checkpoint(loaded, str(path), strict=True, logger=logging.getLogger(__name__))
        return loaded

    case.load, case.output = load, "w.pth"
    return case


def ema_pytorch_run(folder, ema, *, alone=False):
    model = network()
    average = ema_pytorch.EMA(model, beta=0.9, min_value=0.9, update_after_step=0, update_every=1)
    train(model, torch.optim.Adam(model.parameters(), 0.01), average.update)
    saved = {"model": model.state_dict(), "ema": average.state_dict()}
    return saved_run(folder, saved["ema"] if alone else saved, model, average.ema_model, ema)


def torch_ema_run(folder, ema):
    model, averaged = network(), network()
    average = torch_ema.ExponentialMovingAverage(model.parameters(), 0.9, use_num_updates=False)
    train(model, torch.optim.Adam(model.parameters(), 0.01), average.update)
    average.copy_to(averaged.parameters())
    saved = {"model": model.state_dict(), "ema": average.state_dict()}
    return saved_run(folder, saved, model, averaged, ema)


def latent_diffusion(folder, ema):
    """No package has its class, whose buffers are named after the parameters, without dots."""
    model, averaged = network(), network()
    tensors = {f"model.unet.{name}": tensor for name, tensor in model.state_dict().items()}
    tensors |= {"model_ema.decay": torch.tensor(0.9), "model_ema.num_updates": torch.tensor(4)}
    for name, tensor in averaged.state_dict().items():
        tensors[f"model_ema.unet{name.replace('.', '')}"] = tensor
    save_file(tensors, folder / "run.safetensors")

    def load(path):
        loaded = nn.Sequential(OrderedDict(model=nn.Sequential(OrderedDict(unet=network()))))
        loaded.load_state_dict(load_file(path), assign=True)
        return loaded

    expected, source = averaged if ema else model, folder / "run.safetensors"
    return Case(source, expected, load, run_network, "w.safetensors", {"ema": ema})


def schedule_free(folder, make, *, mode="train"):
    model = network()
    optimizer = make(model.parameters())
    optimizer.train()
    train(model, optimizer)
    getattr(optimizer, mode)()
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "run.pt"
    )
    optimizer.eval()
    return Case(folder / "run.pt", model, load_network, run_network, "w.safetensors")


def free(name, **settings):
    return partial(getattr(schedulefree, name), **settings)


def wrapped_sgd(parameters):
    return schedulefree.ScheduleFreeWrapper(torch.optim.SGD(parameters, 0.05))


EMBEDDINGS = ("model.embed_tokens.weight", "lm_head.weight")
ADAMW = free("AdamWScheduleFree", lr=0.01, betas=(0.5, 0.9))
SUBCLASS = "compute in the dtype that they were made in"
NOT_PLAIN = "no plain tensors"

# A name → its source, and what is expected without and with a dtype: RIGHT, or a refusal's words.
ROWS = {
    "transformers": (pretrained, RIGHT, RIGHT),
    "transformers-shards": (partial(pretrained, max_shard_size="100KB"), RIGHT, RIGHT),
    "transformers-variant": (partial(pretrained, variant="fp16"), RIGHT, RIGHT),
    "transformers-variant-shards": (
        partial(pretrained, variant="fp16", max_shard_size="100KB"),
        RIGHT,
        RIGHT,
    ),
    "transformers-padded": (partial(pretrained, options=padded(*EMBEDDINGS)), RIGHT, RIGHT),
    "transformers-half-padded": (
        partial(pretrained, options=padded(EMBEDDINGS[0])),
        "old shapes",
        "old shapes",
    ),
    "transformers-less-a-layer": (
        partial(pretrained, options={"rules": [Drop("model.layers.1.*")]}),
        "the rules drop",
        "the rules drop",
    ),
    "transformers-custom-code": (custom_code, RIGHT, RIGHT),
    "peft": (peft_adapter, RIGHT, RIGHT),
    "peft-as-one-file": (partial(diffusers_lora, by_peft=True), RIGHT, RIGHT),
    "diffusers-lora": (diffusers_lora, RIGHT, RIGHT),
    "diffusers-lora-as-torch": (partial(diffusers_lora, output="w.bin"), "metadata", "metadata"),
    "diffusers-pipeline": (pipeline, RIGHT, RIGHT),
    "diffusers-variant": (partial(pipeline, variant="fp16"), RIGHT, RIGHT),
    "diffusers-average": (partial(diffusers_average, as_folder=False), RIGHT, RIGHT),
    "diffusers-average-folder": (partial(diffusers_average, as_folder=True), RIGHT, RIGHT),
    "bitsandbytes-8": (bitsandbytes(load_in_8bit=True), RIGHT, RIGHT),
    "bitsandbytes-4": (bitsandbytes(load_in_4bit=True), RIGHT, RIGHT),
    "bitsandbytes-4-in-floats": (
        bitsandbytes(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_quant_storage=torch.float32,
        ),
        RIGHT,
        RIGHT,
    ),
    "torchao-folder": (
        partial(quantized, config=lambda: transformers.TorchAoConfig(Int8WeightOnlyConfig())),
        RIGHT,
        SUBCLASS,
    ),
    "torchao-int8": (partial(torchao_state_dict, config=Int8WeightOnlyConfig), RIGHT, SUBCLASS),
    "torchao-float8": (partial(torchao_state_dict, config=Float8WeightOnlyConfig), RIGHT, SUBCLASS),
    "torchao-as-safetensors": (
        partial(torchao_state_dict, config=Int8WeightOnlyConfig, output="w.safetensors"),
        NOT_PLAIN,
        SUBCLASS,
    ),
    "torchao-untrusted": (
        partial(torchao_state_dict, config=Int8WeightOnlyConfig, trust=False),
        "would import",
        SUBCLASS,
    ),
    "torch-quantized": (dynamic_quantization, RIGHT, RIGHT),
    "mmengine": (partial(mmengine_run, ema=False), RIGHT, RIGHT),
    "mmengine-average": (partial(mmengine_run, ema=True), RIGHT, RIGHT),
    "ema-pytorch": (partial(ema_pytorch_run, ema=False), RIGHT, RIGHT),
    "ema-pytorch-average": (partial(ema_pytorch_run, ema=True), RIGHT, RIGHT),
    "ema-pytorch-alone": (partial(ema_pytorch_run, ema=False, alone=True), RIGHT, RIGHT),
    "ema-pytorch-alone-average": (partial(ema_pytorch_run, ema=True, alone=True), RIGHT, RIGHT),
    "torch-ema": (partial(torch_ema_run, ema=False), RIGHT, RIGHT),
    "torch-ema-average": (partial(torch_ema_run, ema=True), RIGHT, RIGHT),
    "latent-diffusion": (partial(latent_diffusion, ema=False), RIGHT, RIGHT),
    "latent-diffusion-average": (partial(latent_diffusion, ema=True), RIGHT, RIGHT),
    "schedulefree-adamw": (partial(schedule_free, make=ADAMW), RIGHT, RIGHT),
    "schedulefree-evaluating": (partial(schedule_free, make=ADAMW, mode="eval"), RIGHT, RIGHT),
    "schedulefree-sgd": (
        partial(schedule_free, make=free("SGDScheduleFree", lr=0.05, momentum=0.5)),
        RIGHT,
        RIGHT,
    ),
    "schedulefree-reference": (
        partial(schedule_free, make=free("AdamWScheduleFreeReference", lr=0.01)),
        RIGHT,
        RIGHT,
    ),
    "schedulefree-wrapper": (partial(schedule_free, make=wrapped_sgd), "eval", "eval"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ROWS)
def test_what_is_published_computes_what_its_source_did(name, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    make, *refusals = ROWS[name]
    for dtype, refusal in zip((None, "float16"), refusals, strict=True):
        torch.manual_seed(0)
        (folder := tmp_path / str(dtype)).mkdir()
        case = make(folder)
        output = folder / case.output
        assert ckptfmt.validate(case.source, strict=True).ok
        publish = partial(
            ckptfmt.convert, case.source, output, weights_only=True, dtype=dtype, **case.options
        )
        if refusal is not RIGHT:
            with pytest.raises(ckptfmt.RefusedError, match=refusal):
                publish()
            assert not output.exists()
            continue
        publish()
        assert ckptfmt.validate(output, strict=True).ok
        loaded = case.load(output)
        with torch.no_grad():
            expected, actual = case.run(case.expected), case.run(loaded)
        tolerance = 1e-5 if dtype is None else case.rounding_error
        assert (actual - expected).norm() <= tolerance * expected.norm()
        if dtype and isinstance(loaded, transformers.PreTrainedModel):
            assert loaded.dtype == torch.float16
