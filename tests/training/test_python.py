"""What the commands do, done from Python."""

import json

import keras
import numpy as np
import pytest
import sacrebleu
import tensorflow as tf

import keras_transformer
from keras_transformer import BleuCallback, ParallelCorpus, Tokenizer, Translator
from keras_transformer.data.generated import generated_pairs
from keras_transformer.errors import Adapted, UserError
from keras_transformer.models.weights import read_weights
from tests.model.support import flat_weights, small_model, two_replicas, uneven_batch
from tests.pretrained import models
from tests.support import command, write_pairs

PAIRS = generated_pairs(300)
CORPUS, VALID = ParallelCorpus.from_pairs(PAIRS[20:]), ParallelCorpus.from_pairs(PAIRS[:20])
SMALL = {"num_layers": 1, "d_model": 16, "d_ff": 32, "vocab_size": 400, "tokens": 256, "xla": False}
RECENT = {"positions": "rotary", "num_key_value_heads": 2, "gated": True, "tie_embeddings": False}


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    models.t5(folder := tmp_path_factory.mktemp("t5"))
    return Translator.from_pretrained(folder, prefix="two:", languages=("en", "de"))


def test_train_gives_the_commands_model_and_resumes_only_on_the_same_pairs(tmp_path, short_runs):
    # This process must run the command's own graph, traced and optimised for one device, to round as it does.
    short_runs["run_eagerly"] = False
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
    settings = {**SMALL, **RECENT, "valid_size": 2, "max_length": 60}
    settings["dropout"] = 0.1
    settings["use_bias"] = False  # a key's bias has no gradient but rounding, which Adam would follow
    flags = [f"--set={name}={str(value).lower()}" for name, value in settings.items()]
    files = write_pairs(tmp_path / "train", PAIRS[20:])
    command("train", *files, "--preset=tiny", "--steps=4", *flags, "--out", tmp_path / "command")
    found = keras_transformer.train(CORPUS, tmp_path / "python", preset="tiny", steps=4, **settings)
    assert vars(found.model.config).items() >= RECENT.items()
    wanted = Translator.load(tmp_path / "command").model
    np.testing.assert_allclose(flat_weights(found.model), flat_weights(wanted), atol=1e-6)
    other = ParallelCorpus.from_pairs(PAIRS[:-20])
    with pytest.raises(UserError, match="Repeat its call"):
        keras_transformer.train(other, tmp_path / "python", steps=6)
    keras_transformer.train(CORPUS, tmp_path / "python", steps=6)
    assert json.loads((tmp_path / "python/metrics.jsonl").read_text().splitlines()[-1])["step"] == 6


def test_runs_of_other_sizes_follow_each_other_and_a_strategy_of_the_users(tmp_path):
    with two_replicas().scope():
        model = small_model()
        model.compile(jit_compile=False)
    model.fit(*uneven_batch(), verbose=0)
    for d_ff in (8, 12):
        settings = {**SMALL, "d_ff": d_ff, "holdout": 0, "dropout": 0}
        found = keras_transformer.train(CORPUS, tmp_path / str(d_ff), steps=1, **settings)
        assert found.model.config.d_ff == d_ff


def compiled():
    (model := small_model()).compile()
    return model


def touched(path):
    path.touch()
    return path


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda out: keras_transformer.train(PAIRS, out), "must be a ParallelCorpus"),
        (lambda out: keras_transformer.train(CORPUS, out, dropuot=0.1), "Did you mean 'dropout'"),
        (lambda out: keras_transformer.train(CORPUS, out, lora_rank=2), "with `parent`"),
        (lambda out: keras_transformer.train(CORPUS, out, weights=[1, 2]), "one positive weight"),
        (lambda out: ParallelCorpus.from_pairs(PAIRS, languages="en"), r"languages=\('en', 'de'\)"),
        (lambda out: BleuCallback(small_model(), VALID), "takes a Translator"),
        (lambda out: CORPUS.dataset("vocabulary.model"), "tokenizer has the type str"),
        (lambda out: Tokenizer.load(out), "There is no file"),
        (lambda out: Tokenizer.train(CORPUS, 400).save(out), "is a folder"),
        (lambda out: Tokenizer.train(CORPUS, 400).decode([5, 6]), r"pass \[ids\]"),
        (lambda out: small_model().generate(np.array([5, 3])), r"ids\[None\]"),
        (lambda out: small_model().predict((np.array([[999]]),) * 2), "source ids hold 999"),
        (lambda out: small_model().predict((np.zeros((0, 2), "int32"),) * 2), "is empty"),
        (lambda out: compiled().fit(CORPUS), r"corpus\.batches"),
        (lambda out: Translator.load(touched(out / "model.keras")), "holds no tokenizer"),
        (lambda out: Translator.load(touched(out / "manifest.json")), "one file of a model"),
    ],
)
def test_errors_name_arguments_and_no_flags(tmp_path, mistake, message):
    with pytest.raises(UserError, match=message) as error:
        mistake(tmp_path)
    assert "--" not in str(error.value).replace(str(tmp_path), "")


