"""Gettext catalogues, one entry at a time.

polib reads a whole file at once and rewrites its layout. Giving it one entry at a time keeps memory flat,
and keeps each entry's own lines for writing back.
"""

import gettext
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import polib

from keras_transformer.errors import UserError
from keras_transformer.formats.files import MAX_LINE, sniff, too_long

_MAX_PLURAL_FORMS = 20
_STATEMENT = re.compile(r'(msgctxt|msgid|msgid_plural|msgstr(?:\[\d\d?\])?)?\s*("(?:[^"\\]++|\\.)*+")')
_ESCAPE = re.compile(r"(?P<bytes>(?:\\[0-7]{1,3}|\\x[\da-fA-F]{1,2})+)|\\.")
_CHARSET = re.compile(r'^[ \t]*"Content-Type:[^"]*charset=([\w-]+)', re.IGNORECASE | re.MULTILINE)

# polib would end a line at each of these. Decoded text never holds a lone surrogate, so those stand in.
_BREAKS = "\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_HIDE = {ord(character): 0xD800 + index for index, character in enumerate(_BREAKS)}
_SHOW = {stand_in: code for code, stand_in in _HIDE.items()}


@dataclass(frozen=True)
class Entry:
    """`lines` are the file's own, from the first comment on. `line` is the number of the msgid's."""

    lines: list[str]
    line: int
    sources: tuple[str, ...] = ()  # msgid, then any msgid_plural; empty for the header and obsolete entries
    targets: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    header: dict[str, str] | None = None
    obsolete: bool = False


@dataclass(frozen=True)
class Plurals:
    """How many forms the target language has, and which of them is for one thing."""

    count: int = 2
    singular: int = 0

    @classmethod
    def declared(cls, header: dict[str, str]) -> "Plurals | None":
        match = re.search(r"nplurals\s*=\s*(\d\d?)\s*;\s*plural\s*=([^;]+)", header.get("plural-forms", ""))
        if not match or not 1 <= int(match[1]) <= _MAX_PLURAL_FORMS:
            return None
        try:
            return cls(int(match[1]), gettext.c2py(match[2])(1))
        except (ValueError, ArithmeticError, SyntaxError):
            return cls(int(match[1]))


def declared_charset(head: bytes) -> str | None:
    match = _CHARSET.search(sniff(head).replace("\r", "\n"))
    return match[1] if match else None


def looks_like_catalogue(text: str) -> bool:
    return bool(re.search(r'(^|[\r\n])msgid\s+"', text) and re.search(r'[\r\n]msgstr(\[0\])?\s+"', text))


def read_entries(lines: Iterable[str], name: object) -> Iterator[Entry]:
    """Every line is in exactly one entry; comments after the last message make an entry with no text."""
    own: list[str] = []
    statements: list[str] = []
    start = size = 0
    complete = obsolete = False
    for number, line in enumerate(lines, 1):
        text = line.strip()
        commented_out = text.startswith("#~")
        if commented_out:
            text = "#" if text.startswith("#~|") else text[2:].lstrip()
        if complete and text and not text.startswith(('"', "msgstr")):
            yield _parse(own, statements, start, obsolete, name)
            own, statements, start, size, complete = [], [], 0, 0, False
        own.append(line)
        size += len(line) + 1
        if size > MAX_LINE:
            raise too_long(name, number, "catalogue entry")
        if text.startswith("msgid") and not start:
            start, obsolete = number, commented_out
        complete = complete or text.startswith("msgstr")
        if text.startswith("#,"):
            statements.append(f"#, {text[2:]}")
        elif text and not text.startswith("#") and not commented_out:
            match = _STATEMENT.fullmatch(text)
            if not match or (match[1] == "msgid" and number != start) or (complete and not start):
                raise _malformed(name, number)
            statements.append(f"{match[1] or ''} {_without_rare_escapes(match[2], name, number)}")
    if start and not complete:
        raise _malformed(name, start)
    if own:
        yield _parse(own, statements, start, obsolete, name)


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


def _parse(lines: list[str], statements: list[str], start: int, obsolete: bool, name: object) -> Entry:
    if obsolete or not start:
        return Entry(lines, start, obsolete=obsolete and start > 0)
    try:
        parsed = polib.pofile("\n".join(statements).translate(_HIDE), encoding="utf-8")
    except OSError:
        raise _malformed(name, start) from None
    if not parsed:
        return Entry(lines, start, header={key.lower(): value for key, value in parsed.metadata.items()})
    entry = parsed[0]
    sources, targets = [entry.msgid], [entry.msgstr]
    if entry.msgid_plural:
        sources.append(entry.msgid_plural)
        targets = [form for _, form in sorted(entry.msgstr_plural.items())] or targets
    sources, targets = ([text.translate(_SHOW) for text in side] for side in (sources, targets))
    return Entry(lines, start, tuple(sources), tuple(targets), tuple(entry.flags))


def _malformed(name: object, line: int) -> UserError:
    return UserError(
        f"{name}, line {line}: this is not valid gettext. Look for a missing quote, msgid or msgstr; "
        "`msgfmt --check` lists every fault."
    )
