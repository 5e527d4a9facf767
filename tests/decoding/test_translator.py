import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

from keras_transformer import Tokenizer, Translator
from keras_transformer.data.generated import generated_pairs
from keras_transformer.errors import UserError
from tests.decoding.support import SHORT, log_probs
from tests.model.support import NearbyAttention, ScaledAttention, SmearedAttention, small_model


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(generated_pairs(200), 330)


def test_it_survives_reseeding_which_clears_tensorflows_kernels(translator):
    before = translator.translate([SHORT])
    tf.random.set_seed(0)
    assert translator.translate([SHORT]) == before


@pytest.mark.parametrize("attention", [NearbyAttention, SmearedAttention])
def test_a_subclass_decodes_as_it_trains_after_reloading_and_in_the_export(tokenizer, tmp_path, attention):
    target_tokenizer = Tokenizer.train([target for _, target in generated_pairs(200)], 320)
    model = small_model(vocab_size=330, target_vocab_size=320, attention=attention)
    Translator(model, tokenizer, target_tokenizer=target_tokenizer, beam_size=1).save(tmp_path / "model")
    loaded = Translator.load(tmp_path / "model")
    exported = tf.saved_model.load(str(loaded.export(tmp_path / "export"))).signatures["beam_search"]
    off = {"no_repeat_ngram": [-1], "split": [False], "target_prefix": [""], "glossary": [""]}
    found = exported(text=tf.constant([SHORT]), beam_size=[-1], max_length=[4], length_penalty=[0.0], **off)

    original, ids, total = Translator(model, tokenizer, target_tokenizer=target_tokenizer), [], 0.0
    for _ in range(4):
        following = log_probs(original, SHORT, ids)[-1]
        ids.append(37 + following[37:].argmax())  # before 37 come marks, control bytes and the space
        total += following[ids[-1]]
    total += log_probs(original, SHORT, ids)[-1, 3]
    assert found["translations"][0, 0].numpy().decode() == target_tokenizer.decode([ids])[0].strip()
    assert found["scores"][0, 0].numpy() == pytest.approx(total, abs=1e-4)


@pytest.mark.parametrize("attention", [SmearedAttention, ScaledAttention])
def test_an_override_of_call_is_what_translate_and_attention_run(tokenizer, attention):
    ours, plain = (
        Translator(small_model(vocab_size=330, attention=one), tokenizer) for one in (attention, None)
    )
    for text, found in zip([SHORT, "dog"], ours.search([SHORT, "dog"], max_length=1), strict=True):
        alike = [i for i in range(330) if tokenizer.decode([[i]])[0].strip() == found.text]

        def scores(translator, text=text, alike=alike):
            return [log_probs(translator, text, [i])[[0, 1], [i, 3]].sum() / (7 / 6) ** 0.6 for i in alike]

        assert found.score == pytest.approx(max(scores(ours)), abs=1e-4)
        assert found.score != pytest.approx(max(scores(plain)), abs=1e-2)
    assert ours.attention("dog", "Hund").cross.sum(-1) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": SHORT}, "a list of texts"),
        ({"texts": [SHORT, None]}, "Item 1 of the texts is NoneType"),
        ({"beam_size": 17}, "beam_size is 17; it must be a whole number from 1 to 16"),
        ({"length_penalty": float("nan")}, "length_penalty is nan"),
        ({"no_repeat_ngram": 9}, "no_repeat_ngram is 9"),
        ({"glossary": {"dog": " "}}, "needs text on both sides"),
        ({"target_prefix": ["a", "b"]}, "1 texts and 2 target prefixes"),
        ({"n_best": 3, "beam_size": 2}, "more than the beam size"),
    ],
)
def test_mistakes_are_named(translator, arguments, message):
    with pytest.raises(UserError, match=message):
        translator.search(**{"texts": [SHORT], **arguments})


def test_a_tokenizer_must_fit_its_model(tokenizer):
    with pytest.raises(UserError, match="330 pieces and the model only 20"):
        Translator(small_model(), tokenizer)
    with pytest.raises(UserError, match="eos_id is 300, which the tokenizer uses for text"):
        Translator(small_model(vocab_size=330, eos_id=300), tokenizer)


@pytest.mark.parametrize("wrong", [{"languages": "en-de"}, {"languages": ("en",)}, {"prefix": None}], ids=str)
def test_what_would_be_stored_wrong_is_refused(tokenizer, wrong):
    with pytest.raises(UserError, match=f"{next(iter(wrong))} is"):
        Translator(small_model(vocab_size=330), tokenizer, **wrong)


def test_saving_replaces_only_the_model(tokenizer, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for seed in (0, 1):
        translator = Translator(small_model(seed, vocab_size=330), tokenizer, languages=("en", "de"))
        translator.save(tmp_path, overwrite=True)
    loaded = Translator.load(tmp_path)
    assert np.array_equal(loaded.model.embedding.table, small_model(1, vocab_size=330).embedding.table)
    assert loaded.languages == ("en", "de")
    assert len(list(tmp_path.iterdir())) == 4
    assert (tmp_path / "notes.txt").read_text() == "mine"

    (tmp_path / "manifest.json").write_text('{"name": "my web app"}')
    with pytest.raises(UserError, match="another program's"):
        loaded.save(tmp_path)


def edit_manifest(**changes):
    def edit(folder):
        path = folder / "manifest.json"
        path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: next(folder.glob("weights-*")).write_bytes(b"half"), "safetensors is damaged"),
        (lambda folder: next(folder.glob("tokenizer-*")).unlink(), "model is missing"),
        (lambda folder: (folder / "manifest.json").write_text("{"), "manifest.json is damaged"),
        (edit_manifest(format_version=4), "format version 4, and this release reads 3"),
        (edit_manifest(attention="os>system"), "'os>system', which is not registered"),
        (edit_manifest(files={"weights": {"name": "../secret", "sha256": ""}}), "no file of a model"),
        (edit_manifest(config={"vocab_size": 400, "num_layers": 1}), "do not fit the model"),
        (shutil.rmtree, "There is no folder"),
    ],
)
@pytest.mark.parametrize("engine", ["tensorflow", "auto"])
def test_a_damaged_folder_is_named(trained, tmp_path, damage, message, engine):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    damage(folder)
    with pytest.raises(UserError, match=message):
        Translator.load(folder, engine=engine)
