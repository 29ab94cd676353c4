"""What publishing keeps, casts or refuses, for `convert`, `validate` and a live save alike.

- `prepare`: the entry point, from a checkpoint to the one that is written.
- `defects`: what makes a checkpoint unfit to be loaded as a model.
- `averages`: finds the averaged weights that libraries keep as weights or as state.
- `evaluation`: the weights to evaluate, where an optimizer has better ones than the model.
- `casting`: rounds the ordinary floats, and leaves quantized weights as they are.
- `settings`: the metadata that travels with the weights.
"""
