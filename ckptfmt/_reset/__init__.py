"""Giving a target the values of a source: one procedure, for files, graphs and live objects."""
