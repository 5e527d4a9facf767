"""What `train` chooses, learns and leaves behind."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from keras_transformer import ParallelCorpus, Translator
from keras_transformer.data.generated import generated_pairs
from keras_transformer.errors import UserError
from keras_transformer.training import callback, checkpoints, recipe
from keras_transformer.training.inputs import Inputs
from keras_transformer.training.preparation import read_and_clean
from tests.support import ROOT, SMALL_MODEL, lines, python, write_pairs


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def test_the_folder_holds_the_best_model_its_history_and_its_curves(trained):
    rows = [json.loads(line) for line in lines(trained / "model/metrics.jsonl")]
    validations = [row for row in rows if "validation" in row]
    history = manifest(trained / "model")["history"]
    assert history["scores"] == max(
        validations, key=lambda row: row["validation"]["valid.en + valid.de"]["bleu"]
    )
    assert validations[-1]["averaged"] == [300, 400, 500, 600, 700]
    assert history["settings"]["steps"] == 700
    assert len(history["data"]["training"][0]["sha256"]) == 2
    assert (trained / "model/curves.png").read_bytes().startswith(b"\x89PNG")

    events = EventAccumulator(str(trained / "model/tensorboard")).Reload()
    losses = [row["loss"] for row in rows if "loss" in row]
    assert [event.value for event in events.Scalars("training/loss")] == pytest.approx(losses)
    assert b"translation:" in events.Tensors("validation samples")[0].tensor_proto.string_val[0]

    log = (trained / "train.log").read_text()
    assert re.search(r"loss [\d.]+  [\d,]+ tokens/s  [\d:]+ left", log)
    assert not re.search("WARNING|cuda|oneDNN", log)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_tensorboard_is_reported_as_one(train, corpus, monkeypatch):
    open_file = tf.io.gfile.GFile
    monkeypatch.setattr(tf.io.gfile, "GFile", lambda name, mode: open_file("/dev/full", mode))
    with pytest.raises(UserError, match="No space left"):
        train(*corpus, "--steps", 1)


def test_the_average_is_the_mean_of_the_checkpoints(trained):
    paths = checkpoints.to_average(trained / "model/training/checkpoints", 100, 3)
    mean, steps = checkpoints.average(paths)
    parts = [checkpoints.Checkpoint.read(path).weights for path in paths]
    assert steps == [500, 600, 700]
    for name, array in mean.items():
        assert_allclose(array, np.mean([part[name] for part in parts], axis=0), atol=1e-6)


@pytest.mark.quick
def test_mixed_corpora_separate_vocabularies_and_early_stopping(train, tmp_path):
    pairs = generated_pairs(600)
    for name, part in ("news.tsv", pairs[:300]), ("mail.tsv", pairs[300:]):
        (tmp_path / name).write_text("".join(f"{a}\t{b}\n" for a, b in part))
    corpora = [
        "--corpus",
        tmp_path / "news.tsv",
        "--corpus",
        tmp_path / "mail.tsv",
        "--weight",
        1,
        "--weight",
        3,
    ]
    # A rate too small to change a float32 leaves every validation level with the first.
    settings = {"peak_rate": 1e-30, "validate_every": 2, "patience": 2, "valid_size": 2, "r_drop": 1}
    log = train(*corpora, "--steps", 100, target_vocab_size=350, **settings)
    assert "Stopping early" in log
    assert max(checkpoints.saved(tmp_path / "model/training/checkpoints")) == 6
    history = manifest(tmp_path / "model")["history"]
    assert list(history["scores"]["validation"]) == ["news.tsv (held out)", "mail.tsv (held out)"]
    assert (history["scores"]["step"], history["data"]["weights"]) == (2, [1, 3])
    translator = Translator.load(tmp_path / "model")
    assert (translator.tokenizer.vocab_size, translator.target_tokenizer.vocab_size) == (400, 350)


def test_the_held_out_slice_stays_the_same_as_the_corpus_grows(tmp_path):
    def split(pairs):
        corpus = ParallelCorpus.from_pairs(pairs)
        cleaned = read_and_clean(Inputs([corpus], hold_out_of=[corpus]), 0.1, tmp_path)
        [spool] = cleaned.corpora.values()
        return set(*cleaned.validation.pairs.values()), {pair[:2] for pair in spool.drain()}

    pairs = generated_pairs(4000)
    (before, _), (after, kept) = split(pairs[:2000]), split(pairs[::-1])
    assert before == after & set(pairs[:2000])
    assert 330 < len(after) < 470
    assert not after & kept


def test_minutes_fit_the_decay_to_the_time(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(callback.time, "monotonic", lambda: now[0])
    settings = recipe.Recipe(steps=None, minutes=10, decay="linear", peak_rate=1.0, warmup_steps=50)
    budget, rates = callback.TimeBudget(settings, 16, 0), []
    while len(rates) < budget.last_step:
        rates.append(budget.rate(len(rates)))
        now[0] += 40 if len(rates) in (1, 30) else 0.5  # the first batch of each width compiles
        budget.stepped(len(rates))
        assert budget.step_seconds == (0.5 if len(rates) > 1 else 0)
    assert 560 < now[0] <= 600
    assert (np.argmax(rates), max(rates)) == (49, pytest.approx(1))
    assert rates[-1] < 0.002


@pytest.mark.parametrize("average", [1, 5])
def test_minutes_leave_time_for_the_last_validations_and_no_more(average, monkeypatch):
    now, validated = [0.0], []
    monkeypatch.setattr(callback.time, "monotonic", lambda: now[0])
    budget = callback.TimeBudget(
        recipe.Recipe(steps=None, minutes=10, validate_every=500, average=average), 16, 0
    )
    step = 0
    while step < budget.last_step:
        step, now[0] = step + 1, now[0] + 0.5
        budget.stepped(step)
        validated += [step] * budget.validates_at(step)
        seconds = 8 if validated[-1:] == [step] else 0.001
        now[0] += seconds
        budget.pause(seconds, seconds == 8)
    assert validated == [500]  # step 1,000 is too near the end
    assert 599 < now[0] + 8 * min(2, average) <= 600


def test_jax_trains_without_tensorflow_and_tensorflow_translates(tmp_path):
    corpus = write_pairs(tmp_path / "train", generated_pairs(3000))
    script = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "tensorflow_text", "tensorflow_serving"]))
from keras_transformer.cli.main import main
main()
"""
    sizes = ["--set=d_model=32", "--set=peak_rate=0.01", "--set=tokens=512", "--set=accumulate=2"]
    args = ["-c", script, "train", *corpus, *SMALL_MODEL[2:], *sizes, "--out", tmp_path / "model"]
    log = python(*args, "--steps", 400, KERAS_BACKEND="jax").stderr
    assert "Chose the preset tiny" in log
    assert float(re.findall(r"BLEU ([\d.]+)", log)[-1]) > 10  # by the ONNX engine
    assert "Vögel" in Translator.load(tmp_path / "model").translate(["She has counted two birds."])[0]
    refusal = python(
        "-c", script, "export", tmp_path / "model", tmp_path / "export", status=1, KERAS_BACKEND="jax"
    )
    assert "KERAS_BACKEND=tensorflow" in refusal.stderr


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("droput=0.1", "Did you mean 'dropout'"),
        ("tokens=many", "tokens is 'many'"),
        ("peak_rate=nan", "peak_rate is nan"),
        ("num_heads=3", "not a multiple"),
        ("precision=half", "float32, bfloat16, float16"),
        ("dropout", "key=value"),
    ],
)
def test_a_wrong_setting_is_named_before_anything_is_written(train, corpus, tmp_path, assignment, message):
    with pytest.raises(UserError, match=message):
        train(*corpus, "--set", assignment)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("line", ['steps = "5"', "stps = 5", "format_version = 2", "decay = true"])
