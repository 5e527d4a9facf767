"""What was stored in format version 2 still opens. If one of these fails, mend the code, not the fixture."""

import json
import shutil

import grpc
import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from keras_transformer import Client, Translator
from tests.compatibility import support
from tests.compatibility.support import (
    BOTH_WAYS,
    FAMILIES,
    STEPS,
    SYNTHETIC,
    load_packed,
    outputs,
    resume,
    run_command,
    short_outputs,
    step_keras_model,
    tagged_pairs,
    unpack,
)

pytestmark = pytest.mark.filterwarnings("ignore::keras_transformer.errors.Adapted")  # the models are poor

FIXTURE = support.VERSION_2


def recorded(part):
    return support.recorded(FIXTURE / part)


def assert_gives(found, wanted):
    assert found == {**wanted, "log_probabilities": pytest.approx(wanted["log_probabilities"], rel=1e-4)}


def assert_translates_as_it_did(translator, samples=True):
    wanted, found = recorded("trained")["outputs"], outputs(translator, *tagged_pairs())
    assert translator.directions == [("en", "de"), ("de", "en")]
    if not samples:  # the engines draw differently
        del wanted["samples"], found["samples"]
    assert_gives(found, wanted)


def test_the_run_translates_and_resumes_as_it_did(tmp_path):
    moved, wanted = shutil.copytree(FIXTURE / "trained", tmp_path / "another place"), recorded("trained")
    assert_translates_as_it_did(Translator.load(moved / "run", engine="tensorflow"))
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
def test_an_export_is_served_as_it_was(address, kind):
    with Client(address, f"{kind}-2") as client:
        assert_translates_as_it_did(client, samples=kind == "savedmodel")


@pytest.mark.parametrize("engine", ["tensorflow", "onnx"])
def test_a_model_with_marks_and_byte_pairs_scores_as_it_did(engine):
    scores = Translator.load(FIXTURE / "imported/model", engine=engine).score(*tagged_pairs())
    wanted = recorded("imported")["log_probabilities"]
    assert [pair.log_probability for pair in scores] == pytest.approx(wanted, rel=1e-4)


def test_a_keras_file_with_the_families_options_predicts_and_trains_on_as_it_did():
    wanted = recorded("options")
    found = step_keras_model(load_packed(FIXTURE / "options/model.keras.gz"), wanted["rows"])
    for name in ("logits", "logits_after_a_step"):
        np.testing.assert_allclose(found[name], wanted[name], atol=1e-3)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A folder with the imported models, the finished runs and the `.keras` files. Tests only read it."""
    return unpack(tmp_path_factory.mktemp("stored"), "families", "runs", "keras_files")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_of_each_family_translates_as_it_did(stored, name):
    translator = Translator.load(stored / name, engine="tensorflow" if name == "own-attention" else "onnx")
    assert_gives(short_outputs(translator, FAMILIES[name]), recorded("families")[name]["text"])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_of_each_family_gives_the_ids_and_logits_that_it_did(stored, name):
    wanted = recorded("families")[name]["keras"]
    assert support.keras_outputs(stored / name) == {
        **wanted,
        "logits": pytest.approx(wanted["logits"], abs=1e-4),
    }


@pytest.mark.parametrize("file", ["nllb.json", "bart.json"])
def test_an_imported_tokenizers_file_encodes_and_decodes_as_it_did(stored, file):
    assert support.tokenizer_outputs(stored / file) == recorded("families")[file]


@pytest.mark.parametrize("name", ["tuned", "lora", "student"])
def test_a_finished_runs_model_translates_as_it_did(stored, name):
    wanted = recorded("runs")[name]
    assert_gives(short_outputs(Translator.load(stored / name, engine="onnx"), wanted["tags"]), wanted["text"])


@pytest.fixture
def workspace(stored, tmp_path):
    shutil.copytree(FIXTURE / "trained/run", tmp_path / "teacher")
    return shutil.copytree(stored, tmp_path, dirs_exist_ok=True)


def prepared(run):
    """The key of the tokenised corpora, the hashes of their files in order, and the cached translations."""
    summary = json.loads((run / "training/data/summary.json").read_bytes())
    return summary["key"], summary["sha256"], {path.name for path in run.glob("training/translations/*.gz")}


@pytest.mark.parametrize("name", ["tuned", "lora", "student", "python"])
def test_a_finished_run_prepares_the_same_data_and_goes_on_as_it_did(stored, workspace, name):
    shutil.rmtree(workspace / name / "training/data")
    said = run_command(workspace, name, 2 * STEPS)
    assert f"Resuming from step {STEPS}." in said
    assert f"Changed for the rest of the run: steps={2 * STEPS}.\n" in said
    assert prepared(workspace / name) == prepared(stored / name)
    tolerance = 1e-2 if name == "python" else 1e-3  # that run is in float16
    wanted = recorded("runs")[name]["resumed"]
    assert support.figures_at(workspace / name, 2 * STEPS) == pytest.approx(wanted, rel=tolerance)


@pytest.mark.parametrize("name", ["formats", "timed"])
def test_a_finished_run_knows_its_corpus_files_and_reads_the_same_pairs(stored, workspace, name):
    shutil.rmtree(workspace / name / "training/data")
    said = run_command(workspace, name)
    assert "This run ended at step" in said
    assert "Changed" not in said  # each setting of the recipe means what it did
    assert prepared(workspace / name) == prepared(stored / name)


@pytest.mark.parametrize("name", [name for name in recorded("later_exports") if "onnx" in name])
def test_an_imported_models_onnx_export_translates_as_it_did(exports, name):
    wanted = recorded("later_exports")[name]
    found = short_outputs(Translator.load(exports / name), wanted["tags"])
    if "int8" in name or "fast" in name:  # both use int8, which processors round differently
        assert found["directions"] == wanted["text"]["directions"]
        assert found["log_probabilities"] == pytest.approx(wanted["text"]["log_probabilities"], rel=0.02)
    else:
        assert_gives(found, wanted["text"])


def test_a_fast_export_with_no_default_direction_is_served_as_it_was(address):
    wanted = recorded("later_exports")[name := "t5-savedmodel-fast-float32"]
    with Client(address, name) as client:
        assert_gives(short_outputs(client, wanted["tags"]), wanted["text"])


@pytest.mark.parametrize("name", ["bert-classifier", "bert-encoder"])
def test_a_berts_export_is_served_as_it_was(address, name):
    inputs = {"text": tf.make_tensor_proto(["A dog runs."]), "second": tf.make_tensor_proto(["cats"])}
    request = PredictRequest(model_spec={"name": name, "signature_name": "pair"}, inputs=inputs)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        answer = PredictionServiceStub(channel).Predict(request, timeout=120)
    wanted = recorded("later_exports")[name]
    assert set(answer.outputs) == set(wanted)
    for key, value in wanted.items():
        (found,) = tf.make_ndarray(answer.outputs[key]).tolist()
        assert found == (value.encode() if key == "label" else pytest.approx(value, abs=1e-4))


@pytest.mark.parametrize("file", recorded("keras_files"))
def test_a_keras_file_with_other_layers_or_settings_predicts_and_trains_on_as_it_did(stored, file):
    wanted = recorded("keras_files")[file]
    if file == "bert.keras":
        found = support.step_bert_file(stored / file)
    else:
        found = step_keras_model(keras.models.load_model(stored / file), wanted["rows"])
    assert found["iterations"] == wanted["iterations"]
    for name in ("logits", "logits_after_a_step"):
        np.testing.assert_allclose(found[name], wanted[name], atol=1e-3)
