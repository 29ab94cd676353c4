import io
import json
import struct
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors
import torch
from onnx import TensorProto, helper, numpy_helper

import ckptfmt
import ckptfmt.torch
from ckptfmt import Checkpoint, Group, Optimizer
from ckptfmt._checks.findings import SEVERITIES
from ckptfmt.testing import assert_valid

ROLES = {"m": "first_moment", "v": "second_moment"}


def healthy(weights=(), slots=(), **changes):
    """With these weights and these slots of "a" changed; None takes one out."""

    def without_none(mapping):
        return {key: value for key, value in mapping.items() if value is not None}

    usual = {"m": np.ones(3), "v": np.ones(3), "step": 5}
    optimizer = Optimizer(
        algorithm="adam",
        groups=[Group("ab", {"lr": 0.1})],
        slots={"a": without_none(usual | dict(slots)), "b": usual},
        roles=ROLES,
    )
    all_weights = without_none({"a": np.ones(3), "b": np.ones(3)} | dict(weights))
    whole = Checkpoint(weights=all_weights, optimizers={"main": optimizer}, step=5)
    return replace(whole, **changes)


def ids(checkpoint, **options):
    return [finding.id for finding in ckptfmt.validate(checkpoint, **options).findings]


def bad(value, dtype=float):
    return np.array([1, value, 1], dtype)


FAULTS = [
    ("nan", "a", healthy({"a": bad(np.nan)})),
    ("nan", "a", healthy({"a": bad(np.nan, ckptfmt.DType.BFLOAT16.numpy())})),
    ("nan", "a", healthy({"a": bad(np.nan, ckptfmt.DType.FLOAT8_E4M3FN.numpy())})),
    ("nan", "optimizers/main/a/m", healthy(slots={"m": bad(np.nan, complex)})),
    ("inf", "b", healthy({"b": bad(-np.inf, "f2")})),
    ("inf", "optimizers/main/a/v", healthy(slots={"v": bad(np.inf)})),
    ("negative-moment", "optimizers/main/a/v", healthy(slots={"v": bad(-1e-30)})),
    ("slot-without-weight", "optimizers/main/a/m", healthy({"a": None})),
    ("slot-shape", "optimizers/main/a/m", healthy(slots={"m": np.ones((3, 1))})),
    ("slot-shape", "optimizers/main/a/own", healthy(slots={"own": np.ones(4)})),
    ("half-present", "optimizers/main/a/v", healthy(slots={"v": None})),
    ("half-present", "optimizers/main/a/m", healthy(slots={"m": None})),
    ("counter-ahead", None, healthy(step=2)),
    ("counter-ahead", None, healthy(slots={"step": 50})),
]


@pytest.mark.parametrize("suffix", ["ckptfmt", "pt", "h5"])
@pytest.mark.parametrize(("id", "tensor", "checkpoint"), FAULTS)
def test_a_fault_has_its_identifier_and_fails(tmp_path, run, suffix, id, tensor, checkpoint):
    ckptfmt.save(checkpoint, path := tmp_path / f"run.{suffix}", fsync=False)
    [report] = json.loads(run("validate", path, "--json", status=1).stdout)["files"]
    errors = [
        (item["id"], item["tensor"]) for item in report["findings"] if item["severity"] == "error"
    ]
    assert errors == [(id, tensor)]


def test_what_a_healthy_run_can_leave_only_warns():
    assert ids(healthy(state={"best": ckptfmt.Tensor(bad(np.inf))})) == []
    for checkpoint in (healthy(step=9), healthy(step=4), healthy(slots={"step": 3})):
        assert ids(checkpoint) == ["counters-differ"]
        assert ckptfmt.validate(checkpoint)
        assert not ckptfmt.validate(checkpoint, strict=True)


def test_all_findings_come_at_once():
    checkpoint = healthy({"a": bad(np.nan), "b": bad(np.inf)}, {"v": bad(-1), "m": None}, step=1)
    assert ids(checkpoint) == ["nan", "inf", "negative-moment", "half-present", "counter-ahead"]
    with pytest.raises(AssertionError, match=r"(?s)\[nan\].*\[counter-ahead\]"):
        assert_valid(checkpoint)


