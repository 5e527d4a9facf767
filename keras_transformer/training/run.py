"""One call of `train`, from the files to the model folder. The same call again resumes the run."""

import dataclasses
import errno
import math
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_transformer.checks import as_path
from keras_transformer.data.corpus import ParallelCorpus
from keras_transformer.errors import UserError, argument, either
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import assign_weights, named_weights
from keras_transformer.optimization.keras_compat import build_compiled_state, cpu_multiplies_bfloat16
from keras_transformer.optimization.muon import Muon
from keras_transformer.optimization.schedules import paper_adam
from keras_transformer.optimization.step import frozen_rows
from keras_transformer.progress import clock, counted, logger
from keras_transformer.text.tokenizer import load_tokenizer
from keras_transformer.training import checkpoints, planning
from keras_transformer.training.best_model import (
    BestModel,
    read_best_model,
    recorded_result,
    starting_point,
    summary,
)
from keras_transformer.training.callback import RunWriter, TimeBudget, TrainingCallback
from keras_transformer.training.checkpoints import Checkpoint, RunState
from keras_transformer.training.cluster import Cluster
from keras_transformer.training.fine_tuning import Parent, choose_trainable_weights
from keras_transformer.training.inputs import Inputs
from keras_transformer.training.plan import Plan, RunFolder
from keras_transformer.training.preparation import PreparedData, find_or_prepare
from keras_transformer.training.recipe import Recipe, Settings, gather
from keras_transformer.training.synthetic_pairs import Teacher
from keras_transformer.translator import Translator

Corpora = ParallelCorpus | Sequence[ParallelCorpus]
_Path = str | PathLike[str]

_ENDLESS = 2**40  # the steps that `fit` is asked for; the callback stops it
_SIDES = ("source", "target")


def train(
    corpus: Corpora,
    out: _Path,
    valid: Corpora | None = None,
    parent: _Path | None = None,
    *,
    weights: Sequence[float] | None = None,
    exclude: Sequence[_Path] = (),
    recipe: _Path | None = None,
    back_translate: _Path | Sequence[_Path] = (),
    reverse: _Path | None = None,
    teacher: _Path | None = None,
    monolingual: _Path | Sequence[_Path] = (),
    **settings: Any,
) -> Translator:
    """Train into the model folder `out`, and return its best model. The same call again resumes the run.

    Args:
        corpus: one corpus, or several to mix. Those in other languages make a model of several directions.
        out: the folder.
        valid: one validation set or several. By default, a slice of each corpus is held out.
        parent: a model folder to fine-tune.
        weights: each corpus's share of a batch.
        exclude: files whose pairs or lines are never trained on.
        recipe: a TOML file of settings, which `settings` override.
        back_translate: files of text in the target language, which become pairs.
        reverse: the model folder that translates those into the source language.
        teacher: a model folder whose translations replace the targets, as in the command `distill`.
        monolingual: files of further text in the source language, for the teacher.
        **settings: those of the command's `--set`, such as `preset`, `steps` or `both_ways`.
    """
    started = time.monotonic()
    corpora, validation = _as_corpora("corpus", corpus), [] if valid is None else _as_corpora("valid", valid)
    for name, model in {"parent": parent, "reverse": reverse, "teacher": teacher}.items():
        if not isinstance(model, str | PathLike | None):
            raise UserError(f"{name} is a {type(model).__name__}. Save it, and give the path of its folder.")
    inputs = Inputs(
        corpora,
        weights,
        validation,
        hold_out_of=[] if validation else corpora,
        exclude=_as_paths("exclude", exclude),
        parent=None if parent is None else as_path(parent),
        teacher=None if teacher is None else Teacher(as_path(teacher)),
        monolingual=_as_paths("monolingual", monolingual),
        reverse=None if reverse is None else Teacher(as_path(reverse)),
        back_translate=_as_paths("back_translate", back_translate),
    )
    given = gather(None if recipe is None else as_path(recipe), settings)
    if stopped_by := run_training(inputs, given, as_path(out), started):
        raise KeyboardInterrupt if stopped_by == signal.SIGINT else SystemExit(128 + stopped_by)
    return Translator.load(as_path(out))


def _as_paths(name: str, given: _Path | Sequence[_Path]) -> list[Path]:
    paths = [given] if isinstance(given, str | PathLike | ParallelCorpus) else list(given)
    if not all(isinstance(one, str | PathLike) for one in paths):
        raise UserError(f"{name} must be the path of a file, or a list of them.")
    return list(map(as_path, paths))


