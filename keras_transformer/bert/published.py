"""Hugging Face's BERT checkpoints as our settings, vocabulary and weights."""

import re
import warnings
from os import PathLike
from typing import Any

import keras

from keras_transformer.bert.config import MARKS, SETTINGS, BertConfig, Vocabulary, read_pieces
from keras_transformer.checks import check_choice, check_size
from keras_transformer.errors import Adapted, UserError
from keras_transformer.models.weights import assign_weights, named_weights
from keras_transformer.pretrained.published import PublishedModel
from keras_transformer.pretrained.tensors import Tensors, TensorSource, map_weights, tied_name

# Hugging Face's name for each setting, and ours.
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
# Other names may mean a different function in Keras, whose leaky_relu has another slope.
_ACTIVATIONS = ("gelu", "relu", "swish")
_TEXT_SETTINGS = {
    "do_lower_case": "lower_case",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "split_chinese",
}
_TOKENIZERS = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")  # three names for one tokenizer
_REQUIRED_VALUES = {"model_type": "bert", "position_embedding_type": "absolute", "is_decoder": False}

_LAYER = r"encoder\.layers\.(\d+)"
# Our layers' paths, and theirs. Only a checkpoint with a head has the prefix `bert.`.
_LAYER_NAMES = {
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
    r"word_head\.dense": "cls.predictions.transform.dense",
    r"word_head\.norm": "cls.predictions.transform.LayerNorm",
    "next_sentence_head": "cls.seq_relationship",
    "classifier": "classifier",
}
_TIED_OUTPUT = "cls.predictions.decoder.weight"  # the word embeddings again
# Our heads, and the names of each one's tensors.
_HEADS = {
    "pooler": r"(bert\.)?pooler\..*",
    "word_head": r"cls\.predictions\..*",
    "next_sentence_head": r"cls\.seq_relationship\..*",
    "classifier": r"(classifier|qa_outputs)\..*",
}


def load_published(
    cls: type[keras.Model], name_or_folder: str | PathLike, overrides: dict[str, Any]
) -> tuple[Any, list[str], str]:
    """A `cls` with the published weights, its parts that were not published, and the published name."""
    published = PublishedModel.open(name_or_folder)
    settings = _read_settings(published)
    pieces, text_settings = _read_tokenizer(published)
    tensors = published.tensors()
    # The heads that the checkpoint has. With `labels`, its classifier is replaced by a new one.
    has = {head for head, pattern in _HEADS.items() if any(re.fullmatch(pattern, n) for n in tensors.names())}
    if "labels" in overrides:
        has.discard("classifier")
    elif "classifier" in has:
        settings["labels"] = _read_labels(published, tensors)
    settings |= {
        "masked_words": "word_head" in has,
        "next_sentence": "next_sentence_head" in has,
        "pooler": "pooler" in has or bool(overrides.get("next_sentence")),
    }
    try:
        if "activation" not in overrides:
            check_choice("hidden_act", settings.get("activation", "gelu"), _ACTIVATIONS)
        settings |= text_settings | overrides
        fields = {name: value for name, value in settings.items() if name in SETTINGS}
        vocabulary = Vocabulary(pieces, BertConfig(**{"vocab_size": len(pieces) or 1, **fields}))
        _check_sizes(vocabulary.config, tensors)
        bert = cls(pieces, **settings)
    except UserError as error:
        raise UserError(
            f"{published.name} cannot be loaded, by its config.json and your settings: {error}"
        ) from None

    wanted = [head for head in _HEADS if hasattr(bert, head)]
    new = [head for head in wanted if head not in has]
    tensors.ignore(r"(bert\.)?embeddings\.position_ids")  # it holds only 0, 1, 2, ...
    tensors.ignore(*(pattern for head, pattern in _HEADS.items() if head in new or head not in wanted))
    _load_weights(bert, tensors, new)
    if len(pieces) < bert.config.vocab_size:
        message = f"{published.name} has {bert.config.vocab_size:,} embeddings, but {len(pieces):,} pieces."
        warnings.warn(f"{message} Check that the vocabulary is this model's.", Adapted, stacklevel=3)
    return bert, new, published.name


def _read_settings(published: PublishedModel) -> dict[str, Any]:
    for name, value in _REQUIRED_VALUES.items():
        published.supported(name, value)
    config = published.config
    settings = {ours: config[theirs] for theirs, ours in _SETTINGS.items() if theirs in config}
    return settings | ({"activation": "swish"} if settings.get("activation") == "silu" else {})


