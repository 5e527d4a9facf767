"""M2M-100 (Fan et al. 2021) and NLLB-200 (NLLB Team 2022): pre-norm, with fairseq's sinusoids."""

from keras_transformer.errors import UserError
from keras_transformer.models.config import TransformerConfig
from keras_transformer.pretrained import bart_layout, fairseq
from keras_transformer.pretrained.language_codes import M2M_100, NLLB_200
from keras_transformer.pretrained.mapping import Imported
from keras_transformer.pretrained.published import PublishedModel
from keras_transformer.text.tokenizer import PublishedTokenizer


def read_m2m(published: PublishedModel) -> Imported:
    """The two have one architecture, and differ in their tokenizers."""
    config = bart_layout.read_config(
        published,
        "relu",
        norm="pre",
        positions="fairseq",
        scale_embeddings=published.supported("scale_embedding", True, [True, False]),
        **fairseq.special_ids(published),
    )
    kind = published.tokenizer_class("M2M100Tokenizer", "NllbTokenizer")
    is_m2m = kind == "M2M100Tokenizer" if kind else published.optional_file("vocab.json")
    tokenizer, languages = (_m2m_tokenizer if is_m2m else _nllb_tokenizer)(published, config)
    group, declared = fairseq.directions(published, languages)
    weights = bart_layout.read_weights(published.tensors(), config)
    family, beams = "M2M-100" if is_m2m else "NLLB-200", bart_layout.beam_size(published)
    return Imported(family, config, weights, tokenizer, tokenizer, beams, group=group, declared=declared)


def _m2m_tokenizer(
    published: PublishedModel, config: TransformerConfig
) -> tuple[PublishedTokenizer, dict[str, int]]:
    """The languages follow vocab.json. After them come a few made-up words, which only round the size up."""
    if (codes := published.tokenizer_config.get("language_codes", "m2m100")) != "m2m100":
        raise UserError(f"{published.name} has language_codes={codes!r}, and only 'm2m100' is supported.")
    if published.optional_file("tokenization_small100.py"):
        raise UserError(f"{published.name} is a SMaLL-100, whose language tokens are not supported.")
    content, _ = published.sentencepiece_model(fairseq.SENTENCEPIECE)
    ids = bart_layout.read_vocabulary(published, "vocab.json", config.vocab_size)
    languages = {code: len(ids) + index for index, code in enumerate(M2M_100)}
    tokens = {f"__{code}__": index for code, index in languages.items()}
    return fairseq.with_languages(published, config, content, ids, tokens), languages


def _nllb_tokenizer(
    published: PublishedModel, config: TransformerConfig
) -> tuple[PublishedTokenizer, dict[str, int]]:
    if published.tokenizer_config.get("legacy_behaviour"):
        raise UserError(
            f"{published.name} has legacy_behaviour=True, which puts the language after the text. "
            "That is not supported."
        )
    return fairseq.read_tokenizer(published, config, NLLB_200, "[a-z]{2,3}_[A-Z][a-z]{3}")
