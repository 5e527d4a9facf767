"""The decoding graph, text in and text out. `Translator` runs it, and the SavedModel holds it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_transformer.artifacts import Arrays
from keras_transformer.engines.tensorflow.chunks import Table, in_chunks, take_rows
from keras_transformer.engines.tensorflow.directions import Tagged
from keras_transformer.engines.tensorflow.drafts import Drafter, is_lead
from keras_transformer.engines.tensorflow.parts import any_by, characters, following
from keras_transformer.engines.tensorflow.scorer import PairScores, Scorer, copied_words, no_words
from keras_transformer.engines.tensorflow.searcher import Ranked, RowOptions, Searcher
from keras_transformer.engines.tensorflow.step import DecoderStep, InferenceOptions
from keras_transformer.engines.tensorflow.text import (
    one_line,
    split_sentences,
    valid_utf8,
    with_gaps,
    with_signs,
)
from keras_transformer.engines.tensorflow.tokenizer import SourceEncoder, TextEncoder, in_graph
from keras_transformer.engines.tensorflow.wrapping import blank_margins, unwrapped, wrapped_like
from keras_transformer.inference.options import (
    IMPOSSIBLE,
    LEAST_TEMPERATURE,
    MAX_ALIGNED_WORDS,
    MAX_BEAM_SIZE,
    MAX_TEXT_BYTES,
    RANGES,
    SearchDefaults,
    target_limit,
    trusted_length,
)
from keras_transformer.inference.requests import RunOptions
from keras_transformer.inference.signatures import INPUT_TYPES, PROTECT_LINES, SIGNATURES, UNSET
from keras_transformer.models.store import Bundle

Tensors = dict[str, tf.Tensor]  # a signature's inputs or outputs

_TEXT_BUDGET = 4 * MAX_TEXT_BYTES  # This much text is split and tokenised at a time.
_TYPES = {**INPUT_TYPES, "protect": "bool", "direction": "int32"}


class Features(NamedTuple):
    """The optional parts of a search. One that is off is not traced, so it costs no time at all."""

    constraints: bool = False  # n-gram blocking, a target prefix, sampling
    glossary: bool = False  # A glossary may also turn protection on.
    align: bool = False


class TranslationGraph:
    """The signatures as `tf.function`s.

    Without `frozen`, it reads the model's weights as they are at each call.
    """

    def __init__(self, bundle: Bundle, frozen: InferenceOptions | None = None) -> None:
        self._model, self._defaults = bundle.model, SearchDefaults(**bundle.search)
        self._step = DecoderStep(bundle.model, frozen)
        info = self._info = bundle.info
        self.source = SourceEncoder(info)
        shared = info.target_tokenizer == info.tokenizer
        target = self.source.tokenizer if shared else in_graph(info.target_tokenizer)
        self.target = TextEncoder(target, info.config, target_limit(info))
        self._directions = self.source.directions
        self._searcher = Searcher(info, self._step, self.source, self.target)
        self._scorer = Scorer(bundle.model, self.source, self.target)
        self._drafter = Drafter(info, self.source, self.target, self._searcher, self._scorer)
        self._traced: dict[Features, Callable] = {}
        self.signatures = {
            name: _signature(getattr(self, name), inputs) for name, inputs in SIGNATURES.items()
        }

    def run(self, signature: str, inputs: Arrays, options: RunOptions) -> Arrays:
        if signature == "beam_search":  # That signature would trace and compute all features, wanted or not.
            constrained = np.any(inputs["no_repeat_ngram"] > 0) or any(inputs["target_prefix"])
            features = Features(bool(constrained), any(inputs["glossary"]), options.align)
            found = self._search({**inputs, "n_best": options.n_best}, features)
        else:
            found = self.signatures[signature](inputs)
        return {name: value.numpy() for name, value in found.items()}

    def resources(self) -> list[Any]:
        """What a SavedModel must track. Keras's wrappers would not load in a TF1 session, as TF Serving's."""
        tokenizers = self.source.tokenizer, self.target.tokenizer
        return [*tokenizers, *self._step.variables, *(weight.value for weight in self._model.weights)]

    def serving_default(self, inputs: Tensors) -> Tensors:
        return _best_only(self._search(inputs, Features()))

    def with_examples(self, inputs: Tensors) -> Tensors:
        return _best_only(self._search(inputs, Features()))

    def beam_search(self, inputs: Tensors) -> Tensors:
        features = Features(constraints=True, glossary=True, align=True)
        return self._search({**inputs, "n_best": MAX_BEAM_SIZE}, features)

    def sample(self, inputs: Tensors) -> Tensors:
        temperature = tf.maximum(_clamp("temperature", inputs["temperature"], 1.0), LEAST_TEMPERATURE)
        inputs = {**inputs, "temperature": temperature, "beam_size": 1}
        return _best_only(self._search(inputs, Features(constraints=True)))

    def score(self, inputs: Tensors) -> Tensors:
        pairs = inputs["text"], inputs["target"]
        sizes = tf.maximum(*map(tf.strings.length, pairs))

        def run(rows: tf.Tensor) -> PairScores:
            texts, targets = map(_bounded, take_rows(pairs, rows))
            texts, direction, _, refused = self._directions.read(texts)
            found = self._scorer.score(texts, targets, direction)
            total = tf.where(refused, IMPOSSIBLE, found.log_probability)
            return PairScores(total, found.length, found.truncated | refused)

        zeros = tf.zeros_like(sizes)
        blank = PairScores(tf.cast(zeros, "float32"), zeros, tf.cast(zeros, "bool"))
        found = in_chunks(run, blank, sizes, _TEXT_BUDGET, wanted=sizes >= 0, most_rows=1024)
        return found._replace(truncated=found.truncated | (sizes > MAX_TEXT_BYTES))._asdict()

    @tf.function(input_signature=[tf.TensorSpec([1], "string"), tf.TensorSpec([1], "int32")], autograph=False)
    def best_pieces(self, texts: tf.Tensor, direction: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The ids of one whole text's translation, with the stored settings, and whether it was cut."""
        options = self._within_range(_row_options({"text": texts, "direction": direction}))
        found = self._searcher.search(options, self.source.prompted(texts, direction), False, None)
        return found.best_ids, found.ranked.truncated | found.lost

    def _search(self, inputs: dict[str, Any], features: Features) -> Tensors:
        """The outputs of the `beam_search` signature. Inputs that are left out take their defaults."""
        if features not in self._traced:
            specs = RowOptions(*(tf.TensorSpec([None], _TYPES[name]) for name in RowOptions._fields))
            self._traced[features] = tf.function(
                lambda options: self._search_rows(options, features), input_signature=[specs], autograph=False
            )
        return self._traced[features](_row_options(inputs))

    def _search_rows(self, options: RowOptions, features: Features) -> Tensors:
        options, batch = self._within_range(options), tf.size(options.text)
        strings = ("text", "target_prefix", "glossary")
        sizes = tf.reduce_max([tf.strings.length(getattr(options, name)) for name in strings], axis=0)

        def run(rows: tf.Tensor) -> _Paragraphs:
            own = take_rows(options, rows)
            own = own._replace(**{name: _bounded(getattr(own, name)) for name in strings})
            tagged = self._directions.read(own.text)
            own = self._with_defaults(own._replace(text=tagged.text, direction=tagged.direction))
            found = self._translate_paragraphs(own, features)
            return found.after_tags(tagged) if self._directions.several else found

        blank, wanted = _Paragraphs(Ranked.blank(batch), no_words()), tf.not_equal(options.text, "")
        found, words = in_chunks(run, blank, sizes, _TEXT_BUDGET, wanted=wanted, most_rows=1024)
        real = tf.range(MAX_BEAM_SIZE) < found.count[:, None]
        outputs = {
            "translations": tf.where(real, found.translations, ""),
            "scores": tf.where(real, found.scores, IMPOSSIBLE),
            "count": found.count,
            "truncated": found.truncated | (sizes > MAX_TEXT_BYTES),
        }
        if features.align:
            rows, values = words.by_row()
            ragged = tf.RaggedTensor.from_value_rowids(values, rows, batch, validate=False)
            padded = ragged[:, :MAX_ALIGNED_WORDS].to_tensor(-1.0)
            outputs.update(alignments=tf.cast(padded[:, :, :4], "int32"), confidences=padded[:, :, 4])
        return outputs

    def _within_range(self, options: RowOptions) -> RowOptions:
        """Clamp each number, and replace a negative one by its default."""
        defaults = {**vars(self._defaults), "top_p": 1}
        clamped = {name: _clamp(name, getattr(options, name), defaults.get(name, 0)) for name in RANGES}
        clamped["max_length"] = tf.where(options.max_length < 0, 0, clamped["max_length"])
        return options._replace(**clamped)

    def _with_defaults(self, options: RowOptions) -> RowOptions:
        """Settle `split` and `protect`. A target prefix belongs to the text as a whole."""
        split = options.split & self._defaults.split & tf.equal(options.target_prefix, "")
        split &= tf.not_equal(one_line(options.text), "")
        protects = self._directions.of_target(options.direction, self._defaults.protects)
        on, off = (
            tf.strings.regex_full_match(options.glossary, f"(?s)(?:.*\n)?{PROTECT_LINES[asked]}(?:\n.*)?")
            for asked in (True, False)
        )
        return options._replace(split=split, protect=(on | protects) & ~off)

    def _translate_paragraphs(self, options: RowOptions, features: Features) -> "_Paragraphs":
        """Split, translate, rejoin. Alternative k joins each sentence's k-th, and its score is their mean."""
        count = tf.size(options.text)
        languages = self._directions.sources, self._directions.source(options.direction)
        sentences = split_sentences(options.text, options.split, self._is_too_long, *languages)
        texts, rows, protected, (found, ids, lost) = self._drafter.draft(
            sentences, options, features.glossary, features.constraints
        )
        split, direction = tf.gather(options.split, rows), tf.gather(options.direction, rows)
        # Signs and line breaks come back only where the text is split.
        if_split, drafts = tf.where(split, texts, ""), found.translations
        copies = one_line(tf.where(split, unwrapped(texts), texts))
        parts = tf.where(
            protected.copied[:, None], copies[:, None], protected.restore(with_signs(if_split, drafts))
        )
        parts = with_gaps(
            texts, wrapped_like(if_split, parts), split, tf.not_equal(rows, following(rows, -1))
        )
        parts = tf.where(is_lead(texts, split)[:, None], texts[:, None], parts)
        source = self.source.prompted(protected.text, direction)

        def offsets(strings: tf.Tensor) -> tf.Tensor:
            """Where each sentence starts in its paragraph, in characters."""
            before = tf.cumsum(characters(strings), exclusive=True)
            return before - tf.gather(tf.math.unsorted_segment_min(before, rows, count), rows)

        words = no_words()
        if features.align:
            pair = tuple(tf.where(split, blank_margins(side), side) for side in (texts, parts[:, 0]))
            starts = offsets(texts), offsets(pair[1])
            outlines = protected.outline, protected.restore(drafts[:, :1], outline=True)[:, 0]
            tables = (
                self._scorer.describe_words(source, direction, ids, protected.text, pair, outlines, starts),
                copied_words(protected.copied, pair, starts),
            )
            words = Table(*(tf.concat(columns, axis=0) for columns in zip(*tables, strict=True))).by_row()
            words = words._replace(rows=tf.gather(rows, words.rows))
        not_blank = tf.math.unsorted_segment_sum(tf.cast(source.lengths > 0, "float32"), rows, count)
        joined = Ranked(
            tf.strings.unsorted_segment_join(parts, rows, count),
            tf.math.unsorted_segment_sum(found.scores, rows, count) / tf.maximum(not_blank, 1)[:, None],
            tf.math.unsorted_segment_max(found.count, rows, count),
            any_by(found.truncated | lost, rows, count),
        )
        return _Paragraphs(joined, words)

    def _is_too_long(self, sentences: tf.Tensor) -> tf.Tensor:
        return self.source.encode(unwrapped(sentences)).ids.row_lengths() > trusted_length(self._info)


