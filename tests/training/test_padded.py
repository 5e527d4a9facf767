"""`corpus.batches` outside our own `fit`: in a loop, and in a plain Keras model."""

from collections import Counter

import keras
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from keras_transformer import ParallelCorpus, SequenceLoss, Tokenizer, Translator
from keras_transformer.data.generated import generated_pairs
from keras_transformer.errors import UserError
from keras_transformer.layers import TokenEmbedding
from keras_transformer.text.tokenizer import PublishedTokenizer
from tests.model.support import small_model, two_replicas

PAIRS = generated_pairs(600)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(PAIRS, 400)


def pairs_of(tokenizer, batches):
    sides = ((tokenizer.decode(source), tokenizer.decode(target)) for (source, _), target in batches)
    return [pair for sources, targets in sides for pair in zip(sources, targets, strict=True)]


@pytest.mark.parametrize(
    "pairs", [PAIRS, PAIRS[:1], PAIRS[:1] * 301, [*PAIRS, ("a dog " * 40 + "ran", "Hund")]], ids=len
)
def test_a_loop_gets_each_pair_once_in_len_batches_of_about_that_many_tokens(tokenizer, pairs):
    batches = ParallelCorpus.from_pairs(pairs).batches(tokenizer, tokens=512)
    found = list(batches)
    assert len(found) == len(batches)
    assert Counter(pairs_of(tokenizer, found)) == Counter(pairs)
    for (source, shifted), target in found:
        assert 0 < source.size < 1.25 * 512
        assert_array_equal((source == 3).sum(axis=1), 1)
        assert_array_equal(shifted, np.where(target, np.insert(target[:, :-1], 0, 2, axis=1), 0))


def test_each_pass_has_a_new_order_that_the_seed_fixes(tokenizer):
    one, same, other = (ParallelCorpus.from_pairs(PAIRS).batches(tokenizer, 512, seed=n) for n in (1, 1, 2))
    first = pairs_of(tokenizer, one)
    assert first == pairs_of(tokenizer, same)
    assert first not in (pairs_of(tokenizer, one), pairs_of(tokenizer, other))


def test_a_plain_keras_model_fits_them_on_two_replicas(tokenizer):
    batches = ParallelCorpus.from_pairs(PAIRS).batches(tokenizer, tokens=512)
    with two_replicas().scope():
        source, shifted = (keras.Input([None], dtype="int32") for _ in range(2))
        embed = TokenEmbedding(400, 16)
        x = embed(shifted) + keras.layers.GlobalAveragePooling1D(keepdims=True)(embed(source))
        model = keras.Model((source, shifted), keras.layers.Dense(400)(x))
        model.compile(keras.optimizers.Adam(0.02), SequenceLoss())
    losses = model.fit(batches, epochs=2, validation_data=batches, verbose=0).history["val_loss"]
    assert losses[1] < losses[0] < np.log(400) - 1
    assert model.optimizer.iterations.numpy() == 2 * len(batches)


def test_an_imported_tokenizer_needs_its_models_special_ids(tokenizer):
    imported = PublishedTokenizer.of(tokenizer.serialized, tokenizer.piece_names, 1, [0, 2, 3])
    corpus = ParallelCorpus.from_pairs(PAIRS[:20])
    with pytest.raises(UserError, match=r"translator\.batches"):
        list(corpus.batches(imported))
    translator = Translator(small_model(vocab_size=400, pad_id=3, bos_id=0, eos_id=2), imported)
    [((source, shifted), _)] = translator.batches(corpus)
    assert set(shifted[:, 0]) == {0}
    assert_array_equal((source == 2).sum(axis=1), 1)
    assert set(source[:, -1]) <= {2, 3}
