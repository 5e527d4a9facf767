"""The search alone, over tables of made-up probabilities, against enumeration and against plain Python."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from keras_transformer import beam_search
from keras_transformer.decoding.beam_search import likeliest_children, search
from keras_transformer.decoding.constraints import select_with_terms
from keras_transformer.errors import UserError
from keras_transformer.inference.options import HORIZON, IMPOSSIBLE
from keras_transformer.layers import Decoder

pytestmark = pytest.mark.quick

V, EOS, ROWS, CONTEXTS = 4, 1, 12, 97


def step(ids, cache):
    """A hypothesis's logits are picked by a hash of all its tokens, which the search must carry along."""
    contexts = (cache["context"] * 5 + ids[:, 0] + 1) % CONTEXTS
    return tf.nn.log_softmax(tf.gather(cache["table"], contexts, batch_dims=1)), {
        **cache,
        "context": contexts,
    }


@tf.function(autograph=False, reduce_retracing=True)
def search_tables(tables, beam_size, limits, alphas, n_best, terms, horizon):
    def with_terms(beams, log_probs):
        going_on = log_probs + tf.one_hot(EOS, V, IMPOSSIBLE)
        endings = beams.log_probs + tf.reshape(log_probs[:, EOS], tf.shape(beams.log_probs))
        own = tf.gather(terms, beams.rows)
        return select_with_terms(beams, *likeliest_children(beams, going_on), endings, going_on, own)

    zeros = tf.zeros([ROWS], "int32")
    return search(
        step,
        {"table": tables, "context": zeros},
        zeros,
        eos_id=EOS,
        beam_size=beam_size,
        max_length=limits,
        alpha=alphas,
        n_best=zeros + n_best,
        horizon=horizon,
        select=None if terms is None else with_terms,
    )


def following(table, tokens):
    context = 0
    for token in (0, *tokens):
        context = (context * 5 + token + 1) % CONTEXTS
    return table[context] - np.log(np.exp(table[context]).sum())


def final_score(table, tokens, alpha):
    total = sum(following(table, tokens[:i])[token] for i, token in enumerate((*tokens, EOS)))
    return total / ((5 + len(tokens) + 1) / 6) ** alpha


def found(seed, beam_size, n_best, longest, terms=(), horizon=HORIZON):
    rng = np.random.default_rng(seed)
    tables = rng.normal(0, 1.5, (ROWS, CONTEXTS, V)).astype("float32")
    limits, alphas = rng.integers(1, longest + 1, ROWS), rng.choice([0, 0.6, 1, 2.5], ROWS)
    wanted = tf.constant([terms] * ROWS) if terms else None
    options = (
        tf.constant(limits, "int32"),
        tf.constant(alphas, "float32"),
        tf.constant(n_best),
        wanted,
        horizon,
    )
    tokens, scores, cut = (part.numpy() for part in search_tables(tables, tf.constant(beam_size), *options))
    for row in range(ROWS):
        best = [tuple(int(t) for t in tokens[row, k] if t != EOS) for k in range(n_best)]
        yield tables[row], limits[row], alphas[row], best, scores[row, :n_best], cut[row, 0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("n_best", [1, 4])
def test_a_wide_beam_equals_exhaustive_search(seed, n_best):
    for table, limit, alpha, best, scores, _ in found(seed, 4 * 3**4, n_best, longest=4):
        everything = [
            seq for length in range(limit + 1) for seq in itertools.product([0, 2, 3], repeat=length)
        ]
        ranked = sorted(everything, key=lambda tokens: -final_score(table, tokens, alpha))[:n_best]
        assert best == ranked
        assert scores == pytest.approx([final_score(table, tokens, alpha) for tokens in ranked], abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_a_beam_of_one_is_greedy(seed):
    for table, limit, _, best, _, cut in found(seed, 1, 1, longest=6):
        tokens = ()
        while (token := following(table, tokens).argmax()) != EOS and len(tokens) < limit:
            tokens += (token,)
        assert (best[0], cut) == (tokens, token != EOS)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("beam_size", [2, 3])
@pytest.mark.parametrize(("horizon", "longest"), [(HORIZON, HORIZON + 1), (None, 25)])
def test_stopping_early_loses_nothing_within_the_horizon_or_without_one(seed, beam_size, horizon, longest):
    for table, limit, alpha, best, _, _ in found(seed, beam_size, 1, longest, horizon=horizon):
        live, ended = [(0.0, ())], []
        for length in range(limit + 1):  # always to the limit
            grown = [(p + following(table, seq)[t], (*seq, t)) for p, seq in live for t in (0, 2, 3)]
            kept = sorted(grown, reverse=True)[:beam_size]
            ended += [
                seq for p, seq in live if length == limit or p + following(table, seq)[EOS] >= kept[-1][0]
            ]
            live = kept
        assert best[0] == max(ended, key=lambda tokens: final_score(table, tokens, alpha))


@pytest.mark.parametrize("terms", [[[2, 2, 3]], [[0, 3], [2, -1]]], ids=str)
def test_with_terms_a_wide_beam_finds_the_best_that_holds_them(terms):
    def holds(tokens):
        return all(bytes(token for token in term if token >= 0) in bytes(tokens) for term in terms)

    for table, limit, alpha, best, _, cut in found(0, 3**4, 1, longest=4, terms=terms):
        everything = [
            seq for length in range(limit + 1) for seq in itertools.product([0, 2, 3], repeat=length)
        ]
        if limit < 3:
            assert cut
        else:
            assert best[0] == max(
                filter(holds, everything), key=lambda tokens: final_score(table, tokens, alpha)
            )


def test_the_first_step_runs_once_for_each_row():
    sizes = []

    def counting(ids, cache):
        sizes.append(len(ids))
        return tf.zeros([len(ids), V]) - 9 * tf.one_hot(EOS, V), cache

    beam_search(counting, None, [0, 2], EOS, max_length=2, beam_size=3)
    assert sizes == [2, 6, 6]


def test_a_cache_for_another_batch_is_named():
    decoder = Decoder(1, d_ff=4, num_heads=1, d_model=V)
    decoder(tf.zeros([1, 1, V]))

    def decode(ids, cache):
        states, cache = decoder(tf.one_hot(ids, V), cache=cache)
        return states[:, 0], cache

    with pytest.raises(UserError, match="for a batch of 1, but the inputs have 3 rows"):
        beam_search(decode, decoder.new_cache(1), [0, 2, 3], EOS, max_length=2)


def test_more_alternatives_never_change_the_best_however_long_the_limit():
    one, four = (found(0, 4, n_best, longest=60) for n_best in (1, 4))
    assert [row[3][0] for row in one] == [row[3][0] for row in four]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"beam_size": 0}, "beam_size is 0"),
        ({"max_length": 0}, "max_length is 0"),
        ({"max_length": 2.5}, "max_length is 2.5"),
        ({"length_penalty": -1}, "length_penalty is -1"),
        ({"eos_id": V}, "logits for only 4 ids"),
        ({"start_ids": [[0]]}, "one whole number a row"),
        ({"step": lambda ids, cache: (tf.zeros([4, 1, V]), cache)}, r"Take logits\[:, -1\]"),
    ],
)
def test_mistakes_are_named(wrong, message):
    cache = {"table": tf.zeros([1, CONTEXTS, V]), "context": tf.constant([0])}
    right = {"step": step, "cache": cache, "start_ids": [0], "eos_id": EOS}
    with pytest.raises(UserError, match=message):
        beam_search(**{**right, "max_length": 3, **wrong})
