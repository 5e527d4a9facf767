"""Decoding in steps against the whole pass, and `beam_search` over our layers against enumeration."""

import inspect
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from keras_transformer import beam_search, layers
from keras_transformer.errors import UserError
from keras_transformer.hyperparameters import LayerOptions
from tests.model.support import (
    NearbyAttention,
    ScaledAttention,
    SmearedAttention,
    flat_weights,
    randomise,
    small_model,
    uneven_batch,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SIZES = {"d_ff": 12, "num_heads": 2}
VARIANTS = {
    "paper": {},
    "t5": {"norm": "pre", "relative_buckets": 4, "max_distance": 4, "d_k": 3, "d_v": 5},
    "window": {"window": 1, "relative_buckets": 4},
    "recent": {"rotary": True, "num_key_value_heads": 1, "gated": True},
    "attend": {"attention": NearbyAttention},
    "call": {"attention": SmearedAttention},
    "call with cache": {"attention": ScaledAttention},
}
RNG = np.random.default_rng(0)
X, MEMORY = RNG.normal(size=(2, 7, 8)).astype("float32"), RNG.normal(size=(2, 5, 6)).astype("float32")
MEMORY_MASK = np.arange(5) < np.array([[5], [2]])


def built_decoder(memory=None, **options):
    decoder = layers.Decoder(2, **SIZES, **options)
    decoder(X, memory)
    randomise(decoder)
    return decoder


def in_steps(step, cache, sizes=(1, 3, 1, 2)):
    outputs = []
    for start, stop in itertools.pairwise(np.cumsum([0, *sizes]).tolist()):
        assert int(cache.length) == start
        y, cache = step(slice(start, stop), cache)
        outputs.append(y)
    return np.concatenate(outputs, axis=1)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("memory", [(), (MEMORY, MEMORY_MASK)], ids=["alone", "memory"])
def test_steps_of_one_position_and_of_several_equal_the_uncached_call(variant, memory):
    decoder = built_decoder(*memory[:1], **VARIANTS[variant])
    wanted = decoder(X, *memory[:1], memory_mask=memory[1] if memory else None)
    found = in_steps(lambda part, cache: decoder(X[:, part], cache=cache), decoder.new_cache(2, *memory))
    assert_allclose(found, wanted, atol=2e-5)


@pytest.mark.parametrize("attention", [None, SmearedAttention])
def test_keras_masks_count_as_they_do_in_the_uncached_call(attention):
    embed, decoder = layers.TokenEmbedding(10, 8), built_decoder(X, attention=attention)
    ids, memory = np.array([[0, 0, 4, 5, 0, 6, 7], [1, 2, 3, 4, 5, 0, 0]]), embed(np.array([[3, 4], [5, 0]]))
    found = in_steps(
        lambda part, cache: decoder(embed(ids[:, part]), cache=cache), decoder.new_cache(2, memory)
    )
    assert_allclose(found, decoder(embed(ids), memory), atol=2e-5)


def test_a_mask_hides_its_positions_from_all_later_steps():
    decoder, mask = built_decoder(), np.arange(7) >= np.array([[0], [2]])
    found = in_steps(
        lambda part, cache: decoder(X[:, part], mask=mask[:, part], cache=cache), decoder.new_cache(2)
    )
    assert_allclose(found, decoder(X, mask=mask), atol=2e-5)


def test_a_cache_is_a_value_that_a_step_leaves_as_it_was():
    decoder = built_decoder()
    _, cache = decoder(X[:, :3], cache=decoder.new_cache(2))
    decoder(-X[:, 3:], cache=cache)
    traced = tf.function(lambda x, cache: decoder(x, cache=cache), autograph=False)
    assert_allclose(traced(X[:, 3:], cache)[0], decoder(X)[:, 3:], atol=2e-5)


def test_a_decoder_that_knows_its_width_gives_a_cache_before_its_first_call():
    decoder = layers.Decoder(1, d_model=8, dtype="mixed_bfloat16", **SIZES)
    found, _ = decoder(X, cache=decoder.new_cache(2, MEMORY))
    assert_allclose(tf.cast(found, "float32"), tf.cast(decoder(X, MEMORY), "float32"), atol=0.05)


class Forgetful(layers.MultiHeadAttention):
    def call(self, query, value, cache=None, **kwargs):
        return super().call(query, value, **kwargs)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: layers.Decoder(1).new_cache(2), "does not know its width"),
        (lambda: built_decoder(MEMORY).new_cache(2), "built with `memory`"),
        (lambda: built_decoder().new_cache(2, MEMORY), "built without `memory`"),
        (lambda: built_decoder(MEMORY).new_cache(3, MEMORY), r"it must be \(3, length, width\)"),
        (lambda: built_decoder()(X, cache={}), "Get one from the decoder's new_cache"),
        (
            lambda: (one := built_decoder(X))(X, X, cache=one.new_cache(2, X)),
            "`memory` cannot go with `cache`",
        ),
        (
            lambda: (one := built_decoder())(X[:1], cache=one.new_cache(2)),
            "batch of 2, but the inputs have 1",
        ),
        (lambda: built_decoder(X, attention=Forgetful).new_cache(2, X), "does not pass it to super"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()


@pytest.mark.parametrize("layer", [layers.EncoderLayer, layers.DecoderLayer, layers.Encoder, layers.Decoder])
def test_layers_spell_out_their_options_and_keep_each(layer):
    parameters = inspect.signature(layer).parameters
    assert {name: parameters[name].default for name in vars(LayerOptions())} == vars(LayerOptions())
    changed = {"norm": "pre", "activation": "gelu", "rms_norm": True, "use_bias": False, "num_heads": 2}
    changed |= {"d_model": 4, "d_ff": 5, "d_k": 6, "d_v": 7, "window": 8, "norm_epsilon": 0.01}
    changed |= {"dropout": 0.2, "attention_dropout": 0.3, "activation_dropout": 0.4}
    changed |= {"num_key_value_heads": 1, "gated": True, "rotary_base": 9.0}
    assert changed.keys() == vars(LayerOptions()).keys()
    assert layer(**changed).get_config().items() >= changed.items()


class PassesAllOn(layers.MultiHeadAttention):
    def call(self, *args, **kwargs):
        return super().call(*args, **kwargs)


def test_an_override_with_only_star_arguments_still_gets_keras_masks_and_packed_rows():
    x = layers.TokenEmbedding(10, 8)(np.array([[0, 0, 4, 5], [1, 2, 3, 0]]))
    ours, plain = (built_decoder(X, attention=attention) for attention in (PassesAllOn, None))
    assert_allclose(ours(x, x), plain(x, x), atol=1e-6)
    packed = np.array([[5, 6, 7, 8]]), np.array([[2, 9, 2, 4]]), *[np.array([[1, 1, 2, 2]])] * 2
    assert_allclose(small_model(attention=PassesAllOn)(packed), small_model()(packed), atol=1e-6)


def test_an_override_of_call_is_what_fit_trains():
    trained = []
    for attention in (None, ScaledAttention):
        model = small_model(attention=attention)
        before, (inputs, targets) = flat_weights(model), uneven_batch()
        model.compile(
            "sgd", jit_compile=False, run_eagerly=attention is None
        )  # only the override needs a graph
        wanted = float(model.loss(targets, model(inputs)))
        assert model.fit(inputs, targets, verbose=0).history["loss"] == pytest.approx([wanted], rel=1e-5)
        trained.append(flat_weights(model) - before)
    assert np.abs(trained[0] - trained[1]).max() > 1e-4


V, EOS, LONGEST = 4, 3, 3


class LanguageModel(keras.Model):
    """Id 0 is the embedding's padding, which this model may still write."""

    def __init__(self, **options):
        super().__init__()
        self.embed, self.positions = layers.TokenEmbedding(V, 8), layers.PositionalEncoding()
        self.decoder = layers.Decoder(2, **SIZES, **options)
        self(np.ones((1, 2), "int32"))
        randomise(self, seed=1)

    def call(self, ids):
        return self.embed(self.decoder(self.positions(self.embed(ids))), reverse=True)

    def step(self, ids, cache):
        y, cache = self.decoder(self.positions(self.embed(ids), start=cache.length), cache=cache)
        return self.embed(y, reverse=True)[:, -1], cache

    def search(self, start_ids, cache=None):
        cache = self.decoder.new_cache(keras.ops.shape(start_ids)[0]) if cache is None else cache
        return beam_search(self.step, cache, start_ids, eos_id=EOS, max_length=LONGEST, beam_size=48)


def assert_exhaustive(found, logits_after, rows):
    """`logits_after(row, ids)` is the uncached pass over all sequences `[count, LONGEST]`."""
    everything = [seq for size in range(LONGEST + 1) for seq in itertools.product(range(EOS), repeat=size)]
    padded = np.array([[*seq, *[EOS] * (LONGEST + 1 - len(seq))] for seq in everything])
    lengths = np.array([len(seq) + 1 for seq in everything])
    ids, scores = map(np.array, found)
    for row in range(rows):
        log_probs = tf.nn.log_softmax(logits_after(row, padded[:, :-1])[:, -LONGEST - 1 :]).numpy()
        each = np.take_along_axis(log_probs, padded[..., None], -1)[..., 0]
        wanted = (each * (np.arange(LONGEST + 1) < lengths[:, None])).sum(1) / ((5 + lengths) / 6) ** 0.6
        order = np.argsort(-wanted)
        assert_array_equal(ids[row, :40], padded[order, :-1])
        assert_allclose(scores[row, :40], wanted[order], atol=1e-4)
        assert (scores[row, 40:] == -1e9).all()
        assert (ids[row, 40:] == EOS).all()


def after(prompts, model):
    return lambda row, ids: model(np.concatenate([np.tile(prompts[row], (len(ids), 1)), ids], axis=1))


@pytest.mark.parametrize("attention", [None, SmearedAttention])
def test_beam_search_equals_exhaustive_search_for_a_language_model(attention):
    model = LanguageModel(attention=attention)
    assert_exhaustive(model.search(np.array([1, 2])), after([[1], [2]], model), rows=2)


def test_and_so_it_does_after_a_prompt():
    model, prompts = LanguageModel(relative_buckets=4), np.array([[0, 2, 1, 1], [2, 2, 1, 2]])
    _, cache = model.step(prompts[:, :-1], model.decoder.new_cache(2))
    assert_exhaustive(model.search(prompts[:, -1], cache), after(prompts, model), rows=2)


def test_and_inside_a_saved_function(tmp_path):
    model, module = LanguageModel(), tf.Module()
    module.weights = [weight.value for weight in model.weights]
    module.search = tf.function(model.search, input_signature=[tf.TensorSpec([None], "int32")])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_exhaustive(loaded.search([1, 2, 1]), after([[1], [2], [1]], model), rows=3)
    assert loaded.search(tf.zeros([0], "int32"))[1].shape == (0, 48)


def test_generate_equals_exhaustive_search_and_stays_within_learned_positions():
    model = small_model(vocab_size=V, positions="learned", max_positions=LONGEST + 1)
    source = np.array([[1, 2, 1, 3], [2, 3, 0, 0]])

    def logits_after(row, ids):
        return model((np.tile(source[row], (len(ids), 1)), np.pad(ids, [(0, 0), (1, 0)], constant_values=2)))

    assert_exhaustive(model.generate(source, beam_size=48), logits_after, rows=2)


def test_generate_stops_50_tokens_past_each_sources_length():
    model = small_model(output_bias=True)
    model.output_bias.assign(-50 * np.eye(20)[3])
    ids, _ = tf.function(model.generate)(tf.constant([[5, 6, 7, 3], [5, 3, 0, 0]]), beam_size=1)
    assert (ids.numpy() != 3).sum(-1).tolist() == [[53], [51]]
