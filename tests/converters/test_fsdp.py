"""Files of DTensors, which four processes of torch have saved."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ckptfmt
from ckptfmt import InvalidFileError, UnsupportedError
from tests.converters.helpers import assert_is_torch_tensor, convert, notes_on, rezip

pytestmark = pytest.mark.xdist_group("fsdp")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Folders of rank files, each beside a torch file that lists their whole objects."""
    folder = tmp_path_factory.mktemp("fsdp")
    command = [sys.executable, "-P", Path(__file__).with_name("fsdp_ranks.py"), folder]
    subprocess.run(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=300)
    return folder


@pytest.fixture
def plain(saved, tmp_path):
    return shutil.copytree(saved / "plain", tmp_path / "plain")


@pytest.mark.parametrize("name", ["plain", "hybrid", "parallel", "axes"])
def test_the_ranks_files_make_the_whole_object(saved, tmp_path, name):
    [expected] = torch.load(saved / f"{name}.pt")
    for source in (saved / name, max((saved / name).iterdir())):
        whole = torch.load(convert(source, tmp_path / "whole.pt", "torch"))
        whole.pop("other_ranks", None)
        groups = [tree.get("optimizer", {}).get("param_groups") for tree in (whole, expected)]
        assert groups[0] == groups[1]
        torch.testing.assert_close(without_groups(whole), without_groups(expected), rtol=0, atol=0)


def without_groups(tree):
    return tree | {"optimizer": tree.get("optimizer", {}).get("state", {})}


def test_ties_names_and_what_each_rank_has_of_its_own(plain):
    checkpoint = ckptfmt.load(plain)
    assert (checkpoint.step, checkpoint.aliases) == (2, {"3.weight": "2.weight"})
    assert checkpoint.optimizers["main"].parameters[:2] == ["0.weight", "0.bias"]
    assert checkpoint.state["loader"] == {"position": 10}
    assert checkpoint.state["other_ranks"] == {"loader/position": {1: 11, 2: 12, 3: 13}}
    assert "the ranks differ in 'loader/position'" in notes_on(plain)


def test_a_model_and_its_optimizer_in_files_apart(saved):
    weights, optimizer, _ = torch.load(saved / "apart.pt")
    checkpoint = ckptfmt.load(saved / "apart")
    assert list(checkpoint.weights) == list(weights)
    assert_is_torch_tensor(checkpoint.weights["1.weight"], weights["1.weight"])
    moment = checkpoint.optimizers["main"].slots["1.weight"]["exp_avg"]
    assert_is_torch_tensor(moment, optimizer["state"][2]["exp_avg"])
    assert checkpoint.state["extra_state"]["lr_scheduler"] == {"last_epoch": 2}


@pytest.mark.parametrize("rank", range(4))
def test_a_missing_rank_is_named(plain, rank):
    (plain / f"rank{rank}.pt").unlink()
    with pytest.raises(InvalidFileError, match=f"rank {rank} is missing"):
        ckptfmt.load(plain)


def test_one_ranks_file_is_not_the_model(plain, tmp_path):
    alone = shutil.copy(plain / "rank0.pt", tmp_path / "model.pt")
    for source in (alone, io.BytesIO(alone.read_bytes())):
        with pytest.raises(InvalidFileError, match="rank 1 is missing"):
            ckptfmt.load(source)


def test_a_replica_need_not_have_saved(saved, tmp_path):
    for rank in (0, 1):
        shutil.copy(saved / f"hybrid/step2-00{rank}.pt", tmp_path)
    [expected] = torch.load(saved / "hybrid.pt")
    assert_is_torch_tensor(ckptfmt.load(tmp_path).weights["0.bias"], expected["model"]["0.bias"])


def test_two_saves_in_a_folder_are_not_mixed(plain):
    for rank in range(4):
        shutil.copy(plain / f"rank{rank}.pt", plain / f"best_rank{rank}.pt")
    with pytest.raises(UnsupportedError, match="name one of 'best_rank0.pt', 'rank0.pt'"):
        ckptfmt.load(plain)
    assert ckptfmt.load(plain / "best_rank0.pt").step == 2


def test_a_rank_of_another_step_is_refused(plain):
    def later(name, data):
        return torch.tensor(3.0).numpy().tobytes() if data == b"\0\0\0@" else data

    rezip(plain / "rank2.pt", later)
    with pytest.raises(InvalidFileError, match="different steps"):
        ckptfmt.load(plain)


def test_a_partial_sum_is_refused(saved):
    with pytest.raises(UnsupportedError, match="placement Partial"):
        ckptfmt.load(saved / "partial")
