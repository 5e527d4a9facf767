"""How a transport says that a client has gone."""

import threading
from collections.abc import Callable


class Cancellation:
    """Passed to `Service.predict`. Any thread may call `cancel`, at any time and more than once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cancelled = False
        self._callbacks: list[Callable[[], object]] = []

    def cancel(self) -> None:
        """`predict` then raises CANCELLED, and what is still queued of the request is not computed."""
        with self._lock:
            self._cancelled = True
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """Call `callback` on cancellation, or now if that has happened."""
        with self._lock:
            if not self._cancelled:
                self._callbacks.append(callback)
                return
        callback()
