"""A Bert as a numbered SavedModel version that takes text, as TF Serving loads it."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

from keras_transformer import __version__, atomic, store
from keras_transformer.bert.model import Bert
from keras_transformer.export.versions import next_version

FORMAT = "keras-transformer bert export"
FORMAT_VERSION = 1

_SIGNATURES = {"serving_default": ("text",), "pair": ("text", "second")}


def export_saved_model(bert: Bert, base_path: Path, max_length: int) -> Path:
    """Write the next version under `base_path`. A server that watches the folder never sees half of it."""
    root = tf.Module()
    # The bare variables: a TF1 Session cannot restore those that are reached through a Keras model.
    root.resources = [bert._vocabulary.wordpiece.table, *(weight.value for weight in bert.weights)]
    version = next_version(base_path)
    offered = {
        name: inputs for name, inputs in _SIGNATURES.items() if len(inputs) <= bert.config.num_segments
    }
    signatures = {name: _signature(bert, inputs, max_length) for name, inputs in offered.items()}
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "max_length": max_length,
        "config": dataclasses.asdict(bert.config),
    }
    with atomic.writing(version) as scratch:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, str(scratch), signatures, options)
        extra = scratch / "assets.extra"
        extra.mkdir()
        (extra / store.MANIFEST).write_bytes(store.to_json(manifest))
        _write_warm_up(extra / "tf_serving_warmup_requests", offered)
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
    return tf.function(run, autograph=False).get_concrete_function(*specs)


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


def _write_warm_up(path: Path, signatures: dict[str, tuple[str, ...]]) -> None:
    """One request a signature: each is optimised on its first call."""
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature, inputs in signatures.items():
            texts = dict.fromkeys(inputs, tf.make_tensor_proto(["A first request is slow."]))
            request = predict_pb2.PredictRequest(model_spec={"signature_name": signature}, inputs=texts)
            writer.write(
                prediction_log_pb2.PredictionLog(predict_log={"request": request}).SerializeToString()
            )
