import gc
import os
import sys

import filelock
import pytest

from tests.support import SMALL_MODEL, command, write_pairs

gc.set_threshold(50_000)  # as the command does
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
for name in ("KERAS_TRANSFORMER_DATA", "TF_CONFIG"):
    os.environ.pop(name, None)


def pytest_collection_finish():
    """Two replicas need two devices, and TensorFlow fixes its devices at the first op."""
    if tf := sys.modules.get("tensorflow"):
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, make)` gives a folder that `make` filled, only once even if several processes run tests."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if os.environ.get("PYTEST_XDIST_WORKER") else root

    def folder(name, make):
        with filelock.FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                (root / name).mkdir(exist_ok=True)
                make(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return folder


@pytest.fixture(scope="session")
def trained(once):
    """A folder with train, valid and test files, `model` that the real command trained, and its `export`."""

    def make(folder):
        from keras_transformer.data.generated import generated_pairs

        pairs = generated_pairs(6200)
        corpus = write_pairs(folder / "train", pairs[200:])
        write_pairs(folder / "valid", pairs[100:200])
        write_pairs(folder / "test", pairs[:100])
        valid = ["--valid-source", folder / "valid.en", "--valid-target", folder / "valid.de"]
        sizes = [
            "--set",
            "d_model=64",
            "--set",
            "d_ff=128",
            "--set",
            "tokens=1024",
            "--set",
            "peak_rate=0.01",
        ]
        done = command(
            "train", *corpus, *valid, *SMALL_MODEL, *sizes, "--steps", 700, "--out", folder / "model"
        )
        (folder / "train.log").write_text(done.stderr)
        command("export", folder / "model", folder / "export")

    return once("trained", make)


@pytest.fixture(scope="session")
def translator(trained):
    from keras_transformer import Translator

    return Translator.load(trained / "model")
