"""Matching a checkpoint to the graph that an exporter made of it.

`sharing` takes merged tensors apart. `structure` and `values` propose recipes for the places,
`proof` and `search` judge them, and `binder` chooses for each place. `origins` and `unused` find
the weights that must then not change. `match` puts the results together, as rules and as a report.
"""
