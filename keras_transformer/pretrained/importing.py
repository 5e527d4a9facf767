"""From a published translation model to all that a model folder holds. Only `import_model` needs Keras."""

import re
import warnings
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_transformer.artifacts import Kind, Record, holds_run, kind_of, weights_hash, write_model
from keras_transformer.errors import Adapted, UserError, argument, either
from keras_transformer.languages.directions import Directions, Group, LanguageRequest, TaskPrompt
from keras_transformer.languages.tags import Languages, normal_tag, short_tags
from keras_transformer.models.stored import STOCK_ATTENTION, ModelInfo
from keras_transformer.models.tensor_file import Deferred
from keras_transformer.pretrained.bart_layout import read_bart, read_m2m, read_marian, read_mbart
from keras_transformer.pretrained.languages import describe, usual_direction
from keras_transformer.pretrained.published import CONFIG, Imported, PublishedModel
from keras_transformer.pretrained.t5 import languages_in, read_t5
from keras_transformer.progress import Progress
from keras_transformer.text.tokenizer import LANGUAGE_TOKEN

if TYPE_CHECKING:
    from keras_transformer.models.store import Bundle

_READERS = {
    "marian": read_marian,
    "t5": read_t5,
    "mt5": read_t5,
    "bart": read_bart,
    "mbart": read_mbart,
    "m2m_100": read_m2m,
}
_MULTI_TASK = ("T5", "mT5")  # these read their task from the text, and it need not be a translation
# Each family's licence as its makers state it, in Hugging Face's spelling.
_LICENCES = {
    "OPUS-MT": "apache-2.0 or cc-by-4.0",
    **dict.fromkeys(("T5", "mT5", "MADLAD-400", "BART"), "apache-2.0"),
    **dict.fromkeys(("mBART-50", "M2M-100"), "mit"),
    "NLLB-200": "cc-by-nc-4.0",
}
_NON_COMMERCIAL = re.compile(r"(?<![a-z])nc(?![a-z])|non.?commercial|research", re.IGNORECASE)


def import_model(name: str, prefix: str, languages: Languages | None) -> "Bundle":
    """Read a published model by its name on Hugging Face or its folder."""
    from keras_transformer.models.store import in_keras

    info, weights = _read(name, prefix, languages)
    for weight in weights.values():
        weight.load()  # check its shape first, because a wrong size would make the model huge
    return in_keras(info, weights)


def import_to_folder(name: str, prefix: str, languages: Languages | None, folder: Path) -> ModelInfo:
    """Write a published model as a model folder, with one tensor in memory at a time."""
    info, weights = _read(name, prefix, languages)

    def check(stored: Record | None, new: Record) -> None:
        if holds_run(folder) or (stored and weights_hash(stored) != weights_hash(new)):
            raise folder_in_use(folder)

    # Each tensor is read twice: once for the hash in the file's name, and once to be written.
    with Progress("Converting tensors", 2 * len(weights)) as progress:
        done = count(1)

        def load(weight: Deferred) -> np.ndarray:
            progress.update(next(done))
            return weight.load()

        shown = {ours: Deferred(one.shape, partial(load, one)) for ours, one in weights.items()}
        write_model(folder, *info.serialize(shown), check)
    return info


def folder_in_use(folder: Path) -> UserError:
    return UserError(f"{folder} already holds a model or a run. Use another folder.")


def _read(name: str, prefix: str, languages: Languages | None) -> tuple[ModelInfo, dict[str, Deferred]]:
    if kind_of(Path(name)) is Kind.MODEL and not Path(name, CONFIG).exists():
        raise UserError(f"{name} is a model folder already. Use it as it is.")
    published = PublishedModel.open(name.removeprefix("https://huggingface.co/"))
    architecture = published.config.get("model_type")
    if architecture == "bert":
        raise UserError(f"{name} is a BERT, which does not translate. Load it with Bert.from_pretrained.")
    if not isinstance(architecture, str) or architecture not in _READERS:
        raise UserError(
            f"{name} has the architecture {architecture!r}, which cannot be imported. These can: OPUS-MT "
            "('marian'); T5, FLAN-T5 and MADLAD-400 ('t5'); 'mt5'; 'bart'; mBART-50 ('mbart'); M2M-100 and "
            "NLLB-200 without experts ('m2m_100')."
        )
    model = _READERS[architecture](published)
    directions = _directions(model, f"{prefix} " if prefix.endswith(":") else prefix, languages)
    search = {"beam_size": model.beam_size, "length_penalty": 1.0}
    if _takes_whole_texts(model.family, directions):
        search["split"] = False
    licence, warning = _read_licence(published, model.family)
    history = {"parent": {"name": published.name, "revision": published.revision, "licence": licence}}
    info = ModelInfo(
        model.config, STOCK_ATTENTION, model.tokenizer, model.target_tokenizer, search, directions, history
    )
    try:
        info.check()
    except UserError as error:
        raise UserError(f"The files of {name} do not fit each other: {error}") from None
    if warning:
        _warn(warning)
    return info, model.weights


