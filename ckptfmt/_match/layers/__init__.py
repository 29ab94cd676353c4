"""Matching a model's layers to their likes in another framework.

`networks` finds each side's layers, and `order` what its file shows of their order. `pairs` says
which is which, with the help of `norms` and `branches`. `feature_maps` finds the layers that take a
flattened feature map, and `transfers` gives the steps for a pair. `match` puts the results
together, with the user's `answers` to what the files leave open.
"""
