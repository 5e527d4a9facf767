"""Translating prose that holds tags and placeholders, in the same way for every format.

The model gets the text without its tags, and with a stand-in (X1, X2, ...) for each thing that must be
copied. Each tag then goes around the words that correspond to those it was around.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, cycle
from typing import NamedTuple, Protocol

from keras_transformer.documents.markup.placement import Placed, place
from keras_transformer.documents.markup.word_alignment import UNSPACED, Aligned, Token, link, tokens
from keras_transformer.documents.segments import Anchor, Inline, Marked, Verbatim, is_count, joined
from keras_transformer.text.protection import PLACEHOLDER

_OBJECT = "\ufffc"  # holds a Verbatim's place while the placeholders are found
_IN_ADDRESS = rf"[^\s<>\"()“”«»\u3000-\u303f\uff00-\uffef{UNSPACED}]"
_ADDRESS = rf"https?://(?:{_IN_ADDRESS}|\({_IN_ADDRESS}{{0,200}}\))+(?<=[\w/=)])"
# A word's edge is meant as RE2 has it, in ASCII. The lookahead keeps Python's matcher from trying every way
# to divide a long run of zeros.
_PLACEHOLDER = r"(?!%[-+#0']{9})(?:" + re.sub(r"\\[bB]", r"(?a:\g<0>)", PLACEHOLDER) + ")"
_COPIED = re.compile(f"{_ADDRESS}|{_PLACEHOLDER}")
_PERCENTAGE = re.compile(r"\d\s%-?[^\W\d]{3}")  # "5 %-Hürde" is no placeholder
# Filled in the order in which they stand, so a translation must not swap them.
_IS_POSITIONAL = re.compile(r"%(?![(%{]|\d+\$|L?\d+$).*|\{(?:[!:].*)?\}", re.DOTALL).fullmatch
_SPACED_LETTER = rf"[^\W{UNSPACED}]"
_STAND_IN = re.compile(rf"(?<![^\W_{UNSPACED}])X\d{{1,3}}(?![^\W_{UNSPACED}])")
_LETTER = re.compile(r"[^\W\d_]")
_HYPHENED_WORD = re.compile(r"-[^\W\d_]++(?![\w-])")  # not "5-Tage-Woche", nor the range "X1-X2"
_BREAKS = "\t\n\r"
_LINE = re.compile(f"[^{_BREAKS}]+")
# Dialogue dashes, notes and bullets, but not a minus sign or a command's option.
_ORNAMENTS = re.compile(r"\s*(?:(?!-[\d-])(?:[\s\-–—♪♫•]|>>)*)?")

LOST = "its placeholders or code did not survive"
SWAPPED = "the translation swaps placeholders that a program fills in order"
INVENTED = "the translation has a placeholder or an address that the text has not"
TANGLED = "its tags fit nowhere in the translation"
EMPTY = "its translation is empty"


class Answer(Protocol):
    """What the model gives for a text."""

    @property
    def text(self) -> str: ...
    @property
    def words(self) -> Sequence[Aligned]: ...


Translate = Callable[[list[str], bool], Sequence[Answer]]  # from texts, and whether `words` are needed


class Rendering(NamedTuple):
    """A translation with its marks in place, or else None and the `problem`."""

    content: Marked | None
    inputs: tuple[str, ...]  # what the model was given for it
    problem: str = ""


class _StandIn(NamedTuple):
    """A word that the model gets in place of something that must be copied."""

    name: str
    start: int  # in the text with stand-ins
    original: str | Verbatim
    touched: tuple[str, str]  # the letters that it touched before and after, and is now set off from
    counts: bool  # it is the number of the things that the next word names


class _Unusable(Exception):
    """A translation would lose or break something. The message says what."""


def translate_marked(contents: Sequence[Marked], translate: Translate) -> list[Rendering]:
    """Translate each content, keeping its marks, placeholders, line breaks and outer space."""
    texts = {content: _Text(content) for content in dict.fromkeys(contents)}
    wanted: dict[str, bool] = {}
    for text in texts.values():
        for line, align in text.inputs:
            wanted[line] = align or wanted.get(line, False)
    answers: dict[str, Answer] = {}
    for align in (False, True):
        if lines := [line for line, needed in wanted.items() if needed == align]:
            answers.update(zip(lines, translate(lines, align), strict=True))
    renderings = {}
    for content, text in texts.items():
        inputs = tuple(line for line, _ in text.inputs)
        try:
            renderings[content] = Rendering(text.rendered(answers), inputs)
        except _Unusable as problem:
            renderings[content] = Rendering(None, inputs, str(problem))
    return [renderings[content] for content in contents]


class _Text:
    """A segment as plain text with stand-ins, and where its marks are in that."""

    def __init__(self, content: Marked) -> None:
        self._content = content
        plain, marks, copied = _taken_apart(content)
        self._text, self._stand_ins = _with_stand_ins(plain, copied)
        self._starts = [stand_in.start for stand_in in self._stand_ins]
        self._marks = _moved(marks, copied, self._stand_ins)
        self._lines = list(self._worded_lines())
        self.inputs = list(self._inputs())

    def _worded_lines(self) -> Iterator[tuple[int, int]]:
        """The start and end of each line that goes to the model, without the ornaments at its edges."""
        for line in _LINE.finditer(self._text):
            ornaments = _ORNAMENTS.match(line[0])
            start = line.start() + (ornaments.end() if ornaments else 0)
            end = line.start() + len(line[0].rstrip().rstrip(" ♪♫").rstrip())
            # Each stand-in has one letter.
            if len(_LETTER.findall(self._text, start, end)) > len(self._stand_ins_in(start, end)):
                yield start, end

    def _stand_ins_in(self, start: int, end: int) -> list[_StandIn]:
        return self._stand_ins[bisect_left(self._starts, start) : bisect_left(self._starts, end)]

    def _inputs(self) -> Iterator[tuple[str, bool]]:
        """Each text for the model, and whether a mark stands among its words, so that it needs aligning."""
        offsets = [offset for offset, _ in self._marks]
        for start, end in self._lines:
            line = self._text[start:end]
            inner = self._marks[bisect_right(offsets, start) : bisect_left(offsets, end)]
            words = [token for token in tokens(line, start) if token.is_word] if inner else []
            yield (
                line,
                any(isinstance(mark, Anchor) or words[0].start < at < words[-1].end for at, mark in inner),
            )

    def rendered(self, answers: Mapping[str, Answer]) -> Marked:
        """The translated content. Raises `_Unusable`."""
        parts: list[str] = []
        source: list[Token] = []
        target: list[Token] = []
        found: list[tuple[int, _StandIn]] = []  # each stand-in, by its start in the translation
        length = 0
        for start, end, goes_to_model in self._pieces():
            own = new = self._text[start:end]
            stand_ins = self._stand_ins_in(start, end)
            aligned: list[tuple[int, int, int]] = []
            if goes_to_model:
                new, aligned = _cleaned(answers[own])
            if new == own:
                here = [(stand_in.start - start, stand_in) for stand_in in stand_ins]
            else:
                here = _located(stand_ins, own, new)
            found += [(length + offset, stand_in) for offset, stand_in in here]
            if self._marks and (own_tokens := tokens(own, start)):
                new_tokens = tokens(new, length)
                shifted = [(length + first, length + last, start + origin) for first, last, origin in aligned]
                fixed = {length + offset: stand_in.start for offset, stand_in in here}
                link(own_tokens, new_tokens, () if new == own else shifted, fixed)
                source += own_tokens
                target += new_tokens
            parts.append(new)
            length += len(new)
        translation = "".join(parts)
        if translation == self._text:
            return self._content
        pinned = {offset for offset, stand_in in found if isinstance(stand_in.original, Verbatim)}
        marks = place(self._marks, source, target, (len(self._text), length), pinned) if self._marks else []
        if marks is None:
            raise _Unusable(TANGLED)
        content = _put_together(translation, marks, found)
        _check_placeholders(self._content, content)
        return content

    def _pieces(self) -> Iterator[tuple[int, int, bool]]:
        done = 0
        for start, end in self._lines:
            yield done, start, False
            yield start, end, True
            done = end
        yield done, len(self._text), False


def _taken_apart(content: Marked) -> tuple[str, list[Placed], list[tuple[int, int, str | Verbatim]]]:
    """The plain text, its marks, and the start and end of each thing in it that must be copied."""
    parts: list[str] = []
    marks: list[Placed] = []
    copied: list[tuple[int, int, str | Verbatim]] = []
    length = 0
    for part in content:
        if isinstance(part, Verbatim):
            copied.append((length, length + 1, part))
            part = _OBJECT
        if isinstance(part, str):
            parts.append(part)
            length += len(part)
        else:
            marks.append((length, part))
    plain = "".join(parts)
    # Between the Verbatims, so that no placeholder takes one in.
    starts, ends = [0, *(end for _, end, _ in copied)], [*(start for start, _, _ in copied), length]
    for start, end in zip(starts, ends, strict=True):
        copied += [(*match.span(), match[0]) for match in _COPIED.finditer(plain, start, end)]
    return plain, marks, sorted(copied, key=lambda one: one[0])


def _with_stand_ins(plain: str, copied: list[tuple[int, int, str | Verbatim]]) -> tuple[str, list[_StandIn]]:
    """The text for the model. A stand-in is a word of its own there, with a name that the text has not."""
    if not copied:
        return plain, []
    in_use = set(re.findall(r"X\d+", plain.upper()))
    # A paragraph with more stand-ins than names uses them again, and they are then told apart by their order.
    free = (name for number in range(1, 1000) if (name := f"X{number}") not in in_use)
    names = cycle(chain([next(free, "X0")], free))
    stand_ins: list[_StandIn] = []
    parts, done, length = [], 0, 0
    for index, (start, end, original) in enumerate(copied):
        between = plain[done:start]
        next_start = copied[index + 1][0] if index + 1 < len(copied) else len(plain)
        word_before = re.match(f"{_SPACED_LETTER}*", between[::-1])
        word_after = re.match(f"{_SPACED_LETTER}*", plain[end:next_start])
        before = word_before[0][::-1] if word_before else ""
        after = word_after[0] if word_after else ""
        if stand_ins and not between:
            before = stand_ins[-1].name
        lead = between + (" " if before else "")
        is_number = original.is_count if isinstance(original, Verbatim) else is_count(original)
        counts = is_number and plain.startswith(" ", end)
        stand_ins.append(_StandIn(next(names), length + len(lead), original, (before, after), counts))
        parts.append(lead + stand_ins[-1].name + (" " if after else ""))
        length += len(parts[-1])
        done = end
    return "".join(parts) + plain[done:], stand_ins


def _moved(
    marks: list[Placed], copied: list[tuple[int, int, str | Verbatim]], stand_ins: list[_StandIn]
) -> list[Placed]:
    """The marks' offsets in the text with stand-ins. One inside a placeholder moves to its nearer end."""
    starts, moved = [start for start, _, _ in copied], []
    for offset, mark in marks:
        if index := bisect_right(starts, offset):
            (start, end, _), stand_in = copied[index - 1], stand_ins[index - 1]
            if 2 * offset < start + end:
                offset = stand_in.start
            else:
                beyond = offset - end + bool(stand_in.touched[1]) if offset > end else 0
                offset = stand_in.start + len(stand_in.name) + beyond
        moved.append((offset, mark))
    return moved


