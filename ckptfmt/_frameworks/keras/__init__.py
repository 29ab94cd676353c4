"""What Keras's variables, layers and optimizers mean. Nothing imports Keras or h5py.

Keras stores its variables as a tree of HDF5 groups, here a `layout.FileTree`. The converter gets
one from a file, and the Keras adapter from a live model.

From a tree to a Checkpoint, start at `from_tree.to_checkpoint`, which calls these in turn:
    model.py            walks the layers, and names their variables
    optimizers.py       names an optimizer's variables, which a file only numbers
    parameter_order.py  finds the weight that each slot belongs to
The file of Keras 2 has another structure, and `legacy.py` in place of the first two.

Back from a Checkpoint to a tree:
    to_tree.py          fills the layout that the reader recorded, and lists what it can't hold

Tables and helpers:
    layout.py           the types and keys that both directions share
    algorithms.py       Keras's optimizers; the only file that names one
    layer_classes.py    the variables and sublayers of each built-in layer
    layers.py, graph.py Keras's layers and their wiring, for matching them with another framework's
"""
