"""What the trees of flax and optax mean, whichever container they are in."""
