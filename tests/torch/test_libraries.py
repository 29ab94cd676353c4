"""What real runs hold, judged by the libraries that make it."""

import io

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import ckptfmt
from ckptfmt import CheckpointWarning, RefusedError
from ckptfmt.torch import dump, load, restore, save
from tests.torch.runs import equal, mlp, saved

pytestmark = pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")

INPUTS = torch.linspace(-1, 1, 128).reshape(2, 64)
TOKENS = torch.tensor([[1, 5, 2]])


def wide(seed, layer=nn.Linear, **options):
    torch.manual_seed(seed)
    return nn.Sequential(layer(64, 64, **options), nn.Linear(64, 2))


def steps(model, optimizer):
    with torch.compiler.set_stance("force_eager"):
        for _ in range(2):
            model(INPUTS).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return model(INPUTS)


def streams(model, optimizer=None):
    """The run as `save`, `dump` and `torch.save` write it."""
    states = {"model": model.state_dict()}
    if optimizer is not None:
        states["optimizer"] = optimizer.state_dict()
    dump(states, dumped := io.BytesIO())
    torch.save(states, pickled := io.BytesIO())
    return saved(model, optimizer), dumped, pickled


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig", "IntxWeightOnlyConfig"]
)
def test_torchao_weights(config):
    quantization = pytest.importorskip("torchao.quantization")

    def build(seed):
        quantization.quantize_(model := wide(seed), getattr(quantization, config)())
        return model

    original = build(0)
    for index, stream in enumerate(streams(original)):
        restore(stream, model := build(1))
        equal(model(INPUTS), original(INPUTS))
        if index:
            (model := build(1)).load_state_dict(load(stream)["model"], assign=True)
            equal(model(INPUTS), original(INPUTS))


@pytest.mark.parametrize(
    "name", ["torchao.AdamW8bit", "torchao.Adam4bit", "torchao.AdamFp8", "bitsandbytes.Adam8bit"]
)
def test_low_bit_optimizers(name, tmp_path):
    library, _, cls = name.partition(".")
    make = getattr(pytest.importorskip(f"{library}.optim"), cls)

    def build(seed):
        model = wide(seed)
        return model, make(model.parameters())

    steps(*(original := build(0)))
    with ckptfmt.Manager(tmp_path, background=True) as manager:
        save(manager, *original, step=2)
        written, expected = (*streams(*original), manager), steps(*original)
    assert ckptfmt.validate(written[0]).ok
    for stream in written:
        restore(stream, *(resumed := build(1)))
        equal(steps(*resumed), expected)


def test_a_subclass_that_is_trained():
    training = pytest.importorskip("torchao.prototype.quantized_training")
    from torchao.optim import _AdamW
    from torchao.quantization import quantize_

    def build(seed):
        quantize_(model := wide(seed), training.int8_weight_only_quantized_training())
        return model, _AdamW(model.parameters())

    steps(*(original := build(0)))
    stream, expected = saved(*original, frozen="skip"), steps(*original)
    restore(stream, *(resumed := build(1)))
    equal(steps(*resumed), expected)


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ("Linear4bit", {"quant_type": "nf4"}),
        ("Linear4bit", {"compress_statistics": False}),
        ("Linear8bitLt", {"has_fp16_weights": False}),
    ],
)
def test_bitsandbytes_layers(layer, options):
    cls = getattr(pytest.importorskip("bitsandbytes.nn"), layer)
    original = wide(0, cls, **options).to("cpu")
    expected = original(INPUTS)
    for seed, stream in enumerate(streams(original), 1):
        model = wide(seed, cls, **options).to("cpu")
        if seed > 1:  # The first call moves an 8-bit layer's scales.
            model(INPUTS)
        restore(stream, model)
        equal(model(INPUTS), expected)


@pytest.mark.filterwarnings("ignore:(?s).*deprecated")
def test_torchs_own_quantized_layers():
    original = torch.ao.quantization.quantize_dynamic(wide(0))
    for stream in streams(original):
        restore(stream, model := torch.ao.quantization.quantize_dynamic(wide(1)))
        equal(model(INPUTS), original(INPUTS))


