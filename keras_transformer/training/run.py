"""One call of `train`, from the files to the model folder. The same call again resumes it."""

import errno
import math
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import keras

from keras_transformer.data.batching import Batches
from keras_transformer.errors import UserError, argument, either
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import assign_weights, named_weights
from keras_transformer.optimization.keras_compat import build_compiled_state
from keras_transformer.optimization.schedules import WarmupSchedule, paper_adam
from keras_transformer.optimization.step import inner_optimizer
from keras_transformer.progress import Progress, clock, counted, say
from keras_transformer.training import checkpoints
from keras_transformer.training.checkpoints import Checkpoint, State, diverged
from keras_transformer.training.cluster import Cluster
from keras_transformer.training.plan import Parent, Plan, RunFolder, adapt, prepared_data, settle
from keras_transformer.training.preparation import Inputs, Prepared
from keras_transformer.training.recipe import Recipe, Settings
from keras_transformer.training.writer import RunWriter, summary

_ENDLESS = 2**40  # the steps that `fit` is asked for; the callback stops it
_LOG_EVERY = 20  # steps
_LONGEST_UNSAVED = 600  # seconds between checkpoints at most: on a slow machine `save_every` can take days
_MOST_SKIPPED = 60  # skipped steps in a row that count as divergence; float16 skips up to 15 at the start


def train(inputs: Inputs, given: Settings, out: Path, started: float | None = None) -> int:
    """Train into `out`. Returns 0, or the number of the signal that stopped the run after a checkpoint.

    `given` holds the settings that the user gave. `started` is the `time.monotonic()` from which
    `minutes` count.
    """
    started = time.monotonic() if started is None else started
    folder, cluster = RunFolder(out), Cluster()

    def begin() -> tuple[Plan, Checkpoint]:
        parent = Parent(inputs.parent) if inputs.parent else None
        stack.enter_context(folder.claimed())
        plan = settle(inputs, parent, given, folder, cluster)
        prepared_data(inputs, plan, folder.data, folder.data)
        checkpoint = checkpoints.newest_good(folder.checkpoints)
        return plan, checkpoint or Checkpoint.initial(parent.weights if parent else {})

    try:
        with ExitStack() as stack, cluster.explaining_failures():
            plan, start = cluster.from_chief(begin)
            # A worker that does not share the chief's disk prepares the data for itself.
            own = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            data = prepared_data(inputs, plan, folder.data, own / "data")

            state, writer = start.state, None
            over, ending = _is_over(plan.recipe, state), plan.finished or {}
            if finished := ending.get("step") == state.step:
                state.best = ending["best"]  # which may be an average, made after the checkpoint
            if cluster.is_chief and over and finished:
                limits = f"{argument('steps')}, {argument('minutes')} or patience"
                say(f"This run ended at step {state.step:,}. To go on, raise {limits}.")
            elif cluster.is_chief:
                writer = RunWriter(plan, folder, data.validation, state)
                stack.callback(writer.log.close)
            stopped_by = 0 if over else _fit(plan, data, start, writer, cluster, started)
            # `from_chief` also makes the other workers wait until the chief has saved.
            cluster.from_chief(lambda: _finish(writer, state, out, stopped_by))
            return stopped_by
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        steps = checkpoints.saved(folder.checkpoints)
        resume = f"resume from the checkpoint of step {max(steps):,}" if steps else "start again"
        raise UserError(
            f"Could not write to {out}: {error.strerror}. "
            f"Free some space, and run the same command to {resume}."
        ) from None


