"""What Keras users do with a model, on `Transformer`, on `Bert` and on a functional model of our layers."""

import copy
import inspect
import pickle
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from tensorflow.python.data.ops import multi_device_iterator_ops

from keras_transformer import ParallelCorpus, SequenceLoss, Translator, layers
from keras_transformer.data.generated import generated_pairs
from keras_transformer.errors import UserError
from keras_transformer.models.weights import read_weights
from tests.bert.support import small_bert
from tests.model.support import flat_weights, randomise, small_model, two_replicas, uneven_batch
from tests.support import lines, python, unavailable

(SOURCE, SHIFTED), TARGET = uneven_batch()
LOGITS_LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def own_model():
    source, target = (keras.Input((None,), dtype="int32") for _ in range(2))
    embed, positions = layers.TokenEmbedding(20, 8), layers.PositionalEncoding()
    sizes = {"d_ff": 12, "num_heads": 2, "dropout": 0.0}
    memory = layers.Encoder(1, **sizes)(positions(embed(source)))
    output = layers.Decoder(1, **sizes)(positions(embed(target)), memory)
    return keras.Model((source, target), embed(output, reverse=True))


def prepared(kind):
    """A model with random weights, its inputs, its targets and a loss."""
    if kind == "bert":
        model, data = (
            small_bert(labels=["a", "b"], dropout=0.0),
            ((SOURCE, SOURCE * 0), np.array([0, 1, 1, 0])),
        )
    else:
        model, data = small_model() if kind == "transformer" else own_model(), ((SOURCE, SHIFTED), TARGET)
    randomise(model)
    return model, *data, LOGITS_LOSS if kind == "bert" else SequenceLoss()


KINDS = pytest.mark.parametrize("kind", ["transformer", "bert", "own"])


class Recorder:
    """Stands for a model, and notes which of its attributes are used."""

    def __init__(self, model):
        self.model, self.used = model, set()

    def __getattr__(self, name):
        self.used.add(name)
        return getattr(self.model, name)


# What a subclass implements or calls while it is built, and what Keras calls only from those tested below.
FOR_SUBCLASSES = {"add_metric", "add_variable", "add_weight", "call", "get_build_config", "symbolic_call"}
FOR_SUBCLASSES |= {"load_own_variables", "save_own_variables", "quantized_build", "quantized_call"}
FOR_SUBCLASSES |= {"rematerialized_call", "build_from_config", "train_step", "test_step", "predict_step"}
FOR_SUBCLASSES |= {"get_quantization_layer_structure"}


