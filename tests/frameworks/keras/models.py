"""Small Keras models, their files, and checks by which Keras judges what we read."""

import io
import os
import zipfile

import h5py
import numpy as np
import pytest

from tests.converters.helpers import (
    convert,
)

os.environ["KERAS_BACKEND"] = "jax"

MARKS = [
    pytest.mark.xdist_group("keras"),
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
]


SUFFIXES = [".keras", ".weights.h5"]
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 3)).astype("f4"), RNG.normal(size=(12, 2)).astype("f4")


@pytest.fixture(scope="module")
def keras():
    keras = pytest.importorskip("keras")

    # Drawing initial values with JAX compiles a program for each shape.
    def draw(shape, *_, dtype=None, **__):
        return RNG.normal(size=shape).astype("f4") / 4

    with pytest.MonkeyPatch.context() as patch:
        for name in ("GlorotUniform", "Orthogonal", "RandomUniform"):
            patch.setattr(getattr(keras.initializers, name), "__call__", staticmethod(draw))
        yield keras


def mlp(keras, optimizer, dtype=None):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(4, name="z", dtype=dtype),
            layers.BatchNormalization(name="norm", dtype=dtype),
            layers.Dense(4, name="a", dtype=dtype),
            layers.Dense(2, name="out", dtype=dtype),
        ],
        name="net",
    )
    return compiled(model, optimizer)


def compiled(model, optimizer):
    model.compile(optimizer, "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def scrambled(model, iterations=7):
    """Every variable gets values of its own, as after training."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    for variable in [*model.weights, *optimizer.variables[1:]]:
        if variable.name != "learning_rate" and "float" in variable.dtype:
            variable.assign(RNG.uniform(0.1, 1, variable.shape).astype(variable.value.dtype))
    optimizer.variables[0].assign(iterations)
    return model


def saved(model, folder, suffix, stem="model"):
    path = folder / f"{stem}{suffix}"
    (model.save_weights if suffix == ".weights.h5" else model.save)(path)
    return path


@pytest.fixture(scope="module")
def files(keras, tmp_path_factory):
    model, folder = scrambled(mlp(keras, "adam")), tmp_path_factory.mktemp("keras")
    model.save(folder / "unzipped", zipped=False)
    return {"": folder / "unzipped"} | {s: saved(model, folder, s) for s in [*SUFFIXES, ".h5"]}


def key(value):
    return np.asarray(value).shape, np.asarray(value).tobytes()


def assert_bound_as_in_keras(checkpoint, model):
    """Each slot has the owner and the name that its path in Keras gives it."""
    names = {key(tensor): name for name, tensor in checkpoint.weights.items()}
    assert sorted(names) == sorted({key(v.value) for v in model.weights})
    optimizer = checkpoint.optimizers["main"]
    places = {
        key(t): (p, slot) for p, slots in optimizer.slots.items() for slot, t in slots.items()
    }
    owners = {v.path.replace("/", "_"): v for v in model.trainable_variables}
    assert len(owners) == len(model.trainable_variables)
    judged = 0
    for variable in model.optimizer.variables:
        if prefixes := [path for path in owners if variable.name.startswith(f"{path}_")]:
            path = max(prefixes, key=len)
            expected = names[key(owners[path].value)], variable.name.removeprefix(f"{path}_")
            assert places[key(variable.value)] == expected
            judged += 1
    assert judged
    assert optimizer.step == checkpoint.step == int(np.asarray(model.optimizer.iterations))


def datasets(path):
    nodes = {}

    def visit(name, node):
        is_dataset = isinstance(node, h5py.Dataset)
        nodes[name] = dict(node.attrs), is_dataset and (node.dtype, key(node[()]))

    members = {}
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        path = io.BytesIO(members.pop("model.weights.h5"))
    with h5py.File(path) as file:
        file.visititems(visit)
    return nodes, members


def there_and_back(path):
    suffix = "".join(path.suffixes)
    back = convert(convert(path, path.parent / "middle.ckptfmt"), path.parent / f"back{suffix}")
    assert datasets(back) == datasets(path)
    return back
