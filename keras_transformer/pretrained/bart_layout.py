"""The families to which `transformers` gives BART's settings and names for tensors.

OPUS-MT (Tiedemann and Thottingal 2020) is the paper's architecture as Marian trains it. The others were
trained with fairseq, and share its way to number subwords and name languages. BART (Lewis et al. 2020) and
mBART-50 (Tang et al. 2020) have learned positions, and a norm after them. M2M-100 (Fan et al. 2021) and
NLLB-200 (NLLB Team 2022) are pre-norm, with fairseq's sinusoids.
"""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keras_transformer.errors import Adapted, UserError
from keras_transformer.files.reading import read_text
from keras_transformer.hyperparameters import GELU_TANH, sinusoid_table, sinusoids_of
from keras_transformer.languages.directions import Group, LanguageRequest, TaskPrompt
from keras_transformer.languages.tags import known_tag
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.stored import weight_shapes
from keras_transformer.models.tensor_file import Deferred
from keras_transformer.pretrained.languages import (
    M2M_100,
    MBART_50,
    NLLB_200,
    UNKNOWN_SOURCE,
    language_names,
    without_vague_codes,
)
from keras_transformer.pretrained.published import Imported, PublishedModel
from keras_transformer.pretrained.tensors import Tensors, TensorSource, map_weights, tied_name
from keras_transformer.text.tokenizer import BytePairTokenizer, PublishedTokenizer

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
_OUTPUT, _OUTPUT_BIAS = "lm_head.weight", "final_logits_bias"

_MOST_UNKNOWN = 0.005  # the share of running text; a sound vocabulary misses a tenth of that
_MARIAN_TOKEN = re.compile(r">>([\w-]{1,35})<<", re.ASCII)
_SENTENCEPIECE = "sentencepiece.bpe.model"
_SPECIAL = ("<s>", "<pad>", "</s>", "<unk>")


def read_marian(published: PublishedModel) -> Imported:
    config = _marian_config(published)
    weights = _read_weights(published.tensors(), config, may_be_stale=True)
    settings = published.tokenizer_config
    target_vocabulary = "target_vocab.json" if settings.get("separate_vocabs") else "vocab.json"
    source = _marian_tokenizer(published, "source.spm", "vocab.json", config.vocab_size, config)
    target = _marian_tokenizer(published, "target.spm", target_vocabulary, config.output_size, config)
    declared = LanguageRequest(
        *(known_tag(str(settings.get(side))) for side in ("source_lang", "target_lang"))
    )
    beams, group = _beam_size(published), _marian_group(published, source, declared.source)
    return Imported("OPUS-MT", config, weights, source, target, beams, group=group, declared=declared)


def read_bart(published: PublishedModel) -> Imported:
    published.tokenizer_class("BartTokenizer", "RobertaTokenizer")
    config, weights = _bart_model(published, "post")
    tokenizer, start = _byte_pairs(published)
    forced = published.generation.get("forced_bos_token_id")
    if forced not in (None, start):
        raise UserError(f"{published.name} has forced_bos_token_id={forced!r}, and only <s> is supported.")
    prompt = TaskPrompt(source_mark=start, target_mark=forced)
    return Imported("BART", config, weights, tokenizer, tokenizer, _beam_size(published), prompt)


def read_mbart(published: PublishedModel) -> Imported:
    # The first mBART, of 25 languages, has MBartTokenizer, which puts the language after the text.
    published.tokenizer_class("MBart50Tokenizer")
    config, weights = _bart_model(published, "pre")
    tokenizer, languages = _fairseq_tokenizer(published, config, MBART_50, "[a-z]{2,3}_[A-Z]{2}")
    group, declared = _fairseq_directions(published, languages)
    # These two have every language's token, and only their names say that they use English alone on one side.
    name = f"{published.name} {published.config.get('_name_or_path')}"
    if "50-one-to-many" in name:
        group = replace(group, sources={"en": group.sources["en"]})
    elif "50-many-to-one" in name:
        group = replace(group, targets={"en": group.targets["en"]})
    beams = _beam_size(published)
    return Imported("mBART-50", config, weights, tokenizer, tokenizer, beams, group=group, declared=declared)


