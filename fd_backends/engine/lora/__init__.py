"""Merging a PEFT LoRA adapter into a checkpoint's tensors, so that no backend need know of it."""
