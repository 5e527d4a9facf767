import random
from collections import Counter
from contextlib import nullcontext

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from keras_transformer import ParallelCorpus, Tokenizer
from keras_transformer.data.batching import Batches
from keras_transformer.data.encoded import Encoding, encode_temporarily
from keras_transformer.data.generated import generated_pairs
from keras_transformer.data.packing import pack, pack_tightly
from keras_transformer.errors import Adapted, UserError
from tests.model.support import NearbyAttention, flat_weights, small_model, two_replicas

PAIRS = generated_pairs(600)
LONG = [tuple(map(" ".join, zip(*PAIRS[start : start + 12], strict=True))) for start in range(0, 60, 12)]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(PAIRS, 400)


@pytest.fixture(scope="module")
def batches(tokenizer):
    return ParallelCorpus.from_pairs(PAIRS).batches(tokenizer, tokens=512)


def encoded(tokenizer, pairs):
    return encode_temporarily(ParallelCorpus.from_pairs(pairs), Encoding(tokenizer, tokenizer, 512))


def unpacked(batch):
    """Each pair's source, decoder input and target, and where its target lies."""
    (source, shifted, source_segments, segments), target = batch
    for row in range(len(source)):
        for segment in range(1, segments[row].max() + 1):
            place = row, segments[row] == segment
            yield source[row, source_segments[row] == segment], shifted[place], target[place], place


def texts(tokenizer, batch):
    return [tuple(tokenizer.decode([source, target])) for source, _, target, _ in unpacked(batch)]


@pytest.mark.parametrize("packer", [pack, pack_tightly])
@pytest.mark.parametrize("seed", range(10))
def test_packing_places_every_pair_and_overfills_no_row(seed, packer):
    rng = np.random.default_rng(seed)
    width = int(rng.integers(2, 90))
    sizes = rng.integers(1, width + 1, (2, int(rng.integers(1, 3000))))
    rows = packer(*sizes, width, seed)
    assert np.bincount(rows).min() > 0
    assert max(np.bincount(rows, side).max() for side in sizes) <= width


def test_tight_packing_evens_out_the_two_sides():
    sizes = np.repeat([[12, 8], [8, 12]], 500, axis=1)  # a row of 20 holds one pair of each kind
    assert pack_tightly(*sizes, 20, 0).max() + 1 == 500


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
    mixed = Batches([encoded(tokenizer, small), encoded(tokenizer, large)], 512, weights=[3, 1])
    seen = [pair for number in range(100) for pair in texts(tokenizer, mixed.batch(number))]
    assert sum(pair in small for pair in seen) / len(seen) == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("long", [1, 5])
def test_long_pairs_widen_only_their_own_batches_and_a_pass_still_holds_each_pair_once(tokenizer, long):
    pairs = [*PAIRS, *LONG[:long]]
    mixed, short = (Batches([encoded(tokenizer, some)], 512) for some in (pairs, PAIRS))
    count, narrow = len(mixed), short.batch(0)[1].shape[1]
    for first in (0, count):
        found = [mixed.batch(number) for number in range(first, first + count)]
        assert Counter(pair for batch in found for pair in texts(tokenizer, batch)) == Counter(pairs)
    targets = [target for _, target in found]
    assert len({target.shape for target in targets}) == 2
    assert sum(target.shape[1] > 1.5 * narrow for target in targets) <= long
    assert all(128 < np.count_nonzero(target) <= target.size <= 512 for target in targets)
    assert mixed.mean_tokens == pytest.approx(np.mean(list(map(np.count_nonzero, targets))))


def test_weights_and_variations_hold_when_one_corpus_has_all_the_long_pairs(tokenizer):
    first = [*PAIRS[:50], *LONG]
    mixed = Batches([encoded(tokenizer, first), encoded(tokenizer, PAIRS[50:])], 512, weights=[1, 3])
    found = [mixed.batch(number) for number in range(100)]
    assert len({target.shape for _, target in found}) > 1
    tokens = Counter()
    for batch in found:
        for pair, (_, _, target, _) in zip(texts(tokenizer, batch), unpacked(batch), strict=True):
            tokens[pair in first] += len(target)
    assert tokens[True] / tokens.total() == pytest.approx(0.25, abs=0.03)
    mixed.vary(0.5, [Encoding(tokenizer, tokenizer, 512)] * 2)
    assert [mixed.batch(number)[1].shape for number in range(20)] == [one[1].shape for one in found[:20]]


def test_replicas_make_one_devices_updates_from_batches_of_several_shapes(tokenizer):
    mixed = Batches([encoded(tokenizer, [*PAIRS[:200], LONG[0]])], 512)
    assert len({mixed.batch(number)[1].shape for number in range(len(mixed))}) == 2

    def weights(scope):
        with scope:
            model = small_model(vocab_size=400, use_bias=False, rms_norm=True)
            model.compile("sgd", jit_compile=False)
        model.fit(mixed, verbose=0)
        return flat_weights(model)

    assert_allclose(weights(two_replicas().scope()), weights(nullcontext()), atol=1e-5)


def test_two_fits_equal_one_longer_fit(batches):
    def weights(*steps):
        model = small_model(vocab_size=400, dropout=0.2)
        model.compile("sgd", jit_compile=False)
        for count in steps:
            model.fit(batches, steps_per_epoch=count, verbose=0)
        return flat_weights(model)

    assert_array_equal(weights(2, 3), weights(5))


def test_validation_on_many_lengths_is_not_traced_for_each_beside_packed_batches(tokenizer, batches):
    traces = []

    def loss(y_true, y_pred):
        traces.append(1)
        return keras.losses.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True)

    model = small_model(vocab_size=400, use_bias=False, rms_norm=True)
    model.compile("sgd", loss, jit_compile=False)
    lengths = ParallelCorpus.from_pairs(PAIRS[:12]).dataset(tokenizer, 1)
    model.fit(batches, steps_per_epoch=1, validation_data=lengths, verbose=0)
    assert len(traces) <= 5


def test_what_does_not_fit_is_named(tokenizer, batches):
    model = small_model()
    model.compile()
    with pytest.raises(UserError, match=r"vocab_size=tokenizer\.vocab_size"):
        model.fit(batches)
    noise = "".join(random.Random(0).choices("qxz ", k=900))
    with pytest.warns(Adapted, match="longer than 256 pieces"):
        ParallelCorpus.from_pairs([*PAIRS[:5], (noise, noise)]).batches(tokenizer)
