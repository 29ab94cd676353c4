"""The operations behind the public functions and the commands."""
