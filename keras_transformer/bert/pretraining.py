"""Text as masked sentence pairs (section 3.1 of the BERT paper). A row is a function of seed and number."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_transformer.bert.config import BertConfig
from keras_transformer.bert.objective import NEXT, WORDS
from keras_transformer.bert.vocabulary import CLS, MARKS, MASK, PAD, SEP, Vocabulary
from keras_transformer.checks import as_texts, check_size
from keras_transformer.errors import UserError
from keras_transformer.optimization.batch_source import BatchSource

_PREDICTED = 0.15  # of a row's pieces
_HIDDEN, _SWAPPED = 0.8, 0.1  # of those; the rest stay as they are
_FOLLOWS, _UNRELATED = 0, 1  # the classes of the published next-sentence heads


class PretrainingBatches(BatchSource):
    """Each pass shows every passage once, in a new order, with new masks and new partners."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        documents: Iterable[Iterable[str] | str],
        batch_size: int,
        max_length: int,
        seed: int,
    ) -> None:
        check_size("batch_size", batch_size)
        check_size("seed", seed, smallest=0)
        self._vocabulary, self._paired = vocabulary, vocabulary.config.next_sentence
        self._batch_size, self._max_length, self._seed = batch_size, max_length, seed
        self._room = max_length - (3 if self._paired else 2)
        self._marks = [vocabulary.ids[mark] for mark in MARKS]
        self._words = np.setdiff1d(np.arange(len(vocabulary.pieces)), self._marks)
        self._starts_word = np.array([not piece.startswith("##") for piece in vocabulary.pieces])

        sentences = _sentences_of(documents)
        self._ids, self._bounds = vocabulary.wordpiece.pieces_of_many([*itertools.chain(*sentences)])
        firsts = np.cumsum([0, *map(len, sentences)])
        passages = [
            (document, start, end)
            for document, (first, after) in enumerate(itertools.pairwise(firsts))
            for start, end in _passages(self._bounds[first : after + 1].tolist(), self._room)
            if end - start > self._paired  # a pair needs two pieces
        ]
        if not passages or np.isin(self._ids, self._marks).all():
            raise UserError("The documents hold no text that the vocabulary knows.")
        self._document, self._start, self._end = np.array(passages).T
        if self._paired and self._document[0] == self._document[-1]:
            raise UserError(
                "Next-sentence prediction needs two documents or more, each a list of sentences. Split the "
                "text, or make the model with next_sentence=False."
            )

    def __len__(self) -> int:
        return -(-len(self._start) // self._batch_size)

    def for_model(self, config: BertConfig) -> "PretrainingBatches":
        if not getattr(config, "masked_words", False):
            raise UserError("These batches are for pre-training, and this model has no masked-word head.")
        return self

    def batch(self, number: int, part: int = 0, parts: int = 1) -> Any:
        """`(token_ids [B, T], segment_ids [B, T], positions [B, P])` and targets. Spare rows have none."""
        epoch, index = divmod(number, len(self))
        order = _order(self._seed, epoch, len(self._start))
        mine = order[index * self._batch_size : (index + 1) * self._batch_size][part::parts]
        rows = -(-self._batch_size // parts)
        tokens = np.full((rows, self._max_length), self._vocabulary.ids[PAD], "int32")
        segments = np.zeros_like(tokens)
        positions = np.zeros((rows, _how_many(self._room)), "int32")
        words, relation = np.full_like(positions, -1), np.full(rows, -1, "int32")
        for row, passage in enumerate(mine):
            rng = np.random.default_rng([self._seed, epoch, passage + 1])
            texts, relation[row] = self._texts(passage, rng)
            ids = [self._vocabulary.ids[CLS]]
            for segment, text in enumerate(texts):
                segments[row, len(ids) : len(ids) + len(text) + 1] = segment
                ids += [*text, self._vocabulary.ids[SEP]]
            tokens[row, : len(ids)] = ids
            chosen, stand_ins = self._mask(tokens[row], rng)
            positions[row, : len(chosen)], words[row, : len(chosen)] = chosen, tokens[row, chosen]
            tokens[row, chosen] = stand_ins
        targets = {WORDS: words, NEXT: relation} if self._paired else {WORDS: words}
        return (tokens, segments, positions), targets

    def _texts(self, passage: int, rng: np.random.Generator) -> tuple[list[np.ndarray], int]:
        if not self._paired:
            return [self._ids[self._start[passage] : self._end[passage]]], -1
        first, second = self._halves(passage, rng)
        if rng.random() < 0.5:
            return [first, second], _FOLLOWS
        own, after = np.searchsorted(self._document, self._document[passage] + np.arange(2))
        other = rng.integers(len(self._document) - (after - own))
        second = self._halves(other if other < own else other + after - own, rng)[1]
        return [first, second[: self._room - len(first)]], _UNRELATED

    def _halves(self, passage: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Cut between two sentences; failing that, between two words; failing that, anywhere."""
        start, end = self._start[passage], self._end[passage]
        inner = self._bounds[slice(*np.searchsorted(self._bounds, [start + 1, end]))]
        if not len(inner):
            inner = start + 1 + np.flatnonzero(self._starts_word[self._ids[start + 1 : end]])
        cut = rng.choice(inner) if len(inner) else rng.integers(start + 1, end)
        return self._ids[start:cut], self._ids[cut:end]

    def _mask(self, tokens: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The places to predict, and what the model sees there."""
        places = np.flatnonzero(~np.isin(tokens, self._marks))
        chosen = rng.permutation(places)[: _how_many(len(places))]
        luck = rng.random(len(chosen))
        shown = np.where(luck < _HIDDEN + _SWAPPED, rng.choice(self._words, len(chosen)), tokens[chosen])
        return chosen, np.where(luck < _HIDDEN, self._vocabulary.ids[MASK], shown)


def _sentences_of(documents: Iterable[Iterable[str] | str]) -> list[list[str]]:
    if isinstance(documents, str | bytes) or not isinstance(documents, Iterable):
        raise UserError("documents must be a list, in which each is a list of sentences or one string.")
    return [
        [document] if isinstance(document, str) else as_texts(document, f"sentences of document {index}")
        for index, document in enumerate(documents)
    ]


def _passages(bounds: list[int], room: int) -> Iterator[tuple[int, int]]:
    """Runs of whole sentences that fit a row. A longer sentence goes on in the next."""
    start = bounds[0]
    for opening, end in itertools.pairwise(bounds):
        if end - start > room and opening > start:
            yield start, opening
            start = opening
        while end - start > room:
            yield start, start + room
            start += room
    yield start, bounds[-1]


def _how_many(pieces: int) -> int:
    return max(1, round(_PREDICTED * pieces))


@functools.lru_cache(maxsize=2)  # training and validation
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, 0]).permutation(count)
