"""No client can stall the others: costs, lanes, and work that stops when its client has gone."""

import socket
import threading
from concurrent.futures import Future

import grpc
import numpy as np
import pytest
import tensorflow as tf

from keras_transformer.inference.requests import RunOptions
from keras_transformer.inference.signatures import INPUT_TYPES, SIGNATURES, UNSET
from keras_transformer.server.app import Server
from keras_transformer.server.core import costs, servable
from keras_transformer.server.core.config import Batching, Limits
from keras_transformer.server.core.costs import Lane
from keras_transformer.server.core.saved_model import SessionRunner
from keras_transformer.server.core.servable import OnnxRunner
from keras_transformer.server.core.status import ServingError
from tests.server.plain_http import BASE, PREDICT, answer, begin, fetch, finish, refusal
from tests.server.support import PATIENCE, connect, fails_with, request, wait_until
from tests.server.translations import assert_same

SENTENCE = "She has counted two birds."
RUNNING_ON = {"beam_size": 16, "max_length": 1024, "length_penalty": 5}


def search(texts, **options):
    """The inputs of `beam_search`."""
    values = {
        **{name: UNSET[INPUT_TYPES[name]] for name in SIGNATURES["beam_search"]},
        "split": True,
        **options,
    }
    inputs = {
        name: np.array([value] * len(texts), object if INPUT_TYPES[name] == "string" else INPUT_TYPES[name])
        for name, value in values.items()
    }
    return {**inputs, "text": np.array([text.encode() for text in texts], object)}


ENDLESS = search([f"{SENTENCE} " * 1200] * 2, **RUNNING_ON)  # hours of work


@pytest.mark.parametrize(
    ("inputs", "lanes"),
    [
        (search([SENTENCE] * 10), [Lane.QUICK]),
        (search([SENTENCE], glossary=b"\tprotect=on\n", max_length=100), [Lane.QUICK]),
        (search([SENTENCE * 2], glossary=b"birds\tV\n"), [Lane.BULK]),
        (search([SENTENCE * 2], beam_size=2**31 - 1), [Lane.BULK]),
        (search([SENTENCE] * 70), [Lane.BULK] * 3),
        (search(["a. " * 100]), [Lane.LONG]),
        (search(["あ。" * 100]), [Lane.LONG]),
        (search([SENTENCE] * 2, **RUNNING_ON), [Lane.LONG] * 2),
        (search(["x" * 9000, SENTENCE, SENTENCE]), [Lane.BULK, Lane.LONG]),
        ({**search([SENTENCE]), **{name: np.int32([n] * 2) for name, n in RUNNING_ON.items()}}, [Lane.LONG]),
        ({"text": np.full((1, 500), b"a", object)}, [Lane.LONG]),
    ],
)
def test_rows_length_beam_and_limit_together_decide_the_lane(inputs, lanes):
    each, settings = costs.row_costs(inputs), Batching()
    assert [costs.lane_of(each[part], each, settings) for part in costs.in_parts(each, settings)] == lanes


@pytest.fixture(params=["export", "onnx"])
def real(request, export_server, monkeypatch):
    """Stubs for a server on each engine. `running` holds the rows of each run that is in progress."""
    runner = SessionRunner if request.param == "export" else OnnxRunner
    running, run = {}, runner.run

    def watched(self, signature, inputs, options):
        running[threading.get_ident()] = len(inputs["text"])
        try:
            return run(self, signature, inputs, options)
        finally:
            del running[threading.get_ident()]

    monkeypatch.setattr(runner, "run", watched)
    server = export_server(request.param)
    with connect(server.address) as stubs:
        stubs.server, stubs.running = server, running
        yield stubs


def test_endless_work_delays_no_other_kind_and_stops_when_its_clients_go(real):
    calls = [real.Predict.future(request("beam_search", **ENDLESS)) for _ in range(4)]
    columns = {
        name: [v.decode() if isinstance(v, bytes) else v for v in a.tolist()] for name, a in ENDLESS.items()
    }
    connection = begin(real.server.rest_address, body={"signature_name": "beam_search", "inputs": columns})
    wait_until(lambda: real.running and real.server.service.in_progress == 5)

    assert real.translate(SENTENCE) == "Sie hat zwei Vögel gezählt."
    assert len(real.send(*[SENTENCE] * 40).result(PATIENCE).outputs["translation"].string_val) == 40
    assert set(real.running.values()) == {1}
    for call in calls:
        assert call.cancel()
    wait_until(lambda: real.running and real.server.service.in_progress == 1)
    connection.close()
    wait_until(lambda: not real.running and not real.server.service.in_progress)

    # Now a request that ran in parts, whose tables of words differ in width, gives what one run does.
    inputs = search([SENTENCE, f"{SENTENCE} " * 60, "", "We sold nine books."] + [SENTENCE] * 32)
    found = real.Predict(request("beam_search", **inputs)).outputs
    with real.server.service.models.use(request().model_spec) as (_, version):
        whole = version.runner.run("beam_search", inputs, RunOptions())
    assert_same({name: tf.make_ndarray(tensor) for name, tensor in found.items()}, whole, 1e-3)


