"""Scenes that need several devices, and so processes of their own: `python -m ... SCENE ...`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import ckptfmt
from ckptfmt._model.blob import CHUNK, InMemory
from ckptfmt.jax import capture, restore, save
from ckptfmt.rules import Move, Transpose
from tests.required import is_met

TX = optax.adam(0.1)


def is_key(array):
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def data(array):
    return np.asarray(jax.random.key_data(array) if is_key(array) else array)


def assert_restored(new, expected, template):
    for actual, wanted, like in zip(*map(jax.tree.leaves, (new, expected, template)), strict=True):
        assert (actual.dtype, actual.aval.weak_type) == (wanted.dtype, wanted.aval.weak_type)
        assert actual.sharding.is_equivalent_to(like.sharding, actual.ndim)
        assert actual.sharding == like.sharding or is_key(
            actual
        )  # JAX pads a key's spec with None.
        assert actual.committed == getattr(like, "committed", True)
        for shard in actual.addressable_shards:
            np.testing.assert_array_equal(data(shard.data), data(wanted)[shard.index])


def restored(source, template):
    new = restore(source, *template[:2], keys=template[2])
    return new.model, new.optimizer, new.state["keys"]


def begin(seed):
    params = {"w": jax.random.normal(jax.random.key(seed), (8, 4)), "b": jnp.zeros(4, "bfloat16")}
    return params, TX.init(params), jax.random.split(jax.random.key(seed), 4)


@jax.jit
def step(run):
    params, opt_state, keys = run
    grads = jax.tree.map(lambda p: p + jax.random.uniform(keys[0], dtype=p.dtype), params)
    updates, opt_state = TX.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, jax.random.split(keys[1], 4)


def shapes(tree, mesh, *specs):
    """`specs` is by rank."""

    def shape(leaf):
        sharding = NamedSharding(mesh, specs[leaf.ndim])
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(shape, tree)


def placed(tree, template):
    return jax.tree.map(lambda leaf, like: jax.device_put(leaf, like.sharding), tree, template)


def another_mesh(folder):
    line = Mesh(jax.devices(), "x")
    grid = Mesh(np.reshape(jax.devices()[::-1], (2, 2)), ("a", "b"))
    stopped = step(placed(begin(0), shapes(begin(0), line, P(), P("x"), P("x"))))
    save(f"{folder}/run", *stopped[:2], keys=stopped[2])
    template = shapes(begin(1), grid, P(), P("a"), P("b", "a"))
    for given in (template, placed(begin(1), template)):
        resumed = restored(f"{folder}/run", given)
        assert_restored(resumed, stopped, given)
    unbroken = step(step(placed(stopped, template)))
    assert_restored(step(step(resumed)), unbroken, unbroken)

    # The count that `init` makes is free to move, and a step fails if it is bound to one device.
    params = resumed[0]
    mixed = params, TX.init(params), resumed[2]
    assert_restored(restored(f"{folder}/run", mixed), stopped, mixed)
    step(restored(f"{folder}/run", mixed))

    weak = {"w": jnp.full((4, 4), 0.3)}
    template = shapes(weak, grid, P(), P(), P("a", "b"))
    assert_restored(restore(capture(weak), template).model, weak, template)


def abstract_mesh():
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    params = {"w": jnp.arange(8.0)}
    saved, concrete = capture(params), shapes(params, mesh, P(), P("x"))
    with jax.set_mesh(mesh):
        template = jax.eval_shape(lambda tree: tree, concrete)
        new = restore(saved, template).model
    assert_restored(new, params, concrete)
    with pytest.raises(ckptfmt.UsageError, match="abstract mesh.*set_mesh"):
        restore(saved, template)


class Counted(InMemory):
    fetched = 0

    def read(self, offset=0, size=None):
        view = super().read(offset, size)
        self.fetched += len(view)
        return view


def one_of_two_hosts(folder, port, rank):
    rank = int(rank)
    # A restore needs no word between the hosts.
    jax.config.update("jax_cpu_collectives_implementation", None)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    devices = np.reshape(jax.devices(), (2, 2))
    grid = Mesh(devices, ("host", "local"))
    path, shards = f"{folder}/file{rank}", f"{folder}/shards{rank}"

    stopped = step(begin(0))
    save(shards, *stopped[:2], keys=stopped[2], max_shard_size=48)
    save(path, *stopped[:2], keys=stopped[2])
    for specs in (
        (P(("host", "local")), P("host", "local")),
        (P(("local", "host")), P(None, ("local", "host"))),
        (P("host"), P("local")),
        (P(), P(None, "host")),
    ):
        template = shapes(stopped, grid, P(), *specs)
        new = restored(path, template)
        assert_restored(new, stopped, template)
        assert_restored(restored(shards, new), stopped, template)
    with pytest.raises(ckptfmt.UsageError, match="params/w.*other hosts"):
        save(path, new[0])

    turned = {"w": stopped[0]["w"].T, "b": stopped[0]["b"]}
    template = shapes(turned, grid, P(), P("host"), P("host", "local"))
    new = restore(capture(stopped[0]), template, rules=[Move("w", steps=[Transpose()])])
    assert_restored(new.model, turned, template)

    # Each of its rows is a chunk of a file.
    large = {"w": jnp.arange(CHUNK, dtype="int32").reshape(4, -1)}
    for spec in (P("host"), P("host", "local"), P(("local", "host"))):
        blob = Counted(np.asarray(large["w"]).tobytes())
        tensor = ckptfmt.Tensor._lazy(ckptfmt.DType.INT32, large["w"].shape, blob)
        template = shapes(large, grid, P(), P(), spec)
        new = restore(ckptfmt.Checkpoint(weights={"w": tensor}), template)
        assert_restored(new.model, large, template)
        assert blob.fetched == blob.size // 2

    save(path, large)
    with open(path, "r+b") as file:
        file.seek(-CHUNK // 2, 2)
        file.write(b"damage")
    template = shapes(large, grid, P(), P(), P("host"))
    if rank == 0:
        assert_restored(restore(path, template).model, large, template)
    else:
        with pytest.raises(ckptfmt.InvalidFileError, match="damaged"):
            restore(path, template)


def one_host(folder):
    another_mesh(folder)
    if is_met("jax>=0.10"):  # Older releases may lack jax.set_mesh.
        abstract_mesh()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