def test_a_mask_can_be_allowed_its_infinities_but_not_a_nan():
    assert ids(healthy({"h.0.mask": bad(-np.inf)}), allow_inf="*.mask") == []
    assert ids(healthy({"h.0.mask": bad(np.nan)}), allow_inf="*.mask") == ["nan"]


def graph(path, **initializers):
    tensors = [numpy_helper.from_array(value, name) for name, value in initializers.items()]
    output = helper.make_tensor_value_info("y", TensorProto.DOUBLE, [3])
    nodes = [helper.make_node("Sum", list(initializers), ["y"])]
    path.write_bytes(
        helper.make_model(helper.make_graph(nodes, "g", [], [output], tensors)).SerializeToString()
    )
    return path


def test_a_graphs_constants_may_be_infinite(tmp_path):
    assert ckptfmt.validate(graph(tmp_path / "g", val_1=bad(-np.inf)))
    assert not ckptfmt.validate(graph(tmp_path / "g", weight=bad(-np.inf)))


def test_a_reset_is_proven_and_nothing_is_written(tmp_path, run):
    optimizer = Optimizer(slots={"a": {"momentum_buffer": np.ones(3)}})
    ckptfmt.save(healthy(optimizers={"main": optimizer}), source := tmp_path / "run.ckptfmt")
    command = (
        "validate",
        source,
        "--reset-into",
        graph(tmp_path / "g", a=np.ones(3), b=np.ones(3)),
    )
    assert "[reset-extra] 'optimizers/main/a/momentum_buffer'" in run(*command, status=1).stdout
    run(*command, "--optimizer", "ignore")
    run(*command, "--extra", "ignore")
    graph(tmp_path / "g", a=np.ones(3), b=np.ones(3), v=np.ones(3))
    assert "[reset-missing]" in run(*command, "--extra", "ignore", status=1).stdout
    run(*command, "--map", "optimizers/main/a/momentum_buffer=v")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["g", "run.ckptfmt"]
    assert "--reset-into" in run("validate", source, "--extra", "ignore", status=2).stderr


def test_what_a_resume_would_lack():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    objects = {"decay": scheduler, "batches": ckptfmt.torch.ResumableLoader([1])}
    assert ids(ckptfmt.torch.capture(model, optimizer, step=1, **objects), resumable=True) == []
    bare = ckptfmt.torch.capture(model, optimizer, global_rng=False)
    assert ids(bare, resumable=True) == [
        "resume-step",
        "resume-rng",
        "resume-data",
        "resume-scheduler",
    ]
    assert "resume-optimizer" in ids(ckptfmt.torch.capture(model), resumable=True)


def test_junit_keeps_names_as_text(tmp_path, run):
    name = "</failure>&\x00\x1b]]>"
    ckptfmt.save(Checkpoint(weights={name: bad(np.nan)}), sick := tmp_path / "<sick>\x01")
    ckptfmt.save(healthy(), well := tmp_path / "well")
    run("validate", sick, well, "--junit", tmp_path / "out.xml", status=1)
    root = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert (root.get("tests"), root.get("failures")) == ("2", "1")
    assert repr(name) in root.find("testsuite/testcase[@name='nan']/failure").text


def test_every_bit_and_every_cut_of_a_native_file_is_refused():
    ckptfmt.save(Checkpoint(weights={"w": np.ones(2, "f4")}, step=1), stream := io.BytesIO())
    whole = stream.getvalue()
    flips = [
        (at, whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :])
        for at in range(len(whole))
        for bit in range(8)
    ]
    for at, data in [*flips, *((0, whole[:end]) for end in range(len(whole)))]:
        report = ckptfmt.validate(io.BytesIO(data))
        assert not report.ok
        assert (report.findings[0].tensor == "w") == (at >= len(whole) - 8)
        with pytest.raises(ckptfmt.CheckpointError):
            ckptfmt.load(io.BytesIO(data)).weights["w"][0]


