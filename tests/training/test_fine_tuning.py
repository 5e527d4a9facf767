import json
import re
from dataclasses import replace
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_transformer import Translator
from keras_transformer.data.generated import generated_pairs
from keras_transformer.errors import Adapted, UserError
from keras_transformer.models.weights import read_weights
from keras_transformer.training import blending
from keras_transformer.training.best_model import BestModel
from keras_transformer.training.blending import blended, has_clear_gain, keeps_gain
from keras_transformer.training.cluster import Cluster
from keras_transformer.training.fine_tuning import Parent
from tests.model.support import randomise, small_model, uneven_batch
from tests.pretrained import models
from tests.support import write_pairs


@pytest.fixture
def tune(train, trained, tmp_path):
    """On a new house style: every sentence ends in an exclamation mark."""
    corpus = write_pairs(tmp_path / "style", [(en, de[:-1] + "!") for en, de in generated_pairs(600)])

    def run(*args, parent=trained / "model", **settings):
        return train(
            *corpus, "--from", parent, *args, small=False, **{"tokens": 256, "valid_size": 5, **settings}
        )

    return run


def changed(folder, parent):
    before, after = read_weights(parent.model), read_weights(Translator.load(folder).model)
    assert before.keys() == after.keys()
    return {
        name: after[name] - before[name] for name in before if not np.array_equal(before[name], after[name])
    }


def test_frozen_parts_stay_and_the_rest_learns_the_new_style(tune, trained, translator, tmp_path):
    # On few pairs, one wrong sentence outweighs the new style, and the parent rightly stays the model.
    log = tune("--steps", 300, traced=True, freeze="encoder", peak_rate=0.003, valid_size=50)
    assert "Before fine-tuning: validation loss" in log
    assert {name.split(".")[0] for name in changed(tmp_path / "model", translator)} == {
        "decoder",
        "embedding",
    }
    # A blend with 30% of the parent would lose the style in a sixth of these, which so few pairs do not show.
    sources = ["She has counted two birds.", *(source for source, _ in generated_pairs(800)[600:])]
    assert {text[-1] for text in Translator.load(tmp_path / "model").translate(sources)} == {"!"}
    child, parent = (
        json.loads((folder / "model/manifest.json").read_text()) for folder in (tmp_path, trained)
    )
    assert child["history"]["parent"]["sha256"] == parent["files"]["weights"]["sha256"]


def test_the_model_moves_back_towards_its_parent_as_far_as_validation_allows(
    tune, translator, tmp_path, monkeypatch
):
    def moved(out):
        return changed(tmp_path / out, translator)

    def bleu(self, weights):
        """This stands for a model that gains 10 points, and loses none within 20% of its way."""
        distance = np.linalg.norm(weights[name] - start)
        farthest.append(max(distance, *farthest))
        value = 50 + 10 * min(1, distance / farthest[-1] / 0.8) ** 4
        return {one: {"loss": 1.0, "bleu": float(value), "chrf": 50.0} for one in self.sets}, []

    name, farthest = "embedding.table", [1e-9]
    start = read_weights(translator.model)[name]
    monkeypatch.setattr(BestModel, "score", bleu)
    monkeypatch.setattr(blending, "_FEWEST_PAIRS", 5)
    assert "parent's weights" not in tune("--steps", 3, out="whole", freeze="encoder", parent_share=0)
    log = tune("--steps", 3, freeze="encoder")
    assert re.search(r"With 30% .*not kept.*\nWith 15% .*\(kept\)", log)

    def check():
        assert (
            moved("model").keys() == moved("whole").keys()
        )  # so the frozen weights are exactly as they were
        for key, change in moved("whole").items():
            assert_allclose(moved("model")[key], 0.85 * change, atol=3e-7)

    check()
    # A run that was killed before it recorded its end must not blend twice.
    record = tmp_path / "model/training/run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"finished": None}))
    tune("--steps", 3)
    check()
    next((tmp_path / "model").glob("weights-*")).unlink()
    assert "is lost" not in tune("--steps", 3)
    check()


