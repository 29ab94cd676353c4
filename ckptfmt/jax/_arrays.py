"""A pytree's arrays, to and from a checkpoint's tensors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ckptfmt._model.blob import Generated
from ckptfmt._model.dtypes import Array, DType, from_numpy
from ckptfmt._model.errors import UsageError
from ckptfmt._model.tensor import Tensor, filled
from ckptfmt.jax._shards import shard_reader, sharding_of

# What a tensor doesn't tell of its array. The tag of a typed key goes on to name its generator.
WEAK, NUMPY, KEY = "weak", "numpy", "key "


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray)


def is_abstract(leaf: Any) -> bool:
    """Tell whether an array has a shape and no values, like an array that was donated."""
    if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
        return True
    return isinstance(leaf, jax.Array) and leaf.is_deleted()


def tag_of(leaf: Any) -> str | None:
    """Return the tag that an array needs in order to be rebuilt, if any."""
    if isinstance(leaf, np.ndarray):
        return NUMPY
    if _is_key(leaf):
        return KEY + _generator_name(leaf)
    return WEAK if getattr(leaf, "weak_type", False) else None


def is_key_tag(tag: str | None) -> bool:
    return tag is not None and tag.startswith(KEY)


def _is_key(leaf: Any) -> bool:
    return is_array(leaf) and bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _generator_name(key: Any) -> str:
    """Return the name of a typed key's generator. It is traced, since it may have no values."""
    names = []
    jax.eval_shape(lambda traced: names.append(str(jax.random.key_impl(traced))), _shape_of(key))
    return names[0]


def _shape_of(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)  # type: ignore[no-untyped-call]


def to_tensor(leaf: Any, name: str) -> Tensor:
    """Return a view of an array, which stays on its device until read. An abstract one is zeros."""
    if isinstance(leaf, np.ndarray):
        return Tensor(leaf)
    data = jax.eval_shape(jax.random.key_data, _shape_of(leaf)) if _is_key(leaf) else leaf
    if (dtype := from_numpy(np.dtype(data.dtype))) is None:
        raise UsageError(f"{name!r} is of {data.dtype}, which a checkpoint cannot hold")
    if is_abstract(leaf):
        return filled(dtype, data.shape, 0)

    def fetch() -> Any:
        return Tensor(jax.random.key_data(leaf) if _is_key(leaf) else leaf).chunks()

    return Tensor._lazy(dtype, data.shape, Generated(dtype.nbytes(data.shape), fetch))


def dtype_of(leaf: Any) -> DType:
    """Return an array's dtype, or that of a typed key's data."""
    return to_tensor(leaf, "an array").dtype


def is_narrowed(dtype: np.dtype[Any]) -> bool:
    """Tell whether JAX would cut a dtype to 32 bits, as it silently does unless x64 is enabled."""
    return bool(jax.dtypes.canonicalize_dtype(dtype) != dtype)


def to_array(tensor: Tensor, tag: str | None, template: Any = None) -> Any:
    """Read a tensor onto the template's devices, as far as this process has any of them."""
    if tag == NUMPY or is_narrowed(tensor.dtype.numpy()):
        return tensor.numpy()
    sharding = sharding_of(template)
    if tag == WEAK:  # JAX can't make such an array from shards. Nearly all are scalars.
        return jax.device_put(_weak(tensor.numpy()), sharding)
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(_typed(tensor.numpy(), tag), sharding)
    shape = tensor.shape[: template.ndim]
    dtype = template.dtype if is_key_tag(tag) else tensor.dtype.numpy()
    read = shard_reader(tensor, shape, sharding)
    return jax.make_array_from_callback(
        shape, sharding, lambda index: _typed(read(index), tag), dtype
    )


def _typed(values: Array, tag: str | None) -> Any:
    """Return the values as a typed key, if the tag is a key's."""
    if not is_key_tag(tag):
        return values
    return jax.random.wrap_key_data(jnp.asarray(values), impl=str(tag).removeprefix(KEY))


def _weak(values: Array) -> Any:
    """Return the values weakly typed, if their dtype can be.

    A weak float32 times a bfloat16 is a bfloat16, so training depends on this.
    """
    weak = jnp.full(values.shape, np.zeros((), values.dtype).item())
    return weak.at[...].set(values) if weak.dtype == values.dtype else values
