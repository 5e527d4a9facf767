"""Sentences to their translations: the model, the search and each sentence's options, brought together."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_transformer.decoding import beam_search
from keras_transformer.decoding.beam_search import Beams, Finished, Selection
from keras_transformer.decoding.constraints import (
    Candidates,
    Constraints,
    Prefix,
    Sampling,
    Strictness,
    TokenFilter,
    select_with_terms,
)
from keras_transformer.engines.tensorflow.chunks import in_chunks, take_rows
from keras_transformer.engines.tensorflow.guidance import Chosen, Examples, Guidance, Guide, choose
from keras_transformer.engines.tensorflow.network import Network, Output
from keras_transformer.engines.tensorflow.parts import counted, indices, loop, matches, padded
from keras_transformer.engines.tensorflow.scorer import Scorer
from keras_transformer.engines.tensorflow.stand_ins import Protected, Wanted
from keras_transformer.engines.tensorflow.text import one_line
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
# The most rows in a chunk with a prefix, for which each scans the vocabulary, or with examples.
_COSTLY_ROWS = 32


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

    def of_sentences(self, texts: tf.Tensor, rows: tf.Tensor) -> "RowOptions":
        """For `texts` of those rows. A glossary and examples may be large, so they are left out."""
        nothing = tf.zeros_like(self.glossary)
        return take_rows(self._replace(glossary=nothing, examples=nothing), rows)._replace(text=texts)


class _Typed(NamedTuple):
    """A target prefix. The user may have stopped typing inside a piece, so the last one is only a stem."""

    ids: tf.Tensor  # [sentences, pieces], padded with -1
    stem: tf.Tensor  # How the subword after those must begin. It is "" if there is no prefix.
    lost: tf.Tensor  # Whether it held what the model cannot write, and so was not kept whole.


class Found(NamedTuple):
    """Each row's alternatives, best first. N is the `n_best` that all rows of a call share."""

    translations: tf.Tensor  # [B, N]. After the `count` distinct ones, the last repeats.
    scores: tf.Tensor  # [B, N]
    count: tf.Tensor
    truncated: tf.Tensor  # Whether the best translation is incomplete.
    best_ids: tf.Tensor  # [B, longest limit], padded with the end mark
    lost: tf.Tensor  # Whether some of the input had to be left out.

    @classmethod
    def blank(cls, options: RowOptions) -> "Found":
        no, ones = tf.zeros_like(options.split), tf.ones_like(options.n_best)
        shape = tf.stack([tf.size(ones), tf.maximum(tf.reduce_max(options.n_best), 1)])
        return cls(tf.fill(shape, ""), tf.zeros(shape), ones, no, ones[:, None][:, :0], no)

    @property
    def width(self) -> tf.Tensor:
        return tf.shape(self.best_ids)[1]

    def widened(self, width: tf.Tensor, eos_id: int) -> "Found":
        missing = tf.maximum(width - self.width, 0)
        return self._replace(best_ids=padded(self.best_ids, missing, eos_id))

    def only(self, kept: tf.Tensor, width: tf.Tensor) -> "Found":
        """The first alternatives that are `kept`, in their order. The best one stays if there is none."""
        count = tf.clip_by_value(counted(kept, axis=1), 1, self.count)
        order = tf.math.top_k(tf.cast(kept, "int32"), tf.shape(kept)[1]).indices
        order = tf.gather(order, tf.minimum(tf.range(width), count[:, None] - 1), batch_dims=1)
        texts, scores = (tf.gather(x, order, batch_dims=1) for x in (self.translations, self.scores))
        return self._replace(translations=texts, scores=scores, count=count)


