"""What happens between the steps of `fit`. All workers decide alike; only the chief has a `Keeper`."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from keras_transformer.progress import Progress, clock, counted, say
from keras_transformer.training.checkpoints import State, diverged
from keras_transformer.training.cluster import Cluster
from keras_transformer.training.keeper import Keeper
from keras_transformer.training.pace import Pace
from keras_transformer.training.recipe import Recipe

_LOG_EVERY = 20  # steps
_LONGEST_UNSAVED = 600  # seconds, whatever `save_every` is: on a slow machine its steps can take days
_MOST_SKIPPED = 60  # steps in a row; float16 needs at most 15 to find its loss scale


class Supervisor(keras.callbacks.Callback):
    def __init__(
        self, recipe: Recipe, state: State, pace: Pace, cluster: Cluster, keeper: Keeper | None, tokens: float
    ) -> None:
        """`tokens` is the mean number of real target tokens in a step."""
        super().__init__()
        self._recipe, self._state, self._pace = recipe, state, pace
        self._cluster, self._keeper, self._tokens = cluster, keeper, tokens
        self._saved_at = time.monotonic()
        self._skipped = self._skipped_in_a_row = 0
        self._asked_to_stop = 0
        self.stopped_by = 0  # the signal that ended the run early, on any worker

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Show progress, and let Ctrl-C and SIGTERM wait for the end of the step."""

        def ask_to_stop(number: int, _: Any) -> None:
            self._asked_to_stop = number
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait

        names = (
            (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        )
        before = {name: signal.signal(name, ask_to_stop) for name in names}
        try:
            with Progress("Step", self._recipe.steps) as self._progress:
                yield
        finally:
            for name, handler in before.items():
                signal.signal(name, handler or signal.SIG_DFL)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch % self._recipe.accumulate == 0:
            self._rate = self._pace.rate(self._state.step)
            self.model._inner_optimizer.learning_rate = self._rate

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if (batch + 1) % self._recipe.accumulate:
            return
        state, pace, chief = self._state, self._pace, self._cluster.is_chief
        state.step += 1
        pace.stepped(state.step)
        shared = [self._asked_to_stop == signal.SIGINT, self._asked_to_stop != 0, pace.last_step * chief]
        interrupted, stopping, last_step = self._cluster.total(shared).astype(int).tolist()
        pace.last_step = self._recipe.steps or last_step
        last = state.step >= pace.last_step

        self._count_skipped()
        self._report(logs, last)
        began = time.monotonic()
        if last or state.step % self._recipe.validate_every == 0:
            last |= self._cluster.from_chief(self._validate)
        state.seconds, state.ended, state.minutes = pace.seconds, last, self._recipe.minutes
        due = state.step % self._recipe.save_every == 0 or began - self._saved_at > _LONGEST_UNSAVED
        if self._keeper and (due or last or stopping):
            self._keeper.save(self.model)
            self._saved_at = time.monotonic()
        pace.pause(time.monotonic() - began)
        if stopping and not last:
            self.stopped_by = signal.SIGINT if interrupted else signal.SIGTERM
        self.model.stop_training = last or bool(stopping)

    def _validate(self) -> bool:
        """Whether patience has run out."""
        assert self._keeper is not None
        self._keeper.validate(self.model)
        patience = self._recipe.patience
        if patience is None or self._state.stale < patience:
            return False
        say(f"Stopping early: {counted(patience, 'validation')} in a row brought no better model.")
        return True

    def _count_skipped(self) -> None:
        skipped = int(self.model._backend_steps().skipped)
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped > self._skipped else 0
        if skipped and not self._skipped and self._recipe.precision != "float16":  # where it is routine
            say(f"Step {self._state.step:,} was skipped, as its gradient was not finite.")
        self._skipped = skipped
        if self._skipped_in_a_row >= _MOST_SKIPPED:
            raise diverged(self._state.step)

    def _report(self, logs: dict[str, float], last: bool) -> None:
        step, pace = self._state.step, self._pace
        figures = {name: round(float(value), 4) for name, value in logs.items()}
        speed = round(self._tokens / pace.step_seconds) if pace.step_seconds else 0
        if self._keeper and speed:
            detail = f"loss {figures['loss']:.3f}  {speed:,} tokens/s  {clock(pace.seconds_left(step))} left"
            self._progress.update(step, detail, pace.last_step, log=last)
        if step % _LOG_EVERY == 0 or last:
            self.model.reset_metrics()
            if self._keeper:
                more = {
                    "learning_rate": self._rate,
                    "tokens_per_second": speed,
                    "skipped_steps": self._skipped,
                }
                self._keeper.logbook.training(step, **figures, **more)
