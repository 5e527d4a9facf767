"""Opening a document in its direction, and translating strings of HTML or Markdown."""

import re
import warnings
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING

from keras_transformer.documents.file import DocumentFile
from keras_transformer.documents.outcomes import Outcome, fitted, translate_segments
from keras_transformer.documents.segments import Document
from keras_transformer.documents.targets import for_model, is_latin_serbian, target_tag
from keras_transformer.errors import Adapted
from keras_transformer.inference import translating
from keras_transformer.inference.options import SearchOptions
from keras_transformer.inference.requests import Engine, Request
from keras_transformer.inference.results import Hypothesis, Translation, warning_codes
from keras_transformer.languages.choosing import Declaration, for_document, without_tag
from keras_transformer.languages.directions import Direction, Directions, LanguageRequest
from keras_transformer.languages.tags import Languages
from keras_transformer.text.glossary import Glossary

if TYPE_CHECKING:
    from keras_transformer.memory.memory import TranslationMemory

_FORMATS = {"html": "HTML", "markdown": "Markdown"}
# These declarations are doubtful: Word records the keyboard's language, and `locale` may be a message.
_DECLARATIONS = dict.fromkeys(("DOCX", "JSON"), Declaration.DOUBTFUL)
_DECLARATIONS |= dict.fromkeys(("PO", "XLIFF"), Declaration.BINDING)
_DECLARES_LANGUAGE = re.compile(r"<\w[^<>]*\slang\s*=", re.IGNORECASE)


def open_document(
    file: DocumentFile,
    directions: Directions,
    asked: LanguageRequest,
    warn: Callable[[str], None],
    assumed: Languages | None = None,
) -> tuple[Direction, Document]:
    """Choose a file's direction and parse the file. `assumed` is used if the model names no languages."""
    declared, trust = LanguageRequest(*file.stated()), _DECLARATIONS.get(file.kind, Declaration.LIKELY)
    if directions.languages:
        usual_source = "en" if file.kind == "PO" else None  # gettext assumes English sources.
        wanted, stated = for_model(asked, directions), for_model(declared, directions)
        direction = for_document(directions, wanted, file.name, stated, trust, warn, usual_source)
    else:
        direction = directions.choose(asked)
    languages, target = direction.languages or assumed, declared.target
    if languages:
        # The document keeps its own spelling: zh_TW, where the model says zh-hant.
        target = target or target_tag(asked.target, languages[1])
        languages = (languages[0], target if direction.languages or not declared.target else languages[1])
    document = file.open(languages)
    if target:
        document.declare(target)
    if is_latin_serbian(target):
        document.segments = [segment._replace(romanized=True) for segment in document.segments]
    return direction, document


def translate_markup(
    engine: Engine,
    texts: list[str],
    asked: list[LanguageRequest],
    format: str,
    options: SearchOptions,
    glossary: Glossary,
    memory: "TranslationMemory | None" = None,
) -> list[Translation]:
    """Translate texts that are each a document or a fragment of one, in "html" or "markdown"."""
    directions = engine.directions
    files, documents, rows_by_direction = [], [], dict[Direction, list[int]]()
    for row, given in enumerate(texts):
        wanted, text = without_tag(directions, given, asked[row])
        files.append(DocumentFile.from_text(_FORMATS[format], text, f"texts[{row}]"))
        direction, document = open_document(files[row], directions, wanted, _warn)
        if not direction.languages and _DECLARES_LANGUAGE.search(text):
            _warn("The languages are not known, so `lang` attributes stay as they are. Set them yourself.")
        documents.append(document)
        rows_by_direction.setdefault(direction, []).append(row)
    outcomes: dict[int, list[Outcome]] = {}
    for direction, rows in rows_by_direction.items():  # The documents of a direction share the batches.
        segments = [segment for row in rows for segment in documents[row].segments]
        like = Request("", direction, options, glossary, memory=memory)
        found = iter(translate_segments(segments, like, partial(translating.translate, engine)))
        for row in rows:
            outcomes[row] = fitted(documents[row], [next(found) for _ in documents[row].segments])
    return [_as_one(files[row], documents[row], outcomes[row]) for row in range(len(texts))]


def _warn(message: str) -> None:
    warnings.warn(message, Adapted, stacklevel=2)


def _as_one(file: DocumentFile, document: Document, outcomes: list[Outcome]) -> Translation:
    text = file.render(document, [outcome.content for outcome in outcomes]).decode()
    codes = {code for outcome in outcomes for code in outcome.warnings}
    if document.skipped or any(outcome.content is None for outcome in outcomes):
        codes.add("untranslated")
    score = fmean([outcome.score for outcome in outcomes if outcome.score is not None] or [0.0])
    matches = [outcome.match for outcome in outcomes]
    match = min(one or 0.0 for one in matches) if any(matches) else None
    return Translation(
        text, score, "cut" in codes, (Hypothesis(text, score),), (), warning_codes([], codes), match
    )
