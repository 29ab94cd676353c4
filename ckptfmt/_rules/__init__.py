"""Rules, which rename and rearrange a checkpoint's tensors."""
