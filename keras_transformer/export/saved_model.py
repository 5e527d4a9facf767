"""A translator as a numbered SavedModel version, and running one in this process."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from keras.utils import pad_sequences
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from keras_transformer import artifacts
from keras_transformer.artifacts import Arrays, Kind
from keras_transformer.engines.shortlist import LEAST_PIECES, sample_pairs
from keras_transformer.engines.tensorflow.graph import TranslationGraph
from keras_transformer.engines.tensorflow.kernels import faster_dtype
from keras_transformer.engines.tensorflow.step import InferenceOptions
from keras_transformer.errors import UserError
from keras_transformer.export.versions import NewVersion
from keras_transformer.inference.requests import Engine, RunOptions
from keras_transformer.inference.signatures import DIRECTIONS, UNSET, SignatureEngine, directions_answer
from keras_transformer.languages.directions import Directions, stored_directions
from keras_transformer.models import store
from keras_transformer.models.store import Bundle
from keras_transformer.models.weights import plain_model
from keras_transformer.optimization.keras_compat import copy_sharing_weights, replace_part
from keras_transformer.progress import logger
from keras_transformer.runtime import load_text_ops

_WARM_UP_TEXTS = ["A first request is slow.", "So this one goes first, before any user's."]
_MOST_CONSTANTS = 800_000_000  # Each takes two bytes, and a graph's file can hold 2 GB.
_BATCH = 32


def write_version(
    new: NewVersion, signatures: Mapping[str, Any], resources: list, manifest: artifacts.Record
) -> Path:
    """Write a SavedModel atomically, for a server that watches. `resources` are what the signatures use."""
    root = tf.Module()
    root.resources = resources
    with new.writing() as (scratch, version):
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, str(scratch), signatures, options)
        extra = scratch / "assets.extra"
        extra.mkdir()
        (extra / artifacts.MANIFEST).write_bytes(artifacts.to_json(manifest))
        with tf.io.TFRecordWriter(str(extra / "tf_serving_warmup_requests")) as writer:
            for name, function in signatures.items():  # Each is optimised on its first call.
                record = _warm_up(name, tf.nest.flatten(function.input_signature))
                writer.write(record.SerializeToString(deterministic=True))  # A map's order would vary.
    return version


def _warm_up(signature: str, specs: list[tf.TensorSpec]) -> PredictionLog:
    def column(spec: tf.TensorSpec) -> list:
        return _WARM_UP_TEXTS if spec.name == "text" else [UNSET[spec.dtype.name]] * len(_WARM_UP_TEXTS)

    inputs = {spec.name: tf.make_tensor_proto(column(spec), spec.dtype) for spec in specs}
    request = PredictRequest(model_spec={"signature_name": signature}, inputs=inputs)
    return PredictionLog(predict_log={"request": request})


def export_saved_model(
    bundle: store.Bundle,
    base_path: Path,
    check_fast: Callable[[Engine, Engine], None] | None = None,
    fast_dtype: str | None = None,
    change_directions: bool = False,
) -> Path:
    """Write the next version under `base_path`.

    With `check_fast`, it is a fast export, which that function sees beside the exact one and may refuse.
    """
    new = NewVersion(base_path, Kind.SAVED_MODEL, bundle.directions, change_directions)
    with tf.device("CPU"):  # This places the weights that an export copies. The graph names no device.
        bundle = dataclasses.replace(bundle, model=plain_model(bundle.model))
        graph = TranslationGraph(
            bundle, _fast_options(bundle, fast_dtype) if check_fast else InferenceOptions()
        )
    if check_fast:
        exact = TranslationGraph(bundle, InferenceOptions())
        check_fast(*(SignatureEngine(one.run, bundle.directions) for one in (exact, graph)))
    signatures = {**graph.signatures, DIRECTIONS: _directions_signature(bundle.directions)}
    manifest = store.export_manifest(bundle, fast=bool(check_fast))
    return write_version(new, signatures, graph.resources(), manifest)


def _directions_signature(directions: Directions) -> Any:
    def signature(text: tf.Tensor) -> dict[str, tf.Tensor]:
        return {DIRECTIONS: tf.fill([tf.size(text)], directions_answer(directions))}

    specs = [tf.TensorSpec([None], tf.string, name="text")]
    return tf.function(signature, input_signature=specs, autograph=False)


def load_saved_model(version: Path) -> Engine:
    """One version of an export, running in this process."""
    load_text_ops()
    try:
        loaded = tf.saved_model.load(str(version))
    except (OSError, ValueError, tf.errors.OpError) as error:
        raise UserError(f"The export {version} does not load: {str(error).splitlines()[0]}") from None

    def run(signature: str, inputs: Arrays, _run: RunOptions) -> Arrays:
        outputs = loaded.signatures[signature](**{name: tf.constant(one) for name, one in inputs.items()})
        return {name: value.numpy() for name, value in outputs.items()}

    directions = stored_directions(version) or Directions()
    return SignatureEngine(run, directions, takes_examples="with_examples" in loaded.signatures)


def _fast_options(bundle: Bundle, dtype: str | None) -> InferenceOptions:
    """The approximations of `--fast`. Without a `dtype`, they use the faster one on this machine."""
    model = bundle.model
    fits = model.decoder.count_params() + np.prod(model.output_table.shape) <= _MOST_CONSTANTS
    if dtype == "bfloat16" and not fits:
        raise UserError("This model's decoder is too large for bfloat16. Add --quantization float32.")
    dtype = dtype or (faster_dtype() if fits else "float32")
    if dtype == "bfloat16":
        logger.info("The decoder multiplies in bfloat16: serve this export on CPUs that have it.")
    if model.config.output_size >= LEAST_PIECES:
        logger.info("Fitting a shortlist to the output layer.")
        return InferenceOptions(dtype, typical_states(bundle))
    if dtype == "float32":
        logger.info(
            "In float32, --fast has nothing to gain with so small a vocabulary: this export is exact."
        )
    return InferenceOptions(dtype)


def typical_states(bundle: Bundle) -> np.ndarray:
    """The decoder's outputs `[n, D]` on made-up texts, whose ids come with their prompts."""
    config = bundle.model.config
    sources, targets = sample_pairs(
        bundle.info, SignatureEngine(TranslationGraph(bundle).run, bundle.directions)
    )
    sources, targets = [[*ids, config.eos_id] for ids in sources], [[config.bos_id, *ids] for ids in targets]
    model = copy_sharing_weights(bundle.model)
    replace_part(model, "logits", lambda x: x)  # The copy then stops before the output layer.
    states = []
    for start in range(0, len(sources), _BATCH):
        batch = sources[start : start + _BATCH], targets[start : start + _BATCH]
        ids = tuple(pad_sequences(side, padding="post", value=config.pad_id) for side in batch)
        rows = np.array(model(ids, training=False))
        states += [row[: len(target)] for row, target in zip(rows, batch[1], strict=True)]
    return np.concatenate(states)
