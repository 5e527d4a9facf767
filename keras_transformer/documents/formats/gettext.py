"""Gettext catalogues (PO files), as corpora and as documents to translate.

polib reads a whole file at once and rewrites its layout. Giving it one entry at a time keeps memory flat,
and keeps each entry's own lines for writing back.
"""

import gettext
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import polib
from babel.messages.plurals import PLURALS

from keras_transformer.data.readers.report import Pair, ReadOptions, Report, Row
from keras_transformer.documents.formats.po_messages import Source, accelerator_markers
from keras_transformer.documents.formats.wrapping import visible
from keras_transformer.documents.segments import DeclaredLanguages, Marked, Segment
from keras_transformer.errors import UserError
from keras_transformer.files.reading import MAX_LINE, InputFile, preview, read_lines, too_long
from keras_transformer.languages.tags import (
    Languages,
    compatible,
    missing_languages,
    normal_tag,
    primary,
    short_tags,
)

_MAX_PLURAL_FORMS = 20
_NO_LANGUAGE = ("", "LANGUAGE", "LL", "ll", "ll_CC", "xx", "xx_XX")  # as in templates
_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)"')
_STATEMENT = re.compile(rf"(msgctxt|msgid|msgid_plural|msgstr(?:\[\d\d?\])?)?((?:\s*{_STRING.pattern})*+)")
_MSGID = re.compile(r"msgid\b")
_OBSOLETE_MARK = re.compile(r"^#~(?!\|)\s*")
_ESCAPE = re.compile(r"(?P<bytes>(?:\\[0-7]{1,3}|\\x[\da-fA-F]{1,2})+)|\\.")
_CHARSET = re.compile(r'^[ \t]*"Content-Type:[^"]*charset=([\w-]+)', re.IGNORECASE | re.MULTILINE)
_OTHER_CHARSET = re.compile(r"(?<=charset=)(?!utf-8)[\w-]+", re.IGNORECASE)

# polib would end a line at each of these. Decoded text never holds a lone surrogate, so those stand in.
_BREAKS = "\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_HIDE_BREAKS = {ord(character): 0xD800 + index for index, character in enumerate(_BREAKS)}
_SHOW_BREAKS = {stand_in: code for code, stand_in in _HIDE_BREAKS.items()}


@dataclass(frozen=True)
class _Entry:
    """One message of a catalogue, or its header."""

    lines: list[str]  # as the file has them, from the first comment on
    line: int  # the number of the msgid's line
    sources: tuple[str, ...] = ()  # msgid, then any msgid_plural; empty for the header and obsolete entries
    targets: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    header: dict[str, str] | None = None
    obsolete: bool = False


@dataclass(frozen=True)
class _Plurals:
    """How many forms the target language has, and which of them is for one thing."""

    count: int = 2
    singular: int = 0

    @classmethod
    def declared(cls, header: dict[str, str]) -> "_Plurals | None":
        match = re.search(r"nplurals\s*=\s*(\d\d?)\s*;\s*plural\s*=([^;]+)", header.get("plural-forms", ""))
        if not match or not 1 <= int(match[1]) <= _MAX_PLURAL_FORMS:
            return None
        try:
            return cls(int(match[1]), gettext.c2py(match[2])(1))
        except (ValueError, ArithmeticError, SyntaxError):
            return cls(int(match[1]))

    def pick(self, texts: Sequence[str], form: int) -> str:
        """Of a singular and a plural, the one that goes with `form`. A language's only form is a plural."""
        return texts[0] if form == self.singular and self.count > 1 else texts[-1]


