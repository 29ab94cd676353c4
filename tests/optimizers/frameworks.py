"""Hands a least-squares problem from each real optimizer to each other one, in float64.

Run as a program, since JAX and Keras must be told of float64 before they are imported. It prints
what each hand-over promised and what came of it, as JSON.
"""

import itertools
import json
import os
import warnings

os.environ |= {"KERAS_BACKEND": "jax", "JAX_ENABLE_X64": "1", "KERAS_X64_MODE": "explicit_x64"}

import keras
import numpy as np
import optax
import torch
from flax import serialization

import ckptfmt

keras.config.set_floatx("float64")

START = np.random.default_rng(0).normal(size=(4, 3))
RATE, B1, B2, DECAY, EPS = 2.0**-6, 0.875, 1 - 2.0**-10, 0.125, 2.0**-27


def halving(count):
    return RATE * 0.5 ** (count // 4)


class Torch:
    suffix, weight = ".pt", "w"

    def __init__(self, name, settings, scheduled):
        self.w = torch.nn.Parameter(torch.tensor(START))
        self.optimizer, self.assume = getattr(torch.optim, name)([self.w], **settings), {}
        # NAdam keeps its momentum product in the default dtype.
        torch.set_default_dtype(torch.float64 if name == "NAdam" else torch.float32)
        self.scheduled = scheduled
        if scheduled:
            self.optimizer.param_groups[0]["initial_lr"] = RATE

    def values(self):
        return self.w.detach().numpy().copy()

    def step(self, gradient, count):
        if self.scheduled:
            self.optimizer.param_groups[0]["lr"] = halving(count)
        self.w.grad = torch.tensor(gradient)
        self.optimizer.step()

    def skip_to(self, count):
        self.optimizer.state[self.w]["step"].fill_(count)
        self.optimizer.state[self.w]["mu_product"].zero_()

    def save(self, path, step):
        parts = {"model": {"w": self.w.data}, "optimizer": self.optimizer.state_dict()}
        torch.save(parts | {"step": step}, path)

    def load(self, path):
        saved = torch.load(path)
        self.w.data.copy_(saved["model"]["w"])
        self.optimizer.load_state_dict(saved["optimizer"])


class Keras:
    suffix, weight = ".keras", "fc/kernel"

    def __init__(self, name, settings, scheduled):
        if scheduled:
            schedule = keras.optimizers.schedules.ExponentialDecay(RATE, 4, 0.5, staircase=True)
            settings = settings | {"learning_rate": schedule}
        self.model = keras.Sequential(
            [keras.Input((4,)), keras.layers.Dense(3, use_bias=False, name="fc")]
        )
        self.model.set_weights([START])
        self.model.compile(getattr(keras.optimizers, name)(**settings), "mse")
        self.model.optimizer.build(self.model.trainable_variables)
        self.assume = {}

    def values(self):
        return self.model.get_weights()[0]

    def step(self, gradient, count):
        self.model.optimizer.apply([gradient], self.model.trainable_variables)

    def skip_to(self, count):
        iteration, *_, product = self.model.optimizer.variables
        iteration.assign(count)
        product.assign(0.0)

    def save(self, path, step):
        self.model.save(path)

    def load(self, path):
        self.model = keras.saving.load_model(path)


class Optax:
    suffix, weight = ".msgpack", "w"

    def __init__(self, name, settings, scheduled):
        self.assume, settings = {"algorithm": name, **settings}, dict(settings)
        rate = settings.pop("learning_rate", RATE)
        schedule = halving if scheduled else lambda count: rate
        links = []
        if name not in ("adamw", "nadamw", "lion", "adadelta") and "weight_decay" in settings:
            links.append(optax.add_decayed_weights(settings.pop("weight_decay")))
        if settings.pop("rate_first", False):
            links += [optax.scale_by_learning_rate(schedule), optax.trace(settings["momentum"])]
        elif settings.get("bias_correction_nu") is False:
            links.append(optax.amsgrad(lambda n: rate * (1 - B2 ** (n + 1)) ** 0.5, **settings))
        else:
            links.append(getattr(optax, name)(schedule, **settings))
        self.chain = optax.chain(*links)
        self.tree = {"params": {"w": START}, "opt_state": self.chain.init({"w": START})}

    def values(self):
        return np.asarray(self.tree["params"]["w"])

    def step(self, gradient, count):
        params, state = self.tree["params"], self.tree["opt_state"]
        updates, state = self.chain.update({"w": gradient}, state, params)
        self.tree = {"params": optax.apply_updates(params, updates), "opt_state": state}

    def skip_to(self, count):
        state = optax.tree.set(self.tree["opt_state"], count=np.int32(count))
        self.tree["opt_state"] = state

    def save(self, path, step):
        with open(path, "wb") as file:
            file.write(serialization.to_bytes(self.tree))

    def load(self, path):
        with open(path, "rb") as file:
            self.tree = serialization.from_bytes(self.tree, file.read())


FRAMEWORKS = {"torch": Torch, "keras": Keras, "optax": Optax}


def case(torch=None, keras=None, optax=None, **settings):
    """Return each framework's class, and the same settings under its own keys."""
    keys = {
        "torch": {"rate": "lr", "eps": "eps", "rho": "rho", "alpha": "alpha"},
        "keras": {
            "rate": "learning_rate",
            "eps": "epsilon",
            "alpha": "rho",
            "b1": "beta_1",
            "b2": "beta_2",
        },
        "optax": {"rate": "learning_rate", "alpha": "decay"},
    }
    forms = {}
    for framework, name in {"torch": torch, "keras": keras, "optax": optax}.items():
        if name is None:
            continue
        name, extra = name if isinstance(name, tuple) else (name, {})
        arguments = {
            keys[framework].get(key, key): value
            for key, value in ({"rate": RATE} | settings).items()
        } | extra
        if framework == "torch" and "b1" in arguments:
            arguments["betas"] = (arguments.pop("b1"), arguments.pop("b2"))
        forms[framework] = name, arguments
    return forms


ADAM, RMS = {"b1": B1, "b2": B2, "eps": EPS}, {"alpha": B1, "eps": 2.0**-23}
AMSGRAD, SGD = ("Adam", {"amsgrad": True}), ("SGD", "SGD", "sgd")


def torch_nadam(momentum_decay, *, decoupled=False):
    return "NAdam", {"momentum_decay": momentum_decay, "decoupled_weight_decay": decoupled}


# A "late" run has its counter moved on to here, by when its momentum product would be 0.
LATE = 250_000
CASES = {
    "sgd": case(*SGD, momentum=B1),
    "nesterov": case(*SGD, momentum=B1, nesterov=True),
    "dampening": case(("SGD", {"dampening": 0.25}), "SGD", "sgd", momentum=B1),
    "sgd with decay": case(*SGD, momentum=B1, weight_decay=DECAY),
    "scheduled sgd": case(*SGD, momentum=B1),
    "scheduled sgd, rate first": case(None, "SGD", ("sgd", {"rate_first": True}), momentum=B1),
    "adam": case("Adam", "Adam", "adam", **ADAM),
    "adam with decay": case("Adam", "Adam", "adam", weight_decay=DECAY, **ADAM),
    "adamw": case("AdamW", "AdamW", "adamw", weight_decay=DECAY, **ADAM),
    "scheduled adamw": case("AdamW", None, "adamw", weight_decay=DECAY, **ADAM),
    "amsgrad": case(AMSGRAD, AMSGRAD, "amsgrad", **ADAM),
    "amsgrad, uncorrected": case(
        AMSGRAD, AMSGRAD, ("amsgrad", {"bias_correction_nu": False}), **ADAM
    ),
    "adamax": case("Adamax", "Adamax", "adamax", **ADAM),
    "rmsprop": case("RMSprop", "RMSprop", "rmsprop", **RMS),
    "centered rmsprop with momentum": case(
        "RMSprop", "RMSprop", "rmsprop", momentum=B1, centered=True, **RMS
    ),
    "adagrad": case("Adagrad", "Adagrad", "adagrad", eps=2.0**-23, initial_accumulator_value=0.0),
    "adadelta": case("Adadelta", "Adadelta", "adadelta", rho=B1, eps=2.0**-20),
    "lion": case(None, "Lion", "lion", b1=B1, b2=B2, weight_decay=DECAY),
    "nadam": case("NAdam", "Nadam", "nadam", **ADAM),
    "nadam at keras's pace": case(torch_nadam(1), "Nadam", "nadam", **ADAM),
    "nadam at optax's pace": case(torch_nadam(1000), None, "nadam", **ADAM),
    "nadam with unstated settings": case(torch_nadam(1000), None, "nadam", **ADAM),
    "nadam with decay": case(torch_nadam(1), "Nadam", None, weight_decay=DECAY, **ADAM),
    "late nadam": case("NAdam", "Nadam", "nadam", **ADAM),
    "late nadam with decay": case("NAdam", None, "nadam", weight_decay=DECAY, **ADAM),
    "late nadamw": case(
        torch_nadam(0.004, decoupled=True), "Nadam", "nadamw", weight_decay=DECAY, **ADAM
    ),
}


def train(run, counts, scale):
    """Return the weights after each step."""
    path = []
    for count in counts:
        x = np.random.default_rng(count).normal(size=(8, 4))
        run.step(scale * x.T @ (x @ run.values() - np.sin(x[:, :3])) / 8, count)
        path.append(run.values())
    return path


def gradient_scale(name):
    """Return a factor that brings gradients near epsilon, where its place matters."""
    if "adam" in name or "amsgrad" in name:
        return 1e-6
    return 1e-3 if "rms" in name or "grad" in name else 1


def hand_over(name, old, new):
    """Stop a run, go on with it in another framework, and compare with the run that went on."""
    forms, scheduled, scale = CASES[name], name.startswith("scheduled"), gradient_scale(name)
    source = FRAMEWORKS[old](*forms[old], scheduled)
    train(source, range(10), scale)
    if name.startswith("late"):
        source.skip_to(LATE)
    is_unstated = "unstated" in name and old == "optax"
    if is_unstated:
        source.assume = {key: source.assume[key] for key in ("algorithm", "learning_rate")}
    source.save(f"source{source.suffix}", LATE if name.startswith("late") else 10)
    expected = train(source, range(10, 30), scale)

    def reset(settings, destination):
        target = FRAMEWORKS[new](forms[new][0], settings, scheduled)
        target.save(f"target{target.suffix}", 0)
        assume = source.assume | target.assume
        options = {"map": {source.weight: target.weight}, "assume": assume}
        report = ckptfmt.reset(
            f"target{target.suffix}", f"source{source.suffix}", destination, **options
        )
        return target, report.handovers[0]

    try:
        _, verdict = reset(forms[new][1], None)
    except ckptfmt.RefusedError as error:
        return {"verdict": error.report.handovers[0].verdict, "message": str(error)}
    # The target is built as the report says, and not as the source was.
    flags = {key: value for key, value in forms[new][1].items() if key == "rate_first"}
    # Where the report could only guess, the target is built to meet its condition.
    settings = forms[new][1] if is_unstated else verdict.settings | flags
    target, verdict = reset(settings, out := f"out{FRAMEWORKS[new].suffix}")
    target.load(out)
    errors = [
        np.abs(a - b).max()
        for a, b in zip(train(target, range(10, 30), scale), expected, strict=True)
    ]
    moved = np.abs(expected[-1] - expected[0]).max()
    return {
        "verdict": verdict.verdict,
        "stated": verdict.error,
        "first": errors[0],
        "last": errors[-1],
        "moved": moved,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    results = {}
    for name, forms in CASES.items():
        for old, new in itertools.permutations(forms, 2):
            try:
                results[f"{name}: {old} to {new}"] = hand_over(name, old, new)
            except Exception as error:
                results[f"{name}: {old} to {new}"] = {"verdict": "failed", "message": repr(error)}
    print(json.dumps(results))
