"""One call of `train`, from the files to the model folder. The same call again resumes it."""

import dataclasses
import errno
import math
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import keras
import numpy as np

from keras_transformer.data.batching import Batches
from keras_transformer.errors import UserError, argument, either
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import assign_weights, named_weights
from keras_transformer.optimization.keras_compat import build_compiled_state
from keras_transformer.optimization.muon import Muon
from keras_transformer.optimization.schedules import paper_adam
from keras_transformer.optimization.step import frozen_rows
from keras_transformer.progress import clock, counted, logger
from keras_transformer.text.tokenizer import load_tokenizer
from keras_transformer.training import checkpoints
from keras_transformer.training.checkpoints import Checkpoint, State
from keras_transformer.training.cluster import Cluster
from keras_transformer.training.folder import RunFolder
from keras_transformer.training.inputs import Inputs
from keras_transformer.training.keeper import ModelKeeper, read_kept, recorded_result, summary
from keras_transformer.training.plan import Parent, Plan, adapt
from keras_transformer.training.preparation import Prepared
from keras_transformer.training.recipe import Recipe, Settings
from keras_transformer.training.recovery import starting_point
from keras_transformer.training.settling import adopt, prepared_data, settle
from keras_transformer.training.stepping import TimeBudget, TrainingCallback
from keras_transformer.training.writer import RunWriter

_ENDLESS = 2**40  # the steps that `fit` is asked for; the callback stops it
_SIDES = ("source", "target")


def train(
    inputs: Inputs,
    given: Settings,
    out: Path,
    started: float | None = None,
    afterwards: Callable[[], None] = lambda: None,
) -> int:
    """Train into `out`. Returns 0, or the number of the signal that stopped the run after a checkpoint.

    `given` holds the settings that the user gave. `started` is the `time.monotonic()` from which
    `minutes` count, unless another model has to translate first, which may take longer than they allow.
    The chief calls `afterwards` if the run has ended.
    """
    started = time.monotonic() if started is None else started
    folder, cluster = RunFolder(out), Cluster()

    plan: Plan
    data: Prepared
    start: Checkpoint
    writer: RunWriter | None = None

    def begin() -> None:
        nonlocal plan, data, start, writer
        parent = Parent(inputs.parent) if inputs.parent else None
        stack.enter_context(folder.claimed())
        plan = settle(inputs, parent, given, folder, cluster)
        data = prepared_data(inputs, plan, folder.data, folder.data)
        initial = parent.weights_for(plan) if parent else {}
        keeper = ModelKeeper(plan, folder, data, initial)
        start = starting_point(plan, folder, keeper, initial)
        over = _is_over(plan.recipe, start.state)
        adopt(plan, parent, given, folder, cluster)
        if over and (plan.finished or {}).get("step") == start.state.step:
            limits = f"{argument('steps')}, {argument('minutes')} or patience"
            logger.info(f"This run ended at step {start.state.step:,}. To go on, raise {limits}.")
        else:
            writer = RunWriter(plan, folder, keeper, start.state)
            stack.callback(writer.log.close)

    try:
        with ExitStack() as stack, cluster.explaining_failures():
            cluster.from_chief(begin)
            if not cluster.is_chief:
                plan, start = _receive(cluster)
                # A worker that does not share the chief's disk prepares the data for itself.
                own = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
                data = prepared_data(inputs, plan, folder.data, own / "data")
            elif cluster.workers > 1:
                _send(cluster, plan, start)

            state = start.state
            started = time.monotonic() if inputs.teacher or inputs.reverse else started
            over = _is_over(plan.recipe, state)
            stopped_by = 0 if over else _fit(plan, data, start, writer, cluster, started)
            # `from_chief` also makes the other workers wait until the chief has saved.
            cluster.from_chief(lambda: _finish(writer, state, out, stopped_by))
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


def _send(cluster: Cluster, plan: Plan, start: Checkpoint) -> None:
    """The chief's side of `_receive`. Only data is sent, so no worker can make another run code."""
    cluster.from_chief(lambda: {"plan": plan.as_record(), "state": dataclasses.asdict(start.state)})
    tokenizers = zip(_SIDES, plan.tokenizers, strict=True)
    cluster.arrays_from_chief({side: np.frombuffer(one.serialized, "uint8") for side, one in tokenizers})
    cluster.arrays_from_chief(start.arrays)


