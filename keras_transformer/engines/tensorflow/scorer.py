"""What the model makes of a translation that is given: its probability, and where its words come from."""

import warnings
from typing import NamedTuple

import tensorflow as tf

from keras_transformer.engines.tensorflow.casing import with_stress
from keras_transformer.engines.tensorflow.chunks import Table, in_chunks, take_rows
from keras_transformer.engines.tensorflow.kernels import engine_copy, record_weights
from keras_transformer.engines.tensorflow.parts import Parts, any_by, indices
from keras_transformer.engines.tensorflow.step import log_probabilities
from keras_transformer.engines.tensorflow.text import clauses, halved, valid_utf8, words
from keras_transformer.engines.tensorflow.tokenizer import Encoded, SourceEncoder, TextEncoder
from keras_transformer.errors import Adapted
from keras_transformer.inference.options import IMPOSSIBLE
from keras_transformer.models.transformer import Transformer
from keras_transformer.text.coverage import LEAST_LOSS, LEAST_PIECES, LOSS_PER_DOUBT
from keras_transformer.text.patterns import END
from keras_transformer.text.protection import FILLER, HAS_UNKNOWN, UNKNOWN

Sides = tuple[tf.Tensor, tf.Tensor]  # The source's tensor, and the target's.

_BUDGET = 2_048  # The most positions in a chunk. Each has a full row of logits.


class PairScores(NamedTuple):
    """The outputs of the `score` signature."""

    log_probability: tf.Tensor
    length: tf.Tensor
    truncated: tf.Tensor


def no_words() -> Table:
    """A table of words has five numbers for each: start, end, source start, source end and confidence."""
    return Table(tf.zeros([0], "int32"), tf.zeros([0, 5]))


