"""Megatron-style samplers over any data set that has a length."""
