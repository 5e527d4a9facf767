"""fairseq's way to number subwords and to name both languages, which mBART-50, M2M-100 and NLLB-200 share."""

import re
from collections.abc import Mapping, Sequence

from keras_transformer.errors import UserError
from keras_transformer.languages.directions import Group, LanguageRequest, TaskPrompt
from keras_transformer.models.config import TransformerConfig
from keras_transformer.pretrained.bart_layout import numbered_tokenizer
from keras_transformer.pretrained.languages import language_names
from keras_transformer.pretrained.published import PublishedModel
from keras_transformer.text.tokenizer import PublishedTokenizer

SENTENCEPIECE = "sentencepiece.bpe.model"

_SPECIAL = ("<s>", "<pad>", "</s>", "<unk>")


def special_ids(published: PublishedModel) -> dict[str, int]:
    """Fields of our config. The decoder starts with the end mark."""
    start = published.generation.get("decoder_start_token_id")
    return {
        "pad_id": published.supported("pad_token_id", 1),
        "eos_id": published.supported("eos_token_id", 2),
        "bos_id": 2 if start is None else start,
    }


def read_tokenizer(
    published: PublishedModel, config: TransformerConfig, usual_codes: Sequence[str], code: str
) -> tuple[PublishedTokenizer, dict[str, int]]:
    """mBART's or NLLB's, and the id of each language's token. `code` is a regular expression for those.

    Four special pieces take the place of SentencePiece's three, and the languages follow the last subword.
    """
    content, pieces = published.sentencepiece_model(SENTENCEPIECE)
    names = [*_SPECIAL, *pieces.id_to_piece(list(range(3, len(pieces))))]
    ids = {piece: index for index, piece in enumerate(names)}
    # Fine-tuning may have added languages, and some releases of `transformers` renumbered them on saving.
    added = {piece: index for piece, index in published.added_tokens().items() if ids.get(piece) != index}
    languages = {piece: index for piece, index in added.items() if re.fullmatch(code, piece)}
    if others := sorted(set(added) - set(languages) - {"<mask>"}):
        raise UserError(
            f"The tokenizer of {published.name} has added tokens, such as {others[0]}, which its "
            f"{SENTENCEPIECE} cannot produce. Only added languages are supported."
        )
    if not languages.keys() & set(usual_codes):
        languages = {name: len(names) + index for index, name in enumerate(usual_codes)} | languages
    return with_languages(published, config, content, ids, languages), languages


def with_languages(
    published: PublishedModel,
    config: TransformerConfig,
    content: bytes,
    ids: dict[str, int],
    languages: dict[str, int],
) -> PublishedTokenizer:
    """The tokenizer with these `ids` for its subwords, and for its `languages`' tokens."""
    marks = set(languages.values())
    if len(marks) < len(languages) or marks & set(ids.values()) or max(marks) >= config.vocab_size:
        raise UserError(
            f"The tokenizer of {published.name} does not fit its model: {len(ids):,} subwords and "
            f"{len(languages)} languages each need an id of their own, below {config.vocab_size:,}."
        )
    return numbered_tokenizer(content, ids | languages, max(marks | set(ids.values())) + 1, config, [*marks])


def directions(published: PublishedModel, languages: Mapping[str, int]) -> tuple[Group, LanguageRequest]:
    """Any of the `languages` to any other, by their tokens' ids, and the two that the checkpoint names."""
    names = language_names(languages)
    group = Group(
        {names[code]: TaskPrompt(source_mark=index) for code, index in languages.items()},
        {names[code]: TaskPrompt(target_mark=index) for code, index in languages.items()},
    )
    settings, forced = published.tokenizer_config, published.generation.get("forced_bos_token_id")
    target = next((code for code, index in languages.items() if index == forced), settings.get("tgt_lang"))
    return group, LanguageRequest(names.get(str(settings.get("src_lang"))), names.get(str(target)))
