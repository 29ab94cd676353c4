import re
from pathlib import Path

import numpy as np

import ckptfmt
from ckptfmt import Checkpoint, fingerprint

SPEC = Path(__file__).parents[2] / "spec"
ONES = np.ones((2, 2), np.float32)


def test_it_is_the_one_that_the_spec_works_out():
    stated = re.search(r'hexdigest\(\)\.startswith\("(\w+)"', (SPEC / "README.md").read_text())[1]
    assert fingerprint(SPEC / "conformance/valid/example.ckptfmt").startswith(stated)


def test_container_order_ties_and_the_rest_dont_count(tmp_path):
    ckptfmt.save(Checkpoint(weights={"b": ONES, "a": ONES}, step=3), tmp_path / "run.onnx")
    untied = Checkpoint(weights={"a": ONES, "b": ONES.copy()})
    assert fingerprint(tmp_path / "run.onnx") == fingerprint(untied)


def test_names_dtypes_shapes_and_bits_do():
    variants = [{"a": ONES}, {"b": ONES}, {"a": ONES.view("i4")}, {"a": ONES.ravel()}, {"a": -ONES}]
    assert len({fingerprint(Checkpoint(weights=weights)) for weights in variants}) == 5
