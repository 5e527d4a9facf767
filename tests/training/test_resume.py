"""Losing the machine loses nothing."""

import errno
import json
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from keras_transformer import Translator
from keras_transformer.data.generated import generated_pairs
from keras_transformer.errors import UserError
from keras_transformer.training import checkpoints
from keras_transformer.training.plan import RunFolder
from tests.model.test_updates import worker_configs
from tests.support import SMALL_MODEL, command, lines, start, write_pairs


def saved(folder):
    return checkpoints.saved(folder / "training/checkpoints")


def newest(folder):
    return checkpoints.newest_good(folder / "training/checkpoints")


def wait_for_step(process, folder, step):
    deadline = time.monotonic() + 600
    while max(saved(folder), default=0) < step:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def assert_same_arrays(found, wanted):
    assert found.arrays.keys() == wanted.arrays.keys()
    for name, array in wanted.arrays.items():
        assert_array_equal(found.arrays[name], array, err_msg=name)


def test_killed_and_interrupted_runs_end_as_an_uninterrupted_one(corpus, tmp_path):
    settings = [
        "dropout=0.2",
        "accumulate=2",
        "validate_every=25",
        "valid_size=4",
        "beam_size=1",
        "patience=9",
    ]
    args = ["train", *corpus, *SMALL_MODEL, *(f"--set={one}" for one in settings), "--steps", 70]
    args += ["--save-every", 5, "--out"]
    whole, broken, rng = tmp_path / "whole", tmp_path / "broken", random.Random(0)
    command(*args, whole)

    for number, step in (signal.SIGTERM, 5), (signal.SIGKILL, 30):
        with start("-m", "keras_transformer", *args, broken) as process:
            wait_for_step(process, broken, step)
            time.sleep(rng.uniform(0, 0.2))
            process.send_signal(number)
            log = process.stderr.read()
        if number == signal.SIGTERM:
            assert process.returncode == 128 + number
            assert f"Saved at step {max(saved(broken))}" in log
    assert "Resuming from step" in command(*args, broken).stderr

    found, wanted = newest(broken), newest(whole)
    assert_same_arrays(found, wanted)
    assert (found.state.step, found.state.best, found.state.stale) == (
        70,
        wanted.state.best,
        wanted.state.stale,
    )
    manifests = [json.loads((folder / "manifest.json").read_text()) for folder in (broken, whole)]
    assert manifests[0] == manifests[1]
    rows = [[json.loads(line) for line in lines(folder / "metrics.jsonl")] for folder in (broken, whole)]
    assert [(row["step"], row.get("learning_rate")) for row in rows[0]] == [
        (row["step"], row.get("learning_rate")) for row in rows[1]
    ]


def test_ctrl_c_a_full_disk_and_a_damaged_checkpoint_lose_nothing(train, corpus, tmp_path, monkeypatch):
    args, folder = [*corpus, "--steps", 7, "--save-every", 2, "--set", "holdout=0"], tmp_path / "model"
    train(*args, out="whole")
    write = Path.write_bytes

    def interrupted_then_full(path, content):
        if path.parent.name != "checkpoints":
            return write(path, content)
        if 2 not in saved(folder):
            signal.raise_signal(signal.SIGINT)
        if 4 in saved(folder):
            write(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", interrupted_then_full)
        assert "Saved at step 3" in train(*args)
        with pytest.raises(UserError, match=r"No space left.*checkpoint of step 4"):
            train(*args)
    content = bytearray(saved(folder)[4].read_bytes())
    content[-20] ^= 1
    saved(folder)[4].write_bytes(content)
    log = train(*args)
    assert "is damaged" in log
    assert "Resuming from step 3" in log
    assert_same_arrays(newest(folder), newest(tmp_path / "whole"))
    assert not list(folder.rglob("*.partial"))


def test_divergence_never_overwrites_what_was_good(train, corpus, three_steps):
    before = (three_steps / "manifest.json").read_bytes()
    with pytest.raises(UserError, match="diverged"):
        train(*corpus, "--steps", 200, holdout=0, peak_rate=1e38)
    assert (three_steps / "manifest.json").read_bytes() == before
    assert newest(three_steps).state.step == 3


def test_a_folder_is_held_to_its_run(train, trained, tmp_path):
    shutil.copytree(trained / "model", tmp_path / "model")
    (tmp_path / "model/notes.txt").write_text("mine")
    corpus = ["--source", trained / "train.en", "--target", trained / "train.de"]
    valid = ["--valid-source", trained / "valid.en", "--valid-target", trained / "valid.de"]
    same = {"d_model": 64, "d_ff": 128, "tokens": 1024, "xla": True}
    other = write_pairs(tmp_path / "other", generated_pairs(50))

    with pytest.raises(UserError, match="other training data"):
        train(*other, *valid, **same)
    with pytest.raises(UserError, match="other validation data"):
        train(*corpus, **same)
    with pytest.raises(UserError, match="d_model=64, not 16"):
        train(*corpus, *valid)
    with RunFolder(tmp_path / "model").claimed(), pytest.raises(UserError, match="in use"):
        train(*corpus, *valid, **same)
    log = train(*corpus, *valid, **same)
    assert "ended at step 700" in log
    assert "Reading" not in log
    assert "vocabulary" not in log
    assert (tmp_path / "model/notes.txt").read_text() == "mine"


def test_a_users_files_and_models_are_never_replaced(train, corpus, translator, tmp_path):
    translator.save(tmp_path / "saved")
    with pytest.raises(UserError, match="no run to resume"):
        train(*corpus, out="saved")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/metrics.jsonl").write_text("mine")
    with pytest.raises(UserError, match=r"metrics\.jsonl exists"):
        train(*corpus)
    assert (tmp_path / "model/metrics.jsonl").read_text() == "mine"


def test_two_workers_resume_after_one_dies_and_match_one_device(train, corpus, tmp_path):
    args = [*corpus, "--steps", 40, "--save-every", 5]
    args += [f"--set={one}" for one in ("holdout=0", "dropout=0", "xla=false", "peak_rate=0.0003")]
    train(*args, out="alone", traced=True)

    def workers():
        folders = tmp_path / "chief", tmp_path / "other"
        return [
            start("-m", "keras_transformer", "train", *SMALL_MODEL, *args, "--out", folder, TF_CONFIG=config)
            for folder, config in zip(folders, worker_configs(), strict=True)
        ]

    job = workers()
    try:
        wait_for_step(job[0], tmp_path / "chief", 10)
        job[1].kill()
        assert "workers lost touch" in job[0].communicate(timeout=300)[1]
        job[1].communicate()
        job = workers()
        logs = [worker.communicate(timeout=600)[1] for worker in job]
    finally:
        for worker in job:
            worker.kill()
    assert [worker.returncode for worker in job] == [0, 0], logs
    assert "Resuming" in logs[0]
    assert "2 workers" in logs[0]
    assert not (tmp_path / "other").exists()
    ids = np.arange(4, 24).reshape(2, 10)
    logits = [Translator.load(tmp_path / name).model((ids, ids)) for name in ("chief", "alone")]
    assert_allclose(*logits, atol=1e-2)  # Adam magnifies rounding; test_updates has the tight bound
