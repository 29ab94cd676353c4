"""The folders that diffusers' training scripts save, through Accelerate's hooks."""

import diffusers
import peft
import pytest
import torch
from accelerate import Accelerator
from diffusers.training_utils import EMAModel

import ckptfmt
import ckptfmt.testing
import ckptfmt.torch
from tests.converters.helpers import assert_is_torch_tensor, convert


def unet(seed):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
    return diffusers.UNet2DModel(
        in_channels=1, block_out_channels=(8,), layers_per_block=1, norm_num_groups=2, **blocks
    )


def train(model, optimizer):
    for _ in range(2):
        model(torch.ones(1, 1, 4, 4), 3).sample.square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def save_run(folder, model, save_model):
    """Train a little, and save as the scripts do. Returns the optimizer."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    train(model, optimizer)

    def hook(models, weights, path):
        save_model(path)
        weights.clear()

    accelerator = Accelerator(cpu=True)
    accelerator.prepare(model, optimizer)
    accelerator.register_save_state_pre_hook(hook)
    accelerator.save_state(folder)
    return optimizer


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


def there_and_back(folder, tmp_path):
    back = convert(convert(folder, tmp_path / "one.ckptfmt"), tmp_path / "back", "huggingface")
    assert files_in(back) == files_in(folder)
    ckptfmt.testing.assert_same(ckptfmt.load(back), ckptfmt.load(folder))
    return back


def test_a_training_checkpoint_goes_on_as_the_run_does(tmp_path):
    model, folder = unet(0), tmp_path / "run/checkpoint-2"
    optimizer = save_run(folder, model, lambda path: model.save_pretrained(f"{path}/unet"))
    back = there_and_back(folder, tmp_path)
    loaded = diffusers.UNet2DModel.from_pretrained(back, subfolder="unet")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    resumed = unet(1)
    resumed_optimizer = torch.optim.AdamW(resumed.parameters())
    ckptfmt.torch.restore(folder.parent, resumed, resumed_optimizer, bind="position")
    train(model, optimizer)
    train(resumed, resumed_optimizer)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_training_checkpoint_with_an_average(tmp_path):
    model, folder = unet(0), tmp_path / "checkpoint-2"
    average = EMAModel(model.parameters(), model_cls=type(model), model_config=model.config)

    def save_models(path):
        model.save_pretrained(f"{path}/unet")
        average.save_pretrained(f"{path}/unet_ema")

    save_run(folder, model, save_models)
    checkpoint = ckptfmt.load(there_and_back(folder, tmp_path))
    assert checkpoint.step == 2
    assert_is_torch_tensor(checkpoint.weights["unet.conv_in.weight"], model.conv_in.weight.data)
    assert_is_torch_tensor(checkpoint.weights["unet_ema.conv_in.weight"], average.shadow_params[0])


def test_a_lora_checkpoint(tmp_path):
    model, folder = unet(0), tmp_path / "checkpoint-2"
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["to_v"]), model)

    def save_lora(path):
        layers = peft.get_peft_model_state_dict(model)
        diffusers.loaders.StableDiffusionLoraLoaderMixin.save_lora_weights(path, layers)

    save_run(folder, model, save_lora)
    checkpoint = ckptfmt.load(there_and_back(folder, tmp_path))
    assert checkpoint.step == 2
    for name, tensor in peft.get_peft_model_state_dict(model).items():
        assert_is_torch_tensor(checkpoint.weights[f"unet.{name}"], tensor)


@pytest.mark.parametrize("saving", [{}, {"safe_serialization": False}, {"max_shard_size": "9KB"}])
def test_a_pipeline_with_one_model(tmp_path, saving):
    model = unet(0)
    diffusers.DDPMPipeline(model, diffusers.DDPMScheduler()).save_pretrained(
        tmp_path / "a", **saving
    )
    loaded = diffusers.DDPMPipeline.from_pretrained(there_and_back(tmp_path / "a", tmp_path))
    torch.testing.assert_close(loaded.unet.state_dict(), model.state_dict(), rtol=0, atol=0)
