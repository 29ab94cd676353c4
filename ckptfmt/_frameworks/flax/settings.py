"""Until the JAX adapter imports this from optimizers.py."""

from ckptfmt._frameworks.flax.optimizers import assumed_settings as assumed_settings
