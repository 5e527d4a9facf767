"""What the chief does between steps: it validates, and writes the figures, the best model and checkpoints."""

import dataclasses
import errno
import html
import json
import os
import statistics
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tensorboard.compat import tf  # TensorFlow if it is installed, else TensorBoard's stand-in for it
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from keras_transformer import atomic, store
from keras_transformer.data.batching import Batches
from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.data.encoded import Encoding, encode_temporarily
from keras_transformer.errors import Adapted, UserError
from keras_transformer.models.lora import merge_adapters
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import Arrays, assign_weights, named_weights, read_weights
from keras_transformer.progress import counted, say
from keras_transformer.training import checkpoints
from keras_transformer.training.checkpoints import Checkpoint, State
from keras_transformer.training.plan import Plan, RunFolder
from keras_transformer.training.preparation import Pairs
from keras_transformer.training.recipe import pick
from keras_transformer.training.validation import validate
from keras_transformer.translator import Translator
from keras_transformer.visualization.curves import learning_curves

Result = dict[str, Any]  # {"step": ..., "validation": {set: {"loss": ..., "bleu": ..., "chrf": ...}}}
Samples = list[tuple[str, str, str]]  # source, reference, translation

_SAMPLES = 4


class RunWriter:
    """Validates the model in training, and keeps the run's folder and its `state` up to date.

    It validates in a float32 model of its own, on one device. That is traced only once, and gives the same
    scores however training is distributed.
    """

    def __init__(self, plan: Plan, folder: RunFolder, validation: dict[str, Pairs], state: State) -> None:
        self._plan, self._folder, self._state = plan, folder, state
        self._model = Transformer(plan.config, dtype="float32")
        self._model.compile("sgd")  # `evaluate` needs an optimizer, and this one has no state to allocate
        settings = dataclasses.asdict(plan.recipe)
        search = pick(settings, ("beam_size", "length_penalty", "split"))
        data = {**plan.data, "weights": plan.weights}
        history = {"parent": plan.parent, "settings": settings, "data": data}
        bundle = store.Bundle(self._model, *plan.tokenizers, search, plan.languages, plan.prefix, history)
        self._translator = Translator.from_bundle(bundle)
        self._sets = {name: pairs[: plan.recipe.valid_size] for name, pairs in validation.items()}
        self._batches = {name: _batches(name, pairs, plan.encoding) for name, pairs in self._sets.items()}
        if not validation:
            say("There are no validation pairs, so the last weights will be the model.")
        self.log = MetricsLog(folder, state.step)

    def validate(self, model: Transformer) -> bool:
        """Validate the present weights, and return whether patience has run out."""
        state, weights, patience = self._state, read_weights(model), self._plan.recipe.patience
        checkpoints.check_finite(weights, state.step)
        result = self._compete(weights, f"Step {state.step:,}")
        state.stale = 0 if result is state.best else state.stale + 1
        if patience is None or state.stale < patience:
            return False
        say(f"Stopping early: {counted(patience, 'validation')} in a row brought no better model.")
        return True

    def validate_parent(self, model: Transformer) -> None:
        """The parent competes too, so fine-tuning never leaves a model that validates worse."""
        self._state.before = self._compete(read_weights(model), "Before fine-tuning")

    def save(self, model: Transformer) -> None:
        recipe, checkpoint = self._plan.recipe, Checkpoint.of(model, self._state)
        checkpoints.check_finite(checkpoint.weights, self._state.step)
        checkpoint.write(self._folder.checkpoints)
        checkpoints.prune(self._folder.checkpoints, recipe.save_every, recipe.average)

    def finish(self) -> None:
        """Average the last checkpoints, and let the mean replace the best model if it validates better."""
        recipe, state = self._plan.recipe, self._state
        paths = checkpoints.to_average(self._folder.checkpoints, recipe.save_every, recipe.average)
        if len(paths) > 1 and state.best and state.best["validation"]:
            weights, steps = checkpoints.average(paths)
            self._compete(weights, f"The mean of the last {len(steps)} checkpoints", averaged=steps)
        dataclasses.replace(self._plan, finished={"step": state.step, "best": state.best}).write(self._folder)

    def _compete(self, weights: Arrays, title: str, **notes: Any) -> Result:
        """Score `weights` and log the result. If it is the best so far, they become the folder's model."""
        assign_weights(named_weights(self._model), merge_adapters(weights))
        samples: Samples = []
        scores = {name: self._scores(name, samples) for name in self._sets}
        result = {"step": self._state.step, "validation": scores, **notes}
        if improved := is_better(result, self._state.best):
            self._translator.bundle.history["scores"] = result
            self._translator.save(self._folder.root)
            self._state.best = result
        self.log.validation(result, samples)
        if scores:
            remark = " (best so far)" if improved else ""
            say(f"{title}: {summary(result)}{remark}.")
        return result

    def _scores(self, name: str, samples: Samples) -> dict[str, float]:
        """The figures for one validation set. Its first few translations are added to `samples`."""
        scores = self._model.evaluate(self._batches[name], verbose=0, return_dict=True)
        found, translations = validate(self._translator, self._sets[name], self._plan.languages)
        scores.update(bleu=found.bleu, chrf=found.chrf)
        samples += (
            (*pair, text) for pair, text in zip(self._sets[name][:_SAMPLES], translations, strict=False)
        )
        return {measure: round(float(value), 4) for measure, value in scores.items()}


def _batches(name: str, pairs: Pairs, encoding: Encoding) -> Batches:
    with warnings.catch_warnings(action="ignore", category=Adapted):  # BLEU still counts over-long pairs
        try:
            encoded = encode_temporarily(ParallelCorpus.from_pairs(pairs), encoding)
        except UserError:
            raise UserError(f"Every pair of {name} is longer than max_length. Raise that setting.") from None
    return Batches([encoded], max(2048, encoding.max_length))


def is_better(result: Result, best: Result | None) -> bool:
    """Compare by mean BLEU. Use mean loss where BLEU is missing, equal, or still below 1."""
    if best is None or not result["validation"]:
        return True

    def mean(of: Result, measure: str) -> float:
        return statistics.fmean(scores[measure] for scores in of["validation"].values())

    both = [*result["validation"].values(), *best["validation"].values()]
    if all("bleu" in scores for scores in both) and max(mean(result, "bleu"), mean(best, "bleu")) >= 1:
        return (mean(result, "bleu"), -mean(result, "loss")) > (mean(best, "bleu"), -mean(best, "loss"))
    return mean(result, "loss") < mean(best, "loss")


def summary(result: Result) -> str:
    def figures(scores: dict[str, float]) -> str:
        bleu = f", BLEU {scores['bleu']:.2f}, chrF {scores['chrf']:.2f}" if "bleu" in scores else ""
        return f"validation loss {scores['loss']:.3f}{bleu}"

    return "; ".join(f"{figures(scores)} on {name}" for name, scores in result["validation"].items())


class MetricsLog:
    """A run's figures: `metrics.jsonl`, TensorBoard's events and the picture of the learning curves."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        """Go on after `step`. What a killed run wrote about later steps is dropped: they will run again."""
        self._folder = folder
        self._rows: list[dict[str, Any]] = []
        for line in folder.metrics.read_bytes().splitlines() if folder.metrics.exists() else ():
            with suppress(ValueError, KeyError, TypeError):  # as for a line that the kill cut short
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
