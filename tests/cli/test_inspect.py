import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios

import numpy as np
import pytest

import ckptfmt


def save(path, weights):
    ckptfmt.save(ckptfmt.Checkpoint(weights=weights), path, fsync=False)
    return path


def layers(count, experts=2):
    names = (
        f"model.layers.{n}.{part}"
        for n in range(count)
        for part in ("norm.weight", *(f"experts.{e}.up.weight" for e in range(experts)))
    )
    return {name: np.ones((2, 5), "f4") for name in names}


def test_repeated_layers_fold_and_their_values_add_up(tmp_path, run):
    weights = layers(100, 9) | {"model.layers.7.norm.weight": np.ones(3, "f4"), "head": np.ones(1)}
    text = run("inspect", save(tmp_path / "run", weights)).stdout
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert rows[2:] == [
        "weights 1,001 tensors 9.99k values 40 kB",
        "",
        "model.layers 9.99k",
        "├─ {0..6,8..99} 9.9k",
        "│ ├─ norm.weight float32 [2, 5] 990",
        "│ └─ experts.{0..8}.up.weight float32 [2, 5] 8.91k",
        "└─ 7 93",
        "├─ norm.weight float32 [3] 3",
        "└─ experts.{0..8}.up.weight float32 [2, 5] 90",
        "head float64 [1] 1",
    ]
    assert len(run("inspect", tmp_path / "run", "--all").stdout.splitlines()) == 1005


def test_what_doesnt_fold_is_cut_short(tmp_path, run):
    text = run("inspect", save(tmp_path / "run", {f"w{n}": np.ones(n) for n in range(500)})).stdout
    assert "480 more" in text
    assert len(text.splitlines()) < 30


def test_statistics(tmp_path, run):
    values = np.append(np.random.default_rng(0).normal(size=600_000), [np.nan, -np.inf])
    weights = {
        "w": values,
        "huge": np.array([-1e308, 1e308]),
        "none": np.ones(0),
        "on": np.ones(2, bool),
    }
    stats = json.loads(run("inspect", save(tmp_path / "run", weights), "--stats", "--json").stdout)[
        "stats"
    ]
    finite = values[:-2]
    assert stats["w"] == {
        "min": finite.min(),
        "max": finite.max(),
        "norm": pytest.approx(np.linalg.norm(finite)),
        "non_finite": 2,
        "histogram": np.histogram(finite, 12)[0].tolist(),
    }
    assert (stats["huge"]["histogram"][::11], stats["none"]["min"]) == ([1, 1], None)
    assert "█" in run("inspect", tmp_path / "run", "--stats").stdout


@pytest.mark.parametrize("options", [[], ["--stats"]])
def test_it_fits_a_narrow_terminal_that_has_only_ascii(tmp_path, options):
    path = save(tmp_path / "run", layers(2) | {"a_very_long_name_" * 5: np.ones(3)})
    primary, secondary = pty.openpty()
    fcntl.ioctl(secondary, termios.TIOCSWINSZ, struct.pack("4H", 24, 44, 0, 0))
    environment = {**os.environ, "PYTHONIOENCODING": "ascii", "COLUMNS": ""}
    command = [sys.executable, "-m", "ckptfmt", "inspect", path.name, *options]
    subprocess.run(command, cwd=tmp_path, stdout=secondary, env=environment, check=True)
    text = os.read(primary, 2**16).decode("ascii")
    assert max(map(len, text.splitlines())) <= 44
    assert "a_very" in text
    assert "\\u" not in text
