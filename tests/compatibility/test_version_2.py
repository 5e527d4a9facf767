"""What was stored in format version 2 still opens. If one of these fails, mend the code, not the fixture."""

import dataclasses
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
from keras_transformer.engines.cpu.engine import CpuEngine
from keras_transformer.engines.cpu.loading import cpu_model
from keras_transformer.export.onnx_model import load_onnx
from keras_transformer.inference.requests import Request
from keras_transformer.inference.signatures import UNSET
from keras_transformer.languages.directions import Directions, stored_directions
from keras_transformer.models.stored import read_folder
from tests.compatibility import support
from tests.compatibility.support import (
    BOTH_WAYS,
    FAMILIES,
    STEPS,
    SYNTHETIC,
    TEXTS,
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


def assert_translates_as_it_did(translator, samples=True, is_saved_model=False):
    wanted, found = recorded("trained")["outputs"], outputs(translator, *tagged_pairs())
    assert translator.directions == [("en", "de"), ("de", "en")]
    if not samples:  # the engines draw differently
        del wanted["samples"], found["samples"]
    if not is_saved_model:
        found, wanted = map(support.with_word_counts, (found, wanted))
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
        assert_translates_as_it_did(client, samples=kind == "savedmodel", is_saved_model=kind == "savedmodel")


def test_an_onnx_export_aligns_and_takes_examples_as_its_model_does_today(tmp_path):
    shutil.unpack_archive(FIXTURE / "exports/onnx.tar.xz", tmp_path, filter="data")
    (version,) = (path.parent for path in tmp_path.rglob("decoder.onnx"))
    export, model = (Translator.load(path, engine="onnx") for path in (version, FIXTURE / "trained/run"))
    assert outputs(export, *tagged_pairs())["aligned_to"] == outputs(model, *tagged_pairs())["aligned_to"]
    plain = Request("She has two birds.", model.engine.directions.default)
    requests = [plain, plain._replace(examples=(("She has ten birds.", "Ihr Dorf hat zehn."),))]
    found, wanted = ([one.score for one in each.engine.translate(requests)] for each in (export, model))
    assert found == pytest.approx(wanted, abs=1e-4)
    assert found[1] != pytest.approx(found[0], abs=0.01)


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


def with_untagged(found, untagged):
    """`short_outputs`, with other results for the texts that have no tag, which come first."""
    fields = "translations", "log_probabilities"
    return found | {field: untagged[field] + found[field][len(TEXTS) :] for field in fields}


def t5_outputs(translator, info, model):
    """Version 2 gave T5 the ids of an untagged text with no prefix. Such a text is now put into German."""
    assert translator.languages == ("en", "de")
    found, german = short_outputs(translator, FAMILIES["t5"]), short_outputs(translator, [">>de<< "])
    assert_gives(with_untagged(found, {field: rows[len(TEXTS) :] for field, rows in german.items()}), found)
    unprompted = CpuEngine(dataclasses.replace(info, directions=Directions()), model)
    return with_untagged(found, short_outputs(Translator.from_engine(unprompted), []))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_of_each_family_translates_as_it_did(stored, name):
    translator = Translator.load(stored / name, engine="tensorflow" if name == "own-attention" else "onnx")
    if name == "t5":
        info, weights = read_folder(stored / name)
        found = t5_outputs(translator, info, cpu_model(info, weights))
    else:
        found = short_outputs(translator, FAMILIES[name])
    assert_gives(found, recorded("families")[name]["text"])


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
@pytest.mark.parametrize("engine", ["auto", "onnx"])
def test_an_imported_models_onnx_export_translates_as_it_did(exports, name, engine):
    wanted = recorded("later_exports")[name]
    translator = Translator.load(exports / name, engine=engine)
    if name.startswith("t5"):
        found = t5_outputs(translator, *load_onnx(exports / name / "1", engine)[:2])
    else:
        found = short_outputs(translator, wanted["tags"])
    if "int8" in name or "fast" in name:  # both use int8, which processors round differently
        assert found["directions"] == wanted["text"]["directions"]
        assert found["log_probabilities"] == pytest.approx(wanted["text"]["log_probabilities"], rel=0.02)
    else:
        assert_gives(found, wanted["text"])


def predict(address, name, signature, **columns):
    """The outputs of a bare signature, with nothing that `Client` would add."""
    inputs = {key: tf.make_tensor_proto(column) for key, column in columns.items()}
    request = PredictRequest(model_spec={"name": name, "signature_name": signature}, inputs=inputs)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        answer = PredictionServiceStub(channel).Predict(request, timeout=120)
    return {key: tf.make_ndarray(tensor).tolist() for key, tensor in answer.outputs.items()}


def test_a_fast_export_with_no_default_direction_is_served_as_it_was(exports, address):
    wanted = recorded("later_exports")[name := "t5-savedmodel-fast-float32"]
    assert stored_directions(exports / name / "1").languages == ("en", "de")
    options = {"beam_size": 1, "max_length": 6, "split": True, "target_prefix": "", "glossary": ""}
    options |= {"no_repeat_ngram": UNSET["int32"], "length_penalty": UNSET["float32"]}
    columns = {key: [value] * len(TEXTS) for key, value in options.items()}
    searched = predict(address, name, "beam_search", text=TEXTS, **columns)
    scored = predict(address, name, "score", text=TEXTS, target=TEXTS[::-1])
    untagged = {
        "translations": [ranked[0].decode() for ranked in searched["translations"]],
        "log_probabilities": scored["log_probability"],
    }
    with Client(address, name) as client:
        assert_gives(with_untagged(short_outputs(client, wanted["tags"]), untagged), wanted["text"])


@pytest.mark.parametrize("name", ["bert-classifier", "bert-encoder"])
def test_a_berts_export_is_served_as_it_was(address, name):
    answer = predict(address, name, "pair", text=["A dog runs."], second=["cats"])
    wanted = recorded("later_exports")[name]
    assert set(answer) == set(wanted)
    for key, value in wanted.items():
        (found,) = answer[key]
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
