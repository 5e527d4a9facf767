"""What `corpus.batches` returns: packed rows for our models, and one pair a row for everything else.

A model that knows nothing of packing would let a row's sentences attend to each other, and so learn from
context that it will never have. It gets the paper's batches (section 5.1): pairs of similar length, padded.
"""

import bisect
import copy
from collections.abc import Iterator
from functools import cached_property

import keras
import numpy as np

from keras_transformer.data.batching import Batches
from keras_transformer.data.encoded import EncodedCorpus
from keras_transformer.errors import UserError
from keras_transformer.layers.replicas import allow_any_first_batch
from keras_transformer.models.config import TransformerConfig
from keras_transformer.optimization.trainer import Batch


class CorpusBatches(Batches, keras.utils.PyDataset):
    """Iteration, and the `fit` of any Keras model, give `((source_ids, decoder_input_ids), target_ids)`.

    Either way a pass has `len` batches, holds each pair once, and is shuffled anew.
    """

    lacks_special_ids = False  # An imported tokenizer does not say which ids its model starts and pads with.

    def __init__(self, corpus: EncodedCorpus, tokens: int, seed: int, marked: bool) -> None:
        Batches.__init__(self, [corpus], tokens, seed, marked=marked)
        keras.utils.PyDataset.__init__(self)
        allow_any_first_batch()
        self._corpus, self._shuffle_seed, self._has_tags = corpus, seed, marked
        self._epoch = 0
        self._shuffled: tuple[int, list[np.ndarray]] = -1, []  # the latest epoch, and each batch's pairs

    def for_model(self, config: TransformerConfig) -> "CorpusBatches":
        bound = super().for_model(config)
        assert isinstance(bound, CorpusBatches)
        bound.lacks_special_ids = False
        return bound

    def __iter__(self) -> Iterator[Batch]:
        this_pass = copy.copy(self)  # A loop may start another before it ends.
        self.on_epoch_end()
        return (this_pass[index] for index in range(len(self)))

    def on_epoch_end(self) -> None:
        self._epoch += 1

    def __getitem__(self, index: int) -> Batch:
        if self.lacks_special_ids:
            raise UserError("An imported model has special ids of its own. Call translator.batches(corpus).")
        config, pairs = self.model_config, self._pairs_of_batches()[index]
        shape = len(pairs), self._sizes[pairs].max()
        source, shifted, target = (np.full(shape, config.pad_id, "int32") for _ in range(3))
        for row, (source_ids, target_ids) in enumerate(map(self._corpus.pair, pairs.tolist())):
            source[row, : len(source_ids) + 1] = [*source_ids, config.eos_id]
            shifted[row, : len(target_ids) + 1] = [config.bos_id, *target_ids]
            target[row, : len(target_ids) + 1] = [*target_ids, config.eos_id]
        if self._has_tags:  # The decoder is given the tag, and could not predict it from the source.
            target[:, 0] = config.pad_id
        return (source, shifted), target

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.maximum(self._corpus.source.lengths, self._corpus.target.lengths).astype("int64") + 1

    def _pairs_of_batches(self) -> list[np.ndarray]:
        epoch, groups = self._shuffled
        if epoch != self._epoch:
            epoch = self._epoch
            rng = np.random.default_rng([self._shuffle_seed, epoch])
            shuffled = rng.permutation(len(self._sizes))
            longest_first = shuffled[np.argsort(-self._sizes[shuffled], kind="stable")]
            groups = np.split(longest_first, _cuts(self._sizes[longest_first], len(self)))
            # Keras fixes any dimension in which the first two batches agree, so the widest and the narrowest
            # go first.
            between = rng.permutation(np.arange(1, len(groups) - 1)).tolist()
            groups = [groups[index] for index in [0, -1, *between][: len(groups)]]
            self._shuffled = epoch, groups
        return groups


def _cuts(sizes: np.ndarray, count: int) -> list[int]:
    """Where to cut falling `sizes` into `count` batches, so that the largest is smallest once padded."""

    def bounds_within(tokens: int) -> list[int]:
        bounds = [0]
        while bounds[-1] < len(sizes) and len(bounds) <= count:
            bounds.append(min(len(sizes), bounds[-1] + tokens // int(sizes[bounds[-1]])))
        return bounds

    limits = range(int(sizes[0]), int(sizes[0]) * len(sizes) + 1)
    least = bisect.bisect_left(limits, True, key=lambda tokens: bounds_within(tokens)[-1] == len(sizes))
    bounds = np.array(bounds_within(limits[least]))
    while (missing := count + 1 - len(bounds)) > 0:  # The limit left batches to spare, so halve the fullest.
        fullest = np.argsort(-np.diff(bounds), kind="stable")[:missing]
        bounds = np.union1d(bounds, (bounds[fullest] + bounds[fullest + 1]) // 2)
    return list(bounds[1:-1])
