"""What is done to a fixture, alike when it is recorded and when it is tested."""

import gzip
import json
import shlex
import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import ops

from keras_transformer import Bert, Tokenizer, Translator  # noqa: F401 (importing Bert registers it)
from keras_transformer.layers import MultiHeadAttention
from tests.support import command, lines, python

VERSION_1, VERSION_2, VERSION_3 = (Path(__file__).parent / f"version_{number}" for number in (1, 2, 3))

# Relative names, so that no path of the machine is stored.
TRAIN = ["train", "--source", "train.en", "--target", "train.de", "--recipe", "recipe.toml", "--out", "run"]
LORA = [*TRAIN[:5], "--from", "run", "--recipe", "lora/recipe.toml", "--out", "lora/run"]
BOTH_WAYS = [*TRAIN[:-2], "--languages", "en", "de", "--both-ways", *TRAIN[-2:]]
SYNTHETIC = [*TRAIN[:-2], "--languages", "en", "de", "--back-translate", "more.de", "--reverse", "reverse"]
SYNTHETIC += ["--set", "optimizer=muon", "--set", "augment=0.2", *TRAIN[-2:]]

# The command of each finished run in version_2/runs. A run's folder has its name.
CORPUS_FILES = "a.tsv b.csv c.xlsx d.jsonl e.tmx f.xlf g.xliff h.po i.zip j.tsv.gz k.txt".split()  # noqa: SIM905
FINISHED_RUNS = {
    # A new direction and new characters, whose rows are trained although the embedding is frozen.
    "tuned": "train --from t5-prefix --corpus en-de.tsv --corpus en-fr.tsv --weight 1 --weight 3"
    " --valid-corpus valid.tsv --exclude test.tsv --recipe tune.toml --set freeze=embedding,encoder",
    # A new language, with a mark on each side.
    "lora": "train --from m2m --corpus en-eo.tsv --both-ways --recipe tune.toml --set lora_rank=2",
    # Every role that a corpus can have, and a vocabulary for each side.
    "student": "distill teacher --corpus en-de.tsv --corpus a.tsv --monolingual more.en --back-translate"
    " more.de --reverse teacher --weight 4 --weight 3 --weight 2 --weight 1 --recipe small.toml"
    " --set target_vocab_size=330",
    "formats": f"train --corpus {' --corpus '.join(CORPUS_FILES)} --recipe every-setting.toml",
    "timed": "train --corpus cp1252.csv --encoding latin1 --columns right 1 --languages DE en_US"
    " --exclude more.en --recipe small.toml --minutes 0.01",
}
PYTHON_RUN = """
import sys
from pathlib import Path
from keras_transformer import ParallelCorpus, train

pairs = [line.split("\\t") for line in Path("en-de.tsv").read_text(encoding="utf-8").splitlines()[1:]]
settings = {"precision": "float16", "accumulate": 2, "r_drop": 1.0, "clip_norm": 1.0, "weight_decay": 0.1}
train(ParallelCorpus.from_pairs(pairs), "python", recipe="small.toml", steps=int(sys.argv[1]), **settings)
"""
STEPS = 12  # of each finished run but the timed one

# Each imported model in version_2/families, with the tags that ask it for other directions.
FAMILIES = {
    "marian": [],
    "marian-two-vocabularies": [],
    "marian-several-targets": [">>fr<< ", ">>de<< "],
    "t5": [">>fr<< ", ">>en:ro<< "],
    "t5-prefix": [],
    "flan-t5": [],
    "madlad": [">>fr<< ", ">>de:zh-hant<< "],
    "bart": [],
    "mbart": [">>fr<< ", ">>zh:sl<< "],
    "m2m": [">>fr<< ", ">>zh:sl<< "],
    "nllb": [">>deu_Latn<< ", ">>zh-hant:sl<< "],
    "own-attention": [],
}
TEXTS = ["She has counted two birds.", "Sie hat zwölf  Vögel gezählt.", "\ufb01ve coins, Ä \u4e2d"]


@keras.saving.register_keras_serializable(package="compatibility")
class NearbyAttention(MultiHeadAttention):
    """The manual's example of a user's own attention, which stored files name."""

    def attend(self, query, key, value, mask=None, *, bias=None, positions=None, training=None):
        query_positions, key_positions = positions
        distance = ops.abs(query_positions[:, None, :, None] - key_positions[:, None, None, :])
        penalty = -0.1 * ops.cast(distance, "float32")
        return super().attend(query, key, value, mask, bias=penalty, positions=positions, training=training)


def recorded(part):
    return json.loads((part / "recorded.json").read_bytes())


def unpack(folder, *parts):
    """Extracts the archives of those parts of version 2 into `folder`, and returns it."""
    for part in parts:
        shutil.unpack_archive(VERSION_2 / part / "files.tar.xz", folder, filter="data")
    return folder


