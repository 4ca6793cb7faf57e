"""Conversations to text, with the spans that carry loss."""
