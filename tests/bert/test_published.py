import gzip
import json

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from keras_transformer import Bert
from keras_transformer.errors import Adapted, UserError
from keras_transformer.pretrained.published import PublishedModel
from tests.bert.support import PIECES, SECONDS, TEXTS, assert_close, publish, their_tokenizer
from tests.support import DATA, needs_data, unavailable

pytestmark = pytest.mark.filterwarnings("error::keras_transformer.errors.Adapted")

REAL = "google-bert/bert-base-uncased"
OUTPUTS = {
    "BertForPreTraining": {"masked_words": "prediction_logits", "next_sentence": "seq_relationship_logits"},
    "BertForMaskedLM": {"masked_words": "logits"},
    "BertModel": {"sequence": "last_hidden_state", "pooled": "pooler_output"},
}


def their_inputs():
    return their_tokenizer()(TEXTS, SECONDS, padding=True, return_tensors="pt")


@pytest.mark.parametrize("architecture", OUTPUTS)
def test_it_has_the_heads_of_the_checkpoint_and_their_outputs(tmp_path, architecture):
    wanted = publish(tmp_path, architecture)(**their_inputs())
    bert = Bert.from_pretrained(tmp_path)
    found = bert(bert.tokenize(TEXTS, SECONDS))
    assert set(found) - {"sequence", "pooled"} == set(OUTPUTS[architecture]) - {"sequence", "pooled"}
    for ours, theirs in OUTPUTS[architecture].items():
        assert_close(found[ours], wanted[theirs])


def test_an_old_checkpoint_with_tied_copies_and_a_vocab_txt(tmp_path):
    model = publish(tmp_path, hidden_act="silu")
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).unlink()
    (tmp_path / "vocab.txt").write_text("\n".join(PIECES) + "\n", "utf-8-sig", newline="\r\n")
    state = {**model.state_dict(), "bert.embeddings.position_ids": torch.arange(512)[None]}
    torch.save(state, tmp_path / "pytorch_model.bin")
    bert = Bert.from_pretrained(tmp_path)
    found = bert(bert.tokenize(TEXTS, SECONDS))["masked_words"]
    assert_close(found, model(**their_inputs()).prediction_logits)

    state["cls.predictions.decoder.weight"] = state["cls.predictions.decoder.weight"] + 1
    torch.save(state, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"decoder\.weight differs"):
        Bert.from_pretrained(tmp_path)
    assert not Bert.from_pretrained(tmp_path, masked_words=False).config.masked_words


def test_a_classifier_keeps_its_head_unless_it_gets_labels(tmp_path):
    labels = [f"class {number}" for number in range(11)]  # "10" sorts before "2"
    model = publish(tmp_path, "BertForSequenceClassification", id2label=dict(enumerate(labels)))
    bert = Bert.from_pretrained(tmp_path)
    assert list(bert.config.labels) == labels
    assert_close(bert(bert.tokenize(TEXTS, SECONDS)), model(**their_inputs()).logits)
    with pytest.warns(Adapted, match=r"New and random, not from .*: the classifier\."):
        other = Bert.from_pretrained(tmp_path, labels=labels)
    assert_close(other.pooler.kernel, bert.pooler.kernel, 0)
    assert np.std(other.classifier.kernel) == pytest.approx(0.02, rel=0.3)


def test_every_new_part_is_announced(tmp_path):
    publish(tmp_path, "BertForMaskedLM")
    with pytest.warns(Adapted, match="the pooler and the classifier"):
        Bert.from_pretrained(tmp_path, labels=["a", "b"])
    with pytest.warns(Adapted, match="the pooler and the next sentence head"):
        Bert.from_pretrained(tmp_path, next_sentence=True)


@pytest.mark.parametrize(
    ("architecture", "options", "named"),
    [
        ("BertForTokenClassification", {}, "BertForTokenClassification"),
        ("BertForQuestionAnswering", {}, "BertForQuestionAnswering"),
        ("BertForSequenceClassification", {"num_labels": 1}, "regression"),
        ("BertForSequenceClassification", {"problem_type": "multi_label_classification"}, "multi_label"),
    ],
)
def test_a_head_of_another_kind_is_not_taken_for_a_classifier(tmp_path, architecture, options, named):
    publish(tmp_path, architecture, **options)
    with pytest.raises(UserError, match=f"has a head for {named}"):
        Bert.from_pretrained(tmp_path)
    assert "sequence" in Bert.from_pretrained(tmp_path, labels=[]).compute_output_spec(np.ones((1, 2)))


