"""The definitions of the conformance files."""
