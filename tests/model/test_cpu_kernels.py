"""The train step's kernels for a CPU, against automatic differentiation of the layers themselves."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from keras_transformer import SequenceLoss, Transformer
from keras_transformer.optimization import cpu_kernels
from tests.model.support import (
    RECENT,
    NearbyAttention,
    flat_weights,
    randomise,
    small_model,
    uneven_batch,
)

(SOURCE, SHIFTED), Y = uneven_batch()
# The last row's second target sentence has no source, so all its keys are masked.
SEGMENTS = np.where(SOURCE != 0, [1, 1, 1, 2, 2], 0), np.where(Y != 0, [1, 2, 2, 2, 2, 2, 2], 0)
X = SOURCE, SHIFTED, *(one.astype("int32") for one in SEGMENTS)
WEIGHTS = (Y % 3).astype("float32")

CASES = {
    "recent": RECENT["all"] | {"norm": "pre", "output_bias": True},
    "t5 with adapters": {"positions": "relative", "rms_norm": True, "use_bias": False, "lora": 2},
    "own attention": {"attention": NearbyAttention, "positions": "rotary"},
}


@pytest.fixture
def used(monkeypatch):
    """The names of the kernels that have been traced."""
    names = set()

    def watch(name, kernel):
        monkeypatch.setattr(cpu_kernels, name, lambda *a, **k: names.add(name) or kernel(*a, **k))

    for name in ("normalized", "_narrowed", "rotated", "_attended", "output_loss"):
        watch(name, getattr(cpu_kernels, name))
    return names


def stepped(model, **options):
    """The weights after a step of SGD at rate 1, and the step's logs."""
    model.compile(keras.optimizers.SGD(1.0), **options)
    history = model.fit(X, Y, sample_weight=WEIGHTS, shuffle=False, verbose=0).history
    return flat_weights(model), history


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_make_the_layers_own_update(case, used):
    options = dict(CASES[case])
    rank = options.pop("lora", None)
    model, wanted = small_model(**options), small_model(**options)
    for one in (model, wanted) if rank else ():
        one.enable_lora(rank)
        randomise(one)
    with tf.GradientTape() as tape:
        loss = SequenceLoss()(Y, wanted(X), WEIGHTS)
    for weight, gradient in zip(
        wanted.trainable_weights, tape.gradient(loss, wanted.trainable_weights), strict=True
    ):
        weight.assign_sub(tf.convert_to_tensor(gradient))

    weights, history = stepped(model, jit_compile=True)
    assert used >= {"normalized", "_narrowed", "output_loss"}
    assert ("_attended" in used) == ("attention" not in options)
    assert ("rotated" in used) == (case == "recent")
    assert_allclose(weights, flat_weights(wanted), atol=1e-5, rtol=0)
    assert history["loss"] == [pytest.approx(float(loss), abs=1e-5)]
    assert_allclose(model(X), wanted(X), atol=1e-3)  # the model itself has kept its own methods


def test_a_users_subclass_is_trained_through_its_own_layers(used):
    class Own(Transformer):
        pass

    model = Own(small_model().config)
    model.compile()
    traced = tf.function(lambda: model._objective.forward((X, Y), training=True).total, jit_compile=True)
    traced.get_concrete_function()
    assert not used
