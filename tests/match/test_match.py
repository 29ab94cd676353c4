"""What `match` does with its inputs and its output, whichever way it matches."""

import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint
from ckptfmt._frameworks import layer_registry
from ckptfmt._frameworks.layers import Form, LayerConventions, Template, Transposed
from ckptfmt.rules import dumps

W = np.random.default_rng(0).normal(size=(4, 3)).astype("f")


@pytest.fixture
def target(tmp_path):
    ckptfmt.save(Checkpoint(weights={"w": W.T}), tmp_path / "target.ckptfmt", fsync=False)
    return tmp_path / "target.ckptfmt"


@pytest.mark.parametrize("side", ["source", "target"])
def test_it_says_which_save_a_runs_folder_stood_for(target, tmp_path, run, side):
    with ckptfmt.Manager(tmp_path / "run") as manager:
        manager.save(Checkpoint(weights={"w": W + 1}, step=1))
        last = manager.save(Checkpoint(weights={"w": W}, step=2))
    paths = (target, tmp_path / "run") if side == "source" else (tmp_path / "run", target)
    report = ckptfmt.match(*paths)
    assert report.proven
    assert last.name in report.advice[0]
    assert last.name in run("match", *paths, "-o", tmp_path / "rules.toml").stdout


@pytest.mark.parametrize("name", ["target.ckptfmt", "source.npz", "other.pt", "no-suffix"])
def test_the_rules_never_replace_a_checkpoint(target, tmp_path, run, name):
    for other in ("source.npz", "other.pt", "no-suffix"):
        ckptfmt.save(Checkpoint(weights={"w": W}), tmp_path / other, fsync=False)
    before = (tmp_path / name).read_bytes()
    with pytest.raises(ckptfmt.RefusedError, match="never replaced by rules"):
        ckptfmt.match(target, tmp_path / "source.npz", tmp_path / name)
    run("match", target, tmp_path / "source.npz", "-o", tmp_path / name, "--force", status=1)
    assert (tmp_path / name).read_bytes() == before


def test_the_rules_replace_older_rules(target, tmp_path):
    (tmp_path / "rules.toml").write_text('[[rule]]\ndrop = "w"\n')
    report = ckptfmt.match(target, Checkpoint(weights={"w": W}), tmp_path / "rules.toml")
    assert dumps(report.rules) in (tmp_path / "rules.toml").read_text()


def test_a_new_framework_takes_only_its_conventions(tmp_path, monkeypatch):
    conventions = LayerConventions(
        name="haiku",
        separator="/",
        telltale=r"/w$",
        templates=[Template(("dense",), {"kernel": "w", "bias": "b"})],
        forms={"dense": Form([Transposed()], rank=2)},
    )
    monkeypatch.setitem(layer_registry.CONVENTIONS, "haiku", conventions)
    paths = [tmp_path / name for name in ("target.ckptfmt", "rules.toml", "out.ckptfmt")]
    target, rules, output = paths
    zeros = {"linear/w": np.zeros((3, 4), "f"), "linear/b": np.zeros(4, "f")}
    ckptfmt.save(Checkpoint(weights=zeros), target, fsync=False)
    source = Checkpoint(weights={"fc.weight": W, "fc.bias": W[:, 0]})
    assert ckptfmt.match(target, source, rules).unmatched == {}
    ckptfmt.reset(target, source, output, rules=rules, fsync=False)
    with ckptfmt.load(output) as result:
        np.testing.assert_array_equal(result.weights["linear/w"].numpy(), W.T)
        np.testing.assert_array_equal(result.weights["linear/b"].numpy(), W[:, 0])
