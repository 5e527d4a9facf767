"""Translating prose that holds tags and placeholders, in the same way for every format.

The model gets the text without its tags, and with a stand-in (X1, X2, ...) for each thing that must be
copied. Each tag then goes around the words that correspond to those it was around. The stand-in for the count
of a plural form is a number of that form.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, cycle
from typing import NamedTuple

from keras_transformer.documents.markup.conventions import as_label, romanized
from keras_transformer.documents.markup.placeholders import COPIED, Copied, copied_spans, is_positional
from keras_transformer.documents.markup.placement import Placed, place_marks
from keras_transformer.documents.markup.word_alignment import UNSPACED, Token, align_words, tokenize
from keras_transformer.documents.segments import (
    Anchor,
    Inline,
    Marked,
    Sample,
    Segment,
    Verbatim,
    is_count,
    joined,
    visible,
)
from keras_transformer.inference.results import Translation, warning_codes

_PERCENTAGE = re.compile(r"\d\s%-?[^\W\d]{3}")  # "5 %-Hürde" is no placeholder
_SPACED_LETTERS = re.compile(rf"[^\W{UNSPACED}]+")
STAND_IN = re.compile(rf"(?<![^\W_{UNSPACED}])X\d{{1,3}}(?![^\W_{UNSPACED}])")
# A number as any language writes it: 1.5 may be 1,5, and 1000000 may be in groups.
_NUMBER = re.compile(rf"(?<![^\W_{UNSPACED}])\d+(?:[.,]\d+|[ \xa0\u202f]000\b)*")
_LETTER = re.compile(r"[^\W\d_]")
_SAMPLE_ATTEMPTS = 3  # After these, a count gets an ordinary stand-in, which an engine never loses.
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


class MarkedTranslation(NamedTuple):
    """A translation with its marks in place, or else None and the `problem`."""

    content: Marked | None
    inputs: tuple[str, ...]  # what the model was given for it
    problem: str
    results: list[Translation]  # what the model answered


class ModelText(NamedTuple):
    """The lines that a model gets of a segment, and what each stand-in in them stands for, by its name."""

    lines: list[str]
    originals: dict[str, str]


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
    results: dict[tuple[Marked, tuple[Sample, ...]], MarkedTranslation] = {}
    waiting = list(dict.fromkeys((segment.content, segment.samples) for segment in segments))
    answers: dict[str, Translation] = {}
    for attempt in range(_SAMPLE_ATTEMPTS + 1):
        texts = {task: _PlainSegment(*task, attempt) for task in waiting}
        _ask(texts.values(), answers, translate)
        results |= {task: text.outcome(answers) for task, text in texts.items()}
        waiting = [task for task, text in texts.items() if results[task].content is None and text.has_sample]
    outcomes = [results[segment.content, segment.samples] for segment in segments]
    return [
        outcome._replace(content=romanized(outcome.content))
        if segment.romanized and outcome.content
        else outcome
        for segment, outcome in zip(segments, outcomes, strict=True)
    ]


def model_text(
    content: Marked, spelling: Callable[[Verbatim], str], samples: Sequence[Sample] = ()
) -> ModelText:
    """What `translate_marked` would give the model. `spelling` gives the text of a Verbatim."""
    plain = _PlainSegment(joined(part for part in content if isinstance(part, str | Verbatim)), samples, 0)
    if samples and len(dict(plain.originals())) < len(list(plain.originals())):
        return model_text(content, spelling)  # Two counts have one number, which cannot name both.
    originals = {name: own if isinstance(own, str) else spelling(own) for name, own in plain.originals()}
    return ModelText([line for line, _ in plain.inputs], originals)


def _ask(texts: Iterable["_PlainSegment"], answers: dict[str, Translation], translate: Translate) -> None:
    """Add the model's answer for each line of `texts` to `answers`. Only some need their words aligned."""
    wanted: dict[str, bool] = {}
    for text in texts:
        for line, align in text.inputs:
            if line not in answers or (align and not answers[line].words):
                wanted[line] = align or wanted.get(line, False)
    for align in (False, True):
        if lines := [line for line, needed in wanted.items() if needed == align]:
            answers.update(zip(lines, translate(lines, align), strict=True))


