"""The steps of engines/guidance.py in NumPy: choosing a sentence's examples, and counting their votes."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from keras_transformer.engines import guidance
from keras_transformer.inference.options import IMPOSSIBLE
from keras_transformer.inference.requests import Request
from keras_transformer.text.negation import negations
from keras_transformer.text.patterns import END, SHIELD
from keras_transformer.text.sentences import split_sentences

_SEPARATORS = str.maketrans(dict.fromkeys(f"\t\n{END}{SHIELD}", " "))


class Example(NamedTuple):
    """An approved pair of sentences, as the decoder reads it."""

    source: tuple[int, ...]  # It begins with the prompt.
    target: tuple[int, ...]  # It begins with any target's mark, and ends with the end mark.
    negations: int  # Its source has this many.


def sentence_pairs(request: Request) -> list[tuple[str, str]]:
    """The request's examples, by sentence where they allow it. They are on one line, as in a signature."""

    def pairs() -> Iterator[tuple[str, str]]:
        for example in request.examples[: guidance.MAX_EXAMPLES]:
            source, target = (side.translate(_SEPARATORS) for side in example)
            sources, targets = (
                split_sentences(side, lambda _: False, request.direction.source)
                if request.options.split
                else [side]
                for side in (source, target)
            )
            yield from (
                zip(sources, targets, strict=True) if len(sources) == len(targets) else [(source, target)]
            )

    return list(pairs())[: guidance.MAX_EXAMPLES]


def chosen(
    text: str, own: list[int], examples: Sequence[Example], prompt_length: int
) -> dict[Example, float]:
    """The examples for a sentence with the subwords `own`, each with its base for a log vote."""
    percents = {}
    for example in examples:
        other = example.source[prompt_length:]
        longer = max(len(own), len(other), 1)
        percents[example] = 100 * (longer - Levenshtein.distance(own, other)) // longer
    if max(percents.values(), default=0) < guidance.LEAST_SIMILARITY:
        return {}
    left = {example: set(_with_pairs(example.source[prompt_length:])) for example in percents}
    uncovered = _with_pairs(own)
    found: dict[Example, float] = {}
    size = len(uncovered)
    while left and len(found) < guidance.MOST_READ:
        worths = {
            example: 100 * sum(one in has for one in uncovered) // size
            + guidance.SIMILARITY_WORTH * percents[example] // 100
            for example, has in left.items()
        }
        if worths[best := max(worths, key=worths.__getitem__)] < guidance.LEAST_WORTH:
            break
        is_opposite = percents[best] >= guidance.CLOSE_SIMILARITY and best.negations != negations(text)
        found[best] = guidance.BASE + guidance.BY_SIMILARITY * percents[best] / 100
        found[best] -= guidance.BY_NEGATION * is_opposite
        covered = left.pop(best)
        uncovered = [one for one in uncovered if one not in covered]
    return found


def _with_pairs(ids: Sequence[int]) -> list[object]:
    """The subwords, and each two in a row. The first and the last make a pair with the edge too."""
    return [*ids, *pairwise([-1, *ids, -1])]


class Entries(NamedTuple):
    """What the model made of some examples, with a row for each subword of their targets."""

    ids: np.ndarray
    log_probs: np.ndarray
    states: np.ndarray
    bases: np.ndarray
    earlier: np.ndarray  # How often its example has had that subword before.


class Guide:
    """The entries of a batch's sentences, each padded to N."""

    def __init__(self, by_sentence: list[Entries]) -> None:
        shape = len(by_sentence), 1, max(len(entries.ids) for entries in by_sentence)
        width = by_sentence[0].states.shape[1]
        self._ids, self._firsts, self._earlier = np.zeros((3, *shape), "int64")
        self._log_probs, self._bases = np.zeros(shape, "float32"), np.full(shape, IMPOSSIBLE, "float32")
        self._means, self._deviations = np.zeros((2, *shape[:2], width), "float32")
        self._keys = np.zeros((shape[0], width, shape[2]), "float32")
        for row, (ids, log_probs, states, bases, earlier) in enumerate(by_sentence):
            mean, variance, real = states.mean(axis=0), states.var(axis=0), slice(len(ids))
            deviation = np.sqrt(variance + guidance.DAMPING * variance.mean() + 1e-12)
            self._means[row], self._deviations[row] = mean, deviation
            self._keys[row, :, real] = _unit((states - mean) / deviation).T
            self._log_probs[row, 0, real] = log_probs
            self._bases[row, 0, real], self._earlier[row, 0, real] = bases, earlier
            # The votes for a subword are added up at its first entry. Padding repeats the very first.
            self._ids[row], self._ids[row, 0, real] = ids[0], ids
            _, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
            self._firsts[row, 0, real] = firsts[inverse]

    def mix(self, history: np.ndarray, log_probs: np.ndarray, states: np.ndarray) -> None:
        """Add the votes to the model's `log_probs` `[B, K, V]`, which follow `history` and its `states`."""
        own = np.take_along_axis(log_probs, self._ids, axis=2)
        cosines = _unit((states - self._means) / self._deviations) @ self._keys
        falls = np.log1p(np.maximum(self._log_probs - own, 0))
        repeats = np.maximum((history[:, :, :, None] == self._ids[:, :, None]).sum(axis=2) - self._earlier, 0)
        votes = np.exp(
            self._bases
            + guidance.BY_STATE * cosines
            - guidance.BY_FALL * falls
            - guidance.BY_REPEAT * repeats
        )
        slots = self._firsts + np.arange(0, votes.size, votes.shape[2]).reshape(*votes.shape[:2], 1)
        totals = np.bincount(slots.ravel(), votes.ravel())[slots]
        np.put_along_axis(log_probs, self._ids, np.log(np.exp(own) + totals + 1e-30), axis=2)
        log_probs -= np.log1p(votes.sum(axis=2, keepdims=True))

    def keep(self, rows: np.ndarray) -> None:
        vars(self).update({name: part[rows] for name, part in vars(self).items()})


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.square(x).sum(axis=-1, keepdims=True) + 1e-12)
