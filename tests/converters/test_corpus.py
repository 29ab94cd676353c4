"""Checkpoints written by real tools, against the hashes that their own libraries gave."""

import hashlib
import subprocess
import sys
from pickle import UnpicklingError

import pytest
import torch

import ckptfmt
from ckptfmt._model.flat import entries
from tests.converters.helpers import FORMATS, anatomy, assert_same_checkpoint, convert

KINDS = ["torch", "lightning", "fairseq", "onnx", "safetensors", "npz"]


def hashes(checkpoint, part):
    tensors = [e.tensor for e in entries(checkpoint) if e.part == part and e.tensor.ndim]
    return sorted(hashlib.sha256(t.numpy().tobytes()).hexdigest()[:16] for t in tensors)


def rows_of(corpus, kinds):
    folder, index = corpus
    rows = {folder / path: row for path, row in index.items() if path.split("/")[0] in kinds}
    assert rows
    return rows.items()


@pytest.mark.parametrize("kind", KINDS)
def test_each_entry_holds_what_the_index_says(corpus, kind):
    for path, row in rows_of(corpus, [kind]):
        with ckptfmt.load(path) as checkpoint:
            assert hashes(checkpoint, "weight") == sorted(row["weights"]), path
            assert hashes(checkpoint, "slot") == sorted(row["accumulators"]), path
            assert (checkpoint.step, checkpoint.epoch) == (row["step"], row["epoch"]), path
            if row["accumulators"]:
                assert checkpoint.optimizers["main"].algorithm == row["optimizer"], path


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_entry_converts_without_loss(corpus, tmp_path, kind, format):
    for path, _ in rows_of(corpus, [kind]):
        output = convert(path, tmp_path / "out", format, trust_records=True)
        with ckptfmt.load(path) as original, ckptfmt.load(output) as converted:
            assert_same_checkpoint(converted, original)


def test_the_pickle_that_we_write_holds_what_the_original_did(corpus, tmp_path):
    for path, _ in rows_of(corpus, ["torch", "lightning", "fairseq"]):
        output = convert(path, tmp_path / "out.pt", trust_records=True)
        with ckptfmt.load(path) as original, ckptfmt.load(output, ignore_manifest=True) as plain:
            assert_same_checkpoint(plain, original)


def test_what_torch_opened_safely_it_still_does(corpus, tmp_path):
    opened = 0
    for path, _ in rows_of(corpus, ["torch", "lightning"]):
        try:
            original = torch.load(path, map_location="cpu", weights_only=True)
        except UnpicklingError:
            continue
        converted = torch.load(convert(path, tmp_path / "out.pt"), mmap=True, weights_only=True)
        assert anatomy(converted) == anatomy(original), path
        opened += 1
    assert opened


def test_every_entry_converts_with_no_framework(corpus, tmp_path):
    folder, index = corpus
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['torch', 'keras', 'jax', 'flax', 'orbax']))\n"
        "import ckptfmt\n"
        "for number, path in enumerate(sys.argv[1:]): ckptfmt.convert(path, f'{number}.ckptfmt')"
    )
    paths = [folder.resolve() / path for path in index]
    subprocess.run([sys.executable, "-c", script, *paths], cwd=tmp_path, check=True)
    for number, (path, row) in enumerate(index.items()):
        with ckptfmt.load(tmp_path / f"{number}.ckptfmt") as checkpoint:
            assert hashes(checkpoint, "weight") == sorted(row["weights"]), path
            assert hashes(checkpoint, "slot") == sorted(row["accumulators"]), path
            assert checkpoint.step == row["step"], path
