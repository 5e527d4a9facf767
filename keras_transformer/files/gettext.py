"""The entries of a gettext catalogue (a PO file or a compiled one), read one at a time.

polib and Babel load a whole catalogue and rewrite its layout. A corpus must be streamed, and a translated
catalogue must keep the lines of every entry that we do not fill.
"""

import gettext
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from keras_transformer.errors import UserError, argument
from keras_transformer.files.reading import COMPILED_CATALOGUE, MAX_LINE, too_long

_MAX_PLURAL_FORMS = 20
_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)"')
_STATEMENT = re.compile(rf"(msgctxt|msgid|msgid_plural|msgstr(?:\[\d\d?\])?)?((?:\s*{_STRING.pattern})*+)")
_KEYWORD_ORDER = re.compile(r"(msgctxt )?msgid( msgid_plural)?( msgstr|( msgstr\[\d+\])+)")
_OBSOLETE_MARK = re.compile(r"^#~(?!\|)\s*")
_CHARSET = re.compile(rb'^[ \t]*"Content-Type:[^"]*charset=([\w-]+)', re.IGNORECASE | re.MULTILINE)
_ESCAPE = re.compile(r"(?P<bytes>(?:\\[0-7]{1,3}|\\x[\da-fA-F]{1,2})+)|\\(?P<letter>.)")
_ESCAPED = dict(zip('abfnrtv"\\', '\a\b\f\n\r\t\v"\\', strict=True))
_ESCAPING = {ord(character): f"\\{letter}" for letter, character in _ESCAPED.items()}


@dataclass(frozen=True)
class Entry:
    """One message of a catalogue, or its header."""

    lines: list[str]  # as the file has them, from the first comment on
    line: int  # the number of the msgid's line
    sources: tuple[str, ...] = ()  # msgid, then any msgid_plural; empty for the header and obsolete entries
    targets: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    header: dict[str, str] | None = None  # the header's fields, with their names in lower case
    obsolete: bool = False
    context: str | None = None  # msgctxt

    @property
    def earlier_sources(self) -> tuple[str, ...]:
        """The msgid and msgid_plural that a fuzzy translation was made for, which follow #|."""
        lines = (line.strip()[2:].strip() for line in self.lines if line.lstrip().startswith("#|"))
        statements: list[list[str]] = [[""]]
        for match in filter(None, map(_STATEMENT.fullmatch, lines)):
            if match[1]:
                statements.append([match[1]])
            statements[-1] += _STRING.findall(match[2])
        sources = ("".join(strings) for keyword, *strings in statements if keyword.startswith("msgid"))
        return tuple(_unescape(source, "The catalogue", self.line) for source in sources)


@dataclass(frozen=True)
class Plurals:
    """How many plural forms the target language has, and which of them is the singular."""

    count: int = 2
    singular: int = 0
    rule: str = "n != 1"

    @classmethod
    def declared(cls, header: dict[str, str]) -> "Plurals | None":
        match = re.search(r"nplurals\s*=\s*(\d\d?)\s*;\s*plural\s*=([^;]+)", header.get("plural-forms", ""))
        if not match or not 1 <= int(match[1]) <= _MAX_PLURAL_FORMS:
            return None
        try:
            return cls(int(match[1]), gettext.c2py(match[2])(1), match[2])
        except (ValueError, ArithmeticError, SyntaxError):
            return cls(int(match[1]))

    def numbers(self, among: Sequence[str]) -> list[tuple[str, ...]]:
        """For each form, those of these whole numbers that take it."""
        form_of = gettext.c2py(self.rule)
        try:
            forms = {number: form_of(int(number)) for number in among}
        except ArithmeticError:
            forms = {}
        return [tuple(number for number in forms if forms[number] == form) for form in range(self.count)]

    def pick(self, texts: Sequence[str], form: int) -> str:
        """The singular or the plural of `texts`, to go with `form`. A language's only form is a plural."""
        return texts[0] if form == self.singular and self.count > 1 else texts[-1]


def looks_like_catalogue(text: str) -> bool:
    """Whether `text`, the start of a file without leading space, has a message in it."""
    patterns = r"\A(#|msg)", r'(^|[\r\n])msgid\s+"', r'[\r\n]msgstr(\[0\])?\s+"'
    return all(re.search(pattern, text) for pattern in patterns)


def declared_charset(head: bytes) -> str | None:
    """The encoding that the header of a catalogue names."""
    match = _CHARSET.search(head.replace(b"\r", b"\n"))
    return match[1].decode() if match else None


