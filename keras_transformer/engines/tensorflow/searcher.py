"""Sentences to their translations: the model, the search and each sentence's options, brought together."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_transformer.decoding import beam_search
from keras_transformer.decoding.beam_search import Beams, Finished, Selection
from keras_transformer.decoding.constraints import (
    Constraints,
    Prefix,
    Sampling,
    Strictness,
    TokenFilter,
    select_with_terms,
)
from keras_transformer.engines.tensorflow.chunks import in_chunks, take_rows
from keras_transformer.engines.tensorflow.guidance import Chosen, Examples, Guide
from keras_transformer.engines.tensorflow.parts import indices
from keras_transformer.engines.tensorflow.scorer import Scorer
from keras_transformer.engines.tensorflow.stand_ins import Protected, Wanted
from keras_transformer.engines.tensorflow.step import DecoderStep
from keras_transformer.engines.tensorflow.text import one_line
from keras_transformer.engines.tensorflow.tokenizer import Encoded, SourceEncoder, TextEncoder
from keras_transformer.hyperparameters import EXTRA_LENGTH
from keras_transformer.inference.options import (
    HORIZON,
    IMPOSSIBLE,
    MAX_BEAM_SIZE,
    MAX_TERM_PIECES,
    natural_length,
)
from keras_transformer.models.stored import ModelInfo
from keras_transformer.text.patterns import SPACE, UNSPACED
from keras_transformer.text.protection import (
    HAS_UNKNOWN,
    HAS_UNKNOWN_SIGN,
    UNKNOWN,
    small_letters,
    stand_in_ids,
    suffix_ids,
)
from keras_transformer.text.terms import FORCED

_BUDGET = 32_768  # The most cached positions in a chunk. For the base model they take 800 MB.
_PREFIXED_ROWS = 32  # The most rows with a prefix in a chunk, as each scans the whole vocabulary.
_GUIDED_ROWS = 32  # Likewise with examples, as each holds their states.


class RowOptions(NamedTuple):
    """A text and its options, as in the signatures. Each tensor has a value for every row."""

    text: tf.Tensor
    direction: tf.Tensor  # This is set once the text's tag has been read.
    beam_size: tf.Tensor
    n_best: tf.Tensor
    length_penalty: tf.Tensor
    max_length: tf.Tensor  # Once it is within range, 0 stands for the paper's limit.
    split: tf.Tensor
    protect: tf.Tensor
    glossary: tf.Tensor
    examples: tf.Tensor
    align: tf.Tensor
    no_repeat_ngram: tf.Tensor
    target_prefix: tf.Tensor
    temperature: tf.Tensor
    top_k: tf.Tensor
    top_p: tf.Tensor
    seed: tf.Tensor


class Ranked(NamedTuple):
    """Each row's alternatives, best first."""

    translations: tf.Tensor  # [B, MAX_BEAM_SIZE]. After the `count` distinct ones, the last repeats.
    scores: tf.Tensor  # [B, MAX_BEAM_SIZE]
    count: tf.Tensor
    truncated: tf.Tensor

    @classmethod
    def blank(cls, rows: tf.Tensor) -> "Ranked":
        shape = [rows, MAX_BEAM_SIZE]
        return cls(tf.fill(shape, ""), tf.zeros(shape), tf.ones([rows], "int32"), tf.zeros([rows], "bool"))


class Guidance(NamedTuple):
    """All texts' examples, and those that each sentence has taken."""

    examples: Examples
    chosen: Chosen


class _Typed(NamedTuple):
    """A target prefix. The user may have stopped typing inside a piece, so the last one is only a stem."""

    ids: tf.Tensor  # [sentences, pieces], padded with -1
    stem: tf.Tensor  # How the subword after those must begin. It is "" if there is no prefix.
    lost: tf.Tensor  # Whether it held what the model cannot write, and so was not kept whole.