def _cleaned(answer: Answer) -> tuple[str, list[tuple[int, int, int]]]:
    """A line's translation as one line with no outer space, and its alignment."""
    text = re.sub(f"[{_BREAKS}]", " ", answer.text)
    if not text.strip():
        raise _Unusable(EMPTY)
    lead = len(text) - len(text.lstrip())
    return text.strip(), [(word.start - lead, word.end - lead, word.source_start) for word in answer.words]


def _located(stand_ins: list[_StandIn], line: str, translation: str) -> list[tuple[int, _StandIn]]:
    """Where the stand-ins of a line are in its translation. An engine that protects them loses none."""
    if _COPIED.search(_PERCENTAGE.sub("", translation)):
        raise _Unusable(INVENTED)
    waiting = defaultdict(list)
    for stand_in in reversed(stand_ins):
        waiting[stand_in.name].append(stand_in)
    matches = [match for match in _STAND_IN.finditer(translation) if match[0] in waiting]
    if Counter(match[0] for match in matches) != Counter(stand_in.name for stand_in in stand_ins):
        raise _Unusable(LOST)
    found = [(match.start(), waiting[match[0]].pop()) for match in matches]
    in_order = [
        one.start for _, one in found if isinstance(one.original, str) and _IS_POSITIONAL(one.original)
    ]
    if in_order != sorted(in_order):
        raise _Unusable(SWAPPED)
    return found


