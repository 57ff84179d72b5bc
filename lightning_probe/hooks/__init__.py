"""Selecting layers, and tapping their tensors in the forward and backward pass."""
