import io
import json
import shutil
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, DType, Manager, Tensor
from ckptfmt._model.blob import Generated
from ckptfmt._report.curves import Curves
from ckptfmt._report.distribution import BINS, Distribution


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def at(step, value=1.0, **weights):
    return Checkpoint(weights={"w": np.full(4, value, "f4"), **weights}, step=step)


def test_diff_names_the_diverging_layer_first(diverging_run, run):
    for step in (35, 40):
        lines = run("diff", diverging_run.path(25), diverging_run.path(step), status=1).stdout
        assert "blocks.2.linear1." in lines.splitlines()[2]
        assert len(lines.splitlines()) < 35


def test_the_report_leads_with_the_diverging_layer(diverging_run, run):
    folder = diverging_run.path(5).parent
    result = json.loads(run("report", folder, "-o", "report.html", "--json").stdout)
    assert [save["step"] for save in result["saves"]] == list(range(5, 56, 5))
    assert result["largest_change"]["tensor"].startswith("blocks.2.linear1.")
    first = result["first_non_finite"]
    assert first["tensor"].startswith("blocks.2.linear1.")
    for save in result["saves"]:
        findings = ckptfmt.validate(save["path"]).findings
        assert save["counts"] == Counter(finding.id for finding in findings)
        assert bool(findings) == (save["step"] >= first["step"])
    assert "blocks.2.linear1." in run("report", folder, "-o", "report.html", "--force").stdout


@pytest.mark.parametrize("name", ["step-0000000{}.ckptfmt", "epoch_{}.pt"])
def test_every_save_of_a_run_in_an_archive_is_reported(tmp_path, name):
    (tmp_path / "run").mkdir()
    for step in (1, 2, 3):
        ckptfmt.save(at(step, step), f"run/{name.format(step)}")
    shutil.make_archive("packed", "gztar", tmp_path, "run")
    saves = ckptfmt.report("packed.tar.gz", "report.html").saves
    assert [save.path for save in saves] == [f"packed.tar.gz/{name.format(n)}" for n in (1, 2, 3)]


def test_any_formats_are_put_in_the_order_of_their_steps():
    stream = io.BytesIO()
    ckptfmt.save(at(4, 8.5), stream)
    ckptfmt.save(at(3, 8), "a.pt")
    ckptfmt.save(at(1, 1), "b.npz")
    result = ckptfmt.report([stream, "a.pt", "b.npz", at(2, 2)], io.BytesIO())
    assert [save.step for save in result.saves] == [1, 2, 3, 4]
    assert (result.largest_change.step, result.largest_change.relative) == (3, 3)
    assert result.first_non_finite is None


def test_each_tensor_is_read_at_most_twice_and_progress_ends_at_the_total():
    reads, told = Counter(), []

    def counting(step):
        def generate():
            reads[step] += 1
            yield np.full(4, step, "f4").tobytes()

        tensor = Tensor._lazy(DType.FLOAT32, (4,), Generated(16, generate))
        return Checkpoint(weights={"w": tensor, "tied": tensor}, step=step)

    ckptfmt.report(map(counting, (1, 2, 3)), "page", progress=lambda *counts: told.append(counts))
    assert reads == {1: 2, 2: 2, 3: 1}
    assert told[-1] == (48, 48)


def test_a_mask_is_not_the_first_non_finite_value():
    mask = {"attn.mask": np.float32([0, -np.inf])}
    first = ckptfmt.report([at(1, **mask), at(2, np.inf, **mask)], "page").first_non_finite
    assert (first.step, first.tensor, first.others) == (2, "w", 0)
    assert ckptfmt.report(at(1, np.nan), "page").first_non_finite.step == 1


def test_damage_is_a_finding_of_its_save_alone():
    manager = Manager("run")
    for step in (1, 2, 3, 4):
        manager.save(at(step, step))
    manager.path(2).write_bytes(manager.path(2).read_bytes()[:-1] + b"!")
    manager.path(3).write_bytes(b"no checkpoint")
    saves = ckptfmt.report("run", "page").saves
    assert [(save.step, len(save.findings)) for save in saves] == [(1, 0), (2, 1), (3, 1), (4, 0)]


def test_a_rollback_is_no_change_of_the_weights():
    manager = Manager("run")
    for step, value in ((1, 100), (2, 150), (3, 1)):
        manager.save(at(step, value))
    manager.load(step=2).close()
    manager.save(at(4, 160))
    result = ckptfmt.report("run", "page")
    assert [save.abandoned for save in result.saves] == [False, False, True, False]
    assert result.largest_change.step == 3


def test_a_trainers_log_gives_the_curves():
    log = [{"step": step, "loss": 1 / step, "learning_rate": 0.5, "epoch": 1} for step in (1, 2)]
    document = Tensor(np.frombuffer(json.dumps({"log_history": log}).encode(), "u1"))
    curves = Curves()
    curves.add(2, replace(at(2), state={"trainer_state.json": document, "score": 3}), None)
    metrics, rates = curves.metrics_and_rates(x_is_step=True)
    assert metrics == {"loss": [(1, 1), (2, 0.5)], "score": [(2, 3)]}
    assert rates == {"learning_rate": [(1, 0.5), (2, 0.5)]}


@pytest.mark.parametrize("seed", range(20))
def test_one_pass_gives_numpys_histogram_and_moments(seed):
    random = np.random.default_rng(seed)
    scales = 10.0 ** random.integers(-20, 20, 2)
    runs = [
        random.choice(scales) * (random.choice([0, 1, 1000]) + random.normal(size=size))
        for size in random.integers(1, 50, 5)
    ]
    distribution, values = Distribution(), np.concatenate(runs)
    for run in (np.array([np.nan, np.inf]), *runs):
        distribution.add(run)
    edges = (distribution.first_bin + np.arange(BINS + 1)) * distribution.width
    assert distribution.counts.tolist() == np.histogram(values, edges)[0].tolist()
    assert (distribution.counts.sum(), distribution.nans) == (values.size, 1)
    expected = [values.mean(), values.std(), np.linalg.norm(values)]
    np.testing.assert_allclose([distribution.mean, distribution.std, distribution.norm], expected)


def test_it_never_replaces_a_checkpoint(run):
    ckptfmt.save(at(1), "save")
    assert "never replaced" in run("report", "save", "-o", "save", "--force", status=1).stderr


def test_without_plotly_it_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    assert "ckptfmt[report]" in run("report", "save", "-o", "page", status=1).stderr
