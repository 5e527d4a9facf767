"""Fitting an entry to a text: the entry takes over the text's tags, values, access key and line breaks.

If nothing else differs and all of that has a sure place in the target, the result translates the text.
Otherwise it is an example, which looks as much like the text as it can.
"""

import html
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from babel import Locale, UnknownLocaleError
from rapidfuzz.distance import Levenshtein

from keras_transformer.languages.tags import Languages, primary
from keras_transformer.memory.forms import ENTITY, NUMBER, NUMBERED_TAG, SLOT, Form, Span, TagPair, only_prose
from keras_transformer.text.wrapping import wrapped_like

_Edit = tuple[int, int, str]  # A start, an end, and what goes between them.

_MOST_PARTS = 100  # Pairing tags and values takes time by the square of their number.
_PRINTF = re.compile(r"%(?![(%{]|<\w+>[a-z]|\d+\$|L?\d+$|[A-Z][A-Z\d_]{2})(?!<.*%>).+", re.DOTALL)
_NUMBERED_PRINTF = re.compile(r"%(\d{1,3})\$(.+)")
_BARE_FIELD = re.compile(r"\{(?:[!:].*)?\}")
_NAMED_TAG = re.compile(r"<[A-Za-z]")
_SEPARATOR = re.compile(r"\D")
_HALF_OF_DAY = re.compile(r"(?i)(?<=\d)\s?[ap]\.?m\b")
_BREAK = re.compile(r"[\n\r\t]")
_BEFORE_A_WORD = re.compile(r"\s*[^\W\d_]")


class Fitted(NamedTuple):
    """An entry in a text's form."""

    source: str
    target: str
    is_exact: bool  # Whether `target` translates the text itself.


def fitted(text: Form, source: str, target: str, languages: Languages | None) -> Fitted:
    if text.whole == source:
        return Fitted(source, target, True)
    own = Form.of_source(source, target)
    forms = text, own, Form.of_target(target, own)
    if any(len(form.values) + len(form.tags) > _MOST_PARTS for form in forms):
        return Fitted(source, target, False)
    return _Fitting(*forms, languages).result()


