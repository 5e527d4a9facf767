"""A Bert as a numbered SavedModel version that takes text, as TF Serving loads it."""

from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf

from keras_transformer import artifacts
from keras_transformer.bert.config import PAD
from keras_transformer.bert.wordpiece import WordPiece
from keras_transformer.export.saved_model import write_version
from keras_transformer.export.versions import NewVersion

Outputs = dict[str, tf.Tensor]

_SIGNATURES = {"serving_default": ("text",), "pair": ("text", "second")}  # the names of their inputs


def export_saved_model(
    bert: keras.Model, encode: Callable[..., Outputs], wordpiece: WordPiece, base_path: Path, max_length: int
) -> Path:
    """Write the next version under `base_path`. `encode` runs `bert` without its heads."""

    def run(text: tf.Tensor, second: tf.Tensor | None = None) -> Outputs:
        # TF Serving passes on an input of any rank or length, and an error here would fail a whole batch.
        # So flatten both inputs, and pad or cut `second` to the length of `text`.
        text = _flat(text)
        if second is not None:
            second = tf.concat([_flat(second), tf.fill(tf.shape(text), "")], 0)[: tf.size(text)]
        token_ids, segment_ids, truncated = wordpiece.rows(text, second, max_length)
        if labels := bert.config.labels:
            logits = bert((token_ids, segment_ids), training=False)
            label = tf.gather(labels, tf.argmax(logits, -1))
            return {"label": label, "probabilities": tf.nn.softmax(logits), "truncated": truncated}
        outputs = encode(token_ids, segment_ids, training=False)
        # Return the mean over real tokens, because the sequence's length depends on the batch's other rows.
        real = tf.cast(token_ids != wordpiece.vocabulary.ids[PAD], tf.float32)[..., None]
        embedding = tf.reduce_sum(outputs.pop("sequence") * real, 1) / tf.reduce_sum(real, 1)
        return {**outputs, "embedding": embedding, "truncated": truncated}

    signatures = {}
    for name, inputs in _SIGNATURES.items():
        if len(inputs) <= bert.config.num_segments:
            specs = [tf.TensorSpec([None], tf.string, one) for one in inputs]
            signatures[name] = tf.function(run, input_signature=specs, autograph=False)
    # Track the bare variables: a TF1 Session cannot restore those that are reached through a Keras model.
    resources = [wordpiece.table, *(weight.value for weight in bert.weights)]
    manifest = {"max_length": max_length, "config": bert.config.as_record()}
    new = NewVersion(base_path, artifacts.Kind.SAVED_MODEL, directions=None)
    return write_version(new, signatures, resources, artifacts.BERT_EXPORT_FORMAT.stamp(manifest))


def _flat(texts: tf.Tensor) -> tf.Tensor:
    # Forgetting the declared rank keeps the graph optimiser from removing the reshape.
    return tf.reshape(tf.raw_ops.PlaceholderWithDefault(input=texts, shape=None), [-1])
