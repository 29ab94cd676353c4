"""One model in each framework behind the same few methods. Inputs have their channels last."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
import optax
import torch
from flax import serialization

import ckptfmt

# Softmax ignores an attention's key bias, so its gradient is rounding noise. With the usual eps
# of 1e-8, Adam scales that up, and no two implementations agree on it.
ADAMW = {"learning_rate": 1e-3, "eps": 1e-7, "weight_decay": 0.05}


class Torch:
    suffix = ".pt"

    def __init__(self, module, forward=None, trained=False):
        self.module, self._forward = module, forward or (lambda module, x: module(x))
        settings = {key.replace("learning_rate", "lr"): value for key, value in ADAMW.items()}
        self.optimizer = torch.optim.AdamW(module.parameters(), **settings) if trained else None

    def outputs(self, x):
        return self._forward(self.module.eval(), torch.tensor(x)).detach().numpy()

    def train(self, batches):
        for x, y in batches:
            self.optimizer.zero_grad()
            outputs = self._forward(self.module.train(), torch.tensor(x))
            (outputs - torch.tensor(y)).square().mean().backward()
            self.optimizer.step()

    def save(self, path):
        optimizer = {"optimizer": self.optimizer.state_dict()} if self.optimizer else {}
        torch.save({"model": self.module.state_dict(), **optimizer}, path)

    def load(self, path):
        saved = torch.load(path)
        self.module.load_state_dict(saved["model"])
        if self.optimizer:
            self.optimizer.load_state_dict(saved["optimizer"])


class Keras:
    suffix = ".keras"

    def __init__(self, model, trained=False):
        self.model = model
        if trained:
            optimizer = keras.optimizers.AdamW()  # Its settings come with the run.
            model.compile(optimizer, "mse")
            optimizer.build(model.trainable_variables)

    def outputs(self, x):
        return np.asarray(self.model.predict_on_batch(x))

    def train(self, batches):
        for x, y in batches:
            self.model.train_on_batch(x, y)

    def save(self, path):
        self.model.save(path)

    def load(self, path):
        if self.model.compiled:
            self.model = keras.saving.load_model(path)
        else:
            self.model.load_weights(path)


class Flax:
    suffix = ".msgpack"

    def __init__(self, module, x, trained=False):
        shapes = jax.eval_shape(module.init, jax.random.key(0), x)
        self.module, self._apply, self._step = module, jax.jit(module.apply), jax.jit(self._update)
        self.state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        if trained:
            self._tx = optax.adamw(**ADAMW)
            self.state |= {"opt_state": self._tx.init(self.state["params"])}

    def outputs(self, x):
        return np.asarray(self._apply(self.state, x))

    def _update(self, state, x, y):
        def loss(params):
            variables = {"params": params, "batch_stats": state.get("batch_stats", {})}
            outputs, new = self.module.apply(variables, x, True, mutable=["batch_stats"])
            return ((outputs - y) ** 2).mean(), {key: tree for key, tree in new.items() if tree}

        gradients, new = jax.grad(loss, has_aux=True)(state["params"])
        updates, opt_state = self._tx.update(gradients, state["opt_state"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "opt_state": opt_state, **new}

    def train(self, batches):
        for x, y in batches:
            self.state = self._step(self.state, x, y)

    def save(self, path):
        path.write_bytes(serialization.to_bytes(self.state))

    def load(self, path):
        self.state = serialization.from_bytes(self.state, path.read_bytes())


def saved(model, path):
    model.save(path := path.with_suffix(model.suffix))
    return path


def moved(target, source, folder, to_match=None, **options):
    """The file that `match` and `reset` make of two, and the reset's report."""
    rules, result = folder / "rules.toml", folder / f"moved-{target.name}"
    report = ckptfmt.match(target, source, rules, assume=to_match)
    assert not report.unmatched
    return result, ckptfmt.reset(target, source, result, rules=rules, fsync=False, **options)