def test_chance_does_not_choose_a_blend():
    def result(bleu, chrf):
        return {"validation": {"set": {"bleu": bleu, "chrf": chrf}}}

    before, tuned = result(1, 14), result(6, 24)
    assert has_clear_gain(tuned, before)
    assert not has_clear_gain(result(1.1, 18), before)
    assert keeps_gain(result(5.5, 23), tuned, before)
    assert not keeps_gain(result(7, 21), tuned, before)


def test_a_parent_without_dropout_is_fine_tuned_with_some(trained):
    parent = Parent(trained / "model")
    for own, given, wanted in (0.0, {}, 0.1), (0.3, {}, 0.3), (0.0, {"dropout": 0.0}, 0.0):
        model = SimpleNamespace(config=replace(parent.bundle.model.config, dropout=own))
        parent.bundle = SimpleNamespace(model=model, search={})
        assert parent.settings(given, Cluster())[1].dropout == wanted


def test_a_blend_keeps_the_rows_of_new_subwords_as_trained(translator):
    plan = SimpleNamespace(config=translator.model.config, first_new_ids=[2, 2])
    trained, parent = ({"embedding.table": np.full((3, 1), value)} for value in (1.0, 0.0))
    assert blended(trained, parent, 0.25, plan)["embedding.table"].ravel().tolist() == [0.75, 0.75, 1]


def test_lora_resumes_and_is_merged_into_an_ordinary_model(tune, translator, tmp_path):
    tune("--steps", 3, lora_rank=2)
    assert "Resuming from step 3" in tune("--steps", 6, lora_rank=2)
    differences = changed(tmp_path / "model", translator)
    assert len(differences) == 16  # the four projections of three attentions, and two of each network
    assert {np.linalg.matrix_rank(difference, tol=1e-5) for difference in differences.values()} == {2}
    with pytest.raises(UserError, match="lora_rank=2, not 4"):
        tune("--steps", 30, lora_rank=4)
    with pytest.raises(UserError, match="a run with parent"):
        tune("--steps", 30, parent=tmp_path / "model")


def test_an_imported_model_keeps_its_prefix_and_gains_what_it_cannot_spell(tune, tmp_path):
    models.t5(tmp_path / "t5")
    parent = Translator.from_pretrained(tmp_path / "t5", "two: ")
    parent.save(tmp_path / "parent")
    with pytest.warns(Adapted, match="cannot spell"):  # it has no exclamation mark
        tune("--steps", 5, parent=tmp_path / "parent", beam_size=1)
    child = Translator.load(tmp_path / "model").bundle
    assert (child.directions.prompt.prefix, child.tokenizer.piece_names) == (
        "two: ",
        [*parent.tokenizer.piece_names, "!"],
    )
    assert child.history["scores"]["step"] == 5
    stored = np.fromfile(tmp_path / "model/training/data/corpus-0/source.ids", "<i4")
    prefix = parent.tokenizer.encode(["two:"])[0]
    assert stored[: len(prefix)].tolist() == prefix


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"d_model": 32}, "fixes d_model"),
        ({"preset": "big"}, "fixes preset"),
        ({"init_scale": 0.5}, "fixes init_scale"),
        ({"freeze": "encodr"}, "mean 'encoder'"),
    ],
)
def test_mistakes_are_named(tune, settings, message):
    with pytest.raises(UserError, match=message):
        tune(**settings)


def test_adapters_enabled_by_hand_are_merged_on_saving(translator, tmp_path):
    model, inputs = small_model(vocab_size=400), uneven_batch()[0]
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Dense):
            layer.enable_lora(2, lora_alpha=3)
    randomise(model)
    Translator(model, translator.tokenizer).save(tmp_path)
    assert_allclose(Translator.load(tmp_path).model(inputs), model(inputs), atol=1e-4)