class Searcher:
    """Turns each sentence's options into the arguments of `search`, and its result into texts."""

    def __init__(self, info: ModelInfo, network: Network, scorer: Scorer) -> None:
        self._network, self._scorer, self._source, self._target = (
            network,
            scorer,
            scorer.source,
            scorer.target,
        )
        self._config, tokenizer = info.config, info.target_tokenizer
        self._has_letters = lambda language: bool(small_letters(tokenizer, language))
        size = self._config.output_size
        self._pieces = [*tokenizer.pieces, *[b""] * (size - tokenizer.vocab_size)]
        self._never_written = tokenizer.never_written(size)
        self._filter = TokenFilter(tokenizer.never_chosen(size), tokenizer.blank(size), self._config.eos_id)
        stand_ins = stand_in_ids(tokenizer)
        longest = max(1, *map(len, stand_ins))
        self._stand_in_ids = np.array(
            [ids + [-1] * (MAX_TERM_PIECES - len(ids)) for ids in stand_ins], "int32"
        )
        endings = np.array([[-1] * (longest - len(ids)) + ids for ids in stand_ins if ids], "int32")
        is_suffix = np.isin(np.arange(size), suffix_ids(tokenizer))
        self._strictness = Strictness(tokenizer.unknown_id, endings.reshape(-1, longest), is_suffix)

    def search(self, options: RowOptions, terms: Wanted, protected: Protected, guidance: Guidance) -> Found:
        """Search each sentence, and again, strictly, where the best translation is faulty.

        The two are passes of one loop, so that the graph holds the search only once.
        """
        has_letters = self._source.directions.of_target(options.direction, self._has_letters)[:, None]
        term_ids = self._encode_terms(terms, tf.size(options.text))

        def with_stand_ins() -> tf.Tensor:
            used = tf.not_equal(protected.originals, "")[:, :, None]
            return tf.concat([term_ids, tf.where(used, self._stand_in_ids, -1)], axis=1)

        def one_pass(strict: tf.Tensor, wanted: tf.Tensor, found: Found) -> tuple:
            own_terms = tf.cond(strict, with_stand_ins, lambda: term_ids)
            own = options._replace(temperature=tf.where(strict, 0.0, options.temperature))
            found = self._search_once(own, own_terms, guidance, wanted, strict, found)
            texts, width = found.translations, tf.shape(found.scores)[1]
            lost = tf.where(has_letters, matches(texts, HAS_UNKNOWN_SIGN), matches(texts, HAS_UNKNOWN))
            is_faulty = (lost & options.protect[:, None]) | protected.lacks_stand_ins(texts)
            ranks = tf.range(width)
            found = found.only((~is_faulty | (ranks < 1)) & (ranks < found.count[:, None]), width)
            return tf.constant(True), wanted & is_faulty[:, 0] & ~strict, found

        state = tf.constant(False), tf.ones_like(options.split), Found.blank(options)
        found = loop(lambda _, wanted, __: tf.reduce_any(wanted), one_pass, *state)[2]
        return found._replace(lost=found.lost | protected.crowded)

    def _search_once(
        self,
        options: RowOptions,
        terms: tf.Tensor,
        guidance: Guidance,
        wanted: tf.Tensor,
        strict: tf.Tensor,
        found: Found,
    ) -> Found:
        """Replace the `wanted` rows of `found`. `options` are each sentence's, and `strict` is one flag.

        `terms` `[sentences, terms, pieces]`, padded with -1, are what each translation must hold.
        """
        source = self._source.prompted(options.text, options.direction)
        typed = self._encode_prefixes(options.target_prefix)
        prompts = self._source.prompt_lengths(options.direction)
        chosen = choose(guidance, options.text, source, prompts)
        pieces = counted(terms >= 0, axis=[1, 2])
        limit = source.lengths + EXTRA_LENGTH + pieces + counted(typed.ids >= 0, axis=1)
        natural = natural_length(source.lengths - prompts, pieces)
        has_terms, is_guided = pieces > 0, chosen.places[:, 0] >= 0
        penalty_length_cap = tf.where(has_terms, natural, self._target.limit)
        # Each degree of progress through the terms needs its share of the beam, so take the widest.
        beam_size = tf.where(has_terms, MAX_BEAM_SIZE, options.beam_size)
        groups = 2 * tf.where(has_terms, 0, beam_size) + tf.cast(is_guided, "int32")
        least_size = tf.where(is_guided | tf.not_equal(typed.stem, ""), _BUDGET // _COSTLY_ROWS, 0)
        limit = tf.minimum(tf.where(options.max_length > 0, options.max_length, limit), self._target.limit)
        options = options._replace(max_length=limit, n_best=tf.minimum(options.n_best, options.beam_size))
        eos_id = self._config.eos_id
        found = found.widened(tf.reduce_max(limit), eos_id)

        def run(rows: tf.Tensor) -> Found:
            own = take_rows(options, rows)
            own_terms = _without_padding(tf.gather(terms, rows))
            guide = self._guide(guidance[0], take_rows(chosen, rows), own.direction)
            step, cache = self._network.start(self._source.padded(source, rows))
            *earlier, start_ids = tf.unstack(self._source.decoder_starts(own.direction), axis=1)
            for ids in earlier:
                _, cache = step(ids[:, None], cache)
            finished = beam_search.search(
                step,
                cache,
                start_ids,
                eos_id=eos_id,
                beam_size=beam_size[rows[0]],
                max_length=own.max_length,
                alpha=own.length_penalty,
                n_best=own.n_best,
                penalty_length_cap=tf.gather(penalty_length_cap, rows),
                horizon=HORIZON,
                select=self._selector(own, take_rows(typed, rows), own_terms, guide, strict),
            )
            return self._as_texts(finished, own, tf.shape(found.scores)[1]).widened(found.width, eos_id)

        sizes = tf.maximum(beam_size * tf.maximum(limit, source.lengths), least_size)
        is_text = source.lengths > 0
        found = in_chunks(run, found, sizes, _BUDGET, wanted=wanted & is_text, groups=groups)
        return found._replace(lost=is_text & (source.cut | typed.lost))

    def _guide(self, examples: Examples, chosen: Chosen, direction: tf.Tensor) -> Guide:
        """Read the examples of a chunk's sentences. All of those have some, or none has."""
        places, bases = chosen

        def read() -> Guide:
            flat, each = tf.reshape(places, [-1]), tf.shape(places)[1]
            sides = take_rows(examples[:2], tf.maximum(flat, 0))
            sources, targets = (tf.where(flat[:, None] >= 0, ids, -1) for ids in sides)
            own_direction = tf.gather(direction, tf.range(tf.size(flat)) // each)
            ids, log_probs, states = self._scorer.entries(sources, targets, own_direction)
            return Guide.of(ids, log_probs, states, bases)

        return tf.cond(places[0, 0] >= 0, read, Guide.none)

    def _selector(
        self, options: RowOptions, typed: _Typed, terms: tf.Tensor, guide: Guide, strict: tf.Tensor
    ) -> beam_search.Select:
        """After the filter, the usual step passes one `cond`, which has all other cases on its far side."""
        constraints, has_terms = self._constraints(options, typed), tf.size(terms) > 0
        is_constrained, is_guided = constraints.any_in_use(), tf.size(guide.ids) > 0
        is_usual = ~(is_constrained | has_terms | strict)

        def children(beams: Beams, left: Candidates) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            endings = beams.log_probs + tf.reshape(left.end_log_probs, tf.shape(beams.log_probs))
            return *beam_search.likeliest_children(beams, left.log_probs), endings

        def unusual(beams: Beams, allowed: Candidates) -> Selection:
            free = self._filter.without_blank_start(beams, allowed, options.max_length)
            kept = tf.cond(is_constrained, lambda: constraints.apply(beams, free), lambda: free)
            left = tf.cond(strict, lambda: self._strictness.apply(beams, kept), lambda: kept)
            best = children(beams, left)
            found = tf.cond(
                has_terms,
                lambda: select_with_terms(beams, *best, left.log_probs, tf.gather(terms, beams.rows)),
                lambda: beam_search.most_likely(beams, *best),
            )
            return found._replace(may_end=found.may_end & tf.reshape(kept.may_end, tf.shape(found.may_end)))

        def select(beams: Beams, output: Output) -> Selection:
            log_probs, states = output.log_probs, output.states
            # Inside a branch the filter would copy its input, which the caller still holds.
            allowed = self._filter.apply(
                tf.cond(is_guided, lambda: guide.mix(beams, log_probs, states), lambda: log_probs)
            )
            return tf.cond(
                is_usual & ~self._filter.is_at_start(beams),
                lambda: beam_search.most_likely(beams, *children(beams, allowed)),
                lambda: unusual(beams, allowed),
            )

        return select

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
            # The pieces that no translation may hold are left out.
            is_writable = ~tf.gather(self._never_written, encoded.ids.values)
            ids = tf.ragged.boolean_mask(encoded.ids, encoded.ids.with_values(is_writable))
            lost = ids.row_lengths() < encoded.ids.row_lengths()
            ids = padded(ids[:, : self._target.limit].to_tensor(-1), 1, -1)
            last = counted(ids >= 0, axis=1) - 1
            # After a space the last piece is whole, and the next one must begin a word.
            spaced = matches(texts, rf"(?s).*[{SPACE}]") & (last >= 0)
            stem = self._target.tokenizer.spell(tf.gather(ids, tf.maximum(last, 0), batch_dims=1))
            whole = tf.range(tf.shape(ids)[1]) < (last + tf.cast(spaced, "int32"))[:, None]
            return _Typed(tf.where(whole, ids, -1), tf.where(spaced, " ", stem), lost | encoded.cut)

        def none() -> _Typed:
            return _Typed(tf.zeros([tf.size(texts), 0], "int32"), texts, tf.zeros_like(texts, "bool"))

        return tf.cond(tf.reduce_any(tf.not_equal(texts, "")), encode, none)

    def _encode_terms(self, wanted: Wanted, count: tf.Tensor) -> tf.Tensor:
        """The ids of the terms that are forced on each of `count` sentences, unless they are too long."""
        none = tf.zeros([count, 0, MAX_TERM_PIECES], "int32")
        terms, owners = take_rows((wanted.written, wanted.owners), indices(tf.equal(wanted.force, FORCED)))

        def encode() -> tf.Tensor:
            ids = self._target.tokenizer.encode_words(one_line(terms))
            ids = ids.to_tensor(-1, shape=[None, MAX_TERM_PIECES + 2])
            # In a script without spaces, a term need not follow one.
            unspaced = matches(terms, rf"(?s)[{UNSPACED}].*")
            unspaced &= tf.equal(self._target.tokenizer.spell(ids[:, 0]), " ")
            ids = tf.where(unspaced[:, None], ids[:, 1:], ids[:, :-1])
            kept = take_rows((ids[:, :-1], owners), indices(ids[:, -1] < 0))
            return tf.RaggedTensor.from_value_rowids(*kept, count, validate=False).to_tensor(-1)

        return tf.cond(tf.size(terms) > 0, encode, lambda: none)

    def _as_texts(self, finished: Finished, options: RowOptions, width: tf.Tensor) -> Found:
        """Different pieces can spell the same text, which then counts once."""
        unknown = tf.where(options.protect, UNKNOWN, "")[:, None, None]
        texts = one_line(self._target.tokenizer.decode(finished.ids, unknown))
        ranks = tf.range(tf.shape(texts)[1])
        repeats = tf.equal(texts[:, :, None], texts[:, None, :]) & (ranks[:, None] > ranks[None, :])
        kept = (finished.scores > IMPOSSIBLE / 2) & ~tf.reduce_any(repeats, axis=2)
        truncated, no = finished.cut[:, 0] | ~kept[:, 0], tf.zeros_like(options.split)
        return Found(texts, finished.scores, options.n_best, truncated, finished.ids[:, 0], no).only(
            kept, width
        )


def _without_padding(terms: tf.Tensor) -> tf.Tensor:
    """`[B, terms, pieces]`, cut to what these rows use. If they have no terms, it is empty."""
    longest = counted(tf.reduce_any(terms >= 0, [0, 1]))
    return tf.gather(terms, tf.where(tf.reduce_any(terms >= 0, [0, 2]))[:, 0], axis=1)[:, :, :longest]
