"""A translator as a numbered SavedModel version, and running one in this process."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.context import FunctionCallOptions, context
from tensorflow.python.saved_model.loader_impl import SavedModelLoader
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from keras_transformer import artifacts
from keras_transformer.artifacts import Arrays, Kind
from keras_transformer.engines.tensorflow.graph import TranslationGraph
from keras_transformer.errors import UserError
from keras_transformer.export.versions import NewVersion
from keras_transformer.inference.requests import Engine, RunOptions
from keras_transformer.inference.signatures import DIRECTIONS, UNSET, SignatureEngine, directions_answer
from keras_transformer.languages.directions import Directions, stored_directions
from keras_transformer.models import store
from keras_transformer.models.store import Bundle
from keras_transformer.models.weights import plain_model
from keras_transformer.runtime import load_text_ops

# TensorFlow prepares a branch when a text first takes it, so these have some of what texts often have.
_WARM_UP_TEXTS = ["A first request is SLOW. So this one\ngoes first.", "See www.example.org in 5 minutes."]


def write_version(
    new: NewVersion, signatures: Mapping[str, Any], resources: list, manifest: artifacts.Record
) -> Path:
    """Write a SavedModel atomically, for a server that watches. `resources` are what the signatures use."""
    root = tf.Module()
    root.resources = resources
    with new.writing() as (scratch, version):
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        with _fixed_call_settings():
            tf.saved_model.save(root, str(scratch), signatures, options)
        extra = scratch / "assets.extra"
        extra.mkdir()
        (extra / artifacts.MANIFEST).write_bytes(artifacts.to_json(manifest))
        with tf.io.TFRecordWriter(str(extra / "tf_serving_warmup_requests")) as writer:
            for name, function in signatures.items():  # Each is optimised on its first call.
                record = _warm_up(name, tf.nest.flatten(function.input_signature))
                writer.write(record.SerializeToString(deterministic=True))  # A map's order would vary.
    return version


@contextmanager
def _fixed_call_settings() -> Iterator[None]:
    """TensorFlow would write this process's devices, threads and optimiser settings into every call op."""
    before, fixed = context().function_call_options, tf.compat.v1.ConfigProto(allow_soft_placement=True)
    context().function_call_options = FunctionCallOptions(config_proto=fixed)
    try:
        yield
    finally:
        context().function_call_options = before


def _warm_up(signature: str, specs: list[tf.TensorSpec]) -> PredictionLog:
    def column(spec: tf.TensorSpec) -> list:
        return _WARM_UP_TEXTS if spec.name == "text" else [UNSET[spec.dtype.name]] * len(_WARM_UP_TEXTS)

    inputs = {spec.name: tf.make_tensor_proto(column(spec), spec.dtype) for spec in specs}
    request = PredictRequest(model_spec={"signature_name": signature}, inputs=inputs)
    return PredictionLog(predict_log={"request": request})


def export_saved_model(bundle: Bundle, base_path: Path, change_directions: bool = False) -> Path:
    """Write the next version under `base_path`."""
    new = NewVersion(base_path, Kind.SAVED_MODEL, bundle.directions, change_directions)
    with tf.device("CPU"):  # This places the weights that an export copies. The graph names no device.
        bundle = dataclasses.replace(bundle, model=plain_model(bundle.model))
        graph = TranslationGraph(bundle, frozen=True)
    signatures = {**graph.signatures, DIRECTIONS: _directions_signature(bundle.directions)}
    manifest = store.export_manifest(bundle)
    return write_version(new, signatures, graph.resources(), manifest)


def _directions_signature(directions: Directions) -> Any:
    def signature(text: tf.Tensor) -> dict[str, tf.Tensor]:
        return {DIRECTIONS: tf.fill([tf.size(text)], directions_answer(directions))}

    specs = [tf.TensorSpec([None], tf.string, name="text")]
    return tf.function(signature, input_signature=specs, autograph=False)


def load_saved_model(version: Path) -> Engine:
    """One version of an export, running in this process. A session loads it far sooner than eager mode."""
    load_text_ops()
    config = tf.compat.v1.ConfigProto(
        allow_soft_placement=True,
        intra_op_parallelism_threads=tf.config.threading.get_intra_op_parallelism_threads(),
    )
    session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
    try:
        with session.graph.as_default():
            signatures = SavedModelLoader(str(version)).load(session, ["serve"]).signature_def
    except (OSError, ValueError, RuntimeError, tf.errors.OpError) as error:
        raise UserError(f"The export {version} does not load: {str(error).splitlines()[0]}") from None

    def run(signature: str, inputs: Arrays, _run: RunOptions) -> Arrays:
        definition = signatures[signature]
        fetches = {name: output.name for name, output in definition.outputs.items()}
        return session.run(fetches, {definition.inputs[name].name: one for name, one in inputs.items()})

    directions = stored_directions(version) or Directions()
    return SignatureEngine(run, directions, takes_examples="with_examples" in signatures)