@KINDS
def test_every_public_method_of_a_keras_model_works(kind, tmp_path):
    plain, x, y, loss = prepared(kind)
    model, wanted = Recorder(plain), np.array(plain(x))
    shapes = tuple(part.shape for part in x)

    def assert_same(other):
        assert other is not plain
        assert_allclose(other(x), plain(x), atol=1e-6)

    printed = []
    model.summary(print_fn=printed.append, expand_nested=True, show_trainable=True)
    assert f"Total params: {model.count_params():,}" in printed[0]
    assert model.get_layer(index=-1) is plain.layers[-1]
    model.build(shapes)
    assert tuple(model.compute_output_shape(shapes)) == wanted.shape
    assert (
        model.compute_output_spec(tuple(keras.KerasTensor(s, "int32") for s in shapes)).shape == wanted.shape
    )
    assert (model.compute_mask(x, None) is None) == (kind != "transformer")
    assert_allclose(model.predict(x, batch_size=3, verbose=0), wanted, atol=1e-5)
    assert_allclose(model.predict_on_batch(x), wanted, atol=1e-5)
    state = [
        [one.value for one in part] for part in (plain.trainable_variables, plain.non_trainable_variables)
    ]
    assert_allclose(model.stateless_call(*state, x)[0], wanted, atol=1e-6)

    model.save_weights(tmp_path / "model.weights.h5")
    rebuilt = [model.from_config(model.get_config()), keras.models.model_from_json(model.to_json())]
    rebuilt.append(keras.models.clone_model(plain))
    rebuilt[0].set_weights(model.get_weights())
    rebuilt[1].load_weights(tmp_path / "model.weights.h5")
    rebuilt[2].set_weights(plain.get_weights())
    for other in (*rebuilt, pickle.loads(pickle.dumps(plain)), copy.deepcopy(plain)):
        assert_same(other)
    randomise(plain, seed=1)
    model.load_weights(tmp_path / "model.weights.h5")
    model.set_weights(plain.get_weights())
    assert_allclose(plain(x), wanted, atol=1e-6)

    model.compile(keras.optimizers.SGD(0.01), loss, metrics=["sparse_categorical_accuracy"])
    first = float(loss(y, wanted))
    assert model.evaluate(x, y, verbose=0)[0] == pytest.approx(first, rel=1e-5)
    model.reset_metrics()
    assert model.test_on_batch(x, y)[0] == pytest.approx(first, rel=1e-5)
    assert float(model.compute_loss(x, y, plain(x))) == pytest.approx(first, rel=1e-5)
    assert model.loss is loss  # `compile` puts it in place of a deprecated method
    with pytest.warns(UserWarning, match="deprecated"):
        assert float(model.compiled_loss(y, plain(x))) == pytest.approx(first, rel=1e-5)
    free = model.stateless_compute_loss(
        *state, [one.value for one in plain.metrics_variables], x, y, plain(x)
    )
    assert float(free[0]) == pytest.approx(first, rel=1e-5)
    assert model.compute_metrics(x, y, plain(x)).keys() == model.get_metrics_result().keys()
    model.reset_metrics()
    assert model.train_on_batch(x, y)[0] == pytest.approx(first, rel=1e-5)
    for make in (model.make_train_function, model.make_test_function, model.make_predict_function):
        make(force=True)
    assert model.fit(x, y, validation_split=0.25, shuffle=False, verbose=0).history.keys() >= {"val_loss"}
    assert plain.evaluate(x, y, verbose=0)[0] < first
    model.save(tmp_path / "model.keras")
    assert_same(keras.models.load_model(tmp_path / "model.keras"))
    tree, learned = model.get_state_tree("numpy_array"), flat_weights(plain)
    randomise(plain, seed=1)
    model.set_state_tree(tree)
    assert_array_equal(flat_weights(plain), learned)
    model.compile_from_config(model.get_compile_config())

    # Keras's `export` has its own test below, and so have the others.
    used = model.used | FOR_SUBCLASSES | {"export", "quantize", "quantization_summary", "add_loss"}
    public = {name for name, _ in inspect.getmembers(keras.Model, callable) if not name.startswith("_")}
    assert public - used == set()


