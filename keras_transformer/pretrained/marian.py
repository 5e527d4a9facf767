"""OPUS-MT (Tiedemann and Thottingal 2020): the paper's architecture as Marian trains it."""

import math
import warnings
from typing import Any

import numpy as np

from keras_transformer.errors import Adapted, UserError
from keras_transformer.formats.languages import known_tag
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.transformer import Transformer
from keras_transformer.pretrained.mapping import load_transformer, take_tied
from keras_transformer.pretrained.published import PublishedModel
from keras_transformer.store import Bundle
from keras_transformer.text.directions import Directions
from keras_transformer.text.tokenizer import PublishedTokenizer

_LAYER = r"(\w+\.layers\.\d+)"  # as in encoder.layers.0
_LAYER_NAMES = {
    rf"{_LAYER}\.self_attention\.(q|k|v|out)[a-z]+_dense": r"model.\1.self_attn.\2_proj",
    rf"{_LAYER}\.self_attention_residual\.norm": r"model.\1.self_attn_layer_norm",
    rf"{_LAYER}\.cross_attention\.(q|k|v|out)[a-z]+_dense": r"model.\1.encoder_attn.\2_proj",
    rf"{_LAYER}\.cross_attention_residual\.norm": r"model.\1.encoder_attn_layer_norm",
    rf"{_LAYER}\.feed_forward\.inner": r"model.\1.fc1",
    rf"{_LAYER}\.feed_forward\.outer": r"model.\1.fc2",
    rf"{_LAYER}\.feed_forward_residual\.norm": r"model.\1.final_layer_norm",
}
_ACTIVATIONS = {"relu": "relu", "swish": "swish", "silu": "swish", "gelu": "gelu"}
_MOST_UNKNOWN = 0.005  # the share of running text; a sound vocabulary misses a tenth of that


def read_marian(published: PublishedModel) -> Bundle:
    config = _config(published)
    model = _model(published, config)
    settings = published.optional_json("tokenizer_config.json")
    target_vocabulary = "target_vocab.json" if settings.get("separate_vocabs") else "vocab.json"
    source = _tokenizer(published, "source.spm", "vocab.json", config.vocab_size, config)
    target = _tokenizer(published, "target.spm", target_vocabulary, config.output_size, config)
    beams = {**published.config, **published.optional_json("generation_config.json")}.get("num_beams")
    search = {"beam_size": beams if beams in range(1, 17) else 4, "length_penalty": 1.0}
    tags = [known_tag(str(settings.get(side))) for side in ("source_lang", "target_lang")]
    languages = (tags[0], tags[1]) if tags[0] and tags[1] else None
    return Bundle(model, source, target, search, Directions(languages))


def _config(published: PublishedModel) -> TransformerConfig:
    theirs = published.config
    for name in ("normalize_before", "normalize_embedding", "add_final_layer_norm"):
        published.supported(name, False)
    published.supported("scale_embedding", False, [True])
    for name in ("static_position_embeddings", "tie_word_embeddings"):
        published.supported(name, True)
    d_ff, heads = published.required("encoder_ffn_dim"), published.required("encoder_attention_heads")
    shared, size = theirs.get("share_encoder_decoder_embeddings", True), published.required("vocab_size")
    return TransformerConfig(
        vocab_size=size,
        target_vocab_size=None if shared else theirs.get("decoder_vocab_size") or size,
        num_layers=published.required("encoder_layers"),
        num_decoder_layers=published.required("decoder_layers"),
        d_model=published.required("d_model"),
        d_ff=published.supported("decoder_ffn_dim", d_ff),
        num_heads=published.supported("decoder_attention_heads", heads),
        activation=_ACTIVATIONS[published.supported("activation_function", "gelu", _ACTIVATIONS)],
        dropout=theirs.get("dropout", 0.1),
        attention_dropout=theirs.get("attention_dropout", 0.0),
        activation_dropout=theirs.get("activation_dropout", 0.0),
        norm_epsilon=1e-5,
        positions="sines_then_cosines",
        output_bias=True,
        pad_id=published.required("pad_token_id"),
        bos_id=published.required("decoder_start_token_id"),
        eos_id=theirs.get("eos_token_id", 0),
    )


def _model(published: PublishedModel, config: TransformerConfig) -> Transformer:
    tensors = published.tensors()
    encoder, decoder = ["model.encoder.embed_tokens.weight"], ["model.decoder.embed_tokens.weight"]
    ready = {"output_bias": tensors.take("final_logits_bias").reshape(-1)}
    if config.target_vocab_size:
        ready["embedding.table"] = take_tied(tensors, encoder)
        ready["target_embedding.table"] = take_tied(tensors, [*decoder, "lm_head.weight"])
    else:
        names = ["model.shared.weight", *encoder, *decoder, "lm_head.weight"]
        ready["embedding.table"] = take_tied(tensors, names)
    # Some files hold the position table, which we compute. It is read only to check that the two agree.
    stored = {name: tensors.take(name) for name in tensors.names() if "embed_positions" in name}
    model = load_transformer(config, tensors, _LAYER_NAMES, ready)
    for name, table in stored.items():
        ours = np.asarray(model.source_positions(np.zeros((1, len(table), config.d_model), "float32")))[0]
        # The tolerance is for tables that were rounded to half precision.
        if table.shape != ours.shape or not np.allclose(table, ours, atol=5e-3):
            raise UserError(f"The tensor {name} of {published.name} does not hold Marian's sinusoids.")
    return model


def _tokenizer(
    published: PublishedModel, model_file: str, vocabulary_file: str, size: int, config: TransformerConfig
) -> PublishedTokenizer:
    content, pieces = published.sentencepiece_model(model_file)
    ids = published.json(vocabulary_file)
    if "<unk>" not in ids or not all(type(index) is int and 0 <= index < size for index in ids.values()):
        raise UserError(
            f"The {vocabulary_file} of {published.name} does not fit its model: it must hold <unk>, "
            f"and ids from 0 to {size - 1}."
        )
    spelled = {index: piece for piece, index in ids.items()}
    marks = [config.pad_id, config.bos_id, config.eos_id, *([ids["<s>"]] if "<s>" in ids else [])]
    marks += [index for index in range(size) if index not in spelled]
    _check_coverage(pieces, ids, f"The {vocabulary_file} of {published.name}", model_file)
    vocabulary = [spelled.get(index, f"<unused {index}>") for index in range(size)]
    return PublishedTokenizer.of(content, vocabulary, ids["<unk>"], marks)


def _check_coverage(pieces: Any, ids: dict[str, int], title: str, model_file: str) -> None:
    """Warn if `ids` lacks pieces that the SentencePiece model often produces.

    A piece's score is its log-probability, which gives the share of text that would become unknown.
    """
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