class _Fitting:
    """The edits that put one entry in the form of one text."""

    def __init__(self, text: Form, source: Form, target: Form, languages: Languages | None) -> None:
        self._text, self._source, self._target, self._languages = text, source, target, languages
        self._same_wording = text.wording == source.wording
        self._exact = self._same_wording and text.has_prose
        self._source_edits: list[_Edit] = []
        self._target_edits: list[_Edit] = []

    def result(self) -> Fitted:
        self._fit_values()
        source, target = self._with_tags(self._fit_tags())
        key = self._text.key
        if key and not key.is_certain and not self._source.key:
            self._exact = False
        if key and not self._source.key:
            source = _with_key(source, key.marker, key.letter)
        if key and not self._target.key and not self._source.key:  # A translator may drop a key on purpose.
            target = _with_key(target, key.marker, key.letter)
        target = self._with_breaks(target)
        return Fitted(source, target, self._exact)

    def _fit_values(self) -> None:
        old, new = self._source.values, self._new_values()
        if all(one.text == text for one, text in zip(old, new, strict=True)):
            return
        placed: list[tuple[int, int, str]] = []  # Each slot's start in the target, its index and its text.
        for indices, spans in _links(self._source, self._target):
            if all(old[index].text == new[index] for index in indices):
                written = [(index, span, span.text) for index, span in zip(indices, spans, strict=False)]
            else:
                written = self._rewritten(indices, spans, new)
                self._exact &= bool(written)
                if written:
                    self._source_edits += [(*old[index][:2], new[index]) for index in indices]
                    self._target_edits += [(*span[:2], text) for _, span, text in written]
            placed += [(span.start, index, text) for index, span, text in written]
        in_order = [index for _, index, text in sorted(placed) if _is_filled_in_order(text)]
        self._exact &= in_order == sorted(set(in_order))

    def _new_values(self) -> list[str]:
        """For each of the source's values, the text's value in its place, or else itself."""
        old, given = self._source.values, self._text.values
        if self._same_wording and len(old) == len(given):
            return [value.text for value in given]
        self._exact = False
        new = [value.text for value in old]
        own, other = _value_indices(self._source), _value_indices(self._text)
        if len(own) != len(old) or len(other) != len(given):  # A text has SLOT or NUMBER as a character.
            return new
        for block in Levenshtein.editops(self._source.words, self._text.words).as_matching_blocks():
            for step in range(block.size):
                if block.a + step in own:
                    new[own.pop(block.a + step)] = given[other.pop(block.b + step)].text
        # A slot that has moved is still likelier to be the text's than to be another.
        left = [given[index].text for index in other.values() if not given[index].is_number]
        moved = [index for index in own.values() if not old[index].is_number]
        waiting = [text for text in left if all(old[index].text != text for index in moved)]
        for index, text in zip((one for one in moved if old[one].text not in left), waiting, strict=False):
            new[index] = text
        # A file's own code means nothing to a text that lacks it, and the model might copy it.
        texts = {value.text for value in given}
        return ["" if NUMBERED_TAG.fullmatch(one) and one not in texts else one for one in new]

    def _rewritten(
        self, indices: list[int], spans: list[Span], new: list[str]
    ) -> list[tuple[int, Span, str]]:
        """What becomes of the target's `spans`, which all stand for one value. Empty if that is not sure."""
        first = self._source.values[indices[0]]
        all_same = len({new[index] for index in indices}) == 1
        if first.is_number:
            # The entry does not show whether its translator turns 6 p.m. into 18.
            is_hour = _HALF_OF_DAY.match(self._source.text, first.end) and not _HALF_OF_DAY.search(
                self._target.text
            )
            if is_hour or not all_same or len(spans) != len(indices):
                return []
            numbers = [self._number(first.text, span, new[indices[0]]) for span in spans]
            return list(zip(indices, spans, numbers, strict=True)) if all(numbers) else []
        if len(spans) != len(indices):
            indices = [indices[0]] * len(spans) if all_same else []
        return [(one, span, _slot(span.text, new[one])) for one, span in zip(indices, spans, strict=False)]

    def _number(self, old: str, span: Span, new: str) -> str:
        """`new`, written as the target writes `old`. Empty if the entry does not show how."""
        before, after = _SEPARATOR.findall(old), _SEPARATOR.findall(span.text)
        separators = dict(zip(before, after, strict=False))
        if len(before) != len(after) or not set(_SEPARATOR.findall(new)) <= set(separators):
            return ""
        if self._languages and _BEFORE_A_WORD.match(self._target.text, span.end):
            # English has one plural for 2 and 5, so its words stay, but Russian ones would have to change.
            source, target = ({_plural(one, old), _plural(one, new)} for one in self._languages)
            if len(target) > len(source):
                return ""
        return new.translate(str.maketrans(separators))

    def _fit_tags(self) -> list[TagPair]:
        """Turn the entry's tags into the text's. Returns those of the text that have no counterpart."""
        counterparts, linked = self._counterparts(), _linked_tags(self._source, self._target)
        unplaced = [pair for pair in self._text.tags if pair not in counterparts.values()]
        for pair in self._source.tags:
            new, in_target = counterparts.get(pair), linked.get(pair)
            if new and new.opening.text == pair.opening.text:
                continue
            if new and not in_target:
                unplaced.append(new)
                new = None
            self._source_edits += _tag_edits(pair, new)
            self._target_edits += _tag_edits(in_target, new) if in_target else []
        if not _NAMED_TAG.search(self._text.text):  # The translator's own tags would be text there.
            extra = set(self._target.tags) - set(linked.values())
            self._target_edits += [edit for pair in extra for edit in _tag_edits(pair, None)]
        return sorted(unplaced, reverse=True)

    def _counterparts(self) -> dict[TagPair, TagPair]:
        """For the source's tags, those of the text. In another wording, only their order can tell."""
        found: dict[TagPair, TagPair] = {}

        def place(form: Form, pair: TagPair) -> object:
            return pair.place if self._same_wording else pair.place == (0, form.size)

        for by_name in (True, False):
            waiting: dict[object, list[TagPair]] = defaultdict(list)
            for pair in reversed(self._text.tags):
                if pair not in found.values():
                    waiting[place(self._text, pair), by_name and pair.opening.text].append(pair)
            for pair in self._source.tags:
                if pair not in found and (
                    own := waiting[place(self._source, pair), by_name and pair[0].text]
                ):
                    found[pair] = own.pop()
        return found

    def _with_tags(self, unplaced: list[TagPair]) -> tuple[str, str]:
        """Both sides, edited. A new tag goes around everything, or around words that were copied."""
        source = self._edited(self._source, self._source_edits)
        target = self._edited(self._target, self._target_edits)
        for opening, closing, place in unplaced:
            if place == (0, self._text.size):
                source, target = (opening.text + side + closing.text for side in (source, target))
                continue
            inside = self._text.text[opening.end : closing.start]
            pattern = re.compile(rf"(?<![\w%]){re.escape(inside)}(?!\w)(?![^<>]*>)")
            if inside.strip() and all(len(pattern.findall(side)) == 1 for side in (source, target)):
                tagged = (opening.text + inside + closing.text).replace("\\", r"\\")
                source, target = pattern.sub(tagged, source), pattern.sub(tagged, target)
            else:
                self._exact = False
        return source, target

    def _edited(self, form: Form, edits: Sequence[_Edit]) -> str:
        edits = [*edits, *self._escapes(form)]
        if form.key and self._text.key:
            marked = form.whole[form.key.start : form.key.end].replace(form.key.marker, self._text.key.marker)
            edits.append((form.key.start, form.key.start, marked))
        parts, done = [], 0
        for start, end, text in sorted(edits):
            parts += [form.text[done:start], text]
            done = max(done, end)
        return "".join([*parts, form.text[done:]])

    def _escapes(self, form: Form) -> Iterator[_Edit]:
        """Markup writes & as &amp;, and plain text must not."""
        is_markup, was_markup = _is_markup(self._text), _is_markup(self._source)
        if is_markup == was_markup:
            return
        spans = [*form.values, *(span for pair in form.tags for span in pair[:2])]
        for found in re.finditer(f"{ENTITY.pattern}|[&<]", form.text):
            if not any(span.start <= found.start() < span.end for span in spans):
                plain = html.unescape(found[0])
                yield (*found.span(), html.escape(plain, quote=False) if is_markup else plain)

    def _with_breaks(self, target: str) -> str:
        wanted, had = (_BREAK.findall(form.text) for form in (self._text, self._source))
        if wanted == had:
            return target
        if "\t" in wanted or re.search(r"\n\s*\n", self._text.text):
            self._exact = False
        return wrapped_like(self._text.text, re.sub(r" *[\n\r\t]\s*", " ", target))


