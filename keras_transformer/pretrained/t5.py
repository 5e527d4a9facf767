"""T5 (Raffel et al. 2020): pre-norm with RMS normalisation, relative positions, no biases.

T5 1.1, FLAN-T5, mT5 and MADLAD-400 gate the feed-forward network, and have an output layer of their own.
"""

import re
from dataclasses import replace

import numpy as np

from keras_transformer.hyperparameters import GELU_TANH
from keras_transformer.languages.directions import Group, TaskPrompt
from keras_transformer.languages.tags import Languages, named_language
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.stored import weight_shapes
from keras_transformer.models.tensor_file import Deferred
from keras_transformer.pretrained.languages import language_names
from keras_transformer.pretrained.published import Imported, PublishedModel
from keras_transformer.pretrained.tensors import TensorSource, map_weights, tied_name
from keras_transformer.text.tokenizer import PublishedTokenizer

# T5 calls a layer a block, and numbers the sub-layers in it.
_LAYER = r"(\w+)\.layers\.(\d+)"
_LAYER_NAMES = {
    rf"{_LAYER}\.self_attention\.([qkvo])[a-z]+_dense": r"\1.block.\2.layer.0.SelfAttention.\3",
    rf"{_LAYER}\.self_attention_residual\.norm": r"\1.block.\2.layer.0.layer_norm",
    rf"{_LAYER}\.cross_attention\.([qkvo])[a-z]+_dense": r"\1.block.\2.layer.1.EncDecAttention.\3",
    rf"{_LAYER}\.cross_attention_residual\.norm": r"\1.block.\2.layer.1.layer_norm",
    r"(\w+)\.final_norm": r"\1.final_layer_norm",
    r"(\w+)\.relative_bias": r"\1.block.0.layer.0.SelfAttention.relative_attention_bias",
}
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_new": GELU_TANH, "silu": "swish", "swish": "swish"}
_EMBEDDINGS = ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
_OUTPUT = "lm_head.weight"
# MADLAD-400 has such pieces for scripts, regions and tasks too.
_TARGET_PIECE = re.compile(r"<2([a-z]{2,3}(?:_[A-Z][a-z]{3})?(?:_[A-Z]{2})?)>")
# Every size of FLAN-T5 knows these tasks, although not every config.json lists them.
_FLAN_T5 = re.compile(r"flan-t5-(small|base|large|xl|xxl)$")
_FLAN_PREFIXES = [f"translate English to {name}:" for name in ("German", "French", "Romanian")]


def read_t5(published: PublishedModel) -> Imported:
    config = _config(published)
    content, pieces = published.sentencepiece_model("spiece.model")
    vocabulary = [pieces.id_to_piece(index) for index in range(len(pieces))]
    marks = [index for index in range(len(pieces)) if pieces.is_control(index)]
    tokenizer = PublishedTokenizer.of(content, vocabulary, pieces.unk_id(), marks)
    config, weights = _weights(published, config)
    if codes := [found[1] for found in map(_TARGET_PIECE.fullmatch, vocabulary) if found]:
        # Use a prefix and not an id, because the model learned this token after the space that begins a text.
        targets = {name: TaskPrompt(f"<2{code}> ") for code, name in language_names(codes).items()}
        family, group = "MADLAD-400", Group(dict.fromkeys(targets, TaskPrompt()), targets)
        return Imported(family, config, weights, tokenizer, tokenizer, group=group)
    family = "mT5" if published.config["model_type"] == "mt5" else "T5"
    return Imported(family, config, weights, tokenizer, tokenizer, group=_tasks(published))


def languages_in(prefix: str) -> Languages | None:
    """The languages that one of T5's translation prefixes names."""
    task = re.match(r"translate (\w+) to (\w+):", prefix)
    source, target = map(named_language, task.groups()) if task else (None, None)
    return (source, target) if source and target else None


def _tasks(published: PublishedModel) -> Group | None:
    """The translations from English among the tasks of config.json."""
    tasks = published.config.get("task_specific_params")
    described = tasks.values() if isinstance(tasks, dict) else ()
    prefixes = [str(task.get("prefix")) for task in described if isinstance(task, dict)]
    if not prefixes and _FLAN_T5.search(published.name):
        prefixes = _FLAN_PREFIXES
    found = {pair: prefix for prefix in prefixes if (pair := languages_in(prefix))}
    targets = {
        pair[1]: TaskPrompt(f"{prefix.rstrip()} ") for pair, prefix in found.items() if pair[0] == "en"
    }
    return Group({"en": TaskPrompt()}, targets) if targets else None