def read_m2m(published: PublishedModel) -> Imported:
    """M2M-100 and NLLB-200 have one architecture, and differ in their tokenizers."""
    config = _read_config(
        published,
        "relu",
        norm="pre",
        positions="fairseq",
        scale_embeddings=published.supported("scale_embedding", True, [True, False]),
        **_fairseq_ids(published),
    )
    kind = published.tokenizer_class("M2M100Tokenizer", "NllbTokenizer")
    is_m2m = kind == "M2M100Tokenizer" if kind else published.optional_file("vocab.json")
    tokenizer, languages = (_m2m_tokenizer if is_m2m else _nllb_tokenizer)(published, config)
    group, declared = _fairseq_directions(published, languages)
    weights = _read_weights(published.tensors(), config)
    family, beams = "M2M-100" if is_m2m else "NLLB-200", _beam_size(published)
    return Imported(family, config, weights, tokenizer, tokenizer, beams, group=group, declared=declared)


def _read_config(published: PublishedModel, usual_activation: str, **family: Any) -> TransformerConfig:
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


def _read_weights(
    tensors: Tensors, config: TransformerConfig, may_be_stale: bool = False
) -> dict[str, Deferred]:
    # A checkpoint that was saved without its output layer, as bart-base was, lacks this prefix.
    root = "model." if any(name.startswith("model.") for name in tensors.names()) else ""
    encoder, decoder = (f"{root}{stack}.embed_tokens.weight" for stack in ("encoder", "decoder"))
    special = {
        "output_bias": TensorSource(_OUTPUT_BIAS, np.ravel),
        r"\w+_positions\.table": TensorSource("", lambda table: table[2:]),  # fairseq counts positions from 2
    }
    if config.target_vocab_size:
        special["embedding.table"] = TensorSource(encoder)
        special["target_embedding.table"] = _output_table(tensors, [decoder], may_be_stale)
    else:
        names = [f"{root}shared.weight", encoder, decoder]
        special["embedding.table"] = _output_table(tensors, names, may_be_stale)
    tensors.ignore(r"(model\.)?(en|de)coder\.version", r".*\._float_tensor")  # fairseq's bookkeeping
    if config.positions != "learned":
        _check_sinusoids(tensors, config)
    layer_names = {ours: root + theirs for ours, theirs in _LAYER_NAMES.items()}
    return map_weights(weight_shapes(config), tensors, layer_names, special)


def _output_table(tensors: Tensors, embeddings: list[str], may_be_stale: bool) -> TensorSource:
    """The embedding that is also the output layer. `embeddings` are the names that it may have.

    Some of OPUS-MT's tc-big files also hold a stale output layer of the same shape, which their conversion
    left behind. Marian itself uses the embedding.
    """
    if may_be_stale and _OUTPUT in tensors and any(name in tensors for name in embeddings):
        table = tied_name(tensors, embeddings)
        if tensors.take(_OUTPUT).shape == tensors.take(table).shape:
            return TensorSource(table)
    return TensorSource(tied_name(tensors, [*embeddings, _OUTPUT]))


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


def _beam_size(published: PublishedModel) -> int:
    beams = published.generation.get("num_beams")
    return beams if type(beams) is int and 1 <= beams <= 16 else 4


def _read_vocabulary(published: PublishedModel, name: str, size: int) -> dict[str, int]:
    """The id of each piece, from a file such as vocab.json."""
    ids = published.json(name)
    if "<unk>" not in ids or not all(type(index) is int and 0 <= index < size for index in ids.values()):
        raise UserError(
            f"The {name} of {published.name} does not fit its model: it must hold <unk>, "
            f"and ids from 0 to {size - 1}."
        )
    return ids


def _numbered_tokenizer(
    content: bytes, ids: dict[str, int], size: int, config: TransformerConfig, silent: Sequence[int] = ()
) -> PublishedTokenizer:
    """A SentencePiece model whose pieces have these `ids`. `silent` ids and unused ones decode to nothing."""
    spelled = {index: piece for piece, index in ids.items()}
    marks = [config.pad_id, config.bos_id, config.eos_id, *([ids["<s>"]] if "<s>" in ids else []), *silent]
    marks += [index for index in range(size) if index not in spelled]
    vocabulary = [spelled.get(index, f"<unused {index}>") for index in range(size)]
    return PublishedTokenizer.of(content, vocabulary, ids["<unk>"], marks)


