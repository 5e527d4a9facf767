"""The steps of text/protection.py as TensorFlow ops. text/stand_ins.py is easier to read, and does the same.

A sentence is handled as its parts, which alternate: text, span, text, ..., text.
"""

from typing import NamedTuple

import tensorflow as tf
import tensorflow_text

from keras_transformer.engines.tensorflow.chunks import take_rows
from keras_transformer.engines.tensorflow.glossary import Occurrences, TermFinder
from keras_transformer.engines.tensorflow.parts import (
    Parts,
    any_by,
    counted,
    cut_at,
    first_by,
    first_places,
    indices,
    look_up,
    loop,
    matches,
    places_in_rows,
    replace,
    with_spans_replaced,
)
from keras_transformer.engines.tensorflow.text import one_line
from keras_transformer.text import protection
from keras_transformer.text.patterns import SHIELD, SPACE, word
from keras_transformer.text.protection import CLOSE, FILLER, MARKED, OPEN, PLACE_MARKS, STAND_INS, Rules
from keras_transformer.text.terms import (
    COPIED,
    HAS_SMALL_LETTER,
    MOST_TRIED,
    NO_WORDS,
    PLAIN,
    STARTS_BIG,
    STARTS_SMALL,
)

# A glossary that holds only the line that sets `protect` has no term.
_HAS_A_TERM = rf"(?s)(?:.*\n)?[^\t\n]+\t[^\t\n]*[^{SPACE}].*"


