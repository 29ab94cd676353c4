"""Outputs that would ruin the source, hide a run, or belie their name."""

import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, RefusedError


def trained(step):
    return Checkpoint(weights={name: np.full(64, step, "f4") for name in "ab"}, step=step)


@pytest.mark.parametrize("format", ["ckptfmt", "safetensors"])
def test_a_conversion_never_replaces_a_shard_of_its_source(tmp_path, format):
    ckptfmt.save(trained(1), tmp_path / "model", format=format, max_shard_size=256)
    shard = next(path for path in (tmp_path / "model").iterdir() if path.suffix != ".json")
    with pytest.raises(RefusedError, match="part of the source"):
        ckptfmt.convert(tmp_path / "model", shard)
    assert ckptfmt.validate(tmp_path / "model").ok


@pytest.mark.parametrize("format", ["ckptfmt", "safetensors"])
def test_shards_never_hide_a_run(tmp_path, format):
    ckptfmt.Manager(tmp_path).save(trained(30))
    with pytest.raises(RefusedError, match="run's saves"):
        ckptfmt.save(trained(20), tmp_path, format=format, max_shard_size="1MB")
    with ckptfmt.load(tmp_path) as newest:
        assert newest.step == 30


@pytest.mark.parametrize("name", ["a.safetensors.gz", "a.tar.xz"])
def test_a_name_that_promises_compression_is_refused(tmp_path, name):
    with pytest.raises(ckptfmt.UsageError, match="writes none"):
        ckptfmt.save(trained(1), tmp_path / name)
    assert not list(tmp_path.iterdir())
