"""ICU MessageFormat's plurals and selects, rearranged so that each branch is a whole sentence.

Python's parsers for it need the ICU library and a compiler, or are no longer maintained.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple

from keras_transformer.documents.formats.plurals import CATEGORIES, Numbers, everyday_forms, planned_forms
from keras_transformer.documents.segments import joined
from keras_transformer.languages.tags import Languages

MAX_DEPTH = 20
MAX_SENTENCES = 64
MAX_BRANCHES = 2000  # in a message with all the target's forms; nested plurals multiply

# Decoded text never holds a lone surrogate, so these can stand for a format's own codes in a message. A value
# also has a number that is the same wherever it recurs.
VALUE, TAG = "\ud800{}:{}\ud800", "\ud800{}\ud800"
CODE = re.compile("\ud800(\\d+)(:\\d+)?\ud800")

_COMPLEX_ARGUMENT = re.compile(
    r"\{\s*([^\s{},]+)\s*,\s*(plural|selectordinal|select)\s*,(?:\s*offset\s*:\s*(\d{1,9}))?"
)
_KEY = re.compile(r"\s*([^\s{}]+)\s*\{")
_END = re.compile(r"\s*\}")
_ARGUMENT = re.compile(r"\{\{[^{}\ud800]*\}\}|\{\s*([^\s{},\ud800]+)\s*(?:,(?:'[^']*'|[^{}'\ud800])*)?\}")
# An apostrophe starts a quotation only before a character that is syntax there.
_TEXT = {
    in_plural: re.compile(rf"'([{syntax}](?:[^'\ud800]|'')*+)'?|(?:''|[^'\ud800{syntax}])+|'")
    for in_plural, syntax in ((False, "{}"), (True, "{}#"))
}


@dataclass(frozen=True)
class Argument:
    """`{name}`, `{price, number}` or `#`."""

    source: str
    portable: str | None  # its spelling inside another plural, where `#` changes meaning; None if it has none
    name: str = ""  # of the value that it shows
    numbers: Numbers = ()  # in `text_runs`, those of the branch, if it is the count of a plural


class Branch(NamedTuple):
    """One choice of a plural or select. A plural's has some of the `numbers` that choose it."""

    key: str
    message: "Message"
    numbers: Numbers = ()


@dataclass(frozen=True)
class ComplexArgument:
    """A plural or a select, which ICU calls a complex argument."""

    head: str  # such as `{count, plural, offset:1`
    kind: str
    branches: tuple[Branch, ...]
    name: str
    offset: int
    count: str  # the name of the arguments that show a plural's number


Part = str | Argument | ComplexArgument
Message = tuple[Part, ...]


def is_complex(text: str) -> bool:
    return bool(_COMPLEX_ARGUMENT.search(text))


def parse(text: str, languages: Languages | None = None, needs_other: bool = True) -> Message | None:
    """A message with a plural or select, or None for any other. Raises ValueError if it is not valid.

    Each plural gets the branches of the target language, which hold the source's texts. The outer words of
    `You have {n, plural, one {a file} other {files}}.` move into each branch, unless that would give too many
    branches, or change what a `#` stands for.
    """
    if not is_complex(text):
        return None
    message, end = _parse_message(text, 0, None, 0)
    if end < len(text):
        raise ValueError("a } has no {")
    for argument in complex_arguments(message):
        if needs_other and all(branch.key != "other" for branch in argument.branches):
            raise ValueError(f"the {argument.kind} of {argument.name} has no branch `other`")
    if languages:
        message = _with_forms(message, languages)
    try:
        return _moved_into_branches(message) if _count_sentences(message) <= MAX_SENTENCES else message
    except ValueError:
        return message


def names(message: Message) -> set[str]:
    """The values that a program must give for this message."""
    simple = (part for run in text_runs(message) for part in run if isinstance(part, Argument))
    shown = {part.name or part.source for part in simple if part.source != "#"}
    return shown | {argument.name for argument in complex_arguments(message)}


