"""Continuing an optimizer in another framework. Each translates to and from one table."""
