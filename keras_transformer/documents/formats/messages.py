"""An application's messages in JSON, as i18next, FormatJS, vue-i18n, Flutter and Chrome keep them."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from keras_transformer.documents.formats import icu
from keras_transformer.documents.segments import (
    OBJECT,
    Anchor,
    Close,
    DeclaredLanguages,
    Document,
    Inline,
    Marked,
    Open,
    Segment,
    Verbatim,
    has_letters,
    is_count,
    joined,
    paired_tags,
    visible,
)
from keras_transformer.errors import UserError
from keras_transformer.files.reading import MAX_DEPTH
from keras_transformer.languages.tags import Languages

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_STRING_OR_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*[\s\S]*?(?:\*/|\Z)")
_TOKEN = re.compile(rf"({_STRING})(\s*:)?|[\[\]{{}},]")
_MARK = re.compile(
    r"""
      (?P<word> <(?P<code>code|kbd|samp|var)\b[^<>]*>[^<]*</(?P=code)>
        | '[{}][^'\s]*'                                 # quoted in ICU, and a placeholder elsewhere
        | \{\{[^{}]*\}\} | [$%]?\{[^{}]*\} | [{}] | \$t\((?:[^()]|\([^()]*\))*\)
        | \$\w+\$ | \$\d+\b(?![.,]\d) | \$\$            # Chrome
        | @(?:\.\w+)?:(?:\([\w.-]+\)|[\w.-]*\w)         # vue-i18n
        | (?<![\w:]):[a-z_]\w+\b:?                      # Laravel, and an emoji's name
        | &\#?\w+; | \ufffc )
    | </?(?P<tag>[A-Za-z][\w:-]*|\d+)(?:\s[^<>]*)?/?>
    """,
    re.VERBOSE,
)
# vue-i18n and Laravel have a bar between plural forms. Laravel's may begin with their range: `[2,*]`.
_BAR = re.compile(r"\|\s*(?:\{\d+\}|\[\d+, ?(?:\d+|\*)\])?|\A\{\d+\}(?=[^|]*\|\s*[{\[]\d)|\A\[\d+, ?\d+\]")
_OPENS_SYNTAX = re.compile(r"<(?:[A-Za-z/!?]|\Z)|\$t\(")
_NOT_PROSE = re.compile(
    r"""
      (?:[a-z][a-z0-9+.-]*://|(?:mailto|tel|data|urn):|www\.|[.~]*/)\S+ | [^\s@]+@[^\s@]+
    | \#[0-9a-fA-F]{3,8} | (?:rgb|hsl)a?\([^()]*\) | [0-9a-fA-F]{8}[0-9a-fA-F-]* | -?[\d.]+[a-z%]{1,4}
    | (?=[^_]*_)[\w.-]+ | [a-z]+[A-Z]\w* | [\w/-]+(?:\.[\w-]{2,})+
    | [a-z]{2,3}-[A-Z]{2} | ltr | rtl | true | false
    | (?:(?:[yY]{2,4}|M{1,4}|[dD]{1,4}|E{3,4}|[Hh]{1,2}|mm|ss|a)(?:[ ,./:-]+|\Z)){2,}    # a date's format
    """,
    re.VERBOSE | re.ASCII,
)
_LOCALE = re.compile(r"[a-z]{2,3}(?:[_-][A-Za-z0-9]+)*")
_DOUBLED_APOSTROPHE = re.compile(r"(?<=\w)''(?=\w)")  # ICU's and Java's apostrophe
_METADATA = {"description", "placeholders", "meaning", "context", "comment", "id", "file"}
_SETTINGS = {"align", "class", "color", "icon", "id", "type", "variant"}  # as in `"icon": "home"`


class _JsonString(NamedTuple):
    """A string that is a value, and the keys that lead to it. In an array, the key is the index."""

    path: tuple[str | int, ...]
    text: str
    start: int
    end: int
    line: int


@dataclass(eq=False)
class _Branch:
    """A message, or one branch or plural form of it, with the source of each of its marks."""

    content: Marked
    sources: dict[Inline, icu.Message]
    ordered: set[Inline]  # the marks that must not change places with each other
    in_icu: bool


class _JsonMessage(NamedTuple):
    """A string with prose in it."""

    string: _JsonString
    message: icu.Message | None  # None if it has no ICU plural or select
    branches: list[_Branch]


class JsonDocument(Document):
    """A file of messages, of which only the values that are prose change."""

    def __init__(self, text: str, name: object, languages: Languages | None) -> None:
        self.segments: list[Segment] = []
        self.skipped: list[tuple[int, str]] = []
        self._text, self._languages = text, languages
        self._branches: list[_Branch] = []  # by segment
        self._messages: list[_JsonMessage] = []
        self._locales: list[_JsonString] = []
        strings, data = _read(text, name)
        message_key = _message_key(data)
        paths = {string.path for string in strings}
        for string in strings:
            if _is_locale(string):
                self._locales.append(string)
            elif not _is_metadata(string.path, message_key) and _is_prose(string):
                self._add(string)
                self._check_plural_keys(string, paths)

    @classmethod
    def stated(cls, content: str, name: object) -> DeclaredLanguages:
        locales = (string.text for string in _read(content, name)[0] if _is_locale(string))
        return DeclaredLanguages(next(locales, None))

    def fits(self, index: int, translation: Marked) -> bool:
        branch = self._branches[index]
        content, ordered = branch.content, branch.ordered
        if translation == content:
            return True
        if [part for part in translation if part in ordered] != [part for part in content if part in ordered]:
            return False
        # Only ICU can escape a brace, and no escape for a tag or a reference works in every framework.
        prose = [re.sub("[{}|]", "_", p) if branch.in_icu else p for p in translation if isinstance(p, str)]
        return not any("|" in part or _MARK.search(part) or _OPENS_SYNTAX.search(part) for part in prose)

    def render(self, translations: Sequence[Marked | None]) -> str:
        changes = self.changes(translations).items()
        changed = {self._branches[index]: new for index, new in changes if new and self.fits(index, new)}
        edits = [(string, self._languages[1]) for string in self._locales] if self._languages else []
        for value in self._messages:
            if any(branch in changed for branch in value.branches):
                edits.append((value.string, _written(value, changed)))
        parts, at = [], 0
        for string, text in sorted(edits, key=lambda edit: edit[0].start):
            # Half of a surrogate pair can only be written as an escape.
            literal = json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()
            parts += [self._text[at : string.start], literal]
            at = string.end
        return "".join([*parts, self._text[at:]])

    def _add(self, string: _JsonString) -> None:
        try:
            message = icu.parse(string.text)
        except ValueError as error:
            self.skipped.append((string.line, f"it is no valid ICU message, since {error}"))
            return
        if message is not None:
            self._check_plurals(string.line, message)
            branches = [_marked(run, in_icu=True) for run in icu.text_runs(message)]
        else:
            text = _DOUBLED_APOSTROPHE.sub("'", string.text)
            branches = [_marked((form,), in_icu=False) for form in _forms(text)]
        for branch in branches:
            if has_letters(visible(branch.content)):
                self.segments.append(Segment(string.line, branch.content, string.path))
                self._branches.append(branch)
        self._messages.append(_JsonMessage(string, message, branches))

    def _check_plurals(self, line: int, message: icu.Message) -> None:
        arguments = [*icu.complex_arguments(message)]
        if any(argument.kind == "selectordinal" for argument in arguments):
            self.skipped.append((line, "the endings of its ordinal numbers, such as #st: correct them"))
        plurals = [dict(argument.branches) for argument in arguments if argument.kind == "plural"]
        self._report_forms(line, lambda form: all(form in keys for keys in plurals))

    def _check_plural_keys(self, string: _JsonString, paths: set[tuple[str | None, ...]]) -> None:
        """i18next has a key for each form, such as `file_other`, and Rails an object of them."""
        *parents, key = string.path or (None,)
        if isinstance(key, str) and re.search("(?:^|_)other$", key):
            stem = key.removesuffix("other")
            if (*parents, stem + "one") in paths:
                self._report_forms(string.line, lambda form: (*parents, stem + form) in paths)

    def _report_forms(self, line: int, has: Callable[[str], bool]) -> None:
        if self._languages and (lacks := [f for f in icu.new_plural_forms(self._languages) if not has(f)]):
            forms = ", ".join(lacks)
            self.skipped.append((line, f"the plural forms that {self._languages[1]} also needs: add {forms}"))


def _is_locale(string: _JsonString) -> bool:
    return string.path in (("@@locale",), ("locale",)) and bool(_LOCALE.fullmatch(string.text))


def _read(text: str, name: object) -> tuple[list[_JsonString], object]:
    """The string values, in their order, and the whole file's value."""
    # Chrome and many editors allow comments.
    text = _STRING_OR_COMMENT.sub(lambda match: match[1] or re.sub(".", " ", match[0]), text)
    found = []
    path: list[str | int] = []
    line, at = 1, 0
    for token in _TOKEN.finditer(text):
        line, at = line + text.count("\n", at, token.start()), token.start()
        if token[0] in "[{":
            path.append(0)
            if len(path) > MAX_DEPTH:
                raise UserError(f"{name}, line {line}: it is nested more than {MAX_DEPTH} deep. Flatten it.")
        elif token[0] in "]}":
            del path[-1:]
        elif token[0] == ",":
            if path and isinstance(path[-1], int):
                path[-1] += 1
        elif token[2]:
            path[-1:] = [token[1]]
        else:
            found.append((tuple(path), token, line))
    try:
        data = json.loads(text, parse_int=float)  # an int of many digits takes quadratic time
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if cause == "Invalid control character" and text[error.pos] == "\n":
            cause = "Unterminated string"
        raise UserError(
            f"{name}, line {error.lineno}: this is not valid JSON ({cause}, column {error.colno}). "
            "Correct it there, or at the end of the line before."
        ) from None
    decoded = cache(json.loads)
    return [
        _JsonString(
            tuple(decoded(key) if isinstance(key, str) else key for key in keys),
            json.loads(token[1]),
            *token.span(),
            line,
        )
        for keys, token, line in found
    ], data


def _message_key(data: object) -> str | None:
    """The key of each entry's text, if entries are objects with notes for translators, as Chrome's are."""
    for key in ("message", "defaultMessage"):
        if isinstance(data, dict) and all(
            isinstance(entry, dict) and key in entry and entry.keys() <= {key, *_METADATA}
            for entry in data.values()
        ):
            return key
    return None


def _is_metadata(path: tuple[str | None, ...], message_key: str | None) -> bool:
    if message_key:
        return path[1:] != (message_key,)
    return any(isinstance(key, str) and (key.startswith("@") or key == "$schema") for key in path)


def _is_prose(string: _JsonString) -> bool:
    key = string.path[-1] if string.path else None
    is_setting = key in _SETTINGS and string.text != key and re.fullmatch("[a-z-]+", string.text)
    return not (is_setting or _NOT_PROSE.fullmatch(string.text))


def _forms(text: str) -> list[str]:
    """The plural forms of a message, and the bars between them. A bar inside a mark is ignored."""
    masked = _MARK.sub(lambda mark: mark[0].replace("|", " "), text)
    edges = [0, *(edge for bar in _BAR.finditer(masked) for edge in bar.span()), len(text)]
    return [text[start:end] for start, end in pairwise(edges)]


def _marked(run: icu.Message, in_icu: bool) -> _Branch:
    # A tag may have an argument inside it, so each argument is one character of the text that is searched.
    items = [item for part in run for item in (part if isinstance(part, str) else [part])]
    text = "".join(item if isinstance(item, str) else OBJECT for item in items)
    matches = [*_MARK.finditer(text)]
    tags = {number: one[0] for number, one in enumerate(matches) if one["tag"] and not _is_empty_tag(one)}
    partners = dict(paired_tags(tags))
    closing = {last: first for first, last in partners.items()}
    parts: list[Inline] = []
    sources: dict[Inline, icu.Message] = {}
    ordered: set[Inline] = set()
    at = 0
    for number, match in enumerate(matches):
        mark: Inline
        if match["word"]:
            first = items[match.start()]
            mark = Verbatim(number, is_count(first.source if isinstance(first, icu.Argument) else match[0]))
        elif number in partners or number in closing:
            mark = Open(number) if number in partners else Close(closing[number])
        else:
            mark = Anchor(number)
        if match[0] in ("{}", "{", "}") or (isinstance(mark, Anchor) and not _is_empty_tag(match)):
            ordered.add(mark)
        parts += [text[at : match.start()], mark]
        sources[mark], at = tuple(items[match.start() : match.end()]), match.end()
    return _Branch(joined([*parts, text[at:]]), sources, ordered, in_icu)


def _is_empty_tag(match: re.Match[str]) -> bool:
    return match[0].endswith("/>") or match["tag"].lower() in ("br", "hr", "img", "wbr")


def _unmarked(branch: _Branch, content: Marked) -> icu.Message:
    sources = [(part,) if isinstance(part, str) else branch.sources[part] for part in content]
    return tuple(item for source in sources for item in source)


def _written(value: _JsonMessage, changed: dict[_Branch, Marked]) -> str:
    if value.message is not None:
        branches = (_unmarked(branch, changed.get(branch, branch.content)) for branch in value.branches)
        return icu.write(value.message, branches)
    doubles = bool(_DOUBLED_APOSTROPHE.search(value.string.text))
    texts = []
    for branch in value.branches:
        content = changed.get(branch, branch.content)
        for part, following in zip(content, [*content[1:], None], strict=False):
            if not isinstance(part, str):
                part = "".join(map(str, branch.sources[part]))
            elif doubles:
                part = part.replace("'", "''")
            elif part.endswith("'") and isinstance(following, Verbatim) and branch in changed:
                part = part[:-1] + "’"  # ICU would read `l'{name}` as a quotation
            texts.append(part)
    return "".join(texts)
