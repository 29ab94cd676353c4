"""How often a restore hashes a save, and that a Manager still passes over all damage."""

import pytest
import torch
from torch import nn

import ckptfmt
import ckptfmt.torch
from ckptfmt._storage import checksums, kernel, leases, parallel_reads

WEIGHT_BYTES = 2 * 512 * 512 * 4


def new_run(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(512, 512, bias=False), nn.Linear(512, 512, bias=False))
    return model, torch.optim.Adam(model.parameters())


def step(model, optimizer):
    model(torch.ones(512)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_holds(source, model, optimizer=None):
    with ckptfmt.load(source) as saved:
        for name, weight in model.named_parameters():
            assert saved.weights[name].tobytes() == weight.detach().numpy().tobytes()
            for slot, value in ({} if optimizer is None else optimizer.state[weight]).items():
                saved_slot = saved.optimizers["main"].slots[name][slot]
                assert saved_slot.tobytes() == value.numpy().tobytes()


@pytest.fixture
def hashed(monkeypatch):
    """The size of each piece of tensor data that is hashed."""
    sizes, digest = [], checksums.digest

    def counting(data):
        sizes.append(len(data))
        return digest(data)

    monkeypatch.setattr(checksums, "digest", counting)
    monkeypatch.setattr(parallel_reads, "digest", counting)
    return sizes


@pytest.mark.parametrize("max_shard_size", [None, 2**21])
@pytest.mark.parametrize("has_leases", [True, False])
def test_a_resume_hashes_each_byte_once(tmp_path, hashed, monkeypatch, has_leases, max_shard_size):
    """Without a lease, the weights are hashed again as they go into the live ones."""
    with open(tmp_path / "probe", "wb") as probe:
        if has_leases and not kernel.is_on_local_disk(probe.fileno()):
            pytest.skip("leases are taken only on Linux's local disks")
    if not has_leases:
        monkeypatch.setattr(leases, "_MOST_LEASES", 0)
    run = new_run(0)
    step(*run)
    path = tmp_path / "run"
    ckptfmt.torch.save(ckptfmt.Manager(path, max_shard_size=max_shard_size), *run)
    resumed = new_run(1)
    hashed.clear()
    ckptfmt.torch.resume(ckptfmt.Manager(path), *resumed)
    assert round(sum(hashed) / WEIGHT_BYTES, 1) == (3 if has_leases else 4)
    assert_holds(path, *resumed)


@pytest.mark.parametrize("takes_optimizer", [True, False])
@pytest.mark.parametrize("place", [0.1, 0.5, 0.9], ids=["weight", "first slot", "last slot"])
def test_damage_anywhere_makes_a_resume_take_the_save_before(tmp_path, place, takes_optimizer):
    manager, run = ckptfmt.Manager(tmp_path), new_run(0)
    for _ in range(2):
        step(*run)
        ckptfmt.torch.save(manager, *run)
    data = bytearray(manager.path(2).read_bytes())
    data[int(len(data) * place)] ^= 1
    manager.path(2).write_bytes(data)

    model, optimizer = new_run(1)
    keywords = {"optimizer": optimizer if takes_optimizer else "ignore"}
    with pytest.warns(ckptfmt.CheckpointWarning, match="skipped") as caught:
        restored = ckptfmt.torch.resume(manager, model, **keywords)
    assert (restored.step, len(caught), list(manager.skipped)) == (1, 1, [manager.path(2)])
    assert_holds(manager.path(1), model, optimizer if takes_optimizer else None)
