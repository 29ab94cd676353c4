"""Binding optimizer state to weights, and carrying it to another optimizer or framework."""
