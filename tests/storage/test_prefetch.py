"""A restore from a URL fetches each byte that it needs once, in few requests."""

import random
import threading
import weakref

import pytest
import torch

import ckptfmt
import ckptfmt.torch
from ckptfmt._model.errors import InvalidFileError, StorageError
from ckptfmt._storage.stores import prefetch
from ckptfmt._storage.stores.prefetch import prefetching
from ckptfmt._storage.stores.ranges import RangedFile
from tests.s3 import ONE_SERVER

pytestmark = ONE_SERVER

BLOCK = 2**16
DATA = random.Random(0).randbytes(64 * BLOCK)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(prefetch, "_BLOCK", BLOCK)


def file_of(before_fetch):
    def fetch(start, end):
        before_fetch(start, end)
        return DATA[start:end]

    return RangedFile("memory://a", len(DATA), fetch)


def test_neighbours_share_a_request_and_gaps_are_left(small_blocks):
    requests = []
    file = file_of(lambda *span: requests.append(span))
    starts = [*range(0, 2 * BLOCK, 1024), 10 * BLOCK]
    random.Random(0).shuffle(starts)
    with prefetching(file.window(start, 1024) for start in starts):
        assert all(file.read(at, 1024) == DATA[at : at + 1024] for at in starts)
    assert sorted(requests) == [(0, BLOCK), (BLOCK, 2 * BLOCK), (10 * BLOCK, 10 * BLOCK + 1024)]


def test_ten_requests_are_in_flight(small_blocks):
    all_there, met = threading.Barrier(10, timeout=60), []
    file = file_of(lambda start, end: met.append(all_there.wait()))
    with prefetching([file.window(0, 10 * BLOCK)]):
        assert file.read(0, 10 * BLOCK) == DATA[: 10 * BLOCK]
    assert len(met) == 10


def test_bytes_that_have_been_read_are_let_go(small_blocks):
    class Response(bytearray):
        pass

    responses = []

    def fetch(start, end):
        responses.append(weakref.ref(response := Response(DATA[start:end])))
        return response

    file = RangedFile("memory://a", len(DATA), fetch)
    with prefetching([file]):
        for at in range(0, len(DATA), BLOCK // 2):
            assert file.read(at, BLOCK // 2) == DATA[at : at + BLOCK // 2]
            assert sum(response() is not None for response in responses) <= 10
    assert len(responses) == 64


@pytest.mark.parametrize("seed", range(5))
def test_any_reads_give_the_right_bytes_though_requests_fail(small_blocks, seed):
    draw = random.Random(seed)

    def span():
        return draw.randrange(len(DATA) - 3 * BLOCK), draw.choice([0, 1, 5000, 3 * BLOCK])

    def fail_some(start, end):
        if start % 3 == 0 and threading.get_ident() != threading.main_thread().ident:
            raise ConnectionResetError

    file, expected = file_of(fail_some), [span() for _ in range(50)]
    reads = draw.choices([*expected, *(span() for _ in range(20))], k=200)
    with prefetching(file.window(*each) for each in expected):
        assert all(file.read(at, size) == DATA[at : at + size] for at, size in reads)


def test_an_outage_is_raised_by_the_read(small_blocks):
    def fail(start, end):
        raise ConnectionResetError("the line dropped")

    file = file_of(fail)
    with prefetching([file]), pytest.raises(StorageError, match="the line dropped"):
        file.read(0, 3 * BLOCK)


def trained(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(150, 150) for _ in range(30)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 150)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


@pytest.mark.parametrize(
    ("job", "most_requests"),
    [("file", 6), ("new optimizer", 6), ("weights", 6), ("shards", 20), ("manager", 20)],
)
def test_a_restore_fetches_what_it_needs_once(s3, job, most_requests):
    (saved_model, saved_optimizer), (model, optimizer) = trained(0), trained(1)
    source = ckptfmt.Manager(s3.url) if job == "manager" else s3 / "a.ckptfmt"
    options = {"max_shard_size": "3MB"} if job == "shards" else {}
    ckptfmt.torch.save(source, saved_model, saved_optimizer, step=1, **options)
    needed = s3.direct.du(s3.url)
    if job == "new optimizer":
        optimizer = torch.optim.Adam(model.parameters())
    s3.proxy.reset()
    if job == "weights":
        ckptfmt.torch.restore(source, model, optimizer="ignore")
        needed /= 3
    else:
        source = ckptfmt.Manager(s3.url) if job == "manager" else source
        ckptfmt.torch.restore(source, model, optimizer)
        actual, expected = (each.state_dict()["state"] for each in (optimizer, saved_optimizer))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), saved_model.state_dict(), rtol=0, atol=0)
    assert s3.proxy.fetched < 1.03 * needed
    assert len(s3.proxy.requests) <= most_requests


def test_damage_is_found_before_anything_changes(s3):
    ckptfmt.torch.save(url := s3 / "a.ckptfmt", *trained(0))
    data = bytearray(s3.direct.cat_file(url))
    data[len(data) // 2] ^= 1
    s3.direct.pipe_file(url, bytes(data))
    model, optimizer = trained(1)
    with pytest.raises(InvalidFileError, match="damaged"):
        ckptfmt.torch.restore(url, model, optimizer)
    torch.testing.assert_close(model.state_dict(), trained(1)[0].state_dict(), rtol=0, atol=0)
