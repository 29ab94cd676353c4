"""That the benchmark still runs. Nothing here is timed."""

import sys
from xml.etree import ElementTree

import pytest

from benchmarks import speed


def test_the_growth_rows_run(tmp_path, capsys):
    small = ["--scale", "0.001", "--rounds", "1", "--folder", str(tmp_path)]
    speed.main(speed.parse([*small, "--rows", "growth"]))
    assert "| 10 wildcard rules on as many weights |" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="it empties Linux's page cache")
def test_it_makes_a_table_and_a_chart(tmp_path, capsys):
    chart = tmp_path / "chart.svg"
    small = ["--scale", "0.001", "--rounds", "1", "--no-peers", "--folder", str(tmp_path)]
    speed.main(speed.parse([*small, "--rows", "warm", "stall", "lora", "--chart", str(chart)]))
    assert "| Verified restore, warm cache |" in capsys.readouterr().out
    assert "Stall of a background save" in ElementTree.parse(chart).getroot().itertext()
