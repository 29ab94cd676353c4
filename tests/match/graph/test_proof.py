"""Rules that rebuild a graph today, and must be right for later weights too, or refuse them."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import ckptfmt
from ckptfmt import Checkpoint, RefusedError
from tests.match.graph import models, trials
from tests.match.graph.random_models import Formula, train


class Case:
    """A model, its graph, and the rules from the weights that it was exported with."""

    def __init__(self, folder, model, shape, exporter="legacy", optimizer="plain"):
        self.model, self.x = model.eval(), torch.randn(shape)
        self.graph, self.out, self.rules = (folder / n for n in ("g.onnx", "out.onnx", "r.toml"))
        models.export(model, (self.x,), self.graph, exporter)
        trials.optimize(self.graph, optimizer, self.graph)
        self.report = ckptfmt.match(self.graph, self.weights(), self.rules)

    def weights(self):
        state = self.model.state_dict()
        return Checkpoint(weights={name: tensor.numpy().copy() for name, tensor in state.items()})

    def error(self, graph=None, **options):
        options = {"rules": self.rules, "fsync": False} | options
        ckptfmt.reset(graph or self.graph, self.weights(), self.out, **options)
        return models.error(self.out, self.model, (self.x,))


@pytest.fixture
def case(tmp_path):
    torch.manual_seed(0)
    return lambda *args, **options: Case(tmp_path, *args, **options)


def nudge(*tensors):
    noise = 0.3 * torch.rand(tensors[0].shape)
    for tensor in tensors:
        tensor.data += noise


@pytest.mark.parametrize(
    ("layer", "groups", "optimizer"),
    [(nn.ConvTranspose2d, 2, "plain"), (nn.Conv2d, 1, "onnxslim")],
)
def test_a_folded_bias_of_zeros_is_put_back(case, layer, groups, optimizer):
    model = nn.Sequential(layer(4, 4, 3, groups=groups, bias=False), nn.BatchNorm2d(4))
    exported = case(model, (2, 4, 5, 5), "dynamo", optimizer)
    for graph in (exported.graph, exported.out):  # The rules also fit what they made.
        train(model)
        assert exported.error(graph) < 1e-5


def test_merged_norms_are_parted_by_their_nodes_and_a_constant_stays(case):
    norms = [nn.LayerNorm(4), nn.LayerNorm(4, elementwise_affine=False), nn.LayerNorm(4)]
    model = nn.Sequential(*(each for norm in norms for each in (nn.Linear(4, 4), norm)))
    exported = case(model, (2, 4), optimizer="ort-basic")
    for graph in (exported.graph, exported.out):
        train(model)
        assert exported.error(graph) < 1e-5


def test_without_rules_a_weight_that_also_serves_as_a_constant_is_refused(case):
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4, 1e-5, False))
    exported = case(model, (2, 4), "dynamo")
    train(model)
    assert exported.error() < 1e-5
    with pytest.raises(RefusedError, match="merged it with another tensor"):
        exported.error(rules=None, extra="ignore", missing="keep")


def test_branches_that_were_merged_must_stay_equal(case):
    layer = nn.Linear(4, 4)
    model = Formula(lambda m, x: m.a(x) * m.b(x).cos(), a=layer, b=copy.deepcopy(layer))
    exported = case(model, (2, 4), optimizer="ort-basic")
    nudge(model.a.weight, model.b.weight)
    assert exported.error() < 1e-5
    nudge(model.b.weight)
    with pytest.raises(RefusedError, match=r"could be any of 'a\.weight', 'b\.weight'"):
        exported.error(extra="ignore")


def test_untrained_norms_are_not_told_apart_by_their_numbers(case):
    parts = {f"conv{n}": nn.Conv2d(4, 4, 1) for n in (1, 2)}
    parts |= {f"bn{n}": nn.BatchNorm2d(4) for n in (1, 2)}
    model = Formula(lambda m, x: m.bn2(m.conv1(x)) + m.bn1(m.conv2(x)).tanh(), **parts)
    exported = case(model, (1, 4, 3, 3))
    nudge(model.conv1.weight)
    nudge(model.bn1.running_var, model.bn2.running_var)
    assert exported.error() < 1e-5
    nudge(model.bn1.bias)
    with pytest.raises(RefusedError, match="could be any of"):
        exported.error()


def test_a_slice_is_told_from_the_weight_that_equals_it(case):
    def formula(m, x):
        return x * m.token + torch.cat([m.table[:, :1], m.table[:, 1:].sin()], 1)

    table = torch.randn(1, 3, 4)
    exported = case(Formula(formula, token=table[:, :1].clone(), table=table), (2, 3, 4))
    train(exported.model)
    assert exported.error() < 1e-5


def test_a_weight_that_completes_a_copy_of_another_is_not_taken_for_unused(case):
    table = torch.randn(3, 4)
    model = Formula(
        lambda m, x: x + torch.cat([m.token, m.table[1:]]), token=table[:1].clone(), table=table
    )
    exported = case(model, (3, 4))
    nudge(model.token)
    with pytest.raises(RefusedError, match="'token'"):
        exported.error()


def test_an_identity_matrix_is_not_taken_for_its_transpose(case):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 4))
    nn.init.eye_(model[0].weight)
    exported = case(model, (2, 3, 4), "dynamo", "onnxslim")
    train(model)
    with pytest.raises(RefusedError, match="could be any of"):
        exported.error()


@pytest.mark.parametrize(
    ("formula", "start", "words"),
    [
        (lambda m, x: m.g * m.fc(x) + (1 - m.g) * x, torch.zeros(4), "'g' has changed"),
        (lambda m, x: m.g.abs() * m.fc(x).sin(), torch.linspace(0.2, 0.9, 4) ** 3, "'abs'"),
    ],
)
def test_a_formula_that_had_no_effect_is_noticed_after_an_optimizer(case, formula, start, words):
    exported = case(Formula(formula, fc=nn.Linear(4, 4), g=start), (2, 4), optimizer="onnxslim")
    train(exported.model)
    with pytest.raises(RefusedError, match=words):
        exported.error(extra="ignore", missing="keep")


def test_a_kernel_that_an_optimizer_rescaled_under_its_own_name(case):
    fixed = torch.rand(4, 1, 1) + 0.5
    model = Formula(lambda m, x: m.conv(x) * m.fixed, conv=nn.Conv2d(4, 4, 3), fixed=fixed)
    exported = case(model, (1, 4, 5, 5), optimizer="onnxsim")
    with pytest.raises(RefusedError, match="can't be renewed"):
        exported.error(extra="ignore", missing="keep")


def test_tables_of_positions_are_constants_and_a_sum_over_a_weight_is_not(case):
    fixed = torch.arange(6)[:, None] * 0.3 ** torch.arange(4)
    model = Formula(lambda m, x: m.fc(x) * m.fixed.cos(), fc=nn.Linear(4, 4), fixed=fixed)
    exported = case(model, (2, 6, 4), optimizer="ort-basic")
    train(model)
    assert exported.error() < 1e-5
    model = Formula(lambda m, x: m.fc(x).sin() - m.fc.weight.square().sum(1), fc=nn.Linear(4, 4))
    assert case(model, (2, 6, 4), optimizer="ort-basic").report.unmatched


@pytest.mark.parametrize(("heads", "exporter"), [(1, "legacy"), (3, "dynamo")])
def test_a_lookup_of_relative_positions_as_in_swin(case, heads, exporter):
    index = (torch.arange(4)[:, None] - torch.arange(4) + 3).flatten()

    windows = torch.zeros(2, 1, 4, 4)
    windows[1, :, :2, 2:] = windows[1, :, 2:, :2] = -100

    def formula(m, x):
        bias = m.table[index].view(4, 4, -1).permute(2, 0, 1)[None]
        return (x + (bias + m.fixed)).softmax(-1) + bias

    model = Formula(formula, table=torch.randn(7, heads), fixed=windows)
    exported = case(model, (2, heads, 4, 4), exporter)
    train(model)
    assert exported.error() < 1e-5


def test_a_buffer_that_no_checkpoint_has_stays_once_the_metadata_is_gone(case):
    layer = Formula(lambda m, x: m.fc(x - m.fixed), fc=nn.Linear(4, 4), fixed=torch.randn(4))
    exported = case(nn.Sequential(layer), (2, 4), "dynamo", "onnxslim")
    train(exported.model)
    assert exported.error() < 1e-5


def test_an_untrained_norm_that_never_ran_may_change(case):
    model = Formula(lambda m, x: m.norm(m.fc(x)), fc=nn.Linear(4, 4), norm=nn.LayerNorm(4))
    model.pooler_norm = nn.LayerNorm(4)
    exported = case(model, (2, 4))
    train(model)
    assert exported.error() < 1e-5


def test_a_gate_may_have_been_folded_into_a_weight_of_its_module(case):
    parts = {"w": torch.randn(4, 4), "g": torch.ones(4)}
    exported = case(Formula(lambda m, x: x @ (m.w * m.g) + m.g * x, **parts), (2, 4))
    nudge(exported.model.g)
    with pytest.raises(RefusedError, match="'g' has changed"):
        exported.error()


def test_a_fold_of_zeros_has_the_eps_of_the_others(case):
    blocks = [nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, 1e-2)) for _ in range(2)]
    nn.init.zeros_(blocks[1][1].weight)
    exported = case(nn.Sequential(*blocks), (1, 4, 3, 3))
    train(exported.model)
    assert exported.error() < 1e-5


def test_stored_rules_that_drop_a_folded_bias_hold_while_it_is_zero(case):
    model = nn.Sequential(nn.ConvTranspose2d(4, 4, 1, bias=False), nn.BatchNorm2d(4))
    exported = case(model, (1, 4, 3, 3), "dynamo")
    exported.rules.write_text(
        f"""graph = "{exported.report.rules.graph}"
        proven = true
        [[rule]]
        from = ["0.weight", "1.weight", "1.bias", "1.running_mean", "1.running_var"]
        to = ["0.weight", "0.weight~new"]
        steps = [{{ fold_batch_norm = {{ eps = 1e-05, axis = 1 }} }}]
        [[rule]]
        drop = "0.weight~new"
        """
    )
    nudge(model[0].weight)
    assert exported.error() < 1e-5
    nudge(model[1].bias)
    with pytest.raises(RefusedError, match="no longer zero"):
        exported.error()


@pytest.mark.parametrize("exporter", ["legacy", "dynamo"])
@pytest.mark.parametrize("start", [torch.randn, torch.zeros])
def test_a_parameter_that_is_also_an_output(case, exporter, start):
    model = Formula(lambda m, x: (m.fc(x), m.log_std), fc=nn.Linear(4, 4), log_std=start(4))
    exported = case(model, (2, 4), exporter)
    train(model)
    ckptfmt.reset(exported.graph, exported.weights(), exported.out, rules=exported.rules)
    session = trials.onnxruntime.InferenceSession(exported.out)
    outputs = session.run(None, {session.get_inputs()[0].name: exported.x.numpy()})
    for actual, expected in zip(outputs, model(exported.x), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)


def test_weights_in_constant_nodes(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).eval(), torch.randn(2, 4)
    nn.init.zeros_(model[0].bias)
    graph, source, out = (tmp_path / name for name in ("g.onnx", "s.pt", "out.onnx"))
    with pytest.warns(DeprecationWarning):  # noqa: PT030 - torch words it anew in each release.
        frozen = torch.jit.freeze(torch.jit.trace(model, x))
    models.export(frozen, (x,), graph, "legacy")
    torch.save(model.state_dict(), source)
    rules = ckptfmt.match(graph, source).rules
    train(model)
    torch.save(model.state_dict(), source)
    ckptfmt.reset(graph, source, out, rules=rules)
    assert models.error(out, model, (x,)) < 1e-5


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_diverged_weight_is_refused(case, value):
    exported = case(nn.Linear(4, 4), (2, 4))
    exported.model.bias.data[1] = value
    with pytest.raises(RefusedError, match=r"NaN or infinity .*'bias'"):
        exported.error(rules=None)


def test_a_keras_model_as_tf2onnx_leaves_it(tmp_path):
    """The first norm is folded into its kernel, and the second is a product and a sum."""
    rng = np.random.default_rng(0)
    parts = ("gamma", "beta", "moving_mean", "moving_variance")

    def weights():
        shapes = {"conv2d/kernel": (3, 3, 4, 4)} | {f"bn{i}/{p}": (4,) for i in "12" for p in parts}
        return {name: rng.uniform(0.5, 2, shape).astype("f") for name, shape in shapes.items()}

    def tensors(source):
        scales = [
            source[f"bn{i}/gamma"] / np.sqrt(source[f"bn{i}/{parts[3]}"] + 1e-3) for i in "12"
        ]
        shifts = [
            source[f"bn{i}/beta"] - source[f"bn{i}/moving_mean"] * scale
            for i, scale in zip("12", scales, strict=True)
        ]
        return {
            "m/conv2d/convolution/merged_input:0": (source["conv2d/kernel"] * scales[0]).transpose(
                3, 2, 0, 1
            ),
            "m/bn1/batchnorm/sub:0": shifts[0],
            "m/bn2/batchnorm/mul:0": scales[1].reshape(1, 4, 1, 1),
            "const_fold_opt__7": shifts[1].reshape(1, 4, 1, 1),
        }

    old, new = weights(), weights()
    kernel, bias, scale, shift = tensors(old)
    nodes = [
        helper.make_node("Conv", ["x", kernel, bias], ["a"]),
        helper.make_node("Mul", ["a", scale], ["b"]),
        helper.make_node("Add", ["b", shift], ["y"]),
    ]
    held = [numpy_helper.from_array(array, name) for name, array in tensors(old).items()]
    x, y = ([helper.make_tensor_value_info(name, 1, None)] for name in "xy")
    model = helper.make_model(helper.make_graph(nodes, "g", x, y, held), producer_name="tf2onnx")
    onnx.save(model, tmp_path / "g.onnx")
    rules = ckptfmt.match(tmp_path / "g.onnx", Checkpoint(weights=old)).rules
    ckptfmt.reset_weights(model, Checkpoint(weights=new), rules=rules)
    for tensor in model.graph.initializer:
        expected = tensors(new)[tensor.name]
        np.testing.assert_allclose(numpy_helper.to_array(tensor), expected, atol=1e-5)
