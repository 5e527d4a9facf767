"""OPUS-MT (Tiedemann and Thottingal 2020): the paper's architecture as Marian trains it."""

import math
import warnings
from typing import Any

import numpy as np

from keras_transformer.errors import Adapted, UserError
from keras_transformer.formats.languages import known_tag
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.transformer import Transformer
from keras_transformer.pretrained.checkpoint import Checkpoint
from keras_transformer.pretrained.family import assemble, read_sentencepiece, required, supported, take_tied
from keras_transformer.store import Bundle
from keras_transformer.text.tokenizer import PublishedTokenizer

_RENAMES = {
    "^": "model.",
    "self_attention": "self_attn",
    "cross_attention": "encoder_attn",
    r"feed_forward_residual\.norm": "final_layer_norm",
    r"_residual\.norm": "_layer_norm",
    r"\.([qkv]|out)[a-z]+_dense": r".\1_proj",
    r"feed_forward\.inner": "fc1",
    r"feed_forward\.outer": "fc2",
    "(kernel|gamma)$": "weight",
    "beta$": "bias",
}
_ACTIVATIONS = {"relu": "relu", "swish": "swish", "silu": "swish", "gelu": "gelu"}
_ABSENT = ("normalize_before", "normalize_embedding", "add_final_layer_norm")
_MOST_UNKNOWN = 0.005  # of running text; sound checkpoints miss a tenth of that


def read_marian(checkpoint: Checkpoint) -> Bundle:
    config = _config(checkpoint)
    settings = checkpoint.optional_json("tokenizer_config.json")
    own = "target_vocab.json" if settings.get("separate_vocabs") else "vocab.json"
    source = _tokenizer(checkpoint, "source.spm", "vocab.json", config.vocab_size, config)
    target = _tokenizer(checkpoint, "target.spm", own, config.output_size, config)
    beams = {**checkpoint.config, **checkpoint.optional_json("generation_config.json")}.get("num_beams")
    search = {"beam_size": beams if beams in range(1, 17) else 4, "length_penalty": 1.0}
    tags = [known_tag(str(settings.get(side))) for side in ("source_lang", "target_lang")]
    languages = (tags[0], tags[1]) if tags[0] and tags[1] else None
    return Bundle(_model(checkpoint, config), source, target, search, languages)


def _config(checkpoint: Checkpoint) -> TransformerConfig:
    theirs = checkpoint.config
    for name in _ABSENT:
        supported(checkpoint, name, False, [False])
    for name in ("scale_embedding", "static_position_embeddings", "tie_word_embeddings"):
        supported(checkpoint, name, name != "scale_embedding", [True])
    d_ff, heads = required(checkpoint, "encoder_ffn_dim"), required(checkpoint, "encoder_attention_heads")
    shared, size = theirs.get("share_encoder_decoder_embeddings", True), required(checkpoint, "vocab_size")
    return TransformerConfig(
        vocab_size=size,
        target_vocab_size=None if shared else theirs.get("decoder_vocab_size") or size,
        num_layers=required(checkpoint, "encoder_layers"),
        num_decoder_layers=required(checkpoint, "decoder_layers"),
        d_model=required(checkpoint, "d_model"),
        d_ff=supported(checkpoint, "decoder_ffn_dim", d_ff, [d_ff]),
        num_heads=supported(checkpoint, "decoder_attention_heads", heads, [heads]),
        activation=_ACTIVATIONS[supported(checkpoint, "activation_function", "gelu", _ACTIVATIONS)],
        dropout=theirs.get("dropout", 0.1),
        attention_dropout=theirs.get("attention_dropout", 0.0),
        activation_dropout=theirs.get("activation_dropout", 0.0),
        norm_epsilon=1e-5,
        positions="sines_then_cosines",
        output_bias=True,
        pad_id=required(checkpoint, "pad_token_id"),
        bos_id=required(checkpoint, "decoder_start_token_id"),
        eos_id=theirs.get("eos_token_id", 0),
    )


def _model(checkpoint: Checkpoint, config: TransformerConfig) -> Transformer:
    tensors = checkpoint.tensors()
    encoder, decoder = ["model.encoder.embed_tokens.weight"], ["model.decoder.embed_tokens.weight"]
    ready = {"output_bias": tensors.take("final_logits_bias").reshape(-1)}
    if config.target_vocab_size:
        ready["embedding.table"] = take_tied(tensors, encoder)
        ready["target_embedding.table"] = take_tied(tensors, [*decoder, "lm_head.weight"])
    else:
        names = ["model.shared.weight", *encoder, *decoder, "lm_head.weight"]
        ready["embedding.table"] = take_tied(tensors, names)
    stored = {name: tensors.take(name) for name in tensors.names() if "embed_positions" in name}
    model = assemble(config, tensors, _RENAMES, ready)
    for name, table in stored.items():
        ours = np.asarray(model.source_positions(np.zeros((1, len(table), config.d_model), "float32")))[0]
        # They may have been rounded to half precision.
        if table.shape != ours.shape or not np.allclose(table, ours, atol=5e-3):
            raise UserError(f"The tensor {name} of {checkpoint.name} does not hold Marian's sinusoids.")
    return model


def _tokenizer(
    checkpoint: Checkpoint, model_file: str, vocabulary_file: str, size: int, config: TransformerConfig
) -> PublishedTokenizer:
    content, pieces = read_sentencepiece(checkpoint, model_file)
    ids = checkpoint.json(vocabulary_file)
    if "<unk>" not in ids or not all(type(index) is int and 0 <= index < size for index in ids.values()):
        raise UserError(
            f"The {vocabulary_file} of {checkpoint.name} does not fit its model: it must hold <unk>, "
            f"and ids from 0 to {size - 1}."
        )
    spelled = {index: piece for piece, index in ids.items()}
    marks = [config.pad_id, config.bos_id, config.eos_id, *([ids["<s>"]] if "<s>" in ids else [])]
    marks += [index for index in range(size) if index not in spelled]
    _check_coverage(pieces, ids, f"The {vocabulary_file} of {checkpoint.name}", model_file)
    vocabulary = [spelled.get(index, f"<unused {index}>") for index in range(size)]
    return PublishedTokenizer.of(content, vocabulary, ids["<unk>"], marks)


def _check_coverage(pieces: Any, ids: dict[str, int], title: str, model_file: str) -> None:
    """A piece's score is its log-probability, so this estimates the share of text that becomes unknown."""
    real = [i for i in range(len(pieces)) if not (pieces.is_control(i) or pieces.is_unknown(i))]
    missing = [index for index in real if pieces.id_to_piece(index) not in ids]
    lost, whole = (sum(math.exp(pieces.get_score(index)) for index in some) for some in (missing, real))
    if lost > _MOST_UNKNOWN * whole:
        warnings.warn(
            f"{title} lacks {len(missing):,} pieces of its {model_file}, about {lost / whole:.0%} of running "
            "text. The checkpoint is faulty as published, and may translate badly: run `evaluate` on it.",
            Adapted,
            stacklevel=2,
        )
