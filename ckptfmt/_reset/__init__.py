"""Giving a target the values of a source: one procedure, for files, graphs and live objects.

Start at `driver`, which calls the other modules in order. `target` is what it works on.
"""
