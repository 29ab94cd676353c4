"""Layers that are alike: which clue pairs them, and where `match` asks instead."""

from functools import reduce

import flax.linen as fl
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ckptfmt
from tests.match.layers.test_questions import sources
from tests.match.layers.test_real_layers import Wrapped, on_maps
from tests.match.layers.three_frameworks import Flax, Keras, Torch, keras, moved, saved

pytestmark = pytest.mark.xdist_group("layouts")
kl = keras.layers

MAPS = np.random.default_rng(0).normal(size=(2, 5, 5, 4)).astype("f4")


def randomized(module):
    torch.manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if "var" in name else -0.5, 1)
    return module.eval()


class Residual(nn.Module):
    def __init__(self, order):
        super().__init__()
        shapes = {"conv1": (4, 8, 3), "conv2": (8, 8, 3), "conv_skip": (4, 8, 1)}
        for name in order.split():
            is_conv = name in shapes
            layer = nn.Conv2d(*shapes[name], padding="same") if is_conv else nn.BatchNorm2d(8)
            self.add_module(name, layer)

    def forward(self, x):
        main = self.bn2(self.conv2(self.bn1(self.conv1(x)).tanh()))
        return main + self.bn_skip(self.conv_skip(x))


def residual(x, branch, tanh):
    """The block with its shortcut made first."""
    return branch(x, 1) + branch(tanh(branch(x, 3)), 3)


def residual_twin(kind):
    if kind == "flax":

        def branch(x, size):
            x = fl.Conv(8, (size, size))(x)
            return fl.BatchNorm(True)(x)

        return Flax(Wrapped(lambda x: residual(x, branch, fl.tanh)), MAPS)

    def branch(x, size):
        return kl.BatchNormalization(epsilon=1e-5)(kl.Conv2D(8, size, padding="same")(x))

    x = keras.Input(MAPS.shape[1:])
    twin = Keras(keras.Model(x, residual(x, branch, keras.ops.tanh)))
    if kind == "h5":
        twin.suffix, twin.save = ".weights.h5", twin.model.save_weights
    return twin


@pytest.mark.parametrize("kind", ["keras", "h5", "flax"])
def test_a_norm_goes_with_the_layer_that_it_follows(kind, tmp_path):
    twin = residual_twin(kind)
    fresh = saved(twin, tmp_path / "fresh")
    usual, shuffled = (
        "conv1 bn1 conv2 bn2 conv_skip bn_skip",
        "conv1 conv_skip bn_skip conv2 bn2 bn1",
    )
    for order, is_sorted in ((usual, False), (shuffled, False), (usual, True)):
        model = Torch(randomized(Residual(order)), on_maps)
        path = saved(model, tmp_path / "run")
        if is_sorted:
            save_file(model.module.state_dict(), path := tmp_path / "run.safetensors")
        twin.load(moved(fresh, path, tmp_path)[0])
        np.testing.assert_allclose(twin.outputs(MAPS), model.outputs(MAPS), 1e-4, 1e-4)


def test_norms_that_nothing_ties_to_their_branches_are_asked_about(files):
    paths = files(
        {"BatchNorm_0.scale": (8,), "BatchNorm_1.scale": (8,)}
        | {"Conv_0.kernel": (1, 1, 4, 8), "Conv_1.kernel": (3, 3, 4, 8)},
        {"wide.weight": (8, 4, 3, 3), "narrow.weight": (8, 4, 1, 1)}
        | {"first.weight": (8,), "second.weight": (8,)},
    )
    assert ckptfmt.match(*paths).unmatched.keys() == {"BatchNorm_0.scale", "BatchNorm_1.scale"}
    answered = ckptfmt.match(*paths, assume={"pairs": "BatchNorm_0:second"})
    assert sources(answered)["BatchNorm_1.scale"] == "first.weight"


@pytest.mark.parametrize("order", ["bn1 fc1 bn2 fc2 last", "fc1 bn1 fc2 bn2 last"])
def test_norms_that_stand_before_their_layers_are_not_taken_to_follow_them(order, tmp_path):
    names = order.split()
    module = nn.ModuleDict({n: nn.Linear(4, 4) if "fc" in n else nn.LayerNorm(4) for n in names})
    flow = nn.Sequential(*(module[name] for name in ("bn1", "fc1", "bn2", "fc2", "last")))
    model = Torch(randomized(module), lambda module, x: flow(x))
    layers = [kl.Dense(4) if n % 2 else kl.LayerNormalization(epsilon=1e-5) for n in range(5)]
    twin = Keras(keras.Sequential([keras.Input((4,)), *layers]))
    twin.load(moved(saved(twin, tmp_path / "fresh"), saved(model, tmp_path / "run"), tmp_path)[0])
    np.testing.assert_allclose(twin.outputs(MAPS[0, 0]), model.outputs(MAPS[0, 0]), atol=1e-4)


