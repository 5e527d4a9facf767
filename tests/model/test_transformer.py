import dataclasses
import json

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_transformer import Tokenizer, Transformer, TransformerConfig, Translator, WarmupSchedule
from keras_transformer.data.generated import generated_pairs
from keras_transformer.errors import UserError
from keras_transformer.models.weights import read_weights
from tests.model import paper
from tests.model.support import RECENT, NearbyAttention, flat_weights, small_model, uneven_batch
from tests.support import python

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VARIANTS = {
    "paper": {"num_layers": 2},
    "pre_norm": {"norm": "pre", "num_decoder_layers": 2},
    "other_widths": {"d_k": 3, "d_v": 5, "positions": "learned", "target_vocab_size": 23},
    "ablated": {"norm": "absent", "positions": "absent"},
    "window": {"window": 2, "num_layers": 2},
    **RECENT,
    "rotary window": {"positions": "rotary", "window": 2},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_the_papers_equations(variant):
    model = small_model(**VARIANTS[variant])
    (source, shifted), _ = uneven_batch()
    got = model((source, shifted)).numpy()
    for row in range(4):
        wanted = paper.logits(
            model.config, read_weights(model), *(np.trim_zeros(x[row]) for x in (source, shifted))
        )
        assert_allclose(got[row, : len(wanted)], wanted, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "variant", [*VARIANTS.values(), {"attention": NearbyAttention}, {"window": 1, "positions": "relative"}]
)
def test_cached_steps_equal_the_whole_pass_with_several_beams_a_sentence(variant):
    model = small_model(**variant)
    (source, _), _ = uneven_batch()
    rng, shifted = np.random.default_rng(1), np.zeros((12, 0), "int32")
    cache = model.decoder.new_cache(4, model.encode(source)).reorder(np.arange(4).repeat(3).reshape(4, 3))
    for position in range(10):
        parents = np.arange(12) // 3 * 3 + rng.integers(0, 3, 12)
        shifted = np.concatenate([shifted[parents], rng.integers(1, 20, (12, 1))], axis=1)
        logits, cache = model.decode(shifted[:, -1:], cache=cache.reorder(parents.reshape(4, 3)))
        if position in (0, 3, 9):
            wanted = model((np.repeat(source, 3, axis=0), shifted))[:, -1:]
            assert_allclose(logits, wanted, atol=2e-5, rtol=1e-4)


def test_the_two_halves_make_the_model_and_the_memory_carries_its_padding():
    model, ((source, shifted), _) = small_model(), uneven_batch()
    memory, wanted = model.encode(source), model((source, shifted))
    assert_allclose(model.decode(shifted, memory), wanted, atol=1e-6)
    assert_allclose(model.decode(shifted, np.array(memory), memory_mask=source != 0), wanted, atol=1e-6)
    assert np.abs(model.decode(shifted, np.array(memory)) - wanted).max() > 0.01


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"positions": "learned"},
        {"attention": NearbyAttention},
        {"attention": NearbyAttention, "window": 1},
        RECENT["all"],
    ],
)
def test_packed_sentences_do_not_see_each_other(variant):
    model = small_model(**variant)
    rows = [[5, 6, 3, 7, 3, 0]], [[2, 8, 2, 9, 4, 0]], [[1, 1, 1, 2, 2, 0]], [[1, 1, 2, 2, 2, 0]]
    packed = model(tuple(map(np.array, rows)))[0]
    assert_allclose(packed[:2], model((np.array([[5, 6, 3]]), np.array([[2, 8]])))[0], atol=1e-5)
    assert_allclose(packed[2:5], model((np.array([[7, 3]]), np.array([[2, 9, 4]])))[0], atol=1e-5)


def test_a_model_with_a_window_loads_scores_and_translates(tmp_path):
    tokenizer = Tokenizer.train([text for pair in generated_pairs(200) for text in pair], vocab_size=400)
    model = small_model(window=2, vocab_size=tokenizer.vocab_size)
    Translator(model, tokenizer).save(tmp_path)
    translator = Translator.load(tmp_path)
    texts = [" ".join(side) for side in zip(*generated_pairs(4), strict=True)]
    source, target = tokenizer.encode(texts)
    logits = paper.logits(model.config, read_weights(model), [*source, 3], [2, *target])
    wanted = np.log(paper.softmax(logits))[range(len(logits)), [*target, 3]].sum()
    assert translator.score(texts[:1], texts[1:])[0].log_probability == pytest.approx(wanted, rel=1e-4)
    assert translator.search(texts[:1])[0].text


def test_a_later_target_does_not_move_earlier_logits():
    model, source = small_model(), np.array([[5, 6]])
    first, second = (model((source, np.array([[2, 7, last]])))[0] for last in (8, 9))
    assert_allclose(first[:2], second[:2], atol=0)
    assert np.abs(first[2] - second[2]).max() > 0.01


def test_padding_may_be_the_last_id_and_the_start():
    model = small_model(pad_id=19, bos_id=19, eos_id=0)
    padded = model((np.array([[5, 0, 19, 19]]), np.array([[19, 7, 19]])))
    assert_allclose(
        padded[0, :2], paper.logits(model.config, read_weights(model), [5, 0], [19, 7]), atol=2e-5
    )
    assert padded._keras_mask.numpy().tolist() == [[True, True, False]]


