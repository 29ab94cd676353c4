"""Merging a LoRA adapter into its base, as PEFT's `merge_and_unload` does."""
