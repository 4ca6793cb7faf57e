"""Stateless, exactly resumable data loading for LLM post-training."""