def test_a_recipes_mistake_names_the_file(tmp_path, line):
    (tmp_path / "mine.toml").write_text(line)
    with pytest.raises(UserError, match=r"mine\.toml"):
        recipe.gather(tmp_path / "mine.toml")


def test_a_flag_overrides_set_which_overrides_the_recipe(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text('preset = "small"\r\nsteps = 5\r\nseed = 1\r\ndropout = 0.2\r\n', encoding="utf-16")
    given = recipe.gather(
        path, dict(map(recipe.parse_assignment, ["seed=2", "dropout=0"])), {"seed": 3, "minutes": 4.0}
    )
    assert given == {"preset": "small", "steps": None, "minutes": 4.0, "seed": 3, "dropout": 0}


@pytest.mark.parametrize(("name", "steps", "average"), [("base", 100_000, 5), ("big", 300_000, 20)])
def test_the_wmt14_recipes_are_the_papers(name, steps, average):
    given = recipe.gather(ROOT / f"pipelines/recipes/wmt14_{name}.toml")
    found = recipe.complete(given, recipe.RECIPES[given["preset"]], 1, True, "float32")
    assert (found.steps, found.average, found.tokens, found.warmup_steps) == (steps, average, 25_000, 4000)
    assert (found.beam_size, found.length_penalty, found.accumulate) == (4, 0.6, 4)


@pytest.mark.parametrize(
    "path", sorted((ROOT / "pipelines/recipes").glob("*.toml")), ids=lambda path: path.name
)
def test_every_recipe_is_valid(path):
    assert recipe.gather(path)


def test_a_run_says_when_its_model_will_lack_protection(train, tmp_path):
    table = tmp_path / "pairs.tsv"
    table.write_text("".join(f"{source}\t{target}\n" for source, target in generated_pairs(100)))
    words = "--corpus", table, "--steps", 1
    assert "only if you name its languages" in train(*words, holdout=0)
    assert "name its languages" not in train(*words, "--languages", "en", "de", out="named", holdout=0)
