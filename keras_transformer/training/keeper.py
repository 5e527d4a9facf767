"""The chief's writing: figures, the best model, checkpoints."""

import dataclasses

from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import read_weights
from keras_transformer.progress import say
from keras_transformer.training import checkpoints
from keras_transformer.training.checkpoints import Checkpoint, State
from keras_transformer.training.folder import RunFolder
from keras_transformer.training.logbook import Logbook
from keras_transformer.training.plan import Plan
from keras_transformer.training.preparation import Pairs
from keras_transformer.training.validation import Result, Validator, is_better, summary


class Keeper:
    def __init__(self, plan: Plan, folder: RunFolder, validation: dict[str, Pairs], state: State) -> None:
        self._plan, self._folder, self._state = plan, folder, state
        self._validator = Validator(plan, validation, folder.root)
        self.logbook = Logbook(folder, state.step)

    def validate(self, model: Transformer) -> None:
        weights = read_weights(model)
        checkpoints.check_finite(weights, self._state.step)
        result = self._validator.validate(weights, self._state.step)
        improved = self._consider(result, f"Step {self._state.step:,}")
        self._state.stale = 0 if improved else self._state.stale + 1

    def validate_parent(self, model: Transformer) -> None:
        """The parent competes too, so fine-tuning never leaves a model that validates worse."""
        self._state.before = self._validator.validate(read_weights(model), 0)
        self._consider(self._state.before, "Before fine-tuning")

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
            result = {**self._validator.validate(weights, state.step), "averaged": steps}
            self._consider(result, f"The mean of the last {len(steps)} checkpoints")
        finished = {"step": state.step, "best": state.best}
        dataclasses.replace(self._plan, finished=finished).write(self._folder)

    def _consider(self, result: Result, title: str) -> bool:
        improved = is_better(result, self._state.best)
        if improved:
            self._validator.keep(result)
            self._state.best = result
        self.logbook.validation(result, self._validator.samples)
        if result["validation"]:
            say(f"{title}: {summary(result)}{' (best so far)' * improved}.")
        return improved
