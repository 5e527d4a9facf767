"""Noticing that training has diverged, before the weights become a checkpoint or the model."""

import math
from collections.abc import Sequence

import numpy as np

from keras_transformer.data.encoded import EncodedCorpus
from keras_transformer.errors import UserError, either
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.transformer import Transformer
from keras_transformer.optimization.losses import SequenceLoss
from keras_transformer.optimization.step import can_lower_scale
from keras_transformer.optimization.trainer import Batch
from keras_transformer.progress import counted, logger
from keras_transformer.training.recipe import Recipe

_PROBE_PAIRS = 32
_PROBE_LENGTH = 32  # targets are cut to this, which bounds the logits' memory
_GROWTH = 1.2  # of the probe's loss over its lowest. A new model starts a little worse than guessing
_MOST_SKIPPED = 60  # steps in a row
_MOST_SKIPPED_AT_THE_END = 5


def diverged(step: int, sign: str, recipe: Recipe) -> UserError:
    return UserError(
        f"Training diverged by step {step:,}: {sign}. Any earlier checkpoints and model are kept. "
        f"Repeat the {either('call', 'command')} with {remedy(recipe)}."
    )


def remedy(recipe: Recipe) -> str:
    """What to change in a run that diverged."""
    rate = f"a peak_rate below {recipe.peak_rate:g}" if recipe.peak_rate else "a lower peak_rate"
    return rate if recipe.clip_norm else f"{rate}, or with the setting clip_norm=1"


class Probe:
    """Judges the weights in `model` by their loss on one fixed batch of the training data.

    The loss that `fit` logs will not do: it is from before the update, and varies with the batch. The
    model must hold the run's initial weights at first, so that a parent may start from any loss.
    """

    def __init__(self, model: Transformer, corpora: Sequence[EncodedCorpus], marked: bool) -> None:
        self._model = model
        self._batch = _probe_batch(corpora, model.config)
        if marked:  # as in `Batches`
            self._batch[1][:, 0] = model.config.pad_id
        self._lowest = self._loss()

    def has_diverged(self) -> bool:
        """Whether the loss is worse than guessing, and has also grown since it was lowest."""
        loss, guessing = self._loss(), math.log(self._model.config.output_size)
        if not math.isfinite(loss) or loss > max(guessing, _GROWTH * self._lowest):
            return True
        self._lowest = min(self._lowest, loss)
        return False

    def _loss(self) -> float:
        inputs, targets = self._batch
        loss = SequenceLoss(0.0, self._model.config.pad_id)(targets, self._model(inputs))
        return float(loss)


def _probe_batch(corpora: Sequence[EncodedCorpus], config: TransformerConfig) -> Batch:
    """Evenly spaced pairs of each corpus. `Batches` would first pack all the others."""
    sources: list[list[int]] = []
    targets: list[list[int]] = []
    for corpus in corpora:
        stride = math.ceil(len(corpus) * len(corpora) / _PROBE_PAIRS)
        for rows, side in (sources, corpus.source), (targets, corpus.target):
            for start, length in zip(side.starts[::stride], side.lengths[::stride], strict=True):
                rows.append([*side.ids[start : start + length], config.eos_id])

    def padded(rows: list[list[int]]) -> np.ndarray:
        width = max(map(len, rows))
        return np.array([row + [config.pad_id] * (width - len(row)) for row in rows], "int32")

    shifted = padded([[config.bos_id, *row[:-1]] for row in targets])
    return (padded(sources), shifted[:, :_PROBE_LENGTH]), padded(targets)[:, :_PROBE_LENGTH]


class SkippedSteps:
    """Counts the steps whose gradient was not finite. All workers count alike."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.total = 0
        self.in_a_row = 0  # without those that a lower loss scale may cure
        self._told = False

    def count(self, model: Transformer, step: int, last: bool) -> None:
        """Call after each step. Raises if training is getting nowhere."""
        before, self.total = self.total, model.skipped_updates
        if self.total == before or can_lower_scale(model.optimizer):
            self.in_a_row = 0
            return
        self.in_a_row += 1
        if not self._told:
            logger.info(f"Step {step:,} was skipped, as its gradient was not finite.")
            self._told = True
        if self.in_a_row >= (min(step, _MOST_SKIPPED_AT_THE_END) if last else _MOST_SKIPPED):
            sign = f"the gradient of the last {counted(self.in_a_row, 'step')} was not finite"
            raise diverged(step, sign, self._recipe)
