"""However a batch is split, the update is one device's. SGD at rate 1 shows any difference at full size."""

import contextlib
import functools
import json
import platform
import re
import socket

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from keras_transformer import SequenceLoss, layers
from keras_transformer.errors import Adapted, UserError
from keras_transformer.optimization import chunked_loss, tensorflow_step
from keras_transformer.optimization.trainer import without_autotuning
from tests.model import paper
from tests.model.support import flat_weights, randomise, small_model, two_replicas, uneven_batch
from tests.support import ROOT, python, start

X, Y = uneven_batch()

# On replicas, XLA compiles the update by default, which takes longer the more weights there are.
FEW_WEIGHTS = {"use_bias": False, "rms_norm": True}
NO_XLA = {"jit_compile": False}  # for tests of the loss, whose plain SGD update other tests compile


def scope(replicas):
    return two_replicas().scope() if replicas == 2 else contextlib.nullcontext()


def fitted(replicas=1, batch_size=4, rows=4, sgd=None, model=None, loss=None, **compile_options):
    with scope(replicas):
        model = small_model(**(model or {}))
        optimizer = keras.optimizers.SGD(1.0, **(sgd or {}))
        model.compile(optimizer, loss and loss(), **compile_options)
    x = tuple(ids[:rows] for ids in X)
    return model, model.fit(x, Y[:rows], batch_size=batch_size, shuffle=False, verbose=0).history


def fit_steps(model, steps):
    """All in one epoch, because each epoch on replicas traces a new iterator."""
    x, y = tf.nest.map_structure(lambda ids: np.tile(ids, (steps, 1)), (X, Y))
    model.fit(x, y, batch_size=len(Y), shuffle=False, verbose=0)


@functools.cache
def by_hand(rows=4, smoothing=0.1, clip=None):
    """The weights after one step, and the loss, with none of our training code."""
    model = small_model()
    with tf.GradientTape() as tape:
        labels = tf.one_hot(Y[:rows], 20) * (1 - smoothing) + smoothing / 20
        losses = tf.nn.softmax_cross_entropy_with_logits(labels, model(tuple(ids[:rows] for ids in X)))
        loss = tf.reduce_mean(tf.boolean_mask(losses, Y[:rows] != 0))
    gradient = np.concatenate([np.ravel(tf.convert_to_tensor(g)) for g in tape.gradient(loss, model.weights)])
    if clip:
        assert np.linalg.norm(gradient) > clip
        gradient *= clip / np.linalg.norm(gradient)
    return flat_weights(model) - gradient, float(loss)


ACCUMULATE = {"gradient_accumulation_steps": 2}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"run_eagerly": True},
        {"replicas": 2},
        {"replicas": 2, "jit_compile": True},
        {"batch_size": 2, "sgd": ACCUMULATE},
        {"replicas": 2, "batch_size": 2, "sgd": ACCUMULATE, "steps_per_execution": 2},
    ],
    ids=str,
)
def test_the_update_is_one_devices(options):
    model, history = fitted(**options)
    weights, loss = by_hand()
    assert_allclose(flat_weights(model), weights, atol=1e-5, rtol=0)
    assert history["loss"] == [pytest.approx(loss, abs=1e-5)]
    assert int(model.optimizer.iterations.numpy()) == 1


