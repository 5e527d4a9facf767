"""Checks of a model in training: its BLEU and chrF, and whether it has diverged."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import keras

from keras_transformer.data.corpus import ParallelCorpus, check_corpus, direction_of
from keras_transformer.data.encoded import EncodedCorpus
from keras_transformer.engines.cpu.engine import CpuEngine
from keras_transformer.engines.cpu.loading import cpu_model
from keras_transformer.errors import UserError, either
from keras_transformer.evaluation.scores import CorpusScores, asking_for, bleu_metric, score, translate_all
from keras_transformer.inference.options import SearchDefaults
from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import plain_weights
from keras_transformer.optimization.losses import SequenceLoss
from keras_transformer.optimization.step import can_lower_scale
from keras_transformer.optimization.trainer import Batch
from keras_transformer.progress import counted, logger
from keras_transformer.runtime import decoding_obstacle
from keras_transformer.training.recipe import Recipe
from keras_transformer.translator import Translator

_PROBE_PAIRS = 32
_PROBE_LENGTH = 32  # targets are cut to this, which bounds the logits' memory
_MAX_GROWTH = 1.2  # the loss may be this times its lowest, as a new model starts a little worse than guessing
_MAX_SKIPPED = 60  # a run has diverged once it skips this many steps in a row
_MAX_SKIPPED_AT_THE_END = 5


class BleuCallback(keras.callbacks.Callback):
    """After each epoch, translates `corpus` and puts `val_bleu` and `val_chrf` in the logs.

    List it before the callbacks that read those, and give them `mode="max"`.
    """

    def __init__(self, translator: Translator, corpus: ParallelCorpus) -> None:
        super().__init__()
        if not isinstance(translator, Translator):
            raise UserError("BleuCallback takes a Translator, as from Translator(model, tokenizer).")
        check_corpus(corpus)
        pairs = corpus.as_translated(SearchDefaults(**translator.bundle.search).split)
        self._translator, self._pairs = translator, [pair for pair in pairs if all(pair)]
        if not self._pairs:
            raise UserError(f"The validation set {corpus.name} has no pairs.")
        directions = translator.bundle.directions
        chosen = direction_of(corpus, directions).languages
        self._languages = chosen if directions.has_choice else corpus.languages or chosen

    def on_train_begin(self, logs: Any = None) -> None:
        trained = set(map(id, self.model.weights))
        if not any(id(weight) in trained for weight in self._translator.model.weights):
            raise UserError("BleuCallback's translator holds another model than the one in training.")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model  # noqa: B018 (on JAX, reading this copies the weights from `fit` back into the model)
        found, _ = validate(self._translator, self._pairs, self._languages)
        logs.update(val_bleu=found.bleu, val_chrf=found.chrf)


def validate(
    translator: Translator, pairs: Sequence[tuple[str, str]], languages: tuple[str, str] | None
) -> tuple[CorpusScores, list[str]]:
    """Translate and score `pairs` in that direction, with the model's present weights."""
    sources, references = zip(*pairs, strict=True)
    asked = asking_for(languages if translator.bundle.directions.has_choice else None)
    translations = translate_all(_quickest(translator), sources, "Validating", **asked)
    bleu = bleu_metric(languages[1] if languages else None, references)
    return score(translations, references, bleu), translations


def _quickest(translator: Translator) -> Translator:
    """The CPU engine, unless the model has a user's own code or TensorFlow has a GPU."""
    model = translator.model
    if type(model) is not Transformer or model.attention_class is not MultiHeadAttention:
        return translator
    if not decoding_obstacle():
        import tensorflow as tf

        if tf.config.list_logical_devices("GPU"):
            return translator
    info = translator.bundle.info
    return Translator.from_engine(CpuEngine(info, cpu_model(info, plain_weights(model))))


class DivergenceProbe:
    """Judges the weights in `model` by their loss on one fixed batch of the training data.

    The loss that `fit` logs is of no use here: it is from before the update, and varies with the batch.
    The first loss is measured on the run's initial weights, so that a parent may start from any loss.
    """

    def __init__(self, model: Transformer, corpora: Sequence[EncodedCorpus], marked: bool) -> None:
        self._model = model
        self._batch = _probe_batch(corpora, model.config)
        if marked:  # the loss ignores a target's language tag, as it does in training
            self._batch[1][:, 0] = model.config.pad_id
        self._lowest = self._loss()

    def has_diverged(self) -> bool:
        """Whether the loss is worse than guessing, and has also grown since it was lowest."""
        loss, guessing = self._loss(), math.log(self._model.config.output_size)
        if not math.isfinite(loss) or loss > max(guessing, _MAX_GROWTH * self._lowest):
            return True
        self._lowest = min(self._lowest, loss)
        return False

    def _loss(self) -> float:
        inputs, targets = self._batch
        loss = SequenceLoss(0.0, self._model.config.pad_id)(targets, self._model(inputs))
        return float(loss)


def _probe_batch(corpora: Sequence[EncodedCorpus], config: TransformerConfig) -> Batch:
    """A batch of evenly spaced pairs. `Batches` is not used, as it would first pack the whole corpus."""
    sources: list[list[int]] = []
    targets: list[list[int]] = []
    for corpus in corpora:
        stride = math.ceil(len(corpus) * len(corpora) / _PROBE_PAIRS)
        for source, target in map(corpus.pair, range(0, len(corpus), stride)):
            sources.append([*source, config.eos_id])
            targets.append([*target, config.eos_id])

    padded = partial(keras.utils.pad_sequences, padding="post", value=config.pad_id)
    shifted = padded([[config.bos_id, *row[:-1]] for row in targets])
    return (padded(sources), shifted[:, :_PROBE_LENGTH]), padded(targets)[:, :_PROBE_LENGTH]


class SkippedSteps:
    """Counts the steps whose gradient was not finite. Every worker gets the same count."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.total = 0
        self.in_a_row = 0  # this leaves out steps that a lower loss scale may cure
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
        if self.in_a_row >= (min(step, _MAX_SKIPPED_AT_THE_END) if last else _MAX_SKIPPED):
            sign = f"the gradient of the last {counted(self.in_a_row, 'step')} was not finite"
            raise diverged(step, sign, self._recipe)


def diverged(step: int, sign: str, recipe: Recipe) -> UserError:
    return UserError(
        f"Training diverged by step {step:,}: {sign}. Any earlier checkpoints and model are kept. "
        f"Repeat the {either('call', 'command')} with {remedy(recipe)}."
    )


def remedy(recipe: Recipe) -> str:
    """What to change in a run that diverged."""
    rate = f"a peak_rate below {recipe.peak_rate:g}" if recipe.peak_rate else "a lower peak_rate"
    return rate if recipe.clip_norm else f"{rate}, or with the setting clip_norm=1"
