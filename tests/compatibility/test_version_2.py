"""What was stored in format version 2 still opens. If one of these fails, mend the code, not the fixture."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from keras_transformer import Client, Translator
from keras_transformer.server.app import Server
from tests.compatibility.support import BOTH_WAYS, SYNTHETIC, outputs, resume, step_keras_file, tagged_pairs

FIXTURE = Path(__file__).parent / "version_2"


def recorded(part):
    return json.loads((FIXTURE / part / "recorded.json").read_bytes())


def assert_translates_as_it_did(translator, samples=True):
    wanted, found = recorded("trained")["outputs"], outputs(translator, *tagged_pairs())
    assert translator.directions == [("en", "de"), ("de", "en")]
    if not samples:  # the engines draw differently
        del wanted["samples"], found["samples"]
    assert found == {**wanted, "log_probabilities": pytest.approx(wanted["log_probabilities"], rel=1e-4)}


def test_the_run_translates_and_resumes_as_it_did(tmp_path):
    moved, wanted = shutil.copytree(FIXTURE / "trained", tmp_path / "another place"), recorded("trained")
    assert_translates_as_it_did(Translator.load(moved / "run"))
    said, figures = resume(moved, wanted["step"] + 10, BOTH_WAYS)
    assert f"Resuming from step {wanted['step']:,}." in said
    assert "Tokenising" not in said  # the stored arrays were read
    assert figures == pytest.approx(wanted["resumed"], rel=1e-3)


def test_a_run_with_muon_variations_and_back_translations_resumes_as_it_did(tmp_path):
    moved, wanted = shutil.copytree(FIXTURE / "synthetic", tmp_path / "moved"), recorded("synthetic")
    shutil.copytree(FIXTURE / "trained/run", moved / "reverse")
    said, figures = resume(moved, wanted["step"] + 10, SYNTHETIC)
    assert "translates" not in said
    assert figures == pytest.approx(wanted["resumed"], rel=1e-3)


@pytest.mark.parametrize("kind", ["savedmodel", "onnx"])
def test_an_export_is_served_as_it_was(tmp_path, kind):
    shutil.unpack_archive(FIXTURE / f"exports/{kind}.tar.xz", tmp_path, filter="data")
    with Server("old", tmp_path, warm_up=False) as server, Client(server.address, "old") as client:
        assert_translates_as_it_did(client, samples=kind == "savedmodel")


@pytest.mark.parametrize("engine", ["tensorflow", "onnx"])
def test_a_model_with_marks_and_byte_pairs_scores_as_it_did(engine):
    scores = Translator.load(FIXTURE / "imported/model", engine=engine).score(*tagged_pairs())
    wanted = recorded("imported")["log_probabilities"]
    assert [pair.log_probability for pair in scores] == pytest.approx(wanted, rel=1e-4)


def test_a_keras_file_with_the_families_options_predicts_and_trains_on_as_it_did():
    wanted = recorded("options")
    found = step_keras_file(FIXTURE / "options/model.keras.gz", wanted["rows"])
    for name in ("logits", "logits_after_a_step"):
        np.testing.assert_allclose(found[name], wanted[name], atol=1e-3)
