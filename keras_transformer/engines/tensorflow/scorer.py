"""What the model makes of a translation that is given: its probability, states and attention."""

from typing import NamedTuple

import tensorflow as tf

from keras_transformer.engines.tensorflow.casing import with_stress
from keras_transformer.engines.tensorflow.chunks import in_chunks, take_rows
from keras_transformer.engines.tensorflow.network import Network
from keras_transformer.engines.tensorflow.parts import (
    Parts,
    any_by,
    counted,
    first_by,
    indices,
    matches,
    padded,
    replace,
    traced,
)
from keras_transformer.engines.tensorflow.text import clauses, halved
from keras_transformer.engines.tensorflow.tokenizer import Encoded, SourceEncoder, TextEncoder
from keras_transformer.inference.options import IMPOSSIBLE
from keras_transformer.text.coverage import LEAST_LOSS, LEAST_PIECES, LOSS_PER_DOUBT
from keras_transformer.text.patterns import END
from keras_transformer.text.protection import HAS_UNKNOWN, UNKNOWN

_BUDGET = 512  # The most positions in a chunk. Each has a full row of logits, even if it is padding.


class PairScores(NamedTuple):
    """The outputs of the `score` signature."""

    log_probability: tf.Tensor
    length: tf.Tensor
    truncated: tf.Tensor


class _Read(NamedTuple):
    """What one pass gives."""

    log_probs: tf.Tensor  # [B, T]
    states: tf.Tensor  # [B, T, D]
    links: tf.Tensor  # [B, T - 1, S] if they were asked for, and else empty


