"""Sentences to their translations: the model, the search and each sentence's options, brought together."""

from typing import Any, NamedTuple

import tensorflow as tf

from keras_transformer.decoding.beam_search import Options, Pool, beam_search
from keras_transformer.decoding.candidates import IMPOSSIBLE, Scores
from keras_transformer.decoding.controls import Controls, control
from keras_transformer.decoding.rules import Rules
from keras_transformer.engines.tensorflow.chunks import Tensors, in_chunks
from keras_transformer.engines.tensorflow.glossary import called_for
from keras_transformer.engines.tensorflow.sides import Encoded, Side
from keras_transformer.engines.tensorflow.stepper import Stepper
from keras_transformer.engines.tensorflow.text import SPACE, UNSPACED, one_line
from keras_transformer.inference import options as settings
from keras_transformer.inference.options import MAX_BEAM_SIZE
from keras_transformer.layers.decoder import Cache
from keras_transformer.store import Bundle

_BUDGET = 32_768  # cached positions in a chunk: 800 MB for the base model if all rows reach their limit
_ENCODED_AT_ONCE = 384  # positions; enough for matrix products to reach their full speed
_PREFIXED_ROWS = 32  # in a chunk, as each compares the whole vocabulary's spelling


class Terms(NamedTuple):
    ids: tf.Tensor  # [sentences, C, L], padded with -1
    lost: tf.Tensor  # whether one had to be left out


