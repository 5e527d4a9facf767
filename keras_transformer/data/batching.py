"""Batches by token count (section 5.1). Each is a function of the seed and the batch's number.

`Batches` packs several pairs into each row, so that batches have few shapes and almost no padding.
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
from keras_transformer.data.packing import PACKING, PackedRows, packed_rows, row_widths, widest_row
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

    Long pairs get batches of wider rows, which are spread evenly among the others. The widths suit a model of
    that `d_model`, and `packing` is the version of the rules, which a resumed run must keep.
    """

    trained_on: TrainedOn | None = None  # what `fit` records with the model

    def __init__(
        self,
        corpora: Sequence[EncodedCorpus],
        tokens: int,
        seed: int = 0,
        weights: Sequence[float] | None = None,
        marked: bool = False,
        d_model: int = 128,
        packing: int = PACKING,
    ) -> None:
        self._marked = marked
        sides = [side for corpus in corpora for side in (corpus.source, corpus.target)]
        self._longest = 1 + max(int(side.lengths.max()) for side in sides)
        self._largest_ids = [
            max(int(side.ids.max(initial=0)) for side in sides[first::2]) for first in (0, 1)
        ]
        self._corpora, self._seed = corpora, seed
        widths = [widest_row(corpora, tokens)] if packing == 1 else row_widths(corpora, tokens, d_model)
        pairs = sum(map(len, corpora))
        streams = [
            packed_rows(corpus, widths, seed + index, tokens * len(corpus) // pairs, tightly=packing > 1)
            for index, corpus in enumerate(corpora)
        ]
        # A corpus's passes, in proportion to the others'. They are all 1 without weights.
        sizes = [sum(len(rows) * width for rows, width in zip(own, widths, strict=True)) for own in streams]
        passes = [Fraction(weight) / size for weight, size in zip(weights or sizes, sizes, strict=True)]
        by_width = zip(widths, zip(*streams, strict=True), strict=True)
        self._shapes = [_Shape(width, tokens, rows, passes) for width, rows in by_width if any(rows)]
        self._varied: list[VariedRows] = []
        self._varied_share = Fraction(0)
        self.model_config = TransformerConfig()

    def __len__(self) -> int:
        return sum(shape.count for shape in self._shapes)

    @property
    def mean_tokens(self) -> float:
        """The mean number of target tokens in a batch, without padding."""
        weights = [float(shape.weight) for shape in self._shapes]
        return float(np.average([shape.mean_tokens for shape in self._shapes], weights=weights))

    def vary(self, share: float, encodings: Sequence[Encoding]) -> None:
        """Give that share of each corpus's rows to variations of its pairs. Each has its encoding."""
        self._varied_share = Fraction(str(share))
        self._varied = [
            VariedRows(corpus, encoding, self._seed + index)
            for index, (corpus, encoding) in enumerate(zip(self._corpora, encodings, strict=True))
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
        [(index, number_in_shape)] = _taken([shape.weight for shape in self._shapes], number, number + 1)
        shape = self._shapes[index]
        size = math.ceil(shape.rows / parts), shape.width
        source, target, shifted = (np.full(size, config.pad_id, "int32") for _ in range(3))
        source_segments, target_segments = np.zeros(size, "int32"), np.zeros(size, "int32")
        for row, place in enumerate(shape.rows_of(number_in_shape)[part::parts]):
            sources, targets = zip(*self._row(shape, *place), strict=True)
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

    def _row(self, shape: "_Shape", corpus: int, number: int) -> list[IdPair]:
        """Varied rows are inserted evenly between the real ones, so no real pair is lost."""
        rows = shape.streams[corpus]
        before, after = int(number * self._varied_share), int((number + 1) * self._varied_share)
        if after > before:
            return self._varied[corpus].row(before, rows, shape.width)
        return rows.row(number - before)


class _Shape:
    """The batches whose rows have one width. `streams` has each corpus's rows, of which it may have none."""

    def __init__(
        self, width: int, tokens: int, streams: Sequence[PackedRows], passes: Sequence[Fraction]
    ) -> None:
        self.width, self.streams = width, streams
        self._weights = [len(rows) * count for rows, count in zip(streams, passes, strict=True)]
        self._rows_per_pass = sum(map(len, streams))
        self.count = math.ceil(self._rows_per_pass / (tokens // width))  # the batches in a pass
        self.rows = math.ceil(self._rows_per_pass / self.count)
        self.weight = sum(self._weights) * Fraction(self.count, self._rows_per_pass)  # among the shapes

    @property
    def mean_tokens(self) -> float:
        per_row = [rows.target_tokens / max(len(rows), 1) for rows in self.streams]
        mean_per_row = float(np.average(per_row, weights=list(map(float, self._weights))))
        return mean_per_row * self._rows_per_pass / self.count

    def rows_of(self, number: int) -> list[tuple[int, int]]:
        """The rows of this shape's batch `number`, each as its corpus's index and its number there."""
        # Spreading a pass evenly over its batches avoids a nearly empty last one.
        start, stop = (n * self._rows_per_pass // self.count for n in (number, number + 1))
        return _taken(self._weights, start, stop)


def _taken(weights: Sequence[Fraction], start: int, stop: int) -> list[tuple[int, int]]:
    """Items `start` to `stop` of a mix of several series, each as its series' index and its number there."""
    spans = enumerate(zip(_shares(weights, start), _shares(weights, stop), strict=True))
    return [(series, number) for series, span in spans for number in range(*span)]


def _shares(weights: Sequence[Fraction], items: int) -> list[int]:
    """How many of the first `items` each series supplies. No share falls as `items` grows."""
    shares = []
    for index, weight in enumerate(weights):
        shares.append(int(items * weight / sum(weights[index:])) if weight else 0)
        items -= shares[-1]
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


def _fill(ids: np.ndarray, segments: np.ndarray, sentences: Sequence[Ids], eos_id: int) -> None:
    """Write `sentences` into a row, each with its end token. Segments are numbered from 1."""
    at = 0
    for segment, sentence in enumerate(sentences, 1):
        end = at + len(sentence)
        ids[at:end], ids[end] = sentence, eos_id
        segments[at : end + 1] = segment
        at = end + 1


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
