"""Batches by token count (section 5.1), as a function of the seed and the batch's number.

Several pairs are packed into each row, so that all batches have one shape and almost no padding.
"""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from keras_transformer.data.encoded import EncodedCorpus, Encoding, IdPair, Ids
from keras_transformer.data.rows import PackedRows, VariedRows
from keras_transformer.errors import UserError
from keras_transformer.models.config import TransformerConfig
from keras_transformer.optimization.trainer import Batch, BatchSource
from keras_transformer.text.tokenizer import Tokenizer


class Batches(BatchSource):
    """Packed rows from one corpus or several, at most `tokens` a side, padding included.

    Each corpus supplies a share of the rows in proportion to its weight, or without weights to its size.
    If the corpora are `marked`, each target starts with its prompt's mark.
    """

    def __init__(
        self,
        corpora: Sequence[EncodedCorpus],
        tokens: int,
        seed: int = 0,
        weights: Sequence[float] | None = None,
        tokenizer: Tokenizer | None = None,
        marked: bool = False,
    ) -> None:
        self._marked = marked
        if tokenizer:
            first = corpora[0].source
            self.first_source = tokenizer.decode([first.ids[: first.lengths[0]]])[0]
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
        """Real target tokens in a batch."""
        per_row = [(rows.corpus.target.lengths + 1).sum() / len(rows) for rows in self._streams]
        return (
            float(np.average(per_row, weights=list(map(float, self._weights))))
            * self._rows_per_pass
            / len(self)
        )

    def vary(self, share: float, encodings: Sequence[Encoding]) -> None:
        """Give that share of each corpus's rows to variations of its pairs, which have those `encodings`."""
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
        # The decoder's input is the target shifted right, with a start mark where each segment begins.
        shifted[:, 1:] = target[:, :-1]
        starts = np.diff(target_segments, prepend=0) > 0
        shifted[starts] = config.bos_id
        shifted[target_segments == 0] = config.pad_id
        if self._marked:  # the decoder is given the mark, and nothing in the source foretells it
            target[starts] = config.pad_id
        return (source, shifted, source_segments, target_segments), target

    def _row(self, corpus: int, number: int) -> list[IdPair]:
        """The varied rows are evenly spaced between the others, and take the place of none."""
        before, after = int(number * self._varied_share), int((number + 1) * self._varied_share)
        return (
            self._varied[corpus].row(before) if after > before else self._streams[corpus].row(number - before)
        )

    def _rows_of(self, number: int) -> list[tuple[int, int]]:
        """The rows of batch `number`, each as its corpus's index and its number among that one's rows."""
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

    The corpora of one direction share that by their sizes. Whole numbers come out the same on every worker.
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
    """Write `sentences` into a row, each with its end mark and its segment number from 1."""
    at = 0
    for segment, sentence in enumerate(sentences, 1):
        end = at + len(sentence)
        ids[at:end], ids[end] = sentence, eos_id
        segments[at : end + 1] = segment
        at = end + 1