@pytest.mark.parametrize(
    ("file", "change", "complaint"),
    [
        ("config", {"model_type": "roberta"}, "model_type='roberta'"),
        ("config", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config", {"hidden_act": "mish"}, "config.json.*'mish'"),
        ("config", {"hidden_act": "leaky_relu"}, "config.json.*'leaky_relu'"),
        ("config", {"hidden_dropout_prob": "0.1"}, "config.json.*dropout is '0.1'"),
        ("config", {"num_hidden_layers": 1}, r"no place for: bert\.encoder\.layer\.1\."),
        ("config", {"num_hidden_layers": 3}, r"no tensor bert\.encoder\.layer\.2\."),
        ("config", {"intermediate_size": 16}, r"intermediate\.dense\.\w+ of .* has shape"),
        ("config", {"vocab_size": 20}, "embeddings for only 20"),
        ("tokenizer_config", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer"),
        ("tokenizer_config", {"do_lower_case": "false"}, "lower_case is 'false'"),
        ("tokenizer", {"added_tokens": [{"content": "covid"}]}, "added tokens, such as covid"),
        ("tokenizer", {"model": {}}, "not laid out as BERT's"),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, file, change, complaint):
    publish(tmp_path)
    path = tmp_path / f"{file}.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | change))
    with pytest.raises(UserError, match=complaint):
        Bert.from_pretrained(tmp_path)


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    publish(tmp_path)
    tensors = safetensors.numpy.load((tmp_path / "model.safetensors").read_bytes())
    tensors["bert.pooler.dense.bias"] = np.full(8, np.inf, "float32")
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"pooler\.dense\.bias holds values that are not finite"):
        Bert.from_pretrained(tmp_path)


def test_half_a_head_and_a_short_vocabulary_do_not_pass_silently(tmp_path):
    publish(tmp_path, vocab_size=200)
    with pytest.warns(Adapted, match=f"200 embeddings, but {len(PIECES)} pieces"):
        Bert.from_pretrained(tmp_path)
    tensors = safetensors.numpy.load((tmp_path / "model.safetensors").read_bytes())
    del tensors["cls.seq_relationship.bias"]
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"no tensor cls\.seq_relationship\.bias"):
        Bert.from_pretrained(tmp_path)


@pytest.fixture(scope="module")
def real():
    try:
        PublishedModel.open(REAL).tensors()
    except UserError as error:
        if "could not be downloaded" not in str(error):
            raise
        unavailable(f"the hub is unreachable: {error}")
    return Bert.from_pretrained(REAL), transformers.AutoTokenizer.from_pretrained(REAL)


def test_the_real_model_gives_the_logits_of_transformers(real):
    bert, tokenizer = real
    texts, seconds = ["The capital of France is [MASK].", "Größe zählt"], ["It lies on the Seine.", "Nein!"]
    with torch.no_grad():
        model = transformers.BertForPreTraining.from_pretrained(REAL)
        wanted = model(**tokenizer(texts, seconds, padding=True, return_tensors="pt"))
    found = bert(bert.tokenize(texts, seconds))
    assert_close(found["masked_words"], wanted.prediction_logits, 1e-3)
    assert_close(found["next_sentence"], wanted.seq_relationship_logits, 1e-3)
    assert bert.vocabulary[np.argmax(found["masked_words"][0, 6])] == "paris"


@needs_data
@pytest.mark.parametrize("language", ["en", "de"])
def test_the_real_tokenizer_gives_the_ids_of_transformers(real, language):
    bert, tokenizer = real
    text = gzip.decompress((DATA / f"wmt14-en-de/newstest2014.{language}.gz").read_bytes()).decode()
    lines = text.removesuffix("\n").split("\n")
    assert len(lines) == 3003
    assert bert.tokenize(lines)[0].tolist() == tokenizer(lines, padding=True)["input_ids"]
