"""What Keras's variables, layers and optimizers mean."""