def test_the_base_models_parameters_add_up():
    d, d_ff = 512, 2048
    attention, feed_forward, norm = 4 * (d * d + d), 2 * d * d_ff + d_ff + d, 2 * d
    wanted = (
        37000 * d + 6 * (attention + feed_forward + 2 * norm) + 6 * (2 * attention + feed_forward + 3 * norm)
    )
    assert Transformer(TransformerConfig.preset("base")).count_params() == wanted == 63_082_496


def test_the_schedule_is_equation_3():
    for iterations in (0, 1, 3999, 4000, 99_999):
        step = iterations + 1
        wanted = 512**-0.5 * min(step**-0.5, step * 4000**-1.5)
        assert float(WarmupSchedule(512)(iterations)) == pytest.approx(wanted, rel=1e-5)
    linear = WarmupSchedule(512, warmup_steps=2, peak_rate=0.6, total_steps=4)
    assert [float(linear(i)) for i in range(6)] == pytest.approx([0.3, 0.6, 0.4, 0.2, 0, 0])


@pytest.mark.parametrize(
    ("preset", "norm", "warmup_steps", "peak", "beta_2"),
    [
        ("tiny", "pre", 100, 0.005, 0.999),
        ("student", "pre", 100, 0.005, 0.999),
        ("small", "pre", 500, (256 * 500) ** -0.5, 0.9975),
        ("small", "post", 500, (256 * 4000) ** -0.5, 0.98),
        ("base", "post", 4000, (512 * 4000) ** -0.5, 0.98),
        ("big", "post", 4000, (1024 * 4000) ** -0.5, 0.98),
    ],
)
def test_compile_warms_up_by_size_and_as_the_paper_for_its_models(preset, norm, warmup_steps, peak, beta_2):
    model = small_model()
    model.config = TransformerConfig.preset(preset, norm=norm)  # this saves making the large weights
    model.compile()
    assert model.optimizer.beta_2 == pytest.approx(beta_2, abs=1e-4)
    for step, share in (1, 1 / warmup_steps), (warmup_steps, 1), (4 * warmup_steps, 0.5):
        model.optimizer.iterations.assign(step - 1)
        assert float(model.optimizer.learning_rate) == pytest.approx(share * peak, rel=1e-5)


def test_a_keras_file_keeps_its_own_schedule(tmp_path):
    model = small_model()
    model.compile(keras.optimizers.Adam(WarmupSchedule(8)))
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert float(loaded.optimizer.learning_rate) == pytest.approx(8**-0.5 * 4000**-1.5, rel=1e-5)


def test_configs_are_frozen_and_validated():
    config = TransformerConfig.preset("big", dropout=0.2)
    assert (config.d_model, config.d_ff, config.num_heads, config.dropout) == (1024, 4096, 16, 0.2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.d_model = 1
    for overrides, message in [
        ({"d_modle": 8}, "Did you mean 'd_model'"),
        ({"num_layers": 0}, "num_layers is 0"),
        ({"label_smoothing": "0.1"}, "label_smoothing is '0.1'"),
        ({"pad_id": 4000}, "outside the vocabulary"),
    ]:
        with pytest.raises(UserError, match=message):
            TransformerConfig.preset("tiny", **overrides)


def test_a_compiled_model_goes_on_in_a_new_process_as_if_it_had_not_stopped(tmp_path):
    model = small_model(dropout=0.2, attention=NearbyAttention, use_bias=False)  # fewer weights to trace
    model.compile(keras.optimizers.Adam(WarmupSchedule(8, warmup_steps=50)))
    model.fit(*uneven_batch(), epochs=2, shuffle=False, verbose=0)
    model.save(tmp_path / "model.keras")
    before = flat_weights(model)
    script = """
import json, keras, tensorflow as tf
from tests.model.support import flat_weights, uneven_batch
# The test's own process has no graph optimiser, which would round differently.
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
model = keras.models.load_model("model.keras")
model.fit(*uneven_batch(), epochs=2, shuffle=False, verbose=0)
print(json.dumps([flat_weights(model).tolist(), type(model.encoder.layers[0].self_attention).__name__]))
"""
    weights, attention = json.loads(python("-c", script, cwd=tmp_path).stdout)
    model.fit(*uneven_batch(), epochs=2, shuffle=False, verbose=0)
    assert attention == "NearbyAttention"
    assert np.abs(flat_weights(model) - before).max() > 1e-3
    assert_allclose(weights, flat_weights(model), rtol=0, atol=1e-7)


def test_a_newer_keras_file_is_refused():
    config = small_model().get_config()
    assert config["format_version"] == 1
    with pytest.raises(UserError, match=r"format version 2.*Upgrade"):
        Transformer.from_config(config | {"format_version": 2})


def test_what_is_stored_lists_every_option():
    for model in small_model(), small_model(**RECENT["all"], scale_embeddings=False, embedding_norm=True):
        stored = model.get_config()["config"]
        assert {"rotary_base": 10000, **stored} == dataclasses.asdict(model.config)
        assert ("rotary_base" in stored) == (model.config.positions == "rotary")  # earlier releases refuse it
        assert model.encoder.get_config().items() >= model.config.layer_options().items()


def test_any_one_class_registers_all_the_others(tmp_path):
    model = small_model()
    model.compile()
    model.save(tmp_path / "model.keras")
    script = (
        "from keras_transformer import WarmupSchedule; import keras; keras.models.load_model('model.keras')"
    )
    assert "Warning" not in python("-c", script, cwd=tmp_path).stderr
