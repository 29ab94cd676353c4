"""Working out the rules that turn a source's weights into a target's.

There are two ways, which share only their report: `graph` for an exported graph, and `layers` for
a checkpoint of another framework.
"""
