"""Muon and weight decay, against Keras's own optimizers."""

import contextlib
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from keras_transformer import SequenceLoss
from keras_transformer.errors import UserError
from keras_transformer.models.weights import named_weights
from keras_transformer.optimization import muon
from keras_transformer.optimization.muon import orthogonalized
from keras_transformer.training import checkpoints
from keras_transformer.training.recipe import Recipe
from keras_transformer.training.run import make_optimizer
from tests.model.support import flat_weights, small_model, two_replicas, uneven_batch
from tests.support import python

X, Y = uneven_batch()
RATE, DECAY, STEPS = 0.01, 0.5, 3
# Without biases: a key's has no gradient but rounding noise, which Adam would follow at full size.
MODEL = {"use_bias": False, "tie_embeddings": False}


@functools.cache
def by_keras(name, adam_factor=1, **betas):
    """The weights after a few steps, with one of Keras's optimizers for the kernels and Adam for the rest."""
    model, adam = small_model(**MODEL), {"beta_1": 0.9, "beta_2": 0.98, "epsilon": 1e-9} | betas
    if name == "muon":
        own = keras.optimizers.Muon(RATE, weight_decay=DECAY)
    else:
        own = keras.optimizers.AdamW(RATE, weight_decay=DECAY, **adam)
    kernels = [weight for weight in model.weights if weight.name == "kernel"]
    tables = [weight for weight in model.weights if weight.name != "kernel" and weight.ndim == 2]
    norms = [weight for weight in model.weights if weight.ndim == 1]
    assert {tuple(one.shape) for one in kernels} == {(8, 8), (8, 12), (12, 8)}
    optimizers = own, keras.optimizers.Adam(adam_factor * RATE, **adam), keras.optimizers.Adam(RATE, **adam)
    parts = [kernels, tables, norms]
    for _ in range(STEPS):
        with tf.GradientTape() as tape:
            loss = SequenceLoss()(Y, model(X))
        for optimizer, weights, gradients in zip(optimizers, parts, tape.gradient(loss, parts), strict=True):
            optimizer.apply(list(map(tf.convert_to_tensor, gradients)), weights)
    return flat_weights(model)


def fitted(name, replicas=1, accumulate=1, xla=False, **settings):
    with two_replicas().scope() if replicas == 2 else contextlib.nullcontext():
        model = small_model(**MODEL)
        recipe = Recipe(optimizer=name, weight_decay=DECAY, accumulate=accumulate, **settings)
        optimizer = make_optimizer(model, recipe)
        optimizer.learning_rate = RATE
        model.compile(optimizer, jit_compile=xla)
    x = tuple(np.tile(ids, (STEPS, 1)) for ids in X)
    model.fit(x, np.tile(Y, (STEPS, 1)), 4 // accumulate, shuffle=False, verbose=0)
    return model


@pytest.mark.parametrize(
    ("name", "options"), [("muon", {"xla": True}), ("muon", {"replicas": 2, "accumulate": 2}), ("adam", {})]
)
def test_every_replica_ends_where_kerass_optimizers_do(name, options):
    model, wanted = fitted(name, **options), by_keras(name)
    for replica in range(options.get("replicas", 1)):
        copies = (getattr(weight.value, "values", [weight.value])[replica] for weight in model.weights)
        assert_allclose(np.concatenate(list(map(np.ravel, copies))), wanted, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("name", "more"), [("muon", {"adam_factor": 2.0}), ("adam", {})])
def test_a_recipe_sets_adams_betas_and_the_embeddings_rate_beside_muon(name, more):
    settings = {"beta_1": 0.5, "beta_2": 0.7, **more}
    assert_allclose(flat_weights(fitted(name, **settings)), by_keras(name, **settings), atol=4e-5, rtol=0)


def test_jax_makes_the_same_updates(tmp_path):
    script = (
        "import sys, numpy; from tests.training.test_muon import *; "
        "numpy.save(sys.argv[1], flat_weights(fitted('muon', xla=True)))"
    )
    python("-c", script, tmp_path / "weights.npy", KERAS_BACKEND="jax")
    assert_allclose(np.load(tmp_path / "weights.npy"), by_keras("muon"), atol=2e-5, rtol=0)


@pytest.mark.parametrize(("in_bfloat16", "rounding"), [(False, 1e-4), (True, 0.03)])
@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (16, 24)])
def test_each_matrix_keeps_its_singular_vectors_and_gets_values_near_one(shape, in_bfloat16, rounding):
    matrices = np.random.default_rng(0).normal(size=(3, *shape)) * np.reshape([1e-3, 1e3, 0], (3, 1, 1))
    found = orthogonalized(keras.ops.convert_to_tensor(matrices, "float32"), in_bfloat16).numpy()
    assert not found[2].any()
    for matrix, result in zip(matrices[:2], found, strict=False):
        left, _, right = np.linalg.svd(matrix, full_matrices=False)
        values = left.T @ result @ right.T
        assert_allclose(values, np.diag(values.diagonal()), atol=rounding)
        assert_allclose(values.diagonal(), 1, atol=0.35)


def test_a_run_keeps_its_optimizer_and_stores_no_velocity_for_a_matrix(train, corpus, tmp_path):
    train(*corpus, "--steps", 1, optimizer="muon", holdout=0)
    stored = checkpoints.newest_good(tmp_path / "model/training/checkpoints").arrays
    names = set(named_weights(small_model(norm="pre")))
    assert {name for name in names if f"velocity/{name}" not in stored} == {n for n in names if "kernel" in n}
    with pytest.raises(UserError, match="optimizer=muon, not adam"):
        train(*corpus, "--steps", 4, optimizer="adam", holdout=0)


@pytest.mark.parametrize("shape", [(32, 128), (128, 32)])
def test_a_cpu_and_a_gpu_orthogonalise_alike_even_if_the_rank_is_low(shape, monkeypatch):
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(2, shape[0], 32)), rng.normal(size=(2, 32, shape[1]))
    matrices = keras.ops.convert_to_tensor(left * 0.5 ** np.arange(32) @ right, "float32")
    on_a_cpu = orthogonalized(matrices)
    monkeypatch.setattr(muon, "has_only_cpus", lambda: False)
    assert_allclose(on_a_cpu, orthogonalized(matrices), atol=1e-4)
