"""Descriptions of what a checkpoint must hold, as spec/schema.md defines them."""
