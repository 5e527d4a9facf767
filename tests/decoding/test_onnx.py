"""ONNX exports, and how users choose an engine."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import numpy as np
import onnx
import onnxruntime
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from keras_transformer import Translator
from keras_transformer.engines.cpu.engine import CpuEngine
from keras_transformer.engines.cpu.workers import Closed
from keras_transformer.errors import UserError
from keras_transformer.models.weights import plain_weights
from tests.decoding.networks import network
from tests.decoding.support import SHORT, run_signature
from tests.documents.test_update_sequences import FORMATS
from tests.model.support import NearbyAttention, small_model
from tests.support import ROOT, command, lines, python


def test_an_int8_export_says_what_it_costs_and_equals_int8_from_the_folder(trained, translator, tmp_path):
    log = command("export", trained / "model", tmp_path, "--format=onnx", "--quantization=int8").stderr
    assert "changes BLEU by" in log
    assert "on 100 lines" in log
    texts = lines(trained / "test.en")
    exported, exact = Translator.load(tmp_path).search(texts), translator.search(texts)
    assert exported == Translator.load(trained / "model", quantization="int8").search(texts)
    assert sum(one.text == other.text for one, other in zip(exported, exact, strict=True)) >= 95
    assert max(abs(one.score - other.score) for one, other in zip(exported, exact, strict=True)) > 1e-4


def test_an_export_is_valid_onnx_that_opens_without_our_package(trained, translator):
    session = onnxruntime.InferenceSession(trained / "onnx/1/encoder.onnx")
    mask = np.zeros((1, 1, 2, 2), "float32")
    found = session.run(None, {"ids": np.array([[14, 3]]), "positions": np.arange(2), "mask": mask})
    wanted, _ = network("onnx", translator.model.config, plain_weights(translator.model)).encode([[14]])
    np.testing.assert_allclose(found, list(wanted.values()), atol=1e-5)
    for name in ("encoder", "decoder"):
        onnx.checker.check_model(trained / f"onnx/1/{name}.onnx")


def enlarge_vocabulary(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["model"]["config"]["vocab_size"] = 5_000_000
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "weights.safetensors").write_bytes(b"half"), "safetensors is damaged"),
        (lambda folder: (folder / "tokenizer.model").unlink(), "tokenizer.model is missing"),
        (lambda folder: (folder / "manifest.json").unlink(), "manifest.json is missing"),
        (lambda folder: (folder / "decoder.onnx").unlink(), "decoder.onnx is missing"),
        (lambda folder: (folder / "manifest.json").write_text("{"), "manifest.json is damaged"),
        (enlarge_vocabulary, "its vocab_size, 5,000,000, fits no weight"),
    ],
)
@pytest.mark.parametrize("engine", ["auto", "onnx"])
def test_a_damaged_export_is_named(trained, tmp_path, damage, message, engine):
    damage(shutil.copytree(trained / "onnx/1", tmp_path / "1"))
    with pytest.raises(UserError, match=message):
        Translator.load(tmp_path, engine=engine)


def test_a_file_may_go_after_loading_but_one_that_is_overwritten_is_never_used(trained, tmp_path):
    """ONNX Runtime reads the weights only when it first translates."""
    folders = [shutil.copytree(trained / "onnx/1", tmp_path / name) for name in ("deleted", "overwritten")]
    deleted, overwritten = (Translator.load(folder, engine="onnx") for folder in folders)
    shutil.rmtree(folders[0])
    weights = folders[1] / "weights.safetensors"
    weights.write_bytes(bytes(weights.stat().st_size))
    assert deleted.translate([SHORT]) == ["Sie hat zwei Vögel gezählt."]
    with pytest.raises(UserError, match="has changed since it was loaded"):
        overwritten.translate([SHORT])


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("model", {"engine": "torch"}, "one of auto, native, onnx, tensorflow"),
        ("model", {"engine": "onnx", "threads": 0}, "threads is 0"),
        ("model", {"engine": "tensorflow", "quantization": "int8"}, "cannot run int8"),
        ("onnx", {"engine": "tensorflow"}, "an ONNX export"),
        ("onnx", {"quantization": "int8"}, "is an export in float32"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(trained, name, arguments, message):
    with pytest.raises(UserError, match=message):
        Translator.load(trained / name, **arguments)


def test_your_own_attention_falls_back_under_auto_and_is_refused_by_name(translator, tmp_path):
    own = Translator(small_model(vocab_size=400, attention=NearbyAttention), translator.tokenizer)
    own.save(tmp_path)
    assert Translator.load(tmp_path, engine="auto").model.attention_class is NearbyAttention
    for engine in "native", "onnx":
        with pytest.raises(UserError, match="cannot run your attention class 'tests>NearbyAttention'"):
            Translator.load(tmp_path, engine=engine)


def test_auto_samples_on_onnx_too_and_saves_and_onnx_by_name_lends_no_model(trained, tmp_path):
    auto, texts = Translator.load(trained / "model", engine="auto"), lines(trained / "test.en")[:20]
    assert isinstance(auto.engine, CpuEngine)
    assert auto.sample(texts, temperature=2) == Translator.load(trained / "onnx").sample(texts, temperature=2)
    auto.save(tmp_path)
    assert Translator.load(tmp_path, engine="onnx").translate(texts) == auto.translate(texts)
    with pytest.raises(UserError, match="without `engine`"):
        Translator.load(tmp_path, engine="onnx").model.summary()


@pytest.mark.parametrize("engine", ["auto", "onnx"])
def test_threads_may_share_it_and_a_deadline_or_closing_stops_it(trained, translator, engine):
    shared, texts = Translator.load(trained / "onnx", engine=engine, threads=3), lines(trained / "test.en")
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(shared.translate, [texts[:1], texts[1:60], texts[60:62], texts[62:]])
    assert [text for part in parts for text in part] == translator.translate(texts)
    inputs = {"text": np.array([SHORT.encode()], object)}
    with pytest.raises(TimeoutError):
        run_signature(shared, "serving_default", inputs, timeout=0)
    shared.engine.pool.close()
    with pytest.raises(Closed):
        run_signature(shared, "serving_default", inputs)


def installed_by(requirements):
    """The names of the distributions that pip would install for these, all of which are installed here."""
    found, waiting = set(), list(map(Requirement, requirements))
    while waiting:
        one = waiting.pop()
        if canonicalize_name(one.name) not in found and (
            not one.marker or one.marker.evaluate({"extra": ""})
        ):
            found.add(canonicalize_name(one.name))
            waiting += map(Requirement, metadata.requires(one.name) or ())
    return found


def test_the_commands_work_with_only_what_the_runtime_install_has(trained, translator, tmp_path):
    allowed = installed_by(
        re.findall(r"^\w.*", (ROOT / "requirements-runtime.txt").read_text(), re.MULTILINE)
    )
    hidden = [
        module
        for module, owners in metadata.packages_distributions().items()
        if not allowed & set(map(canonicalize_name, owners))
        and module not in {"keras_transformer", *sys.stdlib_module_names}
    ]
    assert {"keras", "tensorflow"} <= set(hidden)
    script = f"import sys; sys.modules.update(dict.fromkeys({hidden}))\n"
    script += "from keras_transformer.cli.main import main; main()"
    corpus = "--source", trained / "test.en", "--target", trained / "test.de"

    def run(*arguments, **options):
        return python("-c", script, *arguments, **options)

    assert run("translate", trained / "model", stdin=SHORT).stdout == translator.translate([SHORT])[0] + "\n"
    assert run("translate", trained / "model", "--sample", stdin=SHORT).stdout.strip()
    (pages := tmp_path / "en").mkdir()
    for name, make in FORMATS.items():
        content = make([(1, SHORT)])
        (pages / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    (memory := tmp_path / "memory.tsv").write_text("A dog runs.\tEin Hund läuft.\n")
    said = run("translate", trained / "model", pages, "-o", tmp_path / "de", "--memory", memory).stderr
    assert f"{len(FORMATS)} files translated" in said
    tmp_path /= "export"
    assert json.loads(run("evaluate", trained / "model", *corpus, "--json").stdout)["bleu"] > 50
    run("export", trained / "model", tmp_path, "--format=onnx", "--quantization=int8", *corpus)
    assert len(run("score", tmp_path, *corpus).stdout.split()) == 100
    assert "needs Keras" in run("export", trained / "model", tmp_path / "other", status=1).stderr


@pytest.mark.parametrize("name", ["translate", "evaluate", "score"])
def test_by_default_the_commands_import_no_framework(trained, name):
    script = """
import atexit, sys
atexit.register(lambda: print("imported:", {"keras", "tensorflow", "jax", "torch"} & set(sys.modules)))
from keras_transformer.cli.main import main; main()
"""
    corpus = () if name == "translate" else ("--source", trained / "test.en", "--target", trained / "test.de")
    assert python("-c", script, name, trained / "model", *corpus, stdin=SHORT).stdout.endswith(
        "imported: set()\n"
    )