def entry(shape="[2]", offsets="[0,2]", dtype="U8", more=""):
    return f'{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}{more}}}'


def nested(depth):
    return "[" * depth + "]" * depth


SAFETENSORS_ENTRIES = {
    "plain": entry(),
    "a gap": entry(shape="[1]", offsets="[1,2]"),
    "bytes left over": entry(shape="[1]", offsets="[0,1]"),
    "a wrong size": entry(shape="[3]"),
    "a float for a length": entry(shape="[2.0]"),
    "an unknown dtype": entry(dtype="U7"),
    "minus zero": entry(offsets="[-0,2]"),
    "another field": entry(more=',"x":[-0,1e308,{"y":null}]'),
    "a huge float": entry(more=',"x":1e999'),
    "a huge integer": entry(more=',"x":{"y":' + "1" * 400 + "}"),
    "deep": entry(more=f',"x":{nested(125)}'),
    "too deep": entry(more=f',"x":{nested(126)}'),
    "far too deep": entry(more=f',"x":{nested(950)}'),
}


@pytest.mark.parametrize("case", SAFETENSORS_ENTRIES)
def test_a_safetensors_file_is_valid_only_if_the_library_opens_it(tmp_path, case):
    header = f'{{"w":{SAFETENSORS_ENTRIES[case]}}}'.encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + b"ab")
    try:
        with safetensors.safe_open(path, "numpy"):
            opens = True
    except safetensors.SafetensorError:
        opens = False
    assert ckptfmt.validate(path).ok == opens
    if case in ("minus zero", "a huge float", "too deep"):
        assert ids(path) == ["no-checksums", "safetensors"]


def test_a_mistaken_option_is_raised():
    with pytest.raises(ckptfmt.UsageError, match="extra= needs reset_into="):
        ckptfmt.validate(healthy(), extra="ignore")
    with pytest.raises(ckptfmt.UsageError, match="resumeable is no option"):
        ckptfmt.validate(healthy(), resumeable=True)
    with pytest.raises(ckptfmt.UsageError, match="colour"):
        ckptfmt.validate(healthy(), assume={"colour": "red"})


def test_the_corpus_has_no_error(corpus):
    folder, index = corpus
    reports = [ckptfmt.validate(folder / path) for path in index]
    assert [(report.path, report.findings) for report in reports if not report.ok] == []


def test_the_manual_lists_every_identifier_with_its_severity():
    rows = [
        line.split("|")
        for line in (Path(__file__).parents[2] / "docs/reference/findings.md")
        .read_text()
        .splitlines()
    ]
    listed = {
        id.strip(" `"): row[2].strip()
        for row in rows
        if len(row) == 5 and "`" in row[1]
        for id in row[1].split(",")
    }
    assert listed == SEVERITIES


def test_each_check_of_a_runs_folder_says_which_save_it_took(tmp_path, run):
    folder = tmp_path / "run"
    with ckptfmt.Manager(folder) as manager:
        manager.save(healthy())
        manager.save(healthy(step=6))
        newest = manager.path(6)
    name = Path(newest).name
    assert name in ckptfmt.validate(folder).notes[0]
    assert name in ckptfmt.validate(newest, reset_into=folder).notes[0]
    report = ckptfmt.diff(newest, folder)
    assert report.equal
    assert name in report.notes[0]
    for arguments in (["validate"], ["inspect"], ["schema"], ["diff", newest]):
        assert name in run(*arguments, folder).output
        assert name in run(*arguments, folder, "--json").stdout


def test_a_run_whose_newest_save_is_damaged_fails_a_strict_check(tmp_path):
    manager = ckptfmt.Manager(tmp_path)
    for step in (1, 2):
        manager.save(ckptfmt.Checkpoint(weights={"w": np.ones(4)}, step=step))
    manager.path(2).write_bytes(manager.path(2).read_bytes()[:-1])
    with pytest.warns(ckptfmt.CheckpointWarning, match="skipped"):
        report = ckptfmt.validate(tmp_path, strict=True)
    assert (report.ok, [finding.id for finding in report.findings]) == (False, ["run-skipped"])
