"""`sample` against probabilities worked out in NumPy."""

import itertools
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

from keras_transformer import sample
from keras_transformer.errors import UserError
from tests.model.support import small_model

pytestmark = pytest.mark.quick

EOS = 0
LOGITS = np.random.default_rng(0).normal(size=(5, 5)).astype("float32")  # of the next id, given the last
LOGITS[1, 4] = -np.inf


def chain(ids, cache):
    return tf.gather(LOGITS, ids[:, 0]), cache


def drawn(rows, max_length=8, **options):
    return sample(chain, None, np.ones(rows, "int32"), EOS, max_length, **options).numpy()


def next_probabilities(last, temperature=1.0, top_k=None, top_p=1.0):
    weights = np.exp(LOGITS[last].astype("float64") / temperature)
    ranked, kept = np.argsort(-weights)[:top_k], np.zeros(5)
    for one in ranked:
        if kept.sum() < top_p * weights[ranked].sum():
            kept[one] = weights[one]
    return kept / kept.sum()


def probability(ids, **options):
    steps = itertools.pairwise([1, *ids])
    return np.prod(
        [new == EOS if last == EOS else next_probabilities(last, **options)[new] for last, new in steps]
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 3}, {"top_k": 3}, {"top_p": 0.8}, {"temperature": 2.0, "top_k": 4, "top_p": 0.7}],
    ids=str,
)
def test_whole_sequences_have_the_models_distribution(options):
    rows = 40_000
    counts = Counter(map(tuple, drawn(rows, max_length=3, seed=1, **options).tolist()))
    expected = {ids: rows * probability(ids, **options) for ids in itertools.product(range(5), repeat=3)}
    possible = {ids: count for ids, count in expected.items() if count}
    assert set(counts) <= set(possible)
    chi_square = sum((counts[ids] - count) ** 2 / count for ids, count in possible.items())
    freedom = len(possible) - 1
    assert freedom > 5
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5


def test_a_seed_repeats_the_draws_and_without_one_they_differ():
    assert_array_equal(drawn(50, seed=7), drawn(50, seed=tf.constant(7)))
    assert not np.array_equal(drawn(50, seed=7), drawn(50, seed=8))
    assert not np.array_equal(drawn(50), drawn(50))


def test_a_row_with_settings_of_its_own_draws_the_same_in_any_batch():
    columns = {"seed": [5, 6, 7], "temperature": [9.0, 0, 2], "top_k": [5, 2, 3], "max_length": [8, 1, 4]}
    for row, ids in enumerate(drawn(3, **columns)):
        [alone] = drawn(1, **{name: column[row] for name, column in columns.items()})
        assert ids.tolist() == [*alone, *[EOS] * (8 - len(alone))]
    assert drawn(0).shape[0] == 0


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}], ids=str)
def test_the_narrowest_settings_are_greedy_through_a_decoders_cache(options):
    model, source = small_model(), np.array([[5, 6, 7, 3], [8, 3, 0, 0]], "int32")

    def step(ids, cache):
        logits, cache = model.decode(ids, cache=cache)
        return logits[:, -1], cache

    found = sample(step, model.decoder.new_cache(2, model.encode(source)), [2, 2], 3, [2, 4], **options)
    assert_array_equal(found, model.generate(source, max_length=[2, 4], beam_size=1)[0][:, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"temperature": "hot"}, "temperature is 'hot'"),
        ({"temperature": [1, 1, 1]}, "one for each row"),
        ({"top_k": -1}, "top_k is -1"),
        ({"top_k": 0.9}, "top_k is 0.9"),
        ({"top_p": -0.1}, "top_p is -0.1"),
        ({"top_p": 40}, "at most 1"),
        ({"top_p": np.float32(40)}, "top_p is 40.0;"),
        ({"seed": 0.5}, "seed is 0.5"),
        ({"seed": 2**63}, "below 2"),
        ({"max_length": 0}, "max_length is 0"),
        ({"eos_id": 5}, "only 5 ids"),
        ({"start_ids": [[1], [1]]}, "one whole number a row"),
        ({"step": lambda ids, cache: (tf.gather(LOGITS, ids), cache)}, r"Take logits\[:, -1\]"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    arguments = {"step": chain, "cache": None, "start_ids": [1, 1], "eos_id": EOS, "max_length": 3}
    with pytest.raises(UserError, match=message):
        sample(**arguments | options)
