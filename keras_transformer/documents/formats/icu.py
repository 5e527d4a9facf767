"""ICU MessageFormat's plurals and selects, rearranged so that each branch is a whole sentence.

Python's parsers for it need the ICU library and a compiler, or are no longer maintained.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

from babel.core import Locale, UnknownLocaleError

from keras_transformer.documents.segments import joined
from keras_transformer.languages.tags import Languages, primary

MAX_DEPTH = 20
MAX_SENTENCES = 64

_COMPLEX_ARGUMENT = re.compile(
    r"\{\s*([^\s{},]+)\s*,\s*(plural|selectordinal|select)\s*,(?:\s*offset\s*:\s*(\d+))?"
)
_KEY = re.compile(r"\s*([^\s{}]+)\s*\{")
_END = re.compile(r"\s*\}")
_ARGUMENT = re.compile(r"\{\s*[^\s{},]+\s*(?:,(?:'[^']*'|[^{}'])*)?\}")
# An apostrophe starts a quotation only before a character that is syntax there.
_TEXT = {
    in_plural: re.compile(rf"'([{syntax}](?:[^']|'')*+)'?|(?:''|[^'{syntax}])+|'")
    for in_plural, syntax in ((False, "{}"), (True, "{}#"))
}


@dataclass(frozen=True)
class Argument:
    """`{name}`, `{price, number}` or `#`."""

    source: str
    portable: str | None  # its spelling inside another plural, where `#` changes meaning; None if it has none


@dataclass(frozen=True)
class ComplexArgument:
    """A plural or a select, which ICU calls a complex argument."""

    head: str  # such as `{count, plural, offset:1`
    kind: str
    branches: tuple[tuple[str, "Message"], ...]


Part = str | Argument | ComplexArgument
Message = tuple[Part, ...]


def parse(text: str) -> Message | None:
    """A message with a plural or select, or None for any other. Raises ValueError if it is not valid.

    The outer words of `You have {n, plural, one {a file} other {files}}.` move into each branch, unless that
    would give too many branches, or change what a `#` stands for.
    """
    if not _COMPLEX_ARGUMENT.search(text):
        return None
    message, end = _parse_message(text, 0, None, 0)
    if end < len(text):
        raise ValueError("a } has no {")
    try:
        return _moved_into_branches(message) if _count_sentences(message) <= MAX_SENTENCES else message
    except ValueError:
        return message


def complex_arguments(message: Message) -> Iterator[ComplexArgument]:
    for part in message:
        if isinstance(part, ComplexArgument):
            yield part
            for _, branch in part.branches:
                yield from complex_arguments(branch)


def write(message: Message, new: Iterator[Message], in_plural: bool = False) -> str:
    """The text of `message`, with the next of `new` in place of each of its `text_runs`."""
    texts = []
    for item in _runs_and_arguments(message):
        if isinstance(item, ComplexArgument):
            branches = [f" {key} {{{write(m, new, item.kind != 'select')}}}" for key, m in item.branches]
            texts += [item.head, *branches, "}"]
        else:
            for part in joined(next(new)):
                texts.append(part.source if isinstance(part, Argument) else _quote(str(part), in_plural))
    return "".join(texts)


def text_runs(message: Message) -> Iterator[Message]:
    """The runs of text and simple arguments, in the message and in every branch."""
    for item in _runs_and_arguments(message):
        if isinstance(item, ComplexArgument):
            for _, branch in item.branches:
                yield from text_runs(branch)
        else:
            yield item


@cache
def new_plural_forms(languages: Languages) -> tuple[str, ...]:
    """The plural categories of everyday numbers that the target language has and the source has not."""
    try:
        source, target = (Locale.parse(primary(language)).plural_form for language in languages)
    except (UnknownLocaleError, ValueError):
        return ()
    had = {*map(source, range(200)), "other"}
    return tuple(form for form in dict.fromkeys(map(target, range(200))) if form not in had)


def _parse_message(text: str, at: int, number: Argument | None, depth: int) -> tuple[Message, int]:
    """Parse from `at` to an unmatched brace, and return where that is. `number` is what `#` means here."""
    if depth > MAX_DEPTH:
        raise ValueError(f"its choices are nested more than {MAX_DEPTH} deep")
    parts: list[Part] = []
    while at < len(text) and text[at] != "}":
        part: Part
        if match := _COMPLEX_ARGUMENT.match(text, at):
            part, at = _parse_complex(text, match, depth)
        elif match := _ARGUMENT.match(text, at):
            part, at = Argument(match[0], match[0]), match.end()
        elif number and text[at] == "#":
            part, at = number, at + 1
        elif match := _TEXT[number is not None].match(text, at):
            part, at = (match[1] or match[0]).replace("''", "'"), match.end()
        else:
            raise ValueError("a { starts no argument")
        parts.append(part)
    return joined(parts), at


def _parse_complex(text: str, head: re.Match[str], depth: int) -> tuple[ComplexArgument, int]:
    name, kind, offset = head.groups()
    number = Argument("#", None if offset and offset.strip("0") else f"{{{name}, number}}")
    branches, at = [], head.end()
    while key := _KEY.match(text, at):
        branch, at = _parse_message(text, key.end(), None if kind == "select" else number, depth + 1)
        branches.append((key[1], branch))
        at += 1
    if at > len(text) or not (end := _END.match(text, at)):
        raise ValueError(f"the {kind} of {name} is not closed")
    if "other" not in dict(branches):
        raise ValueError(f"the {kind} of {name} has no branch `other`")
    return ComplexArgument(head[0], kind, tuple(branches)), end.end()


def _count_sentences(message: Message) -> int:
    count = 1
    for part in message:
        if isinstance(part, ComplexArgument):
            count = min(
                count * sum(_count_sentences(branch) for _, branch in part.branches), MAX_SENTENCES + 1
            )
    return count


def _moved_into_branches(message: Message, depth: int = 0) -> Message:
    if depth > MAX_DEPTH:
        raise ValueError
    for index, part in enumerate(message):
        if isinstance(part, ComplexArgument):
            before, after = _portable(message[:index]), _portable(message[index + 1 :])
            branches = tuple(
                (key, _moved_into_branches(before + m + after, depth + 1)) for key, m in part.branches
            )
            return (replace(part, branches=branches),)
    return joined(message)


def _portable(message: Message) -> Message:
    if any(isinstance(part, Argument) and part.portable is None for part in message):
        raise ValueError
    return tuple(
        Argument(p.portable, p.portable) if isinstance(p, Argument) and p.portable else p for p in message
    )


def _runs_and_arguments(message: Message) -> Iterator[Message | ComplexArgument]:
    for is_complex, group in groupby(message, lambda part: isinstance(part, ComplexArgument)):
        parts = tuple(group)
        yield from [part for part in parts if isinstance(part, ComplexArgument)] if is_complex else [parts]


def _quote(text: str, in_plural: bool) -> str:
    """`text` with its syntax quoted. An apostrophe is doubled only where it could start a quotation."""
    syntax = "{}#" if in_plural else "{}"
    places = [index for index, character in enumerate(text) if character in syntax]
    start, end = (places[0], places[-1] + 1) if places else (len(text), len(text))
    before, quoted, after = text[:start], text[start:end].replace("'", "''"), text[end:]
    doubled = re.compile(r"''+|\A'|'(?=[<>#|]|\Z)")
    before, after = (doubled.sub(r"\g<0>\g<0>", outer) for outer in (before, after))
    return f"{before}'{quoted}'{after}" if quoted else before
