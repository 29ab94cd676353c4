"""Matching a checkpoint to the graph that an exporter made of it.

`structure` and `values` propose recipes for the graph's places, `proof` judges them, and `binder`
chooses one for each. `unused` decides about the weights that no recipe reads. `match` puts the
results together, as rules and as a report.
"""
