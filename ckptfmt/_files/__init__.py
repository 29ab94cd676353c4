"""Loading, saving and converting files, and the lazy registry of their formats."""
