"""What the adapters for live runs share, whatever the framework."""
