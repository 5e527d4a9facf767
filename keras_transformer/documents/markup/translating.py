"""Translating prose that holds tags and placeholders, in the same way for every format.

The model gets the text without its tags, and with a stand-in (X1, X2, ...) for each thing that must be
copied. Each tag then goes around the words that correspond to those it was around.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, cycle
from typing import NamedTuple

from keras_transformer.documents.markup.placement import Placed, place_marks
from keras_transformer.documents.markup.word_alignment import UNSPACED, Token, align_words, tokenize
from keras_transformer.documents.segments import (
    OBJECT,
    Anchor,
    Inline,
    Marked,
    Segment,
    Verbatim,
    is_count,
    joined,
    visible,
)
from keras_transformer.inference.results import Translation
from keras_transformer.text.protection import PLACEHOLDER

_IN_ADDRESS = rf"[^\s<>\"()“”«»\u3000-\u303f\uff00-\uffef{UNSPACED}]"
_ADDRESS = rf"https?://(?:{_IN_ADDRESS}|\({_IN_ADDRESS}{{0,200}}\))+(?<=[\w/=)])"
# PLACEHOLDER is written for RE2, whose word boundaries are ASCII only. The lookahead keeps Python's matcher
# from backtracking over a long run of zeros.
_PLACEHOLDER = r"(?!%[-+#0']{9})(?:" + re.sub(r"\\[bB]", r"(?a:\g<0>)", PLACEHOLDER) + ")"
_COPIED = re.compile(f"{_ADDRESS}|{_PLACEHOLDER}")
_PERCENTAGE = re.compile(r"\d\s%-?[^\W\d]{3}")  # "5 %-Hürde" is no placeholder
# A program fills these placeholders in order, so a translation must not swap them.
_IS_POSITIONAL = re.compile(r"%(?![(%{]|\d+\$|L?\d+$).*|\{(?:[!:].*)?\}", re.DOTALL).fullmatch
_SPACED_LETTERS = re.compile(rf"[^\W{UNSPACED}]+")
_STAND_IN = re.compile(rf"(?<![^\W_{UNSPACED}])X\d{{1,3}}(?![^\W_{UNSPACED}])")
_LETTER = re.compile(r"[^\W\d_]")
_HYPHENED_WORD = re.compile(r"-[^\W\d_]++(?![\w-])")  # not "5-Tage-Woche", nor the range "X1-X2"
_BREAKS = "\t\n\r"
_LINE = re.compile(f"[^{_BREAKS}]+")
# Leading dialogue dashes, music notes and bullets, but not a minus sign or a command's option.
_LEADING_SIGNS = re.compile(r"\s*(?:(?!-[\d-])(?:[\s\-–—♪♫•]|>>)*)?")

LOST = "its placeholders or code did not survive"
SWAPPED = "the translation swaps placeholders that a program fills in order"
INVENTED = "the translation has a placeholder or an address that the text has not"
TANGLED = "its tags fit nowhere in the translation"
EMPTY = "its translation is empty"


# A function of texts, and of whether their words must be aligned.
Translate = Callable[[list[str], bool], Sequence[Translation]]
_Copied = tuple[int, int, str | Verbatim]  # the start and end of something to copy, and the thing itself


class MarkedTranslation(NamedTuple):
    """A translation with its marks in place, or else None and the `problem`."""

    content: Marked | None
    inputs: tuple[str, ...]  # what the model was given for it
    problem: str
    results: list[Translation]  # what the model answered


class _StandIn(NamedTuple):
    """A word that the model gets in place of something that must be copied."""

    name: str
    start: int  # in the text with stand-ins
    original: str | Verbatim
    touched: tuple[str, str]  # the letters just before and after it, which a space now separates from it
    counts: bool  # whether it is a number that counts the next word, as in "%d files"


class _Unusable(Exception):
    """A translation would lose or break something. The message says what."""


def translate_marked(segments: Sequence[Segment], translate: Translate) -> list[MarkedTranslation]:
    """Translate each segment, keeping its marks, placeholders, line breaks and outer space."""
    contents = [segment.content for segment in segments]
    texts = {content: _PlainSegment(content) for content in dict.fromkeys(contents)}
    wanted: dict[str, bool] = {}
    for text in texts.values():
        for line, align in text.inputs:
            wanted[line] = align or wanted.get(line, False)
    answers: dict[str, Translation] = {}
    for align in (False, True):
        if lines := [line for line, needed in wanted.items() if needed == align]:
            answers.update(zip(lines, translate(lines, align), strict=True))
    results = {}
    for content, text in texts.items():
        inputs = tuple(line for line, _ in text.inputs)
        own = [answers[line] for line in inputs]
        try:
            results[content] = MarkedTranslation(text.rendered(answers), inputs, "", own)
        except _Unusable as problem:
            results[content] = MarkedTranslation(None, inputs, str(problem), own)
    return [results[content] for content in contents]


class _PlainSegment:
    """A segment as plain text with stand-ins, and where its marks are in that."""

    def __init__(self, content: Marked) -> None:
        self._content = content
        plain, marks, copied = _split_marks(content)
        self._text, self._stand_ins = _with_stand_ins(plain, copied)
        self._starts = [stand_in.start for stand_in in self._stand_ins]
        self._marks = _shift_marks(marks, copied, self._stand_ins)
        self._lines = list(self._lines_with_words())
        self.inputs = list(self._inputs())

    def _lines_with_words(self) -> Iterator[tuple[int, int]]:
        """The start and end of each line that goes to the model, without outer dashes, notes or bullets."""
        for line in _LINE.finditer(self._text):
            signs = _LEADING_SIGNS.match(line[0])
            start = line.start() + (signs.end() if signs else 0)
            end = line.start() + len(line[0].rstrip().rstrip(" ♪♫").rstrip())
            # Each stand-in has one letter, so only further letters are prose.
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
            words = [token for token in tokenize(line, start) if token.is_word] if inner else []
            yield (
                line,
                any(isinstance(mark, Anchor) or words[0].start < at < words[-1].end for at, mark in inner),
            )

    def rendered(self, answers: Mapping[str, Translation]) -> Marked:
        """Build the translated content from the model's answer for each line. Raises `_Unusable`."""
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
                here = _find_stand_ins(stand_ins, new)
            found += [(length + offset, stand_in) for offset, stand_in in here]
            if self._marks and (own_tokens := tokenize(own, start)):
                new_tokens = tokenize(new, length)
                shifted = [(length + first, length + last, start + origin) for first, last, origin in aligned]
                fixed = {length + offset: stand_in.start for offset, stand_in in here}
                align_words(own_tokens, new_tokens, () if new == own else shifted, fixed)
                source += own_tokens
                target += new_tokens
            parts.append(new)
            length += len(new)
        translation = "".join(parts)
        if translation == self._text:
            return self._content
        pinned = {offset for offset, stand_in in found if isinstance(stand_in.original, Verbatim)}
        marks = (
            place_marks(self._marks, source, target, (len(self._text), length), pinned) if self._marks else []
        )
        if marks is None:
            raise _Unusable(TANGLED)
        content = _insert_marks(translation, marks, found)
        _check_placeholders(self._content, content)
        return content

    def _pieces(self) -> Iterator[tuple[int, int, bool]]:
        """The whole text as consecutive ranges, each with whether it goes to the model."""
        done = 0
        for start, end in self._lines:
            yield done, start, False
            yield start, end, True
            done = end
        yield done, len(self._text), False


