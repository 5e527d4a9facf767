"""Which two of a table's headings, or of a record's keys, are the source and the target."""

import re
from collections.abc import Sequence
from typing import NamedTuple
from unicodedata import normalize

from keras_transformer.errors import UserError
from keras_transformer.formats.base import Languages, Options
from keras_transformer.formats.choices import listing, matching, missing_languages, only_languages
from keras_transformer.formats.languages import compatible, known_tag, named_language, short_tags

_ROLES = {
    word: role
    for role, words in {
        "source": "source src original input msgid quelle quelltext ausgangstext origen originale "
        "оригинал 원문 原文",
        "target": "target tgt trg translation translated output msgstr ziel zieltext übersetzung cible "
        "traduction traducción destino traduzione tradução перевод 번역 번역문 訳文 翻訳 译文 翻译",
    }.items()
    for word in words.split()
}
# These count only where no other heading has the role.
_WEAK_ROLES = {"text": "source", "sentence": "source", "reference": "target"}
_FILLERS = {"text", "texte", "texto", "sentence", "sentences", "segment", "string", "term", "phrase", "words"}
# Codes of languages that more often head a column of keys or time stamps.
_KEY_HEADINGS = {"id", "no", "nr", "ts", "cat"}
_NOT_PROSE = re.compile(r"[\W\d_]*|CC[- ]BY.*|(?=[!-~]+$)(.*[\d_].*|.*\w[./]\w.*)")


class Heading(NamedTuple):
    language: str | None = None
    role: str | None = None


class Columns(NamedTuple):
    source: int
    target: int
    languages: Languages | None


def read_headings(
    names: Sequence[str], rows: Sequence[Sequence[str]], wanted: Languages | None
) -> list[Heading]:
    """What each of `names` says of its column. `rows` are some of those below."""
    headings = [_heading(name, wanted) for name in names]
    for index, name in enumerate(names):
        if _folded(name) in _KEY_HEADINGS and not any(compatible(name, tag) for tag in wanted or ()):
            needed = not names_two_sides(headings[:index] + headings[index + 1 :])
            sentences = any(" " in row[index].strip() for row in rows if index < len(row))
            if not (holds_prose(rows, index) and (needed or sentences)):
                headings[index] = Heading()
    roles = {heading.role for heading in headings}
    for index, name in enumerate(names):
        if (role := _WEAK_ROLES.get(name.strip().lower())) and role not in roles:
            headings[index] = Heading(role=role)
    return headings


def names_two_sides(headings: Sequence[Heading]) -> bool:
    return len(set(headings) - {Heading()}) >= 2


def holds_prose(rows: Sequence[Sequence[str]], index: int) -> bool:
    """False for a column of numbers, identifiers, language codes or licence notices."""
    values = [row[index].strip()[:200] for row in rows if index < len(row) and row[index].strip()]
    if len(values) > 1 and len(set(values)) == 1 and not values[0].istitle() and known_tag(values[0]):
        return False
    return 2 * sum(not _NOT_PROSE.fullmatch(value) for value in values) >= max(len(values), 1)


def choose_columns(
    where: str, names: Sequence[str], headings: Sequence[Heading], options: Options
) -> Columns:
    tags = [heading.language for heading in headings]
    found = list(filter(None, tags))
    wanted = options.languages
    if options.columns:
        source, target = (_given_column(where, names, column) for column in options.columns)
        if source == target:
            raise UserError(f"--columns names one column twice. {where} has: {describe_columns(names)}.")
        return Columns(source, target, wanted or _declared(tags[source], tags[target]))
    sources, targets = (
        [i for i, h in enumerate(headings) if h.role == role] for role in ("source", "target")
    )
    if len(found) >= 2:
        declared = next((tags[index] for index in sources if tags[index]), None)
        if wanted is None and len(set(found)) > 1:
            wanted = only_languages(where, [found], declared)
        if wanted:
            sources, targets = matching(tags, *wanted), matching(tags, *reversed(wanted))
            if not sources or not targets:
                raise missing_languages(where, wanted, found)
    elif found:
        named = [tags.index(found[0])]
        sources, targets = sources or named, targets or named
        if wanted and matching(tags, wanted[0]) == targets:
            sources, targets = targets, sources
    if len(sources) != 1 or len(targets) != 1 or sources == targets:
        raise ambiguous_columns(where, names)
    return Columns(sources[0], targets[0], wanted)


def find_column(names: Sequence[str], column: str) -> int | None:
    """The place of the column that the user named."""
    folded = [_folded(name) for name in names]
    return folded.index(_folded(column)) if _folded(column) in folded else None


def ambiguous_columns(where: str, names: Sequence[str]) -> UserError:
    return UserError(
        f"{where}: cannot tell which columns are the source and the target among {describe_columns(names)}. "
        "Choose two by name or number with --columns SRC TGT."
    )


def describe_columns(names: Sequence[str]) -> str:
    return listing(f"{number} {name.strip()[:40]!r}" for number, name in enumerate(names, 1) if name.strip())


def _given_column(where: str, names: Sequence[str], column: str) -> int:
    if column.isdecimal() and len(column) < 6 and 1 <= int(column) <= len(names):
        return int(column) - 1
    index = find_column(names, column)
    if index is None:
        raise UserError(
            f"{where} has no column {column!r}. Give --columns two of: {describe_columns(names)}."
        )
    return index


def _declared(source: str | None, target: str | None) -> Languages | None:
    return short_tags(source, target) if source and target else None


def _folded(name: str) -> str:
    return normalize("NFKC", name).strip().lower()


def _heading(name: str, wanted: Languages | None) -> Heading:
    """Reads en-US, German, `Source (EN)`, `text_de`, `English (United States)` and the like."""
    if len(name) > 60:
        return Heading()
    text = _folded(name).removesuffix(":")
    if text in _ROLES:
        return Heading(role=_ROLES[text])
    if language := _language(text, wanted):
        return Heading(language)
    if re.search(r"[.!?,]", text):
        return Heading()
    words = [word for word in re.split(r"[\s_()\[\]:-]+", text) if word and word not in _FILLERS]
    role = next((_ROLES[word] for word in words if word in _ROLES), None)
    rest = [word for word in words if word not in _ROLES]
    if not rest:
        return Heading(role=role)
    if rest[-1] in _KEY_HEADINGS:  # source_id
        return Heading()
    # Without a role word, filler or bracket, two short words are a sentence: "to be", "it is".
    marked = re.search(r"[(\[_]", text) or len(text.split()) > len(rest)
    language = _language("-".join(rest), wanted) if marked else None
    outside, bracket, inside = text.rstrip(")]").replace("[", "(").partition("(")
    if bracket and not language:
        language = known_tag(inside) if named_language(outside) else None
        language = language or _language(outside.strip(), wanted)
    return Heading(language, role) if language else Heading()


def _language(text: str, wanted: Languages | None) -> str | None:
    if language := known_tag(text) or named_language(text):
        return language
    # A language with no two-letter code is recognised once the user names it.
    plausible = wanted and re.fullmatch(r"[a-z]{3}([-_]\w+)?", text)
    return text if plausible and any(compatible(text, tag) for tag in wanted or ()) else None
