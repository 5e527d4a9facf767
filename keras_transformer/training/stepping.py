"""What happens between the steps of `fit`: the rate, and when to log, validate, save and stop."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from keras_transformer.optimization.schedules import WarmupSchedule
from keras_transformer.optimization.step import inner_optimizer
from keras_transformer.progress import Progress, clock
from keras_transformer.training.checkpoints import State
from keras_transformer.training.cluster import Cluster
from keras_transformer.training.divergence import SkippedSteps
from keras_transformer.training.recipe import Recipe
from keras_transformer.training.writer import RunWriter

_LOG_EVERY = 20  # steps
_LONGEST_UNSAVED = 600  # seconds between checkpoints at most: on a slow machine `save_every` can take days


class TimeBudget:
    """How long a run is, and the learning rate at each of its steps.

    With `minutes`, the last step is estimated anew after every step, so that the rate's decay ends on time.
    """

    def __init__(self, recipe: Recipe, d_model: int, seconds_spent: float) -> None:
        self.recipe, self._d_model = recipe, d_model
        self._origin = time.monotonic() - seconds_spent
        self._first: tuple[int, float] | None = None  # a step and its time, once compiling is over
        self._paused = 0.0
        self._longest_pause = 0.0
        self.step_seconds = 0.0
        self.last_step = recipe.steps or 100 * recipe.warmup_steps  # until a step has been timed

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def pause(self, seconds: float) -> None:
        """Record time that went into validation or saving, which does not count as a step's."""
        self._paused += seconds
        self._longest_pause = max(self._longest_pause, seconds)

    def stepped(self, step: int) -> None:
        """Update the estimates, now that `step` is done."""
        if self._first is None:
            self._first = step, self.seconds - self._paused
        elif step > self._first[0]:
            self.step_seconds = (self.seconds - self._paused - self._first[1]) / (step - self._first[0])
        if self.recipe.minutes is not None:
            total = 60 * self.recipe.minutes
            # Keep time for the two validations that end a run: of the last weights, and of their average.
            reserve = 2 * self._longest_pause or min(total / 10, 30)
            left = total - self.seconds - reserve
            if left <= 0:
                self.last_step = step
            elif self.step_seconds:
                self.last_step = step + int(left / self._seconds_per_step)

    @property
    def _seconds_per_step(self) -> float:
        return self.step_seconds + self._longest_pause / self.recipe.validate_every

    def seconds_left(self, step: int) -> float:
        return (self.last_step - step) * self._seconds_per_step

    def rate(self, steps_done: int) -> float:
        recipe = self.recipe
        peak = recipe.peak_rate or (self._d_model * recipe.warmup_steps) ** -0.5
        linear = recipe.decay == "linear"
        warmup = recipe.warmup_steps
        if linear or recipe.minutes is not None:  # a run too short for its warm-up would never reach the peak
            warmup = min(warmup, max(1, self.last_step // 4))
        schedule = WarmupSchedule(self._d_model, warmup, peak, self.last_step if linear else None)
        return float(schedule(steps_done))


class TrainingCallback(keras.callbacks.Callback):
    """Between the steps of `fit`: sets the rate, and decides when to log, validate, save and stop.

    All workers decide alike, and only the chief has a `writer`. `tokens` is the mean number of real target
    tokens in a step.
    """

    def __init__(
        self, state: State, budget: TimeBudget, cluster: Cluster, writer: RunWriter | None, tokens: float
    ) -> None:
        super().__init__()
        self._recipe, self._state, self._budget = budget.recipe, state, budget
        self._cluster, self._writer, self._tokens = cluster, writer, tokens
        self._saved_at = time.monotonic()
        self._skipped = SkippedSteps(budget.recipe)
        self._asked_to_stop = 0
        self.stopped_by = 0  # the signal that ended the run early, on any worker

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Show progress, and let Ctrl-C and SIGTERM wait for the end of the step."""

        def ask_to_stop(number: int, _: Any) -> None:
            self._asked_to_stop = number
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait

        before = {}
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            before = {name: signal.signal(name, ask_to_stop) for name in (signal.SIGINT, signal.SIGTERM)}
        try:
            with Progress("Step", self._recipe.steps) as self._progress:
                yield
        finally:
            for name, handler in before.items():
                signal.signal(name, handler or signal.SIG_DFL)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch % self._recipe.accumulate == 0:
            self._rate = self._budget.rate(self._state.step)
            inner_optimizer(self.model).learning_rate = self._rate

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if (batch + 1) % self._recipe.accumulate:
            return  # the step has more batches to come
        state, budget = self._state, self._budget
        state.step += 1
        budget.stepped(state.step)
        # One sum tells every worker whether any of them got a signal, and what the chief's clock says.
        overdue = time.monotonic() - self._saved_at > _LONGEST_UNSAVED
        signals = [self._asked_to_stop == signal.SIGINT, self._asked_to_stop != 0]
        times = [budget.last_step, overdue] if self._cluster.is_chief else [0, 0]
        interrupted, stopping, last_step, overdue = self._cluster.total(signals + times).astype(int).tolist()
        budget.last_step = self._recipe.steps or last_step
        last = state.step >= budget.last_step

        self._skipped.count(self.model, state.step, last)
        self._report(logs, last)
        began = time.monotonic()
        validates = last or state.step % self._recipe.validate_every == 0
        # A run that resumed amid skipped steps would not count the earlier ones.
        due = (state.step % self._recipe.save_every == 0 or overdue) and not self._skipped.in_a_row
        saves = bool(due or stopping)
        if validates or saves or self._skipped.in_a_row == 1:
            last = self._cluster.from_chief(lambda: self._write(validates, saves, last))
        state.seconds = budget.seconds
        budget.pause(time.monotonic() - began)
        if stopping and not last:
            self.stopped_by = signal.SIGINT if interrupted else signal.SIGTERM
        self.model.stop_training = last or bool(stopping)

    def _write(self, validates: bool, saves: bool, last: bool) -> bool:
        """The chief's part of a step. Returns whether it is the last, which patience may make it."""
        writer, state = self._writer, self._state
        assert writer is not None
        writer.check(self.model)
        if validates:
            last |= writer.validate(self.model)
        if saves or last:
            state.seconds, state.ended, state.minutes = self._budget.seconds, last, self._recipe.minutes
            writer.save(self.model)
            self._saved_at = time.monotonic()
        return last

    def _report(self, logs: dict[str, float], last: bool) -> None:
        step, budget = self._state.step, self._budget
        # JSON has no NaN, so such a figure is left out.
        figures = {name: round(float(value), 4) for name, value in logs.items() if math.isfinite(value)}
        speed = round(self._tokens / budget.step_seconds) if budget.step_seconds else 0
        if self._writer and speed:
            left = clock(budget.seconds_left(step))
            loss = f"{figures['loss']:.3f}" if "loss" in figures else "not finite"
            detail = f"loss {loss}  {speed:,} tokens/s  {left} left"
            self._progress.update(step, detail, budget.last_step, log=last)
        if step % _LOG_EVERY == 0 or last:
            self.model.reset_metrics()
            skipped = self._skipped.total
            figures.update(learning_rate=self._rate, tokens_per_second=speed, skipped_steps=skipped)
            if self._writer:
                self._writer.log.training(step, **figures)
