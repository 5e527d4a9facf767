"""Hugging Face's BERT checkpoints as our settings and weights."""

import re
import warnings
from os import PathLike
from typing import Any

import numpy as np

from keras_transformer.bert.model import Bert
from keras_transformer.bert.published_vocabulary import read_tokenizer
from keras_transformer.errors import Adapted, UserError
from keras_transformer.models.weights import named_weights
from keras_transformer.pretrained.checkpoint import Checkpoint
from keras_transformer.pretrained.tensors import Tensors

_SETTINGS = {
    "vocab_size": "vocab_size",
    "num_hidden_layers": "num_layers",
    "hidden_size": "d_model",
    "intermediate_size": "d_ff",
    "num_attention_heads": "num_heads",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "layer_norm_eps": "norm_epsilon",
    "max_position_embeddings": "max_positions",
    "type_vocab_size": "num_segments",
}
_ONLY = {"model_type": "bert", "position_embedding_type": "absolute", "is_decoder": False}

_LAYER = r"encoder\.layers\.(\d+)"
# Our layers' paths, and theirs. Only a checkpoint with a head has the prefix `bert.`.
_PLACES = {
    "embedding": "bert.embeddings.word_embeddings",
    "segments": "bert.embeddings.token_type_embeddings",
    "positions": "bert.embeddings.position_embeddings",
    "norm": "bert.embeddings.LayerNorm",
    rf"{_LAYER}\.self_attention\.(query|key|value)_dense": r"bert.encoder.layer.\1.attention.self.\2",
    rf"{_LAYER}\.self_attention\.output_dense": r"bert.encoder.layer.\1.attention.output.dense",
    rf"{_LAYER}\.self_attention_residual\.norm": r"bert.encoder.layer.\1.attention.output.LayerNorm",
    rf"{_LAYER}\.feed_forward\.inner": r"bert.encoder.layer.\1.intermediate.dense",
    rf"{_LAYER}\.feed_forward\.outer": r"bert.encoder.layer.\1.output.dense",
    rf"{_LAYER}\.feed_forward_residual\.norm": r"bert.encoder.layer.\1.output.LayerNorm",
    "pooler": "bert.pooler.dense",
    "word_head": "cls.predictions",
    r"word_head\.dense": "cls.predictions.transform.dense",
    r"word_head\.norm": "cls.predictions.transform.LayerNorm",
    "next_sentence_head": "cls.seq_relationship",
    "classifier": "classifier",
}
_HEADS = {
    "pooler": r"(bert\.)?pooler\..*",
    "word_head": r"cls\.predictions\..*",
    "next_sentence_head": r"cls\.seq_relationship\..*",
    "classifier": r"(classifier|qa_outputs)\..*",
}


def load(cls: type[Bert], name_or_folder: str | PathLike, overrides: dict[str, Any]) -> Bert:
    checkpoint = Checkpoint.open(name_or_folder)
    settings = _read_settings(checkpoint)
    pieces, text_settings = read_tokenizer(checkpoint)
    tensors = checkpoint.tensors()
    has = {head for head, pattern in _HEADS.items() if any(re.fullmatch(pattern, n) for n in tensors.names())}
    if "labels" in overrides:
        has.discard("classifier")
    elif "classifier" in has:
        settings["labels"] = _read_labels(checkpoint)
    settings |= {
        "masked_words": "word_head" in has,
        "next_sentence": "next_sentence_head" in has,
        "pooler": "pooler" in has or bool(overrides.get("next_sentence")),
    }
    try:
        bert = cls(pieces, **{**settings, **text_settings, **overrides})
    except UserError as error:
        raise UserError(
            f"{checkpoint.name} cannot be loaded, by its config.json and your settings: {error}"
        ) from None

    wanted = [head for head in _HEADS if hasattr(bert, head)]
    new = [head for head in wanted if head not in has]
    _assign(bert, tensors, new, checkpoint.name)
    tensors.ignore(r"(bert\.)?embeddings\.position_ids")  # 0, 1, 2, ...
    tensors.ignore(*(pattern for head, pattern in _HEADS.items() if head in new or head not in wanted))
    tensors.finish()
    if new:
        bert._announce_new(new, checkpoint.name, stacklevel=4)
    if len(pieces) < bert.config.vocab_size:
        message = f"{checkpoint.name} has {bert.config.vocab_size:,} embeddings, but {len(pieces):,} pieces."
        warnings.warn(f"{message} Check that the vocabulary is this model's.", Adapted, stacklevel=3)
    return bert


def _read_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config
    for name, value in _ONLY.items():
        if config.get(name, value) != value:
            raise UserError(
                f"{checkpoint.name} is not supported: its {name} is {config[name]!r}, not {value!r}."
            )
    settings = {ours: config[theirs] for theirs, ours in _SETTINGS.items() if theirs in config}
    return settings | ({"activation": "swish"} if settings.get("activation") == "silu" else {})


def _read_labels(checkpoint: Checkpoint) -> list[str]:
    config = checkpoint.config
    names = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(config.get("num_labels", 2))}
    architecture = str((config.get("architectures") or ["BertForSequenceClassification"])[0])
    problem = config.get("problem_type") or ("regression" if len(names) == 1 else None)
    if "SequenceClassification" not in architecture or problem not in (None, "single_label_classification"):
        raise UserError(
            f"{checkpoint.name} has a head for {problem or architecture}, which Bert lacks. Pass "
            "labels=[...] to give it a new classifier, or labels=[] for the encoder alone."
        )
    if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
        raise UserError(f"id2label in the config.json of {checkpoint.name} must number the labels from 0.")
    return [names[str(number)] for number in range(len(names))]


def _assign(bert: Bert, tensors: Tensors, new: list[str], origin: str) -> None:
    prefix = "bert." if any(name.startswith("bert.") for name in tensors.names()) else ""
    for ours, weight in named_weights(bert).items():
        if ours.partition(".")[0] in new:
            continue
        theirs = re.sub(r"^bert\.", prefix, _their_name(ours))
        array = _take_tied(tensors, theirs, bert.config.masked_words and "word_head" not in new, origin)
        array = array.T if ours.endswith(".kernel") else array
        if array.shape != tuple(weight.shape):
            raise UserError(
                f"{theirs} of {origin} has shape {array.shape}, where its config.json and your settings call "
                f"for {tuple(weight.shape)}."
            )
        weight.assign(array)


def _their_name(ours: str) -> str:
    layer, _, variable = ours.rpartition(".")
    for pattern, place in _PLACES.items():
        if match := re.fullmatch(pattern, layer):
            return f"{match.expand(place)}.{'bias' if variable in ('bias', 'beta') else 'weight'}"
    raise UserError(f"These settings add the weight {ours}, which a published BERT does not have.")


def _take_tied(tensors: Tensors, name: str, predicts_words: bool, origin: str) -> np.ndarray:
    """The output layer shares its matrix and bias, so a file may hold each under either name or both."""
    twin = None
    if predicts_words and name.endswith("word_embeddings.weight"):
        twin = "cls.predictions.decoder.weight"
    elif name == "cls.predictions.bias":
        twin = "cls.predictions.decoder.bias"
    if twin is None or twin not in tensors:
        return tensors.take(name)
    array = tensors.take(twin)
    if name in tensors and not np.array_equal(array, tensors.take(name)):
        raise UserError(
            f"{origin} is not supported: {twin} differs from {name}, and Bert ties them. Pass "
            "masked_words=False to load it without that head."
        )
    return array