class Scorer:
    """Reads a source and a whole target in one pass of the model, as training does."""

    def __init__(self, model: Transformer, source: SourceEncoder, target: TextEncoder) -> None:
        self._model, self._config, self._source, self._target = model, model.config, source, target
        ids = tf.TensorSpec([None, None], "int32")
        self._read = tf.function(self._whole_pass, input_signature=[ids, ids, ids], autograph=False)

    def _whole_pass(
        self, source: tf.Tensor, starts: tf.Tensor, target: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each target token's log-probability `[B, T]`, and its attention over the source `[B, T, S]`.

        `starts` are what the decoder reads before the target.
        """
        model = engine_copy(self._model)
        # The layer before the last aligns best (Garg et al. 2019).
        recorded = record_weights(model.decoder.layers[-2:][0].cross_attention)
        shifted, first = tf.concat([starts, target[:, :-1]], axis=1), tf.shape(starts)[1] - 1
        logits = model((source, shifted), training=False)[:, first:]
        log_probs = tf.gather(log_probabilities(logits, self._config), target, batch_dims=2)
        if recorded:
            attention = tf.reduce_mean(tf.cast(recorded[-1], "float32"), axis=1)[:, first:]
        else:
            name = model.attention_class.__name__
            message = f"{name} gives no attention weights, so every word is aligned to the source's first."
            warnings.warn(message, Adapted, stacklevel=1)
            attention = tf.zeros([*tf.unstack(tf.shape(target)), tf.shape(source)[1]])
        return tf.where(tf.equal(target, self._config.pad_id), 0.0, log_probs), attention

    def _read_rows(
        self, source: Encoded, direction: tf.Tensor, rows: tf.Tensor, target: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        starts = self._source.decoder_starts(tf.gather(direction, rows))
        return self._read(self._source.padded(source, rows), starts, target)

    def score(self, texts: tf.Tensor, targets: tf.Tensor, direction: tf.Tensor) -> PairScores:
        source, target = self._source.prompted(texts, direction), self._target.encode(targets)

        def run(rows: tf.Tensor) -> tf.Tensor:
            log_probs, _ = self._read_rows(source, direction, rows, self._target.padded(target, rows))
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
                return tf.reduce_sum(self._read_rows(source, own_direction, chunk, target)[0], axis=1)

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
            log_probs, _ = self._read_rows(source, own_direction, tf.range(tf.size(twice)), target)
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

    def describe_words(
        self,
        source: Encoded,
        direction: tf.Tensor,
        ids: tf.Tensor,
        read: tf.Tensor,
        texts: Sides,
        outlines: Sides,
        offsets: Sides,
    ) -> Table:
        """Each translated word's confidence, and the source word that it attended to most, by sentence.

        Args:
            ids: each sentence's translation, padded with the end mark.
            read: the sentences as the model got them.
            texts: the user's sentences, and their translations as the user gets them.
            outlines: those texts, with fillers for copied words. All words of a span count as their stand-in.
            offsets: where the texts start in their paragraphs.
        """
        lengths = tf.reduce_sum(tf.cast(tf.not_equal(ids, self._config.eos_id), "int32"), axis=1)

        def run(rows: tf.Tensor) -> Table:
            own_read, own_texts, own_outlines, own_offsets = take_rows((read, texts, outlines, offsets), rows)
            target = tf.gather(ids, rows)[:, : tf.reduce_max(tf.gather(lengths, rows))]
            log_probs, attention = self._read_rows(source, direction, rows, target)
            source_spans, target_spans = map(_spans, own_texts, own_offsets)
            in_source = self._source_overlap(own_read, tf.gather(direction, rows), tf.shape(attention)[2])
            in_source = _columns(in_source, own_outlines[0], source_spans)
            in_target = _columns(self._target_overlap(target), own_outlines[1], target_spans)

            confidences = tf.exp(tf.reduce_sum(in_target * log_probs[:, :, None], axis=1))
            between_words = tf.matmul(in_target, attention @ in_source, transpose_a=True)
            strongest = tf.argmax(between_words, axis=2, output_type="int32")
            spans = tf.concat([target_spans, tf.gather(source_spans, strongest, batch_dims=1)], axis=2)
            numbers = tf.concat([tf.cast(spans, "float32"), confidences[:, :, None]], axis=2)
            real = tf.cast(tf.where(target_spans[:, :, 1] > target_spans[:, :, 0]), "int32")
            return Table(real[:, 0], tf.gather_nd(numbers, real))

        sizes = tf.maximum(source.lengths, lengths)
        return in_chunks(run, no_words(), sizes, _BUDGET, wanted=lengths > 0).by_row()

    def _source_overlap(self, texts: tf.Tensor, direction: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
        """A mark overlaps no word, and the prefix's words are left out."""
        prepared, ends = self._source.tokenizer.piece_ends(self._source.prepare(texts, direction))
        ends = tf.pad(tf.cast(ends.to_tensor(), "int32"), [[0, 0], [1, width]])
        marked = self._source.marks(direction)[:, None] >= 0
        overlap = _overlap(prepared, tf.where(marked, ends[:, :width], ends[:, 1 : width + 1]))
        in_prefix = tf.cast(words(self._source.prefixes(direction))[0].row_lengths(), "int32")
        count = tf.shape(overlap)[2]
        columns = tf.minimum(tf.range(count) + in_prefix[:, None], count)
        return tf.gather(tf.pad(overlap, [[0, 0], [0, 0], [0, 1]]), columns, axis=2, batch_dims=1)

    def _target_overlap(self, ids: tf.Tensor) -> tf.Tensor:
        spelled = self._target.tokenizer.spell(ids)
        texts = valid_utf8(tf.strings.reduce_join(spelled, axis=1))
        return _overlap(texts, tf.cumsum(tf.strings.length(spelled), axis=1))


def _overlap(texts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    """1.0 where a piece overlaps a word, `[B, pieces, words]`. `ends` `[B, pieces]` are offsets in bytes."""
    word_ends = tf.cast(words(texts)[2].to_tensor(), "int32")
    # A word takes in the space before it, which may be a piece of its own.
    starts, word_starts = (tf.pad(x, [[0, 0], [1, 0]])[:, :-1] for x in (ends, word_ends))
    overlap = (starts[:, :, None] < word_ends[:, None]) & (ends[:, :, None] > word_starts[:, None])
    return tf.cast(overlap, "float32")


def copied_words(copied: tf.Tensor, texts: Sides, offsets: Sides) -> Table:
    """Each word of a sentence that was `copied` whole, aligned to itself."""
    rows = indices(copied)

    def describe() -> Table:
        source_spans, spans = map(_spans, *take_rows((texts, offsets), rows))
        numbers = tf.cast(tf.concat([spans, source_spans, tf.ones_like(spans[:, :, :1])], axis=2), "float32")
        real = tf.cast(tf.where(spans[:, :, 1] > spans[:, :, 0]), "int32")
        return Table(tf.gather(rows, real[:, 0]), tf.gather_nd(numbers, real))

    return tf.cond(tf.size(rows) > 0, describe, no_words)


def _columns(overlap: tf.Tensor, outlines: tf.Tensor, spans: tf.Tensor) -> tf.Tensor:
    """`overlap` with one column for each of `spans`. Normalising may, rarely, change the number of words."""
    count = tf.shape(spans)[1]
    outlined = tf.pad(words(outlines)[0].to_tensor(), [[0, 0], [0, count]], constant_values="")[:, :count]
    indices = tf.maximum(tf.cumsum(tf.cast(tf.not_equal(outlined, FILLER), "int32"), axis=1) - 1, 0)
    return tf.gather(tf.pad(overlap, [[0, 0], [0, 0], [0, count]]), indices, axis=2, batch_dims=1)


def _spans(texts: tf.Tensor, offsets: tf.Tensor) -> tf.Tensor:
    """Each word's start and end in characters, `[B, words + 1, 2]`. Padding is empty."""
    in_bytes = tf.stack([part.to_tensor() for part in words(texts)[1:]], axis=2)
    in_bytes = tf.pad(in_bytes, [[0, 0], [0, 1], [0, 0]])
    flat = tf.cast(tf.reshape(in_bytes, [tf.size(texts), -1]), "int32")
    counts = tf.strings.length(tf.strings.substr(texts[:, None], tf.zeros_like(flat), flat), "UTF8_CHAR")
    return tf.reshape(counts, [tf.size(texts), -1, 2]) + offsets[:, None, None]
