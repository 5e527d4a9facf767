"""Imported models against `transformers`."""

import gzip
import json

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import torch
import transformers
from numpy.testing import assert_allclose

from keras_transformer import Client, Translator
from keras_transformer.errors import Adapted, UserError
from keras_transformer.layers.graph_tokenizer import in_graph
from keras_transformer.server.app import Server
from tests.decoding.allow_list import forbidden_ops
from tests.pretrained import models
from tests.support import DATA, command, needs_data, python, unavailable

PREFIX = "translate English to German: "


def real_lines(name):
    return gzip.decompress((DATA / name).read_bytes()).decode().rstrip("\n").split("\n")


def imported(folder, prefix=""):
    Translator.from_pretrained(folder, prefix).save(folder.parent / "ours")
    return Translator.load(folder.parent / "ours")


def both_encodings(tokenizer, texts):
    return tokenizer.encode(texts), in_graph(tokenizer).encode(tf.constant(texts)).to_list()


def test_t5_logits_agree_past_the_last_bucket(tmp_path):
    theirs = models.t5(tmp_path / "t5", d_kv=5)
    ours = imported(tmp_path / "t5", PREFIX)
    assert_allclose(*models.logits_of_both(ours.model, theirs, length=150), atol=1e-3)
    assert ours.languages == ("en", "de")


@pytest.mark.parametrize("separate", [False, True])
def test_marian_logits_agree(tmp_path, separate):
    theirs = models.marian(tmp_path / "marian", separate)
    ours = imported(tmp_path / "marian")
    assert_allclose(*models.logits_of_both(ours.model, theirs), atol=1e-3)
    assert ours.target_tokenizer.decode(ours.target_tokenizer.encode(["zwei Vögel"])) == ["zwei Vögel"]


@needs_data
@pytest.mark.filterwarnings("error::keras_transformer.errors.Adapted")
@pytest.mark.parametrize(
    ("name", "languages"), [("opus-mt-zh-en", ("zh", "en")), ("opus-mt-tc-big-fr-en", ("fr", "en"))]
)
def test_real_opus_mt_configs_and_tokenizers(tmp_path, name, languages):
    theirs = models.real_marian(tmp_path / name, name)
    ours = imported(tmp_path / name)
    assert ours.languages == languages
    assert_allclose(*models.logits_of_both(ours.model, theirs), atol=1e-3)

    reference = transformers.MarianTokenizer.from_pretrained(tmp_path / name)
    english = real_lines("wmt14-en-de/newstest2014.en.gz")
    texts = [*english, *real_lines("multi30k/val.fr.gz"), "你好，世界！", "我们明天去北京看朋友。", "🦘 ½"]
    for tokenizer, side in (ours.tokenizer, "text"), (ours.target_tokenizer, "text_target"):
        wanted = [ids[:-1] for ids in reference(**{side: texts}).input_ids]
        in_python, in_the_graph = both_encodings(tokenizer, texts)
        assert in_python == wanted
        # The graph's SentencePiece is another build, and may break a tie the other way: 7 77, or 77 7.
        assert np.mean([one == two for one, two in zip(in_the_graph, wanted, strict=True)]) >= 0.999
    ids = ours.target_tokenizer.encode(english[:50])
    assert ours.target_tokenizer.decode(ids) == reference.batch_decode(ids, skip_special_tokens=True)


def test_a_multilingual_model_takes_its_language_token_and_serves(tmp_path):
    theirs = models.marian(tmp_path / "marian", language_tokens=[">>deu<<", ">>nld<<"])
    with pytest.raises(UserError, match=r"no language token >>fra<<\. It has: >>deu<< >>nld<<"):
        imported(tmp_path / "marian", ">>fra<< ")
    with pytest.warns(Adapted, match="needs a target language"):
        Translator.from_pretrained(tmp_path / "marian")
    ours = imported(tmp_path / "marian", ">>nld<< ")
    reference = transformers.MarianTokenizer.from_pretrained(tmp_path / "marian")
    texts = [">>nld<< two birds", "two birds", ">>xyz<<ten", ""]
    wanted = [ids[:-1] for ids in reference(texts).input_ids]
    assert both_encodings(ours.tokenizer, texts) == (wanted, wanted)

    never = np.flatnonzero(ours.target_tokenizer.never_written(ours.tokenizer.vocab_size)).tolist()[
        1:
    ]  # not <unk>
    greedy = theirs.generate(
        torch.tensor([[*wanted[0], 1]]), max_new_tokens=6, suppress_tokens=never, forced_eos_token_id=None
    )
    version = ours.export(tmp_path / "export")
    assert forbidden_ops(version) == set()
    with Server("m", version.parent) as server, Client(server.address, "m") as client:
        found = client.translate(["two birds"], beam_size=1, max_length=6)
    assert found == reference.batch_decode(greedy, skip_special_tokens=True)


