"""A numbered CTranslate2 version, compared with its source before it is written."""

import json
import random
import re
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_transformer import artifacts
from keras_transformer.errors import UserError
from keras_transformer.export.versions import NewVersion
from keras_transformer.hyperparameters import GELU_TANH
from keras_transformer.inference.options import MAX_OUTPUT_PIECES
from keras_transformer.languages.directions import Directions, TaskPrompt
from keras_transformer.layers.attention import MultiHeadAttention
from keras_transformer.models import store
from keras_transformer.progress import logger
from keras_transformer.text.tokenizer import (
    LANGUAGE_TOKEN,
    BytePairTokenizer,
    PublishedTokenizer,
    Tokenizer,
    sample_texts,
)

# The largest mean difference in a piece's log-probability. A misplaced tensor gives more than 1.
TOLERANCES = {"float32": 0.001, "int8": 0.25}

_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", GELU_TANH: "GELUTanh", "swish": "SWISH", "silu": "SWISH"}
_DIRECTIONS = "directions.json"
_FORBIDDEN = -1e4
_LONGEST = 24  # The most subwords in a sample's translation.


def export_ctranslate2(
    bundle: store.Bundle, base_path: Path, precision: str, change_directions: bool = False
) -> Path:
    if not find_spec("ctranslate2"):
        raise UserError("--format ctranslate2 needs that library: pip install ctranslate2")
    config = bundle.model.config
    # CTranslate2 stores no list of pieces to suppress, so the output layer does it.
    never = bundle.target_tokenizer.never_written(config.output_size)
    never[config.eos_id] = False
    bias = np.where(never, _FORBIDDEN, 0).astype("float32")
    spec = _describe(bundle, bias)
    spec.optimize(quantization=None if precision == "float32" else precision)
    prompts = _prompts(bundle.directions)
    requests = {name: _request(bundle, prompt) for name, prompt in prompts.items()}
    new = NewVersion(base_path, artifacts.Kind.CTRANSLATE2, bundle.directions, change_directions)
    with new.writing() as (scratch, version):
        scratch.mkdir()
        spec.save(str(scratch))
        _write_tokenizer(bundle.tokenizer, scratch / "source")
        _write_tokenizer(bundle.target_tokenizer, scratch / "target")
        (scratch / _DIRECTIONS).write_text(f"{{\n{_by_line(requests)}\n}}\n", "utf-8")
        (scratch / artifacts.MANIFEST).write_bytes(
            artifacts.to_json(store.export_manifest(bundle, quantization=precision))
        )
        difference = _difference(bundle, scratch, bias, list(prompts.values()))
        found = f"A piece's log-probability differs from the source model's by {difference:.2g} on average"
        if not difference <= TOLERANCES[precision]:
            raise UserError(f"{found}, more than {TOLERANCES[precision]}, so nothing was written.")
    logger.info(f"{found} over sample texts.")
    if bundle.directions.has_choice or any(requests["default"].values()):
        example = dict([max(requests.items(), key=lambda item: any(item[1].values()))])
        logger.info(
            f"{version / _DIRECTIONS} says what to put before a text in each direction:\n{_by_line(example)}"
        )
    return version


def _write_tokenizer(tokenizer: Tokenizer, stem: Path) -> None:
    """Write the files that the tokenizer's own library reads."""
    if isinstance(tokenizer, BytePairTokenizer):
        ids = {piece: index for index, piece in enumerate(tokenizer.piece_names)}
        stem.with_suffix(".vocab.json").write_bytes(json.dumps(ids).encode())
        lines = ["#version: 0.2", *map(" ".join, tokenizer.merges), ""]
        stem.with_suffix(".merges.txt").write_bytes("\n".join(lines).encode())
    else:
        stem.with_suffix(".spm").write_bytes(tokenizer.sentencepiece_model)


def _prompts(directions: Directions) -> dict[str, TaskPrompt]:
    """Each prompt, under "default" and under names such as "en:de"."""
    prompts = {"default": directions.default.prompt}
    if directions.languages:
        prompts[":".join(directions.languages)] = directions.default.prompt
    for group in directions.groups:
        for source, target in product(group.sources, group.targets):
            if (prompt := group.prompt(source, target)) is not None:
                prompts.setdefault(f"{source}:{target}", prompt)
    return prompts


