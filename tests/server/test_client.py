"""`Client`, against the embedded server and against one that misbehaves."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc import StatusCode
from tensorflow_serving.apis import prediction_service_pb2_grpc as prediction

from keras_transformer import Client
from keras_transformer.errors import UserError
from tests.server.support import PATIENCE, connect


class Relay(prediction.PredictionServiceServicer):
    """Passes requests on to a real server, once it has used up its `refusals`."""

    def __init__(self, upstream):
        self.upstream = upstream
        self.refusals = []
        self.requests = []
        self.answering = threading.Event()
        self.answering.set()

    def Predict(self, request, context):
        self.requests.append(request)
        self.answering.wait(PATIENCE)
        if self.refusals:
            context.abort(self.refusals.pop(), "not now")
        return self.upstream.Predict(request)


@pytest.fixture
def relay(server):
    with connect(server.address) as upstream:
        relay, front = Relay(upstream), grpc.server(ThreadPoolExecutor(2))
        prediction.add_PredictionServiceServicer_to_server(relay, front)
        relay.address = f"127.0.0.1:{front.add_insecure_port('127.0.0.1:0')}"
        front.start()
        yield relay
        relay.answering.set()
        front.stop(PATIENCE).wait()


@pytest.fixture
def dead_address():
    """A port that is ours, so that nothing else can be there, and that does not listen."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("keras_transformer.client._BACKOFF", (0.01,) * 4)


def test_translate(server):
    with Client(server.address, "ende", version=7) as client:
        assert client.translate(["süd", ""]) == ["SÜD!", "!"]
        assert client.search(["a\0"])[0].score == -2  # NumPy's own string types would drop the NUL
        assert client.translate([]) == []
        assert client.translate(["a" * 5_000_000]) == ["A" * 5_000_000 + "!"]


def test_search_sends_its_options(server):
    with Client(server.address, "ende") as client:
        short, long = client.search(["ab", "a longer one"], n_best=2, beam_size=3, length_penalty=0.5)
    assert [(each.text, each.score) for each in short.alternatives] == [("AB!", -2), ("3 -1 0.5", -3)]
    assert (short.truncated, long.truncated) == (False, True)


def test_a_long_list_goes_in_several_requests_and_keeps_its_order(relay):
    with Client(relay.address, "ende") as client:
        assert client.translate(map(str, range(600))) == [f"{n}!" for n in range(600)]
    assert len(relay.requests) > 1


def test_unavailable_is_retried_a_bounded_number_of_times(relay):
    with Client(relay.address, "ende") as client:
        relay.refusals = [StatusCode.UNAVAILABLE] * 4
        assert client.translate(["a"]) == ["A!"]

        relay.refusals = [StatusCode.UNAVAILABLE] * 9
        with pytest.raises(UserError, match="unreachable or overloaded"):
            client.translate(["a"])
    assert len(relay.requests) == 10


def test_a_retry_that_would_miss_the_deadline_is_not_made(relay, monkeypatch):
    monkeypatch.setattr("keras_transformer.client._BACKOFF", (2 * PATIENCE,))
    relay.refusals = [StatusCode.UNAVAILABLE]
    with Client(relay.address, "ende", timeout=PATIENCE) as client, pytest.raises(UserError, match="not now"):
        client.translate(["a"])


@pytest.mark.parametrize(
    ("code", "advice"),
    [(StatusCode.FAILED_PRECONDITION, "keras-transformer export"), (StatusCode.INTERNAL, "failed to run")],
)
def test_other_errors_are_not_retried(relay, code, advice):
    relay.refusals = [code]
    with Client(relay.address, "ende") as client, pytest.raises(UserError, match=advice) as caught:
        client.translate(["a"])
    assert caught.value.__cause__.code() == code
    assert len(relay.requests) == 1


def test_the_timeout(relay):
    relay.answering.clear()
    with (
        Client(relay.address, "ende", timeout=0.2) as client,
        pytest.raises(UserError, match=r"within 0\.2 s"),
    ):
        client.translate(["a"])


def test_an_unreachable_server(dead_address):
    with (
        Client(dead_address, "ende") as client,
        pytest.raises(UserError, match=f"{dead_address} is unreachable"),
    ):
        client.translate(["a"])


def test_an_unknown_model_or_version(server):
    with Client(server.address, "enfr") as client, pytest.raises(UserError, match=r"serve 'enfr'.*has: ende"):
        client.translate(["a"])
    with (
        Client(server.address, "ende", version=0) as client,
        pytest.raises(UserError, match="'ende' version 0"),
    ):
        client.translate(["a"])


def test_a_local_server_is_not_sought_through_a_proxy(server, dead_address, monkeypatch):
    monkeypatch.setenv("grpc_proxy", f"http://{dead_address}")
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    with Client(server.address, "ende") as client:
        assert client.translate(["a"]) == ["A!"]


def test_bad_arguments(dead_address):
    for address in ("localhost", "8500", f"http://{dead_address}", "localhost:99999"):
        with pytest.raises(UserError, match="HOST:PORT"):
            Client(address, "ende")
    with pytest.raises(UserError, match="positive"):
        Client(dead_address, "ende", timeout=0)
    with pytest.raises(UserError, match="name is empty"):
        Client(dead_address, "")