def _config(published: PublishedModel) -> TransformerConfig:
    theirs, start = published.config, published.config.get("decoder_start_token_id")
    usual = "gated-gelu" if theirs["model_type"] == "mt5" else "relu"
    kinds = [gate + name for gate in ("", "gated-") for name in _ACTIVATIONS]
    kind = published.supported("feed_forward_proj", usual, kinds)
    named = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    dropout, pad_id = theirs.get("dropout_rate", 0.1), theirs.get("pad_token_id", 0)
    return TransformerConfig(
        **{name: published.required(name) for name in ("vocab_size", "num_layers", "d_model", "d_ff")},
        num_decoder_layers=theirs.get("num_decoder_layers"),
        num_heads=published.required("num_heads"),
        d_k=published.required("d_kv"),
        d_v=theirs["d_kv"],
        dropout=dropout,
        attention_dropout=dropout,
        activation_dropout=dropout,
        activation=_ACTIVATIONS[published.supported("dense_act_fn", named, _ACTIVATIONS)],
        gated=kind.startswith("gated-"),
        norm="pre",
        rms_norm=True,
        norm_epsilon=theirs.get("layer_norm_epsilon", 1e-6),
        use_bias=False,
        positions="relative",
        relative_buckets=theirs.get("relative_attention_num_buckets", 32),
        max_distance=theirs.get("relative_attention_max_distance", 128),
        pad_id=pad_id,
        bos_id=pad_id if start is None else start,
        eos_id=theirs.get("eos_token_id", 1),
    )


def _scales_output(published: PublishedModel) -> bool:
    """Whether the decoder's output is divided by sqrt(d_model), as only the first T5's is.

    Until version 5, `transformers` did so where the output layer was tied. Since then it calls every one
    tied, has a setting for this in T5, and never scales in mT5.
    """
    theirs = published.config
    if theirs["model_type"] == "mt5":
        is_old = str(theirs.get("transformers_version")).startswith(("3.", "4."))
        return is_old and theirs.get("tie_word_embeddings") is True
    return published.supported(
        "scale_decoder_outputs", theirs.get("tie_word_embeddings") is not False, [True, False]
    )


def _weights(
    published: PublishedModel, config: TransformerConfig
) -> tuple[TransformerConfig, dict[str, Deferred]]:
    """T5 scales neither its embeddings nor its attention scores. The paper's factors are folded in."""
    tensors, scaled = published.tensors(), _scales_output(published)
    # The first T5 checkpoints hold this table, which T5 itself never reads.
    tensors.ignore(r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight")
    table = tied_name(tensors, [*_EMBEDDINGS, _OUTPUT] if scaled else _EMBEDDINGS)
    if not scaled:
        has_output = _OUTPUT in tensors or published.config.get("tie_word_embeddings") is False
        tied = not has_output or tensors.are_equal(_OUTPUT, table)
        # One matrix cannot have the factor as the embedding and lack it as the output layer.
        config = replace(config, tie_embeddings=tied, scale_embeddings=not tied)
    embedding_factor = np.float32(config.d_model**-0.5 if config.scale_embeddings else 1)
    query_factor = np.float32(config.head_widths(config.d_model)[0] ** 0.5)
    special = {
        "embedding.table": TensorSource(table, lambda array: array * embedding_factor),
        "output_layer.table": TensorSource(_OUTPUT),
        r".*query_dense\.kernel": TensorSource("", lambda array: array * query_factor),
    }
    layer_names = dict(_LAYER_NAMES)
    parts = {"inner": "wi_0" if config.gated else "wi", "gate": "wi_1", "outer": "wo"}
    for stack, place in (("encoder", 1), ("decoder", 2)):
        ours, theirs = rf"{stack}\.layers\.(\d+)\.feed_forward", rf"{stack}.block.\1.layer.{place}"
        layer_names[rf"{ours}_residual\.norm"] = f"{theirs}.layer_norm"
        layer_names |= {rf"{ours}\.{part}": f"{theirs}.DenseReluDense.{name}" for part, name in parts.items()}
    return config, map_weights(weight_shapes(config), tensors, layer_names, special)