def _takes_whole_texts(family: str, directions: Directions) -> bool:
    """Whether the model may have another task than translating, such as a summary, which needs all a text."""
    if family not in _MULTI_TASK:
        return family == "BART" and not directions.languages
    prefix = directions.default.prompt.prefix
    translates = directions.languages or prefix.lower().startswith("translate")
    # With no prefix, the text itself may begin with the task, and later sentences would lose that.
    return not (prefix and translates)


def _directions(model: Imported, prefix: str, languages: Languages | None) -> Directions:
    group = model.group
    if model.family in _MULTI_TASK and not prefix:
        option = either("prefix=", "--prefix ")
        hint = f'T5 is told its task in words, such as {option}"translate English to German: ".'
        if group and not languages:
            return Directions(usual_direction(group, model.declared), groups=(group,))
        if group and languages and _offers(group, languages):
            return _with_default(group, languages, model.declared)
        _warn(
            f"{hint} Without that, nothing tells it to translate {' to '.join(languages)}."
            if languages
            else hint
        )
    elif group and any(prompt.source_mark is not None for prompt in group.sources.values()):
        sources = {name: prompt._replace(prefix=prefix) for name, prompt in group.sources.items()}
        return _with_default(replace(group, sources=sources), languages, model.declared)
    elif group and not prefix:
        # The model is never told the source language, so accept whichever the user names.
        if languages and not _offers(group, languages):
            group = replace(group, sources={short_tags(*languages)[0]: TaskPrompt(), **group.sources})
        return _with_default(group, languages, model.declared)
    if model.family == "BART" and not languages:
        _warn("Unless it was fine-tuned to, BART does not translate. Fine-tune it with `train --from`.")
    _check_language_token(model, prefix)
    source, target = model.declared
    declared = (source, target) if source and target else languages_in(prefix)
    return Directions(short_tags(*languages) if languages else declared, model.prompt._replace(prefix=prefix))


def _offers(group: Group, languages: Languages) -> bool:
    return bool(Directions(groups=(group,)).find(LanguageRequest(*map(normal_tag, languages))))


def _with_default(group: Group, languages: Languages | None, declared: LanguageRequest) -> Directions:
    offered = Directions(groups=(group,))
    if languages:
        return replace(offered, languages=offered.choose(LanguageRequest(*languages)).languages)
    source, target = usual_direction(group, declared)
    _warn(
        f"This model needs a target language. It translates {describe(offered)}, and {source} to {target} "
        f"unless {_target_option()} asks for another. "
        f"{argument('languages', 'SRC', 'TGT')} sets that default."
    )
    return replace(offered, languages=(source, target))


def _check_language_token(model: Imported, prefix: str) -> None:
    """Refuse an OPUS-MT token that the model lacks, and warn of a prefix that needs one."""
    tokens = getattr(model.tokenizer, "language_tokens", [])
    choices = " ".join(tokens if len(tokens) <= 40 else [*tokens[:40], "..."]) or "none"
    if lead := re.match(LANGUAGE_TOKEN, prefix):
        if lead[0] not in tokens:
            raise UserError(f"This model has no language token {lead[0]}. It has: {choices}")
    elif tokens:
        _warn(f"This model needs a target language. Start {argument('prefix')} with one of: {choices}")
    elif model.family == "MADLAD-400" and not prefix.startswith("<2"):
        _warn(f"This model needs a target language. Start {argument('prefix')} with one, such as <2de>.")


def _read_licence(published: PublishedModel, family: str) -> tuple[str, str | None]:
    """What is known of the model's licence, and a warning if it may forbid commercial use."""
    card, usual = published.card, _LICENCES[family]
    stated = card.get("license_name") or card.get("license")
    text = ", ".join(map(str, stated)) if isinstance(stated, list) else str(stated or "")
    text = "".join(filter(str.isprintable, text))[:200]
    warning = None
    if _NON_COMMERCIAL.search(text):
        warning = f"{published.name} is for non-commercial use only: its licence is {text}."
    elif _NON_COMMERCIAL.search(usual):
        warning = (
            f"{published.name} is an {family} model. Those, and models fine-tuned from them, are for "
            f"non-commercial use only: their licence is {usual}."
        )
    return (text or f"not stated; the original {family} models have {usual}", warning)


def _target_option() -> str:
    return either("`target_language`", "--to")


def _warn(message: str) -> None:
    warnings.warn(message, Adapted, stacklevel=2)
