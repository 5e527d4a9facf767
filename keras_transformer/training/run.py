"""One `train` command, from the files to the model folder. The same command again resumes it."""

import errno
import math
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import keras

from keras_transformer.data.batching import Batches
from keras_transformer.errors import UserError
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import Arrays, assign_weights, named_weights, read_weights
from keras_transformer.optimization.schedules import paper_adam
from keras_transformer.progress import clock, counted, say
from keras_transformer.training import checkpoints
from keras_transformer.training.callback import Supervisor
from keras_transformer.training.checkpoints import Checkpoint, State
from keras_transformer.training.cluster import Cluster
from keras_transformer.training.fine_tuning import Parent, adapt
from keras_transformer.training.folder import RunFolder
from keras_transformer.training.keeper import Keeper
from keras_transformer.training.pace import Pace
from keras_transformer.training.plan import Plan, prepared_data, settle
from keras_transformer.training.preparation import Inputs, Prepared
from keras_transformer.training.recipe import Recipe, Settings
from keras_transformer.training.validation import summary

_ENDLESS = 2**40  # steps of `fit`; the supervisor ends it


def train(inputs: Inputs, given: Settings, out: Path, started: float | None = None) -> int:
    """Train into `out`. Returns 0, or the number of the signal that stopped the run after a checkpoint.

    `started` is the `time.monotonic()` from which `minutes` count.
    """
    started = time.monotonic() if started is None else started
    folder, cluster = RunFolder(out), Cluster()
    try:
        with ExitStack() as stack, cluster.explaining_failures():

            def begin() -> tuple[Plan, Checkpoint | Arrays | None]:
                parent = Parent.open(inputs.parent) if inputs.parent else None
                stack.enter_context(folder.claimed())
                plan = settle(inputs, parent, given, folder, cluster)
                prepared_data(inputs, plan, folder.data, folder.data)
                checkpoint = checkpoints.newest_good(folder.checkpoints)
                return plan, checkpoint or (read_weights(parent.bundle.model) if parent else None)

            plan, origin = cluster.from_chief(begin)
            data = Prepared.find(folder.data, plan.data_key)
            if data is None or not cluster.is_chief:  # a worker may not share the chief's disk
                own = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
                data = prepared_data(inputs, plan, folder.data, own / "data")
            return _run(plan, data, origin, folder, cluster, started)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        steps = checkpoints.saved(folder.checkpoints)
        resume = f"resume from the checkpoint of step {max(steps):,}" if steps else "start again"
        raise UserError(
            f"Could not write to {out}: {error.strerror}. "
            f"Free some space, and run the same command to {resume}."
        ) from None


def _run(
    plan: Plan,
    data: Prepared,
    origin: Checkpoint | Arrays | None,
    folder: RunFolder,
    cluster: Cluster,
    started: float,
) -> int:
    """`origin` is where to resume, or else the parent model's weights."""
    recipe = plan.recipe
    state = origin.state if isinstance(origin, Checkpoint) else State()
    finished = plan.finished is not None and plan.finished["step"] == state.step
    if plan.finished is not None and finished:
        state.best = plan.finished["best"]  # which may be an average, made after the checkpoint

    keeper = None
    if not _is_over(recipe, state):
        keeper = Keeper(plan, folder, data.validation, state) if cluster.is_chief else None
        model = _compiled_model(plan, origin, cluster)
        if plan.parent and not state.step:
            cluster.from_chief(lambda: keeper.validate_parent(model) if keeper else None)
        batches = Batches(data.corpora, recipe.tokens // recipe.accumulate, recipe.seed, plan.weights)
        if cluster.is_chief:
            say(_announcement(model, recipe, state, cluster))
        pace = Pace(recipe, plan.config.d_model, state.seconds + time.monotonic() - started)
        supervisor = Supervisor(recipe, state, pace, cluster, keeper, batches.mean_tokens * recipe.accumulate)
        with supervisor.watching():
            model.fit(batches, steps_per_epoch=_ENDLESS, callbacks=[supervisor], verbose=0)
        if supervisor.stopped_by:
            # No worker may leave while the chief is still saving.
            cluster.from_chief(
                lambda: say(f"Saved at step {state.step:,}. The same command resumes the run.")
            )
            return supervisor.stopped_by
    elif finished and cluster.is_chief:
        say(f"This run ended at step {state.step:,}. To go on, raise --steps or --minutes, or patience.")

    def finish() -> None:
        if keeper is not None or not finished:
            (keeper or Keeper(plan, folder, data.validation, state)).finish()
        if state.before and state.before["validation"]:
            say(f"Before fine-tuning: {summary(state.before)}.")
            if state.best == state.before:
                say("Fine-tuning did not improve on that, so the folder keeps the parent's weights.")
        scores = f": {summary(state.best)}" if state.best and state.best["validation"] else ""
        say(f"The model is in {folder.root}, after {clock(state.seconds)}{scores}.")

    cluster.from_chief(finish)
    return 0


def _is_over(recipe: Recipe, state: State) -> bool:
    if not state.ended:
        if recipe.steps is not None and state.step >= recipe.steps:
            raise UserError(f"The run is at step {state.step:,} already. Give --steps above that.")
        return False
    if recipe.patience is not None and state.stale >= recipe.patience:
        return True
    if recipe.steps is not None:
        return state.step >= recipe.steps
    return state.minutes is not None and (recipe.minutes or 0) <= state.minutes


def _compiled_model(plan: Plan, origin: Checkpoint | Arrays | None, cluster: Cluster) -> Transformer:
    recipe = plan.recipe
    keras.utils.set_random_seed(recipe.seed)
    with cluster.scope():
        policy = "float32" if recipe.precision == "float32" else f"mixed_{recipe.precision}"
        model = Transformer(plan.config, seed=recipe.seed, dtype=policy)
        if isinstance(origin, dict):
            assign_weights(named_weights(model), origin)
            origin.clear()
        adapt(model, recipe)
        optimizer = paper_adam(
            0.0,  # the supervisor sets each step's rate
            global_clipnorm=recipe.clip_norm,
            gradient_accumulation_steps=recipe.accumulate if recipe.accumulate > 1 else None,
        )
        model.compile(optimizer, jit_compile=recipe.xla, r_drop=recipe.r_drop)
    model._maybe_symbolic_build()
    if isinstance(origin, Checkpoint):
        origin.restore(model)
        origin.arrays.clear()  # three times the model's size
    return model


def _announcement(model: Transformer, recipe: Recipe, state: State, cluster: Cluster) -> str:
    trained = sum(math.prod(weight.shape) for weight in model.trainable_weights)
    length = counted(recipe.steps, "step") if recipe.steps else f"{recipe.minutes:g} minutes"
    pieces = f" in {recipe.accumulate} parts" if recipe.accumulate > 1 else ""
    return (
        (f"Resuming from step {state.step:,}. " if state.step else "")
        + f"Training {trained:,} parameters for {length}, "
        + f"{recipe.tokens:,} tokens a step{pieces}, in {recipe.precision} on {cluster}."
        + f" The rate peaks at {recipe.peak_rate}." * (recipe.preset is None)
        + " The first step compiles, and takes longer." * recipe.xla
    )
