"""A model folder's content without Keras: its settings and tokenizers, and its weights as arrays."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np
import safetensors.numpy

from keras_transformer import artifacts
from keras_transformer.artifacts import Arrays, Content, Record
from keras_transformer.checks import check_amount, check_flag, check_names, check_size
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import inner_width
from keras_transformer.languages.directions import Directions
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.tensor_file import Deferred, open_tensors
from keras_transformer.models.trained_on import known_length, with_trusted_length
from keras_transformer.text.tokenizer import Tokenizer, load_tokenizer

STOCK_ATTENTION = "keras_transformer>MultiHeadAttention"

Shapes: TypeAlias = Iterator[tuple[str, tuple[int, ...]]]

_IN_ATTENTION = re.compile(r"\.(self|cross)_attention\.")
# Only the types are checked here. Each engine checks the ranges that it supports.
_SEARCH_CHECKS: dict[str, Callable[[str, object], None]] = {
    "beam_size": check_size,
    "length_penalty": partial(check_amount, zero=True),
    "split": check_flag,
    "protect": check_flag,
    "trusted_length": check_size,
}


Weights: TypeAlias = Mapping[str, np.ndarray | Deferred]


@dataclass(frozen=True)
class ModelInfo:
    """Everything that a model folder holds but the weights."""

    config: TransformerConfig
    attention: str  # the name under which its class is registered with Keras
    tokenizer: Tokenizer
    target_tokenizer: Tokenizer  # the same object if the vocabulary is shared
    search: Record  # the fields of `SearchDefaults`
    directions: Directions
    history: Record  # settings, data hashes, scores, parent

    @property
    def languages(self) -> tuple[str, str] | None:
        """The languages of the default direction."""
        return self.directions.languages

    @property
    def trusted_length(self) -> int:
        return known_length(self)

    @classmethod
    def parse(cls, manifest: Record, files: Mapping[str, bytes], folder: Path) -> "ModelInfo":
        """Parse a model's manifest, given the content of each file by its role."""
        artifacts.check_model_manifest(manifest, folder)
        try:
            check_names(manifest["config"], [one.name for one in fields(TransformerConfig)], "model setting")
            check_names(manifest["search"], _SEARCH_CHECKS, "search setting")
            for name, value in manifest["search"].items():
                _SEARCH_CHECKS[name](name, value)
            tokenizer = load_tokenizer(files["tokenizer"])
            info = cls(
                TransformerConfig(**manifest["config"]),
                manifest["attention"],
                tokenizer,
                load_tokenizer(files["target_tokenizer"]) if "target_tokenizer" in files else tokenizer,
                manifest["search"],
                Directions.from_record(manifest),
                manifest["history"],
            )
            info.check()
        except (KeyError, TypeError, ValueError, RuntimeError) as error:  # SentencePiece raises the last
            raise artifacts.damaged_manifest(folder, error) from None
        return info

    def check(self) -> None:
        """Refuse tokenizers or directions that do not fit the config."""
        config = self.config
        self.directions.check(config.vocab_size, config.output_size)
        for tokenizer, size in (
            (self.tokenizer, config.vocab_size),
            (self.target_tokenizer, config.output_size),
        ):
            if tokenizer.vocab_size > size:
                raise UserError(f"the tokenizer has {tokenizer.vocab_size} pieces, and the model only {size}")
            for name in ("pad_id", "bos_id", "eos_id"):
                special = getattr(config, name)
                if special < tokenizer.vocab_size and tokenizer.pieces[special]:
                    raise UserError(f"{name} is {special}, which the tokenizer uses for text")

    def serialize(self, weights: Weights) -> tuple[Record, dict[str, Content]]:
        """The manifest's settings, and the content of each file by its role."""
        settings = {
            **self.directions.as_record(),
            "config": self.config.as_record(),
            "attention": self.attention,
            "search": {name: value for name, value in self.search.items() if value is not None},
            "history": {"parent": None, **self.history},
        }
        files: dict[str, Content] = {"weights": WeightsFile(weights), "tokenizer": self.tokenizer.serialized}
        if self.target_tokenizer != self.tokenizer:
            files["target_tokenizer"] = self.target_tokenizer.serialized
        return settings, files


def open_folder(folder: Path) -> tuple[ModelInfo, Weights]:
    """The folder's content, checked so that any engine can build the model. Weights are read on use."""
    manifest, files = artifacts.read_model(folder, open_tensors)
    info = ModelInfo.parse(manifest, files, folder)
    try:
        check_shapes(info.config, files["weights"], stock_attention=info.attention == STOCK_ATTENTION)
    except UserError as error:
        raise artifacts.damaged_manifest(folder, error) from None
    return with_trusted_length(info, folder), files["weights"]


