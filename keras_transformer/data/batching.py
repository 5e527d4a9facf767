"""Batches by token count (section 5.1). Each is a function of the seed and the batch's number.

`Batches` packs several pairs into each row, so that all batches have one shape and almost no padding.
`bucketed` gives one pair a row, for Keras models that know nothing of packing.
"""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from keras_transformer.data.encoded import EncodedCorpus, Encoding, IdPair, Ids
from keras_transformer.data.variations import VariedRows
from keras_transformer.errors import UserError
from keras_transformer.models.config import TransformerConfig
from keras_transformer.models.trained_on import TrainedOn
from keras_transformer.optimization.trainer import Batch, BatchSource, without_autotuning

_MAX_BUCKETS = 16
_MIN_BATCHES_PER_BUCKET = 8  # each bucket ends an epoch with a partial batch, so it must not be small


class Batches(BatchSource):
    """Packed rows from one corpus or several, at most `tokens` a side, padding included.

    Each corpus supplies a share of the rows in proportion to its weight, or without weights to its size.
    If the corpora are `marked`, each target starts with a language tag, which the loss ignores.
    """

    trained_on: TrainedOn | None = None  # what `fit` records with the model

    def __init__(
        self,
        corpora: Sequence[EncodedCorpus],
        tokens: int,
        seed: int = 0,
        weights: Sequence[float] | None = None,
        marked: bool = False,
    ) -> None:
        self._marked = marked
        sides = [side for corpus in corpora for side in (corpus.source, corpus.target)]
        self._longest = 1 + max(int(side.lengths.max()) for side in sides)
        self._largest_ids = [
            max(int(side.ids.max(initial=0)) for side in sides[first::2]) for first in (0, 1)
        ]
        self.width = _row_width(self._longest, max(side.lengths.mean() + 1 for side in sides), tokens)
        self._seed = seed
        self._streams = [PackedRows(corpus, self.width, seed + index) for index, corpus in enumerate(corpora)]
        self._varied: list[VariedRows] = []
        self._varied_share = Fraction(0)
        self._weights = [Fraction(weight) for weight in weights or map(len, self._streams)]
        self._rows_per_pass = sum(map(len, self._streams))
        self._count = math.ceil(self._rows_per_pass / (tokens // self.width))
        self.rows = math.ceil(self._rows_per_pass / self._count)
        self.model_config = TransformerConfig()

    def __len__(self) -> int:
        return self._count

    @property
    def mean_tokens(self) -> float:
        """The mean number of target tokens in a batch, without padding."""
        per_row = [(rows.corpus.target.lengths + 1).sum() / len(rows) for rows in self._streams]
        mean_per_row = float(np.average(per_row, weights=list(map(float, self._weights))))
        return mean_per_row * self._rows_per_pass / len(self)

    def vary(self, share: float, encodings: Sequence[Encoding]) -> None:
        """Give that share of each corpus's rows to variations of its pairs. Each has its encoding."""
        self._varied_share = Fraction(str(share))
        self._varied = [
            VariedRows(rows.corpus, encoding, self.width, self._seed + index)
            for index, (rows, encoding) in enumerate(zip(self._streams, encodings, strict=True))
        ]

    def for_model(self, config: TransformerConfig) -> "Batches":
        for largest, size in zip(self._largest_ids, (config.vocab_size, config.output_size), strict=True):
            if largest >= size:
                raise UserError(
                    f"The batches hold the id {largest}, but the model has a vocabulary of {size}. "
                    "Build it with vocab_size=tokenizer.vocab_size."
                )
        bound = copy.copy(self)
        bound.model_config = config
        if config.position_limit is not None and self._longest > config.position_limit:
            raise UserError(
                f"A sentence has {self._longest} pieces; max_positions is {config.max_positions}."
            )
        return bound

    def batch(self, number: int, part: int = 0, parts: int = 1) -> Batch:
        config = self.model_config
        shape = (math.ceil(self.rows / parts), self.width)
        source, target, shifted = (np.full(shape, config.pad_id, "int32") for _ in range(3))
        source_segments, target_segments = np.zeros(shape, "int32"), np.zeros(shape, "int32")
        for row, place in enumerate(self._rows_of(number)[part::parts]):
            sources, targets = zip(*self._row(*place), strict=True)
            _fill(source[row], source_segments[row], sources, config.eos_id)
            _fill(target[row], target_segments[row], targets, config.eos_id)
        # The decoder's input is the target shifted right, with a start token where each segment begins.
        shifted[:, 1:] = target[:, :-1]
        starts = np.diff(target_segments, prepend=0) > 0
        shifted[starts] = config.bos_id
        shifted[target_segments == 0] = config.pad_id
        if self._marked:  # the decoder is given the tag, and could not predict it from the source
            target[starts] = config.pad_id
        return (source, shifted, source_segments, target_segments), target

    def _row(self, corpus: int, number: int) -> list[IdPair]:
        """Varied rows are inserted evenly between the real ones, so no real pair is lost."""
        before, after = int(number * self._varied_share), int((number + 1) * self._varied_share)
        if after > before:
            return self._varied[corpus].row(before)
        return self._streams[corpus].row(number - before)

    def _rows_of(self, number: int) -> list[tuple[int, int]]:
        """The rows of batch `number`, each as its corpus's index and its number in that corpus."""
        # Spreading a pass evenly over its batches avoids a nearly empty last one.
        before, after = (self._shares(n * self._rows_per_pass // self._count) for n in (number, number + 1))
        spans = enumerate(zip(before, after, strict=True))
        return [(corpus, row) for corpus, span in spans for row in range(*span)]

    def _shares(self, rows: int) -> list[int]:
        """How many of the first `rows` rows each corpus supplies. No share falls as `rows` grows."""
        shares = []
        for index, weight in enumerate(self._weights):
            shares.append(int(rows * weight / sum(self._weights[index:])))
            rows -= shares[-1]
        return shares


def tempered(corpora: Sequence[EncodedCorpus], directions: Sequence[object], temperature: float) -> list[int]:
    """Weights that give each direction its size to the power 1 / `temperature` (Arivazhagan et al. 2019).

    The corpora of one direction divide its weight by size. Integers come out the same on every worker.
    """
    sizes = [int(np.maximum(one.source.lengths, one.target.lengths).sum()) + len(one) for one in corpora]
    totals: Counter[object] = Counter()
    for direction, size in zip(directions, sizes, strict=True):
        totals[direction] += size
    shares = {one: (total / max(totals.values())) ** (1 / temperature) for one, total in totals.items()}
    return [
        math.ceil(1e9 * shares[one] * size / totals[one]) or 1
        for one, size in zip(directions, sizes, strict=True)
    ]


def _row_width(longest: int, mean: float, tokens: int) -> int:
    """The tokens in a row: about three mean sentences, since narrow rows pack badly and wide ones are slow.

    Among the next multiples of 8, prefer one that leaves at most 1/32 of a batch's `tokens` unused.
    """
    narrowest = min(tokens, max(longest, round(3 * mean)))
    widths = [width for width in range(narrowest, min(tokens, narrowest + 16) + 1) if width % 8 == 0]
    return min(widths or [narrowest], key=lambda width: (tokens % width > tokens // 32, width))


def _fill(ids: np.ndarray, segments: np.ndarray, sentences: Sequence[Ids], eos_id: int) -> None:
    """Write `sentences` into a row, each with its end token. Segments are numbered from 1."""
    at = 0
    for segment, sentence in enumerate(sentences, 1):
        end = at + len(sentence)
        ids[at:end], ids[end] = sentence, eos_id
        segments[at : end + 1] = segment
        at = end + 1


class PackedRows:
    """An endless series of one corpus's packed rows, shuffled anew for each epoch."""

    def __init__(self, corpus: EncodedCorpus, width: int, seed: int) -> None:
        self.corpus = corpus
        self._seed = seed
        row_of = pack(corpus.source.lengths + 1, corpus.target.lengths + 1, width, seed)
        # Row r holds the pairs _pairs[_bounds[r] : _bounds[r + 1]].
        self._pairs = np.argsort(row_of, kind="stable")
        self._bounds = np.concatenate([[0], np.cumsum(np.bincount(row_of))])
        self._order = -1, np.empty(0, "int64")  # the latest epoch, and its order of rows

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def row(self, number: int) -> list[IdPair]:
        epoch, index = divmod(number, len(self))
        cached_epoch, order = self._order
        if cached_epoch != epoch:
            order = np.random.default_rng([self._seed, epoch]).permutation(len(self))
            self._order = epoch, order
        pairs = self._pairs[self._bounds[order[index]] : self._bounds[order[index] + 1]]
        return list(map(self.corpus.pair, pairs.tolist()))


def pack(source_sizes: np.ndarray, target_sizes: np.ndarray, width: int, seed: int) -> np.ndarray:
    """The row, from 0, that each pair goes into. Neither side of a row holds more than `width` tokens.

    This is best-fit decreasing for many rows at once: in each round, every open row takes one of the largest
    pairs that still fit it.
    """
    sizes = np.maximum(source_sizes, target_sizes)
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    by_size = shuffled[np.argsort(sizes[shuffled], kind="stable")]
    left = np.bincount(sizes, minlength=width + 1)  # how many pairs of each size have no row yet
    starts = np.cumsum(left) - left
    row_of = np.empty(len(sizes), "int64")
    rows = 0
    while left.any():
        # Opening an eighth of the rows still needed leaves small pairs for filling the later ones.
        count = max(1, int(left @ np.arange(width + 1)) // width // 8)
        source_room, target_room = np.full(count, width), np.full(count, width)
        waiting = np.arange(count)
        while len(waiting):
            room = np.minimum(source_room, target_room)[waiting]
            served = []
            for space in np.unique(room):
                takers = waiting[room == space]
                while len(takers) and (size := _largest(left, space)):
                    some, takers = takers[: left[size]], takers[left[size] :]
                    left[size] -= len(some)
                    pairs = by_size[starts[size] + left[size] :][: len(some)]
                    row_of[pairs] = rows + some
                    source_room[some] -= source_sizes[pairs]
                    target_room[some] -= target_sizes[pairs]
                    served.append(some)
            waiting = np.concatenate(served) if served else waiting[:0]
        rows += count
    return row_of


def _largest(left: np.ndarray, space: int) -> int:
    """The largest size that is left and fits, or 0."""
    sizes = np.flatnonzero(left[: space + 1])
    return int(sizes[-1]) if len(sizes) else 0


def bucketed(corpus: EncodedCorpus, batch_size: int, config: TransformerConfig, seed: int) -> Any:
    """A `tf.data.Dataset` of padded batches of pairs of similar length, drawn anew in each epoch."""
    import tensorflow as tf

    lengths = np.maximum(corpus.source.lengths, corpus.target.lengths)
    count = np.clip(len(corpus) // (batch_size * _MIN_BATCHES_PER_BUCKET), 1, _MAX_BUCKETS)
    buckets = np.searchsorted(np.quantile(lengths, np.arange(1, count) / count), lengths)
    batches = int(np.ceil(np.bincount(buckets) / batch_size).sum())
    sources = tf.RaggedTensor.from_row_starts(corpus.source.ids, corpus.source.starts)
    targets = tf.RaggedTensor.from_row_starts(corpus.target.ids, corpus.target.starts)
    bucket_of = tf.constant(buckets)

    @tf.autograph.experimental.do_not_convert
    def padded(rows: tf.Tensor) -> tuple[tuple[tf.Tensor, tf.Tensor], tf.Tensor]:
        source, target = tf.gather(sources, rows), tf.gather(targets, rows)
        start, end = (tf.fill([tf.size(rows), 1], mark) for mark in (config.bos_id, config.eos_id))
        sides = [source, end], [start, target], [target, end]
        source, shifted, target = (tf.concat(side, axis=1).to_tensor(config.pad_id) for side in sides)
        return (source, shifted), target

    grouped = (
        tf.data.Dataset.range(len(corpus))
        .shuffle(len(corpus), seed)
        .group_by_window(lambda row: bucket_of[row], lambda _, rows: rows.batch(batch_size), batch_size)
    )
    dataset = grouped.map(padded).apply(tf.data.experimental.assert_cardinality(batches))
    return without_autotuning(dataset.prefetch(2))
