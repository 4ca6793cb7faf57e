"""Turns SIGTERM into a stop that all ranks make after the same step."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from aligner_data.training import ranks

# What torchrun and Kubernetes wait between SIGTERM and SIGKILL.
_GRACE_SECONDS = 30


class Preemption:
    """Remembers a SIGTERM, since a checkpoint from the middle of a step would be of no use."""

    def __init__(self) -> None:
        self._signalled = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Catch SIGTERM within the block."""
        previous = signal.signal(signal.SIGTERM, self._remember)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)

    def requested(self) -> bool:
        """Whether any rank has had the signal. Every rank must call it."""
        return any(ranks.gather(self._signalled))

    def _remember(self, *_: object) -> None:
        self._signalled = True


def outlive_sigterm(_worker_id: int) -> None:
    """A `worker_init_fn`. Schedulers signal workers too, and torch fails a step whose worker has died."""
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE_SECONDS))
