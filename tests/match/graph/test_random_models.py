"""Random models through both exporters and every optimizer, judged by running the result."""

import pytest

from tests.match.graph.trials import trials

pytest.importorskip("onnxslim")
pytest.importorskip("onnxsim")


# A seed, and the fewest of its ten graphs that must be refreshed. An odd seed's model is untrained.
@pytest.mark.parametrize(("seed", "fewest"), [(8, 10), (14, 10), (33, 0), (45, 0), (123, 2)])
def test_no_refresh_is_wrong(tmp_path, seed, fewest):
    made = list(trials(tmp_path, [seed]))
    results = [trial.result for trial in made]
    assert len(results) == 10
    assert "wrong" not in results
    assert results.count("refreshed") >= fewest
    assert all(trial.is_excusable for trial in made if trial.result == "refused")