class _Paragraphs(NamedTuple):
    """The result for some of a request's rows."""

    ranked: Ranked
    words: Table

    def after_tags(self, tagged: Tagged) -> "_Paragraphs":
        """Places in the source count the tag, and a row whose direction is refused has no result."""
        ranked, words = self
        scores = tf.where(tagged.refused[:, None], IMPOSSIBLE, ranked.scores)
        shifts = tf.cast(tf.gather(tagged.start, words.rows), "float32")[:, None] * [0, 0, 1, 1, 0]
        return _Paragraphs(
            ranked._replace(scores=scores, truncated=ranked.truncated | tagged.refused),
            words._replace(values=words.values + shifts),
        )


def _signature(method: Callable[[Tensors], Tensors], names: tuple[str, ...]) -> Any:
    """TF Serving does not check shapes, so an input may come with any rank and any number of values.

    A server batches several clients' rows, so no input may fail the batch. One of the wrong rank is
    flattened, and one with too few values is unset for the remaining rows.
    """

    def signature(inputs: Tensors) -> Tensors:
        rows = tf.size(inputs["text"])

        def one_per_row(values: tf.Tensor) -> tf.Tensor:
            filler = tf.fill([rows], tf.constant(UNSET[values.dtype.name], values.dtype))
            return tf.concat([tf.reshape(values, [-1]), filler], axis=0)[:rows]

        return method({name: one_per_row(values) for name, values in inputs.items()})

    specs = {name: tf.TensorSpec([None], INPUT_TYPES[name], name=name) for name in names}
    return tf.function(signature, input_signature=[specs], autograph=False)


def _row_options(inputs: dict[str, Any]) -> RowOptions:
    """`inputs` holds `text`, and any other options as one value or one a row."""
    values = {**{name: UNSET[kind] for name, kind in _TYPES.items()}, "split": True, **inputs}
    return RowOptions(
        *(tf.broadcast_to(values[name], tf.shape(inputs["text"])) for name in RowOptions._fields)
    )


def _best_only(found: Tensors) -> Tensors:
    best = {"translation": found["translations"][:, 0], "score": found["scores"][:, 0]}
    return {**best, "truncated": found["truncated"]}


def _bounded(texts: tf.Tensor) -> tf.Tensor:
    return valid_utf8(tf.strings.substr(texts, 0, MAX_TEXT_BYTES))


def _clamp(name: str, values: tf.Tensor, default: Any) -> tf.Tensor:
    """A negative number, or NaN, means the default."""
    return tf.clip_by_value(tf.where(values >= 0, values, tf.cast(default, values.dtype)), *RANGES[name])
