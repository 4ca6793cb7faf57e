"""The `data` node: its typed schema, and the checks that turn a user's mapping into one."""

from aligner_data.config.schema import DataConfig

__all__ = ["DataConfig"]
