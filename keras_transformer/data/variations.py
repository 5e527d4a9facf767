"""Pairs as real input has them and corpora seldom do: in capitals, unpunctuated, or with a thing to copy."""

import string
from collections import defaultdict
from collections.abc import Iterable
from random import Random

import regex

from keras_transformer.text.protection import STAND_IN, STAND_INS

TextPair = tuple[str, str]

# A word between spaces or punctuation, so not a part of "T-shirt", "don't" or "1.5".
_WORD = regex.compile(r"(?<![^\s(\"“„«])[\p{L}\p{M}\p{N}]+(?=[.,;:!?)\"”“»]*(?:\s|$))")
_FULL_STOP = regex.compile(r"(?<=[^\s.!?。！？])\s?[.!?。！？।؟]$")
_STAND_IN = regex.compile(STAND_IN)
_LEAST_USES = 3  # of two words together; fewer may be chance
_LEAST_DICE = 0.6
_COMMONEST = 0.1  # a word in a larger share of the sentences is probably an article or a preposition


class Variations:
    """Changes both sides of a pair alike. `sample` shows which words translate each other."""

    def __init__(self, sample: Iterable[TextPair]) -> None:
        # For each side, the pairs that hold each word, as the bits of a number.
        self._uses: tuple[dict[str, int], ...] = defaultdict(int), defaultdict(int)
        self._size = 0
        for pair in sample:
            for uses, text in zip(self._uses, pair, strict=True):
                for word in _WORD.findall(text.lower()):
                    uses[word] |= 1 << self._size
            self._size += 1

    def vary(self, pair: TextPair, rng: Random) -> TextPair:
        """One variation, at random. Where it does not apply, the pair stays as it is."""
        kinds = ("capitals", "unpunctuated", "stand-ins", "number", "address")
        match rng.choices(kinds, weights=(3, 5, 6, 4, 2))[0]:
            case "capitals":
                return pair[0].upper(), pair[1].upper()
            case "unpunctuated" if all(map(_FULL_STOP.search, pair)):
                return _FULL_STOP.sub("", pair[0]), _FULL_STOP.sub("", pair[1])
            case "stand-ins" if not any(map(_STAND_IN.search, pair)):
                # Protection numbers them from the first, so the later ones are needed less.
                first = rng.choice((0, rng.randrange(len(STAND_INS))))
                return self._with(pair, STAND_INS[first : first + rng.randint(1, 3)], rng)
            case "number":
                return self._with(pair, [str(rng.randrange(10 ** rng.randint(2, 6)))], rng)
            case "address":
                return self._with(pair, [_address(rng)], rng)
        return pair

    def _with(self, pair: TextPair, things: Iterable[str], rng: Random) -> TextPair:
        """Each of `things` in place of a word and of its translation, or if none is known, at the end."""
        things, links = list(things), self._links(pair)
        if not links:
            return f"{pair[0]} {things[0]}", f"{pair[1]} {things[0]}"
        chosen = sorted(rng.sample(links, min(len(things), len(links))))  # in the source's order
        texts = list(pair)
        for side in (0, 1):
            spans = zip((link[side] for link in chosen), things, strict=False)
            for (start, end), thing in sorted(spans, reverse=True):
                texts[side] = texts[side][:start] + thing + texts[side][end:]
        return texts[0], texts[1]

    def _links(self, pair: TextPair) -> list[tuple[tuple[int, int], tuple[int, int]]]:
        """The spans of words that translate each other: each is the other's best match, and a good one."""
        sources, targets = map(_single_words, pair)
        if not (sources and targets):
            return []
        likeness = {(one, other): self._likeness(one, other) for one in sources for other in targets}
        links = []
        for source, span in sources.items():
            target = max(targets, key=lambda other: likeness[source, other])
            is_mutual = source == max(sources, key=lambda one: likeness[one, target])
            if is_mutual and likeness[source, target] >= _LEAST_DICE:
                links.append((span, targets[target]))
        return links

    def _likeness(self, source: str, target: str) -> float:
        """Dice's coefficient: how nearly the two words occur in the same pairs."""
        one, other = self._uses[0].get(source, 0), self._uses[1].get(target, 0)
        if one.bit_count() > max(_LEAST_USES, _COMMONEST * self._size):
            return 0.0
        if source == target and (len(source) > 3 or source.isdecimal()):  # a name or a number
            return 1.0
        together = (one & other).bit_count()
        return 2 * together / (one.bit_count() + other.bit_count()) if together >= _LEAST_USES else 0.0


def _single_words(text: str) -> dict[str, tuple[int, int]]:
    """The span of each word that occurs only once, by its spelling in small letters."""
    spans = defaultdict(list)
    for word in _WORD.finditer(text):
        spans[word[0].lower()].append(word.span())
    return {word: found[0] for word, found in spans.items() if len(found) == 1}


def _address(rng: Random) -> str:
    one, other = ("".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 7))) for _ in range(2))
    site = f"{one}.{rng.choice(('com', 'org', 'net', 'de', 'io'))}"
    return rng.choice((f"www.{site}", f"https://{site}/{other}", f"{other}@{site}"))
