"""From a published translation model to a model folder."""

import re
import warnings
from pathlib import Path

from keras_transformer import artifacts, store
from keras_transformer.errors import Adapted, UserError
from keras_transformer.formats.languages import named_language, short_tags
from keras_transformer.pretrained.checkpoint import Checkpoint
from keras_transformer.pretrained.marian import read_marian
from keras_transformer.pretrained.t5 import read_t5
from keras_transformer.text.tokenizer import LANGUAGE_TOKEN
from keras_transformer.translator import Translator

_READERS = {"marian": read_marian, "t5": read_t5}


def import_model(
    name: str, out: Path, prefix: str = "", languages: tuple[str, str] | None = None
) -> store.Bundle:
    if (out / artifacts.MANIFEST).exists() or (out / "training").exists():
        raise UserError(f"{out} already holds a model or a run. Pick another --out.")
    if (Path(name) / artifacts.MANIFEST).is_file() and not (Path(name) / "config.json").exists():
        raise UserError(f"{name} is a model folder already. Use it as it is.")
    checkpoint = Checkpoint.open(name.removeprefix("https://huggingface.co/"))
    family = checkpoint.config.get("model_type")
    if family == "bert":
        raise UserError(f"{name} is a BERT, which does not translate. Load it with Bert.from_pretrained.")
    if not isinstance(family, str) or family not in _READERS:
        raise UserError(
            f"{name} has the architecture {family!r}. `import` reads OPUS-MT ('marian') and 't5' models."
        )
    bundle = _READERS[family](checkpoint)
    bundle.prefix = _checked_prefix(bundle, family, prefix)
    if not prefix and (family == "t5" or getattr(bundle.tokenizer, "_language_tokens", None)):
        bundle.search["split"] = False  # each input begins with its task, which later sentences would lack
    bundle.languages = short_tags(*languages) if languages else bundle.languages or _languages_in(prefix)
    bundle.history = {"parent": {"name": checkpoint.name, "revision": checkpoint.revision}}
    Translator.from_bundle(bundle).save(out)
    return bundle


def _checked_prefix(bundle: store.Bundle, family: str, prefix: str) -> str:
    tokens = getattr(bundle.tokenizer, "_language_tokens", [])
    choices = " ".join(tokens[:40]) + " ..." * (len(tokens) > 40) or "none"
    if lead := re.match(LANGUAGE_TOKEN, prefix):
        if lead[0] not in tokens:
            raise UserError(f"This model has no language token {lead[0]}. It has: {choices}")
    elif tokens:
        hint = (
            f"This model needs a target language. Give --prefix, or start each input, with one of: {choices}"
        )
        warnings.warn(hint, Adapted, stacklevel=3)
    elif family == "t5" and not prefix:
        hint = 'T5 is told its task in words, such as --prefix "translate English to German: ".'
        warnings.warn(hint, Adapted, stacklevel=3)
    return f"{prefix} " if prefix.endswith(":") else prefix  # or the first word would lose its space


def _languages_in(prefix: str) -> tuple[str, str] | None:
    task = re.match(r"translate (\w+) to (\w+):", prefix)
    source, target = map(named_language, task.groups()) if task else (None, None)
    return (source, target) if source and target else None
