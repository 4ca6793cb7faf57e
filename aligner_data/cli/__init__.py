"""The aligner-data commands."""
