"""The steps of protection.py in Python. engines/tensorflow/stand_ins.py does the same inside a graph."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from keras_transformer.text import protection
from keras_transformer.text.glossary import Glossary
from keras_transformer.text.patterns import SHIELD, compiled, matches, one_line, word, word_spans
from keras_transformer.text.protection import CLOSE, FILLER, OPEN, STAND_INS, Rules
from keras_transformer.text.terms import (
    COPIED,
    MOST_TRIED,
    NO_WORDS,
    PLAIN,
    STARTS_BIG,
    Attempt,
    Attempts,
    Wanted,
    in_its_case,
)

_MARKS = re.compile(f"[{OPEN}{CLOSE}]")
_STAND_IN = re.compile(f"({protection.STAND_IN})", re.ASCII)
_FROM_PLACE_MARKS = str.maketrans(
    dict(zip(protection.PLACE_MARKS, STAND_INS, strict=True)) | {OPEN: "", CLOSE: ""}
)
_SMALL_LETTER = re.compile("[a-z]")


class Protected(NamedTuple):
    """A sentence as the model gets it, and what it takes to finish the translation."""

    text: str  # It is empty if the sentence is to be copied whole.
    originals: Sequence[str] = ()  # What each stand-in turns into.
    terms: Sequence[Wanted] = ()  # The glossary's terms that have no stand-in.
    capitals: bool = False
    copied: bool = False  # If it is one term, its only original takes its place.
    crowded: bool = False  # It has more spans than there are stand-ins, so the last took in some words.
    outline: str = ""  # If it has stand-ins, the user's words with a `FILLER` for each word of a span.
    unstressed: str = ""  # If the user wrote some words in capitals, `text` without those.

    def lacks_stand_ins(self, translation: str) -> bool:
        return bool(self.originals) and not set(_STAND_IN.findall(translation)) >= set(self._by_stand_in())

    def restore(self, translation: str, outline: bool = False) -> str:
        """Each original goes where its stand-in first occurs, or else at the end."""
        translation = translation.upper() if self.capitals else translation
        if not self.originals:
            return translation
        pattern, replacement = protection.CLOSING_UP
        left, parts = self._by_stand_in(), _STAND_IN.split(compiled(pattern).sub(replacement, translation))
        for place in range(1, len(parts), 2):
            original = left.pop(parts[place], "")
            if not original:
                parts[place - 1] = parts[place - 1].removesuffix(" ")
            elif parts[place + 1].startswith("-") and matches(protection.ADDRESS, original):
                parts[place + 1] = " " + parts[place + 1][1:]
            parts[place] = _outline(original) if outline else original
        missing = map(_outline, left.values()) if outline else left.values()
        return " ".join(["".join(parts), *missing]).strip(" ")

    def with_stand_ins(self, translation: str, rules: Rules) -> str:
        """A translation, or its start, as the model would write it: the reverse of `restore`."""
        if not (translation and self.originals):
            return translation
        text = clean(translation, rules)
        # The longest goes first, since it may hold another. A mark keeps each place until all are found.
        for number in sorted(range(len(self.originals)), key=lambda one: -len(self.originals[one].encode())):
            text = text.replace(self.originals[number], OPEN + protection.PLACE_MARKS[number] + CLOSE, 1)
        for pattern, replacement in protection.SETTING_APART:
            text = compiled(pattern).sub(replacement, text)
        return text.translate(_FROM_PLACE_MARKS)

    def _by_stand_in(self) -> dict[str, str]:
        return dict(zip(STAND_INS, self.originals, strict=False))


def is_plain(text: str, rules: Rules) -> bool:
    """Whether the text needs no protection. This test is quick, and most sentences pass it."""
    return bool(_SMALL_LETTER.search(text)) and not compiled(rules.anything).search(text)


def clean(text: str, rules: Rules) -> str:
    text = unicodedata.normalize("NFC", text)
    for pattern, plain in rules.cleaning:
        text = compiled(pattern).sub(plain, text)
    return text


def mark(text: str, rules: Rules, in_capitals: bool = False) -> str:
    """The cleaned text, with `OPEN` and `CLOSE` around what is to be copied."""
    marked = compiled(rules.copied_in_capitals if in_capitals else rules.copied).sub(
        lambda found: f"{found[1] or ''}{OPEN}{found[2] or found[3]}{CLOSE}", clean(text, rules)
    )
    pattern, replacement = protection.ASIDE
    return compiled(pattern).sub(replacement, marked)


def protect(
    sentence: str,
    rules: Rules | None,
    glossary: Glossary,
    writable: str,
    recase: bool,
    language: str | None,
    attempts: Attempts,
) -> Protected:
    """Without `rules`, the only stand-ins are those for glossary terms.

    Args:
        writable: the pattern of a term that the model can spell.
        recase: whether text in capitals may be translated as ordinary text.
        attempts: how each term is to be tried, by its number, if not plainly. See text/terms.py.
    """
    if not glossary and (rules is None or is_plain(sentence, rules)):
        return Protected(sentence)
    lead, capitals = "", False
    if rules:
        lead = "".join(re.findall(rules.lead, sentence)) if rules.lead else ""
        marked = mark(sentence.removeprefix(lead), rules, in_capitals=True)
        capitals = recase and matches(protection.CAPITALS, marked)
        marked = marked if capitals else mark(sentence.removeprefix(lead), rules)
    else:
        marked = _MARKS.sub(" ", unicodedata.normalize("NFC", sentence))
        marked = compiled(protection.LIKE_A_STAND_IN).sub(lambda found: OPEN + found[0] + CLOSE, marked)

    # Two versions, which differ where a term gets a stand-in: with its source, and with its translation.
    with_sources, with_targets, terms, done = "", "", [], 0
    for number, (start, end, term, is_inflected) in enumerate(glossary.find(marked, language)):
        source, attempt = _MARKS.sub("", marked[start:end]), attempts.get(number, Attempt())
        is_first, has_spans = matches(NO_WORDS, marked[:start]), len(source) < end - start
        form = term._replace(target=attempt.form or term.target)
        target = in_its_case(form, source, is_first, in_capitals=False)
        copy = _MARKS.sub(" ", in_its_case(form, source, is_first, capitals and not has_spans))
        if is_first and matches(NO_WORDS, marked[end:]) and not (is_inflected or lead) and recase:
            return Protected("", [one_line(marked[:start] + copy + marked[end:])], copied=True)
        # A model steers around a name that it cannot spell, as from "Österreich" to "die Österreicher".
        must_spell = attempt.force > PLAIN or matches(STARTS_BIG, term.source)
        is_too_hard = attempt.force >= COPIED or (must_spell and not matches(writable, target))
        if has_spans or is_too_hard or number >= MOST_TRIED:
            source, target = OPEN + source + CLOSE, OPEN + copy + CLOSE
        else:
            terms.append(Wanted(number, attempt, (0, 0), term, is_inflected, target))
            target = SHIELD + source + SHIELD  # These marks keep its place through the next steps.
        with_sources += marked[done:start] + source
        with_targets += marked[done:start] + target
        done = end
    if rules and not (lead or done) and matches(protection.WORDLESS, marked):
        return Protected("", copied=True)
    sources, parts = (_parts(version + marked[done:]) for version in (with_sources, with_targets))
    if crowded := len(parts) > 2 * len(STAND_INS) + 1:
        last = slice(2 * len(STAND_INS) - 1, -1)
        sources[last], parts[last] = ["".join(sources[last])], ["".join(parts[last])]

    originals = [span.replace(SHIELD, "") for span in parts[1::2]]
    parts[1::2], sources[1::2] = STAND_INS[: len(originals)], map(_outline, sources[1::2])
    if capitals:
        parts[::2] = map(str.lower, parts[::2])
    text = _sentence_case("".join(parts), protection.is_english(language)) if capitals else "".join(parts)
    parts = (lead + text).split(SHIELD)
    ends = list(accumulate(map(len, parts)))
    spans = [] if crowded else zip(ends[::2], ends[1::2], strict=False)  # The last stand-in may hide some.
    terms = [one._replace(span=span) for one, span in zip(terms, spans, strict=False)]
    outline = lead + "".join(sources) if originals else ""
    return Protected("".join(parts), originals, terms, capitals, crowded=crowded, outline=outline)


def model_words(outline: str, count: int) -> list[int]:
    """For each of the user's `count` words, the index of the word that stands for it in the model's text."""
    is_first = [outline[start] != FILLER for start, _ in word_spans(outline)] + [True] * count
    return [max(total - 1, 0) for total in accumulate(map(int, is_first[:count]))]


def _parts(marked: str) -> list[str]:
    """Text, span, text, ..., text."""
    for pattern, replacement in protection.TIDYING:
        marked = compiled(pattern).sub(replacement, marked)
    return _MARKS.split(marked)


def _outline(span: str) -> str:
    return compiled(word()).sub(lambda _: FILLER, span).replace(FILLER, "X", 1)


def _sentence_case(text: str, english: bool) -> str:
    text = compiled(r"\p{L}").sub(lambda letter: letter[0].upper(), text, count=1)
    return compiled(protection.ENGLISH_I).sub(r"\1I\2", text) if english else text
