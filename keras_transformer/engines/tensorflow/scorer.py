"""What the model makes of a translation that is given: its probability, and where its words come from."""

import tensorflow as tf

from keras_transformer.engines.tensorflow.alignment import describe_words, pieces_in_words
from keras_transformer.engines.tensorflow.chunks import Tensors, in_chunks
from keras_transformer.engines.tensorflow.sides import Encoded, Side
from keras_transformer.engines.tensorflow.text import words
from keras_transformer.engines.tensorflow.tokenizer import valid_utf8
from keras_transformer.layers.attention import recording_weights
from keras_transformer.models.transformer import Transformer

_BUDGET = 2_048  # positions in a chunk, each with a full row of logits


class Scorer:
    def __init__(self, model: Transformer, source: Side, target: Side) -> None:
        self._model, self._config, self._source, self._target = model, model.config, source, target
        ids = tf.TensorSpec([None, None], "int32")
        self._read = tf.function(self._whole_pass, input_signature=[ids, ids], autograph=False)

    def _whole_pass(self, source: tf.Tensor, target: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each target token's log-probability `[B, T]`, and its attention over the source `[B, T, S]`."""
        shifted = tf.pad(target[:, :-1], [[0, 0], [1, 0]], constant_values=self._config.bos_id)
        with recording_weights() as weights:
            logits = self._model((source, shifted), training=False)
        log_probs = tf.gather(tf.nn.log_softmax(tf.cast(logits, "float32")), target, batch_dims=2)
        # The layer before the last aligns best (Garg et al. 2019).
        layer = list(self._model.decoder.layers)[-2:][0].cross_attention
        attention = tf.reduce_mean(tf.cast(weights[id(layer)], "float32"), axis=1)
        return tf.where(tf.equal(target, self._config.pad_id), 0.0, log_probs), attention

    def score(self, texts: tf.Tensor, targets: tf.Tensor) -> Tensors:
        source, target = self._source.encode(texts), self._target.encode(targets)

        def run(rows: tf.Tensor) -> Tensors:
            log_probs, _ = self._read(self._source.padded(source, rows), self._target.padded(target, rows))
            return {"log_probability": tf.reduce_sum(log_probs, axis=1)}

        sizes = tf.maximum(source.lengths, target.lengths) + 1
        defaults = {"log_probability": tf.zeros(tf.shape(texts))}
        found = in_chunks(run, defaults, sizes > 0, tf.zeros_like(sizes), sizes, _BUDGET)
        return {**found, "length": target.lengths + 1, "truncated": source.cut | target.cut}

    def describe(
        self,
        source: Encoded,
        tokens: tf.Tensor,
        texts: tuple[tf.Tensor, tf.Tensor],
        offsets: tuple[tf.Tensor, tf.Tensor],
    ) -> tf.Tensor:
        """`describe_words` for each sentence and its translation's `tokens`, padded with the end mark."""
        lengths = tf.reduce_sum(tf.cast(tf.not_equal(tokens, self._config.eos_id), "int32"), axis=1)

        def run(rows: tf.Tensor) -> Tensors:
            own_texts, own_offsets = tf.nest.map_structure(lambda x: tf.gather(x, rows), (texts, offsets))
            target = tf.gather(tokens, rows)[:, : tf.reduce_max(tf.gather(lengths, rows))]
            log_probs, attention = self._read(self._source.padded(source, rows), target)

            prepared, ends = self._source.tokenizer.piece_ends(self._source.prepare(own_texts[0]))
            width = tf.shape(attention)[2]
            ends = tf.pad(tf.cast(ends.to_tensor(), "int32"), [[0, 0], [0, width]])[:, :width]
            in_prefix = tf.size(words(tf.constant([self._source.prefix]))[0].values)
            spelled = self._target.tokenizer.spell(target)
            overlaps = (
                pieces_in_words(prepared, ends)[:, :, in_prefix:],
                pieces_in_words(
                    valid_utf8(tf.strings.reduce_join(spelled, axis=1)),
                    tf.cumsum(tf.strings.length(spelled), axis=1),
                ),
            )
            return {"words": describe_words(log_probs, attention, overlaps, own_texts, own_offsets)}

        sizes, blank = tf.maximum(source.lengths, lengths), {"words": tf.fill(tf.shape(lengths), "")}
        return in_chunks(run, blank, lengths > 0, tf.zeros_like(sizes), sizes, _BUDGET)["words"]
