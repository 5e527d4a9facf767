"""What the model makes of a translation that is given: its probability, states and attention."""

import warnings
from typing import NamedTuple

import tensorflow as tf

from keras_transformer.engines.tensorflow.casing import with_stress
from keras_transformer.engines.tensorflow.chunks import in_chunks, take_rows
from keras_transformer.engines.tensorflow.kernels import engine_copy, record_states, record_weights
from keras_transformer.engines.tensorflow.parts import Parts, any_by, indices
from keras_transformer.engines.tensorflow.step import log_probabilities
from keras_transformer.engines.tensorflow.text import clauses, halved
from keras_transformer.engines.tensorflow.tokenizer import Encoded, SourceEncoder, TextEncoder
from keras_transformer.errors import Adapted
from keras_transformer.inference.options import IMPOSSIBLE
from keras_transformer.models.transformer import Transformer
from keras_transformer.text.coverage import LEAST_LOSS, LEAST_PIECES, LOSS_PER_DOUBT
from keras_transformer.text.patterns import END
from keras_transformer.text.protection import HAS_UNKNOWN, UNKNOWN

_BUDGET = 2_048  # The most positions in a chunk. Each has a full row of logits.
_EXAMPLES_BUDGET = 512  # A search's examples differ in length, so smaller chunks have less padding.


class PairScores(NamedTuple):
    """The outputs of the `score` signature."""

    log_probability: tf.Tensor
    length: tf.Tensor
    truncated: tf.Tensor


class _Entries(NamedTuple):
    """What guidance needs of a pass."""

    log_probs: tf.Tensor
    states: tf.Tensor


class _Read(NamedTuple):
    """What one pass gives."""

    log_probs: tf.Tensor  # [B, T]
    states: tf.Tensor  # [B, T, D]
    links: tf.Tensor  # [B, T - 1, S] if they were asked for, and else empty


