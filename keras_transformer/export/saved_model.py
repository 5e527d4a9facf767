"""A numbered SavedModel version, as TF Serving loads it."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

from keras_transformer import atomic, store
from keras_transformer.decoding.frontend import Frontend
from keras_transformer.decoding.graph import TranslationGraph
from keras_transformer.decoding.in_process import InProcess
from keras_transformer.decoding.settings import INPUTS, SIGNATURES, UNSET
from keras_transformer.decoding.stepper import Frozen
from keras_transformer.export.fast import fast_form
from keras_transformer.export.versions import manifest_of, next_version
from keras_transformer.models.weights import named_weights, plain_copy

_WARM_UP_TEXTS = ["A first request is slow.", "So this one goes first, before any user's."]


def export_saved_model(
    bundle: store.Bundle,
    base_path: Path,
    check_fast: Callable[[Frontend, Frontend], None] | None = None,
    fast_dtype: str | None = None,
) -> Path:
    """Write the next version under `base_path`. A server that watches the folder never sees half of it.

    With `check_fast`, it is a fast export, which that function sees beside the exact one and may refuse.
    """
    version = next_version(base_path)
    model = bundle.model
    adapted = any(".lora_kernel_" in name for name in named_weights(model))
    if model.compute_dtype != "float32" or model._distribute_strategy is not None or adapted:
        bundle = dataclasses.replace(bundle, model=plain_copy(model))
    graph = TranslationGraph(bundle, fast_form(bundle, fast_dtype) if check_fast else Frozen())
    if check_fast:
        check_fast(InProcess(TranslationGraph(bundle, Frozen())), InProcess(graph))
    root = tf.Module()
    root.resources = graph.resources()
    with atomic.writing(version) as scratch:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, str(scratch), graph.signatures, options)
        extra = scratch / "assets.extra"
        extra.mkdir()
        (extra / store.MANIFEST).write_bytes(manifest_of(bundle, fast=bool(check_fast)))
        _write_warm_up(extra / "tf_serving_warmup_requests")
    return version


def _write_warm_up(path: Path) -> None:
    """One request a signature: each is optimised on its first call."""
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature, inputs in SIGNATURES.items():
            request = predict_pb2.PredictRequest()
            request.model_spec.signature_name = signature
            for name in inputs:
                dtype = INPUTS[name]
                values = _WARM_UP_TEXTS if name == "text" else [UNSET[dtype]] * len(_WARM_UP_TEXTS)
                request.inputs[name].CopyFrom(tf.make_tensor_proto(values, dtype))
            log = prediction_log_pb2.PredictionLog(predict_log=prediction_log_pb2.PredictLog(request=request))
            writer.write(log.SerializeToString())