def _fit(
    plan: Plan, data: Prepared, start: Checkpoint, writer: RunWriter | None, cluster: Cluster, started: float
) -> int:
    """Train until the run is over. Returns 0, or the number of the signal that stopped it earlier."""
    recipe, state = plan.recipe, start.state
    model = _compiled_model(plan, start, cluster)
    if plan.parent and not state.step:
        cluster.from_chief(lambda: writer.validate_parent(model) if writer else None)
    batches = Batches(data.corpora, recipe.tokens // recipe.accumulate, recipe.seed, plan.weights)
    if cluster.is_chief:
        say(_announcement(model, recipe, state, cluster))
    budget = TimeBudget(recipe, plan.config.d_model, state.seconds + time.monotonic() - started)
    callback = TrainingCallback(state, budget, cluster, writer, batches.mean_tokens * recipe.accumulate)
    with callback.watching():
        model.fit(batches, steps_per_epoch=_ENDLESS, callbacks=[callback], verbose=0)
    return callback.stopped_by


def _finish(writer: RunWriter | None, state: State, out: Path, stopped_by: int) -> None:
    """Choose the final model, unless an earlier command did and there is no `writer`, and report on it."""
    if stopped_by:
        say(f"Saved at step {state.step:,}. The same {either('call', 'command')} resumes the run.")
        return
    if writer:
        writer.finish()
    if state.before and state.before["validation"]:
        say(f"Before fine-tuning: {summary(state.before)}.")
        if state.best == state.before:
            say("Fine-tuning did not improve on that, so the folder keeps the parent's weights.")
    scores = f": {summary(state.best)}" if state.best and state.best["validation"] else ""
    say(f"The model is in {out}, after {clock(state.seconds)}{scores}.")


def _is_over(recipe: Recipe, state: State) -> bool:
    """Whether the run has ended, and the present settings give it no more steps, time or patience."""
    if not state.ended:
        if recipe.steps is not None and state.step >= recipe.steps:
            raise UserError(
                f"The run is at step {state.step:,} already. Give {argument('steps')} above that."
            )
        return False
    if recipe.patience is not None and state.stale >= recipe.patience:
        return True
    if recipe.steps is not None:
        return state.step >= recipe.steps
    return state.minutes is not None and (recipe.minutes or 0) <= state.minutes


def _compiled_model(plan: Plan, start: Checkpoint, cluster: Cluster) -> Transformer:
    recipe = plan.recipe
    keras.utils.set_random_seed(recipe.seed)
    with cluster.scope():
        policy = "float32" if recipe.precision == "float32" else f"mixed_{recipe.precision}"
        model = Transformer(plan.config, seed=recipe.seed, dtype=policy)
        if plan.parent and not start.state.step:
            assign_weights(named_weights(model), start.weights)
        adapt(model, recipe)
        optimizer = paper_adam(
            0.0,  # the callback sets each step's rate
            global_clipnorm=recipe.clip_norm,
            gradient_accumulation_steps=recipe.accumulate if recipe.accumulate > 1 else None,
        )
        model.compile(optimizer, jit_compile=recipe.xla, r_drop=recipe.r_drop)
    build_compiled_state(model)
    if start.state.step:
        start.restore(model)
    start.arrays.clear()  # with Adam's moments, they take three times the model's memory
    return model


def _announcement(model: Transformer, recipe: Recipe, state: State, cluster: Cluster) -> str:
    trained = sum(math.prod(weight.shape) for weight in model.trainable_weights)
    length = counted(recipe.steps, "step") if recipe.steps else f"{recipe.minutes:g} minutes"
    pieces = f" in {recipe.accumulate} parts" if recipe.accumulate > 1 else ""
    sentences = [f"Resuming from step {state.step:,}."] if state.step else []
    sentences.append(
        f"Training {trained:,} parameters for {length}, "
        f"{recipe.tokens:,} tokens a step{pieces}, in {recipe.precision} on {cluster}."
    )
    if recipe.preset is None:  # fine-tuning, whose default rate depends on the parent's weights
        sentences.append(f"The rate peaks at {recipe.peak_rate}.")
    if recipe.xla:
        sentences.append("The first step compiles, and takes longer.")
    return " ".join(sentences)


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
        self._skipped = self._skipped_in_a_row = 0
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
        # One sum tells every worker whether any of them got a signal, and the chief's estimate of the end.
        estimate = budget.last_step if self._cluster.is_chief else 0
        shared = [self._asked_to_stop == signal.SIGINT, self._asked_to_stop != 0, estimate]
        interrupted, stopping, last_step = self._cluster.total(shared).astype(int).tolist()
        budget.last_step = self._recipe.steps or last_step
        last = state.step >= budget.last_step

        self._count_skipped()
        self._report(logs, last)
        began = time.monotonic()
        if last or state.step % self._recipe.validate_every == 0:
            last |= self._cluster.from_chief(lambda: bool(self._writer and self._writer.validate(self.model)))
        state.seconds, state.ended, state.minutes = budget.seconds, last, self._recipe.minutes
        due = state.step % self._recipe.save_every == 0 or began - self._saved_at > _LONGEST_UNSAVED
        if self._writer and (due or last or stopping):
            self._writer.save(self.model)
            self._saved_at = time.monotonic()
        budget.pause(time.monotonic() - began)
        if stopping and not last:
            self.stopped_by = signal.SIGINT if interrupted else signal.SIGTERM
        self.model.stop_training = last or bool(stopping)

    def _count_skipped(self) -> None:
        skipped = self.model.skipped_updates
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped > self._skipped else 0
        if skipped and not self._skipped and self._recipe.precision != "float16":  # float16 skips routinely
            say(f"Step {self._state.step:,} was skipped, as its gradient was not finite.")
        self._skipped = skipped
        if self._skipped_in_a_row >= _MOST_SKIPPED:
            raise diverged(self._state.step)

    def _report(self, logs: dict[str, float], last: bool) -> None:
        step, budget = self._state.step, self._budget
        figures = {name: round(float(value), 4) for name, value in logs.items()}
        speed = round(self._tokens / budget.step_seconds) if budget.step_seconds else 0
        if self._writer and speed:
            left = clock(budget.seconds_left(step))
            detail = f"loss {figures['loss']:.3f}  {speed:,} tokens/s  {left} left"
            self._progress.update(step, detail, budget.last_step, log=last)
        if step % _LOG_EVERY == 0 or last:
            self.model.reset_metrics()
            figures.update(learning_rate=self._rate, tokens_per_second=speed, skipped_steps=self._skipped)
            if self._writer:
                self._writer.log.training(step, **figures)
