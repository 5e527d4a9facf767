"""A run that diverges fails, and one that only looks odd does not."""

import pytest

from keras_transformer import Translator
from keras_transformer.errors import UserError
from keras_transformer.models.transformer import Transformer
from keras_transformer.training import checkpoints
from keras_transformer.training.validation import DivergenceProbe
from tests.model.test_updates import worker_configs
from tests.support import SMALL_MODEL, start


@pytest.mark.parametrize(("rate", "steps", "traced"), [(1e30, 40, True), (1000, 1, False)])
def test_divergence_is_an_error_and_leaves_no_model(train, corpus, tmp_path, rate, steps, traced):
    with pytest.raises(UserError, match="diverged"):
        train(*corpus, "--steps", steps, traced=traced, peak_rate=rate, decay="inverse_sqrt", warmup_steps=1)
    assert not list((tmp_path / "model").rglob("*.safetensors"))


def test_a_run_that_ends_well_above_its_first_loss_fails_with_advice_that_fits(train, corpus, monkeypatch):
    losses = iter([7.4])  # guessing gives 6.0
    monkeypatch.setattr(DivergenceProbe, "_loss", lambda _: next(losses, 10.0))
    with pytest.raises(UserError, match=r"worse than guessing.*with a peak_rate below 0\.01\.$"):
        train(*corpus, "--steps", 1, peak_rate=0.01, clip_norm=1)


def test_a_diverged_run_keeps_its_model_and_goes_on_at_a_lower_rate(train, corpus, three_steps):
    before = (three_steps / "manifest.json").read_bytes()
    with pytest.raises(UserError, match="diverged"):
        train(*corpus, "--steps", 6, holdout=0, peak_rate=1000)
    assert (three_steps / "manifest.json").read_bytes() == before
    assert "Resuming from step 3" in train(*corpus, "--steps", 6, holdout=0, peak_rate=0.001)


def test_a_diverged_run_that_an_earlier_release_finished_is_no_success(train, corpus, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(DivergenceProbe, "has_diverged", lambda _: False)
        train(*corpus, "--steps", 4, holdout=0, peak_rate=1000)
    with pytest.raises(UserError, match="diverged before its checkpoint of step 4"):
        train(*corpus, "--steps", 4, holdout=0, peak_rate=1000)


def test_a_short_run_that_skips_every_step_fails(train, corpus, tmp_path, monkeypatch):
    skipped = property(lambda model: int(model.optimizer.iterations))
    monkeypatch.setattr(Transformer, "skipped_updates", skipped)
    with pytest.raises(UserError, match=r"diverged.*last 8 steps was not finite"):
        train(*corpus, "--steps", 8, "--save-every", 2, holdout=0)
    assert not checkpoints.saved(tmp_path / "model/training/checkpoints")


@pytest.mark.filterwarnings("ignore::keras_transformer.errors.Adapted")
def test_a_high_first_loss_and_float16s_first_skips_are_no_divergence(train, corpus, tmp_path):
    train(*corpus, "--steps", 1, holdout=0, out="parent")
    parent = Translator.load(tmp_path / "parent")
    gain = parent.model.decoder.final_norm.gamma
    gain.assign(gain * 1000)  # sure of every wrong answer, and with gradients that overflow at first
    parent.save(tmp_path / "sure")
    tuning = ["--from", tmp_path / "sure", "--steps", 6]
    settings = {"tokens": 64, "valid_size": 2, "beam_size": 1, "precision": "float16"}
    log = train(*corpus, *tuning, small=False, traced=True, **settings)
    assert float(log.split("validation loss ")[1].split(",")[0]) > 100
    assert '"skipped_steps": 6' in (tmp_path / "model/metrics.jsonl").read_text()
    assert "The model is in" in log


def test_every_worker_says_that_it_diverged(corpus, tmp_path):
    args = ["-m", "keras_transformer", "train", *SMALL_MODEL, *corpus, "--steps", 9, "--save-every", 2]
    args += ["--set=xla=false", "--set=peak_rate=1000", "--out", tmp_path / "model"]
    job = [start(*args, TF_CONFIG=config) for config in worker_configs()]
    try:
        logs = [worker.communicate(timeout=300)[1] for worker in job]
    finally:
        for worker in job:
            worker.kill()
    assert [worker.returncode for worker in job] == [1, 1], logs
    assert all("error: Training diverged by step 2" in log for log in logs), logs
