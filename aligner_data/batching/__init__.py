"""A step's samples to ranks, micro-batches and tensors."""
