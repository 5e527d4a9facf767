"""What happens between the steps of `fit`.

On every worker, `TrainingCallback` sets the learning rate and decides when to validate, save and stop. On the
chief, `RunWriter` then validates and writes.
"""

import dataclasses
import errno
import html
import json
import math
import os
import signal
import statistics
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import keras
from tensorboard.compat import tf  # TensorFlow if it is installed, else TensorBoard's stand-in for it
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from keras_transformer import atomic
from keras_transformer.artifacts import Arrays
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import read_weights
from keras_transformer.optimization.schedules import WarmupSchedule
from keras_transformer.optimization.step import inner_optimizer
from keras_transformer.progress import Progress, clock, counted, logger
from keras_transformer.training import blending, checkpoints
from keras_transformer.training.best_model import (
    BestModel,
    Result,
    Samples,
    is_better,
    read_best_model,
    recorded_result,
    summary,
)
from keras_transformer.training.checkpoints import Checkpoint, RunState
from keras_transformer.training.cluster import Cluster
from keras_transformer.training.corpus_languages import describe_directions
from keras_transformer.training.plan import Plan, RunFolder
from keras_transformer.training.recipe import Recipe
from keras_transformer.training.validation import SkippedSteps, diverged
from keras_transformer.visualization.curves import learning_curves

_LOG_EVERY = 20  # the steps between two rows of metrics.jsonl
_LONGEST_UNSAVED = 600  # the most seconds between checkpoints: `save_every` can take days on a slow machine
_TIMED_STEPS = 500  # the time of a step is the mean of this many, so it follows a machine that gets busier
_COMPILING = 10  # a step that takes this many times the usual has compiled


