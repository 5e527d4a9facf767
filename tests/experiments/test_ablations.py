import dataclasses
import json
import math

import numpy as np
import pytest
from PIL import Image

from keras_transformer import TransformerConfig
from pipelines.experiments import files
from pipelines.experiments.ablations import __main__ as command
from pipelines.experiments.ablations import report, training
from pipelines.experiments.ablations.variants import SEEDS, STEPS, VARIANTS, plan
from tests.support import python

PLAN = plan(STEPS, quick=False)


def ablations(out, *words):
    done = python("-m", "pipelines.experiments.ablations", "--out", out, *words)
    assert "Traceback" not in done.stderr
    return done


@pytest.fixture
def without_training(tmp_path, monkeypatch, capsys):
    """The command in this process, for calls that start no run."""

    def run(*words):
        monkeypatch.setattr("sys.argv", ["ablations", "--out", str(tmp_path), *words])
        command.main()
        return capsys.readouterr()

    return run


def made_up(scores):
    """Results from each run's perplexity and BLEU."""
    rest = {"parameters": 1000, "data": "abc"}
    return {
        name: {"perplexity": perplexity, "bleu": bleu, **rest, "settings": PLAN[name]}
        for name, (perplexity, bleu) in scores.items()
    }


def test_the_quick_mode_trains_only_what_is_missing(tmp_path, without_training):
    ablations(tmp_path, "--quick", "--only", "baseline")
    first = files.read(tmp_path / "ablations.json")
    done = ablations(tmp_path, "--quick", "--jobs", 2)
    results = files.read(tmp_path / "ablations.json")
    assert list(results) == ["baseline/0", "no-scale/0"]
    assert "baseline/0" not in done.stderr and results["baseline/0"] == first["baseline/0"]
    perplexities = {result["perplexity"] for result in results.values()}
    assert len(perplexities) == 2 and max(perplexities) < 100  # of 300 pieces
    assert done.stdout.strip() == (tmp_path / "ablations.md").read_text().strip()
    assert Image.open(tmp_path / "ablations.png").width > 1000

    assert "runs to do" not in without_training("--quick").err
    with pytest.raises(SystemExit, match="other settings: steps=40"):
        without_training("--quick", "--steps", "41")
    assert files.read(tmp_path / "ablations.json") == results


def test_the_baseline_has_tinys_sizes_and_each_variant_differs_from_its_reference_in_one_thing():
    def settings(name):
        run = dict(PLAN[f"{name}/0"])
        config = TransformerConfig(vocab_size=run["vocab_size"], **run.pop("model"))
        return {**run, **dataclasses.asdict(config), "max_positions": None}

    baseline = settings("baseline")
    tiny = dataclasses.asdict(TransformerConfig.preset("tiny"))
    assert {key for key in tiny.keys() & baseline if tiny[key] != baseline[key]} == {"max_positions"}
    assert (baseline["peak_rate"], baseline["warmup_steps"], baseline["tokens"]) == (0.005, 200, 2048)
    for name, variant in list(VARIANTS.items())[1:]:
        assert len(settings(name).items() - settings(variant.against).items()) == 1, name


def test_a_run_that_diverges_is_a_result():
    settings = {**plan(4, quick=True)["baseline/0"], "peak_rate": 1e30}
    result = training.run("wild", settings, training.prepare("toy", 300))
    assert (result["perplexity"], result["bleu"]) == (None, None)
    json.dumps(result, allow_nan=False)


def test_noise_alone_is_called_a_difference_one_time_in_twenty():
    rng, claims = np.random.default_rng(0), {"heads-1": 0, "post-norm-no-warmup": 0}
    names = [*(f"baseline/{seed}" for seed in range(SEEDS)), "post-norm/0", *(f"{name}/0" for name in claims)]
    for _ in range(3000):
        results = made_up({name: (10.0, rng.normal(30, 0.5)) for name in names})
        for name in claims:
            claims[name] += report.ours(results, name, "bleu").verdict != report.SAME
    assert [count / 3000 for count in claims.values()] == pytest.approx([0.05, 0.05], abs=0.015)


def test_the_table_sets_our_directions_beside_the_papers(tmp_path, without_training):
    scores = {f"baseline/{seed}": (10 + seed / 10, 30 + seed / 10) for seed in range(4)}
    scores |= {"heads-1/0": (12, 30.4), "no-dropout/0": (9, 32), "no-norm/0": (None, None)}
    scores |= {"post-norm/0": (12, 25), "post-norm-no-warmup/0": (200, 0.1)}
    files.write(tmp_path / "ablations.json", made_up(scores))
    printed = without_training("--redraw").out
    rows = {line.split(" | ")[0][2:]: line.strip("| ").split(" | ")[2:] for line in printed.splitlines()}
    assert rows["1 head"][:2] == ["12.00 (+1.85, worse)", "30.40 (+0.25, no difference)"]
    assert rows["1 head"][-2:] == ["24.90 (-0.90, worse)", "yes, cannot tell"]
    assert rows["No dropout"][-1] == "**no**, **no**"
    assert rows["No normalisation"] == ["diverged", "diverged"]
    assert "200.00 (+188.00, worse)" in printed
    assert f"within {3.182 * np.std([0, 0.1, 0.2, 0.3], ddof=1) * math.sqrt(1.25):.2f} is" in printed


@pytest.mark.parametrize("content", ["", "[1]", '{"baseline/0": {}}', '{"baseline/0": {"bleu": 1'])
def test_a_damaged_file_is_named_and_kept(tmp_path, content):
    (path := tmp_path / "ablations.json").write_text(content)
    with pytest.raises(SystemExit, match=r"ablations\.json"):
        report.read(path)
    assert path.read_text() == content
