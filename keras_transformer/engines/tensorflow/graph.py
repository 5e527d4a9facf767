"""The decoding graph, text in and text out. `Translator` runs it, and the SavedModel holds it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_transformer.artifacts import Arrays
from keras_transformer.engines.tensorflow.alignment import Aligner, copied_words, no_words
from keras_transformer.engines.tensorflow.chunks import Table, in_chunks, take_rows
from keras_transformer.engines.tensorflow.directions import Tagged
from keras_transformer.engines.tensorflow.drafts import Drafter, is_lead
from keras_transformer.engines.tensorflow.guidance import Examples, sentence_pairs
from keras_transformer.engines.tensorflow.network import KerasNetwork, StockNetwork, is_stock
from keras_transformer.engines.tensorflow.one_thread import on_one_thread
from keras_transformer.engines.tensorflow.parts import (
    Parts,
    any_by,
    characters,
    following,
    matches,
    replace,
    traced,
)
from keras_transformer.engines.tensorflow.scorer import PairScores, Scorer
from keras_transformer.engines.tensorflow.searcher import Found, RowOptions, Searcher
from keras_transformer.engines.tensorflow.stand_ins import Protected, Wanted
from keras_transformer.engines.tensorflow.text import one_line, split_sentences, with_gaps, with_signs
from keras_transformer.engines.tensorflow.tokenizer import SourceEncoder, TextEncoder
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
from keras_transformer.inference.signatures import EXAMPLE_LINE, INPUT_TYPES, PROTECT_LINES, SIGNATURES, UNSET
from keras_transformer.layers.graph_tokenizer import in_graph, valid_utf8
from keras_transformer.models.store import Bundle

Tensors = dict[str, tf.Tensor]  # a signature's inputs or outputs

_TEXT_BUDGET = 4 * MAX_TEXT_BYTES  # This much text is split and tokenised at a time.
_TYPES = {**INPUT_TYPES, "protect": "bool", "align": "bool", "direction": "int32"}


class TranslationGraph:
    """The signatures as `tf.function`s. They share one search, and read the model's weights at each call.

    With `only_on_gpu`, nothing is in the form that is quick on a CPU. An export's graph is `frozen`: it need
    not follow later changes of the weights.
    """

    def __init__(self, bundle: Bundle, only_on_gpu: bool = False, frozen: bool = False) -> None:
        model, self._defaults = bundle.model, SearchDefaults(**bundle.search)
        network = StockNetwork(model, frozen) if is_stock(model) and not only_on_gpu else KerasNetwork(model)
        self._variables = network.variables
        info = self._info = bundle.info
        self.source = SourceEncoder(info)
        shared = info.target_tokenizer == info.tokenizer
        target = self.source.tokenizer if shared else in_graph(info.target_tokenizer)
        self.target = TextEncoder(target, info.config, target_limit(info))
        self._directions = self.source.directions
        self._scorer = Scorer(network, self.source, self.target)
        self._searcher, self._aligner = Searcher(info, network, self._scorer), Aligner(self._scorer)
        self._drafter = Drafter(info, self._searcher, self._scorer, self._aligner)
        self._split, compiled = traced(self._split_sentences), traced if only_on_gpu else on_one_thread
        self._search, self.score = compiled(self._search_rows), compiled(self._score)
        self.best_pieces = compiled(self._best_pieces)
        self.signatures = {
            name: _signature(getattr(self, name), inputs) for name, inputs in SIGNATURES.items()
        }

    def run(self, signature: str, inputs: Arrays, options: RunOptions) -> Arrays:
        given = {name: tf.constant(value, INPUT_TYPES[name]) for name, value in inputs.items()}
        if signature == "beam_search":  # That signature gives all alternatives and words, wanted or not.
            found = self._search(_row_options(given, n_best=options.n_best, align=options.align))
            if not options.align:
                del found["alignments"], found["confidences"]
        else:
            found = getattr(self, signature)(given)
        return {name: value.numpy() for name, value in found.items()}

    def resources(self) -> list[Any]:
        """What a SavedModel must track. Keras's wrappers would not load in a TF1 session, as TF Serving's."""
        tokenizers = self.source.tokenizer, self.target.tokenizer
        return [*tokenizers, *self._variables.values()]

    def serving_default(self, inputs: Tensors) -> Tensors:
        return _best_only(self._search(_row_options(inputs)))

    with_examples = serving_default

    def beam_search(self, inputs: Tensors) -> Tensors:
        return self._search(_row_options(inputs, n_best=MAX_BEAM_SIZE, align=True))

    def sample(self, inputs: Tensors) -> Tensors:
        temperature = tf.maximum(_clamp("temperature", inputs["temperature"], 1.0), LEAST_TEMPERATURE)
        return _best_only(self._search(_row_options(inputs, temperature=temperature, beam_size=1)))

    def _score(self, inputs: Tensors) -> Tensors:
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

    def _best_pieces(self, texts: tf.Tensor, direction: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The ids of one whole text's translation, with the stored settings, and whether it was cut."""
        options = self._within_range(_row_options({"text": texts, "direction": direction}))
        found = self._searcher.search(
            options, Wanted.none(), Protected.plain(texts), (Examples.none(), direction)
        )
        return found.best_ids, found.truncated | found.lost

    def _search_rows(self, options: RowOptions) -> Tensors:
        """The outputs of the `beam_search` signature."""
        options, batch = self._within_range(options), tf.size(options.text)
        strings = ("text", "target_prefix", "glossary", "examples")
        sizes = tf.reduce_max([tf.strings.length(getattr(options, name)) for name in strings], axis=0)

        def run(rows: tf.Tensor) -> _Paragraphs:
            own = take_rows(options, rows)
            own = own._replace(**{name: _bounded(getattr(own, name)) for name in strings})
            tagged = self._directions.read(own.text)
            own = self._with_defaults(own._replace(text=tagged.text, direction=tagged.direction))
            found = self._translate_paragraphs(own)
            return found.after_tags(tagged) if self._directions.several else found

        blank, wanted = _Paragraphs(*Found.blank(options)[:4], no_words()), tf.not_equal(options.text, "")
        found = in_chunks(run, blank, sizes, _TEXT_BUDGET, wanted=wanted, most_rows=1024)
        ranks, words = tf.range(MAX_BEAM_SIZE), found.words
        real, columns = ranks < found.count[:, None], tf.minimum(ranks, tf.shape(found.scores)[1] - 1)
        outputs = {
            "translations": tf.where(real, tf.gather(found.translations, columns, axis=1), ""),
            "scores": tf.where(real, tf.gather(found.scores, columns, axis=1), IMPOSSIBLE),
            "count": found.count,
            "truncated": found.truncated | (sizes > MAX_TEXT_BYTES),
        }

        def by_row() -> tf.Tensor:
            rows, values = words.by_row()
            ragged = tf.RaggedTensor.from_value_rowids(values, rows, batch, validate=False)
            return ragged[:, :MAX_ALIGNED_WORDS].to_tensor(-1.0)

        numbers = tf.cond(tf.size(words.rows) > 0, by_row, lambda: tf.zeros([batch, 0, 5]))
        return outputs | {"alignments": tf.cast(numbers[:, :, :4], "int32"), "confidences": numbers[:, :, 4]}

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
            matches(options.glossary, f"(?s)(?:.*\n)?{PROTECT_LINES[asked]}(?:\n.*)?")
            for asked in (True, False)
        )
        return options._replace(split=split, protect=(on | protects) & ~off)

    def _translate_paragraphs(self, options: RowOptions) -> "_Paragraphs":
        """Split, translate, rejoin. Alternative k joins each sentence's k-th, and its score is their mean."""
        count = tf.size(options.text)
        sentences = self._split(options.text, options.split, options.direction, tf.constant(True))
        lines = options.examples + replace(options.glossary, rf"(?m)^(?:{EXAMPLE_LINE}(.*\n?)|.*\n?)", r"\1")
        examples = self._examples(lines, options)
        texts, rows, protected, found = self._drafter.draft(sentences, options, examples)
        split, direction = tf.gather(options.split, rows), tf.gather(options.direction, rows)
        # Signs and line breaks come back only where the text is split.
        if_split, drafts = tf.where(split, texts, ""), found.translations
        copies = one_line(tf.where(split, unwrapped(texts), texts))
        # An ellipsis that the source lacks comes from an example, and is written as it is there.
        has_sign = tf.gather(matches(lines, r"(?s)(?:.*\n)?[^\t\n]*\t[^\t\n]*….*"), rows)
        signs = tf.where(has_sign & split & ~matches(texts, r"(?s).*\.\.\..*"), "…" + texts, if_split)
        is_copy = protected.copied & tf.equal(protected.originals[:, 0], "")
        parts = tf.where(is_copy[:, None], copies[:, None], protected.restore(with_signs(signs, drafts)))
        parts = tf.where(protected.copied[:, None], with_signs(if_split, parts), parts)
        parts = with_gaps(
            texts, wrapped_like(if_split, parts), split, tf.not_equal(rows, following(rows, -1))
        )
        parts = tf.where(is_lead(texts, split)[:, None], texts[:, None], parts)
        source = self.source.prompted(protected.text, direction)

        def offsets(strings: tf.Tensor) -> tf.Tensor:
            """Where each sentence starts in its paragraph, in characters."""
            before = tf.cumsum(characters(strings), exclusive=True)
            return before - tf.gather(tf.math.unsorted_segment_min(before, rows, count), rows)

        def describe() -> Table:
            pair = tuple(tf.where(split, blank_margins(side), side) for side in (texts, parts[:, 0]))
            starts = offsets(texts), offsets(pair[1])
            outlines = protected.outline, protected.restore(drafts[:, :1], outline=True)[:, 0]
            tables = (
                self._aligner.describe_words(
                    protected.text, direction, found.best_ids, pair, outlines, starts
                ),
                copied_words(protected.copied, pair, starts),
            )
            words = Table(*(tf.concat(columns, axis=0) for columns in zip(*tables, strict=True))).by_row()
            return words._replace(rows=tf.gather(rows, words.rows))

        words = tf.cond(tf.reduce_any(options.align), describe, no_words)
        not_blank = tf.math.unsorted_segment_sum(tf.cast(source.lengths > 0, "float32"), rows, count)
        return _Paragraphs(
            tf.strings.unsorted_segment_join(parts, rows, count),
            tf.math.unsorted_segment_sum(found.scores, rows, count) / tf.maximum(not_blank, 1)[:, None],
            tf.math.unsorted_segment_max(found.count, rows, count),
            any_by(found.truncated | found.lost, rows, count),
            words,
        )

    def _split_sentences(
        self, texts: tf.Tensor, wanted: tf.Tensor, direction: tf.Tensor, halve: tf.Tensor
    ) -> Parts:
        """Without `halve`, no sentence is too long."""

        def is_too_long(sentences: tf.Tensor) -> tf.Tensor:
            lengths = self.source.encode(unwrapped(sentences)).ids.row_lengths()
            return halve & (lengths > trusted_length(self._info))

        return split_sentences(
            texts, wanted, is_too_long, self._directions.sources, self._directions.source(direction)
        )

    def _examples(self, lines: tf.Tensor, options: RowOptions) -> Examples:
        def split(texts: tf.Tensor, rows: tf.Tensor) -> Parts:
            return self._split(
                texts, *take_rows((options.split, options.direction), rows), tf.constant(False)
            )

        def read() -> Examples:
            return self._drafter.examples(*sentence_pairs(lines, split), options)

        return tf.cond(tf.reduce_any(matches(lines, r"(?s).*\t.*")), read, Examples.none)


class _Paragraphs(NamedTuple):
    """The result for some of a request's rows."""

    translations: tf.Tensor
    scores: tf.Tensor
    count: tf.Tensor
    truncated: tf.Tensor
    words: Table

    def after_tags(self, tagged: Tagged) -> "_Paragraphs":
        """Places in the source count the tag, and a row whose direction is refused has no result."""
        scores = tf.where(tagged.refused[:, None], IMPOSSIBLE, self.scores)
        shifts = tf.cast(tf.gather(tagged.start, self.words.rows), "float32")[:, None] * [0, 0, 1, 1, 0]
        words = self.words._replace(values=self.words.values + shifts)
        return self._replace(scores=scores, truncated=self.truncated | tagged.refused, words=words)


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


def _row_options(inputs: Tensors, **others: Any) -> RowOptions:
    """`inputs` holds `text`. Any other option has one value or one a row, or else takes its default."""
    values = {**{name: UNSET[kind] for name, kind in _TYPES.items()}, "split": True, **inputs, **others}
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
