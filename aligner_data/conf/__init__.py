"""Hydra config groups, installed as `aligner_data.conf`."""