def read_folder(folder: Path) -> tuple[ModelInfo, Arrays]:
    info, weights = open_folder(folder)
    return info, {name: np.asarray(one) for name, one in weights.items()}


def check_shapes(config: TransformerConfig, weights: Weights, stock_attention: bool = True) -> None:
    """Refuse weights that do not fit the config. Those inside a user's attention class are not checked."""
    unused = {name for name in weights if stock_attention or not _IN_ATTENTION.search(name)}
    for name, shape in weight_shapes(config):
        if not stock_attention and _IN_ATTENTION.search(name):
            continue
        if name not in weights or weights[name].shape != shape:
            found = f"have {weights[name].shape}" if name in weights else "lack it"
            raise UserError(
                f"The weights do not fit the model: it needs {name} of shape {shape}, and they {found}."
            )
        unused.remove(name)
    if unused:
        raise UserError(f"The weights do not fit the model: it has no {min(unused)}.")


def weight_shapes(config: TransformerConfig) -> Shapes:
    """Each weight's name, as in `named_weights`, and its shape.

    This builds no model, because a damaged config could make one huge.
    """
    yield "embedding.table", (config.vocab_size, config.d_model)
    if config.target_vocab_size:
        yield "target_embedding.table", (config.output_size, config.d_model)
    if not config.tie_embeddings:
        yield "output_layer.table", (config.output_size, config.d_model)
    if config.output_bias:
        yield "output_bias", (config.output_size,)
    if config.positions == "learned":
        for side in ("source", "target"):
            yield f"{side}_positions.table", (config.max_positions, config.d_model)
    if config.embedding_norm:
        for side in ("source", "target"):
            yield from _norm(config, f"{side}_norm")
    yield from _stack(config, "encoder", config.num_layers, ["self_attention"])
    depth = config.num_decoder_layers or config.num_layers
    yield from _stack(config, "decoder", depth, ["self_attention", "cross_attention"])


def _stack(config: TransformerConfig, name: str, depth: int, attentions: list[str]) -> Shapes:
    if config.positions == "relative":
        yield f"{name}.relative_bias.table", (config.relative_buckets, config.num_heads)
    for index in range(depth):
        layer = f"{name}.layers.{index}"
        for attention in attentions:
            yield from _attention(config, f"{layer}.{attention}")
        yield from _feed_forward(config, f"{layer}.feed_forward")
        if config.norm != "absent":
            for part in (*attentions, "feed_forward"):
                yield from _norm(config, f"{layer}.{part}_residual.norm")
    if config.norm == "pre":
        yield from _norm(config, f"{name}.final_norm")


def _attention(config: TransformerConfig, name: str) -> Shapes:
    d_k, d_v = config.head_widths(config.d_model)
    heads, groups = config.num_heads, config.num_key_value_heads or config.num_heads
    yield from _dense(config, f"{name}.query_dense", config.d_model, heads * d_k)
    yield from _dense(config, f"{name}.key_dense", config.d_model, groups * d_k)
    yield from _dense(config, f"{name}.value_dense", config.d_model, groups * d_v)
    yield from _dense(config, f"{name}.output_dense", heads * d_v, config.d_model)


def _feed_forward(config: TransformerConfig, name: str) -> Shapes:
    width = inner_width(config.d_ff, config.activation)
    yield from _dense(config, f"{name}.inner", config.d_model, config.d_ff)
    if config.gated:
        yield from _dense(config, f"{name}.gate", config.d_model, width)
    yield from _dense(config, f"{name}.outer", width, config.d_model)


def _dense(config: TransformerConfig, name: str, inputs: int, outputs: int) -> Shapes:
    yield f"{name}.kernel", (inputs, outputs)
    if config.use_bias:
        yield f"{name}.bias", (outputs,)


def _norm(config: TransformerConfig, name: str) -> Shapes:
    yield f"{name}.gamma", (config.d_model,)
    if not config.rms_norm:
        yield f"{name}.beta", (config.d_model,)


@dataclass(frozen=True)
class WeightsFile:
    """A safetensors file, a tensor at a time. `safetensors.numpy.save` would copy all weights twice."""

    weights: Weights

    def __iter__(self) -> Iterator[bytes | memoryview]:
        if any(weight.dtype != "float32" for weight in self.weights.values()):
            arrays = {name: np.asarray(one, order="C") for name, one in self.weights.items()}
            yield safetensors.numpy.save(arrays)
            return
        entries, end = {}, 0
        for name in sorted(self.weights):
            shape = self.weights[name].shape
            start, end = end, end + 4 * math.prod(shape)
            entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": (start, end)}
        header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
        header += b" " * (-len(header) % 8)
        yield len(header).to_bytes(8, "little") + header
        for name in entries:
            yield np.ascontiguousarray(self.weights[name], "<f4").reshape(-1).data
