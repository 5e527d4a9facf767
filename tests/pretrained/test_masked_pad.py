"""OPUS-MT's <pad> takes no share of the probability, however large its logit."""

import ctranslate2
import numpy as np
import pytest
import tensorflow as tf
import torch
import transformers
from numpy.testing import assert_allclose

from keras_transformer import TransformerConfig, Translator
from keras_transformer.engines.tensorflow.network import KerasNetwork, StockNetwork
from keras_transformer.export import onnx_model
from keras_transformer.export.ctranslate2_model import export_ctranslate2
from keras_transformer.models.stored import read_folder
from tests.pretrained import models

TEXT, TARGET = "two birds", "zwei Vögel"


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    """Our folder, their model and their tokenizer."""
    folder = tmp_path_factory.mktemp("marian")
    theirs = models.marian(folder / "theirs")
    theirs.final_logits_bias[0, theirs.config.pad_token_id] = 30
    theirs.save_pretrained(folder / "theirs")
    Translator.from_pretrained(folder / "theirs").save(folder / "ours")
    return folder / "ours", theirs, transformers.MarianTokenizer.from_pretrained(folder / "theirs")


def log_probs(marian, target_ids, masked=None):
    """By `transformers`, `[T, V]`."""
    _, theirs, tokenizer = marian
    with torch.no_grad():
        logits = theirs(torch.tensor([tokenizer(TEXT).input_ids]), labels=torch.tensor([target_ids])).logits
    logits[..., theirs.config.pad_token_id if masked is None else masked] = -torch.inf
    return logits[0].log_softmax(-1).numpy()


def total(marian, target_ids, masked=None):
    return log_probs(marian, target_ids, masked)[range(len(target_ids)), target_ids].sum()


@pytest.mark.parametrize(
    ("engine", "tolerance"), [("tensorflow", 1e-3), ("onnx", 1e-3), ("auto", 1e-3), ("int8", 0.5)]
)
def test_scores_and_search(marian, engine, tolerance, tmp_path):
    folder, theirs, tokenizer = marian
    if engine == "int8":
        ours = Translator.load(
            onnx_model.export_onnx(*read_folder(folder), tmp_path, "int8", lambda *_: None)
        )
    else:
        ours = Translator.load(folder, engine=engine)
    wanted = total(marian, tokenizer(text_target=TARGET).input_ids)
    assert_allclose(ours.score([TEXT], [TARGET])[0].log_probability, wanted, atol=tolerance)

    found = ours.search([TEXT], beam_size=1, max_length=1, length_penalty=0, protect=False)[0]
    first = log_probs(marian, [0])[0]
    first[ours.target_tokenizer.blank(len(first))] = -np.inf
    wanted = total(marian, [first.argmax(), theirs.config.eos_token_id])
    assert_allclose(found.score, wanted, atol=tolerance)


@pytest.mark.parametrize("network", [KerasNetwork, StockNetwork])
def test_a_step_masks_it_and_the_keras_model_does_not(marian, network):
    model, (_, theirs, tokenizer) = Translator.load(marian[0]).model, marian
    assert_allclose(*models.logits_of_both(model, theirs), atol=1e-3)
    step, cache = network(model).start(tf.constant([tokenizer(TEXT).input_ids]))
    found, _ = step(tf.constant([[model.config.bos_id]]), cache)
    assert_allclose(np.max(found.log_probs), log_probs(marian, [0]).max(), atol=1e-3)


def test_ctranslate2(marian, tmp_path):
    """It leaves out the unknown piece too."""
    folder, theirs, tokenizer = marian
    version = export_ctranslate2(Translator.load(folder).bundle, tmp_path, "float32")
    ids = tokenizer(text_target=TARGET).input_ids
    pieces = [tokenizer.tokenize(TEXT)], [tokenizer.convert_ids_to_tokens(ids[:-1])]
    [found] = ctranslate2.Translator(str(version)).score_batch(*pieces)
    wanted = total(marian, ids, [theirs.config.pad_token_id, tokenizer.unk_token_id])
    assert_allclose(sum(found.log_probs), wanted, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"positions": "relative", "bos_id": 0},  # T5
        {"positions": "learned", "output_bias": True, "pad_id": 1, "bos_id": 2, "eos_id": 2},  # BART
        {"positions": "sines_then_cosines", "output_bias": True},
    ],
)
def test_no_other_model_masks_it(options):
    assert not TransformerConfig(**options).masks_pad