class PoCorpus:
    """A catalogue's finished translations as pairs, one for each plural form."""

    kind = "PO"

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self._file, self._encoding = file, options.encoding
        header = next((entry.header for entry in self._entries()), None) or {}
        self._plurals = _Plurals.declared(header) or _Plurals()
        source, target = header.get("x-source-language") or "en", header.get("language", "").partition("@")[0]
        self.languages = wanted = options.languages
        self._backwards = False
        if target and not wanted:
            self.languages = None if source == target else short_tags(source, target)
        elif target and wanted and not compatible(target, wanted[1]):
            self._backwards = compatible(target, wanted[0])
            if not self._backwards:
                raise missing_languages(file, wanted, (source, target))

    def rows(self, report: Report) -> Iterator[Row]:
        for entry in self._entries():
            if entry.obsolete:
                report.skip("obsolete", f"line {entry.line}")
            elif entry.sources and "fuzzy" in entry.flags and any(entry.targets):
                report.skip("fuzzy", Pair(entry.sources[0], entry.targets[0], entry.line))
            else:
                for source, target in self._forms(entry):
                    if source.strip() and target.strip():
                        yield (
                            (target, source, entry.line) if self._backwards else (source, target, entry.line)
                        )
                    else:
                        report.skip("untranslated", Pair(source, target, entry.line))

    def _entries(self) -> Iterator[_Entry]:
        lines = read_lines(self._file, self._encoding, declared_charset(self._file.head()))
        return _read_entries(lines, self._file)

    def _forms(self, entry: _Entry) -> list[tuple[str, str]]:
        if len(entry.targets) == 1:  # a language with one form uses it for both numbers
            return [(source, entry.targets[0]) for source in entry.sources]
        plurals = replace(self._plurals, count=len(entry.targets))
        return [(plurals.pick(entry.sources, form), target) for form, target in enumerate(entry.targets)]


class PoDocument:
    """A catalogue to translate. Empty entries are filled in and marked fuzzy; no other line changes.

    An entry with a plural, or with ICU branches, has several segments, and is filled only if all are done.
    """

    def __init__(self, text: str, name: object, languages: Languages | None) -> None:
        self._entries = list(_read_entries(text.split("\n"), name))
        header = next((entry.header for entry in self._entries if entry.header), {})
        _check_language(header, name, languages)
        self._plurals = _Plurals.declared(header)
        markers = accelerator_markers(source for entry in self._entries for source in entry.sources)
        self.skipped: list[tuple[int, str]] = []
        self._empty: list[tuple[_Entry, list[Source]]] = []
        for entry in self._entries:
            if entry.sources and not any(entry.targets):
                try:
                    self._empty.append((entry, [Source(source, markers) for source in entry.sources]))
                except ValueError as problem:
                    self.skipped.append((entry.line, f"it is not a valid ICU message: {problem}"))
        self._messages = [
            (entry, message) for entry, sources in self._empty for one in sources for message in one.messages
        ]
        self.segments: Sequence[Segment] = [
            Segment(entry.line, message.content) for entry, message in self._messages
        ]

    @staticmethod
    def stated(text: str, name: object) -> DeclaredLanguages:
        header = next((entry.header for entry in _read_entries(text.split("\n"), name) if entry.header), {})
        return DeclaredLanguages(_language(header, "x-source-language"), _language(header, "language"))

    def declare(self, language: str) -> None:
        """Fill in what a template's header leaves open: its language, and that language's plural forms."""
        index = next((index for index, entry in enumerate(self._entries) if entry.header), None)
        if index is None:
            return
        entry, fields = self._entries[index], {}
        code, *rest = normal_tag(language).split("-")
        locale = "_".join([code, *(part.title() if len(part) == 4 else part.upper() for part in rest)])
        if not _language(entry.header or {}, "language"):
            fields["Language"] = locale
        if not self._plurals and (rule := PLURALS.get(locale) or PLURALS.get(primary(language))):
            fields["Plural-Forms"] = "nplurals={}; plural={};".format(*rule)
            self._plurals = _Plurals.declared({"plural-forms": fields["Plural-Forms"]})
        if fields:
            self._entries[index] = replace(entry, lines=_with_fields(entry.lines, fields))

    def fits(self, index: int, translation: Marked) -> bool:
        """A new % or brace breaks a string that is flagged as a format, even one with no placeholder."""
        entry, message = self._messages[index]
        old, new = visible(message.content), visible(translation)
        formatted = any(flag.endswith("-format") and not flag.startswith("no-") for flag in entry.flags)
        if formatted and any(new.count(sign) != old.count(sign) for sign in "%{}"):
            return False
        return message.fits(translation)

    def render(self, translations: Sequence[Marked | None]) -> str:
        filled = {}
        remaining = iter(translations)
        for entry, sources in self._empty:
            own = [
                [one for one in islice(remaining, len(source.messages)) if one is not None]
                for source in sources
            ]
            if list(map(len, own)) == [len(source.messages) for source in sources]:
                filled[entry.line] = list(map(Source.render, sources, own))
        lines = []
        for entry in self._entries:
            if entry.header is not None:  # the output is UTF-8, whatever the input was
                lines += [_OTHER_CHARSET.sub("UTF-8", line) for line in entry.lines]
            elif texts := filled.get(entry.line):
                lines += self._fill(entry, texts)
            else:
                lines += entry.lines
        return "\n".join(lines)

    def _fill(self, entry: _Entry, texts: Sequence[str]) -> list[str]:
        lines = list(entry.lines)
        start, stop = _msgstr_span(lines)
        if len(texts) == 1:
            lines[start:stop] = _statement("msgstr", texts[0])
        else:
            plurals = self._plurals or _Plurals(len(entry.targets))
            lines[start:stop] = [
                line
                for form in range(plurals.count)
                for line in _statement(f"msgstr[{form}]", plurals.pick(texts, form))
            ]
        if "fuzzy" not in entry.flags:
            place = next(i for i, line in enumerate(lines) if line.lstrip().startswith(("#,", "#|", "msg")))
            if lines[place].lstrip().startswith("#,"):
                lines[place] = lines[place].replace("#,", "#, fuzzy,", 1)
            else:
                lines.insert(place, "#, fuzzy")
        return lines


