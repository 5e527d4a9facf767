"""A lock on long work in Python, so that many large requests slow the others no more than one does."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from keras_transformer.server.core.service import RequestContext
from keras_transformer.server.core.status import cancelled, deadline_exceeded

_POLL_SECONDS = 0.1


class CpuLock:
    """One request's hold on the shared `lock`, as a context manager. A request with no lock never waits."""

    def __init__(self, lock: "threading.Lock | None", context: RequestContext) -> None:
        self._lock, self._context, self._held = lock, context, False

    def __enter__(self) -> Self:
        self.check()
        while self._lock and not self._lock.acquire(timeout=_POLL_SECONDS):
            self.check()
        self._held = True
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock and self._held:
            self._lock.release()
        self._held = False

    @contextmanager
    def released(self) -> Iterator[None]:
        """Let other requests have the lock during the block. After an error it is not taken again."""
        self.__exit__()
        yield
        self.__enter__()

    def check(self) -> None:
        """Raise if the client has gone, or its deadline has passed."""
        if self._context.cancellation.cancelled():
            raise cancelled()
        if time.monotonic() > self._context.deadline:
            raise deadline_exceeded()
