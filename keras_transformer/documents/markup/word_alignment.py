"""Which source word each word of a translation stands for.

A model's attention gives a first answer, which is wrong in regular ways. Punctuation attracts it. A small
word attends to the word that it leads up to: both words of "einem grünen" to "green", and none to "a". So the
answer is corrected here, by what the two texts have in common and by the source words that nothing points to.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Protocol

# Scripts without spaces, in which each character counts as a word: Thai, Lao, Myanmar, Khmer, kana and Han.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
# Accents, Hebrew and Arabic vowels, Indic letters with their signs, and joiners, which `\w` leaves out.
_INSIDE_WORDS = "\u00ad\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0dff\u200c\u200d"
_ON_A_CHARACTER = "\u0e31\u0e34-\u0e3a\u0e47-\u0e4e\u3099\u309a\u20e3\ufe0f\U0001f3fb-\U0001f3ff"
_TOKEN = re.compile(rf"((?:[^\W_{UNSPACED}]|[{_INSIDE_WORDS}])+)|\S[{_ON_A_CHARACTER}]*")
_IS_UNSPACED = re.compile(f"[{UNSPACED}]").match
_SENTENCE_END = re.compile(r"[.!?…؟।][\"'”“’»«)\]]*\s|[。！？][」』”）]*")
_LONG_ENOUGH = 4  # letters; a shorter word is often spelt like another language's by chance
_SMALL_WORD = 6  # letters of an article or a possessive
_LEADING = 3  # how many words ahead a small word attends


class Aligned(Protocol):
    """`translation[start:end]`, which the model took from the word at `source_start`."""

    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def source_start(self) -> int: ...


class Evidence(IntEnum):
    """How sure a link is."""

    SPARE = 0  # another word stands for that source word better, or it is a guess
    MAIN = 1
    SAME = 2  # the two are spelt alike
    FIXED = 3  # a stand-in


class Token:
    """A word or one other character. In a translation, it has the source token that it stands for."""

    def __init__(self, text: str, start: int, is_word: bool, sentence: int) -> None:
        self.text, self.start, self.is_word = text, start, is_word
        self.sentence = sentence  # where its sentence starts
        self.origin: Token = self
        self.evidence = Evidence.SPARE

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def tokens(text: str, offset: int = 0) -> list[Token]:
    """The tokens of a `text` that stands at `offset` in a longer one."""
    starts = [0, *(end.end() for end in _SENTENCE_END.finditer(text))]
    return [
        Token(
            match[0],
            offset + match.start(),
            bool(match[1]) or match[0][0].isalnum(),
            offset + starts[bisect_right(starts, match.start()) - 1],
        )
        for match in _TOKEN.finditer(text)
    ]


def link(
    source: Sequence[Token],
    target: Sequence[Token],
    aligned: Iterable[tuple[int, int, int]],
    fixed: Mapping[int, int],
) -> None:
    """Set the `origin` and `evidence` of each token of `target`.

    Args:
        aligned: the start, end and source's start of the translation's words; of some, or of none.
        fixed: the source's start for the start of each stand-in.
    """
    source_starts, target_starts = [one.start for one in source], [one.start for one in target]
    links = _in_proportion(source, target)
    for start, end, source_start in aligned:
        for place in range(bisect_left(target_starts, start), bisect_left(target_starts, end)):
            links[place] = max(bisect_right(source_starts, source_start) - 1, 0)
    _by_spelling(source, target, links)
    for place, token in enumerate(target):
        if token.start in fixed:
            links[place], token.evidence = bisect_right(source_starts, fixed[token.start]) - 1, Evidence.FIXED
    guessed = _away_from_punctuation(source, target, links)
    _share_out(source, target, links, guessed)
    _free_compounds(source, target, links)
    for token, place in zip(target, links, strict=True):
        token.origin = source[place]


def _in_proportion(source: Sequence[Token], target: Sequence[Token]) -> list[int]:
    """Links for want of an alignment: as far into the sentence, or if the sentences differ, into the text."""
    sides = [_sentences(source), _sentences(target)]
    if len(sides[0]) != len(sides[1]):
        sides = [[range(len(source))], [range(len(target))]]
    return [
        own[(2 * step + 1) * len(own) // (2 * len(translated))]
        for own, translated in zip(*sides, strict=True)
        for step in range(len(translated))
    ]


def _sentences(text: Sequence[Token]) -> list[range]:
    starts = [
        place for place, one in enumerate(text) if not place or one.sentence != text[place - 1].sentence
    ]
    return list(map(range, starts, [*starts[1:], len(text)]))


def _by_spelling(source: Sequence[Token], target: Sequence[Token], links: list[int]) -> None:
    """Link a name, a number or a sign to its nearest twin in the same sentence."""
    twins = defaultdict(list)
    for place, token in enumerate(source):
        twins[token.sentence, token.text.casefold()].append(place)
    for place, token in enumerate(target):
        attended = links[place]
        if found := twins.get((source[attended].sentence, token.text.casefold())):
            after = bisect_left(found, attended)
            twin = min(found[max(after - 1, 0) : after + 1], key=lambda one: abs(one - attended))
            telling = len(token.text) >= _LONG_ENOUGH or not token.text.islower()
            if telling or abs(twin - attended) <= 1:
                links[place], token.evidence = twin, Evidence.SAME


def _away_from_punctuation(source: Sequence[Token], target: Sequence[Token], links: list[int]) -> set[int]:
    """Link the words that attended to punctuation to a word of that sentence, and give their places."""
    nearest = list(range(len(source)))  # the word before each token in its sentence, or else the one after
    for sentence in _sentences(source):
        word = next((place for place in sentence if source[place].is_word), None)
        for place in sentence if word is not None else ():
            nearest[place] = word = place if source[place].is_word else word or 0
    guessed, previous = set(), None
    for place, token in enumerate(target):
        if not token.is_word:
            continue
        attended = source[links[place]]
        if not attended.is_word:
            guessed.add(place)
            if previous is not None and source[previous].sentence == attended.sentence:
                links[place] = previous
            else:
                links[place] = nearest[links[place]]
        previous = links[place]
    return guessed


def _share_out(source: Sequence[Token], target: Sequence[Token], links: list[int], guessed: set[int]) -> None:
    """Of the words that have one source word, find the main one. Those before it take the words left out."""
    sharing = defaultdict(list)
    for place, token in enumerate(target):
        if token.is_word and place not in guessed:
            sharing[links[place]].append(place)
    for origin, places in sharing.items():
        if _IS_UNSPACED(target[places[0]].text):  # these are the characters of one word
            for place in places:
                target[place].evidence = max(target[place].evidence, Evidence.MAIN)
            continue
        left_out: list[int] = []
        for before in range(origin - 1, max(origin - len(places), -1), -1):
            if before in sharing or not source[before].is_word:
                break
            left_out.append(before)
        sure = [place for place in places if target[place].evidence >= Evidence.SAME]
        if sure:
            main = max(sure, key=lambda place: (target[place].evidence, place))
        elif len(left_out) == len(places) - 1:
            main = places[-1]
        else:
            main = max(places, key=lambda place: (_likeness(source[origin].text, target[place].text), place))
        target[main].evidence = max(target[main].evidence, Evidence.MAIN)
        for step in (-2, 2):  # the other parts of a hyphenated word
            part = main
            while _is_hyphenated(target, min(part, part + step)) and links[part + step] == origin:
                part += step
                target[part].evidence = max(target[part].evidence, Evidence.MAIN)
        earlier = [one for one in reversed(places) if 0 < main - one <= _LEADING and not target[one].evidence]
        for place, before in zip(earlier, left_out, strict=False):
            links[place], target[place].evidence = before, Evidence.MAIN


def _is_hyphenated(text: Sequence[Token], first: int) -> bool:
    if first < 0 or first + 2 >= len(text):
        return False
    return text[first + 1].text == "-" and text[first + 2].start == text[first].end + 1


def _free_compounds(source: Sequence[Token], target: Sequence[Token], links: list[int]) -> None:
    """In "eine Felswand" for "a rock wall", the article attends to "rock". Link it to "a" instead."""
    linked = {origin for origin, token in zip(links, target, strict=True) if token.is_word and token.evidence}
    for place, (token, following) in enumerate(pairwise(target)):
        origin = links[place]
        if token.evidence is not Evidence.MAIN or not origin or links[place + 1] != origin + 1:
            continue
        article, first_part, second_part = source[origin - 1 : origin + 2]
        if (
            article.is_word
            and origin - 1 not in linked
            and max(len(article.text), len(token.text)) <= _SMALL_WORD
            and token.text[0].casefold() != first_part.text[0].casefold()
            and min(len(first_part.text), len(second_part.text)) >= 3
            and len(following.text) >= len(second_part.text) + 3
        ):
            links[place] = origin - 1


def _likeness(word: str, translation: str) -> float:
    """How likely `translation` is the word for `word`, and not an article or the like beside it."""
    return len(translation) + 2 * (word[0].casefold() == translation[0].casefold())
