"""A slip in an option's name, which JAX's `restore` could take for a plain value."""

import numpy as np
import pytest

import ckptfmt.jax
from ckptfmt import UsageError


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"optimiser": "ignore"}, "did you mean the option optimizer="),
        ({"bind": "position"}, "no option"),
    ],
)
def test_it_is_refused_by_name(option, message):
    params = {"w": np.ones(2, "f4")}
    with pytest.raises(UsageError, match=message):
        ckptfmt.jax.restore(ckptfmt.jax.capture(params), params, **option)