@KINDS
def test_plot_model_draws_it(kind, tmp_path):
    if not shutil.which("dot"):
        unavailable("needs Graphviz")
    keras.utils.plot_model(prepared(kind)[0], tmp_path / "model.png", show_shapes=True, expand_nested=True)
    assert (tmp_path / "model.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("kind", ["transformer", "own"])  # a Bert's takes text: tests/bert/test_export.py
def test_export_writes_a_saved_model_for_any_lengths(kind, tmp_path):
    model, x, *_ = prepared(kind)
    model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(str(tmp_path))
    for inputs in (x, (x[0][:1, :2], x[1][:1, :3])):
        assert_allclose(loaded.serve(inputs), model(inputs), atol=1e-5)


@KINDS
@pytest.mark.filterwarnings("ignore:.*do not support quantization")
def test_a_quantised_model_stays_close_and_loads_as_it_was_saved(kind, tmp_path):
    model, x, *_ = prepared(kind)
    exact = np.array(model(x))
    model.quantize("int8")
    assert "int8" in model.quantization_summary(verbose=False)
    assert {weight.dtype for weight in model.weights if weight.name == "kernel"} == {"int8"}
    assert 0 < (model(x) - exact).numpy().std() < 0.05 * exact.std()
    model.save(tmp_path / "model.keras")
    assert_allclose(keras.models.load_model(tmp_path / "model.keras")(x), model(x), atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*do not support quantization")
def test_a_quantised_translator_still_translates_saves_and_exports(trained, tmp_path):
    translator, texts = Translator.load(trained / "model"), lines(trained / "test.en")[:30]
    exact = translator.search(texts)
    translator.model.quantize("int8")
    translator.save(tmp_path / "model")
    exported = tf.saved_model.load(str(translator.export(tmp_path / "export"))).signatures["serving_default"]
    live, stored = translator.search(texts), Translator.load(tmp_path / "model", engine="onnx").search(texts)
    for found in (live, stored):
        assert sum(one.text == other.text for one, other in zip(found, exact, strict=True)) >= 28
        assert max(abs(one.score - other.score) for one, other in zip(found, exact, strict=True)) > 1e-5
    served = exported(text=tf.constant(texts))["translation"].numpy()
    assert [text.decode() for text in served] == [one.text for one in stored]


class Penalised(layers.MultiHeadAttention):
    def call(self, query, value, cache=None, **kwargs):
        self.add_loss(0.5 * keras.ops.sum(self.query_dense.bias**2))
        return super().call(query, value, cache=cache, **kwargs)


@pytest.mark.parametrize("replicas", [False, True])
def test_regularisers_and_added_losses_count_once_in_the_loss_and_the_update(replicas):
    def step(attention, regulariser):
        with (two_replicas() if replicas else tf.distribute.get_strategy()).scope():
            model = small_model(attention=attention)
        model.embedding.table.regularizer = regulariser
        model.compile(keras.optimizers.SGD(0.1), run_eagerly=attention is None)  # a reference, so no graph
        history = model.fit((SOURCE, SHIFTED), TARGET, shuffle=False, verbose=0).history
        return history["loss"][0], read_weights(model)

    start = read_weights(small_model())
    penalised = [name for name in start if name.endswith(("query_dense.bias", "embedding.table"))]
    (plain_loss, plain), (loss, weights) = step(None, None), step(Penalised, keras.regularizers.L2(0.5))
    assert loss - plain_loss == pytest.approx(
        sum(0.5 * (start[name] ** 2).sum() for name in penalised), rel=1e-4
    )
    for name in start:
        assert_allclose(weights[name], plain[name] - 0.1 * start[name] * (name in penalised), atol=1e-5)


@KINDS
def test_the_stock_callbacks_work_together(kind, tmp_path):
    model, x, y, loss = prepared(kind)
    model.compile(keras.optimizers.SGD(0.1, use_ema=True), loss)
    callbacks = keras.callbacks
    history = model.fit(
        x,
        y,
        validation_data=(x, y),
        epochs=9,
        verbose=0,
        callbacks=[
            callbacks.SwapEMAWeights(swap_on_epoch=True),
            callbacks.ReduceLROnPlateau(patience=1, min_delta=99, factor=0.5),
            callbacks.LearningRateScheduler(lambda epoch, rate: rate),
            callbacks.EarlyStopping(patience=2, min_delta=99),
            callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
            callbacks.CSVLogger(tmp_path / "log.csv"),
            callbacks.TensorBoard(tmp_path / "board", histogram_freq=1, update_freq=1),
            callbacks.TerminateOnNaN(),
        ],
    ).history
    assert history["learning_rate"] == pytest.approx([0.1, 0.05, 0.025])
    assert len(lines(tmp_path / "log.csv")) == 4
    assert list((tmp_path / "board/validation").iterdir())
    best = keras.models.load_model(tmp_path / "best.keras")
    assert float(loss(y, best(x))) == pytest.approx(min(history["val_loss"]), rel=1e-4)


class Crash(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == 6:
            raise KeyboardInterrupt


@pytest.fixture(scope="module")
def twelve_steps(translator):
    """A function that trains a new model with some callbacks, and the weights that it gives with none."""
    batches = ParallelCorpus.from_pairs(generated_pairs(60)).batches(translator.tokenizer, tokens=128)

    def run(*callbacks):
        model = small_model(vocab_size=400, dropout=0.2)
        model.compile(keras.optimizers.Adam(0.01), jit_compile=False)
        model.fit(batches, epochs=3, steps_per_epoch=4, verbose=0, callbacks=list(callbacks))
        return flat_weights(model)

    return run, run()


@pytest.mark.parametrize("save_freq", ["epoch", 1])
def test_backup_and_restore_gives_the_weights_of_an_unbroken_run(twelve_steps, tmp_path, save_freq):
    run, unbroken = twelve_steps
    with pytest.raises(KeyboardInterrupt):
        run(keras.callbacks.BackupAndRestore(tmp_path, save_freq), Crash())
    assert_array_equal(run(keras.callbacks.BackupAndRestore(tmp_path, save_freq)), unbroken)


def test_one_cpu_under_a_strategy_gets_the_same_batches_without_prefetching(translator, monkeypatch):
    batches = ParallelCorpus.from_pairs(generated_pairs(60)).batches(translator.tokenizer, tokens=128)
    monkeypatch.delattr(multi_device_iterator_ops, "OwnedMultiDeviceIterator")

    def run(strategy):
        with strategy.scope():
            model = small_model(vocab_size=400)
            model.compile(keras.optimizers.SGD(0.1), jit_compile=False)
        history = model.fit(batches, epochs=2, steps_per_epoch=2, validation_data=batches, verbose=0).history
        return [*flat_weights(model), *history["val_loss"]]

    assert_allclose(
        run(tf.distribute.MirroredStrategy(["CPU:0"])), run(tf.distribute.get_strategy()), atol=1e-5
    )


@pytest.mark.parametrize(
    "loss",
    [
        "sparse_categorical_crossentropy",
        keras.losses.sparse_categorical_crossentropy,
        keras.losses.SparseCategoricalCrossentropy(),
    ],
)
def test_a_loss_that_takes_probabilities_is_refused(loss):
    with pytest.raises(UserError, match="from_logits=True"):
        small_model().compile("adam", loss)


@pytest.mark.parametrize("wrong", [999, -1, -100, 2.7])
@pytest.mark.parametrize("part", range(3))
def test_fit_names_a_wrong_id_under_xla_too_before_any_update(wrong, part):
    model, arrays = small_model(), [one.astype(type(wrong)) for one in (SOURCE, SHIFTED, TARGET)]
    arrays[part][3, 0], before = wrong, flat_weights(model)
    model.compile(jit_compile=True)
    with pytest.raises(UserError, match=f"{['source', 'decoder input', 'target'][part]} ids hold {wrong},"):
        model.fit(tuple(arrays[:2]), arrays[2], verbose=0)
    assert_array_equal(flat_weights(model), before)


@pytest.mark.parametrize("kind", ["transformer", "bert"])
@pytest.mark.parametrize("method", ["fit", "evaluate"])
def test_empty_data_is_refused(kind, method):
    model, x, y, loss = prepared(kind)
    model.compile("sgd", loss)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(2)
    for data in (((x[0][:0], x[1][:0]), y[:0]), [dataset.take(0)], [dataset.filter(lambda *_: False)]):
        with pytest.raises(UserError, match="is empty"):
            getattr(model, method)(*data, verbose=0)


def test_predict_on_training_batches_says_what_to_call(translator):
    batches = ParallelCorpus.from_pairs(generated_pairs(9)).batches(translator.tokenizer)
    with pytest.raises(UserError, match="translate"):
        translator.model.predict(batches)


def test_on_pytorch_a_translator_names_the_backend(trained):
    script = "import sys, keras_transformer as kt; kt.Translator.load(sys.argv[1]).model"
    assert (
        "or jax, not torch" in python("-c", script, trained / "model", status=1, KERAS_BACKEND="torch").stderr
    )
