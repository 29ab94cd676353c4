"""A few of the random twins, which are judged by running both."""

import pytest

from tests.match.layers.random_twins import trial

pytestmark = pytest.mark.xdist_group("layouts")


@pytest.mark.parametrize("seed", [1, 2, 17, 18, 245, 479, 545, 1253])
def test_twins_with_branches_agree_once_the_questions_are_answered(seed, tmp_path):
    agree, _ = trial(seed, tmp_path)
    assert agree


@pytest.mark.parametrize("seed", [0, 4, 12])
def test_sequential_twins_need_no_pairs(seed, tmp_path):
    agree, answers = trial(seed, tmp_path, is_sequential=True)
    assert agree
    assert answers.keys() <= {"flipped"}