def _msgstr_span(lines: list[str]) -> tuple[int, int]:
    start = next(index for index, line in enumerate(lines) if line.lstrip().startswith("msgstr"))
    return start, max(index for index, line in enumerate(lines) if line.strip()) + 1


def _with_fields(lines: list[str], fields: dict[str, str]) -> list[str]:
    """A header's lines, with these fields replaced or added."""
    start, stop = _msgstr_span(lines)
    text = polib.unescape("".join(_STRING.findall("".join(lines[start:stop])))).removesuffix("\n") + "\n"
    for field, value in fields.items():
        text, found = re.subn(rf"(?im)^{field}:.*", f"{field}: {value}", text)
        if not found:
            text += f"{field}: {value}\n"
    return [*lines[:start], *_statement("msgstr", text), *lines[stop:]]


def _language(header: dict[str, str], field: str) -> str | None:
    stated = re.split("[@.]", header.get(field, ""))[0].strip()
    return None if stated in (*_NO_LANGUAGE, "C") else stated


def _check_language(header: dict[str, str], name: object, languages: Languages | None) -> None:
    stated = _language(header, "language")
    if languages and stated and not compatible(stated, languages[1]):
        raise UserError(
            f"{name} is a catalogue for {stated:.40}, but the model translates into {languages[1]}. "
            "Use a model for that language, or correct `Language:` in the catalogue's header."
        )


def _statement(keyword: str, text: str) -> list[str]:
    """The lines for `keyword "text"`, with one string for each line of the text."""
    strings = [f'"{polib.escape(line)}"' for line in re.findall(r"[^\n]*\n|[^\n]+", text)]
    return [f"{keyword} {strings[0]}"] if len(strings) == 1 else [f'{keyword} ""', *strings]


def declared_charset(head: bytes) -> str | None:
    """The encoding that the header of a catalogue names."""
    match = _CHARSET.search(preview(head).replace("\r", "\n"))
    return match[1] if match else None


def looks_like_catalogue(text: str) -> bool:
    """Whether `text`, the start of a file without leading space, has a message in it."""
    patterns = r"\A(#|msg)", r'(^|[\r\n])msgid\s+"', r'[\r\n]msgstr(\[0\])?\s+"'
    return all(re.search(pattern, text) for pattern in patterns)


