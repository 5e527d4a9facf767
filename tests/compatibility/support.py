"""What is done to a fixture, alike when it is recorded and when it is tested."""

import gzip
import json
import tempfile
from pathlib import Path

import keras
import numpy as np

import keras_transformer.layers  # noqa: F401 (registers our classes)
from keras_transformer.data.generated import generated_pairs
from tests.support import command, lines

# Relative names, so that no path of the machine is stored.
TRAIN = ["train", "--source", "train.en", "--target", "train.de", "--recipe", "recipe.toml", "--out", "run"]
LORA = [*TRAIN[:5], "--from", "run", "--recipe", "lora/recipe.toml", "--out", "lora/run"]
BOTH_WAYS = [*TRAIN[:-2], "--languages", "en", "de", "--both-ways", *TRAIN[-2:]]
SYNTHETIC = [*TRAIN[:-2], "--languages", "en", "de", "--back-translate", "more.de", "--reverse", "reverse"]
SYNTHETIC += ["--set", "optimizer=muon", "--set", "augment=0.2", *TRAIN[-2:]]


def tagged_pairs():
    """Sources and targets that no fixture was trained on, from English and from German by turns."""
    pairs = generated_pairs(166)[:6]
    turned = [(f">>de:en<< {de}", en) if row % 2 else (en, de) for row, (en, de) in enumerate(pairs)]
    return map(list, zip(*turned, strict=True))


def resume(folder, steps, train=TRAIN):
    """What `train` said, and its figures at the last step."""
    said = command(*train, "--steps", steps, cwd=folder).stderr
    rows = map(json.loads, lines(folder / train[-1] / "metrics.jsonl"))
    rows = [row for row in rows if row["step"] == steps]
    training, validation = rows[:2]
    losses = [scores["loss"] for scores in validation["validation"].values()]
    return said, {
        "loss": training["loss"],
        "learning_rate": training["learning_rate"],
        "validation_loss": sum(losses) / len(losses),
    }


def load_packed(packed):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / packed.stem
        path.write_bytes(gzip.decompress(packed.read_bytes()))
        return keras.models.load_model(path)


def classify(packed):
    bert = load_packed(packed)
    logits = np.array(bert(bert.tokenize(["A dog runs.", "dogs"])))
    return {"labels": list(bert.config.labels), "logits": logits.tolist()}


def step_keras_file(packed, rows):
    """The logits as loaded, and after one more update, which needs Adam's moments and the schedule."""
    model = load_packed(packed)
    source, decoder_input, target = np.array(rows)
    before = np.array(model((source, decoder_input)))
    model.fit((source, decoder_input), target, shuffle=False, verbose=0)
    return {
        "logits": before[:, -1].tolist(),
        "logits_after_a_step": np.array(model((source, decoder_input)))[:, -1].tolist(),
        "iterations": int(model.optimizer.iterations),
    }


def outputs(translator, sources, targets):
    """One use of each signature."""
    ranked = translator.search(sources, n_best=2, align=True)
    return {
        "translations": translator.translate(sources),
        "alternatives": [[one.text for one in found.alternatives] for found in ranked],
        "aligned_to": [[word.source_start for word in found.words] for found in ranked],
        "samples": [found.text for found in translator.sample(sources, top_k=2, seed=1)],
        "log_probabilities": [pair.log_probability for pair in translator.score(sources, targets)],
    }
