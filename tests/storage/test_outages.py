"""Whichever request fails, the result is right or there is an error that says so."""

import itertools
import uuid

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import ckptfmt

OUTPUTS = {
    **{f"a.{suffix}": {} for suffix in ("ckptfmt", "pt", "safetensors", "onnx", "h5", "npz")},
    "shards.ckptfmt": {"max_shard_size": 6000},
    "a.safetensors.index.json": {"max_shard_size": 6000},
}


def numbered(step):
    weights = {name: np.full(5000, step % 256, np.uint8) for name in "ab"}
    return ckptfmt.Checkpoint(weights=weights, step=step, state={"seed": step})


def outages(attempt):
    """What came of each attempt, with each of its requests failing in turn."""
    for failing in itertools.count():
        calls = []

        def failed(real, calls=calls, failing=failing):
            def method(*arguments, **options):
                calls.append(real)
                if len(calls) == failing + 1:
                    raise ConnectionResetError("the line dropped")
                return real(*arguments, **options)

            return method

        with pytest.MonkeyPatch.context() as patch:
            for name in ("info", "ls", "pipe_file", "rm_file"):
                patch.setattr(MemoryFileSystem, name, failed(getattr(MemoryFileSystem, name)))
            try:
                result = attempt()
            except ckptfmt.CheckpointError as error:
                result = error
        if len(calls) <= failing:
            return
        yield result


@pytest.mark.parametrize("name", OUTPUTS)
def test_reading(name):
    ckptfmt.save(numbered(1), url := f"memory://{uuid.uuid4().hex}/{name}", **OUTPUTS[name])
    results = list(outages(lambda: ckptfmt.diff(url, numbered(1))))
    errors = [result for result in results if isinstance(result, Exception)]
    assert errors
    assert [error for error in errors if not isinstance(error, ckptfmt.StorageError)] == []
    assert all(result.equal for result in results if result not in errors)


@pytest.mark.parametrize("name", OUTPUTS)
def test_replacing(name):
    ckptfmt.save(numbered(1), url := f"memory://{uuid.uuid4().hex}/{name}", **OUTPUTS[name])
    for result in outages(lambda: ckptfmt.save(numbered(2), url, **OUTPUTS[name])):
        assert ckptfmt.diff(url, numbered(1 if isinstance(result, Exception) else 2)).equal
        ckptfmt.save(numbered(1), url, **OUTPUTS[name])


@pytest.mark.parametrize("shard", [None, 6000])
def test_the_manager(shard):
    folder = f"memory://{uuid.uuid4().hex}"
    first = ckptfmt.Manager(folder, max_shard_size=shard)
    for step in (1, 2):
        first.save(numbered(step))
    for result in outages(lambda: ckptfmt.Manager(folder).load().step):
        assert result == 2 or isinstance(result, ckptfmt.StorageError)

    steps = itertools.count(3)
    manager = ckptfmt.Manager(folder, keep_last=2, max_shard_size=shard)
    manager.load().close()
    for _ in outages(lambda: manager.save(numbered(next(steps)))):
        assert len(manager.steps()) >= 2
        assert all(ckptfmt.validate(manager.path(step)).ok for step in manager.steps())
        manager.save(numbered(next(steps)))
        names = {path.rpartition("/")[2] for path in MemoryFileSystem().ls(folder, detail=False)}
        saves = {name for name in names if not name.startswith(".")}
        assert len(saves) <= 3
        # A failed save stays until a later one is there, and its marker stays with it.
        assert names - saves <= {f".{name}.unfinished" for name in saves}
