"""A manifest that is wrong gets one line, before any model is built."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from keras_transformer import Bert, Transformer, Translator
from keras_transformer.cli.main import app
from keras_transformer.errors import UserError
from keras_transformer.models.stored import weight_shapes
from keras_transformer.models.weights import named_weights
from tests.bert.support import PIECES
from tests.model.support import small_model
from tests.support import ROOT

FIXTURE = ROOT / "tests/compatibility/version_1"
CORPUS = ["--source", FIXTURE / "train.en", "--target", FIXTURE / "train.de"]


def run(*words):
    app(list(map(str, words)), standalone_mode=False)


OPENERS = [
    Translator.load,
    lambda folder: Translator.load(folder, engine="onnx"),
    lambda folder: run("export", folder, folder.parent / "export"),
    lambda folder: run("train", *CORPUS, "--from", folder, "--out", folder.parent / "child"),
]


def edit(path, field, value):
    part = manifest = json.loads(path.read_bytes())
    *parents, last = field.split(".")
    for name in parents:
        part = part[name]
    part[last] = value
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("config.vocab_size", 5_000_000, r"embedding.table of shape \(5000000, 12\)"),
        ("config.vocab_size", 300, "340 pieces"),
        ("config.num_layers", 10**9, r"encoder\.layers\.1\."),
        ("config.d_ff", 10**9, "inner.kernel"),
        ("config.d_k", 10**9, "query_dense"),
        ("config.use_bias", False, "has no .*bias"),
        ("config.eos_id", 300, "uses for text"),
        ("config.d_model", "12", "d_model is '12'"),
        ("config.d_modle", 12, "mean 'd_model'"),
        ("config", [], "config is"),
        ("files", [], r"files is \[\]"),
        ("files", {}, "files.weights is null"),
        ("files.tokenizer.name", 7, "files.tokenizer is"),
        ("search", None, "search is null"),
        ("search.beam_size", "4", "beam_size"),
        ("search.trusted_length", 0, "trusted_length"),
        ("search.beams", 4, "beams"),
        ("languages", "en", "languages is"),
        ("languages", ["en", 5], "languages is"),
        ("prefix", None, "prefix is null"),
        ("attention", 3, "attention is 3"),
        ("history", [], "history is"),
    ],
)
def test_a_wrong_field_is_named_on_every_path(tmp_path, monkeypatch, field, value, message):
    folder = shutil.copytree(FIXTURE / "run", tmp_path / "model")
    edit(folder / "manifest.json", field, value)
    monkeypatch.setattr(Transformer, "build", lambda *_: pytest.fail("A model was built."))
    for opener in OPENERS:
        with pytest.raises(UserError, match=rf"manifest\.json is damaged: .*{message}") as caught:
            opener(folder)
        assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("field", "value"),
    [("model", "abc"), ("model.search", None), ("model.config.vocab_size", 9), ("files", [])],
)
def test_an_onnx_exports_manifest_is_checked_too(tmp_path, field, value):
    shutil.unpack_archive(FIXTURE / "onnx/versions.tar.xz", tmp_path, filter="data")
    edit(tmp_path / "1/manifest.json", field, value)
    with pytest.raises(UserError, match="is damaged"):
        Translator.load(tmp_path / "1")


@pytest.mark.parametrize(
    "options",
    [
        {"norm": "post", "positions": "learned", "target_vocab_size": 70, "output_bias": True},
        {"norm": "pre", "positions": "relative", "rms_norm": True, "use_bias": False, "d_k": 6, "d_v": 10},
        {"norm": "absent", "gated": True, "activation": "glu", "num_key_value_heads": 1},
        {"tie_embeddings": False, "num_decoder_layers": 3, "positions": "rotary"},
    ],
)
def test_the_expected_shapes_are_those_of_the_built_model(options):
    model = small_model(**options)
    built = {name: tuple(weight.shape) for name, weight in named_weights(model).items()}
    assert dict(weight_shapes(model.config)) == built


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vocab_size": 5_000_000}, "word_embeddings.weight of .* has shape"),
        ({"max_position_embeddings": 10**9}, "position_embeddings.weight of .* has shape"),
        ({"num_hidden_layers": 10**9}, "no tensor bert.encoder.layer.999999999"),
        ({"num_labels": 10**9}, "a classifier for 2 labels"),
        ({"num_labels": "two"}, "num_labels .* is 'two'"),
        ({"id2label": 2}, "id2label"),
    ],
)
def test_a_berts_config_is_checked_before_it_is_built(tmp_path, monkeypatch, change, message):
    tables = {"word": len(PIECES), "position": 512, "token_type": 2}
    shapes = {f"bert.embeddings.{name}_embeddings.weight": (rows, 12) for name, rows in tables.items()}
    tensors = {name: np.zeros(shape) for name, shape in {**shapes, "classifier.bias": 2}.items()}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "vocab.txt").write_text("\n".join(PIECES), encoding="utf-8")
    (tmp_path / "config.json").write_text(json.dumps({"hidden_size": 12, **change}))
    monkeypatch.setattr(Bert, "build", lambda *_: pytest.fail("A model was built."))
    with pytest.raises(UserError, match=message):
        Bert.from_pretrained(tmp_path)
