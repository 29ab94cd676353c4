"""What PyTorch's state dicts, layers and optimizers mean."""