def _request(bundle: store.Bundle, prompt: TaskPrompt) -> dict[str, Any]:
    """A prompt as CTranslate2's user gives it: pieces and text before the source, and a target prefix."""
    source, text = [bundle.tokenizer.piece_names[mark] for mark in prompt.source_ids([])], prompt.prefix
    if isinstance(bundle.tokenizer, PublishedTokenizer) and bundle.tokenizer.language_tokens:
        # OPUS-MT's SentencePiece model lacks these tokens, and would spell one out.
        source += re.findall(LANGUAGE_TOKEN, text)
        text = re.sub(LANGUAGE_TOKEN, "", text)
    target = [bundle.target_tokenizer.piece_names[mark] for mark in prompt.target_ids([])]
    return {"source_prefix": source, "text_prefix": text, "target_prefix": target}


def _by_line(requests: dict[str, Any]) -> str:
    """The inside of a JSON object."""
    return ",\n".join(f"  {json.dumps({name: request})[1:-1]}" for name, request in requests.items())


def _describe(bundle: store.Bundle, output_bias: np.ndarray) -> Any:
    """The model in CTranslate2's terms. `output_bias` is added to the model's own."""
    from ctranslate2 import specs

    model, config = bundle.model, bundle.model.config
    if model.attention_class is not MultiHeadAttention:
        raise UserError(f"CTranslate2 cannot run {model.attention_class.__name__}. Export a SavedModel.")
    d_k, d_v = config.head_widths(config.d_model)
    if d_k != d_v:
        raise UserError("CTranslate2 needs d_k = d_v. Export a SavedModel.")
    if config.window is not None or config.norm == "absent":
        raise UserError(
            "CTranslate2 cannot run a window or a model without normalisation. Export a SavedModel."
        )
    if config.num_key_value_heads not in (None, config.num_heads):
        raise UserError("A CTranslate2 export cannot have num_key_value_heads. Use ONNX.")
    if config.activation not in _ACTIVATIONS:
        raise UserError(f"A CTranslate2 export cannot have the activation {config.activation}. Use ONNX.")
    spec = specs.TransformerSpec.from_config(
        (len(model.encoder.layers), len(model.decoder.layers)),
        config.num_heads,
        pre_norm=config.norm == "pre",
        activation=specs.Activation[_ACTIVATIONS[config.activation]],
        layernorm_embedding=config.embedding_norm,
        ffn_glu=config.gated,
        relative_attention_bias=config.positions == "relative",
        rms_norm=config.rms_norm,
    )
    if config.positions == "rotary":  # `from_config` does not offer these.
        for layer in (*spec.encoder.layer, *spec.decoder.layer):
            layer.self_attention = specs.attention_spec.MultiHeadAttentionSpec(
                self_attention=True, rms_norm=config.rms_norm, rotary_dim=d_k, rotary_base=config.rotary_base
            )
    spec.encoder.embeddings[0].weight = _array(model.embedding.table)
    spec.decoder.embeddings.weight = _array(model.output_embedding.table)
    spec.decoder.projection.weight = _array(model.output_table)
    spec.decoder.projection.bias = output_bias + (_array(model.output_bias) if config.output_bias else 0)
    spec.encoder.scale_embeddings = spec.decoder.scale_embeddings = config.scale_embeddings
    if config.embedding_norm:
        _norm(spec.encoder.layernorm_embedding, model.source_norm)
        _norm(spec.decoder.layernorm_embedding, model.target_norm)
    _stack(spec.encoder, model.encoder)
    _stack(spec.decoder, model.decoder)
    if config.positions != "relative":
        zeros = np.zeros((1, config.position_limit or MAX_OUTPUT_PIECES + 1, config.d_model), "float32")
        spec.encoder.position_encodings.encodings = _array(model.source_positions(zeros))[0]
        spec.decoder.position_encodings.encodings = _array(model.target_positions(zeros))[0]

    target = _vocabulary(bundle.target_tokenizer, config.output_size)
    spec.register_source_vocabulary(_vocabulary(bundle.tokenizer, config.vocab_size))
    spec.register_target_vocabulary(target)
    spec.config.bos_token = spec.config.decoder_start_token = target[config.bos_id]
    spec.config.eos_token, spec.config.add_source_eos = target[config.eos_id], True
    spec.config.layer_norm_epsilon = config.norm_epsilon
    spec.validate()
    return spec


def _vocabulary(tokenizer: Tokenizer, size: int) -> list[str]:
    return [*tokenizer.piece_names, *(f"<unused {index}>" for index in range(tokenizer.vocab_size, size))]


