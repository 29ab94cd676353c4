"""Random models through both exporters and every optimizer, judged by running the result."""

import pytest

from tests.match.graph.trials import trials

pytest.importorskip("onnxslim")
pytest.importorskip("onnxsim")


# A model's number, and the fewest of its 20 graphs that must be refreshed.
@pytest.mark.parametrize(("number", "fewest"), [(0, 2), (3, 20), (13, 16)])
def test_no_refresh_is_wrong(tmp_path, number, fewest):
    made = list(trials(tmp_path, [number]))
    results = [trial.result for trial in made]
    assert len(results) == 20
    assert "wrong" not in results
    assert results.count("refreshed") >= fewest
    assert all(trial.excuse for trial in made if trial.result == "refused")
