"""The steps of text/protection.py as TensorFlow ops. text/stand_ins.py is easier to read, and does the same.

A sentence is handled as its parts, which alternate: text, span, text, ..., text.
"""

from typing import NamedTuple

import tensorflow as tf
import tensorflow_text

from keras_transformer.engines.tensorflow.parts import Parts, matches, replace
from keras_transformer.engines.tensorflow.text import Occurrences, find_terms, one_line
from keras_transformer.text import protection
from keras_transformer.text.patterns import SPACE, word
from keras_transformer.text.protection import CLOSE, FILLER, MARKED, OPEN, STAND_INS, Rules

# A glossary that holds only the line that sets `protect` has no term.
_HAS_A_TERM = rf"(?s)(?:.*\n)?[^\t\n]+\t[^\t\n]*[^{SPACE}].*"


class Protected(NamedTuple):
    """Sentences as the model gets them, and what it takes to finish their translations."""

    text: tf.Tensor  # It is empty if the sentence is to be copied whole.
    originals: tf.Tensor  # [sentences, len(STAND_INS)]: what each stand-in turns into, padded with ""
    capitals: tf.Tensor
    copied: tf.Tensor
    crowded: tf.Tensor
    outline: tf.Tensor
    unstressed: tf.Tensor

    @classmethod
    def plain(cls, sentences: tf.Tensor) -> "Protected":
        no = tf.zeros_like(sentences, "bool")
        return cls(
            sentences,
            tf.fill([tf.size(sentences), len(STAND_INS)], ""),
            no,
            no,
            no,
            sentences,
            tf.zeros_like(sentences),
        )

    def lacks_stand_ins(self, translations: tf.Tensor) -> tf.Tensor:
        """Whether each of `translations` `[sentences, N]` lacks one of its sentence's stand-ins."""
        wanted = tf.not_equal(self.originals, "")

        def look() -> tf.Tensor:
            parts = _Parts.around_stand_ins(tf.reshape(translations, [-1]))
            found = tf.reshape(parts.first_places() < tf.size(parts.values), [*_shape(translations), -1])
            return tf.reduce_any(wanted[:, None] & ~found, axis=2)

        return tf.cond(tf.reduce_any(wanted), look, lambda: tf.zeros_like(translations, "bool"))

    def restore(self, translations: tf.Tensor, outline: bool = False) -> tf.Tensor:
        """In `translations` `[sentences, N]`, an original goes where its stand-in first occurs, or last."""
        cased = tf.cond(
            tf.reduce_any(self.capitals),
            lambda: tf.where(self.capitals[:, None], tf.strings.upper(translations, "utf-8"), translations),
            lambda: translations,
        )

        def put_back() -> tf.Tensor:
            sentences, width = _shape(cased)
            originals = tf.gather(self.originals, tf.range(sentences * width) // width)
            parts = _Parts.around_stand_ins(replace(tf.reshape(cased, [-1]), *protection.CLOSING_UP))
            first_places, number = parts.first_places(), parts.stand_in_numbers()
            own = tf.stack([parts.rows, number], axis=1)
            is_first = parts.is_span & tf.equal(tf.gather_nd(first_places, own), tf.range(tf.size(number)))
            spans = tf.where(is_first, tf.gather_nd(originals, own), "")

            before_nothing = tf.concat([(parts.is_span & tf.equal(spans, ""))[1:], [False]], axis=0)
            after_address = tf.concat([[False], matches(spans, protection.ADDRESS)[:-1]], axis=0)
            texts = tf.where(after_address, replace(parts.values, "^-", " "), parts.values)
            texts = tf.where(before_nothing, replace(texts, " $", ""), texts)
            missing = tf.where(first_places < tf.size(number), "", originals)
            if outline:
                spans, missing = _outline(spans), _outline(missing)
            missing = tf.where(tf.equal(missing, ""), "", tf.strings.join([" ", missing]))
            whole = tf.strings.join([parts.join(texts, spans), tf.strings.reduce_join(missing, axis=1)])
            whole = tf.reshape(replace(whole, "^ +| +$", ""), [sentences, width])
            return tf.where(tf.equal(self.originals[:, :1], ""), cased, whole)

        return tf.cond(tf.reduce_any(tf.not_equal(self.originals[:, 0], "")), put_back, lambda: cased)

    def with_stand_ins(self, prefixes: tf.Tensor, rules: Rules) -> tf.Tensor:
        """Each sentence's target prefix as the model would write it."""
        wanted = tf.not_equal(prefixes, "") & tf.not_equal(self.originals[:, 0], "")

        def rewrite() -> tf.Tensor:
            parts = _Parts.around_spans(_mark(_clean(prefixes, rules), rules.copied))
            same = tf.equal(parts.values[:, None], tf.gather(self.originals, parts.rows))
            stand_ins = tf.gather(tf.constant(STAND_INS), _first_true(same))
            spans = tf.where(tf.reduce_any(same, axis=1), stand_ins, parts.values)
            return tf.where(wanted, parts.join(parts.values, spans), prefixes)

        return tf.cond(tf.reduce_any(wanted), rewrite, lambda: prefixes)


class Glossaries(NamedTuple):
    """Sentence i has the glossary `lines[rows[i]]`."""

    lines: tf.Tensor
    rows: tf.Tensor


class GlossaryTerms(NamedTuple):
    """The terms that the search must place, and the sentence of each."""

    targets: tf.Tensor
    owners: tf.Tensor


def protect(
    sentences: tf.Tensor,
    wanted: tf.Tensor,
    recase: tf.Tensor,
    english: tf.Tensor,
    rules: Rules,
    glossaries: Glossaries | None,
) -> tuple[Protected, GlossaryTerms]:
    """A sentence whose protection is not `wanted` has stand-ins only for terms that the model cannot write.

    `recase` says where text in capitals may be translated as ordinary text.
    """
    wanted &= tf.not_equal(one_line(sentences), "")
    needed = matches(sentences, rf"(?s).*(?:{rules.anything}).*") | ~matches(sentences, "(?s).*[a-z].*")
    needed &= wanted
    if glossaries:
        needed |= tf.gather(matches(glossaries.lines, _HAS_A_TERM), glossaries.rows)
    no_terms = GlossaryTerms(tf.zeros([0], "string"), tf.zeros([0], "int32"))
    plain, count = Protected.plain(sentences), tf.size(sentences)

    def run() -> tuple[Protected, GlossaryTerms]:
        rests = tf.where(wanted, replace(sentences, rules.lead, ""), sentences) if rules.lead else sentences
        sizes = tf.strings.length(sentences) - tf.strings.length(rests)
        leads = tf.strings.substr(sentences, tf.zeros_like(sizes), sizes)
        bare = replace(tensorflow_text.normalize_utf8(sentences, "NFC"), f"[{OPEN}{CLOSE}]", " ")
        bare = replace(bare, protection.LIKE_A_STAND_IN, rf"{OPEN}\0{CLOSE}")
        cleaned = _clean(rests, rules)
        usual, in_capitals = (_mark(cleaned, one) for one in (rules.copied, rules.copied_in_capitals))
        capitals = wanted & recase & matches(in_capitals, protection.CAPITALS)
        marked = with_sources = with_targets = tf.where(capitals, in_capitals, tf.where(wanted, usual, bare))
        copied, terms = wanted & tf.equal(leads, "") & matches(marked, protection.WORDLESS), no_terms
        if glossaries:
            found = find_terms(marked, glossaries.rows, glossaries.lines)
            with_sources, with_targets, terms = _with_terms(marked, found, rules)
            copied &= tf.equal(
                tf.math.unsorted_segment_sum(tf.ones_like(found.owners), found.owners, count), 0
            )

        sources, _ = _Parts.around_spans(with_sources).within_limit()
        parts, crowded = _Parts.around_spans(with_targets).within_limit()
        numbers = tf.minimum(parts.places // 2, len(STAND_INS) - 1)
        slots = tf.where(parts.is_span, parts.rows * len(STAND_INS) + numbers, count * len(STAND_INS))
        originals = tf.strings.unsorted_segment_join(parts.values, slots, count * len(STAND_INS) + 1)[:-1]
        originals = tf.where(copied[:, None], "", tf.reshape(originals, [count, len(STAND_INS)]))

        texts = tf.where(
            tf.gather(capitals, parts.rows), tf.strings.lower(parts.values, "utf-8"), parts.values
        )
        text = parts.join(texts, tf.gather(tf.constant(STAND_INS), numbers))
        text = tf.where(capitals, _sentence_case(text, english), text)
        text = tf.where(copied, "", tf.where(needed, tf.strings.join([leads, text]), sentences))
        outline = tf.strings.join([leads, sources.join(sources.values, _outline(sources.values))])
        originals = tf.where(needed[:, None], originals, "")
        return Protected(
            text, originals, capitals & ~copied, copied, crowded & needed & ~copied, outline, plain.unstressed
        ), terms

    return tf.cond(tf.reduce_any(needed), run, lambda: (plain, no_terms))


def _clean(texts: tf.Tensor, rules: Rules) -> tf.Tensor:
    texts = tensorflow_text.normalize_utf8(texts, "NFC")
    for pattern, plain in rules.cleaning:
        texts = replace(texts, pattern, plain)
    return texts


def _mark(texts: tf.Tensor, copied: str) -> tf.Tensor:
    return replace(replace(texts, copied, MARKED), *protection.ASIDE)


def _with_terms(
    marked: tf.Tensor, found: Occurrences, rules: Rules
) -> tuple[tf.Tensor, tf.Tensor, GlossaryTerms]:
    """Make a span of each term that needs a stand-in, with its source in it, and again with its target."""
    as_found = tf.strings.substr(tf.gather(marked, found.owners), found.starts, found.ends - found.starts)
    sources = replace(as_found, f"[{OPEN}{CLOSE}]", "")
    placed = tf.equal(sources, as_found) & matches(found.targets, rules.writable)
    terms = GlossaryTerms(found.targets[placed], found.owners[placed])

    # The search would put a repeated term anywhere. Shown in the source, it is copied to its place.
    _, which = tf.unique(tf.strings.join([tf.as_string(found.owners), found.targets], " "))
    counts = tf.math.unsorted_segment_sum(tf.ones_like(which), which, tf.size(which))
    shown = (tf.gather(counts, which) > 1) & matches(sources, word()) & matches(found.targets, word())
    starts, ends, targets, owners, sources, bare = (
        column[shown | ~placed] for column in (*found, sources, placed)
    )

    follows = tf.equal(owners, tf.concat([[-1], owners], axis=0)[:-1])
    done = tf.where(follows, tf.concat([[0], ends], axis=0)[:-1], 0)
    before = tf.strings.substr(tf.gather(marked, owners), done, starts - done)
    last_end = tf.maximum(tf.math.unsorted_segment_max(ends, owners, tf.size(marked)), 0)
    rest = tf.strings.substr(marked, last_end, tf.strings.length(marked) - last_end)

    def rebuilt(spans: tf.Tensor) -> tf.Tensor:
        pieces = tf.strings.join([before, tf.where(bare, spans, tf.strings.join([OPEN, spans, CLOSE]))])
        return tf.strings.join([tf.strings.unsorted_segment_join(pieces, owners, tf.size(marked)), rest])

    return rebuilt(sources), rebuilt(replace(targets, f"[{OPEN}{CLOSE}]", " ")), terms


class _Parts(Parts):
    """Parts whose spans are to be copied, or are stand-ins."""

    @classmethod
    def around_spans(cls, marked: tf.Tensor) -> "_Parts":
        for pattern, replacement in protection.TIDYING:
            marked = replace(marked, pattern, replacement)
        return cls.split(replace(marked, CLOSE, OPEN), OPEN)

    @classmethod
    def around_stand_ins(cls, translations: tf.Tensor) -> "_Parts":
        return cls.around(translations, protection.STAND_IN)

    def within_limit(self) -> tuple["_Parts", tf.Tensor]:
        """The last stand-in's span takes in those after it. Also says for which texts it had to."""
        last_span = 2 * len(STAND_INS) - 1
        ends = tf.math.unsorted_segment_max(self.places, self.rows, self.count)
        is_end = tf.equal(self.places, tf.gather(ends, self.rows))
        starts = (self.places <= last_span) | is_end
        groups = tf.cumsum(tf.cast(starts, "int32")) - 1
        values = tf.strings.unsorted_segment_join(
            self.values, groups, tf.reduce_sum(tf.cast(starts, "int32"))
        )
        return _Parts(values, self.rows[starts], self.places[starts], self.count), ends > last_span + 1

    def stand_in_numbers(self) -> tf.Tensor:
        return _first_true(tf.equal(self.values[:, None], tf.constant(STAND_INS)))

    def first_places(self) -> tf.Tensor:
        """For each text and stand-in, the index of the first part that is it. Too large if there is none."""
        slots = tf.where(self.is_span, self.rows * len(STAND_INS) + self.stand_in_numbers(), -1)
        first = tf.math.unsorted_segment_min(tf.range(tf.size(slots)), slots, self.count * len(STAND_INS))
        return tf.reshape(first, [self.count, len(STAND_INS)])


def _first_true(table: tf.Tensor) -> tf.Tensor:
    """The index along the last axis, or the last index if there is none."""
    size = tf.shape(table)[-1]
    return tf.reduce_min(tf.where(table, tf.range(size), size - 1), axis=-1)


def _shape(matrix: tf.Tensor) -> list[tf.Tensor]:
    return tf.unstack(tf.shape(matrix), 2)


def _outline(spans: tf.Tensor) -> tf.Tensor:
    return replace(replace(spans, word(), FILLER), FILLER, "X", replace_global=False)


def _sentence_case(texts: tf.Tensor, english: tf.Tensor) -> tf.Tensor:
    heads, tails = (replace(texts, r"(?s)^(\P{L}*\p{L}?)(.*)$", group) for group in (r"\1", r"\2"))
    texts = tf.strings.join([tf.strings.upper(heads, "utf-8"), tails])
    return tf.where(english, replace(texts, protection.ENGLISH_I, r"\1I\2"), texts)
