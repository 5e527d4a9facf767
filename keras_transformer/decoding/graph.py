"""The one decoding graph, text in and text out. `Translator` calls it and the SavedModel holds it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_transformer.decoding.beam_search import IMPOSSIBLE, Options, Pool, Scores, beam_search
from keras_transformer.decoding.chunks import Tensors, in_chunks
from keras_transformer.decoding.rules import Rules
from keras_transformer.decoding.settings import (
    EXTRA_LENGTH,
    MAX_BEAM_SIZE,
    MAX_OUTPUT_PIECES,
    MAX_SOURCE_PIECES,
    RANGES,
    SearchSettings,
)
from keras_transformer.layers.decoder import Cache
from keras_transformer.store import Bundle
from keras_transformer.text.graph_tokenizer import GraphTokenizer, in_graph, valid_utf8

SIGNATURES = {
    "serving_default": {"text": "string"},
    "beam_search": {
        "text": "string",
        "beam_size": "int32",
        "max_length": "int32",
        "length_penalty": "float32",
    },
    "score": {"text": "string", "target": "string"},
}

_MAX_TEXT_BYTES = 32_768  # more than the longest input that is not cut anyway
_SEARCH_BUDGET = (
    32_768  # cached positions in a chunk: 800 MB for the base model if all rows reach their limit
)
_SCORE_BUDGET = 2_048  # positions in a chunk, each with a full row of logits

_LINE_BREAKS = r"[\n\r\v\f\x{85}\x{2028}\x{2029}]+"
_OUTER_SPACE = r"^[\s\p{Z}\x{FEFF}]+|[\s\p{Z}]+$"


class TranslationGraph:
    def __init__(self, bundle: Bundle) -> None:
        self._model, self._config = bundle.model, bundle.model.config
        self._settings = SearchSettings(**bundle.search)
        self._prefix = bundle.prefix
        self._rules = Rules(bundle.target_tokenizer, self._config.output_size, self._config.eos_id)
        self._source = in_graph(bundle.tokenizer)
        shared = bundle.target_tokenizer == bundle.tokenizer
        self._target = self._source if shared else in_graph(bundle.target_tokenizer)
        room = (self._config.position_limit or MAX_OUTPUT_PIECES + 1) - 1  # a mark takes one position
        self._source_limit, self._target_limit = min(MAX_SOURCE_PIECES, room), min(MAX_OUTPUT_PIECES, room)

        search_inputs = {**SIGNATURES["beam_search"], "n_best": "int32"}
        self._search_function = _function(self._search, search_inputs)  # traced once for both signatures
        self.signatures = {
            name: _function(getattr(self, name), inputs) for name, inputs in SIGNATURES.items()
        }

    def resources(self) -> list[Any]:
        """What a SavedModel must track. Keras's wrappers would not load in a TF1 session, as TF Serving's."""
        return [self._source, self._target, *(weight.value for weight in self._model.weights)]

    def serving_default(self, text: tf.Tensor) -> Tensors:
        text = tf.reshape(text, [-1])
        unset = tf.fill(tf.shape(text), -1)
        found = self._search_function(text, unset, unset, tf.cast(unset, "float32"), -unset)
        return {
            "translation": found["translations"][:, 0],
            "score": found["scores"][:, 0],
            "truncated": found["truncated"],
        }

    def beam_search(
        self, text: tf.Tensor, beam_size: tf.Tensor, max_length: tf.Tensor, length_penalty: tf.Tensor
    ) -> Tensors:
        text = tf.reshape(text, [-1])
        options = [_one_per_row(option, text, -1) for option in (beam_size, max_length, length_penalty)]
        return self._search_function(text, *options, tf.fill(tf.shape(text), MAX_BEAM_SIZE))

    def score(self, text: tf.Tensor, target: tf.Tensor) -> Tensors:
        text = tf.reshape(text, [-1])
        source, source_lengths, source_cut = self._encode(
            self._source, text, self._source_limit, self._prefix
        )
        target, lengths, cut = self._encode(
            self._target, _one_per_row(target, text, ""), self._target_limit, ""
        )

        def run(rows: tf.Tensor) -> Tensors:
            wanted = self._padded(target, rows)
            start = tf.fill([tf.size(rows), 1], self._config.bos_id)
            shifted = tf.concat([start, wanted[:, :-1]], axis=1)
            logits = self._model((self._padded(source, rows), shifted), training=False)
            log_probs = tf.gather(tf.nn.log_softmax(tf.cast(logits, "float32")), wanted, batch_dims=2)
            real = tf.not_equal(wanted, self._config.pad_id)
            return {"log_probability": tf.reduce_sum(tf.where(real, log_probs, 0.0), axis=1)}

        sizes = tf.maximum(source_lengths, lengths) + 1
        defaults = {"log_probability": tf.zeros(tf.shape(text))}
        found = in_chunks(run, defaults, sizes > 0, tf.zeros_like(sizes), sizes, _SCORE_BUDGET)
        return {**found, "length": lengths + 1, "truncated": source_cut | cut}

    def _search(
        self,
        text: tf.Tensor,
        beam_size: tf.Tensor,
        max_length: tf.Tensor,
        length_penalty: tf.Tensor,
        n_best: tf.Tensor,
    ) -> Tensors:
        source, lengths, cut = self._encode(self._source, text, self._source_limit, self._prefix)
        beam_size = _clamp("beam_size", beam_size, self._settings.beam_size)
        options = Options(
            limit=tf.minimum(_clamp("max_length", max_length, lengths + EXTRA_LENGTH), self._target_limit),
            alpha=_clamp("length_penalty", length_penalty, float(self._settings.length_penalty)),
            n_best=tf.minimum(n_best, beam_size),
        )

        def run(rows: tf.Tensor) -> Tensors:
            own = tf.nest.map_structure(lambda option: tf.gather(option, rows), options)
            cache = self._model._start(self._padded(source, rows))
            memory = cache.memory, cache.memory_mask, own.limit
            pool = beam_search(self._step, cache.past, memory, beam_size[rows[0]], own, self._config.eos_id)
            return self._read_out(pool)

        batch = tf.size(text)
        blank = {
            "translations": tf.fill([batch, MAX_BEAM_SIZE], ""),
            "scores": tf.tile([[0.0] + [IMPOSSIBLE] * (MAX_BEAM_SIZE - 1)], [batch, 1]),
            "count": tf.ones([batch], "int32"),
            "truncated": tf.zeros([batch], "bool"),
        }
        sizes = beam_size * tf.maximum(options.limit, lengths)
        found = in_chunks(run, blank, lengths > 0, beam_size, sizes, _SEARCH_BUDGET)
        return {**found, "truncated": found["truncated"] | cut}

    def _step(self, tokens: tf.Tensor, past: Any, state: Any) -> tuple[Scores, Any]:
        memory, memory_mask, limits = state
        newest = tf.pad(tokens[:, -1:], [[0, 0], [1, 0]], constant_values=self._config.bos_id)[:, -1]
        logits, cache = self._model._step(newest, Cache(past, memory, memory_mask))
        return self._rules.apply(tf.cast(logits, "float32"), tokens, limits), cache.past

    def _encode(
        self, tokenizer: GraphTokenizer, text: tf.Tensor, limit: int, prefix: str
    ) -> tuple[tf.RaggedTensor, tf.Tensor, tf.Tensor]:
        """Each text's ids, at most `limit` of them; their number, 0 if it is blank; whether it was cut."""
        kept = _one_line(valid_utf8(tf.strings.substr(text, 0, _MAX_TEXT_BYTES)))
        if prefix:
            kept = tf.where(tf.strings.length(kept) > 0, tf.strings.join([prefix, kept]), "")
        ids = tokenizer.encode(kept).with_row_splits_dtype("int32")
        cut = (ids.row_lengths() > limit) | (tf.strings.length(text) > _MAX_TEXT_BYTES)
        return ids[:, :limit], tf.minimum(ids.row_lengths(), limit), cut

    def _padded(self, ids: tf.RaggedTensor, rows: tf.Tensor) -> tf.Tensor:
        """Those rows as the model takes them: pieces, the end mark, padding."""
        starts = tf.gather(ids.row_starts(), rows)[:, None]
        lengths = tf.gather(ids.row_lengths(), rows)[:, None]
        columns = tf.range(tf.reduce_max(lengths) + 1)[None]
        marks = tf.size(ids.values) + tf.cast(columns > lengths, "int32")
        values = tf.concat([ids.values, [self._config.eos_id, self._config.pad_id]], axis=0)
        return tf.gather(values, tf.where(columns < lengths, starts + columns, marks))

    def _read_out(self, pool: Pool) -> Tensors:
        """Texts and scores `[B, MAX_BEAM_SIZE]`. Of equal texts in different pieces, the best one stays."""
        texts = _one_line(self._target.decode(pool.tokens))
        ranks = tf.range(tf.shape(texts)[1])
        repeats = tf.equal(texts[:, :, None], texts[:, None, :]) & (ranks[:, None] > ranks[None, :])
        kept = (pool.scores > IMPOSSIBLE / 2) & ~tf.reduce_any(repeats, axis=2)
        scores, order = tf.math.top_k(tf.where(kept, pool.scores, IMPOSSIBLE), tf.size(ranks))
        texts = tf.gather(tf.where(kept, texts, ""), order, batch_dims=1)
        padding = [[0, 0], [0, MAX_BEAM_SIZE - tf.size(ranks)]]
        return {
            "translations": tf.pad(texts, padding, constant_values=""),
            "scores": tf.pad(scores, padding, constant_values=IMPOSSIBLE),
            "count": tf.maximum(1, tf.reduce_sum(tf.cast(kept, "int32"), axis=1)),
            "truncated": pool.cut[:, 0] | ~kept[:, 0],
        }


def _function(method: Callable, inputs: dict[str, str]) -> Any:
    specs = [tf.TensorSpec([None], dtype, name=name) for name, dtype in inputs.items()]
    return tf.function(method, input_signature=specs, autograph=False)


def _one_per_row(values: tf.Tensor, text: tf.Tensor, unset: Any) -> tf.Tensor:
    """TF Serving does not check shapes, so an input may come with any rank and any number of values."""
    filler = tf.fill(tf.shape(text), tf.constant(unset, values.dtype))
    return tf.concat([tf.reshape(values, [-1]), filler], axis=0)[: tf.size(text)]


def _clamp(name: str, values: tf.Tensor, default: Any) -> tf.Tensor:
    """A negative number, or NaN, means the default."""
    return tf.clip_by_value(tf.where(values >= 0, values, default), *RANGES[name])


def _one_line(text: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_replace(tf.strings.regex_replace(text, _LINE_BREAKS, " "), _OUTER_SPACE, "")
