"""ICU MessageFormat's plurals and selects, rearranged so that each branch is a whole sentence.

Python's parsers for it need the ICU library and a compiler, or are no longer kept.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

from babel.core import Locale, UnknownLocaleError

from keras_transformer.languages.tags import Languages, primary

MAX_DEPTH = 20
MAX_SENTENCES = 64

CHOICE = re.compile(r"\{\s*([^\s{},]+)\s*,\s*(plural|selectordinal|select)\s*,(?:\s*offset\s*:\s*(\d+))?")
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
    portable: str | None  # the same where `#` would be another number; None if that cannot be said


@dataclass(frozen=True)
class Choice:
    """A plural or a select."""

    head: str  # such as `{count, plural, offset:1`
    kind: str
    branches: tuple[tuple[str, "Message"], ...]


Part = str | Argument | Choice
Message = tuple[Part, ...]


def parse(text: str) -> Message:
    """Raises ValueError, with the cause, if `text` is no ICU message."""
    message, end = _message(text, 0, None, 0)
    if end < len(text):
        raise ValueError("a } has no {")
    return message


def whole_sentences(message: Message) -> Message:
    """`You have {n, plural, one {a file} other {files}}.` with the outer words moved into each branch.

    Unchanged if that would give too many branches, or change what a `#` stands for.
    """
    try:
        return _spread(message) if _count(message) <= MAX_SENTENCES else message
    except ValueError:
        return message


def choices(message: Message) -> Iterator[Choice]:
    for part in message:
        if isinstance(part, Choice):
            yield part
            for _, branch in part.branches:
                yield from choices(branch)


def write(message: Message, new: Iterator[Message], in_plural: bool = False) -> str:
    """The text of `message`, with the next of `new` in place of each of its `stretches`."""
    texts = []
    for item in _stretches_and_choices(message):
        if isinstance(item, Choice):
            branches = [f" {key} {{{write(m, new, item.kind != 'select')}}}" for key, m in item.branches]
            texts += [item.head, *branches, "}"]
        else:
            for part in _joined(next(new)):
                texts.append(part.source if isinstance(part, Argument) else _quote(str(part), in_plural))
    return "".join(texts)


def stretches(message: Message) -> Iterator[Message]:
    """The runs of text and arguments, which have no choice in them."""
    for item in _stretches_and_choices(message):
        if isinstance(item, Choice):
            for _, branch in item.branches:
                yield from stretches(branch)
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


def _message(text: str, at: int, number: Argument | None, depth: int) -> tuple[Message, int]:
    """The message from `at` to an unmatched brace. `number` is what `#` means there."""
    if depth > MAX_DEPTH:
        raise ValueError(f"its choices are nested more than {MAX_DEPTH} deep")
    parts: list[Part] = []
    while at < len(text) and text[at] != "}":
        part: Part
        if match := CHOICE.match(text, at):
            part, at = _choice(text, match, depth)
        elif match := _ARGUMENT.match(text, at):
            part, at = Argument(match[0], match[0]), match.end()
        elif number and text[at] == "#":
            part, at = number, at + 1
        elif match := _TEXT[number is not None].match(text, at):
            part, at = (match[1] or match[0]).replace("''", "'"), match.end()
        else:
            raise ValueError("a { starts no argument")
        parts.append(part)
    return _joined(tuple(parts)), at


def _choice(text: str, head: re.Match[str], depth: int) -> tuple[Choice, int]:
    name, kind, offset = head.groups()
    number = Argument("#", None if offset and offset.strip("0") else f"{{{name}, number}}")
    branches, at = [], head.end()
    while key := _KEY.match(text, at):
        branch, at = _message(text, key.end(), None if kind == "select" else number, depth + 1)
        branches.append((key[1], branch))
        at += 1
    if at > len(text) or not (end := _END.match(text, at)):
        raise ValueError(f"the {kind} of {name} is not closed")
    if "other" not in dict(branches):
        raise ValueError(f"the {kind} of {name} has no branch `other`")
    return Choice(head[0], kind, tuple(branches)), end.end()


def _count(message: Message) -> int:
    count = 1
    for part in message:
        if isinstance(part, Choice):
            count = min(count * sum(_count(branch) for _, branch in part.branches), MAX_SENTENCES + 1)
    return count


def _spread(message: Message, depth: int = 0) -> Message:
    if depth > MAX_DEPTH:
        raise ValueError
    for index, part in enumerate(message):
        if isinstance(part, Choice):
            before, after = _portable(message[:index]), _portable(message[index + 1 :])
            branches = tuple((key, _spread(before + m + after, depth + 1)) for key, m in part.branches)
            return (replace(part, branches=branches),)
    return _joined(message)


def _portable(message: Message) -> Message:
    if any(isinstance(part, Argument) and part.portable is None for part in message):
        raise ValueError
    return tuple(
        Argument(p.portable, p.portable) if isinstance(p, Argument) and p.portable else p for p in message
    )


def _stretches_and_choices(message: Message) -> Iterator[Message | Choice]:
    for is_choice, group in groupby(message, lambda part: isinstance(part, Choice)):
        parts = tuple(group)
        yield from [part for part in parts if isinstance(part, Choice)] if is_choice else [parts]


def _joined(message: Message) -> Message:
    parts: list[Part] = []
    for is_text, group in groupby(message, lambda part: isinstance(part, str)):
        run = list(group)
        parts += ["".join(map(str, run))] if is_text else run
    return tuple(parts)


def _quote(text: str, in_plural: bool) -> str:
    """`text` with its syntax quoted. An apostrophe is doubled only where it could start a quotation."""
    syntax = "{}#" if in_plural else "{}"
    places = [index for index, character in enumerate(text) if character in syntax]
    start, end = (places[0], places[-1] + 1) if places else (len(text), len(text))
    before, quoted, after = text[:start], text[start:end].replace("'", "''"), text[end:]
    doubled = re.compile(r"''+|\A'|'(?=[<>#|]|\Z)")
    before, after = (doubled.sub(r"\g<0>\g<0>", outer) for outer in (before, after))
    return f"{before}'{quoted}'{after}" if quoted else before
