import shutil

import pytest
import tensorflow as tf

from keras_transformer import Transformer
from keras_transformer.cli.main import app
from keras_transformer.data.generated import generated_pairs
from tests.support import SMALL_MODEL, write_pairs


@pytest.fixture(autouse=True)
def without_graph_optimisation():
    """Optimising a graph takes longer than these tests run it. The commands in other processes keep it."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


@pytest.fixture
def corpus(tmp_path):
    return write_pairs(tmp_path / "train", generated_pairs(400))


@pytest.fixture
def short_runs(monkeypatch):
    """Makes runs use one device, and take their steps eagerly: tracing takes as long as 15 eager steps.

    Returns the options that are added to each `compile`.
    """
    first = tf.config.list_logical_devices("CPU")[:1]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: first * (kind != "GPU"))
    added, original = {"run_eagerly": True}, Transformer.compile
    monkeypatch.setattr(Transformer, "compile", lambda *args, **options: original(*args, **options | added))
    return added


@pytest.fixture
def train(tmp_path, capsys, short_runs):
    """The `train` command in this process, without XLA. `traced` is for long runs, and tests of the step."""

    def run(*args, out="model", small=True, traced=False, **settings):
        capsys.readouterr()
        short_runs["run_eagerly"] = not traced
        more = [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]
        words = ["train", *SMALL_MODEL * small, "--set", "xla=false", *args, *more, "--out", tmp_path / out]
        app(list(map(str, words)), standalone_mode=False)
        return capsys.readouterr().err

    return run


@pytest.fixture
def three_steps(train, corpus, once, tmp_path):
    """The folder `model`, with a run on `corpus` that has ended at step 3 and has no validation set."""
    made = once("three-steps", lambda folder: train(*corpus, "--steps", 3, holdout=0, out=folder / "model"))
    return shutil.copytree(made / "model", tmp_path / "model")