def test_a_last_norm_that_is_made_first_does_not_shift_the_others(tmp_path):
    def block():
        return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.Linear(6, 4))

    module = nn.ModuleDict({"last": nn.LayerNorm(4), "blocks": nn.Sequential(block(), block())})
    layers = [x for _ in "ab" for x in (kl.LayerNormalization(), kl.Dense(6), kl.Dense(4))]
    twin = Keras(keras.Sequential([keras.Input((4,)), *layers, kl.LayerNormalization()]))
    report = ckptfmt.match(saved(twin, tmp_path / "fresh"), saved(Torch(module), tmp_path / "run"))
    assert len(report.unmatched) == 6


def test_layers_that_must_be_parallel_are_not_paired_in_order(files):
    paths = files(
        {"Dense_0.kernel": (4, 8), "Dense_1.kernel": (4, 8), "Dense_2.kernel": (8, 4)},
        {"up.weight": (8, 4), "gate.weight": (8, 4), "down.weight": (4, 8)},
    )
    assert ckptfmt.match(*paths).unmatched.keys() == {"Dense_0.kernel", "Dense_1.kernel"}


LINEN_PAIR = {"Dense_0.kernel": (4, 4), "Dense_1.kernel": (4, 4)}


@pytest.mark.parametrize(
    "names", ["mix gate", "fc2 fc1", "fc fc1", "heads.0 heads.1", "out hidden"]
)
def test_the_order_of_declaration_counts_only_if_the_user_says_so(names, files):
    weights = [f"{name}.weight" for name in names.split()]
    source = dict.fromkeys([*weights, "bias"], (4, 4))
    paths = files(LINEN_PAIR, source)
    assert 'assume={"pairs": "in-order"}' in ckptfmt.match(*paths).unmatched["Dense_0.kernel"]
    assert list(sources(ckptfmt.match(*paths, assume={"pairs": "in-order"})).values()) == weights


@pytest.mark.parametrize("names", ["fc1 fc2", "fc fc2", "head.0 head.2", "stem mix", "hidden out"])
def test_names_that_make_a_sequence_give_the_order(names, files):
    weights = [f"{name}.weight" for name in names.split()]
    paths = files(LINEN_PAIR, dict.fromkeys([*weights, "bias"], (4, 4)))
    assert list(sources(ckptfmt.match(*paths)).values()) == weights


@pytest.mark.parametrize(
    "layers",
    [
        [
            ("ln_1", "LayerNorm_0", (8,)),
            ("attn.c_attn", "Dense_0", (8, 24)),
            ("attn.c_proj", "Dense_1", (8, 8)),
            ("ln_2", "LayerNorm_1", (8,)),
            ("mlp.c_fc", "Dense_2", (8, 32)),
            ("mlp.c_proj", "Dense_3", (32, 8)),
        ],
        [
            ("conv1", "Conv_0", (3, 3, 4, 8)),
            ("bn1", "BatchNorm_0", (8,)),
            ("conv2", "Conv_1", (3, 3, 8, 8)),
            ("bn2", "BatchNorm_1", (8,)),
            ("downsample.0", "conv_proj", (1, 1, 4, 8)),
            ("downsample.1", "norm_proj", (8,)),
        ],
    ],
    ids=["GPT-2", "ResNet"],
)
def test_usual_blocks_need_no_answers(layers, files):
    target, source, expected = {}, {}, {}
    for old, new, shape in layers:
        name = f"{new}.{'kernel' if shape[1:] else 'scale'}"
        target[name], source[f"{old}.weight"], expected[name] = shape, shape[::-1], f"{old}.weight"
    assert sources(ckptfmt.match(*files(target, source))) == expected


def test_two_frameworks_that_only_count_show_no_sequence(files):
    keras_names = {"dense_0/kernel": (4, 4), "dense_1/kernel": (4, 4)}
    assert ckptfmt.match(*files(LINEN_PAIR, keras_names)).unmatched.keys() == LINEN_PAIR.keys()


def test_the_weights_of_a_sequential_are_in_its_order(tmp_path):
    second, first = kl.Dense(4, "tanh"), kl.Dense(4, "tanh")
    model = Keras(keras.Sequential([keras.Input((4,)), first, second]))
    model.model.save_weights(tmp_path / "run.weights.h5")
    twin = Flax(
        Wrapped(lambda x: reduce(lambda x, _: fl.tanh(fl.Dense(4)(x)), "ab", x)), MAPS[0, 0]
    )
    twin.load(moved(saved(twin, tmp_path / "fresh"), tmp_path / "run.weights.h5", tmp_path)[0])
    np.testing.assert_allclose(twin.outputs(MAPS[0, 0]), model.outputs(MAPS[0, 0]), atol=1e-5)