def _is_markup(form: Form) -> bool:
    return bool(ENTITY.search(form.text)) or any(_NAMED_TAG.match(pair.opening.text) for pair in form.tags)


def _value_indices(form: Form) -> dict[int, int]:
    """The index among the values, by the index among the words."""
    places = (place for place, word in enumerate(form.words) if word in (SLOT, NUMBER))
    return {place: index for index, place in enumerate(places)}


def _links(source: Form, target: Form) -> list[tuple[list[int], list[Span]]]:
    """Each group of the source's values that are written alike, with what stands for them in the target."""
    in_order = [index for index, value in enumerate(source.values) if _PRINTF.fullmatch(value.text)]
    numbered = [(_NUMBERED_PRINTF.fullmatch(span.text), span) for span in target.values]
    by_number = bool(in_order) and any(match for match, _ in numbered)  # "%s of %s" became "%2$s, %1$s".
    groups: dict[object, tuple[list[int], list[Span]]] = defaultdict(lambda: ([], []))
    for index, value in enumerate(source.values):
        name = in_order.index(index) + 1 if by_number and index in in_order else _identity(value)
        groups[name][0].append(index)
    for match, span in numbered:
        groups[int(match[1]) if by_number and match else _identity(span)][1].append(span)
    return [group for group in groups.values() if group[0]]


def _identity(value: Span) -> str:
    """Languages differ in the signs between a number's digits."""
    return _SEPARATOR.sub("", value.text) if value.is_number else value.text


def _slot(old: str, new: str) -> str:
    numbered = _NUMBERED_PRINTF.fullmatch(old)
    return f"%{numbered[1]}${new[1:]}" if numbered and _PRINTF.fullmatch(new) else new


def _is_filled_in_order(slot: str) -> bool:
    return bool(_PRINTF.fullmatch(slot) or _BARE_FIELD.fullmatch(slot))


@lru_cache(maxsize=4096)
def _plural(language: str, number: str) -> str:
    """The form that a noun takes after the number, by CLDR's name for it."""
    if not number.isdecimal() or len(number) > 18:
        return ""
    try:
        return str(Locale(primary(language)).plural_form(Decimal(number)))
    except (UnknownLocaleError, ValueError):
        return ""


def _linked_tags(source: Form, target: Form) -> dict[TagPair, TagPair]:
    """For the source's tags, the target's: the same ones, or else those of the same name, in order."""
    linked: dict[TagPair, TagPair] = {}
    for side in (0, 1):  # A closing tag has only the name.
        waiting = defaultdict(list)
        for pair in reversed(target.tags):
            if pair not in linked.values():
                waiting[pair[:2][side].text].append(pair)
        for pair in source.tags:
            if pair not in linked and (own := waiting[pair[:2][side].text]):
                linked[pair] = own.pop()
    return linked


def _tag_edits(old: TagPair, new: TagPair | None) -> list[_Edit]:
    texts = (new.opening.text, new.closing.text) if new else ("", "")
    return [(span.start, span.end, text) for span, text in zip(old[:2], texts, strict=True)]


def _with_key(text: str, marker: str, letter: str) -> str:
    """Mark that letter, at the start of a word if possible, or else another. Other scripts append it."""
    prose = re.sub(r"\w*[\d_]\w*", lambda name: ">" * len(name[0]), only_prose(text))
    for pattern in (rf"(?i)\b{re.escape(letter)}", f"(?i){re.escape(letter)}", r"\b[A-Za-z]", "[A-Za-z]"):
        if found := re.search(pattern, prose):
            return text[: found.start()] + marker + text[found.start() :]
    kept = text.rstrip(".…:： ")
    return f"{kept}({marker}{letter.upper()}){text[len(kept) :]}"
