"""JAX's nested trees, to and from the model, whichever container they are stored in."""
