"""From a published translation model to all that a model folder holds."""

import re
import warnings
from pathlib import Path

from keras_transformer import store
from keras_transformer.artifacts import Kind, kind_of
from keras_transformer.errors import Adapted, UserError, argument, either
from keras_transformer.formats.languages import named_language, short_tags
from keras_transformer.pretrained.marian import read_marian
from keras_transformer.pretrained.published import CONFIG, PublishedModel
from keras_transformer.pretrained.t5 import read_t5
from keras_transformer.text.directions import Cue, Directions
from keras_transformer.text.tokenizer import LANGUAGE_TOKEN, PublishedTokenizer

_READERS = {"marian": read_marian, "t5": read_t5}


def import_model(name: str, prefix: str, languages: tuple[str, str] | None) -> store.Bundle:
    """Read a published model by its name on Hugging Face or its folder."""
    if kind_of(Path(name)) is Kind.MODEL and not Path(name, CONFIG).exists():
        raise UserError(f"{name} is a model folder already. Use it as it is.")
    published = PublishedModel.open(name.removeprefix("https://huggingface.co/"))
    family = published.config.get("model_type")
    if family == "bert":
        raise UserError(f"{name} is a BERT, which does not translate. Load it with Bert.from_pretrained.")
    if not isinstance(family, str) or family not in _READERS:
        raise UserError(
            f"{name} has the architecture {family!r}. Importing reads OPUS-MT ('marian') and 't5' models."
        )
    bundle = _READERS[family](published)
    assert isinstance(bundle.tokenizer, PublishedTokenizer)
    language_tokens = bundle.tokenizer.language_tokens
    cue = Cue(_checked_prefix(prefix, family, language_tokens))
    if not prefix and (family == "t5" or language_tokens):
        # Each input must begin with its task or language. Split into sentences, only the first would have it.
        bundle.search["split"] = False
    languages = short_tags(*languages) if languages else bundle.languages or _languages_in(prefix)
    bundle.directions = Directions(languages, cue)
    bundle.history = {"parent": {"name": published.name, "revision": published.revision}}
    return bundle


def _checked_prefix(prefix: str, family: str, tokens: list[str]) -> str:
    """The prefix to store. Warns if the model needs one, and refuses a language token not in `tokens`."""
    choices = " ".join(tokens if len(tokens) <= 40 else [*tokens[:40], "..."]) or "none"
    if lead := re.match(LANGUAGE_TOKEN, prefix):
        if lead[0] not in tokens:
            raise UserError(f"This model has no language token {lead[0]}. It has: {choices}")
    elif tokens:
        option = argument("prefix")
        hint = (
            f"This model needs a target language. Give {option}, or start each input, with one of: {choices}"
        )
        warnings.warn(hint, Adapted, stacklevel=4)
    elif family == "t5" and not prefix:
        option = either("prefix=", "--prefix ")
        hint = f'T5 is told its task in words, such as {option}"translate English to German: ".'
        warnings.warn(hint, Adapted, stacklevel=4)
    return f"{prefix} " if prefix.endswith(":") else prefix  # the text's first word needs a space before it


def _languages_in(prefix: str) -> tuple[str, str] | None:
    """The languages that one of T5's translation prefixes names."""
    task = re.match(r"translate (\w+) to (\w+):", prefix)
    source, target = map(named_language, task.groups()) if task else (None, None)
    return (source, target) if source and target else None
