"""BLEU and chrF of a model that is in training."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_transformer.data.corpus import ParallelCorpus, check_corpus, direction_of
from keras_transformer.engines.architecture import write_graphs
from keras_transformer.engines.cpu.engine import OnnxEngine
from keras_transformer.errors import UserError
from keras_transformer.evaluation.scores import CorpusScores, asking_for, bleu_metric, score, translate_all
from keras_transformer.inference.base import BaseTranslator
from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.models.transformer import Transformer
from keras_transformer.models.weights import plain_weights
from keras_transformer.runtime import decoding_obstacle
from keras_transformer.translator import Translator


class BleuCallback(keras.callbacks.Callback):
    """After each epoch, translates `corpus` and puts `val_bleu` and `val_chrf` in the logs.

    List it before the callbacks that read those, and give them `mode="max"`.
    """

    def __init__(self, translator: Translator, corpus: ParallelCorpus) -> None:
        super().__init__()
        if not isinstance(translator, Translator):
            raise UserError("BleuCallback takes a Translator, as from Translator(model, tokenizer).")
        check_corpus(corpus)
        self._translator, self._pairs = translator, [pair for pair in corpus if all(pair)]
        if not self._pairs:
            raise UserError(f"The validation set {corpus.name} has no pairs.")
        directions = translator.bundle.directions
        chosen = direction_of(corpus, directions).languages
        self._languages = chosen if directions.groups else corpus.languages or chosen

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
    """The scores and the translations in that direction, with the model's present weights."""
    sources, references = zip(*pairs, strict=True)
    asked = asking_for(languages if translator.bundle.directions.groups else None)
    translations = translate_all(_quickest(translator), sources, "Validating", **asked)
    bleu = bleu_metric(languages[1] if languages else None, references)
    return score(translations, references, bleu), translations


def _quickest(translator: Translator) -> BaseTranslator:
    """The ONNX engine, unless the model has a user's own code or TensorFlow has a GPU."""
    model = translator.model
    if type(model) is not Transformer or model.attention_class is not MultiHeadAttention:
        return translator
    if not decoding_obstacle():
        import tensorflow as tf

        if tf.config.list_logical_devices("GPU"):
            return translator
    info = translator.bundle.info
    return BaseTranslator(
        OnnxEngine(info, write_graphs(info, plain_weights(model), "float32")), info.directions
    )
