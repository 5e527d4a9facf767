"""OPUS-MT (Tiedemann and Thottingal 2020): the paper's architecture as Marian trains it."""

import math
import re
import warnings
from typing import Any

from keras_transformer.errors import Adapted
from keras_transformer.languages.directions import Group, LanguageRequest, TaskPrompt
from keras_transformer.languages.tags import known_tag
from keras_transformer.models.config import TransformerConfig
from keras_transformer.pretrained import bart_layout
from keras_transformer.pretrained.languages import UNKNOWN_SOURCE, language_names
from keras_transformer.pretrained.published import Imported, PublishedModel
from keras_transformer.text.tokenizer import PublishedTokenizer

_MOST_UNKNOWN = 0.005  # the share of running text; a sound vocabulary misses a tenth of that
_TOKEN = re.compile(r">>([\w-]{1,35})<<", re.ASCII)


def read_marian(published: PublishedModel) -> Imported:
    config = _config(published)
    weights = bart_layout.read_weights(published.tensors(), config)
    settings = published.tokenizer_config
    target_vocabulary = "target_vocab.json" if settings.get("separate_vocabs") else "vocab.json"
    source = _tokenizer(published, "source.spm", "vocab.json", config.vocab_size, config)
    target = _tokenizer(published, "target.spm", target_vocabulary, config.output_size, config)
    declared = LanguageRequest(
        *(known_tag(str(settings.get(side))) for side in ("source_lang", "target_lang"))
    )
    beams, group = bart_layout.beam_size(published), _group(published, source, declared.source)
    return Imported("OPUS-MT", config, weights, source, target, beams, group=group, declared=declared)


def _config(published: PublishedModel) -> TransformerConfig:
    theirs = published.config
    for name in ("normalize_before", "normalize_embedding", "add_final_layer_norm"):
        published.supported(name, False)
    published.supported("scale_embedding", False, [True])
    published.supported("static_position_embeddings", True)
    shared, size = theirs.get("share_encoder_decoder_embeddings", True), published.required("vocab_size")
    return bart_layout.read_config(
        published,
        "gelu",
        target_vocab_size=None if shared else theirs.get("decoder_vocab_size") or size,
        positions="sines_then_cosines",
        output_bias=True,
        pad_id=published.required("pad_token_id"),
        bos_id=published.required("decoder_start_token_id"),
        eos_id=theirs.get("eos_token_id", 0),
    )


def _group(published: PublishedModel, tokenizer: PublishedTokenizer, source: str | None) -> Group | None:
    """A model with several targets has a token for each. It is never told the source."""
    tokens = enumerate(map(_TOKEN.fullmatch, tokenizer.piece_names))
    ids = {token[1]: index for index, token in tokens if token}
    targets = {name: TaskPrompt(source_mark=ids[code]) for code, name in language_names(ids).items()}
    if not targets:
        return None
    if source:
        return Group({source: TaskPrompt()}, targets)
    # Its files name only a family of sources. The card lists languages, without saying on which side.
    listed = published.card.get("language")
    sources = [known_tag(str(code)) for code in listed] if isinstance(listed, list) else []
    return Group(dict.fromkeys([UNKNOWN_SOURCE, *filter(None, sources)], TaskPrompt()), targets)


def _tokenizer(
    published: PublishedModel, model_file: str, vocabulary_file: str, size: int, config: TransformerConfig
) -> PublishedTokenizer:
    content, pieces = published.sentencepiece_model(model_file)
    ids = bart_layout.read_vocabulary(published, vocabulary_file, size)
    _check_coverage(pieces, ids, f"The {vocabulary_file} of {published.name}", model_file)
    return bart_layout.numbered_tokenizer(content, ids, size, config)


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