def _split_marks(content: Marked) -> tuple[str, list[Placed], list[_Copied]]:
    """The plain text, its marks, and the start and end of each thing in it that must be copied."""
    parts: list[str] = []
    marks: list[Placed] = []
    copied: list[_Copied] = []
    length = 0
    for part in content:
        if isinstance(part, Verbatim):
            copied.append((length, length + 1, part))
            part = OBJECT
        if isinstance(part, str):
            parts.append(part)
            length += len(part)
        else:
            marks.append((length, part))
    plain = "".join(parts)
    # Search between the Verbatims, so that no placeholder includes one.
    starts, ends = [0, *(end for _, end, _ in copied)], [*(start for start, _, _ in copied), length]
    for start, end in zip(starts, ends, strict=True):
        copied += [(*match.span(), match[0]) for match in _COPIED.finditer(plain, start, end)]
    return plain, marks, sorted(copied, key=lambda one: one[0])


def _with_stand_ins(plain: str, copied: list[_Copied]) -> tuple[str, list[_StandIn]]:
    """The text for the model. Each stand-in is a word of its own there, which the text does not contain."""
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
        before, after = _leading_letters(between[::-1])[::-1], _leading_letters(plain[end:next_start])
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


def _leading_letters(text: str) -> str:
    return match[0] if (match := _SPACED_LETTERS.match(text)) else ""


def _shift_marks(marks: list[Placed], copied: list[_Copied], stand_ins: list[_StandIn]) -> list[Placed]:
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


def _cleaned(answer: Translation) -> tuple[str, list[tuple[int, int, int]]]:
    """A line's translation as one line with no outer space, and its alignment."""
    text = re.sub(f"[{_BREAKS}]", " ", answer.text)
    if not text.strip():
        raise _Unusable(EMPTY)
    lead = len(text) - len(text.lstrip())
    return text.strip(), [(word.start - lead, word.end - lead, word.source_start) for word in answer.words]


def _find_stand_ins(stand_ins: list[_StandIn], translation: str) -> list[tuple[int, _StandIn]]:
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


def _insert_marks(translation: str, marks: list[Placed], found: list[tuple[int, _StandIn]]) -> Marked:
    """The translation with its marks, and with what each stand-in stood for."""
    edits: list[tuple[int, int, Inline]] = [(offset, offset, mark) for offset, mark in marks]
    for start, (name, _, original, (before, after), counts) in found:
        end = start + len(name)
        edits.append((start, end, original))
        # Remove a space that was added beside the stand-in, if the same letters are still next to it.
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
    """Refuse changed placeholders and a stray % or brace, which make a format string fail at run time."""
    old, new = visible(source), visible(translation)
    if not (placeholders := _COPIED.findall(old)):
        return
    if sorted(placeholders) != sorted(_COPIED.findall(new)):
        raise _Unusable(LOST)
    if any(new.count(sign) > old.count(sign) for sign in "%{}"):
        raise _Unusable(INVENTED)