class Protected(NamedTuple):
    """Sentences as the model gets them, and what it takes to finish their translations."""

    text: tf.Tensor  # It is empty if the sentence is to be copied whole.
    originals: tf.Tensor  # [sentences, len(STAND_INS)]: what each stand-in turns into, padded with ""
    capitals: tf.Tensor
    copied: tf.Tensor  # If it is one term, its only original takes its place.
    crowded: tf.Tensor
    outline: tf.Tensor
    unstressed: tf.Tensor

    @classmethod
    def plain(cls, sentences: tf.Tensor) -> "Protected":
        no, originals = tf.zeros_like(sentences, "bool"), tf.fill([tf.size(sentences), len(STAND_INS)], "")
        return cls(sentences, originals, no, no, no, sentences, tf.zeros_like(sentences))

    def lacks_stand_ins(self, translations: tf.Tensor) -> tf.Tensor:
        """Whether each of `translations` `[sentences, N]` lacks one of its sentence's stand-ins."""
        wanted = tf.not_equal(self.originals, "")

        def look() -> tf.Tensor:
            parts = _Parts.around(tf.reshape(translations, [-1]), protection.STAND_IN)
            places = tf.reshape(parts.first_places(), [tf.shape(wanted)[0], -1, len(STAND_INS)])
            return tf.reduce_any(wanted[:, None] & (places >= tf.size(parts.values)), axis=2)

        return tf.cond(tf.reduce_any(wanted), look, lambda: tf.zeros_like(translations, "bool"))

    def restore(self, translations: tf.Tensor, outline: bool = False) -> tf.Tensor:
        """In `translations` `[sentences, N]`, an original goes where its stand-in first occurs, or last."""
        cased = tf.cond(
            tf.reduce_any(self.capitals),
            lambda: tf.where(self.capitals[:, None], tf.strings.upper(translations, "utf-8"), translations),
            lambda: translations,
        )

        def put_back() -> tf.Tensor:
            sentences, width = tf.unstack(tf.shape(cased))
            originals = tf.gather(self.originals, tf.range(sentences * width) // width)
            parts = _Parts.around(
                replace(tf.reshape(cased, [-1]), *protection.CLOSING_UP), protection.STAND_IN
            )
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

    def with_stand_ins(self, translations: tf.Tensor, rules: Rules) -> tf.Tensor:
        """Each sentence's translation, or its start, as the model would write it."""
        wanted = tf.not_equal(translations, "") & tf.not_equal(self.originals[:, 0], "")

        def rewrite() -> tf.Tensor:
            originals = tf.where(wanted[:, None], self.originals, "")
            sizes, order = tf.math.top_k(tf.strings.length(originals), len(STAND_INS))

            def mark_next(turn: tf.Tensor, texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                number = order[:, turn]
                starts = first_places(texts, tf.gather(originals, number, batch_dims=1))
                marks = tf.gather([OPEN + mark + CLOSE for mark in PLACE_MARKS], number)
                rows = indices(starts >= 0)
                spans = take_rows((starts, starts + sizes[:, turn], marks), rows)
                return turn + 1, with_spans_replaced(texts, rows, *spans)

            turns = counted(tf.reduce_any(sizes > 0, axis=0))
            _, texts = loop(
                lambda turn, _: turn < turns, mark_next, tf.constant(0), _clean(translations, rules)
            )
            for pattern, replacement in protection.SETTING_APART:
                texts = replace(texts, pattern, replacement)
            parts = Parts.around(replace(texts, f"[{OPEN}{CLOSE}]", ""), f"[{''.join(PLACE_MARKS)}]")
            number = look_up({mark: number for number, mark in enumerate(PLACE_MARKS)}, parts.values)
            stand_ins = tf.gather(tf.constant(STAND_INS), tf.maximum(number, 0))
            return tf.where(wanted, parts.join(parts.values, stand_ins), translations)

        return tf.cond(tf.reduce_any(wanted), rewrite, lambda: translations)


class Attempts(NamedTuple):
    """How each sentence's terms are tried, by their numbers. Both are `[sentences, MOST_TRIED]`."""

    forces: tf.Tensor
    forms: tf.Tensor

    @classmethod
    def plain(cls, count: tf.Tensor) -> "Attempts":
        return cls(tf.fill([count, MOST_TRIED], PLAIN), tf.fill([count, MOST_TRIED], ""))


class Glossaries(NamedTuple):
    """Sentence i has the glossary `lines[rows[i]]`, and its `language` is a number of the `finder`'s."""

    finder: TermFinder
    lines: tf.Tensor
    rows: tf.Tensor
    language: tf.Tensor
    attempts: Attempts


class Wanted(NamedTuple):
    """The terms that the model is to write, in one list. text/terms.py explains the fields."""

    owners: tf.Tensor
    numbers: tf.Tensor
    force: tf.Tensor
    starts: tf.Tensor  # It is in characters, as is `ends`.
    ends: tf.Tensor
    sources: tf.Tensor
    targets: tf.Tensor
    written: tf.Tensor
    is_inflected: tf.Tensor

    @classmethod
    def none(cls) -> "Wanted":
        return cls(*(tf.zeros([0], kind) for kind in [*["int32"] * 5, *["string"] * 3, "bool"]))


def protect(
    sentences: tf.Tensor,
    wanted: tf.Tensor,
    recase: tf.Tensor,
    english: tf.Tensor,
    rules: Rules,
    glossaries: Glossaries,
) -> tuple[Protected, Wanted]:
    """A sentence whose protection is not `wanted` has stand-ins only for glossary terms.

    `recase` says where text in capitals may be translated as ordinary text.
    """
    wanted &= tf.not_equal(one_line(sentences), "")
    needed = matches(sentences, rf"(?s).*(?:{rules.anything}).*") | ~matches(sentences, "(?s).*[a-z].*")
    needed &= wanted
    finder, lines, rows, language, attempts = glossaries
    has_terms = tf.gather(matches(lines, _HAS_A_TERM), rows)
    needed |= has_terms
    plain, count = Protected.plain(sentences), tf.size(sentences)

    def run() -> tuple[Protected, Wanted]:
        rests = tf.where(wanted, replace(sentences, rules.lead, ""), sentences) if rules.lead else sentences
        sizes = tf.strings.length(sentences) - tf.strings.length(rests)
        leads = tf.strings.substr(sentences, tf.zeros_like(sizes), sizes)
        bare = replace(tensorflow_text.normalize_utf8(sentences, "NFC"), f"[{OPEN}{CLOSE}]", " ")
        bare = replace(bare, protection.LIKE_A_STAND_IN, rf"{OPEN}\0{CLOSE}")
        cleaned = _clean(rests, rules)
        usual, in_capitals = (_mark(cleaned, one) for one in (rules.copied, rules.copied_in_capitals))
        capitals = wanted & recase & matches(in_capitals, protection.CAPITALS)
        marked = tf.where(capitals, in_capitals, tf.where(wanted, usual, bare))
        is_wordless = wanted & tf.equal(leads, "") & matches(marked, protection.WORDLESS)

        def mark_terms() -> tuple:
            found = finder.find(tf.where(has_terms, marked, ""), rows, lines, language)
            with_sources, targets, terms, is_one_term = _with_terms(marked, found, attempts, capitals, rules)
            is_one_term &= recase & tf.equal(leads, "")
            as_one_span = OPEN + one_line(replace(targets[1], f"[{OPEN}{CLOSE}]", "")) + CLOSE
            copied = is_wordless & ~any_by(found.owners >= 0, found.owners, count)
            return with_sources, tf.where(is_one_term, as_one_span, targets[0]), terms, is_one_term, copied

        with_sources, with_targets, terms, is_one_term, copied = tf.cond(
            tf.reduce_any(has_terms),
            mark_terms,
            lambda: (marked, marked, Wanted.none(), has_terms, is_wordless),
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
        text = tf.strings.join([leads, text])
        copied, originals = copied | is_one_term, replace(originals, SHIELD, "")
        terms = _with_places(terms, text, ~crowded & ~is_one_term)
        text = tf.where(copied, "", tf.where(needed, replace(text, SHIELD, ""), sentences))
        outline = tf.strings.join([leads, sources.join(sources.values, _outline(sources.values))])
        originals = tf.where(needed[:, None], originals, "")
        return Protected(
            text, originals, capitals & ~copied, copied, crowded & needed & ~copied, outline, plain.unstressed
        ), terms

    return tf.cond(tf.reduce_any(needed), run, lambda: (plain, Wanted.none()))


def _clean(texts: tf.Tensor, rules: Rules) -> tf.Tensor:
    texts = tensorflow_text.normalize_utf8(texts, "NFC")
    for pattern, plain in rules.cleaning:
        texts = replace(texts, pattern, plain)
    return texts


def _mark(texts: tf.Tensor, copied: str) -> tf.Tensor:
    return replace(replace(texts, copied, MARKED), *protection.ASIDE)


def _with_terms(
    marked: tf.Tensor, found: Occurrences, attempts: Attempts, capitals: tf.Tensor, rules: Rules
) -> tuple[tf.Tensor, tuple[tf.Tensor, tf.Tensor], Wanted, tf.Tensor]:
    """Make a span of each term that needs a stand-in, and put `SHIELD` around each other.

    Returns the sentences with the terms' sources; with the translations in the spans, and with those of all
    terms; the terms that have no span, still without their places; and whether a sentence is just one term.
    """
    starts, ends, _, _, is_inflected, owners = found
    as_found = tf.strings.substr(tf.gather(marked, owners), starts, ends - starts)
    sources, numbers = replace(as_found, f"[{OPEN}{CLOSE}]", ""), places_in_rows(owners, tf.size(marked))
    slots, is_tried = tf.stack([owners, tf.minimum(numbers, MOST_TRIED - 1)], axis=1), numbers < MOST_TRIED
    force, forms = (tf.gather_nd(part, slots) for part in attempts)
    forms = tf.where(is_tried & tf.not_equal(forms, ""), forms, found.targets)

    from_words, to_words = (
        tf.strings.length(replace(marked, one, "")) for one in (f"^{NO_WORDS}", f"{NO_WORDS}$")
    )
    is_first = starts <= tf.gather(tf.strings.length(marked) - from_words, owners)
    is_all = is_first & (ends >= tf.gather(to_words, owners)) & ~is_inflected
    initials, rests = cut_at(forms, tf.ones_like(owners))
    is_big = is_first & matches(sources, STARTS_BIG) & matches(forms, STARTS_SMALL)
    written = tf.where(is_big, tf.strings.join([tf.strings.upper(initials, "utf-8"), rests]), forms)
    has_spans = tf.not_equal(sources, as_found)
    in_capitals = tf.gather(capitals, owners) & ~has_spans & matches(found.sources, HAS_SMALL_LETTER)
    copies = replace(
        tf.where(in_capitals, tf.strings.upper(forms, "utf-8"), written), f"[{OPEN}{CLOSE}]", " "
    )

    must_spell = (force > PLAIN) | matches(found.sources, STARTS_BIG)
    is_copied = has_spans | ~is_tried | (force >= COPIED) | (must_spell & ~matches(written, rules.writable))
    with_sources, with_targets, with_all = (
        with_spans_replaced(marked, owners, starts, ends, values)
        for values in (
            tf.where(is_copied, OPEN + sources + CLOSE, sources),
            tf.where(is_copied, OPEN + copies + CLOSE, SHIELD + sources + SHIELD),
            copies,
        )
    )
    terms = Wanted(owners, numbers, force, starts, ends, found.sources, found.targets, written, is_inflected)
    is_one_term = any_by(is_all, owners, tf.size(marked))
    return with_sources, (with_targets, with_all), take_rows(terms, indices(~is_copied)), is_one_term


def _with_places(terms: Wanted, texts: tf.Tensor, kept: tf.Tensor) -> Wanted:
    """The terms of the sentences that are `kept`, at the places that `SHIELD` marks in their `texts`."""
    parts = Parts.split(tf.where(kept, texts, ""), SHIELD)
    starts, ends = take_rows(parts.bounds("UTF8_CHAR"), indices(parts.is_span))
    return take_rows(terms, indices(tf.gather(kept, terms.owners)))._replace(starts=starts, ends=ends)


class _Parts(Parts):
    """Parts whose spans are to be copied, or are stand-ins."""

    @classmethod
    def around_spans(cls, marked: tf.Tensor) -> "_Parts":
        for pattern, replacement in protection.TIDYING:
            marked = replace(marked, pattern, replacement)
        return cls.split(replace(marked, CLOSE, OPEN), OPEN)

    def within_limit(self) -> tuple["_Parts", tf.Tensor]:
        """The last stand-in's span takes in those after it. Also says for which texts it had to."""
        last_span = 2 * len(STAND_INS) - 1
        ends = tf.math.unsorted_segment_max(self.places, self.rows, self.count)
        is_end = tf.equal(self.places, tf.gather(ends, self.rows))
        starts = (self.places <= last_span) | is_end
        groups = tf.cumsum(tf.cast(starts, "int32")) - 1
        values = tf.strings.unsorted_segment_join(self.values, groups, counted(starts))
        return _Parts(values, self.rows[starts], self.places[starts], self.count), ends > last_span + 1

    def stand_in_numbers(self) -> tf.Tensor:
        return tf.maximum(look_up({one: number for number, one in enumerate(STAND_INS)}, self.values), 0)

    def first_places(self) -> tf.Tensor:
        """For each text and stand-in, the index of the first part that is it. Too large if there is none."""
        slots = tf.where(self.is_span, self.rows * len(STAND_INS) + self.stand_in_numbers(), -1)
        first = first_by(slots, self.count * len(STAND_INS))
        return tf.reshape(first, [self.count, len(STAND_INS)])


def _outline(spans: tf.Tensor) -> tf.Tensor:
    return replace(replace(spans, word(), FILLER), FILLER, "X", replace_global=False)


def _sentence_case(texts: tf.Tensor, english: tf.Tensor) -> tf.Tensor:
    heads, tails = (replace(texts, r"(?s)^(\P{L}*\p{L}?)(.*)$", group) for group in (r"\1", r"\2"))
    texts = tf.strings.join([tf.strings.upper(heads, "utf-8"), tails])
    return tf.where(english, replace(texts, protection.ENGLISH_I, r"\1I\2"), texts)
