"""What the chief does between steps: it validates, and writes the figures, the best model and checkpoints."""

import dataclasses
from typing import Any

from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import Arrays, read_weights
from keras_transformer.progress import counted, logger
from keras_transformer.training import checkpoints
from keras_transformer.training.checkpoints import Checkpoint, State
from keras_transformer.training.divergence import diverged
from keras_transformer.training.folder import RunFolder
from keras_transformer.training.keeper import ModelKeeper, Result, is_better, summary
from keras_transformer.training.metrics_log import MetricsLog
from keras_transformer.training.plan import Plan


class RunWriter:
    """Validates the model in training, and keeps the run's folder and its `state` up to date."""

    def __init__(self, plan: Plan, folder: RunFolder, keeper: ModelKeeper, state: State) -> None:
        self._plan, self._folder, self._keeper, self._state = plan, folder, keeper, state
        if not keeper.sets:
            logger.info("There are no validation pairs, so the last weights will be the model.")
        self.log = MetricsLog(folder, state.step)

    def check(self, model: Transformer) -> None:
        """Raise if training has diverged. Call this before the step's `validate` and `save`."""
        if self._keeper.has_diverged(read_weights(model)):
            raise diverged(
                self._state.step, "its loss has grown, and is worse than guessing", self._plan.recipe
            )

    def validate(self, model: Transformer) -> bool:
        """Validate the present weights, and return whether patience has run out."""
        state, patience = self._state, self._plan.recipe.patience
        result = self._compete(read_weights(model), f"Step {state.step:,}")
        state.stale = 0 if result is state.best else state.stale + 1
        if patience is None or state.stale < patience:
            return False
        logger.info(f"Stopping early: {counted(patience, 'validation')} in a row brought no better model.")
        return True

    def validate_parent(self, model: Transformer) -> None:
        """The parent competes too, so fine-tuning never leaves a model that validates worse.

        Where the run adds a direction it is only scored: its lead in the others could keep it the model.
        """
        weights, title = read_weights(model), "Before fine-tuning"
        if self._plan.parent_competes:
            self._state.before = self._compete(weights, title)
            return
        scores, samples = self._keeper.score(weights)
        self._state.before = result = {"step": 0, "validation": scores}
        self.log.validation(result, samples)
        if scores:
            logger.info(f"{title}: {summary(result)}.")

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
                self._compete(weights, f"The mean of the last {len(steps)} checkpoints", averaged=steps)
        dataclasses.replace(self._plan, finished={"step": state.step, "best": state.best}).write(self._folder)

    def _compete(self, weights: Arrays, title: str, **notes: Any) -> Result:
        """Score `weights` and log the result. If it is the best so far, they become the folder's model."""
        scores, samples = self._keeper.score(weights)
        result = {"step": self._state.step, "validation": scores, **notes}
        # `state.best` follows only this series of steps, so that patience counts as in an unbroken run.
        if improved := is_better(result, self._state.best):
            self._state.best = result
        remark = ""
        if self._keeper.offer(weights, result, wins_ties=improved):
            remark = " (best so far)"
        elif improved and self._keeper.kept:
            remark = f" (the model of step {self._keeper.kept['step']:,} is better, and stays)"
        self.log.validation(result, samples)
        if scores:
            logger.info(f"{title}: {summary(result)}{remark}.")
        return result