def tagged_pairs():
    """Sources and targets that no fixture was trained on, from English and from German by turns."""
    run = recorded(VERSION_1)["run"]
    pairs = zip(run["sources"], run["targets"], strict=True)
    turned = [(f">>de:en<< {de}", en) if row % 2 else (en, de) for row, (en, de) in enumerate(pairs)]
    return map(list, zip(*turned, strict=True))


def resume(folder, steps, train=TRAIN):
    """What `train` said, and its figures at the last step."""
    said = command(*train, "--steps", steps, cwd=folder).stderr
    return said, figures_at(folder / train[-1], steps)


def run_command(folder, name, steps=STEPS):
    """Runs the command of one of the finished runs, or `PYTHON_RUN`, and returns what it said."""
    if name == "python":
        return python("-c", PYTHON_RUN, steps, cwd=folder).stderr
    length = [] if name == "timed" else ["--steps", steps]
    return command(*shlex.split(FINISHED_RUNS[name]), *length, "--out", name, cwd=folder).stderr


def figures_at(run, step):
    rows = [row for row in map(json.loads, lines(run / "metrics.jsonl")) if row["step"] == step]
    training, validation = rows[:2]
    losses = [scores["loss"] for scores in validation["validation"].values()]
    return {
        "loss": training["loss"],
        "learning_rate": training["learning_rate"],
        "validation_loss": sum(losses) / len(losses),
    }


def short_outputs(translator, tags):
    """Greedy translations and scores, in the default direction and in those of the `tags`."""
    sources = [tag + text for tag in ["", *tags] for text in TEXTS]
    # Without splitting, the model also gets the German text, which a direction into German would leave.
    found = translator.search(sources, beam_size=1, max_length=6, split=False)
    scores = translator.score(sources, TEXTS[::-1] * (1 + len(tags)))
    return {
        "directions": [len(translator.directions), *map(list, translator.directions[:2])],
        "translations": [one.text for one in found],
        "log_probabilities": [pair.log_probability for pair in scores],
    }


def keras_outputs(folder):
    """What the tokenizers and the Keras model of a model folder give."""
    translator = Translator.load(folder, engine="tensorflow")
    logits = translator.model((np.array([[9, 20, 31, 42, 53]]), np.array([[7, 18, 29, 40]])))
    return {
        "source_ids": translator.tokenizer.encode(TEXTS),
        "target_ids": translator.target_tokenizer.encode(TEXTS),
        "logits": np.array(logits)[0, -1, 4:12].tolist(),
    }


def tokenizer_outputs(path):
    tokenizer = Tokenizer.load(path)
    ids = tokenizer.encode(TEXTS)
    return {"size": tokenizer.vocab_size, "ids": ids, "texts": tokenizer.decode(ids)}


def step_bert_file(path):
    """The outputs as loaded, and after one more update."""

    def found():
        outputs = bert(bert.tokenize(["A dog runs."], ["cats"]))
        return np.concatenate([np.ravel(outputs[name])[:8] for name in sorted(outputs)]).tolist()

    bert = keras.models.load_model(path)
    before = found()
    pretrain(bert)
    return {"logits": before, "logits_after_a_step": found(), "iterations": int(bert.optimizer.iterations)}


def pretrain(bert):
    documents = [["A dog runs.", "the good dog sleeps"], ["A cat sleeps.", "the bird sings"]]
    bert.fit(bert.pretraining_batches(documents, batch_size=4, max_length=12), steps_per_epoch=1, verbose=0)


def load_packed(packed):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / packed.stem
        path.write_bytes(gzip.decompress(packed.read_bytes()))
        return keras.models.load_model(path)


def classify(packed):
    bert = load_packed(packed)
    logits = np.array(bert(bert.tokenize(["A dog runs.", "dogs"])))
    return {"labels": list(bert.config.labels), "logits": logits.tolist()}


def step_keras_model(model, rows):
    """The logits as loaded, and after one more update, which needs Adam's moments and the schedule."""
    source, decoder_input, target = np.array(rows)
    before = np.array(model((source, decoder_input)))
    model.fit((source, decoder_input), target, shuffle=False, verbose=0)
    return {
        "logits": before[:, -1].tolist(),
        "logits_after_a_step": np.array(model((source, decoder_input)))[:, -1].tolist(),
        "iterations": int(model.optimizer.iterations),
    }


def with_word_counts(found):
    """`outputs` without the words' origins. Their rule has improved, but a SavedModel holds its own."""
    return {**found, "aligned_to": list(map(len, found["aligned_to"]))}


def outputs(translator, sources, targets, sampler=None):
    """One use of each signature. A `sampler` draws the samples in place of the translator."""
    ranked = translator.search(sources, n_best=2, align=True)
    return {
        "translations": translator.translate(sources),
        "alternatives": [[one.text for one in found.alternatives] for found in ranked],
        "aligned_to": [[word.source_start for word in found.words] for found in ranked],
        "samples": [found.text for found in (sampler or translator).sample(sources, top_k=2, seed=1)],
        "log_probabilities": [pair.log_probability for pair in translator.score(sources, targets)],
    }
