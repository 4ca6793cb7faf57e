"""Faster ways to the passages that `masks` defines. Each is checked against it."""
