"""Refreshing what torch's exporters write, judged by onnxruntime."""

import copy
import functools

import onnx
import pytest
import torch

import ckptfmt
from tests.match.graph import models

DEFAULT = ["legacy", "dynamo"]
UNFOLDED = ["legacy unfolded", "dynamo unfolded"]
REWRITTEN = ["bert", "gpt2", "conv", "lstm", "gru", "wide lstm", "mlp on sequences"]


def cases(names, exporters, trained=(True,)):
    """Tests of one export run in one process, which then exports once."""
    listed = [
        (name, exporter, state) for name in names for exporter in exporters for state in trained
    ]
    marked = [
        pytest.param(case, id="-".join(map(str, case)), marks=pytest.mark.xdist_group(case[0]))
        for case in listed
    ]
    return pytest.mark.parametrize("export", marked, indirect=True)


class Export:
    """A graph, the checkpoint that it came from, and a changed model with its checkpoint."""

    def __init__(self, folder, name, exporter, trained):
        self.graph, self.old, self.new = (folder / n for n in ("graph.onnx", "old.pt", "new.pt"))
        self.out, self.rules = folder / "out.onnx", folder / "rules.toml"
        self.original, self.inputs = models.build(name, trained)
        models.export(self.original, self.inputs, self.graph, exporter)
        self.changed = models.perturb(copy.deepcopy(self.original))
        torch.save(self.original.state_dict(), self.old)
        torch.save(self.changed.state_dict(), self.new)
        assert models.error(self.graph, self.changed, self.inputs) > 1e-3

    def error(self, source=None, **options):
        ckptfmt.reset(self.graph, source or self.new, self.out, fsync=False, **options)
        onnx.checker.check_model(self.out)
        return models.error(self.out, self.changed, self.inputs)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return functools.cache(lambda case: Export(tmp_path_factory.mktemp("export"), *case))


@pytest.fixture
def export(request, exports):
    return exports(request.param)


@cases([*REWRITTEN, "computed", "weight norm"], DEFAULT)
def test_proven_rules_refresh_the_graph(export):
    report = ckptfmt.match(export.graph, export.old, export.rules)
    assert (report.proven, report.unmatched, report.unused) == (True, {}, {})
    assert export.error(rules=export.rules) < 1e-5


@cases(REWRITTEN, DEFAULT)
@pytest.mark.parametrize(
    "options", [{}, {"extra": "ignore", "missing": "keep"}], ids=["strict", "lax"]
)
def test_without_rules_it_is_refused_however_lax_the_options(export, options):
    with pytest.raises(ckptfmt.RefusedError, match=r"ckptfmt\.match\(target, source\)"):
        export.error(**options)


@cases(["mlp"], DEFAULT)
def test_an_mlp_needs_no_rules(export):
    assert export.error() < 1e-5


@cases(["bert", "gpt2", "conv", "lstm", "gru", "computed"], UNFOLDED)
def test_an_unfolded_export_needs_no_rules(export):
    assert export.error() < 1e-5


def check_unproven_rules(export):
    report = ckptfmt.match(export.graph, export.new, export.rules)
    assert (report.proven, report.unmatched) == (False, {})
    assert "UNPROVEN" in export.rules.read_text()
    assert export.error(rules=export.rules) < 1e-5


@cases(["lstm", "gru", "wide lstm", "mlp on sequences"], DEFAULT)
def test_another_checkpoint_gives_unproven_rules(export):
    check_unproven_rules(export)


@cases(["bert", "gpt2"], ["legacy"])
def test_another_checkpoint_gives_unproven_rules_for_whole_tables(export):
    check_unproven_rules(export)


@cases(["bert", "gpt2"], ["dynamo"])
def test_the_rows_of_a_folded_lookup_are_not_guessed_from_another_checkpoint(export):
    report = ckptfmt.match(export.graph, export.new)
    assert report.unmatched
    assert all(name.startswith("embedding") for name in report.unmatched)
    assert any("that the graph was exported from" in line for line in report.advice)
    with pytest.raises(ckptfmt.RefusedError, match="embedding_1"):
        export.error(rules=report.rules, extra="ignore", missing="keep")


@cases(["conv"], DEFAULT)
def test_an_eps_that_the_graph_doesnt_have_is_said_to_be_assumed(export):
    report = ckptfmt.match(export.graph, export.new, export.rules)
    is_assumed = any('assume={"eps": ' in line for line in report.advice)
    assert is_assumed == (export.error(rules=export.rules) > 1e-5)