OPTIMIZERS = {
    "AdamW": {"weight_decay": 0.3, "clipnorm": 0.05},
    "Nadam": {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_replica_ends_where_kerass_own_optimizer_does(name):
    def optimizer():
        return getattr(keras.optimizers, name)(0.1, epsilon=1e-3, **OPTIMIZERS[name])

    wanted, plain = small_model(**FEW_WEIGHTS), optimizer()
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = SequenceLoss()(Y, wanted(X))
        plain.apply(list(map(tf.convert_to_tensor, tape.gradient(loss, wanted.weights))), wanted.weights)
    with scope(2):
        model = small_model(**FEW_WEIGHTS)
        model.compile(optimizer())
    fit_steps(model, 2)
    for replica in (0, 1):
        found = np.concatenate([np.ravel(weight.value.values[replica]) for weight in model.weights])
        assert_allclose(found, flat_weights(wanted), atol=1e-5, rtol=0)


def test_a_strategy_of_one_device_makes_the_same_update():
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        model, _ = fitted()
    assert_allclose(flat_weights(model), by_hand()[0], atol=1e-5, rtol=0)


def test_central_storage_on_several_devices_is_refused_with_the_remedy():
    with tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"]).scope():
        model = small_model(**FEW_WEIGHTS)
        model.compile()
    with pytest.raises(UserError, match=r"CentralStorageStrategy does not keep.*MirroredStrategy"):
        model.fit(X, Y, verbose=0)


def test_a_schedule_that_xla_cannot_compile_still_runs():
    class InPython(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return tf.reshape(tf.numpy_function(lambda step: np.float32(step + 1), [step], "float32"), [])

    model = small_model()
    model.compile(keras.optimizers.SGD(InPython()), jit_compile=True)
    model.fit(X, Y, verbose=0)
    assert_allclose(flat_weights(model), by_hand()[0], atol=1e-5, rtol=0)


@pytest.fixture
def chunks(monkeypatch):
    """Cuts a batch's 28 positions into three chunks, and lists each use of that."""
    used, in_chunks = [], chunked_loss._in_chunks
    monkeypatch.setattr(chunked_loss, "MOST_LOGITS", 10 * 20)
    monkeypatch.setattr(chunked_loss, "_in_chunks", lambda *a: used.append(a[-1]) or in_chunks(*a))
    return used


@pytest.mark.parametrize(
    "options",
    [{"jit_compile": True}, {"replicas": 2, "model": {"dtype": "mixed_float16"}, **NO_XLA}],
    ids=str,
)
def test_the_loss_in_chunks_makes_the_same_update(options, chunks):
    model, history = fitted(**options)
    assert chunks
    assert_allclose(flat_weights(model), by_hand()[0], atol=1e-2 if "model" in options else 1e-5, rtol=0)
    assert history["loss"] == [pytest.approx(by_hand()[1], abs=1e-2 if "model" in options else 1e-5)]


def test_chunks_heed_weights_penalties_an_output_bias_and_accuracy(chunks):
    def fit(**options):
        model = small_model(output_bias=True, tie_embeddings=False)
        model.embedding.table.regularizer = keras.regularizers.L2(0.01)
        targets = np.where((Y != 0) & (np.arange(7) % 2 == 0), np.maximum(np.argmax(model(X), -1), 1), Y)
        model.compile(keras.optimizers.SGD(1.0), jit_compile=False, **options)
        history = model.fit(X, targets, sample_weight=Y % 3.0, shuffle=False, verbose=0).history
        return flat_weights(model), history["loss"] + history["accuracy"]

    whole = fit(weighted_metrics=["sparse_categorical_accuracy"])  # which needs the logits
    assert not chunks
    weights, figures = fit()
    assert set(chunks) == {3}
    assert_allclose(weights, whole[0], atol=1e-5, rtol=0)
    assert_allclose(figures, whole[1], atol=1e-5)
    assert figures[1] > 0.3


def test_a_replica_may_get_no_rows():
    model, _ = fitted(replicas=2, rows=1, **NO_XLA)
    assert_allclose(flat_weights(model), by_hand(rows=1)[0], atol=1e-5, rtol=0)


def test_clipping_sees_the_whole_gradient():
    model, _ = fitted(replicas=2, sgd={"global_clipnorm": 0.2})
    assert_allclose(flat_weights(model), by_hand(clip=0.2)[0], atol=1e-5, rtol=0)


def test_kerass_own_loss_and_metric_count_real_tokens_on_replicas():
    right = small_model()(X).numpy().argmax(-1)[Y != 0] == Y[Y != 0]
    model, history = fitted(
        replicas=2,
        loss=lambda: keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["sparse_top_k_categorical_accuracy", "accuracy"],
        **NO_XLA,
    )
    assert_allclose(flat_weights(model), by_hand(smoothing=0)[0], atol=1e-5, rtol=0)
    assert history["accuracy"] == [pytest.approx(right.mean())]
    top = np.argsort(-small_model()(X).numpy())[..., :5]
    assert history["sparse_top_k_categorical_accuracy"] == [
        pytest.approx((top == Y[..., None]).any(-1)[Y != 0].mean())
    ]


def test_evaluate_weighs_batches_by_their_tokens():
    with scope(2):
        model = small_model()
        model.compile()
    targets = np.where((Y != 0) & (np.arange(7) % 2 == 0), np.maximum(model(X).numpy().argmax(-1), 1), Y)
    logits = model(X).numpy()[Y != 0]
    wanted = np.eye(20)[targets[Y != 0]] * 0.9 + 0.1 / 20
    found = model.evaluate(X, targets, batch_size=2, verbose=0, return_dict=True)
    assert found["loss"] == pytest.approx(-(wanted * np.log(paper.softmax(logits))).sum(-1).mean(), abs=1e-5)
    assert 0 < found["accuracy"] == pytest.approx((logits.argmax(-1) == targets[Y != 0]).mean())


def test_sequence_loss_makes_a_users_own_model_exact_under_stock_fit():
    def weights_after(replicas):
        with scope(replicas):
            model = keras.Sequential([keras.Input((7,), dtype="int32"), layers.TokenEmbedding(20, 8)])
            model.add(layers.Decoder(1, d_ff=8, num_heads=2, dropout=0.0))
            model.add(keras.layers.Dense(20))
            randomise(model)
            model.compile(keras.optimizers.SGD(1.0), SequenceLoss())
        model.fit(X[1], Y, shuffle=False, verbose=0)
        return flat_weights(model)

    assert_allclose(weights_after(2), weights_after(1), atol=1e-5, rtol=0)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(("policy", "tolerance"), [("mixed_float16", 0.01), ("mixed_bfloat16", 0.1)])
def test_half_precision_is_close_to_float32(policy, tolerance, replicas):
    model, _ = fitted(replicas, model={"dtype": policy}, **NO_XLA)
    wanted, start = by_hand()[0], flat_weights(small_model())
    assert 0 < np.linalg.norm(flat_weights(model) - wanted) < tolerance * np.linalg.norm(wanted - start)
    empty = model((np.zeros((1, 3), "int32"),) * 2)
    assert empty.dtype == "float32"
    assert np.isfinite(empty).all()


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.filterwarnings("error::keras_transformer.errors.Adapted")
def test_an_overflow_skips_the_step_and_halves_the_loss_scale(replicas):
    with scope(replicas):
        model = small_model(dtype="mixed_float16", **FEW_WEIGHTS)
        adam = keras.optimizers.Adam()
        model.compile(keras.optimizers.LossScaleOptimizer(adam, initial_scale=2.0**30))
    before = flat_weights(model)
    fit_steps(model, 2)
    assert_array_equal(flat_weights(model), before)
    assert not any(np.any(moment.numpy()) for moment in adam._momentums)
    assert model.optimizer.dynamic_scale.numpy() == 2.0**28
    fit_steps(model, 20)
    assert np.isfinite(flat_weights(model)).all()
    assert np.abs(flat_weights(model) - before).max() > 1e-4


def test_one_replicas_nan_skips_the_step_on_both():
    with scope(2):
        model = small_model()
        model.compile("sgd")
    before = flat_weights(model)
    model.fit(X, Y, sample_weight=np.array([1, 1, 1, np.nan], "float32"), verbose=0)
    assert_array_equal(flat_weights(model), before)


def test_a_loss_that_is_not_finite_is_reported_as_that_and_skips_are_warned_of():
    model = small_model()
    model.compile(keras.optimizers.SGD(1e30))
    stop = keras.callbacks.TerminateOnNaN()
    with pytest.warns(Adapted, match="Skipped 1 update whose gradient was not finite"):
        history = model.fit(X, Y, validation_data=(X, Y), epochs=5, callbacks=[stop], verbose=0).history
    assert np.isfinite(history["loss"]).tolist() == [True, False]
    assert not np.isfinite(history["val_loss"]).any()


def test_an_optimizer_and_a_metric_may_be_made_outside_the_scope():
    with scope(2):
        model = small_model()
    sgd, accuracy = keras.optimizers.SGD(5.0), keras.metrics.SparseCategoricalAccuracy(name="accuracy")
    model.compile(sgd, metrics=[accuracy], jit_compile=True)
    sgd.learning_rate = 1.0
    history = model.fit(X, Y, shuffle=False, verbose=0).history
    assert_allclose(flat_weights(model), by_hand()[0], atol=1e-5, rtol=0)
    right = np.argmax(small_model()(X), -1) == Y
    assert history["accuracy"] == [pytest.approx(right[Y != 0].mean())]
    assert (int(sgd.iterations.numpy()), float(accuracy.result())) == (1, history["accuracy"][0])


def test_a_model_that_is_loaded_in_a_scope_trains_on_its_replicas(tmp_path):
    model = small_model()
    model.compile(keras.optimizers.SGD(1.0))
    model.save(tmp_path / "model.keras")
    with scope(2):
        model = keras.models.load_model(tmp_path / "model.keras")
    model.fit(X, Y, shuffle=False, verbose=0)
    assert len(model.weights[0].value.values) == 2
    assert_allclose(flat_weights(model), by_hand()[0], atol=1e-5, rtol=0)


def test_a_gpus_way_of_skipping_leaves_no_trace(monkeypatch):
    monkeypatch.setattr(tensorflow_step, "_is_host", lambda device: False)
    with scope(2):
        model = small_model()
        model.compile(keras.optimizers.SGD(1.0, momentum=0.9))
    for last in (np.nan, 1):
        model.fit(X, Y, sample_weight=np.array([1, 1, 1, last], "float32"), shuffle=False, verbose=0)
    assert_allclose(flat_weights(model), by_hand()[0], atol=1e-5, rtol=0)
    assert (model.skipped_updates, int(model.optimizer.iterations.numpy())) == (1, 2)


def test_r_drop_adds_the_symmetric_divergence_of_two_passes():
    def start():
        model = small_model(dropout=0.3)
        model.compile(keras.optimizers.SGD(0.0), r_drop=5.0)
        return model

    loss = start().fit(X, Y, shuffle=False, verbose=0).history["loss"][0]
    model = start()
    model.fit(X, Y, epochs=0, verbose=0)  # seeks to the same masks
    logits = model(tuple(np.concatenate([ids, ids]) for ids in X), training=True).numpy()
    p, q = (paper.softmax(half[Y != 0]) for half in np.split(logits, 2))
    wanted = np.eye(20)[Y[Y != 0]] * 0.9 + 0.1 / 20
    cross_entropy = -(wanted * (np.log(p) + np.log(q))).sum(-1)
    divergence = (p * np.log(p / q) + q * np.log(q / p)).sum(-1)
    assert divergence.mean() > 0.01
    assert loss == pytest.approx((cross_entropy + 5.0 / 2 * divergence).mean() / 2, abs=1e-4)


def test_batches_of_many_lengths_are_traced_a_fixed_number_of_times():
    traces = []

    def loss(y_true, y_pred):
        traces.append(1)
        return keras.losses.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True)

    def batches():
        for length in range(1, 31):
            ids = np.full((2, length), 5, "int32")
            yield (ids, ids), ids

    spec = tf.TensorSpec([None, None], "int32")
    data = without_autotuning(tf.data.Dataset.from_generator(batches, output_signature=((spec, spec), spec)))
    model = small_model(**FEW_WEIGHTS)
    model.compile("sgd", loss)
    model.fit(
        data.apply(tf.data.experimental.assert_cardinality(30)),
        validation_data=data.take(9),
        epochs=2,
        verbose=0,
    )
    assert len(traces) <= 5  # one to build, and two each for training and validation


def test_only_keras_compat_uses_private_keras_names():
    """Ruff sees `other._name`, but not `self._name`, an override or a string."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    model.optimizer.build(model.weights)
    owners = keras.Model(), model, model.layers[0], model.optimizer, keras.metrics.Mean()
    private = {name for owner in owners for name in dir(owner)} | {"_use_cached_eval_dataset"}
    found = {}
    for path in (ROOT / "keras_transformer").rglob("*.py"):
        source = path.read_text("utf-8")
        if re.search(r"^class .*\((keras\.|SequenceModel|BertTrainer|keras_compat\.)", source, re.MULTILINE):
            found[path.name] = private & set(re.findall(r'(?:\.|    def |")(_[a-z]\w+)', source))
    assert "_flatten_layers" in found.pop("keras_compat.py")
    assert {name: names for name, names in found.items() if names} == {}


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{one.getsockname()[1]}" for one in sockets]


def worker_configs():
    cluster = {"worker": free_addresses(2)}
    return [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in (0, 1)]


def test_two_worker_processes_make_one_devices_update(tmp_path):
    script = """
import sys, tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
import keras, numpy as np
from tests.model.support import flat_weights, small_model, uneven_batch
with strategy.scope():
    model = small_model()
    model.compile(keras.optimizers.SGD(1.0))
model.fit(tf.data.Dataset.from_tensor_slices(uneven_batch()).batch(4), verbose=0)
np.save(sys.argv[1], flat_weights(model))
"""
    workers = [
        start("-c", script, tmp_path / f"{i}.npy", TF_CONFIG=c) for i, c in enumerate(worker_configs())
    ]
    try:
        logs = [worker.communicate(timeout=300)[1] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], logs
    for index in (0, 1):
        assert_allclose(np.load(tmp_path / f"{index}.npy"), by_hand()[0], atol=1e-5, rtol=0)


def test_jax_makes_the_same_updates(tmp_path):
    script = """
import keras, numpy as np
from tests.model.support import flat_weights, small_model, uneven_batch
found = {}
def fit(name, model, sgd={}, **options):
    model.compile(keras.optimizers.SGD(1.0, **sgd))
    model.fit(*uneven_batch(), shuffle=False, verbose=0, **options)
    found[name] = flat_weights(model)
fit("accumulated", small_model(), {"gradient_accumulation_steps": 2}, batch_size=2)
fit("skipped", small_model(), sample_weight=np.array([1, 1, 1, np.nan], "float32"))
fit("float16", small_model(dtype="mixed_float16"))
from keras_transformer.optimization import chunked_loss
chunked_loss.MOST_LOGITS = 200
fit("in chunks", small_model())
keras.distribution.set_distribution(keras.distribution.DataParallel())
fit("two devices", small_model())
np.savez("found.npz", **found)
"""
    python("-c", script, cwd=tmp_path, KERAS_BACKEND="jax", JAX_NUM_CPU_DEVICES=2)
    found, wanted = np.load(tmp_path / "found.npz"), by_hand()[0]
    assert_allclose(found["accumulated"], wanted, atol=1e-5, rtol=0)
    assert_allclose(found["in chunks"], wanted, atol=1e-5, rtol=0)
    assert_allclose(found["two devices"], wanted, atol=1e-5, rtol=0)
    assert_allclose(found["float16"], wanted, atol=1e-2, rtol=0)
    assert_array_equal(found["skipped"], flat_weights(small_model()))


def test_jaxs_fused_attention_gives_equation_1():
    """No GPU is needed: where cuDNN is missing, JAX runs the same call with plain operations."""
    script = """
import jax, numpy as np
from keras import ops
from keras_transformer.layers import ScaledDotProductAttention, attention
from tests.model import paper
attention._on_jax_gpu = lambda: True
rng = np.random.default_rng(0)
query, key, value = (ops.cast(rng.normal(size=(2, 3, length, 8)), "bfloat16") for length in (8, 16, 16))
mask = rng.random((2, 1, 8, 16)) < 0.6
mask[0, 0, 1] = False
calls, kernel = [], jax.nn.dot_product_attention
jax.nn.dot_product_attention = lambda *args, **kwargs: calls.append(1) or kernel(*args, **kwargs)
found = ScaledDotProductAttention(dtype="mixed_bfloat16")(query, key, value, attention_mask=mask)
q, k, v, found = (np.asarray(x, "float32") for x in (query, key, value, found))
wanted = (paper.softmax(np.where(mask, q @ k.swapaxes(2, 3) / 8**0.5, -1e9)) * mask) @ v
assert calls and not found[0, :, 1].any()
np.testing.assert_allclose(found, wanted, atol=0.03)
"""
    python("-c", script, KERAS_BACKEND="jax")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="counts the page faults of its malloc")
def test_large_tensors_reuse_their_memory_unless_the_user_objects():
    script = """
import resource, keras_transformer, tensorflow as tf
def faults():
    tf.fill([2**24], 1.0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
first = faults()
print(faults() - first)
"""
    variables = {"TF_ENABLE_ONEDNN_OPTS": 0}  # oneDNN has a pool of its own
    kept = int(python("-c", script, **variables).stdout)
    returned = int(python("-c", script, **variables, TF_CPU_ALLOCATOR_USE_BFC="false").stdout)
    assert kept < returned / 4
