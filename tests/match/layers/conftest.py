import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint


@pytest.fixture
def files(tmp_path):
    """Writes a target and a source, each given as name → shape."""

    def write(*sides):
        rng, paths = np.random.default_rng(0), [tmp_path / f"{n}.ckptfmt" for n in "ts"]
        for path, shapes in zip(paths, sides, strict=True):
            weights = {name: rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}
            ckptfmt.save(Checkpoint(weights=weights), path, fsync=False)
        return paths

    return write