def statement(keyword: str, text: str) -> list[str]:
    """The lines for `keyword "text"`, with one string for each line of the text."""
    strings = [f'"{line.translate(_ESCAPING)}"' for line in re.findall(r"[^\n]*\n|[^\n]+", text)]
    return [f"{keyword} {strings[0]}"] if len(strings) == 1 else [f'{keyword} ""', *strings]


def read_entries(lines: Iterable[str], name: object) -> Iterator[Entry]:
    """Every line is in exactly one entry. Comments after the last message make an entry with no text."""
    own: list[str] = []
    first, size, has_msgstr = 1, 0, False
    for number, line in enumerate(lines, 1):
        text = _OBSOLETE_MARK.sub("", line.strip())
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


def _parse(lines: list[str], first: int, name: object) -> Entry:
    """The entry in `lines`, which start at line number `first`."""
    statements: list[tuple[str, list[str]]] = []  # each keyword, with the strings that follow it
    flags: list[str] = []
    msgid_line = None
    for number, text in enumerate(map(str.strip, lines), first):
        if re.match(r"(#~\s*)?msgid\b", text):
            msgid_line = number
        if text.startswith("#,"):
            flags += map(str.strip, text[2:].split(","))
        elif text and not text.startswith("#"):
            match = _STATEMENT.fullmatch(text)
            if not match or not (match[1] or statements):
                raise _malformed(name, number)
            if match[1]:
                statements.append((match[1], []))
            statements[-1][1].extend(_unescape(string, name, number) for string in _STRING.findall(match[2]))
    line = msgid_line or first
    if not statements:
        return Entry(lines, line, obsolete=msgid_line is not None)
    if not _KEYWORD_ORDER.fullmatch(" ".join(keyword for keyword, _ in statements)):
        raise _malformed(name, line)
    texts = sorted((keyword, "".join(strings)) for keyword, strings in statements)
    sources = tuple(text for keyword, text in texts if keyword.startswith("msgid"))
    targets = tuple(text for keyword, text in texts if keyword.startswith("msgstr"))
    if sources[0]:
        return Entry(lines, line, sources, targets, tuple(flags), context=dict(texts).get("msgctxt"))
    return Entry(lines, line, (), targets, header=_header_fields(targets[0]))


def _header_fields(text: str) -> dict[str, str]:
    fields = (field.partition(":") for field in text.splitlines())
    return {key.lower(): value.strip() for key, _, value in fields}


def compiled_entries(data: bytes, name: object, encoding: str | None = None) -> Iterator[Entry]:
    """The entries of a .mo file. Each one's `line` is its number.

    Python's gettext keeps no msgid_plural, and Babel refuses a header with an unusual date or locale.
    """
    order = "<" if data.startswith(COMPILED_CATALOGUE[0]) else ">"

    def string(table: int, number: int) -> bytes:
        length, start = struct.unpack_from(f"{order}2I", data, table + 8 * number)
        if start + length > len(data) or length > MAX_LINE:
            raise struct.error
        return data[start : start + length]

    try:
        if not data.startswith(COMPILED_CATALOGUE):
            raise struct.error
        count, originals, translations = struct.unpack_from(f"{order}3I", data, 8)
        for number in range(count):
            msgid, msgstr = string(originals, number), string(translations, number)
            if not msgid:  # Entries are sorted, so the header comes first.
                declared = re.search(rb"charset=(?!CHARSET)([\w-]+)", msgstr)
                encoding = encoding or (declared[1].decode() if declared else None)
                yield Entry([], number, header=_header_fields(msgstr.decode("ascii", "replace")))
                continue
            context, _, sources = msgid.decode(encoding or "utf-8").rpartition("\4")
            targets = msgstr.decode(encoding or "utf-8").split("\0")
            yield Entry([], number, tuple(sources.split("\0")), tuple(targets), context=context or None)
    except struct.error:
        raise UserError(f"{name} is damaged, or is no compiled gettext catalogue. Make it again.") from None
    except (LookupError, UnicodeError):
        raise UserError(
            f"{name} is not in {encoding or 'UTF-8'}. Name its encoding with {argument('encoding')}."
        ) from None


def _unescape(string: str, name: object, line: int) -> str:
    """A string with C's escapes undone. An unknown escape stays as it is."""

    def character(escape: re.Match[str]) -> str:
        if escape["letter"]:
            return _ESCAPED.get(escape["letter"], escape[0])
        codes = escape["bytes"].split("\\")[1:]
        return bytes(int(code[1:], 16) if code[0] == "x" else int(code, 8) for code in codes).decode()

    try:
        return _ESCAPE.sub(character, string)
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
