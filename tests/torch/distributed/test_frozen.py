"""Frozen weights where saves go through several ranks, or to S3."""

import os
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptfmt
import ckptfmt.torch as ct
from ckptfmt import CheckpointWarning, Manager, RefusedError
from tests.live.test_frozen_weights import Run, largest, rot, space
from tests.s3 import ONE_SERVER
from tests.torch.distributed.training import assert_equal, parallel, whole

pytestmark = ONE_SERVER


def build(kind, base=0):
    torch.manual_seed(base)
    model = nn.Sequential(nn.Linear(500, 501).requires_grad_(False), nn.Linear(501, 2))
    model = parallel(model, kind) if kind else model
    return model, torch.optim.Adam(model.parameters())


def train(model, optimizer):
    model(torch.ones(2, 500)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def values(model):
    weights = getattr(model, "module", model).state_dict()
    return {name: whole(weight) for name, weight in weights.items()}


def save_and_survive_damage(kind, folder, background):
    model, optimizer = build(kind)
    manager = Manager(folder, background=background)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", CheckpointWarning)
        for step in (1, 2, 3):
            train(model, optimizer)
            ct.save(manager, model, optimizer)
            manager.wait()
            if step > 1 and dist.get_rank() == 0:
                rot(largest(manager.path(step)))
            dist.barrier()
        resumed = build(kind)
        assert ct.restore(Manager(folder), *resumed).step == 3
    assert_equal(values(resumed[0]), values(model))
    return sum("written again" in str(warning.message) for warning in seen)


@pytest.mark.parametrize(("kind", "background"), [("ddp", True), ("fsdp", False)])
def test_ranks_share_and_mend_their_frozen_pieces(on_ranks, tmp_path, kind, background):
    assert on_ranks(2, save_and_survive_damage, kind, tmp_path, background) == [2, 2]
    assert space(tmp_path) < 1.2 * 10**6
    assert [ckptfmt.validate(save).ok for save in tmp_path.iterdir()] == [True] * 3


def skip(kind, path):
    model, optimizer = build(kind)
    train(model, optimizer)
    ct.save(path, model, optimizer, frozen="skip")
    resumed = build(kind)
    ct.restore(path, *resumed)
    assert_equal(values(resumed[0]), values(model))
    with pytest.raises(RefusedError, match=r"other values for '0\.weight'"):
        ct.restore(path, *build(kind, base=1))
    return values(model)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_what_ranks_skip_is_known_again_by_any_number(on_ranks, tmp_path, kind):
    expected = on_ranks(2, skip, kind, tmp_path)[0]
    assert space(tmp_path) < 10**5
    model, _ = build(None)
    ct.restore(tmp_path, model, optimizer="ignore")
    assert_equal(values(model), expected)


def largest_object(s3, save):
    return max(s3.direct.find(save), key=s3.direct.size)


def test_s3_is_sent_frozen_weights_once(s3):
    run, manager = Run(), Manager(s3.url, keep_last=2)
    run.save(manager)
    s3.proxy.reset()
    run.step = 0
    expected = [run.save(manager) for _ in range(3)]
    assert max(s3.proxy.sent, s3.proxy.fetched) < 500_000
    assert [ckptfmt.fingerprint(manager.path(step)) for step in manager.steps()] == expected[1:]
    assert {name[:13] for name in s3.names()} == {"step-00000002", "step-00000003"}

    shard = largest_object(s3, manager.path(3))
    s3.direct.pipe_file(shard, s3.direct.cat_file(shard)[:-4] + b"junk")
    with pytest.warns(CheckpointWarning, match="damaged in 1 save"):
        expected.append(run.save(manager))
    assert [ckptfmt.fingerprint(manager.path(step)) for step in manager.steps()] == expected[2:]


def test_a_file_in_s3_is_replaced_by_a_file(s3):
    run, manager = Run(), Manager(s3.url)
    run.base.requires_grad_(True)
    ct.save(manager, run.model, step=1)
    run.base.requires_grad_(False).data.zero_()
    ct.save(manager, run.model, step=1)
    assert list(map(os.path.basename, s3.names())) == ["step-00000001.ckptfmt"]
    assert not np.any(manager.load().weights["0.0.weight"])
