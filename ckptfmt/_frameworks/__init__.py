"""What each framework's trees, layers and optimizers mean. No framework is imported."""
