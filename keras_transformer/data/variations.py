"""Data augmentation: pairs in capitals, without final punctuation, or with something to copy.

Real input often looks like that, and corpora seldom do.
"""

import string
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from random import Random

import numpy as np
import regex

from keras_transformer.data.encoded import EncodedCorpus, Encoding, IdPair
from keras_transformer.data.packing import PackedRows
from keras_transformer.text.protection import STAND_IN, STAND_INS

TextPair = tuple[str, str]

# A word between spaces or punctuation, so not a part of "T-shirt", "don't" or "1.5".
_WORD = regex.compile(r"(?<![^\s(\"“„«])[\p{L}\p{M}\p{N}]+(?=[.,;:!?)\"”“»]*(?:\s|$))")
_FULL_STOP = regex.compile(r"(?<=[^\s.!?。！？])\s?[.!?。！？।؟]$")
_STAND_IN = regex.compile(STAND_IN)
_SAMPLE_SIZE = 5000  # the pairs from which `Variations` learns a word alignment
_MIN_USES = 3  # two words that occur together less often may do so by chance
_MIN_DICE = 0.6
_MAX_SHARE = 0.1  # a word in a larger share of the sentences is probably an article or a preposition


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
        self._counts = [
            Counter({word: bits.bit_count() for word, bits in uses.items()}) for uses in self._uses
        ]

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
                return self._inserted(pair, STAND_INS[first : first + rng.randint(1, 3)], rng)
            case "number":
                return self._inserted(pair, [str(rng.randrange(10 ** rng.randint(2, 6)))], rng)
            case "address":
                return self._inserted(pair, [_address(rng)], rng)
        return pair

    def _inserted(self, pair: TextPair, things: Iterable[str], rng: Random) -> TextPair:
        """Put each of `things` in place of a word and its translation. If no words align, append one."""
        things, links = list(things), self._aligned_words(pair)
        if not links:
            return f"{pair[0]} {things[0]}", f"{pair[1]} {things[0]}"
        chosen = sorted(rng.sample(links, min(len(things), len(links))))  # in the source's order
        texts = list(pair)
        for side in (0, 1):
            spans = zip((link[side] for link in chosen), things, strict=False)
            for (start, end), thing in sorted(spans, reverse=True):
                texts[side] = texts[side][:start] + thing + texts[side][end:]
        return texts[0], texts[1]

    def _aligned_words(self, pair: TextPair) -> list[tuple[tuple[int, int], tuple[int, int]]]:
        """The spans of words that translate each other: each is the other's best match, and a good one."""
        sources, targets = map(_single_words, pair)
        if not (sources and targets):
            return []
        dice = {(one, other): self._dice(one, other) for one in sources for other in targets}
        links = []
        for source, span in sources.items():
            target = max(targets, key=lambda other: dice[source, other])
            is_mutual = source == max(sources, key=lambda one: dice[one, target])
            if is_mutual and dice[source, target] >= _MIN_DICE:
                links.append((span, targets[target]))
        return links

    def _dice(self, source: str, target: str) -> float:
        """Dice's coefficient: how nearly the two words occur in the same pairs."""
        one, other = self._counts[0][source], self._counts[1][target]
        if one > _MIN_USES and one > _MAX_SHARE * self._size:
            return 0.0
        if source == target and (len(source) > 3 or source.isdecimal()):  # a name or a number
            return 1.0
        if one < _MIN_USES or other < _MIN_USES:
            return 0.0
        together = (self._uses[0][source] & self._uses[1][target]).bit_count()
        return 2 * together / (one + other) if together >= _MIN_USES else 0.0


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


class VariedRows:
    """An endless series of rows of one corpus's pairs, which are varied and tokenised as they are drawn."""

    def __init__(self, corpus: EncodedCorpus, encoding: Encoding, seed: int) -> None:
        self._corpus, self._encoding, self._seed = corpus, encoding, seed

    def row(self, number: int, like: PackedRows, width: int) -> list[IdPair]:
        """A row of that `width`, drawn from the pairs that are in the rows `like` it."""
        rng, members = Random(f"{self._seed} {number}"), like.members
        draws = 2 + int(2 * width * len(members) / like.target_tokens)  # twice what would fill a row
        drawn = [self._corpus.pair(members[rng.randrange(len(members))]) for _ in range(draws)]
        row, room = [], np.full(2, width)
        for pair in (self._varied(one, rng) for one in drawn):
            sizes = np.add(list(map(len, pair)), 1)
            if (sizes <= np.minimum(room, self._encoding.max_length)).all():
                row.append(pair)
                room -= sizes
        return row or drawn[:1]

    def _varied(self, pair: IdPair, rng: Random) -> IdPair:
        """The pair stays unchanged if an imported vocabulary cannot spell the pair or its variation."""
        encoding, texts = self._encoding, self._texts(pair)
        varied = self._variations.vary(texts, rng)
        again, ids = zip(*encoding.ids([texts[0], varied[0]], [texts[1], varied[1]]), strict=True)
        is_exact = all(map(np.array_equal, again, pair))
        is_spelled = encoding.source.unknown_id not in ids[0] and encoding.target.unknown_id not in ids[1]
        return (ids[0], ids[1]) if is_exact and is_spelled else pair

    def _texts(self, pair: IdPair) -> TextPair:
        [source], [target] = self._encoding.source.decode([pair[0]]), self._encoding.target.decode([pair[1]])
        return source.removeprefix(self._encoding.prompt.prefix), target

    @cached_property
    def _variations(self) -> Variations:
        indices = range(0, len(self._corpus), len(self._corpus) // _SAMPLE_SIZE + 1)
        return Variations(self._texts(self._corpus.pair(index)) for index in indices)
