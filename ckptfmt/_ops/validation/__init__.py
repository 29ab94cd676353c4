"""Checking a checkpoint: its file, its sense, and a description of what it must hold."""
