import random
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from keras_transformer import ParallelCorpus, Tokenizer
from keras_transformer.data.batching import Batches, pack
from keras_transformer.data.generated import generated_pairs
from keras_transformer.errors import Adapted, UserError
from tests.model.support import NearbyAttention, flat_weights, small_model

PAIRS = generated_pairs(600)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(PAIRS, 400)


@pytest.fixture(scope="module")
def batches(tokenizer):
    return ParallelCorpus.from_pairs(PAIRS).batches(tokenizer, tokens=512)


def unpacked(batch):
    """Each pair's source, decoder input and target, and where its target lies."""
    (source, shifted, source_segments, segments), target = batch
    for row in range(len(source)):
        for segment in range(1, segments[row].max() + 1):
            place = row, segments[row] == segment
            yield source[row, source_segments[row] == segment], shifted[place], target[place], place


def texts(tokenizer, batch):
    return [tuple(tokenizer.decode([source, target])) for source, _, target, _ in unpacked(batch)]


@pytest.mark.parametrize("seed", range(10))
def test_packing_places_every_pair_and_overfills_no_row(seed):
    rng = np.random.default_rng(seed)
    width = int(rng.integers(2, 90))
    sizes = rng.integers(1, width + 1, (2, int(rng.integers(1, 3000))))
    rows = pack(*sizes, width, seed)
    assert np.bincount(rows).min() > 0
    assert max(np.bincount(rows, side).max() for side in sizes) <= width


def test_each_pass_holds_every_pair_once_in_a_new_order_with_little_padding(tokenizer, batches):
    count = len(batches)
    first, second = (
        [p for n in range(k * count, (k + 1) * count) for p in texts(tokenizer, batches.batch(n))]
        for k in (0, 1)
    )
    assert Counter(first) == Counter(second) == Counter(PAIRS)
    assert first != second
    targets = np.stack([batches.batch(n)[1] for n in range(count)])
    assert targets[0].size <= 512
    assert (targets != 0).mean() > 0.8


def test_shares_make_up_the_batch(tokenizer, batches):
    shares = [pair for part in range(3) for pair in texts(tokenizer, batches.batch(5, part, 3))]
    assert Counter(shares) == Counter(texts(tokenizer, batches.batch(5)))


@pytest.mark.parametrize(
    "options", [{}, {"positions": "learned", "attention": NearbyAttention}], ids=["paper", "own"]
)
def test_a_packed_pair_has_the_logits_that_it_has_alone(batches, options):
    model, batch = small_model(vocab_size=400, **options), batches.batch(0)
    packed = model(batch[0]).numpy()
    assert batch[0][3].max() > 1
    for source, shifted, target, place in list(unpacked(batch))[:8]:
        assert_array_equal(shifted, [2, *target[:-1]])
        assert_allclose(packed[place], model((source[None], shifted[None]))[0], atol=1e-4)


def test_corpora_mix_by_weight(tokenizer):
    small, large = PAIRS[:50], PAIRS[50:]
    encoded = [ParallelCorpus.from_pairs(p).batches(tokenizer)._streams[0].corpus for p in (small, large)]
    mixed = Batches(encoded, 512, weights=[3, 1])
    seen = [pair for number in range(100) for pair in texts(tokenizer, mixed.batch(number))]
    assert sum(pair in small for pair in seen) / len(seen) == pytest.approx(0.75, abs=0.03)


def test_two_fits_equal_one_longer_fit(batches):
    def weights(*steps):
        model = small_model(vocab_size=400, dropout=0.2)
        model.compile("sgd", jit_compile=False)
        for count in steps:
            model.fit(batches, steps_per_epoch=count, verbose=0)
        return flat_weights(model)

    assert_array_equal(weights(2, 3), weights(5))


def test_what_does_not_fit_is_named(tokenizer, batches):
    model = small_model()
    model.compile()
    with pytest.raises(UserError, match=r"vocab_size=tokenizer\.vocab_size"):
        model.fit(batches)
    noise = "".join(random.Random(0).choices("qxz ", k=900))
    with pytest.warns(Adapted, match="longer than 256 pieces"):
        ParallelCorpus.from_pairs([*PAIRS[:5], (noise, noise)]).batches(tokenizer)
