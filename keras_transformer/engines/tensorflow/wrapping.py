"""The rules of text/wrapping.py as TensorFlow ops. That file explains them, and is easier to read."""

import tensorflow as tf

from keras_transformer.engines.tensorflow.parts import (
    Parts,
    any_by,
    characters,
    cut_at,
    following,
    indices,
    loop,
    matches,
    replace,
    sizes_by,
)
from keras_transformer.text import wrapping as rules
from keras_transformer.text.patterns import OUTER_SPACE, SHIELD, SPACE
from keras_transformer.text.wrapping import IN_WORD, INNER_BREAK, NARROWEST, NEIGHBOURS, RULED, WIDEST

_HAS_BREAK = r"(?s).*\n.*"


def shield_continued_lines(texts: tf.Tensor) -> tf.Tensor:
    """Put `SHIELD` after the indentation of each line that continues a sentence."""

    def run() -> tf.Tensor:
        lines = Parts.split(texts, "\n")
        stripped = replace(lines.values, r"[ \r]+$", "")
        margins, rests = (replace(stripped, rules.IN_MARGIN, group) for group in (r"\1", r"\2"))
        margins = replace(margins, r"^[ \t]+|[ \t]+$", "")
        goes_on = _continued(
            rests, tf.equal(lines.places, 0) | tf.not_equal(margins, following(margins, "", -1))
        )
        shielded = replace(lines.values, f"^[{SPACE}]*", rf"\0{SHIELD}", replace_global=False)
        values = tf.where(following(goes_on, False, -1), shielded, lines.values)
        return lines.rejoin(values, "\n")

    return tf.cond(tf.reduce_any(matches(texts, _HAS_BREAK)), run, lambda: texts)


def _continued(lines: tf.Tensor, begins_paragraph: tf.Tensor) -> tf.Tensor:
    count, blank, next_lines = tf.size(lines), matches(lines, rules.BLANK), following(lines, "")
    paragraphs = tf.where(blank, 0, tf.cumsum(tf.cast(blank | begins_paragraph, "int32")))
    window = tf.range(count)[:, None] + tf.range(2 * NEIGHBOURS + 1)

    def in_window(values: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.pad(tf.cast(values, "int32"), [[NEIGHBOURS, NEIGHBOURS]]), window)

    is_near = tf.equal(in_window(paragraphs), paragraphs[:, None]) & ~blank[:, None]

    def around(values: tf.Tensor) -> tf.Tensor:
        return tf.where(is_near, in_window(values), 0)

    lengths = characters(replace(lines, SHIELD, ""))
    longest = tf.reduce_max(around(lengths), axis=1)
    is_open = is_near[:, NEIGHBOURS + 1] & ~matches(lines, f"{rules.ENDED}|{RULED}")
    is_open &= ~matches(next_lines, f"{rules.ITEM}|{RULED}")
    with_word = lengths + 1 + characters(replace(next_lines, rules.FIRST_WORD, r"\1"))
    is_long, small = (lengths >= NARROWEST) & (lengths <= WIDEST), matches(next_lines, rules.BEGINS_SMALL)
    is_full, hangs = is_open & is_long & (with_word > longest), matches(lines, rules.HANGS)
    item_goes_on = matches(lines, rules.ITEM) & matches(next_lines, rules.HANGING)
    hangs |= item_goes_on
    runs_on = is_open & (is_full | hangs | (small & (is_long | matches(lines, rules.PHRASE))))

    # A chain is named by its first line.
    is_first = runs_on & ~following(runs_on, False, -1)
    firsts = tf.concat([[-1], indices(is_first)], 0)
    chains = tf.where(runs_on, tf.gather(firsts, tf.cumsum(tf.cast(is_first, "int32"))), -1)
    near, links, strays, fulls = (
        tf.reduce_sum(around(flags), axis=1) for flags in (~blank, runs_on, is_open & ~runs_on, is_full)
    )
    looks_wrapped = (longest <= WIDEST) & (4 * links >= near) & ((strays <= 1) | (3 * fulls >= near))
    begins = is_near[:, NEIGHBOURS - 1] & following(matches(lines, rules.LEADS_ON), False, -1)
    begins |= matches(lines, rules.BEGINS_A_SENTENCE)
    ends = any_by(matches(next_lines, rules.ENDS_A_SENTENCE), chains, count) | item_goes_on
    is_sure = any_by(small & (hangs | is_full), chains, count)
    sizes = sizes_by(chains, count)
    is_wide = tf.cast(3 * lengths >= 2 * tf.gather(longest, tf.maximum(chains, 0)), "int32")
    is_short, is_even = (
        sizes <= rules.MOST_RAGGED,
        4 * tf.math.unsorted_segment_sum(is_wide, chains, count) >= 3 * sizes,
    )
    is_joined = begins & tf.where(
        looks_wrapped, (is_short | is_even) & (ends | is_sure), is_short & ends & is_sure
    )
    return runs_on & tf.gather(is_joined, tf.maximum(chains, 0))


def unwrapped(sentences: tf.Tensor) -> tf.Tensor:
    for pattern, replacement in rules.UNWRAPPING:
        sentences = replace(sentences, pattern, replacement)
    return sentences


def blank_margins(sentences: tf.Tensor) -> tf.Tensor:
    for _ in range(rules.LONGEST_MARGIN):
        sentences = replace(sentences, *rules.BLANKING)
    return sentences


def wrapped_like(sentences: tf.Tensor, translations: tf.Tensor) -> tf.Tensor:
    """`translations` `[sentences, N]`, with the inner line breaks. Each turn takes off one line."""

    def first_line(sentences: tf.Tensor, done: tf.Tensor, rest: tf.Tensor) -> tuple[tf.Tensor, ...]:
        wanted, size = matches(sentences, _HAS_BREAK)[:, None], characters(rest)
        line, line_break, later = (
            replace(sentences, rf"(?s)^(.*?)({INNER_BREAK})(.*)", group) for group in (r"\1", r"\2", r"\3")
        )
        left = tf.maximum(characters(replace(sentences, INNER_BREAK, "")), 1)
        aim = tf.maximum(size * characters(line)[:, None] // left[:, None], 1)
        head, tail = cut_at(rest, aim)
        start = characters(replace(head, f"{IN_WORD}$", "", replace_global=False))
        end = aim + characters(replace(tail, f"(?s)^({IN_WORD}).*", r"\1"))
        head, tail = cut_at(
            rest, tf.where((start > 0) & ((aim - start < end - aim) | (end >= size)), start, end)
        )
        longer = tf.strings.join(
            [done, replace(head, " +$", ""), tf.broadcast_to(line_break[:, None], tf.shape(head))]
        )
        return later, tf.where(wanted, longer, done), tf.where(wanted, replace(tail, "^ +", ""), rest)

    state = replace(sentences, OUTER_SPACE, ""), tf.zeros_like(translations), translations
    _, done, rest = loop(
        lambda sentences, *_: tf.reduce_any(matches(sentences, _HAS_BREAK)), first_line, *state
    )
    return tf.strings.join([done, rest])