def _put_together(translation: str, marks: list[Placed], found: list[tuple[int, _StandIn]]) -> Marked:
    """The translation with its marks, and with what each stand-in stood for."""
    edits: list[tuple[int, int, Inline]] = [(offset, offset, mark) for offset, mark in marks]
    for start, (name, _, original, (before, after), counts) in found:
        end = start + len(name)
        edits.append((start, end, original))
        # A space that set the stand-in off goes again if it is still beside the same letters.
        if before and translation.endswith(before + " ", 0, start):
            edits.append((start - 1, start, ""))
        if after and translation.startswith(" " + after, end):
            edits.append((end, end + 1, ""))
        elif str(original).startswith("http") and translation.startswith("-", end):
            edits.append((end, end + 1, " "))  # "X1-Seite" is good German, but would change the address
        elif counts and _HYPHENED_WORD.match(translation, end):
            edits.append((end, end + 1, " "))  # and "X1-Dateien" is wrong for "5 files"
    parts: list[Inline] = []
    done = 0
    for start, end, part in sorted(edits, key=lambda edit: edit[:2]):
        parts += [translation[done:start], part]
        done = max(done, end)
    return joined([*parts, translation[done:]])


def _check_placeholders(source: Marked, translation: Marked) -> None:
    """In a format string, a stray sign is an error at run time, and one beside a placeholder changes it."""
    old, new = (
        "".join(part if isinstance(part, str) else _OBJECT * isinstance(part, Verbatim) for part in content)
        for content in (source, translation)
    )
    if not (placeholders := _COPIED.findall(old)):
        return
    if sorted(placeholders) != sorted(_COPIED.findall(new)):
        raise _Unusable(LOST)
    if any(new.count(sign) > old.count(sign) for sign in "%{}"):
        raise _Unusable(INVENTED)
