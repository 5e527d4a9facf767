"""What was stored in format version 1 still opens. If one of these fails, mend the code, not the fixture."""

import re
import shutil

import numpy as np
import pytest

from keras_transformer import Client, Tokenizer, Translator
from tests.compatibility import support
from tests.compatibility.support import LORA, classify, load_packed, outputs, resume, step_keras_model
from tests.support import command, write_pairs

pytestmark = pytest.mark.filterwarnings("ignore::keras_transformer.errors.Adapted")  # the models are poor

FIXTURE = support.VERSION_1
RECORDED = support.recorded(FIXTURE)
RUN = RECORDED["run"]


def recorded(part):
    return support.recorded(FIXTURE / part)


def assert_translates_as(translator, wanted, sampler=None, is_saved_model=False):
    found = outputs(translator, RUN["sources"], RUN["targets"], sampler)
    if not is_saved_model:
        found, wanted = map(support.with_word_counts, (found, wanted))
    assert found == {**wanted, "log_probabilities": pytest.approx(wanted["log_probabilities"], rel=1e-4)}


def assert_folder_translates_as(folder, wanted):
    """The samples were recorded on TensorFlow. The rest runs on ONNX Runtime, which has nothing to trace."""
    translator, sampler = (Translator.load(folder, engine=engine) for engine in ("onnx", "tensorflow"))
    assert_translates_as(translator, wanted, sampler)


@pytest.fixture
def moved(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "another place")


def test_the_model_translates_and_scores_as_it_and_its_export_did(moved):
    translator = Translator.load(moved / "run", engine="tensorflow")
    assert_translates_as(translator, recorded("export"))
    assert translator.tokenizer.encode(RUN["sources"]) == RUN["ids"]
    assert translator.translate(RUN["sources"]) == RUN["translations"]
    assert len(set(RUN["translations"])) > len(RUN["sources"]) / 2  # so the source matters
    scores = translator.score(RUN["sources"], RUN["targets"])
    assert [pair.log_probability for pair in scores] == pytest.approx(RUN["log_probabilities"], rel=1e-4)


def test_the_run_resumes_with_its_recipe_as_it_did(moved):
    said, figures = resume(moved, RUN["step"] + 10)
    assert f"Resuming from step {RUN['step']:,}." in said
    assert re.search(r"Changed for the rest of the run: steps=\d+\.\n", said)  # the recipe means the same
    assert "Tokenising" not in said  # the stored arrays were read
    assert figures == pytest.approx(RUN["resumed"], rel=1e-3)


def test_the_lora_run_translates_and_resumes_as_it_did(moved):
    wanted = recorded("lora")
    assert_folder_translates_as(moved / "lora/run", wanted["outputs"])
    said, figures = resume(moved, wanted["step"] + 10, LORA)
    assert f"Resuming from step {wanted['step']:,}." in said
    assert figures == pytest.approx(wanted["resumed"], rel=1e-3)


@pytest.mark.parametrize("part", ["relative", "later"])
def test_a_model_with_other_options_translates_as_it_did(part):
    assert_folder_translates_as(FIXTURE / part / "model", recorded(part))


def test_the_tokenizers_file_gives_the_ids_that_it_did():
    assert Tokenizer.load(FIXTURE / "later/tokenizer.json").encode(RUN["sources"]) == RUN["ids"]


@pytest.mark.parametrize("engine", ["auto", "onnx"])
def test_the_onnx_exports_translate_as_they_did(tmp_path, engine):
    shutil.unpack_archive(FIXTURE / "onnx/versions.tar.xz", tmp_path, filter="data")
    assert_translates_as(Translator.load(tmp_path / "1", engine=engine), recorded("onnx")["1"])
    # Processors round int8 differently, by enough to change a rank or a draw.
    found, wanted = (
        outputs(Translator.load(tmp_path, engine=engine), RUN["sources"], RUN["targets"]),
        recorded("onnx")["2"],
    )
    assert found["log_probabilities"] == pytest.approx(wanted["log_probabilities"], rel=0.02)


def test_the_export_opens_as_it_did(exports, tmp_path):
    corpus = write_pairs(
        tmp_path / "test", zip(RUN["sources"], recorded("export")["translations"], strict=True)
    )
    assert command("evaluate", exports / "savedmodel-1", *corpus).stdout.startswith(
        "BLEU 100.00  chrF 100.00"
    )


def test_the_export_is_served_as_it_was(address):
    with Client(address, "savedmodel-1") as client:
        assert_translates_as(client, recorded("export"), is_saved_model=True)


@pytest.mark.parametrize("part", ["", "own_model", "adapters"])
def test_a_keras_file_predicts_and_trains_on_as_it_did(part):
    wanted = recorded(part) if part else RECORDED["keras_file"]
    found = step_keras_model(load_packed(FIXTURE / part / "model.keras.gz"), wanted["rows"])
    assert found["iterations"] == wanted["iterations"]
    for name in ("logits", "logits_after_a_step"):
        np.testing.assert_allclose(found[name], wanted[name], atol=1e-3)


def test_the_bert_classifies_as_it_did():
    found = classify(FIXTURE / "bert.keras.gz")
    assert found["labels"] == RECORDED["bert"]["labels"]
    np.testing.assert_allclose(found["logits"], RECORDED["bert"]["logits"], atol=1e-4)
