"""What every live save and restore shares, whatever the framework."""
