"""A Bert as a numbered SavedModel version that takes text, as TF Serving loads it."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

from keras_transformer import artifacts
from keras_transformer.artifacts import next_version
from keras_transformer.bert.model import Bert
from keras_transformer.export.saved_model import write_version

_SIGNATURES = {"serving_default": ("text",), "pair": ("text", "second")}


def export_saved_model(bert: Bert, base_path: Path, max_length: int) -> Path:
    # The bare variables: a TF1 Session cannot restore those that are reached through a Keras model.
    resources = [bert._vocabulary.wordpiece.table, *(weight.value for weight in bert.weights)]
    version = next_version(base_path)
    signatures = {
        name: _signature(bert, inputs, max_length)
        for name, inputs in _SIGNATURES.items()
        if len(inputs) <= bert.config.num_segments
    }
    manifest = {"max_length": max_length, "config": dataclasses.asdict(bert.config)}
    write_version(version, signatures, resources, artifacts.BERT_EXPORT_FORMAT.stamp(manifest))
    return version


def _signature(bert: Bert, inputs: tuple[str, ...], max_length: int) -> Callable:
    def run(text: tf.Tensor, second: tf.Tensor | None = None) -> dict[str, tf.Tensor]:
        # Servers do not check ranks, and one client's mistake would fail a whole batch.
        text = _flat(text)
        if second is not None:
            second = tf.concat([_flat(second), tf.fill(tf.shape(text), "")], 0)[: tf.size(text)]
        rows = bert._vocabulary.wordpiece.rows(text, second, max_length)
        return {**_outputs(bert, rows.token_ids, rows.segment_ids), "truncated": rows.truncated}

    specs = [tf.TensorSpec([None], tf.string, name) for name in inputs]
    return tf.function(run, input_signature=specs, autograph=False)


def _flat(texts: tf.Tensor) -> tf.Tensor:
    # Forgetting the declared rank keeps the graph optimiser from removing the reshape.
    return tf.reshape(tf.raw_ops.PlaceholderWithDefault(input=texts, shape=None), [-1])


def _outputs(bert: Bert, token_ids: tf.Tensor, segment_ids: tf.Tensor) -> dict[str, tf.Tensor]:
    if labels := bert.config.labels:
        logits = bert((token_ids, segment_ids), training=False)
        return {"label": tf.gather(labels, tf.argmax(logits, -1)), "probabilities": tf.nn.softmax(logits)}
    outputs = bert._encode(token_ids, segment_ids, training=False)
    # The mean, because the sequence's own shape would depend on the other rows of the batch.
    real = tf.cast(bert._real(token_ids), tf.float32)[..., None]
    outputs["embedding"] = tf.reduce_sum(outputs.pop("sequence") * real, 1) / tf.reduce_sum(real, 1)
    return outputs
