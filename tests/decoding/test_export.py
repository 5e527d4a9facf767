import json
import math
import shutil

import pytest
import tensorflow as tf

from keras_transformer import Translator
from keras_transformer.artifacts import MODEL_FORMAT, read_manifest
from keras_transformer.errors import UserError
from keras_transformer.evaluation.scores import check_cost
from keras_transformer.inference.results import Translation
from tests.decoding.allow_list import forbidden_ops
from tests.model.support import RECENT, small_model, two_replicas
from tests.support import lines, python


def test_it_uses_only_ops_that_tf_serving_has(trained):
    assert forbidden_ops(trained / "export/1") == set()


def test_it_runs_in_a_tf1_session_elsewhere_without_our_package(trained, translator, tmp_path):
    shutil.copytree(trained / "export/1", tmp_path / "moved")
    script = """
import json, sys
sys.modules["keras_transformer"] = None
import tensorflow as tf, tensorflow_text
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    signature = tf.compat.v1.saved_model.load(session, ["serve"], "moved").signature_def["serving_default"]
    feed = {signature.inputs["text"].name: json.load(sys.stdin)}
    found = session.run(signature.outputs["translation"].name, feed)
print(json.dumps([text.decode() for text in found]))
"""
    texts = [*lines(trained / "test.en"), "", "🦘"]
    assert json.loads(
        python("-c", script, cwd=tmp_path, stdin=json.dumps(texts)).stdout
    ) == translator.translate(texts)


def test_versions_count_up_from_a_model_trained_on_replicas_in_half_precision(translator, tmp_path):
    with two_replicas().scope():
        model = small_model(vocab_size=400, dtype="mixed_bfloat16")
    (tmp_path / "007").mkdir()
    version = Translator(model, translator.tokenizer).export(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["007", "8"]
    found = tf.saved_model.load(str(version)).signatures["serving_default"](text=tf.constant(["dog"]))
    wanted = Translator(small_model(vocab_size=400), translator.tokenizer).translate(["dog"])
    assert [found["translation"].numpy()[0].decode()] == wanted
    with pytest.raises(UserError, match="one version of an export"):
        translator.export(version)


def test_with_all_recent_options_it_agrees_with_the_onnx_engine_on_ops_that_tf_serving_has(
    translator, tmp_path
):
    recent = Translator(small_model(vocab_size=400, activation="silu", **RECENT["all"]), translator.tokenizer)
    recent.save(tmp_path / "model")
    version, texts = recent.export(tmp_path / "export"), ["A dog.", "She has counted two birds.", "May 4"]
    assert forbidden_ops(version) == set()
    engines = Translator.load(version), Translator.load(tmp_path / "model", engine="onnx")
    for found, wanted in zip(*(one.search(texts, max_length=9) for one in engines), strict=True):
        assert (found.text, found.score) == (wanted.text, pytest.approx(wanted.score, abs=1e-4))


def test_a_wide_model_holds_its_weights_once_and_agrees_with_the_onnx_engine(translator, tmp_path):
    model = small_model(vocab_size=400, d_model=512, d_ff=520, num_layers=1)
    wide = Translator(model, translator.tokenizer)
    wide.save(tmp_path / "model")
    with two_replicas().scope():
        version = wide.export(tmp_path / "export")
    assert forbidden_ops(version) == set()
    stored = tf.train.list_variables(str(version / "variables/variables"))
    assert sum(math.prod(shape) for _, shape in stored if shape) == model.count_params()
    engines = Translator.load(version), Translator.load(tmp_path / "model", engine="onnx")
    for texts in ["A dog."], ["A dog.", "She has counted two birds.", "May 4"]:
        for found, wanted in zip(*(one.search(texts, max_length=9) for one in engines), strict=True):
            assert (found.text, found.score) == (wanted.text, pytest.approx(wanted.score, abs=1e-4))


def test_it_carries_the_models_manifest_and_a_warm_up_for_each_signature(trained, translator, tmp_path):
    extra = trained / "export/1/assets.extra"
    manifest = json.loads((extra / "manifest.json").read_text())
    translator.save(tmp_path)  # an earlier release wrote the stored model, with fewer settings
    assert MODEL_FORMAT.upgrade(manifest["model"], extra) == read_manifest(tmp_path)
    assert manifest["model"]["files"] == read_manifest(trained / "model")["files"]
    assert len(list(tf.data.TFRecordDataset(str(extra / "tf_serving_warmup_requests")))) == 6


def test_an_approximation_that_strays_far_is_refused(trained, translator):
    texts = lines(trained / "test.en")

    class Broken:
        directions, rules = translator.engine.directions, None

        def translate(self, requests):
            return [Translation("Nichts.", 0.0, False, ())] * len(requests)

    with pytest.raises(UserError, match="not written"):
        check_cost(translator.engine, Broken(), [(text, None) for text in texts], "de")
