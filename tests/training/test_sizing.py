"""What `train` picks if no preset is named."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from keras_transformer import Tokenizer
from keras_transformer.errors import UserError
from keras_transformer.models.stored import read_folder
from keras_transformer.training import recipe, sizing
from keras_transformer.training.sizing import CorpusSize

CPU = SimpleNamespace(has_gpu=False, devices=1, workers=1, best_precision=lambda _: "float32")
FAST_CPU = SimpleNamespace(has_gpu=False, devices=1, workers=1, best_precision=lambda _: "bfloat16")
GPU = SimpleNamespace(has_gpu=True, devices=1, workers=1, best_precision=lambda _: "bfloat16")


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(sizing, "usable_cores", lambda: 2)


def chosen(pairs, cluster=CPU, **given):
    return sizing.choose_settings(CorpusSize(pairs, 20 * pairs, 100), recipe.gather(None, given), cluster)


@pytest.mark.parametrize(
    ("pairs", "cluster", "given", "preset"),
    [
        (30_000, CPU, {}, "tiny"),
        (300_000, CPU, {}, "small"),
        (300_000, CPU, {"minutes": 20}, "tiny"),
        (300_000, FAST_CPU, {"minutes": 20}, "small"),
        (300_000, FAST_CPU, {"minutes": 20, "precision": "float32"}, "tiny"),
        (30_000, CPU, {"minutes": 60}, "small"),
        (5000, CPU, {"minutes": 300}, "tiny"),
        (5000, GPU, {}, "tiny"),
        (30_000, GPU, {}, "small"),
        (5_000_000, GPU, {}, "base"),
        (5_000_000, GPU, {"minutes": 20}, "small"),
        (5_000_000, GPU, {"minutes": 600}, "base"),
        (5_000_000, CPU, {"minutes": 600}, "small"),
    ],
)
def test_the_model_is_the_largest_that_the_corpus_fills_and_the_time_trains(pairs, cluster, given, preset):
    assert chosen(pairs, cluster, **given)["preset"] == preset


def test_base_stays_the_papers():
    assert chosen(5_000_000, GPU) == {"preset": "base"}


def test_dropout_grows_with_the_epochs_and_weight_decay_shrinks_with_the_steps():
    runs = [chosen(30_000, steps=steps) for steps in (500, 1200, 3500, 10_500, 1_000_000)]
    assert [run["dropout"] for run in runs] == [0, 0, 0.1, 0.2, 0.3]
    assert [run["weight_decay"] for run in runs] == [0.4, 0.25, 0.1, 0.1, 0.1]
    assert chosen(30_000, steps=3500, tokens=512)["dropout"] == 0
    assert chosen(30_000, minutes=5)["dropout"] < chosen(30_000, minutes=20)["dropout"]


def test_a_short_run_of_small_gets_smaller_batches():
    assert [chosen(30_000, minutes=minutes).get("tokens") for minutes in (5, 60, 600)] == [None, 4096, None]
    own = chosen(30_000, minutes=60, tokens=8192)
    assert "tokens" not in own
    assert own["weight_decay"] > chosen(30_000, minutes=60)["weight_decay"]


def test_the_users_settings_are_not_chosen():
    assert chosen(3000, dropout=0.4, vocab_size=9000).keys() == {"preset", "weight_decay"}


def test_a_small_corpus_gets_a_small_vocabulary():
    assert [chosen(pairs)["vocab_size"] for pairs in (50, 3000, 30_000)] == [900, 1600, 4000]


def test_a_small_corpus_in_a_large_script_keeps_a_subword_for_each_character():
    characters = [chr(0x4E00 + number) for number in range(1500)]
    pairs = [("a line", "".join(characters[start : start + 10])) for start in range(0, 1500, 10)] * 3
    size = sizing.choose_settings(CorpusSize.of(len(pairs), pairs), {}, CPU)["vocab_size"]
    assert size < 4000
    assert {character.encode() for character in characters} <= set(Tokenizer.train(pairs, size).pieces)


def test_a_run_says_what_it_chose_and_keeps_that_when_it_is_extended(train, corpus, tmp_path):
    def run(steps):
        log = train(*corpus, "--steps", steps, small=False, num_layers=1, d_model=16, tokens=256, holdout=0)
        record = json.loads((tmp_path / "model/training/run.json").read_text())
        return log, (record["config"]["dropout"], record["recipe"]["weight_decay"])

    log, settings = run(1)
    assert "on 1 CPU, with vocab_size=900, dropout=0.0, weight_decay=0.4." in log
    assert settings == (0, 0.4)
    log, settings = run(2)
    assert "Kept from an earlier start: weight_decay=0.4, dropout=0.0" in log
    assert settings == (0, 0.4)


def test_an_extended_run_gets_the_dropout_of_its_new_length_until_the_user_sets_one(
    train, corpus, tmp_path, monkeypatch
):
    # One step is then four epochs.
    monkeypatch.setattr(CorpusSize, "of", lambda *_: CorpusSize(100, 64, 100))

    def run(steps, **settings):
        sizes = {"num_layers": 1, "d_model": 16, "tokens": 256, "holdout": 0}
        log = train(*corpus, "--steps", steps, small=False, **sizes, **settings)
        return log, json.loads((tmp_path / "model/training/run.json").read_text())["config"]["dropout"]

    assert run(1)[1] == 0
    log, dropout = run(3)
    assert dropout == 0.1 and "Changed for the rest of the run: steps=3, dropout=0.1." in log
    assert run(4, dropout=0.0)[1] == run(9)[1] == 0


@pytest.mark.parametrize(("preset", "rate", "warmup"), [("tiny", 0.005, 200), ("small", 0.003, 600)])
def test_adam_gets_rates_of_its_own(preset, rate, warmup):
    def settings(**given):
        found = recipe.complete(given, recipe.preset_defaults(preset, given), 1, False, "float32")
        return found.peak_rate, found.warmup_steps, found.beta_1

    assert settings(optimizer="adam") == (rate, warmup, 0.9)
    assert settings(optimizer="adam", peak_rate=0.1) == (0.1, warmup, 0.9)
    assert settings() == settings(optimizer="muon") == (recipe.RECIPES[preset]["peak_rate"], 100, 0.8)


def test_a_run_on_a_cpu_leaves_bfloat16_when_xla_is_turned_off(train, corpus):
    train(*corpus, "--steps", 1, xla=True, precision="bfloat16", holdout=0)
    log = train(*corpus, "--steps", 2, xla=False, holdout=0)
    assert "precision=float32" in log and "in float32 on 1 CPU" in log


def test_init_scale_multiplies_the_random_weights_alone(train, corpus, tmp_path):
    def initial(scale):
        train(*corpus, "--steps", 1, out=str(scale), init_scale=scale, peak_rate=1e-9, holdout=0)
        return read_folder(tmp_path / str(scale))[1]

    whole, quarter = initial(1), initial(0.25)
    for name, weight in whole.items():
        is_random = weight.std() > 1e-3
        np.testing.assert_allclose(quarter[name], weight / 4 if is_random else weight, atol=1e-6)
    with pytest.raises(UserError, match="init_scale=1, not 2"):
        train(*corpus, "--steps", 2, out="1", init_scale=2, holdout=0)
