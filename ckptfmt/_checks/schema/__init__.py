"""Schemas, which state what a checkpoint must hold."""
