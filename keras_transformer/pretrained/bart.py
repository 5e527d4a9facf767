"""BART (Lewis et al. 2020) and mBART-50 (Tang et al. 2020): learned positions, and a norm after them."""

from dataclasses import replace

from keras_transformer.errors import UserError
from keras_transformer.files.reading import read_text
from keras_transformer.languages.directions import TaskPrompt
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.weights_file import Deferred
from keras_transformer.pretrained import bart_layout, fairseq
from keras_transformer.pretrained.language_codes import MBART_50
from keras_transformer.pretrained.mapping import Imported
from keras_transformer.pretrained.published import PublishedModel
from keras_transformer.text.byte_pairs import BytePairTokenizer


def read_bart(published: PublishedModel) -> Imported:
    published.tokenizer_class("BartTokenizer", "RobertaTokenizer")
    config, weights = _model(published, "post")
    tokenizer, start = _byte_pairs(published)
    forced = published.generation.get("forced_bos_token_id")
    if forced not in (None, start):
        raise UserError(f"{published.name} has forced_bos_token_id={forced!r}, and only <s> is supported.")
    prompt = TaskPrompt(source_mark=start, target_mark=forced)
    return Imported("BART", config, weights, tokenizer, tokenizer, bart_layout.beam_size(published), prompt)


def read_mbart(published: PublishedModel) -> Imported:
    # The first mBART, of 25 languages, has MBartTokenizer, which puts the language after the text.
    published.tokenizer_class("MBart50Tokenizer")
    config, weights = _model(published, "pre")
    tokenizer, languages = fairseq.read_tokenizer(published, config, MBART_50, "[a-z]{2,3}_[A-Z]{2}")
    group, declared = fairseq.directions(published, languages)
    # These two have every language's token, and only their names say that they use English alone on one side.
    name = f"{published.name} {published.config.get('_name_or_path')}"
    if "50-one-to-many" in name:
        group = replace(group, sources={"en": group.sources["en"]})
    elif "50-many-to-one" in name:
        group = replace(group, targets={"en": group.targets["en"]})
    beams = bart_layout.beam_size(published)
    return Imported("mBART-50", config, weights, tokenizer, tokenizer, beams, group=group, declared=declared)


def _model(published: PublishedModel, norm: str) -> tuple[TransformerConfig, dict[str, Deferred]]:
    config = bart_layout.read_config(
        published,
        "gelu",
        norm=norm,
        positions="learned",
        max_positions=published.config.get("max_position_embeddings", 1024),
        scale_embeddings=published.supported("scale_embedding", False, [True, False]),
        embedding_norm=True,
        **fairseq.special_ids(published),
    )
    tensors = published.tensors()
    if bart_layout.OUTPUT_BIAS in tensors and tensors.take(bart_layout.OUTPUT_BIAS).any():  # seldom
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
