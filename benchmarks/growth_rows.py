"""Ten times the work, beside ten times the cost of a tenth of it. A ratio of 1 is linear."""

import resource
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

import ckptfmt
from benchmarks.results import OURS, TEN_TIMES, Result
from benchmarks.setting import Setting
from benchmarks.timing import Sample, race, timed
from ckptfmt.rules import Drop, Move, Rules

_EXPERTS_PER_LAYER = 256
_DESCRIPTORS = 256
# These runs are long, and vary little.
_MOST_ROUNDS = 3

Work = Callable[[], object]


class _Job(NamedTuple):
    """`prepare` takes a count and an empty folder, and returns the work to be timed."""

    title: str
    count: int
    prepare: Callable[[int, Path], Work]
    target: float = 1.7


def _experts(count: int, middle: str = "mlp.experts") -> ckptfmt.Checkpoint:
    values = np.random.default_rng(0).standard_normal((count, 2, 3), np.float32)
    names = (
        f"model.layers.{index // _EXPERTS_PER_LAYER}.{middle}.{index % _EXPERTS_PER_LAYER}.weight"
        for index in range(count)
    )
    return ckptfmt.Checkpoint(weights=dict(zip(names, values, strict=True)))


def _match(count: int, folder: Path) -> Work:
    ckptfmt.save(_experts(count), folder / "old", fsync=False)
    ckptfmt.save(_experts(count, "moe.e"), folder / "new", fsync=False)
    return partial(ckptfmt.match, folder / "old", folder / "new")


def _schema(count: int, folder: Path) -> Work:
    ckptfmt.schema(_experts(count), folder / "schema.toml")
    return partial(ckptfmt.validate, _experts(count, "moe.e"), schema=folder / "schema.toml")


def _rules(count: int, folder: Path) -> Work:
    checkpoint = _experts(count)
    stems = [name.removesuffix("weight") for name in checkpoint.weights]
    rules = Rules([Move(f"{stem}*", f"new.{stem}*") for stem in stems])
    ckptfmt.save(checkpoint, folder / "old", fsync=False)
    return partial(ckptfmt.convert, folder / "old", folder / "new", rules=rules, fsync=False)


def _slot_rules(count: int, folder: Path) -> Work:
    weights = _experts(count).weights
    slots = {name: {"m": np.zeros((2, 3)), "v": np.ones((2, 3))} for name in weights}
    optimizer = ckptfmt.Optimizer(groups=[ckptfmt.Group(list(weights))], slots=slots)
    checkpoint = ckptfmt.Checkpoint(weights=weights, optimizers={"main": optimizer})
    rules = Rules([Drop(f"optimizers/*/{name}/m") for name in weights])
    ckptfmt.save(checkpoint, folder / "old", fsync=False)
    return partial(ckptfmt.convert, folder / "old", folder / "new", rules=rules, fsync=False)


def _chunks(count: int, folder: Path) -> Work:
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("w", (count,), "u1", chunks=(1,))
    return partial(_validate, folder / "a.h5")


def _floats(count: int, folder: Path) -> Work:
    losses = np.random.default_rng(0).random(count).tolist()
    return partial(_save_and_validate, ckptfmt.Checkpoint(state={"losses": losses}), folder)


def _tensors(count: int, folder: Path) -> Work:
    return partial(_save_and_validate, _experts(count), folder)


def _shards(count: int, folder: Path) -> Work:
    ckptfmt.save(_experts(count), folder / "m", format="huggingface", max_shard_size=24)

    def work() -> None:
        with _few_descriptors():
            _validate(folder / "m")

    return work


@contextmanager
def _few_descriptors() -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (_DESCRIPTORS, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def _validate(path: Path) -> None:
    report = ckptfmt.validate(path)
    assert report, report.findings


def _save_and_validate(checkpoint: ckptfmt.Checkpoint, folder: Path) -> None:
    ckptfmt.save(checkpoint, folder / "saved", fsync=False)
    _validate(folder / "saved")


_JOBS = (
    _Job("`match` of {:,} renamed weights", 25_600, _match),
    _Job("`validate --schema` of {:,} renamed weights", 25_600, _schema),
    _Job("{:,} wildcard rules on as many weights", 10_000, _rules),
    _Job("{:,} wildcard rules on an optimizer's slots", 10_000, _slot_rules),
    _Job("Validate an HDF5 file of {:,} chunks", 1_000_000, _chunks),
    _Job(f"Validate {{:,}} shards with {_DESCRIPTORS} descriptors", 3_000, _shards),
    # These outgrow one header, and so are laid out a second time, as a folder.
    _Job("Save and validate {:,} Python floats", 2_000_000, _floats, target=2.5),
    _Job("Save and validate {:,} tensors", 400_000, _tensors, target=2.5),
)


def growth(setting: Setting) -> Iterator[Result]:
    for job in _JOBS:
        few = max(1, round(job.count * setting.scale / 10))
        baseline = f"{TEN_TIMES} {few:,}"
        attempts = {
            OURS: partial(_attempt, job, 10 * few, setting.folder, 1),
            baseline: partial(_attempt, job, few, setting.folder, 10),
        }
        samples = race(attempts, min(setting.rounds, _MOST_ROUNDS))
        yield Result(job.title.format(10 * few), samples, baseline, job.target)


def _attempt(job: _Job, count: int, folder: Path, times: int, checking: bool) -> Sample:
    with tempfile.TemporaryDirectory(dir=folder) as empty:
        return Sample(times * timed(job.prepare(count, Path(empty))).seconds)
