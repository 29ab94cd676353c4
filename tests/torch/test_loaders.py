import copy
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

import ckptfmt
from ckptfmt import CheckpointWarning, RefusedError
from ckptfmt.torch import ResumableLoader, restore
from tests.torch.runs import mlp, run, saved

pytestmark = pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")


def test_a_forgotten_object_and_a_plain_loader_are_pointed_out():
    original = run(0, steps=1)
    with pytest.warns(ckptfmt.CheckpointWarning, match="ResumableLoader"):
        stream = saved(*original, loader=DataLoader(range(4)))
    with pytest.warns(ckptfmt.CheckpointWarning, match="'loader': saved, but not passed") as seen:
        restore(stream, *run(1))
    assert seen[0].filename == __file__


def test_a_loader_that_cannot_continue_says_so():
    loader = ResumableLoader(DataLoader(range(8), batch_size=2))
    next(iter(loader))
    other = ResumableLoader(DataLoader(range(8), batch_size=4))
    with pytest.raises(RefusedError, match="saved mid-epoch"):
        restore(saved(mlp(0), loader=loader), mlp(0), loader=other)


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self):
        return self.rng.random()


class Noisy(Dataset):
    def __init__(self, *transforms):
        self.transforms = transforms

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + sum(float(transform()) for transform in self.transforms)


class ShuffleBuffer(IterableDataset):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        left = list(range(12))
        while left:
            yield left.pop(int(self.draw() * len(left)))


def draw():
    return torch.rand(())


def resumed_epoch(make):
    """The rest of an epoch whose training draws from torch's generator, unbroken and resumed."""

    def use(loader, count=None):
        return [(batch.item(), draw().item()) for batch in islice(loader, count)]

    model, loader, other = mlp(0), ResumableLoader(make()), ResumableLoader(make())
    use(loader)
    use(batches := iter(loader), 4)
    stream, expected = saved(model, loader=loader), use(batches)
    restore(stream, model, loader=other)
    return use(other), expected


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Subset(ConcatDataset([Noisy(Noise())]), range(7)), shuffle=True),
        lambda: DataLoader(Noisy(draw), shuffle=True),
        lambda: DataLoader(ShuffleBuffer(random.random)),
        lambda: DataLoader(ShuffleBuffer(Noise())),
    ],
    ids=["nested generator", "augmentation", "global generator to itself", "own generator"],
)
def test_random_data_goes_on_exactly(make):
    actual, expected = resumed_epoch(make)
    assert actual == expected != []


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(ShuffleBuffer(draw)),
        lambda: DataLoader(range(12), sampler=ShuffleBuffer(draw)),
    ],
    ids=["dataset", "sampler"],
)
def test_an_order_that_cannot_be_replayed_is_pointed_out(make):
    with pytest.warns(CheckpointWarning, match="global torch generator"):
        resumed_epoch(make)


def test_a_restore_inside_the_loop_takes_the_loader_back():
    model, loader, seen = mlp(0), ResumableLoader(DataLoader(range(5))), []
    for batch in loader:
        seen.append(batch.item())
        if len(seen) == 2:
            stream = saved(model, loader=loader)
        if len(seen) == 4:
            restore(stream, model, loader=loader)
    assert seen == [0, 1, 2, 3, 2, 3, 4]


def test_a_refusal_leaves_the_running_epoch_alone():
    model, loader = mlp(0), ResumableLoader(iter(range(5)))
    stream = saved(model, loader=loader, other=1)
    assert list(islice(loader, 2)) == [0, 1]
    with pytest.raises(RefusedError):
        restore(stream, model, loader=loader, other=[])
    assert list(enumerate(loader, loader.position)) == [(2, 2), (3, 3), (4, 4)]


def test_the_wrapped_loaders_attributes_show_through():
    loader = copy.deepcopy(ResumableLoader(DataLoader(range(4), batch_size=2)))
    assert (loader.dataset, loader.batch_size, len(loader.sampler)) == (range(4), 2, 4)
