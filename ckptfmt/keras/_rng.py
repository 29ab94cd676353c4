"""The global generators: Python's, NumPy's, Keras's, and those of its backend."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import global_seed_generator

from ckptfmt._live import generators
from ckptfmt.keras._variables import backend_support, read

# Where the saved state has Keras's generator, and where Keras does.
_KEY = "keras"
_GLOBAL_ATTRIBUTE = "global_seed_generator"


def global_generators() -> dict[str, Any]:
    """Return their states. That of Keras is None if nothing has drawn from it yet."""
    # Keras makes its generator at the first draw, and asking for it would count as one.
    seeds = global_state.get_global_attribute(_GLOBAL_ATTRIBUTE)
    state = generators.global_state()
    state[_KEY] = None if seeds is None else read(seeds.state).tolist()
    # On torch, unseeded dropout and the shuffling of `fit` use the backend's generators.
    if support := backend_support():
        state |= support.global_generators_as_arrays()
    return state


def set_global_generators(state: Mapping[str, Any]) -> None:
    """Set the generators that a saved state has. Another framework's has none of Keras."""
    if state.get(_KEY) is not None:
        variable = global_seed_generator().state
        variable.assign(np.asarray(state[_KEY]).astype(variable.dtype))
    elif _KEY in state:
        global_state.set_global_attribute(_GLOBAL_ATTRIBUTE, None)
    generators.set_global_state(state)
    if support := backend_support():
        support.set_global_generators(state)