def _as_corpora(name: str, given: Corpora) -> list[ParallelCorpus]:
    corpora = list(given) if isinstance(given, list | tuple) else [given]
    if not corpora or not all(isinstance(one, ParallelCorpus) for one in corpora):
        raise UserError(
            f"{name} must be a ParallelCorpus or a list of them, as from ParallelCorpus.from_files(source, "
            "target) or ParallelCorpus.from_pairs(pairs)."
        )
    return corpora  # type: ignore[return-value]


def run_training(
    inputs: Inputs, given: Settings, out: Path, started: float, afterwards: Callable[[], None] = lambda: None
) -> int:
    """Train into `out`. Returns 0, or the number of the signal that stopped the run after a checkpoint.

    `given` holds the user's settings. `started` is the `time.monotonic()` from which `minutes` count. Once
    the run has ended, the chief calls `afterwards`, with the folder still locked.
    """
    folder, cluster = RunFolder(out), Cluster()
    try:
        with ExitStack() as stack, cluster.explaining_failures():
            run = _Run(inputs, folder, cluster, stack)
            cluster.from_chief(lambda: run.begin(given))
            if not cluster.is_chief:
                run.receive()
            elif cluster.workers > 1:
                run.send()
            if inputs.teacher or inputs.reverse:  # translating may have taken longer than `minutes` allow
                started = time.monotonic()
            stopped_by = 0 if _is_over(run.plan.recipe, run.start.state) else run.fit(started)
            # `from_chief` also makes the other workers wait until the chief has saved.
            cluster.from_chief(lambda: run.finish(stopped_by))
            if cluster.is_chief and not stopped_by:
                afterwards()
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


class _Run:
    """One worker's part in a run. The chief fills it in with `begin`, and the others with `receive`."""

    plan: Plan
    data: PreparedData
    start: Checkpoint

    def __init__(self, inputs: Inputs, folder: RunFolder, cluster: Cluster, stack: ExitStack) -> None:
        self._inputs, self._folder, self._cluster, self._stack = inputs, folder, cluster, stack
        self._writer: RunWriter | None = None  # only the chief has one, and only if work is left

    def begin(self, given: Settings) -> None:
        """Lock the folder, and plan a new run or take up the recorded one."""
        inputs, folder, cluster = self._inputs, self._folder, self._cluster
        parent = Parent(inputs.parent) if inputs.parent else None
        self._stack.enter_context(folder.claimed())
        if recorded := planning.recorded_plan(inputs, parent, given, folder):
            plan = planning.resumed_plan(recorded, inputs, given, cluster)
            data = find_or_prepare(inputs, plan, folder.data, folder.data)
        else:
            plan, data = planning.plan_new_run(inputs, parent, given, folder, cluster)
        initial = parent.weights_for(plan) if parent else {}
        best_model = BestModel(plan, folder, data, initial, parent.trusted_length if parent else 0)
        start = starting_point(plan, folder, best_model, initial)
        is_over = _is_over(plan.recipe, start.state)
        if recorded:  # any of the steps above may refuse the command, which must then change no setting
            planning.record_changes(recorded, plan, parent, given, folder, cluster)
        if is_over and plan.finished and plan.finished["step"] == start.state.step:
            limits = f"{argument('steps')}, {argument('minutes')} or patience"
            logger.info(f"This run ended at step {start.state.step:,}. To go on, raise {limits}.")
        else:
            self._writer = RunWriter(plan, folder, best_model, start.state)
            self._stack.callback(self._writer.log.close)
        self.plan, self.data, self.start = plan, data, start

    def send(self) -> None:
        """The chief's side of `receive`. Only data is sent, so no worker can make another run code."""
        cluster, plan, start = self._cluster, self.plan, self.start
        cluster.from_chief(lambda: {"plan": plan.as_record(), "state": dataclasses.asdict(start.state)})
        tokenizers = zip(_SIDES, plan.tokenizers, strict=True)
        cluster.arrays_from_chief({side: np.frombuffer(one.serialized, "uint8") for side, one in tokenizers})
        cluster.arrays_from_chief(start.arrays)

    def receive(self) -> None:
        records: dict = self._cluster.from_chief(dict)
        serialized = self._cluster.arrays_from_chief({})
        tokenizers = [load_tokenizer(serialized[side].tobytes()) for side in _SIDES]
        self.plan = Plan.from_record(records["plan"], tokenizers)
        self.start = Checkpoint(RunState(**records["state"]), self._cluster.arrays_from_chief({}))
        # A worker that does not share the chief's disk prepares the data for itself.
        own = self._stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self.data = find_or_prepare(self._inputs, self.plan, self._folder.data, Path(own, "data"))

    def fit(self, started: float) -> int:
        """Train until the run is over. Returns 0, or the number of the signal that stopped it earlier."""
        plan, state, cluster, writer = self.plan, self.start.state, self._cluster, self._writer
        model = _compiled_model(plan, self.start, cluster)
        budget = TimeBudget(plan.recipe, plan.config.d_model, state.seconds + time.monotonic() - started)
        if plan.parent and not state.step:
            began = time.monotonic()
            cluster.from_chief(lambda: writer.validate_parent(model) if writer else None)
            budget.pause(time.monotonic() - began, validated=True)
        batches = plan.batches(self._inputs, self.data.corpora)
        if cluster.is_chief:
            logger.info(_announcement(model, plan.recipe, state, cluster))
        tokens = batches.mean_tokens * plan.recipe.accumulate
        callback = TrainingCallback(state, budget, cluster, writer, tokens)
        with callback.watching():
            model.fit(batches, steps_per_epoch=_ENDLESS, callbacks=[callback], verbose=0)
        return callback.stopped_by

    def finish(self, stopped_by: int) -> None:
        """Choose the final model, unless an earlier command did, and report on it."""
        state, out = self.start.state, self._folder.root
        if stopped_by:
            again = f"The same {either('call', 'command')} resumes the run."
            logger.info(f"Saved at step {state.step:,}. {again}")
            return
        if self._writer:
            self._writer.finish()
        result = recorded_result(read_best_model(out)[0].history)  # reading it also proves that it loads
        if state.before and state.before["validation"]:
            logger.info(f"Before fine-tuning: {summary(state.before)}.")
            if result == state.before:
                logger.info("Fine-tuning did not improve on that, so the folder keeps the parent's weights.")
        scores = f": {summary(result)}" if result and result["validation"] else ""
        logger.info(f"The model is in {out}, after {clock(state.seconds)}{scores}.")