def _check_sizes(config: BertConfig, tensors: Tensors) -> None:
    """Compare each size with one tensor before the model is built, which a wrong size would make huge."""
    sizes = {
        "embeddings.word_embeddings": config.vocab_size,
        "embeddings.position_embeddings": config.max_positions,
        "embeddings.token_type_embeddings": config.num_segments,
        f"encoder.layer.{config.num_layers - 1}.intermediate.dense": config.d_ff,
    }
    for layer, rows in sizes.items():
        name = f"{_prefix(tensors)}{layer}.weight"
        if "word" in layer and name not in tensors and _TIED_OUTPUT in tensors:
            name = _TIED_OUTPUT
        if (shape := tensors.take(name).shape) != (rows, config.d_model):
            raise UserError(f"{name} of {tensors.origin} has shape {shape}, not {(rows, config.d_model)}.")


def _prefix(tensors: Tensors) -> str:
    return "bert." if any(name.startswith("bert.") for name in tensors.names()) else ""


def _read_labels(published: PublishedModel, tensors: Tensors) -> list[str]:
    config = published.config
    if not (names := config.get("id2label")):
        check_size(f"num_labels in the config.json of {published.name}", count := config.get("num_labels", 2))
        if "classifier.bias" in tensors and count != (rows := tensors.take("classifier.bias").size):
            raise UserError(f"{published.name} has num_labels={count}, but a classifier for {rows} labels.")
        names = {str(n): f"LABEL_{n}" for n in range(count)}
    if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
        raise UserError(f"id2label in the config.json of {published.name} must number the labels from 0.")
    listed = config.get("architectures") or ["BertForSequenceClassification"]
    architecture = str(listed[0] if isinstance(listed, list) else listed)
    problem = config.get("problem_type") or ("regression" if len(names) == 1 else None)
    if "SequenceClassification" not in architecture or problem not in (None, "single_label_classification"):
        raise UserError(
            f"{published.name} has a head for {problem or architecture}, which Bert lacks. Pass "
            "labels=[...] to give it a new classifier, or labels=[] for the encoder alone."
        )
    return [names[str(number)] for number in range(len(names))]


def _load_weights(bert: keras.Model, tensors: Tensors, new_parts: list[str]) -> None:
    prefix = _prefix(tensors)
    layer_names = {ours: re.sub(r"^bert\.", prefix, theirs) for ours, theirs in _LAYER_NAMES.items()}
    tied = {}
    if bert.config.masked_words and "word_head" not in new_parts:
        # The output layer shares its matrix and its bias, so a file may hold each under either name or both.
        tied = {
            "embedding.table": [f"{layer_names['embedding']}.weight", _TIED_OUTPUT],
            "word_head.bias": ["cls.predictions.bias", "cls.predictions.decoder.bias"],
        }
    advice = "Bert ties them. Pass masked_words=False to load it without that head."
    special = {ours: TensorSource(tied_name(tensors, names, advice)) for ours, names in tied.items()}
    variables = {
        name: one for name, one in named_weights(bert).items() if name.split(".")[0] not in new_parts
    }
    shapes = ((name, tuple(one.shape)) for name, one in variables.items())
    assign_weights(variables, map_weights(shapes, tensors, layer_names, special))


def _read_tokenizer(published: PublishedModel) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The pieces and the text settings. A tokenizer that ours would not equal is refused."""

    def unsupported(what: str) -> UserError:
        return UserError(f"The tokenizer of {published.name} is not supported: {what}.")

    options = published.tokenizer_config
    tokenizer_json = published.optional_json("tokenizer.json")
    kind = str(options.get("tokenizer_class") or published.config.get("tokenizer_class") or _TOKENIZERS[0])
    if kind.removesuffix("Fast") not in _TOKENIZERS:
        raise unsupported(f"it is a {kind}, not BERT's WordPiece")
    if options.get("do_basic_tokenize") is False:
        raise unsupported("it has do_basic_tokenize turned off")
    try:
        described = [
            *tokenizer_json.get("added_tokens", []),
            *options.get("added_tokens_decoder", {}).values(),
        ]
        added = {token["content"] for token in described}
        ids = dict(tokenizer_json["model"]["vocab"]) if tokenizer_json else {}
        pieces = tuple(sorted(ids, key=ids.__getitem__))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise unsupported(f"its JSON files are not laid out as BERT's are ({error!r})") from None
    if extra := sorted({*added, *published.optional_json("added_tokens.json")} - set(MARKS)):
        raise unsupported(f"it has added tokens, such as {extra[0]}")

    if not tokenizer_json:
        pieces = read_pieces(published.file("vocab.txt"))
    elif [ids[piece] for piece in pieces] != list(range(len(pieces))):
        # A piece that vocab.txt lists twice leaves a gap in the ids of tokenizer.json, so read the former.
        if (path := published.optional_file("vocab.txt")) is None:
            raise unsupported("the ids in tokenizer.json have gaps")
        pieces = read_pieces(path)
    return pieces, {ours: options[theirs] for theirs, ours in _TEXT_SETTINGS.items() if theirs in options}
