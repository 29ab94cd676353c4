"""What PyTorch's state dicts, optimizers and layers mean. Nothing here imports torch.

The converters (`torch`, `dcp`, `huggingface`) read and write containers. They hand over the
*saved object*: the tree that `torch.load` would return, with lazy tensors, and inert records in
place of objects. This package turns that tree into a `Checkpoint` and a *layout*, which says where
each part was, and turns the two back into the tree.

From a saved object to a checkpoint, in the order in which they run:

- `layout`: the entry point, `to_checkpoint`. It also defines the layout.
- `pickled_objects`, `modules`: replace pickled modules and optimizers by their state dicts.
- `quantized`, `subclasses`: replace quantized tensors and tensor subclasses by plain ones.
- `mmengine`: puts its trained and averaged weights where their keys say.
- `conventions`, `survey`: find the models, optimizers and counters in the tree.
- `optimizers`: an optimizer's state dict, to and from an `Optimizer`.
- `owners`: which weight each of an optimizer's positions stands for.
- `flat_slots`: optimizers that keep one vector for all parameters.

Back again:

- `assembly`: the entry point, `assemble`. It undoes those steps, with the same modules.
- `harmless_records`: which records are safe to write into a pickle.

Besides:

- `state_dicts`: what a model's state dict has besides plain tensors, for publishing.
- `flat_keys`: the flattened state dicts of `torch.distributed.checkpoint`.
- `lone_values`: files that hold one value alone, as in a trainer's folder.
- `parameter_order`: what a live model tells of an optimizer's positions.
- `algorithms`, `layers`: the tables of torch's optimizers, and of its layers.
- `memory_order`: the tag that says how a tensor's axes lay in memory.
- `vocabulary`: the names that torch's pickles use.
- `containers`, `placeholders`: helpers for paths in a tree, and for trees without their tensors.
"""