@cases(["bert", "gpt2", "conv"], DEFAULT, trained=[False])
def test_what_was_merged_before_training_is_parted_and_the_rules_still_fit(export):
    ckptfmt.match(export.graph, export.old, export.rules)
    assert export.error(rules=export.rules) < 1e-5
    ckptfmt.reset(export.out, export.old, export.out, rules=export.rules)
    assert models.error(export.out, export.original, export.inputs) < 1e-5


@cases(["gated"], ["dynamo"], trained=[False])
def test_a_deleted_parameter_is_named_once_it_matters(export):
    ckptfmt.match(export.graph, export.old, export.rules)
    ckptfmt.reset(export.graph, export.old, None, rules=export.rules)
    for options in ({"rules": export.rules}, {}):
        with pytest.raises(ckptfmt.RefusedError, match="'gain'"):
            export.error(extra="ignore", **options)


@cases(["weight norm"], ["dynamo"])
def test_what_cannot_be_bound_is_named_with_the_way_round_it(export, run):
    result = run("match", export.graph, export.new, "-o", export.rules, "--force", status=1)
    assert "original1" in result.stdout
    assert "optimize=False" in result.stdout
    with pytest.raises(ckptfmt.RefusedError, match="original1"):
        export.error(rules=export.rules, extra="ignore", missing="keep")


@cases(["bert", "conv", "lstm"], DEFAULT)
def test_values_alone_bind_a_graph_without_metadata_to_other_names(export, tmp_path):
    model = onnx.load(export.graph)
    for part in (model.graph, *model.graph.node, *model.graph.value_info):
        part.ClearField("metadata_props")
    for node in model.graph.node:
        node.name = ""
    stripped = copy.copy(export)
    onnx.save(model, tmp_path / "stripped.onnx")
    stripped.graph = tmp_path / "stripped.onnx"
    with pytest.raises(ckptfmt.RefusedError):
        stripped.error(extra="ignore", missing="keep")
    for name, module in (("old.pt", export.original), ("new.pt", export.changed)):
        torch.save(module.state_dict(prefix="module."), tmp_path / name)
    rules = ckptfmt.match(stripped.graph, tmp_path / "old.pt").rules
    assert stripped.error(tmp_path / "new.pt", rules=rules) < 1e-5


@cases(["conv"], ["dynamo"])
def test_rules_dont_excuse_momentum_and_work_in_memory(export, tmp_path):
    optimizer = torch.optim.SGD(export.changed.parameters(), 0, momentum=0.9)
    export.changed(*export.inputs).sum().backward()
    optimizer.step()
    torch.save(
        {"model": export.changed.state_dict(), "opt": optimizer.state_dict()}, tmp_path / "run"
    )
    rules, model = ckptfmt.match(export.graph, export.old).rules, onnx.load(export.graph)
    with pytest.raises(ckptfmt.RefusedError, match="optimizers/main/0.weight/momentum_buffer"):
        ckptfmt.reset_weights(model, tmp_path / "run", rules=rules)
    ckptfmt.reset_weights(model, tmp_path / "run", rules=rules, optimizer="ignore")
    assert models.error(model.SerializeToString(), export.changed, export.inputs) < 1e-5


@cases(["mlp on sequences"], ["legacy"])
def test_rules_refuse_another_graph(export, exports):
    rules = ckptfmt.match(export.graph, export.old).rules
    with pytest.raises(ckptfmt.RefusedError, match="another graph"):
        exports(("mlp on sequences", "dynamo", True)).error(rules=rules)


@cases(["mlp on sequences"], ["legacy"])
def test_quantized_weights_are_refused_by_name(export, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(export.graph, tmp_path / "q.onnx")
    with pytest.raises(ckptfmt.RefusedError, match=r"are quantized .*MatMul_\d+_quantized'"):
        ckptfmt.reset(tmp_path / "q.onnx", export.new, None, extra="ignore", missing="keep")
    assert "it is quantized" in ckptfmt.match(tmp_path / "q.onnx", export.old).unmatched.values()


class ThroughData(torch.nn.Linear):
    def forward(self, x):
        return x @ self.weight.data + self.bias


def test_a_parameter_that_became_a_constant(tmp_path, monkeypatch):
    monkeypatch.setitem(models.MODELS, "data", lambda: (ThroughData(4, 4), (torch.randn(2, 4),)))
    export = Export(tmp_path, "data", "legacy", True)
    with pytest.raises(ckptfmt.RefusedError, match="may be in the graph as constants: 'weight'"):
        export.error(extra="ignore")
    assert export.error(rules=ckptfmt.match(export.graph, export.old).rules) < 1e-5
