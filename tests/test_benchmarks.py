"""That the benchmark still runs. Nothing here is timed."""

import sys
from xml.etree import ElementTree

import pytest

from benchmarks import growth_rows, speed
from benchmarks.setting import Setting


def test_the_growth_rows_run(tmp_path, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # With the suite's heap it would take seconds.
    setting = Setting(tmp_path, scale=0.001, rounds=1, with_peers=False)
    jobs = [result.job for result in growth_rows.growth(setting)]
    assert "10 wildcard rules on as many weights" in jobs


@pytest.mark.skipif(sys.platform != "linux", reason="it empties Linux's page cache")
def test_it_makes_a_table_and_a_chart(tmp_path, capsys):
    chart = tmp_path / "chart.svg"
    small = ["--scale", "0.001", "--rounds", "1", "--no-peers", "--folder", str(tmp_path)]
    speed.main(
        speed.parse([*small, "--rows", "warm", "model", "stall", "lora", "--chart", str(chart)])
    )
    assert "| Verified restore, warm cache |" in capsys.readouterr().out
    assert "Stall of a background save" in ElementTree.parse(chart).getroot().itertext()