def test_a_vocabulary_that_does_not_fit_its_tokenizer_is_a_warning(tmp_path):
    models.marian(tmp_path / "marian")
    (tmp_path / "marian/source.spm").write_bytes(models.unigram([text.upper() for text, _ in models.PAIRS]))
    with pytest.warns(Adapted, match=r"lacks \d+ pieces of its source.spm, about \d\d% of running text"):
        imported(tmp_path / "marian")


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "nllb-moe"}, {}, "architecture 'nllb-moe', which cannot be imported"),
        ({"model_type": "umt5"}, {}, "architecture 'umt5'"),
        ({"model_type": "bert"}, {}, r"Bert\.from_pretrained"),
        ({"normalize_before": True}, {}, "normalize_before=True"),
        ({"d_model": None}, {}, "has no d_model"),
        ({"encoder_layers": 1}, {}, r"no place for: model\.encoder\.layers\.1"),
        ({"encoder_layers": 3}, {}, r"has no tensor model\.encoder\.layers\.2"),
        ({"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}, {}, "has shape"),
        ({"vocab_size": 10**10}, {}, "has shape"),  # too large to build
        ({"encoder_layers": 10**9}, {}, r"has no tensor model\.encoder\.layers\.2"),
        ({}, {"lm_head.weight": np.ones((2, 2), "float32")}, "Only tied"),
        ({}, {"model.encoder.embed_positions.weight": np.ones((9, 16), "float32")}, "sinusoids"),
        ({}, {"model.encoder.layers.0.fc2.bias": np.full(16, np.nan, "float32")}, "not finite"),
    ],
)
def test_what_cannot_be_imported_is_named_and_nothing_is_written(tmp_path, config, tensors, message):
    folder = tmp_path / "marian"
    models.marian(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    weights = folder / "model.safetensors"
    weights.write_bytes(safetensors.numpy.save(safetensors.numpy.load(weights.read_bytes()) | tensors))
    with pytest.raises(UserError, match=message):
        imported(folder)
    assert not (tmp_path / "ours").exists()


def test_odd_t5s_missing_files_and_used_folders_are_refused(tmp_path):
    models.t5(tmp_path / "odd", feed_forward_proj="gated-mish")
    with pytest.raises(UserError, match="feed_forward_proj='gated-mish'"):
        imported(tmp_path / "odd")
    models.t5(tmp_path / "t5")
    imported(tmp_path / "t5", PREFIX)
    assert (
        "already holds a model"
        in command("import", tmp_path / "t5", "--out", tmp_path / "ours", status=1).stderr
    )
    (tmp_path / "t5/spiece.model").unlink()
    with pytest.raises(UserError, match=r"has no spiece\.model"):
        Translator.from_pretrained(tmp_path / "t5")


def test_the_real_t5_small_imports_without_pytorch_or_keras_and_agrees(tmp_path):
    name = "google-t5/t5-small"
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except OSError as error:
        unavailable(f"needs Hugging Face: {error}")
    script = """
import sys
from keras_transformer.cli.main import app
app(standalone_mode=False)
assert not {"torch", "transformers", "keras", "tensorflow"} & set(sys.modules)
"""
    python("-c", script, "import", name, "--prefix", PREFIX, "--out", tmp_path)
    ours, theirs = Translator.load(tmp_path), transformers.T5ForConditionalGeneration.from_pretrained(name)
    assert_allclose(*models.logits_of_both(ours.model, theirs), atol=1e-3)

    reference = transformers.AutoTokenizer.from_pretrained(name)
    texts = [
        "The house is wonderful.",
        "The oil price fell on Friday.",
        "Two dogs are playing in the snow, and a child watches them.",
    ]
    batch = reference([PREFIX + text for text in texts], padding=True, return_tensors="pt")
    wanted = reference.batch_decode(theirs.generate(**batch, max_new_tokens=60), skip_special_tokens=True)
    assert [one.text for one in ours.search(texts, beam_size=1, protect=False)] == wanted
    if DATA.is_dir():
        texts = [line for side in ("en", "de") for line in real_lines(f"wmt14-en-de/newstest2014.{side}.gz")]
        ids = [row[:-1] for row in reference(texts).input_ids]
        assert both_encodings(ours.tokenizer, texts) == (ids, ids)
