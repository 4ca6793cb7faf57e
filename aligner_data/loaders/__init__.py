"""Samplers and loaders that keep no cursor."""
