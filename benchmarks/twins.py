"""Move two public models into Keras and nnx twins, and count the answers that `match` needs.

    python benchmarks/twins.py [minilm-keras minilm-nnx resnet-keras ...]

The twins share no layer's name with the originals.
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
import torch
import transformers
from flax import nnx, serialization
from huggingface_hub import snapshot_download
from keras import layers

import ckptfmt

IDS = np.array([[101, 7592, 2088, 2003, 2307, 102]])
IMAGES = np.random.default_rng(0).normal(size=(1, 64, 64, 3)).astype("f4")
TOKENS = [IDS, np.arange(6)[None], np.zeros_like(IDS)]


def keras_minilm():
    inputs = [keras.Input((6,), dtype="int32") for _ in TOKENS]
    tables = zip((30522, 512, 2), inputs, strict=True)
    x = layers.Add()([layers.Embedding(size, 384)(ids) for size, ids in tables])
    x = layers.LayerNormalization(epsilon=1e-12)(x)
    for _ in range(6):
        x = layers.LayerNormalization(epsilon=1e-12)(x + layers.MultiHeadAttention(12, 32)(x, x))
        hidden = layers.Dense(1536, "gelu")(x)
        x = layers.LayerNormalization(epsilon=1e-12)(x + layers.Dense(384)(hidden))
    return keras.Model(inputs, x)


def keras_resnet():
    def convolve(x, width, size, stride=1):
        x = layers.ZeroPadding2D(size // 2)(x)
        x = layers.Conv2D(width, size, stride, use_bias=False)(x)
        return layers.BatchNormalization(epsilon=1e-5)(x)

    images = keras.Input(IMAGES.shape[1:])
    x = layers.ZeroPadding2D(1)(layers.ReLU()(convolve(images, 64, 7, 2)))
    x = layers.MaxPooling2D(3, 2)(x)
    for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(depth):
            stride = 2 if block == 0 and width > 64 else 1
            y = layers.ReLU()(convolve(x, width, 1))
            y = convolve(layers.ReLU()(convolve(y, width, 3, stride)), 4 * width, 1)
            x = layers.ReLU()(y + (x if block else convolve(x, 4 * width, 1, stride)))
    return keras.Model(images, layers.Dense(1000)(layers.GlobalAveragePooling2D()(x)))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.q, self.k, self.v, self.o = (nnx.Linear(384, 384, rngs=rngs) for _ in range(4))
        self.up, self.down = nnx.Linear(384, 1536, rngs=rngs), nnx.Linear(1536, 384, rngs=rngs)
        self.ln1, self.ln2 = (nnx.LayerNorm(384, epsilon=1e-12, rngs=rngs) for _ in range(2))

    def __call__(self, x):
        heads = [linear(x).reshape(1, -1, 12, 32) for linear in (self.q, self.k, self.v)]
        x = self.ln1(x + self.o(nnx.dot_product_attention(*heads).reshape(x.shape)))
        return self.ln2(x + self.down(nnx.gelu(self.up(x), approximate=False)))


class NnxMiniLM(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.tables = nnx.List([nnx.Embed(size, 384, rngs=rngs) for size in (30522, 512, 2)])
        self.ln = nnx.LayerNorm(384, epsilon=1e-12, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(6)])

    def __call__(self, inputs):
        x = self.ln(sum(table(ids) for table, ids in zip(self.tables, inputs, strict=True)))
        for block in self.blocks:
            x = block(x)
        return x


def minilm():
    folder = _download("sentence-transformers/all-MiniLM-L6-v2")
    model = transformers.AutoModel.from_pretrained(folder)
    return folder, TOKENS, model(torch.tensor(IDS)).last_hidden_state


def resnet():
    folder = _download("microsoft/resnet-50")
    model = transformers.AutoModelForImageClassification.from_pretrained(folder)
    return folder, IMAGES, model(torch.tensor(IMAGES).movedim(-1, 1)).logits


def _download(name):
    return snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])


def _answers_for_resnet(twin):
    shortcut = next(
        layer
        for layer in reversed(twin.layers)
        if isinstance(layer, layers.Conv2D)
        and layer.kernel.shape == (1, 1, 64, 256)
        and isinstance(_producer(_producer(layer)), layers.MaxPooling2D)
    )
    return {shortcut.name: "resnet.encoder.stages.0.layers.0.shortcut.convolution"}


def _producer(layer):
    return layer.input._keras_history.operation


def _answers_for_nnx_minilm(twin):
    names = {"q": "self.query", "k": "self.key", "v": "self.value"}
    names |= {"o": "output.dense", "ln1": "output.LayerNorm"}
    return {f"blocks.*.{new}": f"encoder.layer.*.attention.{old}" for new, old in names.items()}


CASES = {
    "minilm-keras": (minilm, keras_minilm, lambda twin: {}),
    "minilm-nnx": (minilm, NnxMiniLM, _answers_for_nnx_minilm),
    "resnet-keras": (resnet, keras_resnet, _answers_for_resnet),
}


def measure(name, scratch):
    original, make_twin, answer = CASES[name]
    (folder, inputs, expected), twin = original(), make_twin()
    is_keras = isinstance(twin, keras.Model)
    path = scratch / ("twin.keras" if is_keras else "twin.msgpack")
    if is_keras:
        twin.save(path)
    else:
        state = nnx.state(twin)
        path.write_bytes(serialization.to_bytes(nnx.to_pure_dict(state)))
    pairs = answer(twin)
    report = ckptfmt.match(path, folder, assume={"pairs": pairs})
    assert not report.unmatched, set(report.unmatched.values())
    ckptfmt.reset(path, folder, path, rules=report.rules, extra="ignore", fsync=False)
    if is_keras:
        twin.load_weights(path)
    else:
        values = serialization.from_bytes(nnx.to_pure_dict(state), path.read_bytes())
        nnx.replace_by_pure_dict(state, values)
        nnx.update(twin, state)
    error = np.abs(np.asarray(twin(inputs)) - expected.detach().numpy()).max()
    print(f"{name}: {len(pairs)} answers, outputs within {error:.1e}", flush=True)


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as temporary:
            measure(case, Path(temporary))
