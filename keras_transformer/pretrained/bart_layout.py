"""What OPUS-MT, BART and M2M-100 share: `transformers` gives them the same settings and names for tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import GELU_TANH, sinusoid_table, sinusoids_of
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.stored import Deferred, weight_shapes
from keras_transformer.pretrained.published import PublishedModel
from keras_transformer.pretrained.tensors import Tensors, TensorSource, map_weights, tied_name
from keras_transformer.text.tokenizer import PublishedTokenizer

OUTPUT_BIAS = "final_logits_bias"

_LAYER = r"(\w+\.layers\.\d+)"  # as in encoder.layers.0
_LAYER_NAMES = {
    rf"{_LAYER}\.self_attention\.(q|k|v|out)[a-z]+_dense": r"\1.self_attn.\2_proj",
    rf"{_LAYER}\.self_attention_residual\.norm": r"\1.self_attn_layer_norm",
    rf"{_LAYER}\.cross_attention\.(q|k|v|out)[a-z]+_dense": r"\1.encoder_attn.\2_proj",
    rf"{_LAYER}\.cross_attention_residual\.norm": r"\1.encoder_attn_layer_norm",
    rf"{_LAYER}\.feed_forward\.inner": r"\1.fc1",
    rf"{_LAYER}\.feed_forward\.outer": r"\1.fc2",
    rf"{_LAYER}\.feed_forward_residual\.norm": r"\1.final_layer_norm",
    r"(\w+)\.final_norm": r"\1.layer_norm",
    "source_norm": "encoder.layernorm_embedding",
    "target_norm": "decoder.layernorm_embedding",
    "source_positions": "encoder.embed_positions",
    "target_positions": "decoder.embed_positions",
}
_ACTIVATIONS = {"relu": "relu", "swish": "swish", "silu": "swish", "gelu": "gelu"}
_ACTIVATIONS |= {"gelu_new": GELU_TANH, "gelu_pytorch_tanh": GELU_TANH}


def read_config(published: PublishedModel, usual_activation: str, **family: Any) -> TransformerConfig:
    """The sizes and rates of config.json, with the `family`'s other fields."""
    theirs = published.config
    published.supported("tie_word_embeddings", True)
    d_ff, heads = published.required("encoder_ffn_dim"), published.required("encoder_attention_heads")
    return TransformerConfig(
        vocab_size=published.required("vocab_size"),
        num_layers=published.required("encoder_layers"),
        num_decoder_layers=published.required("decoder_layers"),
        d_model=published.required("d_model"),
        d_ff=published.supported("decoder_ffn_dim", d_ff),
        num_heads=published.supported("decoder_attention_heads", heads),
        activation=_ACTIVATIONS[published.supported("activation_function", usual_activation, _ACTIVATIONS)],
        dropout=theirs.get("dropout", 0.1),
        attention_dropout=theirs.get("attention_dropout", 0.0),
        activation_dropout=theirs.get("activation_dropout", 0.0),
        norm_epsilon=1e-5,
        **family,
    )


def read_weights(tensors: Tensors, config: TransformerConfig) -> dict[str, Deferred]:
    # A checkpoint that was saved without its output layer, as bart-base was, lacks this prefix.
    root = "model." if any(name.startswith("model.") for name in tensors.names()) else ""
    encoder, decoder = (f"{root}{stack}.embed_tokens.weight" for stack in ("encoder", "decoder"))
    special = {
        "output_bias": TensorSource(OUTPUT_BIAS, np.ravel),
        r"\w+_positions\.table": TensorSource("", lambda table: table[2:]),  # fairseq counts positions from 2
    }
    if config.target_vocab_size:
        special["embedding.table"] = TensorSource(encoder)
        special["target_embedding.table"] = TensorSource(tied_name(tensors, [decoder, "lm_head.weight"]))
    else:
        names = [f"{root}shared.weight", encoder, decoder, "lm_head.weight"]
        special["embedding.table"] = TensorSource(tied_name(tensors, names))
    tensors.ignore(r"(model\.)?(en|de)coder\.version", r".*\._float_tensor")  # fairseq's bookkeeping
    if config.positions != "learned":
        _check_sinusoids(tensors, config)
    layer_names = {ours: root + theirs for ours, theirs in _LAYER_NAMES.items()}
    return map_weights(weight_shapes(config), tensors, layer_names, special)


def _check_sinusoids(tensors: Tensors, config: TransformerConfig) -> None:
    """Some files hold the position table, which we compute. It is read only to check that the two agree."""
    for name in (name for name in tensors.names() if "embed_positions.weight" in name):
        table = np.atleast_1d(tensors.take(name))
        if table.shape[1:] == (config.d_model,):
            table = table[sinusoids_of(config.positions, config.d_model)[2] :]
            # The tolerance is for tables that were rounded to half precision.
            if np.allclose(table, sinusoid_table(config.positions, config.d_model, len(table)), atol=5e-3):
                continue
        raise UserError(f"The tensor {name} of {tensors.origin} does not hold this family's sinusoids.")


def beam_size(published: PublishedModel) -> int:
    beams = published.generation.get("num_beams")
    return beams if type(beams) is int and 1 <= beams <= 16 else 4


def read_vocabulary(published: PublishedModel, name: str, size: int) -> dict[str, int]:
    """The id of each piece, from a file such as vocab.json."""
    ids = published.json(name)
    if "<unk>" not in ids or not all(type(index) is int and 0 <= index < size for index in ids.values()):
        raise UserError(
            f"The {name} of {published.name} does not fit its model: it must hold <unk>, "
            f"and ids from 0 to {size - 1}."
        )
    return ids


def numbered_tokenizer(
    content: bytes, ids: dict[str, int], size: int, config: TransformerConfig, silent: Sequence[int] = ()
) -> PublishedTokenizer:
    """A SentencePiece model whose pieces have these `ids`. `silent` ids and unused ones decode to nothing."""
    spelled = {index: piece for piece, index in ids.items()}
    marks = [config.pad_id, config.bos_id, config.eos_id, *([ids["<s>"]] if "<s>" in ids else []), *silent]
    marks += [index for index in range(size) if index not in spelled]
    vocabulary = [spelled.get(index, f"<unused {index}>") for index in range(size)]
    return PublishedTokenizer.of(content, vocabulary, ids["<unk>"], marks)