def _read_entries(lines: Iterable[str], name: object) -> Iterator[_Entry]:
    """Every line is in exactly one entry; comments after the last message make an entry with no text."""
    own: list[str] = []
    first, size, has_msgstr = 1, 0, False
    for number, line in enumerate(lines, 1):
        text = _uncommented(line)
        if has_msgstr and text and not text.startswith(('"', "msgstr")):
            yield _parse(own, first, name)
            own, first, size, has_msgstr = [], number, 0, False
        own.append(line)
        size += len(line) + 1
        if size > MAX_LINE:
            raise too_long(name, number, "catalogue entry")
        has_msgstr = has_msgstr or text.startswith("msgstr")
    if own:
        yield _parse(own, first, name)


def _uncommented(line: str) -> str:
    """A line without the #~ that marks an obsolete entry."""
    return _OBSOLETE_MARK.sub("", line.strip())


def _parse(lines: list[str], first: int, name: object) -> _Entry:
    """The entry in `lines`, which start at line number `first`."""
    numbered = list(enumerate(map(str.strip, lines), first))
    msgids = [number for number, text in numbered if _MSGID.match(_uncommented(text))]
    statements = [_for_polib(text, name, number) for number, text in numbered]
    line = msgids[-1] if msgids else first
    if not any(statement.startswith(("msgid", "msgstr")) for statement in statements):
        return _Entry(lines, line, obsolete=bool(msgids))
    if len(msgids) != 1 or not any(statement.startswith("msgstr") for statement in statements):
        raise _malformed(name, line)
    try:
        parsed = polib.pofile("\n".join(statements).translate(_HIDE_BREAKS), encoding="utf-8")
    except OSError:
        raise _malformed(name, line) from None
    if not parsed:
        return _Entry(lines, line, header={key.lower(): value for key, value in parsed.metadata.items()})
    entry = parsed[0]
    sources, targets = [entry.msgid], [entry.msgstr]
    if entry.msgid_plural:
        sources.append(entry.msgid_plural)
        targets = [form for _, form in sorted(entry.msgstr_plural.items())] or targets
    sources, targets = ([text.translate(_SHOW_BREAKS) for text in side] for side in (sources, targets))
    return _Entry(lines, line, tuple(sources), tuple(targets), tuple(entry.flags))


def _for_polib(text: str, name: object, line: int) -> str:
    """A line spelled the one way that polib reads rightly, or nothing for a comment.

    polib needs a space and one string after a keyword, and where the closing quote is missing it silently
    drops the last character.
    """
    if text.startswith("#,"):
        return f"#, {text[2:]}"
    if not text or text.startswith("#"):
        return ""
    match = _STATEMENT.fullmatch(text)
    if not match:
        raise _malformed(name, line)
    string = "".join(_without_rare_escapes(part, name, line) for part in _STRING.findall(match[2]))
    return f'{match[1] or ""} "{string}"'


def _without_rare_escapes(string: str, name: object, line: int) -> str:
    """polib would keep C's octal and hexadecimal escapes, and the bell's, as text."""

    def replace(escape: re.Match[str]) -> str:
        if not escape["bytes"]:
            return "\a" if escape[0] == "\\a" else escape[0]
        codes = escape[0].split("\\")[1:]
        return polib.escape(bytes(int(c[1:], 16) if c[0] == "x" else int(c, 8) for c in codes).decode())

    try:
        return _ESCAPE.sub(replace, string)
    except ValueError:
        raise UserError(
            f"{name}, line {line}: the escaped bytes here are not UTF-8. Write the characters themselves, "
            "or convert the file with `msgconv --to-code=UTF-8 --no-escape`."
        ) from None


def _malformed(name: object, line: int) -> UserError:
    return UserError(
        f"{name}, line {line}: this is not valid gettext. Look for a missing quote, msgid or msgstr; "
        "`msgfmt --check` lists every fault."
    )