def _marian_config(published: PublishedModel) -> TransformerConfig:
    theirs = published.config
    for name in ("normalize_before", "normalize_embedding", "add_final_layer_norm"):
        published.supported(name, False)
    published.supported("scale_embedding", False, [True])
    published.supported("static_position_embeddings", True)
    shared, size = theirs.get("share_encoder_decoder_embeddings", True), published.required("vocab_size")
    return _read_config(
        published,
        "gelu",
        target_vocab_size=None if shared else theirs.get("decoder_vocab_size") or size,
        positions="sines_then_cosines",
        output_bias=True,
        pad_id=published.required("pad_token_id"),
        bos_id=published.required("decoder_start_token_id"),
        eos_id=theirs.get("eos_token_id", 0),
    )


def _marian_group(
    published: PublishedModel, tokenizer: PublishedTokenizer, source: str | None
) -> Group | None:
    """A model with several targets has a token for each. It is never told the source."""
    tokens = enumerate(map(_MARIAN_TOKEN.fullmatch, tokenizer.piece_names))
    ids = {token[1]: index for index, token in tokens if token}
    names = language_names(without_vague_codes(ids))
    targets = {name: TaskPrompt(source_mark=ids[code]) for code, name in names.items()}
    if not targets:
        return None
    if source:
        return Group({source: TaskPrompt()}, targets)
    # Its files name only a family of sources. The card lists languages, without saying on which side.
    listed = published.card.get("language")
    sources = [known_tag(str(code)) for code in listed] if isinstance(listed, list) else []
    return Group(dict.fromkeys([UNKNOWN_SOURCE, *filter(None, sources)], TaskPrompt()), targets)


def _marian_tokenizer(
    published: PublishedModel, model_file: str, vocabulary_file: str, size: int, config: TransformerConfig
) -> PublishedTokenizer:
    content, pieces = published.sentencepiece_model(model_file)
    ids = _read_vocabulary(published, vocabulary_file, size)
    _check_coverage(pieces, ids, f"The {vocabulary_file} of {published.name}", model_file)
    return _numbered_tokenizer(content, ids, size, config)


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


def _bart_model(published: PublishedModel, norm: str) -> tuple[TransformerConfig, dict[str, Deferred]]:
    config = _read_config(
        published,
        "gelu",
        norm=norm,
        positions="learned",
        max_positions=published.config.get("max_position_embeddings", 1024),
        scale_embeddings=published.supported("scale_embedding", False, [True, False]),
        embedding_norm=True,
        **_fairseq_ids(published),
    )
    tensors = published.tensors()
    if _OUTPUT_BIAS in tensors and tensors.take(_OUTPUT_BIAS).any():
        config = replace(config, output_bias=True)
    return config, _read_weights(tensors, config)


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
    ids = _read_vocabulary(published, "vocab.json", config.vocab_size)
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
    return _fairseq_tokenizer(published, config, NLLB_200, "[a-z]{2,3}_[A-Z][a-z]{3}")


def _fairseq_ids(published: PublishedModel) -> dict[str, int]:
    """The special ids of our config. fairseq's decoder starts with the end-of-sentence token."""
    start = published.generation.get("decoder_start_token_id")
    return {
        "pad_id": published.supported("pad_token_id", 1),
        "eos_id": published.supported("eos_token_id", 2),
        "bos_id": 2 if start is None else start,
    }


def _fairseq_tokenizer(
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
    return _numbered_tokenizer(content, ids | languages, max(marks | set(ids.values())) + 1, config, [*marks])


def _fairseq_directions(
    published: PublishedModel, languages: Mapping[str, int]
) -> tuple[Group, LanguageRequest]:
    """The directions between all `languages`, given their ids, and the one that the checkpoint names."""
    names = language_names(languages)
    group = Group(
        {names[code]: TaskPrompt(source_mark=index) for code, index in languages.items()},
        {names[code]: TaskPrompt(target_mark=index) for code, index in languages.items()},
    )
    settings, forced = published.tokenizer_config, published.generation.get("forced_bos_token_id")
    target = next((code for code, index in languages.items() if index == forced), settings.get("tgt_lang"))
    return group, LanguageRequest(names.get(str(settings.get("src_lang"))), names.get(str(target)))