def lacks_forms(message: Message, language: str) -> bool:
    """Whether a plural has no branch for some everyday count in that language."""
    plurals = [argument for argument in complex_arguments(message) if argument.kind == "plural"]
    for plural in plurals:
        needed = planned_forms({"other": True}, (language, language), taken=_exact(plural).values())
        keys = {branch.key for branch in plural.branches}
        if any(form in needed and form not in keys for form in everyday_forms(language)):
            return True
    return False


def complex_arguments(message: Message) -> Iterator[ComplexArgument]:
    for part in message:
        if isinstance(part, ComplexArgument):
            yield part
            for branch in part.branches:
                yield from complex_arguments(branch.message)


def write(message: Message, new: Iterator[Message], doubles: bool, in_plural: bool = False) -> str:
    """The text of `message`, with the next of `new` in place of each of its `text_runs`.

    `doubles` says that the source has a doubled apostrophe, so its reader evidently takes that for one.
    """
    texts = []
    for item in _runs_and_arguments(message):
        if isinstance(item, ComplexArgument):
            counts = item.kind != "select"
            branches = [f" {key} {{{write(own, new, doubles, counts)}}}" for key, own, _ in item.branches]
            texts += [item.head, *branches, "}"]
        else:
            for part in joined(next(new)):
                texts.append(
                    part.source if isinstance(part, Argument) else _quote(str(part), in_plural, doubles)
                )
    return "".join(texts)


def text_runs(message: Message, counts: Mapping[str, Numbers] | None = None) -> Iterator[Message]:
    """The runs of text and simple arguments, in the message and in every branch."""
    for item in _runs_and_arguments(message):
        if isinstance(item, ComplexArgument):
            for _, branch, numbers in item.branches:
                yield from text_runs(branch, {**(counts or {}), item.count: numbers} if numbers else counts)
        else:
            unused = dict(counts or {})
            yield tuple(
                replace(part, numbers=unused.pop(part.name, ())) if isinstance(part, Argument) else part
                for part in item
            )


def _with_forms(message: Message, languages: Languages) -> Message:
    parts = list(message)
    for index, part in enumerate(parts):
        if isinstance(part, ComplexArgument):
            branches = tuple(Branch(key, _with_forms(own, languages)) for key, own, _ in part.branches)
            part = replace(part, branches=branches)
            parts[index] = part if part.kind == "select" else _in_target_forms(part, languages)
    if sum(len(argument.branches) for argument in complex_arguments(tuple(parts))) > MAX_BRANCHES:
        raise ValueError(f"it would have more than {MAX_BRANCHES:,} branches")
    return tuple(parts)


def _in_target_forms(plural: ComplexArgument, languages: Languages) -> ComplexArgument:
    """The plural with its exact branches, such as `=0`, and then one for each category that they leave."""
    texts = {key: own for key, own, _ in plural.branches if key in CATEGORIES}
    has_count = {key: _shows(own, plural.count) for key, own in texts.items()}
    exact = _exact(plural)
    is_ordinal = plural.kind == "selectordinal"
    plan = planned_forms(has_count, languages, is_ordinal, exact.values()) if "other" in texts else {}
    if "other" not in plan:
        return plural
    kept = [
        Branch(key, own, (exact[key],) if key in exact else ())
        for key, own, _ in plural.branches
        # Flutter takes `zero` and `two` for =0 and =2 in any language.
        if key not in texts or (key in ("zero", "two") and key not in plan and not is_ordinal)
    ]
    planned = [Branch(key, texts[source], numbers) for key, (source, numbers) in plan.items()]
    return replace(plural, branches=(*kept, *planned))


def _exact(plural: ComplexArgument) -> dict[str, str]:
    """What `#` is in each branch for one number."""
    keys = (key for key, _, _ in plural.branches if re.fullmatch(r"=[0-9]{1,9}", key))
    return {key: str(int(key[1:]) - plural.offset) for key in keys if int(key[1:]) >= plural.offset}


