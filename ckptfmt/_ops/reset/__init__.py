"""Giving a target the values of a source: one pairing, for files, graphs and live objects."""
