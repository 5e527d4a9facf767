"""The one decoding graph, text in and text out. `Translator` calls it and the SavedModel holds it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_transformer.artifacts import Arrays
from keras_transformer.decoding.candidates import IMPOSSIBLE
from keras_transformer.engines.tensorflow import alignment
from keras_transformer.engines.tensorflow import text as paragraphs
from keras_transformer.engines.tensorflow.chunks import Tensors, in_chunks
from keras_transformer.engines.tensorflow.scorer import Scorer
from keras_transformer.engines.tensorflow.searcher import Searcher
from keras_transformer.engines.tensorflow.sides import Side
from keras_transformer.engines.tensorflow.stepper import Frozen, Stepper
from keras_transformer.engines.tensorflow.text import one_line
from keras_transformer.engines.tensorflow.tokenizer import in_graph, valid_utf8
from keras_transformer.inference import options as settings
from keras_transformer.inference.base import RunOptions
from keras_transformer.inference.options import (
    INPUT_TYPES,
    MAX_BEAM_SIZE,
    MAX_TEXT_BYTES,
    RANGES,
    SIGNATURES,
    UNSET,
)
from keras_transformer.store import Bundle

INPUTS = {**INPUT_TYPES, "align": "bool"}
_TEXT_BUDGET = 4 * MAX_TEXT_BYTES  # split and tokenised at a time
_LONG_SENTENCE = 256  # pieces; few models have been trained on longer ones

_ALWAYS = ("text", "beam_size", "length_penalty", "max_length", "n_best", "split")
# A group of inputs that a call leaves out is not traced, so it costs nothing, not even at start-up.
_OPTIONAL = (
    ("no_repeat_ngram", "target_prefix", "temperature", "top_k", "top_p", "seed"),
    ("glossary",),
    ("align",),
)


class TranslationGraph:
    def __init__(self, bundle: Bundle, frozen: Frozen | None = None) -> None:
        self._stepper = Stepper(bundle.model, frozen)
        self._model, self._settings = bundle.model, settings.SearchDefaults(**bundle.search)
        source = in_graph(bundle.tokenizer)
        target = source if bundle.target_tokenizer == bundle.tokenizer else in_graph(bundle.target_tokenizer)
        in_prefix = len(bundle.tokenizer.encode([bundle.prefix.rstrip()])[0])
        self.source = Side(source, bundle.model.config, settings.MAX_SOURCE_PIECES, bundle.prefix, in_prefix)
        self.target = Side(target, bundle.model.config, settings.MAX_OUTPUT_PIECES)
        self._searcher = Searcher(bundle, self._stepper, self.source, self.target)
        self._scorer = Scorer(bundle.model, self.source, self.target)
        self._long = min(_LONG_SENTENCE, self.source.limit)
        self._room = max(1, self._long - 1 - in_prefix)
        self._traced: dict[tuple[str, ...], Any] = {}
        self.signatures = {
            name: _signature(getattr(self, name), inputs) for name, inputs in SIGNATURES.items()
        }

    def run(self, signature: str, inputs: Arrays, options: RunOptions) -> Arrays:
        if signature == "beam_search":
            used = {name: rows for name, rows in inputs.items() if name == "text" or set(rows) - {-1, b""}}
            align = {"align": True} if options.align else {}
            found = self.search({**used, "n_best": options.n_best, **align})
        else:
            found = self.signatures[signature](inputs)
        return {name: value.numpy() for name, value in found.items()}

    def resources(self) -> list[Any]:
        """What a SavedModel must track. Keras's wrappers would not load in a TF1 session, as TF Serving's."""
        tokenizers = self.source.tokenizer, self.target.tokenizer
        return [*tokenizers, *self._stepper.variables, *(weight.value for weight in self._model.weights)]

    def serving_default(self, inputs: Tensors) -> Tensors:
        found = self.search(inputs)
        best = {"translation": found["translations"][:, 0], "score": found["scores"][:, 0]}
        return {**best, "truncated": found["truncated"]}

    def beam_search(self, inputs: Tensors) -> Tensors:
        return self.search({**inputs, "n_best": MAX_BEAM_SIZE, "align": True})

    def sample(self, inputs: Tensors) -> Tensors:
        temperature = tf.maximum(_clamp("temperature", inputs["temperature"], 1.0), 1e-4)  # 0 would be off
        return self.serving_default({**inputs, "temperature": temperature, "beam_size": 1})

    def score(self, inputs: Tensors) -> Tensors:
        texts, targets = inputs["text"], inputs["target"]
        sizes = tf.maximum(tf.strings.length(texts), tf.strings.length(targets))

        def run(rows: tf.Tensor) -> Tensors:
            return self._scorer.score(*(_bounded(tf.gather(side, rows)) for side in (texts, targets)))

        none = tf.zeros_like(sizes)
        blank = {"log_probability": tf.cast(none, "float32"), "length": none, "truncated": none > 0}
        found = in_chunks(run, blank, sizes >= 0, none, sizes, _TEXT_BUDGET, most_rows=1024)
        return {**found, "truncated": found["truncated"] | (sizes > MAX_TEXT_BYTES)}

    def search(self, inputs: dict[str, Any]) -> Tensors:
        """`inputs` holds `text` and any others of `INPUTS`, each as one value or one a row."""
        names = _ALWAYS + tuple(name for group in _OPTIONAL if inputs.keys() & set(group) for name in group)
        if names not in self._traced:
            specs = {name: tf.TensorSpec([None], INPUTS[name]) for name in names}
            self._traced[names] = tf.function(self._search_rows, input_signature=[specs], autograph=False)
        given = {**{name: UNSET[INPUTS[name]] for name in names}, "split": True, **inputs}
        rows = tf.shape(inputs["text"])
        return self._traced[names]({name: tf.broadcast_to(given[name], rows) for name in names})

    def best_pieces(self, texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The ids of each whole text's translation, with the stored settings, and whether it was cut."""
        stored = {**dataclasses.asdict(self._settings), "max_length": 0, "n_best": 1}
        asked = {
            name: tf.fill(tf.shape(texts), tf.cast(value, INPUTS[name])) for name, value in stored.items()
        }
        found = self._searcher.search(texts, self.source.encode(texts), asked, None)
        return found["tokens"], found["truncated"]

    def _search_rows(self, inputs: Tensors) -> Tensors:
        defaults = {**dataclasses.asdict(self._settings), "n_best": 1, "max_length": 1, "top_p": 1}
        asked = {
            name: _clamp(name, values, defaults.get(name, 0)) if name in RANGES else values
            for name, values in inputs.items()
        }
        asked["max_length"] = tf.where(inputs["max_length"] < 0, 0, asked["max_length"])
        sizes = {
            name: tf.strings.length(values) for name, values in inputs.items() if values.dtype == tf.string
        }

        def run(rows: tf.Tensor) -> Tensors:
            own = {name: tf.gather(values, rows) for name, values in asked.items()}
            return self._paragraphs({**own, **{name: _bounded(own[name]) for name in sizes}})

        batch = tf.size(inputs["text"])
        blank = {
            "translations": tf.fill([batch, MAX_BEAM_SIZE], ""),
            "scores": tf.zeros([batch, MAX_BEAM_SIZE]),
            "count": tf.ones([batch], "int32"),
            "truncated": tf.zeros([batch], "bool"),
            "words": tf.fill([batch], ""),
        }
        size = tf.reduce_max(list(sizes.values()), axis=0)
        found = in_chunks(
            run, blank, sizes["text"] > 0, tf.zeros_like(size), size, _TEXT_BUDGET, most_rows=1024
        )
        real = tf.range(MAX_BEAM_SIZE) < found["count"][:, None]
        return {
            "translations": tf.where(real, found["translations"], ""),
            "scores": tf.where(real, found["scores"], IMPOSSIBLE),
            "count": found["count"],
            "truncated": found["truncated"] | (size > MAX_TEXT_BYTES),
            **(alignment.as_tensors(found["words"], settings.MAX_ALIGNED_WORDS) if "align" in inputs else {}),
        }

    def _paragraphs(self, asked: Tensors) -> Tensors:
        """Split, translate, rejoin. Alternative k joins each sentence's k-th, and its score is their mean."""
        count = tf.size(asked["text"])
        split = asked["split"] & self._settings.split & tf.not_equal(one_line(asked["text"]), "")
        split &= tf.equal(asked.get("target_prefix", ""), "")  # a prefix belongs to the text as a whole
        sentences = paragraphs.split(asked["text"], split, self._too_long, self._room)
        texts, rows = sentences.values, tf.cast(sentences.value_rowids(), "int32")
        source = self.source.encode(texts)
        own = {
            name: tf.gather(values, rows)
            for name, values in asked.items()
            if name not in ("text", "glossary")
        }
        terms = self._searcher.find_terms(texts, rows, asked["glossary"]) if "glossary" in asked else None
        found = self._searcher.search(texts, source, own, terms)
        parts = paragraphs.with_gaps(sentences, found["translations"], split)

        def offsets(strings: tf.Tensor) -> tf.Tensor:
            before = tf.cumsum(tf.strings.length(strings, "UTF8_CHAR"), exclusive=True)
            return before - tf.gather(before, tf.gather(sentences.row_starts(), rows))

        described, pair = tf.fill(tf.shape(texts), ""), (texts, parts[:, 0])
        if "align" in asked:
            described = self._scorer.describe(
                source, found["tokens"], pair, (offsets(pair[0]), offsets(pair[1]))
            )
        spoken = tf.math.unsorted_segment_sum(tf.cast(source.lengths > 0, "float32"), rows, count)
        return {
            "translations": tf.strings.unsorted_segment_join(parts, rows, count),
            "scores": tf.math.unsorted_segment_sum(found["scores"], rows, count)
            / tf.maximum(spoken, 1)[:, None],
            "count": tf.math.unsorted_segment_max(found["count"], rows, count),
            "truncated": tf.math.unsorted_segment_max(tf.cast(found["truncated"], "int32"), rows, count) > 0,
            "words": tf.strings.unsorted_segment_join(described, rows, count),
        }

    def _too_long(self, texts: tf.Tensor) -> tf.Tensor:
        return self.source.encode(texts).ids.row_lengths() > self._long


def _signature(method: Callable[[Tensors], Tensors], names: tuple[str, ...]) -> Any:
    """TF Serving does not check shapes, so an input may come with any rank and any number of values."""

    def signature(inputs: Tensors) -> Tensors:
        rows = tf.size(inputs["text"])

        def one_per_row(values: tf.Tensor) -> tf.Tensor:
            filler = tf.fill([rows], tf.constant(UNSET[values.dtype.name], values.dtype))
            return tf.concat([tf.reshape(values, [-1]), filler], axis=0)[:rows]

        return method({name: one_per_row(values) for name, values in inputs.items()})

    specs = {name: tf.TensorSpec([None], INPUTS[name], name=name) for name in names}
    return tf.function(signature, input_signature=[specs], autograph=False)


def _bounded(texts: tf.Tensor) -> tf.Tensor:
    return valid_utf8(tf.strings.substr(texts, 0, MAX_TEXT_BYTES))


def _clamp(name: str, values: tf.Tensor, default: Any) -> tf.Tensor:
    """A negative number, or NaN, means the default."""
    return tf.clip_by_value(tf.where(values >= 0, values, tf.cast(default, values.dtype)), *RANGES[name])
