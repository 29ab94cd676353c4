"""The global generators: Python's, NumPy's, Keras's, and on that backend torch's."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import global_seed_generator

from ckptfmt._live import generators
from ckptfmt._live.generators import GLOBAL_RNG
from ckptfmt._model.tree import is_leaf, rebuild
from ckptfmt.keras._objects import state_of, variable_accessors
from ckptfmt.keras._variables import read

_GLOBAL_SEEDS = "global_seed_generator"


def global_generators() -> dict[str, Any]:
    # Keras makes its own at the first draw, and asking for it would count as one.
    seeds = global_state.get_global_attribute(_GLOBAL_SEEDS)
    state = {**generators.global_state(), "keras": seeds and read(seeds.state).tolist()}
    if _draws_from_torch():
        from ckptfmt.torch import _rng

        state |= state_of(_rng.global_state(), GLOBAL_RNG)
    return state


def set_global_generators(state: Mapping[str, Any]) -> None:
    if state.get("keras") is not None:
        _, put = variable_accessors([global_seed_generator().state])
        put([state["keras"]])
    elif "keras" in state:
        global_state.set_global_attribute(_GLOBAL_SEEDS, None)
    generators.set_global_state(state)
    if _draws_from_torch():
        import torch

        from ckptfmt.torch import _rng

        def change(value: Any) -> Any:
            return torch.tensor(value) if type(value) is np.ndarray else value

        _rng.set_global_state(
            rebuild(state, ("state",), change, is_final=lambda v: is_leaf(v) or torch.is_tensor(v))
        )


def _draws_from_torch() -> bool:
    """On that backend, unseeded dropout and the shuffling of `fit` use torch's generators."""
    return bool(keras.config.backend() == "torch")
