"""`distribute` under the name that stored pickles and older programs import it by."""

from aligner_data.distributed_loader import distribute

__all__ = ["distribute"]