def _is_over(recipe: Recipe, state: RunState) -> bool:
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
        elif recipe.init_scale != 1:
            for matrix in (weight for weight in model.weights if weight.ndim == 2):
                matrix.assign(recipe.init_scale * matrix.numpy())
        choose_trainable_weights(model, plan)
        model.compile(make_optimizer(model, recipe), jit_compile=recipe.xla, r_drop=recipe.r_drop)
    build_compiled_state(model)
    if start.state.step:
        start.restore(model)
    start.arrays.clear()  # with Adam's moments, they take three times the model's memory
    return model


def make_optimizer(model: Transformer, recipe: Recipe) -> keras.optimizers.Optimizer:
    """The recipe's optimizer. Muon and weight decay leave out embeddings, biases and norms."""
    weights = {name: one for name, one in named_weights(model).items() if one.trainable}
    matrices = [one for name, one in weights.items() if "kernel" in name.rpartition(".")[2]]
    options = {
        "learning_rate": 0.0,  # the callback sets the rate of each step
        "beta_1": recipe.beta_1,
        "beta_2": recipe.beta_2,
        "weight_decay": recipe.weight_decay or None,
        "global_clipnorm": recipe.clip_norm,
        "gradient_accumulation_steps": recipe.accumulate if recipe.accumulate > 1 else None,
    }
    is_muon = recipe.optimizer == "muon"
    in_bfloat16 = recipe.precision == "bfloat16" and cpu_multiplies_bfloat16()
    optimizer = (
        Muon(matrices, recipe.adam_factor, in_bfloat16, **options) if is_muon else paper_adam(**options)
    )
    decayed = set(map(id, matrices))
    optimizer.exclude_from_weight_decay([one for one in weights.values() if id(one) not in decayed])
    return optimizer


def _announcement(model: Transformer, recipe: Recipe, state: RunState, cluster: Cluster) -> str:
    trained = sum((w.shape[0] - frozen_rows(w)) * math.prod(w.shape[1:]) for w in model.trainable_weights)
    length = counted(recipe.steps, "step") if recipe.steps else counted(recipe.minutes or 0, "minute")
    parts = f" in {recipe.accumulate} parts" if recipe.accumulate > 1 else ""
    sentences = [f"Resuming from step {state.step:,}."] if state.step else []
    sentences.append(
        f"Training {trained:,} parameters for {length}, "
        f"{recipe.tokens:,} tokens a step{parts}, in {recipe.precision} on {cluster}."
    )
    if recipe.preset is None:  # in fine-tuning, the default rate depends on the parent's weights
        sentences.append(f"The rate peaks at {recipe.peak_rate}.")
    if recipe.xla:
        sentences.append("The first step compiles, and takes longer.")
    return " ".join(sentences)
