import pytest
import tensorflow as tf

from keras_transformer.cli.main import app
from keras_transformer.data.generated import generated_pairs
from tests.support import SMALL_MODEL, write_pairs


@pytest.fixture
def corpus(tmp_path):
    return write_pairs(tmp_path / "train", generated_pairs(400))


@pytest.fixture
def train(tmp_path, capsys, monkeypatch):
    """The `train` command in this process, on one device and without XLA, which saves its start-up time."""
    first = tf.config.list_logical_devices("CPU")[:1]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: first * (kind != "GPU"))

    def run(*args, out="model", small=True, **settings):
        capsys.readouterr()
        more = [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]
        words = ["train", *SMALL_MODEL * small, "--set", "xla=false", *args, *more, "--out", tmp_path / out]
        app(list(map(str, words)), standalone_mode=False)
        return capsys.readouterr().err

    return run