class Scorer:
    """Reads a source and a whole target in one pass of the model, as training does."""

    def __init__(self, model: Transformer, source: SourceEncoder, target: TextEncoder) -> None:
        self._model, self._config, self._source, self._target = model, model.config, source, target
        ids = tf.TensorSpec([None, None], "int32")
        texts, numbers = tf.TensorSpec([None], "string"), tf.TensorSpec([None], "int32")
        # Each is traced once, and shared by all signatures.
        self._read = tf.function(self._whole_pass, input_signature=[ids, ids, ids, numbers], autograph=False)
        self.score = tf.function(self._score, input_signature=[texts, texts, numbers], autograph=False)
        self.entries = tf.function(self._entries, input_signature=[ids, ids, numbers], autograph=False)

    def _whole_pass(
        self, source: tf.Tensor, starts: tf.Tensor, target: tf.Tensor, skipped: tf.Tensor
    ) -> _Read:
        """`starts` are what the decoder reads before the target.

        `skipped` are the lengths of the sources' prompts. It is empty if no links are wanted.
        """
        model, config = engine_copy(self._model), self._config
        recorded = [record_weights(layer.cross_attention) for layer in model.decoder.layers]
        states = record_states(model)
        shifted, first = tf.concat([starts, target[:, :-1]], axis=1), tf.shape(starts)[1] - 1
        logits = model((source, shifted), training=False)[:, first:]
        log_probs = tf.gather(log_probabilities(logits, config), target, batch_dims=2)
        if not all(recorded):
            name = model.attention_class.__name__
            message = f"{name} gives no attention weights, so every word is aligned to the source's first."
            warnings.warn(message, Adapted, stacklevel=1)

        def links() -> tf.Tensor:
            is_text = (tf.range(tf.shape(source)[1]) >= skipped[:, None]) & tf.not_equal(
                source, config.eos_id
            )
            is_written = tf.not_equal(target[:, :-1], config.eos_id)
            if not all(recorded):
                return tf.zeros([*tf.unstack(tf.shape(is_written)), tf.shape(source)[1]])
            attention = tf.cast(tf.stack([own[-1] for own in recorded], axis=1), "float32")[:, :, :, first:]
            return _piece_links(
                tf.where(is_text[:, None, None, None], attention, 0.0), len(recorded), is_written
            )

        return _Read(
            tf.where(tf.equal(target, config.pad_id), 0.0, log_probs),
            tf.cast(states[-1], "float32")[:, first:],
            tf.cond(tf.size(skipped) > 0, links, lambda: tf.zeros([0, 0, 0])),
        )

    def _read_rows(
        self, source: Encoded, direction: tf.Tensor, rows: tf.Tensor, target: tf.Tensor
    ) -> tf.Tensor:
        """The log-probabilities of `target`, which has only those rows."""
        starts = self._source.decoder_starts(tf.gather(direction, rows))
        return self._read(self._source.padded(source, rows), starts, target, rows[:0]).log_probs

    def links(self, source: Encoded, direction: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The log-probabilities and links of translations, whose `ids` are padded with the end mark."""
        target = tf.pad(ids, [[0, 0], [0, 1]], constant_values=self._config.eos_id)
        padded, starts = (
            self._source.padded(source, tf.range(tf.size(direction))),
            self._source.decoder_starts(direction),
        )
        found = self._read(padded, starts, target, self._source.prompt_lengths(direction))
        return found.log_probs[:, :-1], found.links

    def _entries(self, sources: tf.Tensor, targets: tf.Tensor, direction: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Examples' subwords with their end marks, and the log-probability and state of each.

        Both sides are padded with -1, as are the subwords. A row with no source is not read.
        """
        lengths = [tf.reduce_sum(tf.cast(ids >= 0, "int32"), axis=1) for ids in (sources, targets)]
        count, width, config = tf.size(direction), tf.reduce_max(lengths[1]) + 1, self._config

        def ended(ids: tf.Tensor, own: tf.Tensor, filler: int) -> tf.Tensor:
            columns = tf.range(tf.reduce_max(own) + 1)
            ids = tf.pad(ids, [[0, 0], [0, 1]])[:, : tf.size(columns)]
            return tf.where(
                columns < own[:, None], ids, tf.where(columns > own[:, None], filler, config.eos_id)
            )

        def run(rows: tf.Tensor) -> _Entries:
            source, target = (
                ended(*take_rows(side, rows), config.pad_id)
                for side in zip((sources, targets), lengths, strict=True)
            )
            found = self._read(
                source, self._source.decoder_starts(tf.gather(direction, rows)), target, rows[:0]
            )
            padding = [[0, 0], [0, width - tf.shape(target)[1]], [0, 0]]
            return _Entries(tf.pad(found.log_probs, padding[:2]), tf.pad(found.states, padding))

        blank, is_real = (
            _Entries(tf.zeros([count, width]), tf.zeros([count, width, config.d_model])),
            lengths[0] > 0,
        )
        found = in_chunks(run, blank, tf.maximum(*lengths) + 1, _EXAMPLES_BUDGET, wanted=is_real)
        return tf.where(is_real[:, None], ended(targets, lengths[1], -1), -1), *found

    def _score(self, texts: tf.Tensor, targets: tf.Tensor, direction: tf.Tensor) -> PairScores:
        source, target = self._source.prompted(texts, direction), self._target.encode(targets)

        def run(rows: tf.Tensor) -> tf.Tensor:
            log_probs = self._read_rows(source, direction, rows, self._target.padded(target, rows))
            return tf.reduce_sum(log_probs, axis=1)

        sizes = tf.maximum(source.lengths, target.lengths) + 1
        totals = in_chunks(run, tf.zeros(tf.shape(texts)), sizes, _BUDGET)
        return PairScores(totals, target.lengths + 1, source.cut | target.cut)

    def is_uncovered(
        self, texts: tf.Tensor, labels: tf.Tensor, direction: tf.Tensor, ids: tf.Tensor, wanted: tf.Tensor
    ) -> tf.Tensor:
        """Whether the translation `ids` leaves a span of its text uncovered, as in text/coverage.py."""
        eos_id, pad_id = self._config.eos_id, self._config.pad_id

        def run() -> tf.Tensor:
            rows = indices(wanted)
            own, count = tf.gather(texts, rows), tf.size(rows)
            spans = Parts.split(tf.concat([halved(own, tf.ones_like(own, "bool")), clauses(own)], 0), END)
            whole, (starts, ends) = tf.gather(own, spans.rows % count), spans.bounds()
            heads = tf.strings.substr(whole, tf.zeros_like(starts), starts)
            versions = tf.concat([own, heads + tf.strings.substr(whole, ends, tf.strings.length(whole))], 0)
            owners = tf.concat([tf.range(count), spans.rows % count], 0)
            own_labels, own_direction, own_ids = take_rows((labels, direction, ids), tf.gather(rows, owners))
            source = self._source.prompted(own_labels + versions, own_direction)
            removed = tf.gather(source.lengths, owners) - source.lengths
            tested = (removed >= LEAST_PIECES) & tf.not_equal(versions, "")
            lengths = tf.reduce_sum(tf.cast(tf.not_equal(own_ids, eos_id), "int32"), axis=1)

            def total(chunk: tf.Tensor) -> tf.Tensor:
                target = tf.pad(tf.gather(own_ids, chunk), [[0, 0], [0, 1]], constant_values=eos_id)
                length = tf.gather(lengths, chunk)[:, None]
                columns = tf.range(tf.reduce_max(length) + 1)
                target = tf.where(columns > length, pad_id, target[:, : tf.size(columns)])
                return tf.reduce_sum(self._read_rows(source, own_direction, chunk, target), axis=1)

            sizes, is_read = (
                tf.maximum(source.lengths, lengths) + 1,
                tested | (tf.range(tf.size(owners)) < count),
            )
            totals = in_chunks(total, tf.zeros(tf.shape(owners)), sizes, _BUDGET, wanted=is_read)
            with_all = tf.gather(totals, owners)
            least_loss = tf.minimum(
                LEAST_LOSS[0] - LOSS_PER_DOUBT * with_all / tf.cast(lengths + 1, "float32"), LEAST_LOSS[1]
            )
            uncovered = tested & (with_all - totals < least_loss * tf.cast(removed, "float32"))
            return any_by(uncovered, tf.gather(rows, owners), tf.size(texts))

        return tf.cond(tf.reduce_any(wanted), run, lambda: wanted)

    def restore_stress(
        self, texts: tf.Tensor, unstressed: tf.Tensor, direction: tf.Tensor, translations: tf.Tensor
    ) -> tf.Tensor:
        """A translated word gets capitals if it comes from one that its text has and `unstressed` lacks."""

        def run(rows: tf.Tensor) -> tf.Tensor:
            own, twice = tf.gather(translations, rows), tf.tile(tf.range(tf.size(rows)), [2])
            own_direction = tf.gather(direction, tf.gather(rows, twice))
            source = self._source.prompted(tf.concat(take_rows([texts, unstressed], rows), 0), own_direction)
            target = self._target.padded(self._target.encode(own), twice)
            log_probs = self._read_rows(source, own_direction, tf.range(tf.size(twice)), target)
            with_all, without = tf.split(log_probs, 2)
            ends, width = (
                tf.cast(self._target.tokenizer.piece_ends(own)[1].to_tensor(), "int32"),
                tf.shape(target)[1],
            )
            return with_stress(own, tf.pad(ends, [[0, 0], [0, width]])[:, :width], with_all - without)

        # A subword has a byte or more.
        sizes = tf.maximum(tf.strings.length(texts), tf.strings.length(translations))
        wanted = tf.not_equal(unstressed, "") & tf.not_equal(translations, "")
        return in_chunks(run, translations, sizes, _BUDGET, wanted=wanted)

    def choose_letters(
        self, texts: tf.Tensor, translations: tf.Tensor, direction: tf.Tensor, letters: tf.Tensor
    ) -> tf.Tensor:
        """Each unknown piece becomes the capital whose small letter the model finds likeliest there.

        `translations` is `[sentences, N]`, and may repeat itself. Each sentence has its own `letters`.
        """
        flat, width = tf.reshape(translations, [-1]), tf.shape(translations)[1]
        owners = tf.range(tf.size(flat)) // width

        def unfinished(flat: tf.Tensor) -> tf.Tensor:
            return tf.strings.regex_full_match(flat, HAS_UNKNOWN) & tf.not_equal(
                tf.gather(letters, owners), ""
            )

        def choose_first(flat: tf.Tensor) -> list[tf.Tensor]:
            places = indices(unfinished(flat))
            drafts, sentences = take_rows((flat, owners), places)
            distinct, which = tf.unique(tf.strings.join([tf.as_string(sentences), drafts], " "))
            firsts = tf.math.unsorted_segment_min(tf.range(tf.size(which)), which, tf.size(distinct))
            drafts, sentences = take_rows((drafts, sentences), firsts)

            tried = tf.strings.split(tf.strings.regex_replace(tf.gather(letters, sentences), ".", r"\0 "))
            drafts, sentences = take_rows((drafts, sentences), tried.value_rowids())
            before = tf.strings.regex_replace(drafts, f"(?s){UNKNOWN}.*", "")
            after = tf.strings.regex_replace(drafts, f"(?s)^.*?{UNKNOWN}", "", replace_global=False)
            small = tf.strings.join([before, tried.values, after])
            capital = tf.strings.join([before, tf.strings.upper(tried.values, "utf-8"), after])
            totals = self.score(tf.gather(texts, sentences), small, tf.gather(direction, sentences))
            best = tf.argmax(tried.with_values(totals.log_probability).to_tensor(IMPOSSIBLE), axis=1)
            chosen = tf.gather(capital, tried.row_starts() + best)
            return [tf.tensor_scatter_nd_update(flat, places[:, None], tf.gather(chosen, which))]

        [flat] = tf.while_loop(lambda flat: tf.reduce_any(unfinished(flat)), choose_first, [flat])
        return tf.reshape(flat, tf.shape(translations))


def _piece_links(attention: tf.Tensor, layers: int, is_written: tf.Tensor) -> tf.Tensor:
    """As in engines/cpu/alignment.py, from `[B, layers, H, T + 1, S]`. `is_written` is `[B, T]`."""
    real = tf.cast(is_written, "float32")[:, :, None]
    upper = tf.reduce_mean(attention[:, layers // 2 :, :, :-1], axis=2)
    first = real * tf.reduce_mean(upper / (tf.reduce_sum(upper, axis=3, keepdims=True) + 1e-9), axis=1)
    count = tf.maximum(tf.reduce_sum(real, axis=1, keepdims=True), 1.0)
    telling = real * (first - tf.reduce_sum(first, axis=1, keepdims=True) / count)
    reading, writing = attention[:, :, :, 1:], attention[:, :, :, :-1]
    gains = tf.reduce_sum((reading - writing) * telling[:, None, None], axis=[3, 4], keepdims=True)
    total = tf.reduce_sum(first * telling, axis=[1, 2], keepdims=True) + 1e-4
    return first + tf.reduce_sum(tf.maximum(gains, 0.0) * reading, axis=[1, 2]) / total
