"""A numbered ONNX version: the two graphs, their weights, the tokenizers and a manifest."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy

from keras_transformer import artifacts
from keras_transformer.artifacts import Arrays
from keras_transformer.engines.cpu.engine import CpuEngine
from keras_transformer.engines.cpu.onnx.builder import with_locations, with_queries, write_graphs
from keras_transformer.engines.cpu.onnx.network import Graph, Graphs
from keras_transformer.engines.shortlist import LEAST_PIECES, sample_pairs
from keras_transformer.errors import UserError
from keras_transformer.export.versions import NewVersion
from keras_transformer.inference.requests import Engine
from keras_transformer.models.stored import ModelInfo
from keras_transformer.progress import logger

_WEIGHTS = "weights.safetensors"


def export_onnx(
    info: ModelInfo,
    weights: Arrays,
    base_path: Path,
    quantization: str,
    fast: bool,
    check: Callable[[Engine, Engine], None],
    change_directions: bool = False,
) -> Path:
    """Write the next version. Unless it is exact, `check` sees it beside the exact model, and may refuse."""
    new = NewVersion(base_path, artifacts.Kind.ONNX, info.directions, change_directions)
    graphs = write_graphs(info, weights, "float32")
    if fast and info.config.output_size < LEAST_PIECES:
        logger.info("--fast has nothing to gain with so small a vocabulary, and is left out.")
        fast = False
    if fast or quantization != "float32":
        exact = CpuEngine(info, graphs)
        graphs = write_graphs(info, weights, quantization, _typical_states(info, exact) if fast else None)
        check(exact, CpuEngine(info, graphs))

    files = _serialize(info, graphs)
    manifest = {
        "quantization": quantization,
        "fast": fast,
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


def _typical_states(info: ModelInfo, exact: CpuEngine) -> np.ndarray:
    logger.info("Fitting a shortlist to the output layer.")
    sources, targets = sample_pairs(info, exact)
    found = exact.runner.read(sources, [[*ids, info.config.eos_id] for ids in targets], "states")
    return np.concatenate([states for _, states in found])


def _serialize(info: ModelInfo, graphs: Graphs) -> dict[str, bytes]:
    stored = safetensors.numpy.save({**graphs.encoder.weights, **graphs.decoder.weights})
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


def load_onnx(version: Path) -> tuple[ModelInfo, Graphs, str]:
    """The model in an ONNX version, and its quantization."""
    try:
        manifest = artifacts.read_manifest(version, artifacts.ONNX_FORMAT)
        names = ["encoder.onnx", "decoder.onnx", "tokenizer.model", _WEIGHTS]
        names += {"target_tokenizer.model"} & set(manifest["files"])
        files = {
            Path(name).stem: artifacts.read_checked(version / name, manifest["files"][name]) for name in names
        }
        arrays = safetensors.numpy.load(files.pop("weights"))
        files["decoder"] = with_queries(files["decoder"])
        encoder, decoder = (
            Graph(files[role], {name: arrays[name] for name in manifest["weights"][role]})
            for role in Graphs._fields
        )
        info = ModelInfo.parse(artifacts.MODEL_FORMAT.upgrade(manifest["model"], version), files, version)
        sizes = {size for array in arrays.values() for size in array.shape}
        for name in ("vocab_size", "output_size", "d_model"):
            if (size := getattr(info.config, name)) not in sizes:
                raise artifacts.damaged_manifest(version, f"its {name}, {size:,}, fits no weight")
        return info, Graphs(encoder, decoder), manifest["quantization"]
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing. Copy the whole export again.") from None
    except (KeyError, TypeError) as error:
        raise artifacts.damaged_manifest(version, error) from None