def test_norms_that_keras_numbered_out_of_step_follow_their_layers(tmp_path):
    for _ in range(3):
        kl.BatchNormalization()
    x = keras.Input(MAPS.shape[1:])

    def branch(x, size):
        return kl.BatchNormalization(epsilon=1e-5)(kl.Conv2D(8, size, padding="same")(x))

    twin = keras.Model(x, residual(kl.Conv2D(4, 5, padding="same")(x), branch, keras.ops.tanh))
    twin.save_weights(fresh := tmp_path / "fresh.weights.h5")
    block = Residual("conv1 conv2 conv_skip bn1 bn2 bn_skip")
    model = Torch(randomized(nn.Sequential(nn.Conv2d(4, 4, 5, padding="same"), block)), on_maps)
    twin.load_weights(moved(fresh, saved(model, tmp_path / "run"), tmp_path)[0])
    np.testing.assert_allclose(twin(MAPS), model.outputs(MAPS), 1e-4, 1e-4)


def test_a_flatten_is_not_sized_by_a_convolution_that_is_only_declared_last(files):
    paths = files(
        {"a.kernel": (3, 3, 3, 4), "b.kernel": (3, 3, 4, 16), "fc.kernel": (64, 2)},
        {"b.weight": (16, 4, 3, 3), "a.weight": (4, 3, 3, 3), "fc.weight": (2, 64)},
    )
    assert '"flatten"' in ckptfmt.match(*paths).unmatched["fc.kernel"]


def test_equal_names_pair_though_one_side_has_more(files):
    source = dict.fromkeys(["pooler.weight", "k.weight", "q.weight"], (4, 4))
    report = ckptfmt.match(*files({"k.kernel": (4, 4), "q.kernel": (4, 4)}, source))
    assert sources(report) == {"k.kernel": "k.weight", "q.kernel": "q.weight"}
    assert list(report.unused) == ["pooler.weight"]
    report = ckptfmt.match(*files({"k.kernel": (4, 4), "new.kernel": (4, 4)}, {"k.weight": (4, 4)}))
    assert list(report.unmatched) == ["new.kernel"]


@pytest.mark.parametrize("stem", ["Dense_", "dense_"])
def test_names_that_count_from_different_numbers_are_not_equal(stem, files):
    target = {f"{stem}0.kernel": (4, 4), f"{stem}1.kernel": (4, 4)}
    report = ckptfmt.match(*files(target, {"dense_1.weight": (4, 4), "dense_2.weight": (4, 4)}))
    assert list(sources(report).values()) == ["dense_1.weight", "dense_2.weight"]


def test_pairs_takes_patterns(files):
    paths = files(
        {f"layers.{n}.{name}.kernel": (4, 4) for n in range(3) for name in ("q", "v")},
        {f"h.{n}.{name}.weight": (4, 4) for n in range(3) for name in ("query", "value")},
    )
    assert "{n}" in ckptfmt.match(*paths).advice[0]
    for answer in ("layers.{n}.v:h.{n}.value", "layers*q:h*query"):
        source_of = sources(ckptfmt.match(*paths, assume={"pairs": answer}))
        assert source_of["layers.2.q.kernel"] == "h.2.query.weight"
        assert source_of["layers.1.v.kernel"] == "h.1.value.weight"
    for wrong in ("layers.{n}.v:h.{m}.value", "*.k:*.value", "*.v:*.value", "layers.*:h.0.query"):
        with pytest.raises(ckptfmt.UsageError):
            ckptfmt.match(*paths, assume={"pairs": wrong})


def test_a_question_about_many_layers_is_printed_once(files, run, tmp_path):
    paths = files(
        {f"layers.{n}.{name}.kernel": (4, 4) for n in range(6) for name in ("q", "v")},
        {f"h.{n}.{name}.weight": (4, 4) for n in range(6) for name in ("query", "value")},
    )
    output = run("match", *paths, "-o", tmp_path / "rules.toml", status=1).output
    assert output.count("--assume pairs=") == 1
    assert "layers.0.q.kernel and 11 more" in output


def test_attention_of_dense_layers_goes_into_one_layer(tmp_path):
    module = nn.ModuleDict({f"{name}_proj": nn.Linear(4, 4) for name in ("k", "v", "q", "out")})

    def attend(module, x):
        heads = (module[f"{n}_proj"](x).unflatten(-1, (2, 2)).transpose(1, 2) for n in "qkv")
        mixed = nn.functional.scaled_dot_product_attention(*heads)
        return module["out_proj"](mixed.transpose(1, 2).flatten(2))

    model, x = Torch(randomized(module), attend), MAPS[0]
    twin = Flax(Wrapped(lambda x: fl.MultiHeadDotProductAttention(2)(x)), x)
    twin.load(moved(saved(twin, tmp_path / "fresh"), saved(model, tmp_path / "run"), tmp_path)[0])
    np.testing.assert_allclose(twin.outputs(x), model.outputs(x), atol=1e-4)
