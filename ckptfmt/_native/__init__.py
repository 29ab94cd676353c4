"""The native format, and the manifest that every other container carries too."""
