"""What saves and restores of several processes need of torch.distributed."""