class _PlainSegment:
    """A segment as plain text with stand-ins, and where its marks are in that."""

    def __init__(self, content: Marked, samples: Sequence[Sample], attempt: int) -> None:
        self._content = content
        plain, marks, copied = visible(content), _placed_marks(content), list(copied_spans(content))
        numbers = _sample_numbers(plain, copied, samples, attempt)
        self.has_sample = bool(numbers)
        # Without its number, the model writes the form for one or its usual plural, which may be wrong.
        self._form_unsure = not numbers and any(sample.numbers[0] != "1" for sample in samples)
        self._text, self._stand_ins = _with_stand_ins(plain, copied, numbers)
        self._starts = [stand_in.start for stand_in in self._stand_ins]
        self._marks = _shift_marks(marks, copied, self._stand_ins)
        self._lines = list(self._lines_with_words())
        self.inputs = list(self._inputs())

    def originals(self) -> Iterator[tuple[str, str | Verbatim]]:
        return ((stand_in.name, stand_in.original) for stand_in in self._stand_ins)

    def _lines_with_words(self) -> Iterator[tuple[int, int]]:
        """The start and end of each line that goes to the model, without outer dashes, notes or bullets."""
        for line in _LINE.finditer(self._text):
            signs = _LEADING_SIGNS.match(line[0])
            start = line.start() + (signs.end() if signs else 0)
            end = line.start() + len(line[0].rstrip().rstrip(" ♪♫").rstrip())
            names = "".join(stand_in.name for stand_in in self._stand_ins_in(start, end))
            if len(_LETTER.findall(self._text, start, end)) > len(_LETTER.findall(names)):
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

    def outcome(self, answers: Mapping[str, Translation]) -> MarkedTranslation:
        inputs = tuple(line for line, _ in self.inputs)
        own = [answers[line] for line in inputs]
        if self._form_unsure:
            own = [replace(one, warnings=warning_codes([one], ["number"])) for one in own]
        try:
            return MarkedTranslation(self._rendered(answers), inputs, "", own)
        except _Unusable as problem:
            return MarkedTranslation(None, inputs, str(problem), own)

    def _rendered(self, answers: Mapping[str, Translation]) -> Marked:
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
                new, aligned = _cleaned(own, answers[own])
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


def _placed_marks(content: Marked) -> list[Placed]:
    """The tags and anchors, each with its offset in the `visible` text."""
    marks: list[Placed] = []
    length = 0
    for part in content:
        if isinstance(part, str | Verbatim):
            length += len(visible([part]))
        else:
            marks.append((length, part))
    return marks


def _sample_numbers(
    plain: str, copied: list[Copied], samples: Sequence[Sample], attempt: int
) -> dict[int, str]:
    """The number for each count, by its index in `copied`. It is one that the text does not contain."""
    if not samples or attempt == _SAMPLE_ATTEMPTS:
        return {}
    in_use = set(map(_digits, _NUMBER.findall(COPIED.sub(" ", plain))))
    numbers: dict[int, str] = {}
    for placeholder, occurrence, offered in samples:
        places = [index for index, (_, _, original) in enumerate(copied) if original == placeholder]
        free = [number for number in offered if _digits(number) not in in_use][attempt:]
        if free and occurrence < len(places):
            # Two counts with the same number could be told apart only by their order.
            numbers[places[occurrence]] = min(free, key=lambda number: number in numbers.values())
    return numbers


def _digits(number: str) -> str:
    """The same for any spelling of a sample number."""
    return re.sub(r"\D(?=000)", "", number).replace(",", ".")


def _with_stand_ins(
    plain: str, copied: list[Copied], numbers: Mapping[int, str]
) -> tuple[str, list[_StandIn]]:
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
        if index in numbers and not after[:1].isdigit():
            after = ""  # The model knows "1st" and "5px".
        lead = between + (" " if before else "")
        is_number = original.is_count if isinstance(original, Verbatim) else is_count(original)
        counts = (is_number or index in numbers) and plain.startswith(" ", end)
        stand_ins.append(
            _StandIn(numbers.get(index) or next(names), length + len(lead), original, (before, after), counts)
        )
        parts.append(lead + stand_ins[-1].name + (" " if after else ""))
        length += len(parts[-1])
        done = end
    return "".join(parts) + plain[done:], stand_ins


def _leading_letters(text: str) -> str:
    return match[0] if (match := _SPACED_LETTERS.match(text)) else ""


def _shift_marks(marks: list[Placed], copied: list[Copied], stand_ins: list[_StandIn]) -> list[Placed]:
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


def _cleaned(source: str, answer: Translation) -> tuple[str, list[tuple[int, int, int]]]:
    """A line's translation as one line with no outer space, and its alignment."""
    text = re.sub(f"[{_BREAKS}]", " ", answer.text)
    if not text.strip():
        raise _Unusable(EMPTY)
    lead = len(text) - len(text.lstrip())
    text = as_label(source, text.strip())
    words = [(word.start - lead, min(word.end - lead, len(text)), word.source_start) for word in answer.words]
    return text, [word for word in words if word[0] < len(text)]


def _find_stand_ins(stand_ins: list[_StandIn], translation: str) -> list[tuple[int, _StandIn]]:
    """Where the stand-ins of a line are in its translation. An engine that protects them loses none."""
    if COPIED.search(_PERCENTAGE.sub("", translation)):
        raise _Unusable(INVENTED)
    waiting = defaultdict(list)
    for stand_in in reversed(stand_ins):
        waiting[stand_in.name].append(stand_in)
    matches = sorted([*STAND_IN.finditer(translation), *_NUMBER.finditer(translation)], key=re.Match.start)
    named = [(match, name) for match in matches if (name := _digits(match[0])) in waiting]
    if Counter(name for _, name in named) != Counter(stand_in.name for stand_in in stand_ins):
        raise _Unusable(LOST)
    found = [(match.start(), waiting[name].pop()._replace(name=match[0])) for match, name in named]
    in_order = [
        one.start for _, one in found if isinstance(one.original, str) and is_positional(one.original)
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
    if not (placeholders := COPIED.findall(old)):
        return
    if sorted(placeholders) != sorted(COPIED.findall(new)):
        raise _Unusable(LOST)
    if any(new.count(sign) > old.count(sign) for sign in "%{}"):
        raise _Unusable(INVENTED)
