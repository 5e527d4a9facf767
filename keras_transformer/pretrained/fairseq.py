"""The families that were trained with fairseq, which share its way to number subwords and name languages.

BART (Lewis et al. 2020) and mBART-50 (Tang et al. 2020) have learned positions, and a norm after them.
M2M-100 (Fan et al. 2021) and NLLB-200 (NLLB Team 2022) are pre-norm, with fairseq's sinusoids.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from keras_transformer.errors import UserError
from keras_transformer.files.reading import read_text
from keras_transformer.languages.directions import Group, LanguageRequest, TaskPrompt
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.stored import Deferred
from keras_transformer.pretrained import bart_layout
from keras_transformer.pretrained.languages import M2M_100, MBART_50, NLLB_200, language_names
from keras_transformer.pretrained.published import Imported, PublishedModel
from keras_transformer.text.tokenizer import BytePairTokenizer, PublishedTokenizer

_SENTENCEPIECE = "sentencepiece.bpe.model"
_SPECIAL = ("<s>", "<pad>", "</s>", "<unk>")


def read_bart(published: PublishedModel) -> Imported:
    published.tokenizer_class("BartTokenizer", "RobertaTokenizer")
    config, weights = _bart_model(published, "post")
    tokenizer, start = _byte_pairs(published)
    forced = published.generation.get("forced_bos_token_id")
    if forced not in (None, start):
        raise UserError(f"{published.name} has forced_bos_token_id={forced!r}, and only <s> is supported.")
    prompt = TaskPrompt(source_mark=start, target_mark=forced)
    return Imported("BART", config, weights, tokenizer, tokenizer, bart_layout.beam_size(published), prompt)


def read_mbart(published: PublishedModel) -> Imported:
    # The first mBART, of 25 languages, has MBartTokenizer, which puts the language after the text.
    published.tokenizer_class("MBart50Tokenizer")
    config, weights = _bart_model(published, "pre")
    tokenizer, languages = _read_tokenizer(published, config, MBART_50, "[a-z]{2,3}_[A-Z]{2}")
    group, declared = _directions(published, languages)
    # These two have every language's token, and only their names say that they use English alone on one side.
    name = f"{published.name} {published.config.get('_name_or_path')}"
    if "50-one-to-many" in name:
        group = replace(group, sources={"en": group.sources["en"]})
    elif "50-many-to-one" in name:
        group = replace(group, targets={"en": group.targets["en"]})
    beams = bart_layout.beam_size(published)
    return Imported("mBART-50", config, weights, tokenizer, tokenizer, beams, group=group, declared=declared)


def read_m2m(published: PublishedModel) -> Imported:
    """M2M-100 and NLLB-200 have one architecture, and differ in their tokenizers."""
    config = bart_layout.read_config(
        published,
        "relu",
        norm="pre",
        positions="fairseq",
        scale_embeddings=published.supported("scale_embedding", True, [True, False]),
        **_special_ids(published),
    )
    kind = published.tokenizer_class("M2M100Tokenizer", "NllbTokenizer")
    is_m2m = kind == "M2M100Tokenizer" if kind else published.optional_file("vocab.json")
    tokenizer, languages = (_m2m_tokenizer if is_m2m else _nllb_tokenizer)(published, config)
    group, declared = _directions(published, languages)
    weights = bart_layout.read_weights(published.tensors(), config)
    family, beams = "M2M-100" if is_m2m else "NLLB-200", bart_layout.beam_size(published)
    return Imported(family, config, weights, tokenizer, tokenizer, beams, group=group, declared=declared)


def _bart_model(published: PublishedModel, norm: str) -> tuple[TransformerConfig, dict[str, Deferred]]:
    config = bart_layout.read_config(
        published,
        "gelu",
        norm=norm,
        positions="learned",
        max_positions=published.config.get("max_position_embeddings", 1024),
        scale_embeddings=published.supported("scale_embedding", False, [True, False]),
        embedding_norm=True,
        **_special_ids(published),
    )
    tensors = published.tensors()
    if bart_layout.OUTPUT_BIAS in tensors and tensors.take(bart_layout.OUTPUT_BIAS).any():
        config = replace(config, output_bias=True)
    return config, bart_layout.read_weights(tensors, config)


def _byte_pairs(published: PublishedModel) -> tuple[BytePairTokenizer, int]:
    """The tokenizer, and the id of <s>."""
    if published.tokenizer_config.get("add_prefix_space"):
        raise UserError(f"The tokenizer of {published.name} has add_prefix_space, which is not supported.")
    try:
        if published.optional_file("merges.txt"):
            ids = published.json("vocab.json")
            lines = read_text(published.file("merges.txt")).replace("\r\n", "\n").split("\n")
            merges = [line for line in lines if line and not line.startswith("#version")]
        else:
            ids, merges = (published.json("tokenizer.json")["model"][part] for part in ("vocab", "merges"))
        pairs = [(a, b) for a, b in (one.split(" ") if isinstance(one, str) else one for one in merges)]
        marks = [ids[piece] for piece in ("<s>", "<pad>", "</s>", "<mask>") if piece in ids]
        tokenizer, start = BytePairTokenizer.of(ids, pairs, marks, ids["<unk>"]), ids["<s>"]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        reason = str(error) if isinstance(error, UserError) else f"Its files are not BART's ({error!r})."
        raise UserError(f"The tokenizer of {published.name} cannot be read. {reason}") from None
    if added := sorted(set(published.added_tokens()) - {"<s>", "<pad>", "</s>", "<unk>", "<mask>"}):
        raise UserError(f"The tokenizer of {published.name} has added tokens, such as {added[0]}.")
    return tokenizer, start


def _m2m_tokenizer(
    published: PublishedModel, config: TransformerConfig
) -> tuple[PublishedTokenizer, dict[str, int]]:
    """The languages follow vocab.json. After them come a few made-up words, which only round the size up."""
    if (codes := published.tokenizer_config.get("language_codes", "m2m100")) != "m2m100":
        raise UserError(f"{published.name} has language_codes={codes!r}, and only 'm2m100' is supported.")
    if published.optional_file("tokenization_small100.py"):
        raise UserError(f"{published.name} is a SMaLL-100, whose language tokens are not supported.")
    content, _ = published.sentencepiece_model(_SENTENCEPIECE)
    ids = bart_layout.read_vocabulary(published, "vocab.json", config.vocab_size)
    languages = {code: len(ids) + index for index, code in enumerate(M2M_100)}
    tokens = {f"__{code}__": index for code, index in languages.items()}
    return _with_languages(published, config, content, ids, tokens), languages


def _nllb_tokenizer(
    published: PublishedModel, config: TransformerConfig
) -> tuple[PublishedTokenizer, dict[str, int]]:
    if published.tokenizer_config.get("legacy_behaviour"):
        raise UserError(
            f"{published.name} has legacy_behaviour=True, which puts the language after the text. "
            "That is not supported."
        )
    return _read_tokenizer(published, config, NLLB_200, "[a-z]{2,3}_[A-Z][a-z]{3}")


def _special_ids(published: PublishedModel) -> dict[str, int]:
    """The special ids of our config. fairseq's decoder starts with the end-of-sentence token."""
    start = published.generation.get("decoder_start_token_id")
    return {
        "pad_id": published.supported("pad_token_id", 1),
        "eos_id": published.supported("eos_token_id", 2),
        "bos_id": 2 if start is None else start,
    }