def _shows(message: Message, name: str) -> bool:
    return any(isinstance(part, Argument) and part.name == name for run in text_runs(message) for part in run)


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
            part, at = Argument(match[0], match[0], match[1] or ""), match.end()
        elif match := CODE.match(text, at):
            part, at = Argument(match[0], match[0] if match[2] else None, match[2] or ""), match.end()
        elif number and text[at] == "#":
            part, at = number, at + 1
        elif match := _TEXT[number is not None].match(text, at):
            part, at = (match[1] or match[0]).replace("''", "'"), match.end()
        else:
            raise ValueError("a { starts no argument")
        parts.append(part)
    return joined(parts), at


def _parse_complex(text: str, head: re.Match[str], depth: int) -> tuple[ComplexArgument, int]:
    name, kind, offset = head[1], head[2], int(head[3] or 0)
    number = Argument("#", None, f"#{name}") if offset else Argument("#", f"{{{name}, number}}", name)
    branches, at = [], head.end()
    while key := _KEY.match(text, at):
        branch, at = _parse_message(text, key.end(), None if kind == "select" else number, depth + 1)
        branches.append(Branch(key[1], branch))
        at += 1
    if at > len(text) or not (end := _END.match(text, at)):
        raise ValueError(f"the {kind} of {name} is not closed")
    other = next((branch.message for branch in branches if branch.key == "other"), ())
    count = number.name if _shows(other, number.name) else _counting_code(other) or number.name
    return ComplexArgument(head[0], kind, tuple(branches), name, offset, count), end.end()


def _counting_code(message: Message) -> str | None:
    """Angular shows a plural's number through a code of its own. It is the last one before a word."""
    codes = [
        part.name
        for part, following in pairwise(message)
        if isinstance(part, Argument) and part.name.startswith(":") and str(following)[:1] == " "
    ]
    return codes[-1] if codes else None


def _count_sentences(message: Message) -> int:
    count = 1
    for part in message:
        if isinstance(part, ComplexArgument):
            count = min(
                count * sum(_count_sentences(one.message) for one in part.branches), MAX_SENTENCES + 1
            )
    return count


def _moved_into_branches(message: Message, depth: int = 0) -> Message:
    if depth > MAX_DEPTH:
        raise ValueError
    for index, part in enumerate(message):
        if isinstance(part, ComplexArgument):
            before, after = _portable(message[:index]), _portable(message[index + 1 :])
            branches = tuple(
                one._replace(message=_moved_into_branches(before + one.message + after, depth + 1))
                for one in part.branches
            )
            return (replace(part, branches=branches),)
    return joined(message)


def _portable(message: Message) -> Message:
    if any(isinstance(part, Argument) and part.portable is None for part in message):
        raise ValueError
    return tuple(
        replace(p, source=p.portable) if isinstance(p, Argument) and p.portable else p for p in message
    )


def _runs_and_arguments(message: Message) -> Iterator[Message | ComplexArgument]:
    for are_complex, group in groupby(message, lambda part: isinstance(part, ComplexArgument)):
        parts = tuple(group)
        yield from [part for part in parts if isinstance(part, ComplexArgument)] if are_complex else [parts]


def _quote(text: str, in_plural: bool, doubles: bool) -> str:
    """`text` with its syntax quoted, and with no apostrophe that could start a quotation.

    Flutter and Angular show a doubled apostrophe as two. So it is doubled only in a message that `doubles`
    its own, and otherwise becomes the typographic one, which is no syntax anywhere.
    """
    syntax = "{}#" if in_plural else "{}"
    places = [index for index, character in enumerate(text) if character in syntax]
    start, end = (places[0], places[-1] + 1) if places else (len(text), len(text))
    before, quoted, after = text[:start], text[start:end].replace("'", "''"), text[end:]
    risky = r"''+|'(?=[<>#|]|\Z)"

    def harmless(apostrophes: re.Match[str]) -> str:
        return apostrophes[0] * 2 if doubles else "’" * len(apostrophes[0])

    before, after = re.sub(risky, harmless, before), re.sub(rf"{risky}|\A'", harmless, after)
    return f"{before}'{quoted}'{after}" if quoted else before
