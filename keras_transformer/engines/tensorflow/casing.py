"""The rules of text/casing.py as TensorFlow ops. That file explains them, and is easier to read."""

import numpy as np
import tensorflow as tf

from keras_transformer.engines.tensorflow.parts import (
    Parts,
    any_by,
    characters,
    cut_at,
    following,
    matches,
    replace,
)
from keras_transformer.layers.graph_tokenizer import GraphTokenizer
from keras_transformer.text import casing as rules
from keras_transformer.text.protection import STAND_IN


def recased(
    sentences: tf.Tensor,
    wanted: tf.Tensor,
    after_prefix: tf.Tensor,
    tokenizer: GraphTokenizer,
    piece_costs: np.ndarray,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The sentences in ordinary case, and those that had stressed words without them."""
    wanted &= matches(sentences, rules.ANYTHING)

    def run() -> tuple[tf.Tensor, tf.Tensor]:
        parts = Parts.around(tf.where(wanted, sentences, ""), rules.WORD)
        words, is_first = tf.where(parts.is_span, parts.values, ""), tf.equal(parts.places, 1)
        is_title = tf.gather(matches(sentences, rules.TITLE_CASE), parts.rows)
        is_task = tf.gather(after_prefix & matches(sentences, rules.LIKE_A_TASK), parts.rows)
        initial, rest = cut_at(words, tf.ones_like(parts.rows))
        capitalised = tf.strings.join([tf.strings.upper(initial, "utf-8"), tf.strings.lower(rest, "utf-8")])
        small = tf.where(is_first, capitalised, tf.strings.lower(words, "utf-8"))
        capitals = tf.strings.upper(words, "utf-8")

        ids = tokenizer.encode_words(tf.concat([capitalised, small, capitals], 0))
        totals = tf.math.unsorted_segment_sum(
            tf.gather(piece_costs, ids.values), ids.value_rowids(), ids.nrows()
        )
        costs = tf.unstack(tf.reshape(totals, [3, -1]), 3)
        pieces = tf.reshape(tf.cast(ids.row_lengths(), "int32"), [3, -1])[1]
        is_ordinary = (costs[1] < costs[2]) & (
            pieces <= tf.maximum(characters(words) // rules.LETTERS_PER_PIECE, 1)
        )
        always = matches(words, rules.ALWAYS_STRESSED)
        is_shouted = always | (
            is_ordinary & matches(words, rules.IN_CAPITALS) & ~matches(words, rules.NAMES_IN_CODE)
        )
        in_run = following(is_shouted, False, -2) & (parts.places > 2)
        in_run |= following(is_shouted & (parts.places > 2), False, 2)
        is_stressed = is_shouted & (in_run | (characters(words) >= rules.LONG_WORD) | always)
        spelled = tf.cast(tf.gather(piece_costs, ids.values) > 0, "int32")
        counts = tf.reshape(tf.math.unsorted_segment_sum(spelled, ids.value_rowids(), ids.nrows()), [3, -1])
        small_cost = costs[1] + rules.IN_PIECES * (counts[1] - 1)
        is_name = parts.is_span & ~is_first & (tf.minimum(costs[0], costs[2] + 1) <= small_cost)
        is_space = tf.equal(parts.values, " ")
        is_beside = following(is_name, False, 2) & following(is_space, False, 1)
        is_beside |= following(is_name, False, -2) & following(is_space, False, -1)
        small_cost += tf.where(is_beside, rules.BESIDE_A_NAME, 0)
        ordinary = tf.where(small_cost < costs[0], small, capitalised)
        cheapest = tf.where(costs[2] < tf.minimum(costs[0], small_cost), capitals, ordinary)

        words = tf.where(is_task & is_first, capitalised, parts.values)
        in_title = is_title & matches(parts.values, rules.IN_TITLE_CASE) & ~matches(parts.values, STAND_IN)
        words = tf.where(is_stressed, small, tf.where(in_title, cheapest, words))
        others = replace(parts.join(parts.values, tf.where(is_stressed, "", words)), "  ", " ")
        unstressed = tf.where(any_by(is_stressed, parts.rows, parts.count), others, "")
        return tf.where(wanted, parts.join(parts.values, words), sentences), unstressed

    return tf.cond(tf.reduce_any(wanted), run, lambda: (sentences, tf.zeros_like(sentences)))


def with_stress(translations: tf.Tensor, piece_ends: tf.Tensor, falls: tf.Tensor) -> tf.Tensor:
    """`piece_ends` and `falls` are `[translations, pieces]`, and the first is padded with 0."""
    words = Parts.split(translations, " ")
    starts, ends = ((bound + words.places)[:, None] for bound in words.bounds())
    piece_ends = tf.gather(piece_ends, words.rows)
    is_own = (piece_ends >= tf.maximum(starts, 1)) & (piece_ends <= ends)
    totals = tf.reduce_sum(tf.where(is_own, tf.gather(falls, words.rows), 0.0), axis=1)
    largest = tf.gather(tf.math.unsorted_segment_max(totals, words.rows, words.count), words.rows)
    is_stressed = totals > tf.maximum(rules.LEAST_FALL * largest, 0.0)
    cased = tf.where(is_stressed, tf.strings.upper(words.values, "utf-8"), words.values)
    return words.rejoin(cased, " ")
