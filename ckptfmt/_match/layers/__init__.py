"""Matching a model's layers to their likes in another framework."""
