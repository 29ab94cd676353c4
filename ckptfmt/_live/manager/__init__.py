"""The Manager, which keeps a run's saves in a folder."""
