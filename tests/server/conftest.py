import functools
import gc
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from keras_transformer.server.app import Server
from keras_transformer.server.core.config import METRICS_PATH, Limits
from tests.conftest import TrainedFolder
from tests.decoding.multilingual import multilingual
from tests.server.support import (
    OTHER_REST,
    OTHER_SERVER,
    PATIENCE,
    connect,
    publish,
    publish_fixed,
    save_model,
)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """As the command does. The server collects garbage after every load and unload."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def exclaiming(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("exclaiming"), "!")


@pytest.fixture(scope="session")
def asking(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("asking"), "?")


@pytest.fixture(scope="module")
def several(once, translator):
    """As `trained`, for a model with several directions."""
    return TrainedFolder(
        once("several", lambda folder: multilingual(translator).save(folder / "model")), once
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory, exclaiming, asking):
    """Serves version 7 as `ende` at `address` and `rest_address`, for tests that change nothing."""
    if OTHER_SERVER:
        yield SimpleNamespace(address=OTHER_SERVER, rest_address=OTHER_REST)
        return
    base_path = publish_fixed(exclaiming, asking, tmp_path_factory.mktemp("base"))
    with Server("ende", base_path, rest_port=0, metrics_path=METRICS_PATH) as server:
        yield server


@pytest.fixture(scope="session")
def servers_by_path():
    """Each export is loaded once, and a SavedModel optimises only the signatures that the tests call."""
    options = {"rest_port": 0, "rest_timeout_seconds": 0, "limits": Limits(request_seconds=100 * PATIENCE)}
    with ExitStack() as stack:
        yield functools.cache(
            lambda path: stack.enter_context(Server("ende", path, warm_up=False, poll_seconds=0, **options))
        )


@pytest.fixture(scope="module")
def export_server(trained, servers_by_path):
    """Gives a server on the trained model's "export" or "onnx", for tests that change nothing."""
    return lambda kind: servers_by_path(trained / kind)


@pytest.fixture
def base_path(tmp_path, exclaiming):
    publish(exclaiming, tmp_path / "base", 1)
    return tmp_path / "base"


@pytest.fixture
def gate(tmp_path):
    (tmp_path / "gate").mkdir()
    yield tmp_path / "gate"
    (tmp_path / "gate" / "open").touch()


@pytest.fixture
def start(base_path):
    """Starts a server on `base_path` and returns stubs connected to it, with the server as `.server`."""
    with ExitStack() as stack:

        def start(**options):
            server = stack.enter_context(Server("ende", base_path, **{"poll_seconds": 0.01, **options}))
            stubs = stack.enter_context(connect(server.address))
            stubs.server = server
            return stubs

        yield start
