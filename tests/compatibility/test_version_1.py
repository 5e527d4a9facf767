"""What was stored in format version 1 still opens. If one of these fails, mend the code, not the fixture."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from keras_transformer import Translator
from tests.compatibility.support import classify, resume, step_keras_file

FIXTURE = Path(__file__).parent / "version_1"
RECORDED = json.loads((FIXTURE / "recorded.json").read_bytes())
RUN, KERAS_FILE = RECORDED["run"], RECORDED["keras_file"]


@pytest.fixture
def moved(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "another place")


def test_the_model_translates_and_scores_as_it_did(moved):
    translator = Translator.load(moved / "run")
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


def test_the_keras_file_predicts_and_trains_on_as_it_did():
    found = step_keras_file(FIXTURE / "model.keras.gz", KERAS_FILE["rows"])
    assert found["iterations"] == KERAS_FILE["iterations"]
    for name in ("logits", "logits_after_a_step"):
        np.testing.assert_allclose(found[name], KERAS_FILE[name], atol=1e-3)


def test_the_bert_classifies_as_it_did():
    found = classify(FIXTURE / "bert.keras.gz")
    assert found["labels"] == RECORDED["bert"]["labels"]
    np.testing.assert_allclose(found["logits"], RECORDED["bert"]["logits"], atol=1e-4)
