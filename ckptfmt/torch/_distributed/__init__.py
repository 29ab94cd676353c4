"""Saving and restoring from several processes, with torch.distributed."""