class Searcher:
    def __init__(self, bundle: Bundle, stepper: Stepper, source: Side, target: Side) -> None:
        self._model, self._config = bundle.model, bundle.model.config
        self._source, self._target = source, target
        self._rules = Rules(bundle.target_tokenizer, stepper.size, self._config.eos_id)
        self._step = stepper.step

    def search(self, sentences: tf.Tensor, source: Encoded, asked: Tensors, terms: Terms | None) -> Tensors:
        """`asked` holds each sentence's options, within their ranges. The controls are optional."""
        beam_size, limit, cut = asked["beam_size"], source.lengths + settings.EXTRA_LENGTH, source.cut
        groups, least_size, rewarded = beam_size, 0, self._target.limit
        controls: Controls | tuple = ()
        if "target_prefix" in asked:
            controls, lost = self._controls(sentences, asked)
            limit, cut = limit + tf.reduce_sum(tf.cast(controls.forced >= 0, "int32"), axis=1), cut | lost
            least_size = tf.where(tf.equal(controls.stem, ""), 0, _BUDGET // _PREFIXED_ROWS)
        if terms is not None:
            pieces = tf.reduce_sum(tf.cast(terms.ids >= 0, "int32"), axis=[1, 2])
            limit, cut = limit + pieces, cut | terms.lost
            # An unlikely term costs much, and the length penalty would pay for babble that dilutes the cost.
            natural = (source.lengths - self._source.prefix_length) * 5 // 4 + pieces
            rewarded = tf.where(pieces > 0, natural, rewarded)
            # Each degree of progress through the terms needs its share of the beam.
            beam_size = tf.where(pieces > 0, MAX_BEAM_SIZE, beam_size)
            groups = tf.where(pieces > 0, 0, groups)
        limit = tf.minimum(tf.where(asked["max_length"] > 0, asked["max_length"], limit), self._target.limit)
        n_best = tf.minimum(asked["n_best"], asked["beam_size"])
        options = Options(
            limit,
            asked["length_penalty"],
            n_best,
            tf.minimum(rewarded, limit),
            () if terms is None else terms.ids,
        )
        longest = tf.reduce_max(limit)

        def run(rows: tf.Tensor) -> Tensors:
            own, own_controls = tf.nest.map_structure(lambda x: tf.gather(x, rows), (options, controls))
            pool = self._search(self._source.padded(source, rows), beam_size[rows[0]], own, own_controls)
            padding = [[0, 0], [0, longest - tf.shape(pool.tokens)[2]]]
            best = tf.pad(pool.tokens[:, 0], padding, constant_values=self._config.eos_id)
            return {**self._read_out(pool, own.n_best), "tokens": best}

        count = tf.size(sentences)
        blank = {
            "translations": tf.fill([count, MAX_BEAM_SIZE], ""),
            "scores": tf.zeros([count, MAX_BEAM_SIZE]),
            "count": tf.ones([count], "int32"),
            "truncated": tf.zeros([count], "bool"),
            "tokens": tf.fill([count, longest], self._config.eos_id),
        }
        sizes = tf.maximum(beam_size * tf.maximum(limit, source.lengths), least_size)
        found = in_chunks(run, blank, source.lengths > 0, groups, sizes, _BUDGET)
        return {**found, "truncated": found["truncated"] | cut}

    def _search(self, source: tf.Tensor, beam_size: tf.Tensor, options: Options, controls: Any) -> Pool:
        if tf.is_tensor(options.terms):
            real = options.terms >= 0
            used = [tf.reduce_sum(tf.cast(tf.reduce_any(real, axes), "int32")) for axes in ([0, 2], [0, 1])]
            options = options._replace(terms=options.terms[:, : used[0], : used[1]])
        if controls:
            controlled, pieces = controls.any_in_use(), tf.constant(self._rules.pieces)

        def step(tokens: tf.Tensor, lineage: tf.Tensor, state: Any) -> tuple[Scores, tf.Tensor, Any]:
            cached, limits, own = state
            newest = tf.pad(tokens[:, -1:], [[0, 0], [1, 0]], constant_values=self._config.bos_id)[:, -1]
            logits, cache = self._step(newest, tf.shape(tokens)[1], Cache(lineage, *cached))
            scores = self._rules.apply(logits, tokens, limits)
            narrowed = (
                tf.cond(controlled, lambda: control(scores, tokens, own, pieces), lambda: scores)
                if controls
                else scores
            )
            return narrowed, cache.lineage, (tuple(cache[1:]), limits, own)

        cache = self._model._start(source, beam_size, self._encode(source))
        state = tuple(cache[1:]), options.limit, controls
        return beam_search(step, cache.lineage, state, beam_size, options, self._config.eos_id)

    def _encode(self, source: tf.Tensor) -> tf.Tensor:
        """A few rows at a time: in a batch of real sentences, half of all positions would be padding."""
        lengths = tf.reduce_sum(tf.cast(tf.not_equal(source, self._config.pad_id), "int32"), axis=1)
        rows, width = tf.unstack(tf.shape(source))

        def run(chunk: tf.Tensor) -> Tensors:
            longest = tf.reduce_max(tf.gather(lengths, chunk))
            memory = self._model._memory(tf.gather(source, chunk)[:, :longest])
            return {"memory": tf.pad(memory, [[0, 0], [0, width - longest], [0, 0]])}

        blank = {"memory": tf.zeros([rows, width, self._config.d_model], self._model.compute_dtype)}
        return in_chunks(run, blank, lengths > 0, tf.zeros_like(lengths), lengths, _ENCODED_AT_ONCE)["memory"]

    def _controls(self, sentences: tf.Tensor, asked: Tensors) -> tuple[Controls, tf.Tensor]:
        """And whether the target prefix holds what the model cannot write, and so was not kept whole."""
        text, count = asked["target_prefix"], tf.size(sentences)

        def beginnings() -> tuple[tf.Tensor, ...]:
            encoded = self._target.encode(text)
            ids, lost = self._writable(encoded.ids)
            ids = tf.pad(ids[:, : self._target.limit].to_tensor(-1), [[0, 0], [0, 1]], constant_values=-1)
            last = tf.reduce_sum(tf.cast(ids >= 0, "int32"), axis=1) - 1
            spaced = tf.strings.regex_full_match(text, rf"(?s).*[{SPACE}]") & (last >= 0)
            stem = self._target.tokenizer.spell(tf.gather(ids, tf.maximum(last, 0), batch_dims=1))
            kept = tf.range(tf.shape(ids)[1]) < (last + tf.cast(spaced, "int32"))[:, None]
            return tf.where(kept, ids, -1), tf.where(spaced, " ", stem), lost | encoded.cut

        def none() -> tuple[tf.Tensor, ...]:
            return tf.zeros([count, 0], "int32"), text, tf.zeros([count], "bool")

        forced, stem, lost = tf.cond(tf.reduce_any(tf.not_equal(text, "")), beginnings, none)
        key = tf.strings.join([tf.as_string(asked["seed"]), one_line(sentences)], " ")
        sampling = asked["temperature"], asked["top_k"], asked["top_p"]
        return Controls(asked["no_repeat_ngram"], forced, stem, *sampling, key), lost

    def find_terms(self, sentences: tf.Tensor, rows: tf.Tensor, glossaries: tf.Tensor) -> Terms:
        count = tf.size(sentences)

        def find() -> tuple[tf.Tensor, tf.Tensor]:
            terms, owners = called_for(sentences, rows, glossaries)
            ids, lost = self._writable(self._target.encode(terms).ids)
            ids = tf.pad(
                ids[:, : settings.MAX_TERM_PIECES + 1].to_tensor(-1), [[0, 0], [0, 1]], constant_values=-1
            )
            # In a script without spaces, a term need not follow one.
            unspaced = tf.strings.regex_full_match(terms, rf"(?s)[{UNSPACED}].*")
            unspaced &= tf.equal(self._target.tokenizer.spell(ids[:, 0]), " ")
            ids = tf.where(unspaced[:, None], ids[:, 1:], ids[:, :-1])
            lost |= tf.reduce_any(ids[:, settings.MAX_TERM_PIECES :] >= 0, axis=1)
            dense = tf.RaggedTensor.from_value_rowids(ids[~lost], owners[~lost], count, validate=False)
            lost = tf.math.unsorted_segment_sum(tf.cast(lost, "int32"), owners, count) > 0
            too_many = dense.row_lengths() > settings.MAX_TERMS
            return dense[:, : settings.MAX_TERMS].to_tensor(-1), lost | too_many

        def none() -> tuple[tf.Tensor, tf.Tensor]:
            return tf.zeros([count, 0, 0], "int32"), tf.zeros([count], "bool")

        return Terms(*tf.cond(tf.reduce_any(tf.not_equal(glossaries, "")), find, none))

    def _writable(self, ids: tf.RaggedTensor) -> tuple[tf.RaggedTensor, tf.Tensor]:
        """Each row without the pieces that no translation may hold, and whether it had any."""
        kept = tf.ragged.boolean_mask(ids, ids.with_values(~tf.gather(self._rules.never, ids.values)))
        return kept, kept.row_lengths() < ids.row_lengths()

    def _read_out(self, pool: Pool, n_best: tf.Tensor) -> Tensors:
        """Texts and scores `[B, MAX_BEAM_SIZE]`, in which the last of the `count` distinct ones repeats."""
        texts = one_line(self._target.tokenizer.decode(pool.tokens))
        ranks = tf.range(tf.shape(texts)[1])
        repeats = tf.equal(texts[:, :, None], texts[:, None, :]) & (ranks[:, None] > ranks[None, :])
        kept = (pool.scores > IMPOSSIBLE / 2) & ~tf.reduce_any(repeats, axis=2)
        count = tf.clip_by_value(tf.reduce_sum(tf.cast(kept, "int32"), axis=1), 1, n_best)
        order = tf.math.top_k(tf.where(kept, pool.scores, IMPOSSIBLE), tf.size(ranks)).indices
        order = tf.gather(order, tf.minimum(tf.range(MAX_BEAM_SIZE), count[:, None] - 1), batch_dims=1)
        return {
            "translations": tf.gather(texts, order, batch_dims=1),
            "scores": tf.gather(pool.scores, order, batch_dims=1),
            "count": count,
            "truncated": pool.cut[:, 0] | ~kept[:, 0],
        }