def _receive(cluster: Cluster) -> tuple[Plan, Checkpoint]:
    records: dict = cluster.from_chief(dict)
    tokenizers = cluster.arrays_from_chief({})
    plan = Plan.from_record(records["plan"], [load_tokenizer(tokenizers[side].tobytes()) for side in _SIDES])
    return plan, Checkpoint(State(**records["state"]), cluster.arrays_from_chief({}))


def _fit(
    plan: Plan, data: Prepared, start: Checkpoint, writer: RunWriter | None, cluster: Cluster, started: float
) -> int:
    """Train until the run is over. Returns 0, or the number of the signal that stopped it earlier."""
    recipe, state = plan.recipe, start.state
    model = _compiled_model(plan, start, cluster)
    if plan.parent and not state.step:
        cluster.from_chief(lambda: writer.validate_parent(model) if writer else None)
    tokens = recipe.tokens // recipe.accumulate
    batches = Batches(data.corpora, tokens, recipe.seed, plan.shares(data.corpora), marked=plan.marked)
    if plan.directions.languages:  # without them, the pairs may be no prose at all
        batches.vary(recipe.augment, plan.encodings)
    if cluster.is_chief:
        logger.info(_announcement(model, recipe, state, cluster))
    budget = TimeBudget(recipe, plan.config.d_model, state.seconds + time.monotonic() - started)
    callback = TrainingCallback(state, budget, cluster, writer, batches.mean_tokens * recipe.accumulate)
    with callback.watching():
        model.fit(batches, steps_per_epoch=_ENDLESS, callbacks=[callback], verbose=0)
    return callback.stopped_by


def _finish(writer: RunWriter | None, state: State, out: Path, stopped_by: int) -> None:
    """Choose the final model, unless an earlier command did and there is no `writer`, and report on it."""
    if stopped_by:
        logger.info(f"Saved at step {state.step:,}. The same {either('call', 'command')} resumes the run.")
        return
    if writer:
        writer.finish()
    result = recorded_result(read_kept(out)[0].history)  # of the model as it loads
    if state.before and state.before["validation"]:
        logger.info(f"Before fine-tuning: {summary(state.before)}.")
        if result == state.before:
            logger.info("Fine-tuning did not improve on that, so the folder keeps the parent's weights.")
    scores = f": {summary(result)}" if result and result["validation"] else ""
    logger.info(f"The model is in {out}, after {clock(state.seconds)}{scores}.")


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
        adapt(model, plan)
        model.compile(make_optimizer(model, recipe), jit_compile=recipe.xla, r_drop=recipe.r_drop)
    build_compiled_state(model)
    if start.state.step:
        start.restore(model)
    start.arrays.clear()  # with Adam's moments, they take three times the model's memory
    return model


def make_optimizer(model: Transformer, recipe: Recipe) -> keras.optimizers.Optimizer:
    """Muon and weight decay are for the layers' matrices, not for embeddings, biases or norms."""
    weights = {name: one for name, one in named_weights(model).items() if one.trainable}
    matrices = [one for name, one in weights.items() if "kernel" in name.rpartition(".")[2]]
    options = {
        "learning_rate": 0.0,  # the callback sets each step's
        "weight_decay": recipe.weight_decay or None,
        "global_clipnorm": recipe.clip_norm,
        "gradient_accumulation_steps": recipe.accumulate if recipe.accumulate > 1 else None,
    }
    optimizer = Muon(matrices, **options) if recipe.optimizer == "muon" else paper_adam(**options)
    decayed = set(map(id, matrices))
    optimizer.exclude_from_weight_decay([one for one in weights.values() if id(one) not in decayed])
    return optimizer


def _announcement(model: Transformer, recipe: Recipe, state: State, cluster: Cluster) -> str:
    trained = sum((w.shape[0] - frozen_rows(w)) * math.prod(w.shape[1:]) for w in model.trainable_weights)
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