class Found(NamedTuple):
    """The result of a search."""

    ranked: Ranked  # Its `truncated` is whether the best translation is incomplete.
    best_ids: tf.Tensor  # [sentences, longest limit], padded with the end mark
    lost: tf.Tensor  # Whether some of the input had to be left out.

    @classmethod
    def blank(cls, rows: tf.Tensor, width: tf.Tensor | int, eos_id: int) -> "Found":
        return cls(Ranked.blank(rows), tf.fill([rows, width], eos_id), tf.zeros([rows], "bool"))

    @staticmethod
    def of_one_width(one: "Found", other: "Found", eos_id: int) -> list["Found"]:
        widths = [tf.shape(each.best_ids)[1] for each in (one, other)]
        paddings = ([[0, 0], [0, tf.maximum(*widths) - width]] for width in widths)
        return [
            each._replace(best_ids=tf.pad(each.best_ids, padding, constant_values=eos_id))
            for each, padding in zip((one, other), paddings, strict=True)
        ]

    @staticmethod
    def where(wanted: tf.Tensor, one: "Found", other: "Found", eos_id: int) -> "Found":
        return tf.nest.map_structure(
            lambda a, b: tf.where(wanted if a.shape.rank == 1 else wanted[:, None], a, b),
            *Found.of_one_width(one, other, eos_id),
        )


