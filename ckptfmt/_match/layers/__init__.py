"""Matching a model's layers to their likes in another framework.

`networks` finds each side's layers, and `pairs` says which is which. `feature_maps` finds those
that take a flattened feature map, and `transfers` gives the steps for a pair. `match` puts the
results together, with the user's `answers` to what the files leave open.
"""
