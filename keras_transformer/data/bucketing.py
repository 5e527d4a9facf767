"""A tokenised corpus as a tf.data.Dataset of padded batches, one pair a row, for any Keras model."""

import numpy as np
import tensorflow as tf

from keras_transformer.data.encoded import EncodedCorpus, EncodedSide
from keras_transformer.models.config import TransformerConfig
from keras_transformer.optimization.trainer import without_autotuning

_MOST_BUCKETS = 16
_BATCHES_IN_A_BUCKET = 8  # at least, since each bucket ends an epoch with a partial batch


def bucketed(corpus: EncodedCorpus, batch_size: int, config: TransformerConfig, seed: int) -> tf.data.Dataset:
    """Batches of pairs of similar length (section 5.1), which are drawn anew in each epoch."""
    lengths = np.maximum(corpus.source.lengths, corpus.target.lengths)
    count = np.clip(len(corpus) // (batch_size * _BATCHES_IN_A_BUCKET), 1, _MOST_BUCKETS)
    buckets = np.searchsorted(np.quantile(lengths, np.arange(1, count) / count), lengths)
    batches = int(np.ceil(np.bincount(buckets) / batch_size).sum())
    sources, targets, bucket_of = _ragged(corpus.source), _ragged(corpus.target), tf.constant(buckets)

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


def _ragged(side: EncodedSide) -> tf.RaggedTensor:
    return tf.RaggedTensor.from_row_starts(side.ids, side.starts)
