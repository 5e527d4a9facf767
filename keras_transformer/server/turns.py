"""Taking turns at long work in Python, so that many large requests slow the others no more than one does."""

import threading
import time
from dataclasses import dataclass
from typing import Self

from keras_transformer.artifacts import Arrays
from keras_transformer.inference.base import Runner, RunOptions
from keras_transformer.server.service import Caller
from keras_transformer.server.status import gone, too_late

_POLL_SECONDS = 0.1


class Turn:
    """One request's hold on `lock`, within a `with` block. A request with no lock never waits."""

    def __init__(self, lock: "threading.Lock | None", caller: Caller) -> None:
        self._lock, self._caller, self._held = lock, caller, False

    def __enter__(self) -> Self:
        self.take()
        return self

    def __exit__(self, *_: object) -> None:
        self.give_up()

    def take(self) -> None:
        """Wait for it. This ends when the caller's time is up or it has gone."""
        self.check()
        while self._lock and not self._lock.acquire(timeout=_POLL_SECONDS):
            self.check()
        self._held = True

    def give_up(self) -> None:
        if self._lock and self._held:
            self._lock.release()
        self._held = False

    def check(self) -> None:
        if self._caller.cancellation.cancelled():
            raise gone()
        if time.monotonic() > self._caller.deadline:
            raise too_late()


@dataclass(frozen=True)
class Yielding:
    """A `Runner` that leaves the turn to others while the model works."""

    runner: Runner
    turn: Turn

    def run(self, signature: str, inputs: Arrays, options: RunOptions) -> Arrays:
        self.turn.give_up()
        outputs = self.runner.run(signature, inputs, options)
        self.turn.take()
        return outputs
