"""A translator as a numbered SavedModel version."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from keras_transformer import store
from keras_transformer.decoding.frontend import Frontend
from keras_transformer.decoding.graph import TranslationGraph
from keras_transformer.decoding.in_process import InProcess
from keras_transformer.decoding.stepper import Frozen
from keras_transformer.export.fast import fast_form
from keras_transformer.export.versions import manifest_of, next_version
from keras_transformer.export.writing import write_version
from keras_transformer.models.weights import named_weights, plain_copy


def export_saved_model(
    bundle: store.Bundle,
    base_path: Path,
    check_fast: Callable[[Frontend, Frontend], None] | None = None,
    fast_dtype: str | None = None,
) -> Path:
    """Write the next version under `base_path`.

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
    write_version(version, graph.signatures, graph.resources(), manifest_of(bundle, fast=bool(check_fast)))
    return version
