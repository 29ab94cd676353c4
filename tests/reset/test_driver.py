"""What the driver promises of any target."""

import signal

import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, RefusedError
from ckptfmt._model.findings import Caution, Conflict, Remedy, Unfilled
from ckptfmt._model.options import option, spelt_as_flags
from ckptfmt._reset.driver import reset_target
from ckptfmt._reset.policy import Policy
from ckptfmt._reset.target import Target, View
from ckptfmt._storage.format import ReadResult

SOURCE = ReadResult(Checkpoint(weights={"w": np.ones(2)}))


class Recorder(Target):
    """Notes each call, and gets Ctrl-C in the one that is named."""

    def __init__(self, findings=(), interrupted=None):
        self.findings, self.interrupted, self.calls = list(findings), interrupted, []

    def note(self, call):
        if call == self.interrupted:
            signal.raise_signal(signal.SIGINT)
        self.calls.append(call)

    def view(self, source, undo):
        undo.append(lambda: self.calls.append("undo"))
        self.note("view")
        return View(Checkpoint(weights={"w": np.zeros(2)}), source)

    def prepare(self, plan):
        self.note("prepare")
        return self.findings

    def stage(self, plan, undo):
        self.note("stage")
        return [Caution("staged")]

    def commit(self):
        self.note("commit")


@pytest.fixture
def ctrl_c():
    """A background job starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_a_targets_own_findings_go_by_the_same_policies():
    findings = [Unfilled("state/scheduler", "state")]
    with pytest.raises(RefusedError, match="state/scheduler"):
        reset_target(target := Recorder(findings), SOURCE, Policy())
    assert target.calls == ["view", "prepare", "undo"]

    report = reset_target(target := Recorder(findings), SOURCE, Policy(missing="keep"))
    assert target.calls == ["view", "prepare", "stage", "commit"]
    assert ([item.name for item in report.kept], report.warnings) == (
        ["state/scheduler"],
        ["staged"],
    )


def test_one_remedy_is_spelt_for_either_interface():
    conflict = Conflict("It is stuck", (Remedy("frees it", (option("optimizer", "fresh"),)),))
    with pytest.raises(RefusedError, match='It is stuck; optimizer="fresh" frees it.'):
        reset_target(Recorder([conflict]), SOURCE, Policy())
    with spelt_as_flags(), pytest.raises(RefusedError, match="; --optimizer fresh frees it."):
        reset_target(Recorder([conflict]), SOURCE, Policy())


@pytest.mark.parametrize(
    ("interrupted", "calls"),
    [("stage", ["view", "prepare", "undo"]), ("commit", ["view", "prepare", "stage", "commit"])],
)
@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_undoes_a_stage_and_waits_for_a_commit(interrupted, calls):
    with pytest.raises(KeyboardInterrupt):
        reset_target(target := Recorder(interrupted=interrupted), SOURCE, Policy())
    assert target.calls == calls


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_between_two_arrays_leaves_both_new(monkeypatch):
    arrays, copy = {"a": np.zeros(2), "b": np.zeros(2)}, np.copyto
    source = Checkpoint(weights={"a": np.ones(2), "b": np.ones(2)})

    def copy_and_interrupt(array, values):
        copy(array, values)
        if array is arrays["a"]:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(np, "copyto", copy_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        ckptfmt.reset_weights(arrays, source)
    assert [array.tolist() for array in arrays.values()] == [[1, 1], [1, 1]]
