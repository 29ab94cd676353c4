"""Small Keras runs, and what they hold."""

import os

import numpy as np
import pytest

os.environ.setdefault("KERAS_BACKEND", "jax")
keras = pytest.importorskip("keras")
layers, optimizers = keras.layers, keras.optimizers
ON_TORCH = keras.config.backend() == "torch"

MARKS = [
    pytest.mark.xdist_group("keras"),
    pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning"),
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
]

RNG = np.random.default_rng(0)
X, Y = (RNG.normal(size=(8, 4)).astype("f4") for _ in range(2))


def drawn(shape, dtype=None):
    """Keras's own initializers would compile a program for each shape."""
    return np.random.normal(size=shape).astype("f4") / 2


def dense(**options):
    return layers.Dense(4, kernel_initializer=drawn, **options)


def mlp(optimizer=None, *, dropout=False, named=True, metrics=None, dtype=None):
    """Its two kernels have one shape, so that a mix-up fits."""
    names = ("z", "norm", "a") if named else (None,) * 3
    # Without one it would draw from torch's generator, as a model's first `fit` does too.
    seed = int(RNG.integers(2**30)) if ON_TORCH else None
    model = keras.Sequential(
        [
            keras.Input((4,)),
            dense(name=names[0], dtype=dtype),
            layers.BatchNormalization(name=names[1], dtype=dtype),
            *[layers.Dropout(0.3, seed=seed)] * dropout,
            dense(name=names[2], dtype=dtype),
        ]
    )
    if optimizer is not None:
        model.compile(optimizer, "mse", metrics=metrics)
    return model


class Scale(keras.Layer):
    def build(self, shape):
        self.calls = self.add_weight((), "zeros", trainable=False, name="calls")
        self.gain = self.add_weight((4,), drawn, name="gain")
        self.seeds = keras.random.SeedGenerator()

    def call(self, x, training=False):
        self.calls.assign_add(1)
        return x * self.gain + keras.random.normal((4,), seed=self.seeds)


class Subclassed(keras.Model):
    """Keras lists its attributes by name, which is not the order of its weights."""

    def __init__(self, **options):
        super().__init__(**options)
        # On torch, Keras never clears the gradients of one of two layers that share a path.
        self.second, self.first = dense(name="twin"), dense(name="other" if ON_TORCH else "twin")
        self.blocks = [Scale(), dense()]

    def call(self, x, training=False):
        return self.blocks[1](self.blocks[0](self.second(self.first(x)), training=training))


def subclassed(optimizer):
    model = Subclassed()
    model(X)
    model.compile(optimizer, "mse")
    return model


class Homemade(optimizers.Optimizer):
    """It has a named slot, a nameless one, and a variable of its own, and none starts at zero."""

    def __init__(self, learning_rate=0.01, **options):
        super().__init__(learning_rate, **options)

    def build(self, variables):
        super().build(variables)
        self.traces = [self.add_variable_from_reference(v, "trace", "ones") for v in variables]
        self._norms = [self.add_variable((), "ones") for _ in variables]
        self.heat = self.add_variable((), "ones")

    def update_step(self, gradient, variable, learning_rate):
        at = self._get_variable_index(variable)
        self.assign(self.traces[at], self.traces[at] / 2 + gradient)
        self.assign_add(self._norms[at], keras.ops.sum(gradient * gradient))
        self.assign(self.heat, self.heat * 0.99)
        self.assign_sub(variable, learning_rate * self.heat * self.traces[at] / self._norms[at])


def scrambled(model, optimizer=None, iterations=7):
    """Every variable gets values of its own, as after training."""
    optimizer = optimizer or model.optimizer
    if not optimizer.built:
        optimizer.build(model.trainable_variables)
    for variable in [*model.weights, *optimizer.variables]:
        if variable.name != "learning_rate" and "float" in variable.dtype:
            variable.assign(RNG.uniform(0.1, 1, variable.shape).astype("f4"))
    getattr(optimizer, "inner_optimizer", optimizer).variables[0].assign(iterations)
    return model


def bits(*holders):
    """What Keras itself lists, without going through ckptfmt."""
    return [keras.ops.convert_to_numpy(v).tobytes() for holder in holders for v in holder.variables]


def run_bits(model):
    return bits(model, model.optimizer)