def _read_tokenizer(
    published: PublishedModel, config: TransformerConfig, usual_codes: Sequence[str], code: str
) -> tuple[PublishedTokenizer, dict[str, int]]:
    """mBART's or NLLB's tokenizer, and the id of each language's token, which the pattern `code` matches.

    Four special pieces take the place of SentencePiece's three, and the languages follow the last subword.
    """
    content, pieces = published.sentencepiece_model(_SENTENCEPIECE)
    names = [*_SPECIAL, *pieces.id_to_piece(list(range(3, len(pieces))))]
    ids = {piece: index for index, piece in enumerate(names)}
    # Fine-tuning may have added languages, and some releases of `transformers` renumbered them on saving.
    added = {piece: index for piece, index in published.added_tokens().items() if ids.get(piece) != index}
    languages = {piece: index for piece, index in added.items() if re.fullmatch(code, piece)}
    if others := sorted(set(added) - set(languages) - {"<mask>"}):
        raise UserError(
            f"The tokenizer of {published.name} has added tokens, such as {others[0]}, which its "
            f"{_SENTENCEPIECE} cannot produce. Only added languages are supported."
        )
    if not languages.keys() & set(usual_codes):
        languages = {name: len(names) + index for index, name in enumerate(usual_codes)} | languages
    return _with_languages(published, config, content, ids, languages), languages


def _with_languages(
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
    return bart_layout.numbered_tokenizer(
        content, ids | languages, max(marks | set(ids.values())) + 1, config, [*marks]
    )


def _directions(published: PublishedModel, languages: Mapping[str, int]) -> tuple[Group, LanguageRequest]:
    """The directions between all `languages`, given their ids, and the one that the checkpoint names."""
    names = language_names(languages)
    group = Group(
        {names[code]: TaskPrompt(source_mark=index) for code, index in languages.items()},
        {names[code]: TaskPrompt(target_mark=index) for code, index in languages.items()},
    )
    settings, forced = published.tokenizer_config, published.generation.get("forced_bos_token_id")
    target = next((code for code, index in languages.items() if index == forced), settings.get("tgt_lang"))
    return group, LanguageRequest(names.get(str(settings.get("src_lang"))), names.get(str(target)))
