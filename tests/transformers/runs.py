"""Small runs of a real Trainer."""

import peft
import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

from tests.converters.helpers import anatomy

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 16}


class Killed(BaseException):
    pass


class Kill(TrainerCallback):
    """Stops the run at one event of one step."""

    def __init__(self, step, event="on_step_end"):
        def kill(args, state, control, **objects):
            if state.global_step == step:
                raise Killed

        setattr(self, event, kill)


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=8, **SIZES))


def lora():
    config = peft.LoraConfig(
        r=2,
        lora_dropout=0.2,
        target_modules=["c_attn"],
        modules_to_save=["ln_f"],
        fan_in_fan_out=True,
    )
    return peft.get_peft_model(gpt2(), config)


def renamed():
    """Its head is saved as "embed_out", and called "lm_head"."""
    config = transformers.GPTNeoXConfig(intermediate_size=8, hidden_dropout=0.1, **SIZES)
    return transformers.GPTNeoXForCausalLM(config)


def fused():
    """Its experts are saved one by one, and live in one tensor."""
    config = transformers.MixtralConfig(
        intermediate_size=8, num_key_value_heads=1, num_local_experts=2, **SIZES
    )
    return transformers.MixtralForCausalLM(config)


def trainer(folder, *callbacks, model=gpt2, optimizer=None, **settings):
    """Two epochs of five steps, with a save every other step."""
    transformers.set_seed(0)
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (20, 6))]
    defaults = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "save_steps": 2,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    model = model()
    return Trainer(
        model,
        TrainingArguments(str(folder), **defaults | settings),
        train_dataset=rows,
        eval_dataset=rows[:4],
        callbacks=list(callbacks),
        optimizers=(optimizer and optimizer(model), None),
    )


def outcome(trainer, resume=None):
    """Train to the end, and return the bits of the weights and of their slots."""
    trainer.train(resume_from_checkpoint=resume)
    state = trainer.optimizer.state
    slots = {name: state.get(value) for name, value in trainer.model.named_parameters()}
    return anatomy([trainer.state.global_step, trainer.model.state_dict(), slots])
