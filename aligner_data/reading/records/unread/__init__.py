"""The columns that no schema reads: some are taken in, some stop the run, and the rest are metadata."""