class TimeBudget:
    """How long a run is, and the learning rate at each of its steps.

    With `minutes`, the last step is estimated anew after every step, so that the rate's decay ends on time.
    """

    def __init__(self, recipe: Recipe, d_model: int, seconds_spent: float) -> None:
        self.recipe, self._d_model = recipe, d_model
        self._origin = time.monotonic() - seconds_spent
        self._step_began: float | None = None  # unknown for the first step, which compiles
        self._recent: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._validation_seconds = 0.0  # those of the latest, since a better model translates faster
        self.step_seconds = 0.0
        self.last_step = recipe.steps or 100 * recipe.warmup_steps  # a guess, until a step has been timed

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def pause(self, seconds: float, validated: bool) -> None:
        """Record time that went into validation or saving, which does not count as a step's."""
        if self._step_began is not None:
            self._step_began += seconds
        if validated:
            self._validation_seconds = seconds

    def validates_at(self, step: int) -> bool:
        """Whether to validate before the end. With `minutes`, steps are a better use of the last stretch."""
        every = self.recipe.validate_every
        return step % every == 0 and (self.recipe.minutes is None or self.last_step - step >= every // 2)

    def stepped(self, step: int) -> None:
        """Update the estimates, now that `step` is done."""
        if self._step_began is not None:
            self._recent.append(self.seconds - self._step_began)
            # The first batch of each further width compiles too, and says nothing of the steps to come.
            usual = statistics.median_low(self._recent)
            self.step_seconds = statistics.fmean(one for one in self._recent if one <= _COMPILING * usual)
        self._step_began = self.seconds
        if self.recipe.minutes is not None:
            total = 60 * self.recipe.minutes
            # Keep time for the validations that end a run: of the last weights, any average and any blends.
            validations = min(2, self.recipe.average) + 2 * bool(self.recipe.parent_share)
            reserve = validations * self._validation_seconds or min(total / 20, 30)
            left = total - self.seconds - reserve
            if left <= 0:
                self.last_step = step
            elif self.step_seconds:
                self.last_step = step + int(left / self._seconds_per_step)

    @property
    def _seconds_per_step(self) -> float:
        return self.step_seconds + self._validation_seconds / self.recipe.validate_every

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
    """Makes the same decisions on every worker. Only the chief has a `writer`.

    `tokens` is the mean number of target tokens in a step, without padding.
    """

    def __init__(
        self, state: RunState, budget: TimeBudget, cluster: Cluster, writer: "RunWriter | None", tokens: float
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
        if threading.current_thread() is threading.main_thread():  # only that thread may set a signal handler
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
        validates = last or budget.validates_at(state.step)
        # Do not save amid skipped steps: a run that resumed there would forget how many came before.
        due = (state.step % self._recipe.save_every == 0 or overdue) and not self._skipped.in_a_row
        saves = bool(due or stopping)
        if validates or saves or self._skipped.in_a_row == 1:
            last = self._cluster.from_chief(lambda: self._write(validates, saves, last))
        state.seconds = budget.seconds
        budget.pause(time.monotonic() - began, validates)
        if stopping and not last:
            self.stopped_by = signal.SIGINT if interrupted else signal.SIGTERM
        self.model.stop_training = last or bool(stopping)

    def _write(self, validates: bool, saves: bool, last: bool) -> bool:
        """The chief's part of a step. Returns whether the step is the last, as it is if patience ran out."""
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


class RunWriter:
    """Validates the model in training, and keeps the run's folder and its `state` up to date."""

    def __init__(self, plan: Plan, folder: RunFolder, best_model: BestModel, state: RunState) -> None:
        self._plan, self._folder, self._best_model, self._state = plan, folder, best_model, state
        if not best_model.sets:
            logger.info("There are no validation pairs, so the last weights will be the model.")
        self.log = MetricsLog(folder, state.step)

    def check(self, model: Transformer) -> None:
        """Raise if training has diverged. Call this before the step's `validate` and `save`."""
        if self._best_model.has_diverged(read_weights(model)):
            raise diverged(
                self._state.step, "its loss has grown, and is worse than guessing", self._plan.recipe
            )

    def validate(self, model: Transformer) -> bool:
        """Validate the present weights, and return whether patience has run out."""
        state, patience = self._state, self._plan.recipe.patience
        result = self._score(read_weights(model), f"Step {state.step:,}")
        state.stale = 0 if result is state.best else state.stale + 1
        if patience is None or state.stale < patience:
            return False
        logger.info(f"Stopping early: {counted(patience, 'validation')} in a row brought no better model.")
        return True

    def validate_parent(self, model: Transformer) -> None:
        """Score the parent as a candidate, so that fine-tuning never leaves a model that validates worse.

        If the run adds a direction, the parent is no candidate: it could win on the other directions alone.
        """
        weights = read_weights(model)
        self._state.before = self._score(weights, "Before fine-tuning", competes=self._plan.parent_competes)
        self._best_model.before = self._state.before

    def save(self, model: Transformer) -> None:
        recipe = self._plan.recipe
        Checkpoint.of(model, self._state).write(self._folder.checkpoints)
        self._folder.checkpointed.touch()
        checkpoints.prune(self._folder.checkpoints, recipe.save_every, recipe.average)

    def finish(self) -> None:
        """Average the last checkpoints, and let the mean replace the best model if it validates better."""
        recipe, state = self._plan.recipe, self._state
        paths = checkpoints.to_average(self._folder.checkpoints, recipe.save_every, recipe.average)
        if len(paths) > 1 and state.best and state.best["validation"]:
            weights, steps = checkpoints.average(paths)
            if steps:
                self._score(weights, f"The mean of the last {len(steps)} checkpoints", averaged=steps)
        if recipe.parent_share and self._plan.parent_competes and self._best_model.sets:
            self._blend()
        if worse := state.best and self._best_model.worse_than_parent(state.best):
            logger.info(
                f"The model no longer offers {describe_directions(worse)}, where it validates worse than its "
                "parent. To keep a direction, add a corpus of it."
            )
        dataclasses.replace(self._plan, finished={"step": state.step, "best": state.best}).write(self._folder)

    def _blend(self) -> None:
        """Blend the folder's model with the parent, by `parent_share` or half of it, if that costs little."""
        best_model, state = self._best_model, self._state
        info, weights = read_best_model(self._folder.root)
        tuned, before = recorded_result(info.history), state.before
        if tuned and "parent_share" in tuned:  # an earlier command blended it, and nothing has beaten it
            state.best = tuned
            return
        if not (tuned and before and blending.has_clear_gain(tuned, before)):
            return
        lost = set(best_model.worse_than_parent(tuned))
        pairs = sum(map(len, best_model.sets.values()))
        for share in blending.shares_to_try(self._plan.recipe.parent_share, pairs):
            blend = blending.blended(weights, best_model.initial, share, self._plan)
            result = {**tuned, "validation": best_model.score(blend)[0], "parent_share": share}
            title = f"With {share:.0%} of the parent's weights, for general text: {summary(result)}"
            keeps_directions = set(best_model.worse_than_parent(result)) <= lost
            if keeps_directions and blending.keeps_gain(result, tuned, before):
                best_model.save(blend, result)
                state.best = result
                logger.info(f"{title} (kept).")
                return
            logger.info(f"{title} (not kept: it loses too much of the gain).")

    def _score(self, weights: Arrays, title: str, competes: bool = True, **notes: Any) -> Result:
        """Score `weights` and log the result. If they compete and win, they become the folder's model."""
        scores, samples = self._best_model.score(weights)
        result = {"step": self._state.step, "validation": scores, **notes}
        # `state.best` ignores a model saved after the checkpoint, so patience counts as in an unbroken run.
        if improved := competes and is_better(result, self._state.best):
            self._state.best = result
        remark = ""
        if competes and self._best_model.offer(weights, result, wins_ties=improved):
            remark = " (best so far)"
        elif improved and self._best_model.result:
            remark = f" (the model of step {self._best_model.result['step']:,} is better, and stays)"
        self.log.validation(result, samples)
        if scores:
            logger.info(f"{title}: {summary(result)}{remark}.")
        return result


class MetricsLog:
    """Writes a run's figures to `metrics.jsonl`, to TensorBoard's events and to a picture of the curves."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        """Go on after `step`. What a killed run wrote about later steps is dropped: they will run again."""
        self._folder = folder
        self._rows: list[dict[str, Any]] = []
        for line in folder.metrics.read_bytes().splitlines() if folder.metrics.exists() else ():
            with suppress(ValueError, KeyError, TypeError):  # the kill may have cut a line short
                if (row := json.loads(line))["step"] <= step and "averaged" not in row:
                    self._rows.append(row)
        atomic.write_bytes(folder.metrics, b"".join(map(_line, self._rows)))
        with _full_disk_as_os_error():
            self._events = EventFileWriter(str(folder.tensorboard))
        # A session's start makes TensorBoard drop what it has from that step on.
        self._event(step + 1, session_log=SessionLog(status=SessionLog.START))

    def close(self) -> None:
        with _full_disk_as_os_error():
            self._events.close()

    def training(self, step: int, **figures: float) -> None:
        self._append({"step": step, **figures})
        self._scalars(step, {f"training/{name}": value for name, value in figures.items()})

    def validation(self, result: Result, samples: Samples) -> None:
        if result["validation"]:
            self._append(result)
        kind = "averaged" if "averaged" in result else "validation"
        for name, scores in result["validation"].items():
            self._scalars(result["step"], {f"{kind} {measure}/{name}": v for measure, v in scores.items()})
        if samples:
            # TensorBoard renders Markdown and HTML, and users' text must stay text.
            lines = (f"source:      {a}\nreference:   {b}\ntranslation: {c}" for a, b, c in samples)
            text = "<pre>" + html.escape("\n\n".join(lines)) + "</pre>"
            self._event(result["step"], summary=text_pb(f"{kind} samples", text))
        with warnings.catch_warnings(action="ignore"):  # the font may lack a letter of a corpus's name
            atomic.write_bytes(self._folder.curves, learning_curves(self._rows))

    def _append(self, row: dict[str, Any]) -> None:
        self._rows.append(row)
        with self._folder.metrics.open("ab") as file:
            file.write(_line(row))

    def _scalars(self, step: int, values: dict[str, float]) -> None:
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._event(step, summary=Summary(value=scalars))

    def _event(self, step: int, **content: Any) -> None:
        with _full_disk_as_os_error():
            self._events.add_event(Event(wall_time=time.time(), step=step, **content))
            self._events.flush()


@contextmanager
def _full_disk_as_os_error() -> Iterator[None]:
    """TensorBoard writes through TensorFlow, which reports a full disk as it does a device out of memory."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error


def _line(row: dict[str, Any]) -> bytes:
    return (json.dumps(row) + "\n").encode()