class Searcher:
    """Turns each sentence's options into the arguments of `search`, and its result into texts."""

    def __init__(
        self, info: ModelInfo, step: DecoderStep, scorer: Scorer, source: SourceEncoder, target: TextEncoder
    ) -> None:
        self._step, self._scorer, self._source, self._target = step, scorer, source, target
        self._config, tokenizer = info.config, info.target_tokenizer
        self._has_letters = lambda language: bool(small_letters(tokenizer, language))
        size = self._config.output_size
        self._pieces = [*tokenizer.pieces, *[b""] * (size - tokenizer.vocab_size)]
        self._never_written = tokenizer.never_written(size)
        self._filter = TokenFilter(tokenizer.never_chosen(size), tokenizer.blank(size), self._config.eos_id)
        stand_ins = stand_in_ids(tokenizer)
        longest = max(1, *map(len, stand_ins))
        self._stand_in_ids = np.array([ids + [-1] * (longest - len(ids)) for ids in stand_ins], "int32")
        endings = np.array([[-1] * (longest - len(ids)) + ids for ids in stand_ins if ids], "int32")
        is_suffix = np.isin(np.arange(size), suffix_ids(tokenizer))
        self._strictness = Strictness(tokenizer.unknown_id, endings.reshape(-1, longest), is_suffix)

    def search_protected(
        self,
        options: RowOptions,
        source: Encoded,
        constrained: bool,
        terms: tf.Tensor,
        protected: Protected,
        guidance: Guidance | None,
        wanted: tf.Tensor,
    ) -> Found:
        """Search the `wanted` sentences, and again, strictly, where the best translation is faulty.

        The two are passes of one loop, so that the graph holds the search only once.
        """

        has_letters = self._source.directions.of_target(options.direction, self._has_letters)[:, None]

        def faulty(ranked: Ranked) -> tf.Tensor:
            has = partial(tf.strings.regex_full_match, ranked.translations)
            lost = tf.where(has_letters, has(HAS_UNKNOWN_SIGN), has(HAS_UNKNOWN))
            return (lost & options.protect[:, None]) | protected.lacks_stand_ins(ranked.translations)

        def one_pass(strict: tf.Tensor, wanted: tf.Tensor, found: Found) -> tuple:
            own_terms = tf.cond(strict, lambda: self._with_stand_ins(terms, protected), lambda: terms)
            own = options._replace(temperature=tf.where(strict, 0.0, options.temperature))
            new = self.search(own, source, constrained, own_terms, guidance, wanted, strict)
            is_faulty = faulty(new.ranked)
            ranked = _only(new.ranked, ~is_faulty | tf.equal(tf.range(MAX_BEAM_SIZE), 0))
            merged = Found.where(wanted, new._replace(ranked=ranked), found, eos_id)
            return tf.constant(True), wanted & is_faulty[:, 0] & ~strict, merged

        count, eos_id = tf.size(options.text), self._config.eos_id
        state = tf.constant(False), wanted & (source.lengths > 0), Found.blank(count, 0, eos_id)
        shapes = tf.nest.map_structure(lambda x: tf.TensorShape([None] * x.shape.rank), state)
        found = tf.while_loop(lambda _, wanted, __: tf.reduce_any(wanted), one_pass, state, shapes)[-1]
        return found._replace(lost=found.lost | protected.crowded)

    def _with_stand_ins(self, terms: tf.Tensor, protected: Protected) -> tf.Tensor:
        stand_ins = tf.where(tf.not_equal(protected.originals, "")[:, :, None], self._stand_in_ids, -1)
        longest = tf.maximum(tf.shape(terms)[2], self._stand_in_ids.shape[1])
        both = [
            tf.pad(ids, [[0, 0], [0, 0], [0, longest - tf.shape(ids)[2]]], constant_values=-1)
            for ids in (terms, stand_ins)
        ]
        return tf.concat(both, axis=1)

    def search(
        self,
        options: RowOptions,
        source: Encoded,
        constrained: bool,
        terms: tf.Tensor | None,
        guidance: Guidance | None = None,
        wanted: tf.Tensor | None = None,
        strict: tf.Tensor | None = None,
    ) -> Found:
        """`options` are each sentence's, within range. Their constraints count only if `constrained`.

        `terms` `[sentences, terms, pieces]`, padded with -1, are what each translation must hold.
        Only the `wanted` sentences are searched, by default all that are not blank. `strict` is one flag.
        """
        beam_size, limit, cut = options.beam_size, source.lengths + EXTRA_LENGTH, source.cut
        groups, least_size, penalty_length_cap = beam_size, 0, tf.fill(tf.shape(limit), self._target.limit)
        typed = self._encode_prefixes(options.target_prefix) if constrained else None
        if typed is not None:
            limit, cut = limit + tf.reduce_sum(tf.cast(typed.ids >= 0, "int32"), axis=1), cut | typed.lost
            least_size = tf.where(tf.equal(typed.stem, ""), 0, _BUDGET // _PREFIXED_ROWS)
        if terms is not None:
            pieces = tf.reduce_sum(tf.cast(terms >= 0, "int32"), axis=[1, 2])
            limit += pieces
            natural = natural_length(source.lengths - self._source.prompt_lengths(options.direction), pieces)
            penalty_length_cap = tf.where(pieces > 0, natural, penalty_length_cap)
            # Each degree of progress through the terms needs its share of the beam, so take the widest.
            beam_size = tf.where(pieces > 0, MAX_BEAM_SIZE, beam_size)
            groups = tf.where(pieces > 0, 0, groups)
        if guidance:
            is_guided = guidance.chosen.places[:, 0] >= 0
            groups = 2 * groups + tf.cast(is_guided, "int32")
            least_size = tf.where(is_guided, _BUDGET // _GUIDED_ROWS, least_size)
        limit = tf.minimum(tf.where(options.max_length > 0, options.max_length, limit), self._target.limit)
        options = options._replace(max_length=limit, n_best=tf.minimum(options.n_best, options.beam_size))
        longest, eos_id = tf.reduce_max(limit), self._config.eos_id

        def run(rows: tf.Tensor) -> Found:
            own = take_rows(options, rows)
            constraints = None if typed is None else self._constraints(own, take_rows(typed, rows))
            own_terms = None if terms is None else _without_padding(tf.gather(terms, rows))
            select: Any = partial(self._select, own.max_length, constraints, own_terms, strict)
            if guidance:
                select = partial(_select_with_votes, select, self._guide(guidance, rows, own.direction))
            cache = self._step.new_cache(self._source.padded(source, rows))
            *earlier, start_ids = tf.unstack(self._source.decoder_starts(own.direction), axis=1)
            for ids in earlier:
                _, cache = self._step(ids[:, None], cache)
            finished = beam_search.search(
                self._step.with_states if guidance else self._step,
                cache,
                start_ids,
                eos_id=eos_id,
                beam_size=beam_size[rows[0]],
                max_length=own.max_length,
                alpha=own.length_penalty,
                n_best=own.n_best,
                penalty_length_cap=tf.gather(penalty_length_cap, rows),
                horizon=HORIZON,
                select=select,
            )
            padding = [[0, 0], [0, longest - tf.shape(finished.ids)[2]]]
            best_ids = tf.pad(finished.ids[:, 0], padding, constant_values=eos_id)
            return Found(self._as_texts(finished, own), best_ids, tf.zeros_like(rows, "bool"))

        blank = Found.blank(tf.size(limit), longest, eos_id)
        sizes = tf.maximum(beam_size * tf.maximum(limit, source.lengths), least_size)
        wanted = source.lengths > 0 if wanted is None else wanted
        return in_chunks(run, blank, sizes, _BUDGET, wanted=wanted, groups=groups)._replace(lost=cut)

    def _guide(self, guidance: Guidance, rows: tf.Tensor, direction: tf.Tensor) -> Guide:
        """Read the examples of a chunk's sentences. All of those have some, or none has."""
        places, bases = take_rows(guidance.chosen, rows)

        def read() -> Guide:
            flat, each = tf.reshape(places, [-1]), tf.shape(places)[1]
            sides = take_rows(guidance.examples[:2], tf.maximum(flat, 0))
            sources, targets = (tf.where(flat[:, None] >= 0, ids, -1) for ids in sides)
            own_direction = tf.gather(direction, tf.range(tf.size(flat)) // each)
            ids, log_probs, states = self._scorer.entries(sources, targets, own_direction)
            return Guide.of(ids, log_probs, states, bases)

        return tf.cond(places[0, 0] >= 0, read, Guide.none)

    def _select(
        self,
        max_length: tf.Tensor,
        constraints: Constraints | None,
        terms: tf.Tensor | None,
        strict: tf.Tensor | None,
        beams: Beams,
        log_probs: tf.Tensor,
    ) -> Selection:
        candidates = allowed = self._filter.apply(beams, log_probs, max_length)
        if constraints is not None:
            candidates = tf.cond(
                constraints.any_in_use(), lambda: constraints.apply(beams, allowed), lambda: allowed
            )
        shape = tf.shape(beams.log_probs)
        endings = beams.log_probs + tf.reshape(candidates.end_log_probs, shape)

        def plain(log_probs: tf.Tensor) -> Selection:
            return beam_search.most_likely(*beam_search.likeliest_children(beams, log_probs), endings)

        def with_terms(log_probs: tf.Tensor) -> Selection:
            children = beam_search.likeliest_children(beams, log_probs)
            return select_with_terms(beams, *children, endings, log_probs, tf.gather(terms, beams.rows))

        def unusual() -> Selection:
            left = tf.cond(strict, lambda: self._strictness.apply(beams, candidates), lambda: candidates)
            return tf.cond(
                tf.size(terms) > 0, partial(with_terms, left.log_probs), partial(plain, left.log_probs)
            )

        usual = partial(plain, candidates.log_probs)
        # The usual step passes only one `cond`, since each costs time.
        selection = usual() if strict is None else tf.cond(strict | (tf.size(terms) > 0), unusual, usual)
        return selection._replace(may_end=selection.may_end & tf.reshape(candidates.may_end, shape))

    def _constraints(self, options: RowOptions, typed: _Typed) -> Constraints:
        given = tf.not_equal(typed.stem, "")

        def completions() -> tf.Tensor:
            sizes = tf.strings.length(typed.stem)[:, None]
            beginnings = tf.strings.substr(tf.constant([self._pieces]), tf.zeros_like(sizes), sizes)
            return tf.equal(beginnings, typed.stem[:, None])

        then = tf.cond(tf.reduce_any(given), completions, lambda: tf.zeros([tf.size(given), 0], "bool"))
        key = tf.strings.join([tf.as_string(options.seed), one_line(options.text)], " ")
        sampling = Sampling(options.temperature, options.top_k, options.top_p, key)
        return Constraints(options.no_repeat_ngram, Prefix(given, typed.ids, then), sampling)

    def _encode_prefixes(self, texts: tf.Tensor) -> _Typed:
        def encode() -> _Typed:
            encoded = self._target.encode(texts)
            ids, lost = self._writable(encoded.ids)
            ids = tf.pad(ids[:, : self._target.limit].to_tensor(-1), [[0, 0], [0, 1]], constant_values=-1)
            last = tf.reduce_sum(tf.cast(ids >= 0, "int32"), axis=1) - 1
            # After a space the last piece is whole, and the next one must begin a word.
            spaced = tf.strings.regex_full_match(texts, rf"(?s).*[{SPACE}]") & (last >= 0)
            stem = self._target.tokenizer.spell(tf.gather(ids, tf.maximum(last, 0), batch_dims=1))
            whole = tf.range(tf.shape(ids)[1]) < (last + tf.cast(spaced, "int32"))[:, None]
            return _Typed(tf.where(whole, ids, -1), tf.where(spaced, " ", stem), lost | encoded.cut)

        def none() -> _Typed:
            return _Typed(tf.zeros([tf.size(texts), 0], "int32"), texts, tf.zeros_like(texts, "bool"))

        return tf.cond(tf.reduce_any(tf.not_equal(texts, "")), encode, none)

    def encode_terms(self, wanted: Wanted | None, count: tf.Tensor) -> tf.Tensor:
        """The ids of the terms that are forced on each of `count` sentences, unless they are too long."""
        none = tf.zeros([count, 0, 0], "int32")
        if wanted is None:
            return none
        terms, owners = take_rows((wanted.written, wanted.owners), indices(tf.equal(wanted.force, FORCED)))

        def encode() -> tf.Tensor:
            ids = self._target.tokenizer.encode_words(one_line(terms))
            ids = tf.pad(ids[:, : MAX_TERM_PIECES + 2].to_tensor(-1), [[0, 0], [0, 1]], constant_values=-1)
            # In a script without spaces, a term need not follow one.
            unspaced = tf.strings.regex_full_match(terms, rf"(?s)[{UNSPACED}].*")
            unspaced &= tf.equal(self._target.tokenizer.spell(ids[:, 0]), " ")
            ids = tf.where(unspaced[:, None], ids[:, 1:], ids[:, :-1])
            kept = take_rows((ids, owners), indices(tf.reduce_all(ids[:, MAX_TERM_PIECES:] < 0, axis=1)))
            return tf.RaggedTensor.from_value_rowids(*kept, count, validate=False).to_tensor(-1)

        return tf.cond(tf.size(terms) > 0, encode, lambda: none)

    def _writable(self, ids: tf.RaggedTensor) -> tuple[tf.RaggedTensor, tf.Tensor]:
        """Each row without the pieces that no translation may hold, and whether it had any."""
        kept = tf.ragged.boolean_mask(ids, ids.with_values(~tf.gather(self._never_written, ids.values)))
        return kept, kept.row_lengths() < ids.row_lengths()

    def _as_texts(self, finished: Finished, options: RowOptions) -> Ranked:
        """Different pieces can spell the same text, which then counts once."""
        unknown = tf.where(options.protect, UNKNOWN, "")[:, None, None]
        texts = one_line(self._target.tokenizer.decode(finished.ids, unknown))
        ranks = tf.range(tf.shape(texts)[1])
        repeats = tf.equal(texts[:, :, None], texts[:, None, :]) & (ranks[:, None] > ranks[None, :])
        kept = (finished.scores > IMPOSSIBLE / 2) & ~tf.reduce_any(repeats, axis=2)
        count = tf.clip_by_value(tf.reduce_sum(tf.cast(kept, "int32"), axis=1), 1, options.n_best)
        order = tf.math.top_k(tf.where(kept, finished.scores, IMPOSSIBLE), tf.size(ranks)).indices
        order = tf.gather(order, tf.minimum(tf.range(MAX_BEAM_SIZE), count[:, None] - 1), batch_dims=1)
        texts, scores = (tf.gather(x, order, batch_dims=1) for x in (texts, finished.scores))
        return Ranked(texts, scores, count, finished.cut[:, 0] | ~kept[:, 0])


def _select_with_votes(
    select: beam_search.Select, guide: Guide, beams: Beams, found: tuple[tf.Tensor, tf.Tensor]
) -> Selection:
    """`found` are a step's log-probabilities and states."""
    return select(beams, tf.cond(tf.size(guide.ids) > 0, lambda: guide.mix(beams, *found), lambda: found[0]))


def _only(ranked: Ranked, kept: tf.Tensor) -> Ranked:
    """The alternatives that are `kept` `[B, MAX_BEAM_SIZE]`, in their order."""
    ranks = tf.range(MAX_BEAM_SIZE)
    kept &= ranks < ranked.count[:, None]
    count = tf.reduce_sum(tf.cast(kept, "int32"), axis=1)
    order = tf.math.top_k(tf.where(kept, -ranks, -MAX_BEAM_SIZE), MAX_BEAM_SIZE).indices
    order = tf.gather(order, tf.minimum(ranks, count[:, None] - 1), batch_dims=1)
    texts, scores = (tf.gather(x, order, batch_dims=1) for x in (ranked.translations, ranked.scores))
    return Ranked(texts, scores, count, ranked.truncated)


def _without_padding(terms: tf.Tensor) -> tf.Tensor:
    """`[B, terms, pieces]`, cut to what these rows use. If they have no terms, it is empty."""
    longest = tf.reduce_sum(tf.cast(tf.reduce_any(terms >= 0, [0, 1]), "int32"))
    return tf.gather(terms, tf.where(tf.reduce_any(terms >= 0, [0, 2]))[:, 0], axis=1)[:, :, :longest]