@pytest.mark.parametrize("options", [{}, {"include_online_model": False}, {"lazy_init_ema": True}])
def test_ema_pytorch(options):
    wrapper = pytest.importorskip("ema_pytorch").EMA

    def build(seed):
        model = mlp(seed)
        return model, wrapper(model, update_after_step=0, update_every=1, **options)

    model, average = build(0)
    for _ in range(4):
        model[0].weight.data += 1
        average.update()
    torch.save({"model": model.state_dict(), "ema": average.state_dict()}, pickled := io.BytesIO())
    for stream in (saved(model, ema=average), pickled):
        other, its_average = build(1)
        assert restore(stream, other, ema=its_average).state == {}
        equal(its_average.state_dict(), average.state_dict())


def pretrained(name, seed, **settings):
    cls = getattr(pytest.importorskip("transformers"), name)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 8}
    torch.manual_seed(seed)
    return cls(cls.config_class(**sizes, intermediate_size=4, **settings)).eval()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViTForImageClassification", {"image_size": 16}),
        ("MixtralForCausalLM", {"num_key_value_heads": 1, "num_local_experts": 11}),
        ("BertForMaskedLM", {}),
    ],
)
def test_a_folder_goes_into_the_model_that_wrote_it(tmp_path, name, settings):
    (original := pretrained(name, 0, **settings)).save_pretrained(tmp_path)
    restore(tmp_path, model := pretrained(name, 1, **settings))
    equal(model.state_dict(), original.state_dict())


def test_a_model_on_the_meta_device_gets_the_buffers_that_no_file_has(tmp_path):
    (original := pretrained("LlamaForCausalLM", 0, tie_word_embeddings=True)).save_pretrained(
        tmp_path
    )
    with torch.device("meta"):
        model = pretrained("LlamaForCausalLM", 1, tie_word_embeddings=True)
    restore(tmp_path, model)
    equal(model(TOKENS).logits, original(TOKENS).logits)


def test_old_and_obsolete_keys_go_as_in_from_pretrained(tmp_path):
    (original := pretrained("BertModel", 0)).save_pretrained(tmp_path)
    weights = load_file(file := tmp_path / "model.safetensors")
    old = {
        "bert." + k.replace("LayerNorm.weight", "LayerNorm.gamma"): v for k, v in weights.items()
    }
    old["bert.embeddings.position_ids"] = torch.arange(512)[None]
    save_file({name: tensor.clone() for name, tensor in old.items()}, file)
    restore(tmp_path, model := pretrained("BertModel", 1))
    equal(model.state_dict(), original.state_dict())
    save_file({"bert.pooler.dense.bias": torch.ones(8), "unknown": torch.ones(1)}, file)
    with pytest.raises(RefusedError, match="(?s)unknown.*word_embeddings"):
        restore(tmp_path, model)


@pytest.mark.parametrize("adapter", ["default", "mine"])
@pytest.mark.parametrize(
    ("config", "settings"),
    [("LoraConfig", {"r": 2, "use_dora": True}), ("PromptTuningConfig", {"num_virtual_tokens": 2})],
)
def test_an_adapter_goes_into_the_model_that_wrote_it(tmp_path, adapter, config, settings):
    peft = pytest.importorskip("peft")

    def build(**more):
        made = getattr(peft, config)(task_type="SEQ_CLS", **settings, **more)
        return peft.get_peft_model(pretrained("BertForSequenceClassification", 0), made, adapter)

    original = build()
    for parameter in (parameter for parameter in original.parameters() if parameter.requires_grad):
        nn.init.normal_(parameter)
    original.save_pretrained(tmp_path)
    restore(tmp_path, model := build())
    equal(model.eval()(TOKENS).logits, original.eval()(TOKENS).logits)
    if (config, adapter) == ("LoraConfig", "default"):
        with pytest.warns(CheckpointWarning, match="saved with lora_alpha=8"):
            restore(tmp_path, build(lora_alpha=3))
        with pytest.raises(RefusedError, match="key.lora_A"):
            restore(tmp_path, build(target_modules=["query", "key", "value"]))
