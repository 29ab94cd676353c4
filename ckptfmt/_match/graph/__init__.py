"""Matching a checkpoint to the graph that an exporter made of it."""
