import json
import shutil

import pytest
import tensorflow as tf
from tensorflow_serving.apis.predict_pb2 import PredictRequest

from keras_transformer import Client, Translator
from keras_transformer.errors import UserError
from keras_transformer.evaluation.opening import open_model
from keras_transformer.evaluation.scores import check_fast
from keras_transformer.server.app import Server
from tests.decoding.allow_list import forbidden_ops
from tests.model.support import small_model, two_replicas
from tests.server.support import connect
from tests.support import command, lines, python


@pytest.fixture(scope="module")
def server(trained):
    with Server("ende", trained / "export") as running:
        yield running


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


def test_grpc_gives_what_python_gives(server, trained, translator):
    texts = [*lines(trained / "test.en"), " "]
    with Client(server.address, "ende") as client:
        assert client.translate(texts) == translator.translate(texts)
        assert client.translate(texts, beam_size=2) == translator.translate(texts, beam_size=2)
        controls = {"glossary": {"birds": "Katzen"}, "align": True, "n_best": 2}
        theirs, ours = (
            one.search(["She has counted two birds."], **controls)[0] for one in (client, translator)
        )
        assert (theirs.text, theirs.words[-1].source_end) == (ours.text, ours.words[-1].source_end)
        theirs, ours = ([drawn.text for drawn in one.sample(texts, seed=3)] for one in (client, translator))
        assert theirs == ours
        assert client.score(texts[:1], ["Hund"])[0].length == translator.score(texts[:1], ["Hund"])[0].length
    piped = command("translate", "ende", "--server", server.address, stdin="\n".join(texts))
    assert piped.stdout.splitlines() == translator.translate(texts)


def predict(server, signature, **inputs):
    request = PredictRequest(model_spec={"name": "ende", "signature_name": signature})
    for name, value in inputs.items():
        request.inputs[name].CopyFrom(tf.make_tensor_proto(value))
    with connect(server.address) as stubs:
        return {name: tf.make_ndarray(tensor) for name, tensor in stubs.Predict(request).outputs.items()}


def test_wrong_ranks_no_rows_and_bad_bytes_do_not_fail(server, translator):
    text = "She has counted two birds."
    wanted = translator.translate([text])[0].encode()
    assert predict(server, "", text=text)["translation"].tolist() == [wanted]
    assert predict(server, "", text=[[text], [""]])["translation"].tolist() == [wanted, b""]
    assert predict(server, "", text=tf.zeros([0], "string"))["translation"].shape == (0,)
    assert predict(server, "", text=[b"\xff\xfe dog \xe2"])["translation"][0].decode()


def test_options_out_of_range_are_clamped(server, translator):
    text = "She has counted two birds."
    found = predict(
        server,
        "beam_search",
        text=[text] * 3,
        beam_size=[0, 2**31 - 1],  # and one too few
        max_length=[0, 2**31 - 1, -5],
        length_penalty=[float("inf"), 0.0, float("nan")],
        no_repeat_ngram=[2**31 - 1],
        split=True,
        target_prefix=tf.zeros([0], "string"),
        glossary=[b"\xff\t\n\t\tno tab", b"\tx"],
    )
    assert found["translations"].shape == found["scores"].shape == (3, 16)
    assert [best.decode() for best in found["translations"][:, 0]] == [
        *translator.translate([text], beam_size=1, max_length=1),
        *translator.translate([text], beam_size=16, length_penalty=0),
        *translator.translate([text]),
    ]
    assert abs(found["scores"]).max() <= 1e9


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


def test_it_carries_the_models_manifest_and_a_warm_up_for_each_signature(trained):
    extra = trained / "export/1/assets.extra"
    manifest = json.loads((extra / "manifest.json").read_text())
    assert manifest["model"] == json.loads((trained / "model/manifest.json").read_text())
    assert len(list(tf.data.TFRecordDataset(str(extra / "tf_serving_warmup_requests")))) == 4


def test_a_fast_export_says_what_it_costs_and_stays_close(trained, translator, tmp_path):
    log = command("export", trained / "model", tmp_path, "--fast", "--quantization", "bfloat16").stderr
    assert "--fast changes BLEU by" in log
    assert "on 100 lines" in log
    assert forbidden_ops(tmp_path / "1") == set()
    texts = lines(trained / "test.en")
    pairs = list(zip(open_model(str(tmp_path / "1")).search(texts), translator.search(texts), strict=True))
    assert sum(fast.text == exact.text for fast, exact in pairs) >= 95
    assert 1e-4 < max(abs(fast.score - exact.score) for fast, exact in pairs) < 0.2

    class Broken:
        def translate(self, texts, **options):
            return ["Nichts."] * len(texts)

    with pytest.raises(UserError, match="not written"):
        check_fast(translator, Broken(), [(text, None) for text in texts], "de")