@pytest.mark.parametrize("background", [False, True])
def test_a_cancellation_at_any_moment_never_reaches_a_later_run(exclaiming, background):
    runner, inputs = servable.Loader()(exclaiming).runner, {"text": np.array([b"a"], object)}
    for attempt in range(300):
        options = RunOptions(cancellation=Future(), background=background)
        cancelling = threading.Timer(attempt * 2e-6, options.cancellation.cancel)
        cancelling.start()
        try:
            runner.run("serving_default", inputs, options)
        except ServingError:
            assert options.cancellation.cancelled()
        assert runner.run("serving_default", inputs, RunOptions())["translation"] == [b"A!"]
        cancelling.join()
    runner.close()


def test_a_request_without_a_deadline_gets_the_servers(start, gate):
    stubs = start(limits=Limits(request_seconds=0.2), rest_port=0, rest_timeout_seconds=0)
    with fails_with("DEADLINE_EXCEEDED", "deadline passed"):
        stubs.Predict(request("gated", gate=str(gate)))
    body = {"signature_name": "gated", "inputs": str(gate)}
    assert refusal(fetch(stubs.server.rest_address, body=body))[0] == 504

    patient = stubs.Predict.future(request("gated", gate=str(gate)), timeout=PATIENCE)
    with pytest.raises(grpc.FutureTimeoutError):
        patient.result(0.6)
    (gate / "open").touch()
    assert patient.code().name == "OK"


def test_costly_requests_leave_places_for_others(trained):
    with (
        Server("ende", trained / "onnx", limits=Limits(requests=8)) as server,
        connect(server.address) as stubs,
    ):
        calls = [stubs.Predict.future(request("beam_search", **ENDLESS)) for _ in range(8)]
        wait_until(lambda: sum(call.done() for call in calls) == 2 and server.service.in_progress == 6)
        assert stubs.translate(SENTENCE)
        assert ["costly requests" in call.details() for call in calls if call.done()] == [True, True]


def connected(address):
    host, port = address.rsplit(":", 1)
    return socket.create_connection((host, int(port)), PATIENCE)


def read_to_the_end(connection):
    with connection, connection.makefile("rb") as file:
        try:
            return file.read()
        except ConnectionResetError:
            return b""


def test_silent_and_stalled_connections_are_closed_and_kept_ones_are_not(start):
    server = start(limits=Limits(silent_seconds=0.5), rest_port=0, rest_timeout_seconds=0).server
    kept = begin(server.rest_address, BASE)
    kept.getresponse().read()
    silent, half_a_head, half_a_body = (connected(server.rest_address) for _ in range(3))
    half_a_head.sendall(b"GET /health HTTP/1.1\r\nHost")
    half_a_body.sendall(f"POST {PREDICT} HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{{".encode())

    read_to_the_end(connected(server.address))
    assert read_to_the_end(silent) == read_to_the_end(half_a_head) == b""
    with half_a_body:
        assert half_a_body.recv(100).split()[1] == b"408"
    kept.request("GET", BASE)
    assert finish(kept).status == 200


def test_an_answer_that_is_not_read_is_dropped(start):
    server = start(limits=Limits(silent_seconds=5, transfer_seconds=0.1), rest_port=0).server
    connection = begin(server.rest_address, body={"instances": ["a" * 7_000_000] * 4})
    wait_until(lambda: server._rest._in_progress)
    wait_until(lambda: not server._rest._in_progress)
    assert len(read_to_the_end(connection.sock)) < 28_000_000


def test_stalled_uploads_leave_room_for_a_small_body(start):
    limit = 100_000
    address = start(
        limits=Limits(request_bytes=limit, silent_seconds=PATIENCE), rest_port=0, rest_timeout_seconds=0
    ).server.rest_address
    body = b'{"instances": ["a"]}'
    stalled = [begin(address, body=b" " * (limit - 1), headers={"Content-Length": limit}) for _ in range(8)]
    wait_until(lambda: fetch(address, body=body.ljust(1000)).status == 503)
    assert answer(address, body=body)["predictions"][0]["translation"] == "A!"
    for connection in stalled:
        connection.close()


def test_a_call_whose_message_never_comes_is_cancelled(start):
    stubs, over = start(limits=Limits(transfer_seconds=0.2)), threading.Event()
    for method in ("/tensorflow.serving.PredictionService/Predict", "/grpc.health.v1.Health/Check"):
        call = stubs.channel.stream_unary(method).future(iter(over.wait, True), timeout=PATIENCE)
        assert call.code().name == "CANCELLED"
    over.set()
