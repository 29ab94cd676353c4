"""Numbered saves in a folder."""
