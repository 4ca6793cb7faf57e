"""Fingerprints, and the memory-mapped cache of encoded rows."""
