"""Word alignment: which source word each word of a translation comes from.

The model's attention gives a first alignment, which is wrong in regular ways. Punctuation attracts attention.
A word with no counterpart, such as "de" in "mesures de sécurité", shares its neighbour's. In a small model an
article attends to the word that it leads up to: both words of "einem grünen" attend to "green", and none to
"a". This file corrects those errors, using shared spellings and the source words that have no link.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import pairwise, takewhile

# Scripts without spaces, in which each character counts as a word: Thai, Lao, Myanmar, Khmer, kana and Han.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
# Accents, Hebrew and Arabic vowels, Indic letters with their signs, and joiners, which `\w` leaves out.
_INSIDE_WORDS = "\u00ad\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0dff\u200c\u200d"
_ON_A_CHARACTER = "\u0e31\u0e34-\u0e3a\u0e47-\u0e4e\u3099\u309a\u20e3\ufe0f\U0001f3fb-\U0001f3ff"
_TOKEN = re.compile(rf"((?:[^\W_{UNSPACED}]|[{_INSIDE_WORDS}])+)|\S[{_ON_A_CHARACTER}]*")
_IS_UNSPACED = re.compile(f"[{UNSPACED}]").match
_SENTENCE_END = re.compile(r"[.!?…؟।][\"'”“’»«)\]]*\s|[。！？][」』”）]*")
_MIN_COGNATE = 4  # letters; a shorter word is often spelt like another language's by chance
_MAX_ARTICLE = 6  # letters in an article or a possessive
_MAX_LOOKAHEAD = 3  # how many words ahead an article may attend


class Evidence(IntEnum):
    """How strong the evidence for a link is."""

    WEAK = 0  # the link is a guess, or another word translates that source word better
    MAIN = 1  # the word is the main translation of its source word
    SAME = 2  # the two words are spelt the same
    STAND_IN = 3  # the two words are the same stand-in


class Token:
    """A word or one other character. In a translation, `origin` is the source token that it comes from."""

    def __init__(self, text: str, start: int, is_word: bool, sentence: int) -> None:
        self.text, self.start, self.is_word = text, start, is_word
        self.sentence = sentence  # the offset at which its sentence starts
        self.origin: Token = self
        self.evidence = Evidence.WEAK

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def tokenize(text: str, offset: int = 0) -> list[Token]:
    """The tokens of `text`, which starts at `offset` in a longer text."""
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


def align_words(
    source: Sequence[Token],
    target: Sequence[Token],
    aligned: Iterable[tuple[int, int, int]],
    fixed: Mapping[int, int],
) -> None:
    """Set the `origin` and `evidence` of each token of `target`.

    Args:
        aligned: the model's alignment, as (start, end, start in the source). Any word may be missing.
        fixed: for each stand-in, its start in the source by its start in the translation.
    """
    source_starts, target_starts = [one.start for one in source], [one.start for one in target]
    links = _proportional_links(source, target)
    for start, end, source_start in aligned:
        for place in range(bisect_left(target_starts, start), bisect_left(target_starts, end)):
            links[place] = max(bisect_right(source_starts, source_start) - 1, 0)
    _link_by_spelling(source, target, links)
    for place, token in enumerate(target):
        if token.start in fixed:
            links[place], token.evidence = (
                bisect_right(source_starts, fixed[token.start]) - 1,
                Evidence.STAND_IN,
            )
    guessed = _relink_from_punctuation(source, target, links)
    _choose_main_words(source, target, links, guessed)
    _relink_articles(source, target, links)
    for token, place in zip(target, links, strict=True):
        token.origin = source[place]


def _proportional_links(source: Sequence[Token], target: Sequence[Token]) -> list[int]:
    """Default links by relative position: in the sentence, or in the text if the sentence counts differ."""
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


def _link_by_spelling(source: Sequence[Token], target: Sequence[Token], links: list[int]) -> None:
    """Link a name, a number or a symbol to the nearest token of that spelling in the same sentence."""
    by_spelling = defaultdict(list)
    for place, token in enumerate(source):
        by_spelling[token.sentence, token.text.casefold()].append(place)
    for place, token in enumerate(target):
        attended = links[place]
        if found := by_spelling.get((source[attended].sentence, token.text.casefold())):
            after = bisect_left(found, attended)
            nearest = min(found[max(after - 1, 0) : after + 1], key=lambda one: abs(one - attended))
            distinctive = len(token.text) >= _MIN_COGNATE or not token.text.islower()
            if distinctive or abs(nearest - attended) <= 1:
                links[place], token.evidence = nearest, Evidence.SAME


def _relink_from_punctuation(source: Sequence[Token], target: Sequence[Token], links: list[int]) -> set[int]:
    """Relink each word that attended to punctuation to a word of that sentence. Returns their indices."""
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


def _choose_main_words(
    source: Sequence[Token], target: Sequence[Token], links: list[int], guessed: set[int]
) -> None:
    """Pick the main word among those with one source word. Earlier ones get the unlinked source words."""
    sharing = defaultdict(list)
    for place, token in enumerate(target):
        if token.is_word and place not in guessed:
            sharing[links[place]].append(place)
    for origin, places in sharing.items():
        if _IS_UNSPACED(target[places[0]].text):  # these are the characters of one word
            for place in places:
                target[place].evidence = max(target[place].evidence, Evidence.MAIN)
            continue
        unlinked: list[int] = []
        for before in range(origin - 1, max(origin - len(places), -1), -1):
            if before in sharing or not source[before].is_word:
                break
            unlinked.append(before)
        sure = [place for place in places if target[place].evidence >= Evidence.SAME]
        if sure:
            main = max(sure, key=lambda place: (target[place].evidence, place))
        elif len(unlinked) == len(places) - 1 and not _ends_in_a_particle([target[one] for one in places]):
            main = places[-1]
        else:
            main = max(
                places, key=lambda place: (_main_word_score(source[origin].text, target[place].text), place)
            )
        target[main].evidence = max(target[main].evidence, Evidence.MAIN)
        for step in (-2, 2):  # the other parts of a hyphenated word
            part = main
            while _is_hyphenated(target, min(part, part + step)) and links[part + step] == origin:
                part += step
                target[part].evidence = max(target[part].evidence, Evidence.MAIN)
        earlier = [
            one for one in reversed(places) if 0 < main - one <= _MAX_LOOKAHEAD and not target[one].evidence
        ]
        for place, before in zip(earlier, unlinked, strict=False):
            links[place], target[place].evidence = before, Evidence.MAIN


def _ends_in_a_particle(words: Sequence[Token]) -> bool:
    """Whether the last is short, as "de" is, and follows a word that is too long to be an article."""
    return len(words[-1].text) < _MIN_COGNATE and any(len(word.text) > _MAX_ARTICLE for word in words)


def _is_hyphenated(text: Sequence[Token], first: int) -> bool:
    if first < 0 or first + 2 >= len(text):
        return False
    return text[first + 1].text == "-" and text[first + 2].start == text[first].end + 1


def _relink_articles(source: Sequence[Token], target: Sequence[Token], links: list[int]) -> None:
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
            and max(len(article.text), len(token.text)) <= _MAX_ARTICLE
            and token.text[0].casefold() != first_part.text[0].casefold()
            and min(len(first_part.text), len(second_part.text)) >= 3
            and len(following.text) >= len(second_part.text) + 3
        ):
            links[place] = origin - 1


def _main_word_score(word: str, translation: str) -> float:
    """How likely `translation` is the word for `word`, and not an article or the like beside it."""
    return len(translation) + 2 * (word[0].casefold() == translation[0].casefold())


def split_words(
    offsets: Sequence[int], source: Sequence[Token], target: Sequence[Token]
) -> tuple[list[Token], list[Token]]:
    """Split source words at the sorted `offsets`, as in CO<sub>2</sub>, and translations that match them."""
    parts = {
        token: _cut(token, offsets[bisect_right(offsets, token.start) : bisect_left(offsets, token.end)])
        for token in source
    }
    result: list[Token] = []
    for token in target:
        word, own = token.origin, parts[token.origin]
        if len(own) == 1:
            result.append(token)
            continue
        # Without a match, the word goes with its stem: its number, or else its longest part.
        stem = own[0] if word.text[0].isdigit() else max(own, key=lambda part: len(part.text))
        head = _common_prefix_length(word.text, token.text)
        tail = _common_prefix_length(word.text[::-1], token.text[::-1])
        head = max(head, int(token.evidence > Evidence.WEAK))  # a drop cap or an access key
        before = [part for part in own if part.start < stem.start and part.end - word.start <= head]
        after = [part for part in own if part.start > stem.start and word.end - part.start <= tail]
        cuts = [token.start + part.end - word.start for part in before]
        cuts += [token.end - (word.end - part.start) for part in after]
        if cuts != sorted({cut for cut in cuts if token.start < cut < token.end}):
            before, after, cuts = [], [], []
        for piece, origin in zip(_cut(token, cuts), [*before, stem, *after], strict=True):
            piece.origin, piece.evidence = origin, token.evidence
            result.append(piece)
    return [part for own in parts.values() for part in own], result


def _common_prefix_length(one: str, other: str) -> int:
    """The length of the common prefix, ignoring case."""
    return sum(takewhile(bool, (a.lower() == b.lower() for a, b in zip(one, other, strict=False))))


def _cut(token: Token, offsets: Sequence[int]) -> list[Token]:
    if not offsets:
        return [token]
    return [
        Token(token.text[start - token.start : end - token.start], start, token.is_word, token.sentence)
        for start, end in zip([token.start, *offsets], [*offsets, token.end], strict=True)
    ]
