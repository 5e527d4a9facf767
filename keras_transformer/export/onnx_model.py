"""A numbered ONNX version: the two graphs, their weights, the tokenizers and a manifest."""

import hashlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy

from keras_transformer import artifacts
from keras_transformer.artifacts import Arrays
from keras_transformer.engines.cpu.engine import CpuEngine
from keras_transformer.engines.cpu.loading import (
    cpu_model,
    native_model,
    require_stock_attention,
    takes_native,
)
from keras_transformer.engines.cpu.network import CpuModel
from keras_transformer.engines.cpu.onnx.builder import write_graphs
from keras_transformer.engines.cpu.onnx.graph import (
    Graph,
    Graphs,
    has_bare_scales,
    with_locations,
    with_queries,
)
from keras_transformer.engines.weights import ExportedWeights, Misfit
from keras_transformer.errors import UserError
from keras_transformer.export.versions import NewVersion
from keras_transformer.inference.requests import Engine
from keras_transformer.models.stored import ModelInfo
from keras_transformer.models.tensor_file import open_tensors

_WEIGHTS = "weights.safetensors"


def export_onnx(
    info: ModelInfo,
    weights: Arrays,
    base_path: Path,
    quantization: str,
    check: Callable[[Engine, Engine], None],
    change_directions: bool = False,
) -> Path:
    """Write the next version. In int8, `check` sees it beside the exact model, and may refuse."""
    new = NewVersion(base_path, artifacts.Kind.ONNX, info.directions, change_directions)
    require_stock_attention(info, "onnx")
    if quantization != "float32":
        check(*(CpuEngine(info, cpu_model(info, weights, one)) for one in ("float32", quantization)))

    graphs = write_graphs(info.config, weights, quantization)
    files = _serialize(info, graphs)
    manifest = {
        "quantization": quantization,
        "files": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        "weights": {role: list(graph.weights) for role, graph in graphs._asdict().items()},
        "model": artifacts.model_manifest(*info.serialize(weights)),
    }
    with new.writing() as (scratch, version):
        scratch.mkdir()
        for name, content in files.items():
            (scratch / name).write_bytes(content)
        (scratch / artifacts.MANIFEST).write_bytes(artifacts.to_json(artifacts.ONNX_FORMAT.stamp(manifest)))
    return version


def _serialize(info: ModelInfo, graphs: Graphs) -> dict[str, bytes]:
    stored = safetensors.numpy.save(
        {name: np.asarray(one) for graph in graphs for name, one in graph.weights.items()}
    )
    # A safetensors file is the length of its header, that header in JSON, and then the plain arrays.
    start = 8 + int.from_bytes(stored[:8], "little")
    header = json.loads(stored[8:start])
    ranges = {name: tuple(start + end for end in entry["data_offsets"]) for name, entry in header.items()}
    files = {_WEIGHTS: stored, "tokenizer.model": info.tokenizer.serialized}
    if info.target_tokenizer != info.tokenizer:
        files["target_tokenizer.model"] = info.target_tokenizer.serialized
    for role, graph in graphs._asdict().items():
        files[f"{role}.onnx"] = with_locations(graph.model, _WEIGHTS, ranges)
    return files


def load_onnx(version: Path, engine: str = "auto") -> tuple[ModelInfo, CpuModel, str]:
    """The model in an ONNX version, and its quantization. The native kernels use only its weights."""
    try:
        manifest = artifacts.read_manifest(version, artifacts.ONNX_FORMAT)
        hashes, quantization = manifest["files"], manifest["quantization"]
        names = ["encoder.onnx", "decoder.onnx", "tokenizer.model", *{"target_tokenizer.model"} & set(hashes)]
        files = {Path(name).stem: artifacts.read_checked(version / name, hashes[name]) for name in names}
        arrays = open_tensors(version / _WEIGHTS, hashes[_WEIGHTS])
        encoder, decoder = (
            Graph(files[role], {name: arrays[name] for name in manifest["weights"][role]})
            for role in Graphs._fields
        )
        info = ModelInfo.parse(artifacts.MODEL_FORMAT.upgrade(manifest["model"], version), files, version)
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing. Copy the whole export again.") from None
    except (KeyError, TypeError) as error:
        raise artifacts.damaged_manifest(version, error) from None
    sizes = {size for array in arrays.values() for size in array.shape}
    for name in ("vocab_size", "output_size", "d_model"):
        if (size := getattr(info.config, name)) not in sizes:
            raise artifacts.damaged_manifest(version, f"its {name}, {size:,}, fits no weight")
    if not takes_native(engine):
        from keras_transformer.engines.cpu.onnx.network import OnnxModel  # It imports ONNX Runtime.

        decoder = decoder._replace(model=with_queries(decoder.model))
        return info, OnnxModel(info.config, partial(Graphs, encoder, decoder)), quantization
    try:
        weights = ExportedWeights(info.config, arrays, quantization, has_bare_scales(encoder.model))
        return info, native_model(info.config, weights), quantization
    except Misfit as error:
        raise artifacts.damaged_manifest(version, error) from None