def _stack(spec: Any, stack: Any) -> None:
    if stack.final_norm is not None:
        _norm(spec.layer_norm, stack.final_norm)
    for theirs, ours in zip(spec.layer, stack.layers, strict=True):
        _attention(theirs.self_attention, ours.self_attention, ours.self_attention_residual, fused=3)
        if stack.relative_bias is not None:
            theirs.self_attention.relative_attention_bias = _array(stack.relative_bias.table)
            theirs.self_attention.relative_attention_max_distance = np.int32(stack.relative_bias.max_distance)
        if hasattr(ours, "cross_attention"):
            _attention(theirs.attention, ours.cross_attention, ours.cross_attention_residual, fused=1)
        _norm(theirs.ffn.layer_norm, ours.feed_forward_residual.norm)
        _linear(theirs.ffn.linear_0, [ours.feed_forward.inner])
        _linear(theirs.ffn.linear_1, [ours.feed_forward.outer])
        if ours.feed_forward.gated:
            _linear(theirs.ffn.linear_0_noact, [ours.feed_forward.gate])


def _attention(spec: Any, layer: Any, residual: Any, fused: int) -> None:
    """The first `fused` of query, key and value are one matrix, and the rest another."""
    inputs = [layer.query_dense, layer.key_dense, layer.value_dense]
    groups = filter(None, [inputs[:fused], inputs[fused:], [layer.output_dense]])
    for linear, group in zip(spec.linear, groups, strict=True):
        _linear(linear, group)
    _norm(spec.layer_norm, residual.norm)
    # Its default is for heads of d_model / num_heads, and those of T5 1.1 are narrower or wider.
    spec.queries_scale = np.float32(layer.key_dim**-0.5)


def _linear(spec: Any, layers: list[Any]) -> None:
    spec.weight = np.ascontiguousarray(np.concatenate([_array(layer.kernel).T for layer in layers]))
    if layers[0].use_bias:
        spec.bias = np.concatenate([_array(layer.bias) for layer in layers])


def _norm(spec: Any, layer: Any) -> None:
    spec.gamma = _array(layer.gamma)
    if not layer.rms:
        spec.beta = _array(layer.beta)


def _array(tensor: Any) -> np.ndarray:
    return np.array(tensor, "float32")


def _difference(bundle: store.Bundle, folder: Path, bias: np.ndarray, prompts: list[TaskPrompt]) -> float:
    """CTranslate2 translates with some of `prompts`, and the source model scores what it wrote."""
    import ctranslate2

    config, texts = bundle.model.config, sample_texts(bundle.tokenizer)
    prompts = random.Random(0).choices(prompts, k=len(texts))
    encoded = bundle.tokenizer.encode(
        [prompt.prefix + text for prompt, text in zip(prompts, texts, strict=True)]
    )
    sources = [
        prompt.source_ids(ids)[: config.most_pieces(511)]
        for prompt, ids in zip(prompts, encoded, strict=True)
    ]
    engine = ctranslate2.Translator(str(folder))
    pieces = [[bundle.tokenizer.piece_names[index] for index in ids] for ids in sources]
    marks = [_request(bundle, prompt)["target_prefix"] for prompt in prompts]
    marked = len(marks[0])  # All directions have a mark, or none. It is given, so its score is left out.
    found = engine.translate_batch(
        pieces, marks if marked else None, beam_size=1, max_decoding_length=config.most_pieces(_LONGEST)
    )
    targets = [one.hypotheses[0] for one in found]
    theirs = np.concatenate([one.log_probs[marked:] for one in engine.score_batch(pieces, targets)])

    def padded(rows: list[list[int]]) -> np.ndarray:
        return keras.utils.pad_sequences(rows, padding="post", value=config.pad_id)

    vocabulary = _vocabulary(bundle.target_tokenizer, config.output_size)
    id_of = {piece: index for index, piece in enumerate(vocabulary)}
    wanted = padded([[*map(id_of.__getitem__, row), config.eos_id] for row in targets])
    shifted = np.pad(wanted[:, :-1], ((0, 0), (1, 0)), constant_values=config.bos_id)
    logits = bundle.model((padded([[*ids, config.eos_id] for ids in sources]), shifted))
    ours = np.take_along_axis(np.asarray(keras.ops.log_softmax(logits + bias)), wanted[..., None], axis=-1)
    return float(np.abs(ours[:, marked:, 0][wanted[:, marked:] != config.pad_id] - theirs).mean())