class Scorer:
    """Reads a source and a whole target in one pass of the model, as training does."""

    def __init__(self, network: Network, source: SourceEncoder, target: TextEncoder) -> None:
        self._network, self._config, self.source, self.target = network, source.config, source, target
        self._read, self.score = traced(self._whole_pass), traced(self._score)

    def _whole_pass(
        self, source: tf.Tensor, starts: tf.Tensor, target: tf.Tensor, skipped: tf.Tensor
    ) -> _Read:
        """`starts` are what the decoder reads before the target.

        `skipped` are the lengths of the sources' prompts. It is empty if no links are wanted.
        """
        config, first = self._config, tf.shape(starts)[1] - 1
        found = self._network.read(source, tf.concat([starts, target[:, :-1]], axis=1))
        log_probs = tf.gather(found.log_probs[:, first:], target, batch_dims=2)

        def links() -> tf.Tensor:
            is_text = tf.not_equal(source, config.eos_id)
            is_text &= tf.range(tf.shape(source)[1]) >= skipped[:, None]
            is_written = tf.not_equal(target[:, :-1], config.eos_id)
            if not found.attention:
                return tf.zeros([*tf.unstack(tf.shape(is_written)), tf.shape(source)[1]])
            attention = tf.cast(found.attention(), "float32")[:, :, :, first:]
            layers = config.num_decoder_layers or config.num_layers
            return _piece_links(tf.where(is_text[:, None, None, None], attention, 0.0), layers, is_written)

        return _Read(
            tf.where(tf.equal(target, config.pad_id), 0.0, log_probs),
            found.states[:, first:],
            tf.cond(tf.size(skipped) > 0, links, lambda: tf.zeros([0, 0, 0])),
        )

    def _read_rows(
        self, source: Encoded, direction: tf.Tensor, rows: tf.Tensor, target: tf.Tensor
    ) -> tf.Tensor:
        """The log-probabilities of `target`, which has only those rows."""
        starts = self.source.decoder_starts(tf.gather(direction, rows))
        return self._read(self.source.padded(source, rows), starts, target, rows[:0]).log_probs

    def links(self, source: Encoded, direction: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The log-probabilities and links of translations, whose `ids` are padded with the end mark."""
        target = padded(ids, 1, self._config.eos_id)
        sources = self.source.padded(source, tf.range(tf.size(direction)))
        starts = self.source.decoder_starts(direction)
        found = self._read(sources, starts, target, self.source.prompt_lengths(direction))
        return found.log_probs[:, :-1], found.links

    def entries(self, sources: tf.Tensor, targets: tf.Tensor, direction: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Examples' subwords with their end marks, and the log-probability and state of each.

        Both sides are padded with -1, as are the subwords. A row with no source is not read.
        """
        lengths = [counted(ids >= 0, axis=1) for ids in (sources, targets)]
        count, width, config = tf.size(direction), tf.reduce_max(lengths[1]) + 1, self._config

        def run(rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            source, target = (
                self._ended(*take_rows(side, rows), config.pad_id)
                for side in zip((sources, targets), lengths, strict=True)
            )
            found = self._read(
                source, self.source.decoder_starts(tf.gather(direction, rows)), target, rows[:0]
            )
            padding = [[0, 0], [0, width - tf.shape(target)[1]], [0, 0]]
            return tf.pad(found.log_probs, padding[:2]), tf.pad(found.states, padding)

        blank, is_real = (tf.zeros([count, width]), tf.zeros([count, width, config.d_model])), lengths[0] > 0
        found = in_chunks(run, blank, tf.maximum(*lengths) + 1, _BUDGET, wanted=is_real)
        return tf.where(is_real[:, None], self._ended(targets, lengths[1], -1), -1), *found

    def _ended(self, ids: tf.Tensor, lengths: tf.Tensor, filler: int) -> tf.Tensor:
        """Each row's first ids, then the end mark, then the `filler`."""
        columns, ends = tf.range(tf.reduce_max(lengths) + 1), lengths[:, None]
        marks = tf.where(columns > ends, filler, self._config.eos_id)
        return tf.where(columns < ends, padded(ids, 1)[:, : tf.size(columns)], marks)

    def _score(self, texts: tf.Tensor, targets: tf.Tensor, direction: tf.Tensor) -> PairScores:
        source, target = self.source.prompted(texts, direction), self.target.encode(targets)

        def run(rows: tf.Tensor) -> tf.Tensor:
            log_probs = self._read_rows(source, direction, rows, self.target.padded(target, rows))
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
            own, count, every = tf.gather(texts, rows), tf.size(rows), tf.ones_like(rows, "bool")
            spans = Parts.split(tf.concat([halved(own, every, ~every), clauses(own)], 0), END)
            whole, (starts, ends) = tf.gather(own, spans.rows % count), spans.bounds()
            heads = tf.strings.substr(whole, tf.zeros_like(starts), starts)
            versions = tf.concat([own, heads + tf.strings.substr(whole, ends, tf.strings.length(whole))], 0)
            owners = tf.concat([tf.range(count), spans.rows % count], 0)
            own_labels, own_direction, own_ids = take_rows((labels, direction, ids), tf.gather(rows, owners))
            source = self.source.prompted(own_labels + versions, own_direction)
            removed = tf.gather(source.lengths, owners) - source.lengths
            tested = (removed >= LEAST_PIECES) & tf.not_equal(versions, "")
            lengths = counted(tf.not_equal(own_ids, eos_id), axis=1)

            def total(chunk: tf.Tensor) -> tf.Tensor:
                target = self._ended(*take_rows((own_ids, lengths), chunk), pad_id)
                return tf.reduce_sum(self._read_rows(source, own_direction, chunk, target), axis=1)

            sizes = tf.maximum(source.lengths, lengths) + 1
            is_read = tested | (tf.range(tf.size(owners)) < count)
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
            source = self.source.prompted(tf.concat(take_rows([texts, unstressed], rows), 0), own_direction)
            target = self.target.padded(self.target.encode(own), twice)
            log_probs = self._read_rows(source, own_direction, tf.range(tf.size(twice)), target)
            with_all, without = tf.split(log_probs, 2)
            ends = tf.cast(self.target.tokenizer.piece_ends(own)[1].to_tensor(), "int32")
            width = tf.shape(target)[1]
            return with_stress(own, padded(ends, width)[:, :width], with_all - without)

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
            return matches(flat, HAS_UNKNOWN) & tf.not_equal(tf.gather(letters, owners), "")

        def choose_first(flat: tf.Tensor) -> list[tf.Tensor]:
            places = indices(unfinished(flat))
            drafts, sentences = take_rows((flat, owners), places)
            distinct, which = tf.unique(tf.strings.join([tf.as_string(sentences), drafts], " "))
            firsts = first_by(which, tf.size(distinct))
            drafts, sentences = take_rows((drafts, sentences), firsts)

            tried = tf.strings.split(replace(tf.gather(letters, sentences), ".", r"\0 "))
            drafts, sentences = take_rows((drafts, sentences), tried.value_rowids())
            before = replace(drafts, f"(?s){UNKNOWN}.*", "")
            after = replace(drafts, f"(?s)^.*?{UNKNOWN}", "", replace_global=False)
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