@pytest.mark.usefixtures("short_runs")
def test_a_translators_batches_have_its_prefix_and_others_bring_a_warning(t5):
    (source, *_), _ = t5.batches(VALID, tokens=512).for_model(t5.model.config).batch(0)
    prefix = t5.tokenizer.encode(["two:"])[0]
    assert source[0, : len(prefix)].tolist() == prefix
    t5.model.compile(jit_compile=False)
    with pytest.warns(Adapted, match=r"prefix 'two:'.*translator\.batches"):
        t5.model.evaluate(VALID.batches(t5.tokenizer, tokens=512), verbose=0)


@pytest.mark.usefixtures("short_runs")
def test_lora_trains_only_adapters_and_they_survive_every_kind_of_file(translator, tmp_path):
    model = small_model(vocab_size=400)
    tuned, ids, before = (
        Translator(model, translator.tokenizer),
        (np.array([[5, 3]]),) * 2,
        read_weights(model),
    )
    untuned = tuned.score(["dog"], ["Hund"])
    model.enable_lora(2)
    model.compile(keras.optimizers.Adam(0.05), jit_compile=False)
    model.fit(tuned.batches(CORPUS, tokens=256), steps_per_epoch=3, verbose=0)
    after = read_weights(model)
    assert all(np.array_equal(after[name], before[name]) for name in before)
    assert np.abs(model(ids) - small_model(vocab_size=400)(ids)).max() > 0.1
    tuned.save(tmp_path / "folder")
    (wanted,) = Translator.load(tmp_path / "folder", engine="onnx").score(["dog"], ["Hund"])
    assert tuned.score(["dog"], ["Hund"])[0].log_probability == pytest.approx(
        wanted.log_probability, rel=1e-4
    )
    assert abs(wanted.log_probability - untuned[0].log_probability) > 0.1
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(Translator.load(tmp_path / "folder").model(ids), model(ids), atol=1e-4)
    for one in (model, loaded):
        one.fit(tuned.batches(CORPUS, tokens=256), steps_per_epoch=2, verbose=0)
    np.testing.assert_allclose(loaded(ids), model(ids), atol=1e-5)
    with pytest.raises(UserError, match="once, and before compile"):
        model.enable_lora(2)


@pytest.mark.usefixtures("short_runs")
def test_bleu_callback_scores_the_weights_of_each_epoch_for_early_stopping(trained):
    translator, (sources, references) = Translator.load(trained / "model"), zip(*PAIRS[:20], strict=True)
    translator.model.compile(keras.optimizers.Adam(0.01), jit_compile=False)
    harmful = ParallelCorpus.from_pairs([(source, source) for source, _ in PAIRS])
    stopping = keras.callbacks.EarlyStopping("val_bleu", mode="max", patience=2, restore_best_weights=True)
    callbacks = [BleuCallback(translator, VALID), stopping]
    history = translator.model.fit(
        translator.batches(harmful, tokens=256), epochs=9, steps_per_epoch=2, callbacks=callbacks, verbose=0
    ).history
    assert len(history["val_bleu"]) == 3
    assert history["val_bleu"][0] > history["val_bleu"][2]
    restored = translator.translate(sources, split=False)  # as the callback and `evaluate` do
    assert history["val_bleu"][0] == pytest.approx(
        sacrebleu.corpus_bleu(restored, [references]).score, abs=0.01
    )
    assert history["val_chrf"][0] == pytest.approx(
        sacrebleu.corpus_chrf(restored, [references]).score, abs=0.01
    )


def test_a_saved_tokenizer_loads_whether_ours_or_imported(translator, t5, tmp_path):
    texts, file = (
        [text for pair in PAIRS[:9] for text in pair] + ["🦘  ▁"],
        tmp_path / "new" / "tokenizer.json",
    )
    for tokenizer in (translator.tokenizer, t5.tokenizer):
        tokenizer.save(file)
        assert Tokenizer.load(file) == tokenizer
        assert Tokenizer.load(file).encode(texts) == tokenizer.encode(texts)
    record = json.loads(file.read_text())
    for content in ("", "[]", file.read_text()[:99], json.dumps({**record, "model": record["model"][:100]})):
        file.write_text(content)
        with pytest.raises(UserError, match="damaged"):
            Tokenizer.load(file)
    file.write_text(json.dumps({**record, "format_version": 2}))
    with pytest.raises(UserError, match="Upgrade"):
        Tokenizer.load(file)


def test_a_dataset_has_each_pair_once_an_epoch_in_buckets_and_trains(translator):
    tokenizer = translator.tokenizer
    dataset = CORPUS.dataset(tokenizer, batch_size=4)
    epochs = [list(dataset.as_numpy_iterator()) for _ in range(2)]
    assert len(epochs[0]) == len(dataset)
    found = []
    for batch in epochs[0]:
        for source, shifted, target in zip(*(map(np.trim_zeros, side) for side in keras.tree.flatten(batch))):  # noqa: B905
            assert (source[-1], target[-1], shifted.tolist()) == (3, 3, [2, *target[:-1]])
            found.append(tuple(tokenizer.decode([source[:-1].tolist(), target[:-1].tolist()])))
    assert sorted(found) == sorted(PAIRS[20:])
    assert np.concatenate([target.ravel() for _, target in epochs[0]]).astype(bool).mean() > 0.85
    assert not np.array_equal(epochs[0][0][1], epochs[1][0][1])
    model = small_model(vocab_size=400)
    model.compile(keras.optimizers.Adam(0.02))
    losses = model.fit(dataset, epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0]
