"""What the trees of flax and optax mean, whichever container they are in. Nothing imports JAX.

A tree is dicts and lists around tensors and plain values. The flax and Orbax converters get one
from a file, and the JAX adapter from live objects.

From a tree to a Checkpoint, start at `from_tree.to_checkpoint`, which calls these in turn:
    chains.py      finds optax's states, and sorts what they hold
    weights.py     finds and names the weights, and the model that each optimizer trains
    optimizers.py  makes an Optimizer of each chain

Back from a Checkpoint to a tree, start at `to_tree.to_tree`:
    skeleton.py    the record of where each value was, and how it is filled again
    to_tree.py     fills that or lays out a new tree, and lists what the tree can't hold

Tables and helpers:
    algorithms.py  optax's optimizers; the only file that names one
    layers.py      flax's layers, for matching them with another framework's
    paths.py       walking a tree
"""
