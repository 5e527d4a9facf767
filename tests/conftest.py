import ctypes
import functools
import gc
import os
import platform
import sys

import filelock
import psutil
import pytest

from tests import trained_model
from tests.fork_server import start_up_settings
from tests.support import ROOT, command

gc.set_threshold(50_000)  # as the command does
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
sys.dont_write_bytecode = False  # see PYTHONDONTWRITEBYTECODE in support.py

# On a tiny model, TensorFlow's graph optimiser takes about half of a function's first call and gains nothing.
# So tests go without it, but for these. Servers, and the programs that tests start, still use it.
OPTIMISED = {"test_step_graph.py", "test_export.py", "test_image_version.py"}


def pytest_ignore_collect(collection_path, config):
    """`make check` installs less than the other tests import, so it opens only files with its mark."""
    if config.option.markexpr == "quick" and collection_path.match("test_*.py"):
        return "pytest.mark.quick" not in collection_path.read_text(encoding="utf-8") or None
    return None


def pytest_collection_finish():
    gc.freeze()  # later collections then skip the millions of objects that the imports made
    # Two replicas need two devices, and TensorFlow fixes its devices at the first op.
    if tf := sys.modules.get("tensorflow"):
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


class Collector:
    """Frees the graphs of finished tests. Each takes half a gigabyte, in cycles that are rarely visited."""

    GROWTH = 2**30

    def __init__(self):
        self.limit, self.file = 0, None

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self, location):
        if location[0] != self.file:  # the last file's fixtures are gone now
            self.limit, self.file = 3 * self.GROWTH, location[0]
        if psutil.Process().memory_info().rss > self.limit:
            gc.collect()
            gc.collect()  # the first frees the functions, which lets go of their graphs
            if platform.libc_ver()[0] == "glibc":
                ctypes.CDLL(None).malloc_trim(0)
            self.limit = psutil.Process().memory_info().rss + self.GROWTH


def pytest_configure(config):
    config.pluginmanager.register(Collector())


@pytest.fixture(autouse=True, scope="module")
def graph_optimiser(request):
    if tf := sys.modules.get("tensorflow"):
        is_off = request.path.name not in OPTIMISED
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": is_off})


def restore_start_up_settings():
    """Undoes changes to the variables that the frameworks read as they start.

    Code that a test calls in this process may set one, as `export` does to hide the GPUs. If it stayed,
    the fork server would refuse every later program, and each would import TensorFlow anew.
    """
    before = start_up_settings(os.environ)
    yield
    after = start_up_settings(os.environ)
    for name in after.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before.items() - after.items())


restored_after_each_test = pytest.fixture(
    restore_start_up_settings, autouse=True, name="start_up_of_the_test"
)
restored_after_each_module = pytest.fixture(
    restore_start_up_settings, autouse=True, scope="module", name="start_up_of_the_module"
)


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


class TrainedFolder:
    """Stands for a folder's path in `trained / name`, and exports the model when a name first leads there."""

    def __init__(self, folder, once):
        self.folder, self.once = folder, once

    def __truediv__(self, name):
        if (first := name.split("/")[0]) in ("export", "onnx"):
            self.once(f"{self.folder.name}-{first}", lambda _: self.export(first))
        return self.folder / name

    def export(self, name):
        kind = "onnx" if name == "onnx" else "savedmodel"
        command("export", self.folder / "model", self.folder / name, "--format", kind)


@pytest.fixture(scope="session")
def freshly_trained(once):
    """As `trained`, but the code under test trains the model, and leaves its whole run and train.log."""
    return TrainedFolder(once("freshly-trained", trained_model.train), once)


@pytest.fixture(scope="module")
def trained(once, request):
    """A folder with train, valid and test files, a `model` that has learned them, its `export` and `onnx`.

    The model is a stored one, except in tests/training, where training is what is tested.
    """
    if request.path.is_relative_to(ROOT / "tests/training"):
        return request.getfixturevalue("freshly_trained")
    return TrainedFolder(once("trained", trained_model.unpack), once)


@pytest.fixture(scope="session")
def shared_translators():
    """Loads each folder once, because a new Translator traces its graphs anew."""
    from keras_transformer import Translator

    return functools.cache(functools.partial(Translator.load, engine="tensorflow"))


@pytest.fixture(scope="module")
def translator(trained, shared_translators):
    return shared_translators(trained / "model")
