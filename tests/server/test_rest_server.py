"""What only our REST port does, or what needs a server of its own: limits, load, shutdown and the log."""

import gzip
import json
import logging
import math
import socket
import struct
import threading
import zlib
from http.client import HTTPConnection

import pytest
import tensorflow as tf
from grpc import StatusCode

from keras_transformer.errors import UserError
from keras_transformer.server.app import REST_APIS, Server
from keras_transformer.server.core.config import Batching, Limits
from keras_transformer.server.core.http import RestServer
from keras_transformer.server.core.keys import Keys
from keras_transformer.server.core.status import ServingError
from tests.server.plain_http import BASE, PREDICT, answer, begin, fetch, finish, refusal
from tests.server.support import PATIENCE, wait_until

BODY = b'{"instances": ["a"]}'
ANSWER = {"predictions": [{"translation": "A!", "score": -1, "truncated": False}]}
DTYPES = ("string", "float16", "bfloat16", "float32", "float64", "int8", "int64", "uint64", "complex64")


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """Calls a model with one signature for each dtype, which gives its input back as the only output."""

    def signature(function, dtype):
        return tf.function(function, input_signature=[tf.TensorSpec(None, dtype, "x")], autograph=False)

    signatures = {name: signature(lambda x: {"y": x}, name) for name in DTYPES}
    signatures["bytes"] = signature(lambda x: {"y_bytes": x}, "string")
    signatures["sum"] = signature(lambda x: {"y": tf.reduce_sum(x)}, "int64")
    base_path = tmp_path_factory.mktemp("echo")
    tf.saved_model.save(tf.Module(), str(base_path / "1"), signatures)
    with Server("é/ch:o", base_path, rest_port=0) as server:
        path = "/v1/models/%C3%A9%2Fch%3Ao:predict"
        yield lambda name, **body: fetch(server.rest_address, path, {"signature_name": name, **body})


@pytest.fixture
def serve(start):
    return lambda **options: start(rest_port=0, metrics_path="/metrics", **options).server


def gated(gate):
    return {"signature_name": "gated", "inputs": str(gate)}


def occupy(server, gate):
    running = begin(server.rest_address, body=gated(gate))
    wait_until((gate / "entered").exists)
    return running


def queued(server):
    page = fetch(server.rest_address, "/metrics").body.decode()
    return float(page.split("\nkeras_transformer_queue_depth ")[1].split()[0])


def another_port(server, port=0):
    return RestServer(server.service, REST_APIS, "127.0.0.1", port, 0, None, Keys(), cors=False)


def half_sent(address, length=None):
    """A request that the server has begun to handle, whose body is yet to be sent."""
    connection = HTTPConnection(address, timeout=PATIENCE)
    connection.request(
        "POST", PREDICT, headers={"Content-Length": length or len(BODY), "Expect": "100-continue"}
    )
    assert connection.sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    return connection


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("string", [["a\0", ""], ["🐕", "b"]]),
        ("float16", [0.5, -2]),
        ("bfloat16", [0.5, -2]),
        ("float32", [0.1, 1e-7, 3.4e38, math.inf, -math.inf]),
        ("float64", [0.1234567890123456, 1e300]),
        ("int8", [[[-128]], [[127]]]),
        ("int64", [2**63 - 1, -(2**63)]),
        ("uint64", [2**64 - 1]),
        ("int64", [[], []]),
    ],
)
def test_an_only_output_is_unnamed_and_values_come_back_as_sent(echo, dtype, values):
    assert echo(dtype, instances=values).json == {"predictions": values}
    assert echo(dtype, inputs=values).json == {"outputs": values}
    assert echo(dtype, inputs=values[0]).json == {"outputs": values[0]}


def test_not_a_number_is_written_bare(echo):
    assert echo("float32", inputs=[math.nan]).body == b'{"outputs": [NaN]}\n'


def test_bytes(echo):
    sent = [{"b64": "/wA="}, {"b64": "/w\nA"}, "a"]
    assert echo("bytes", inputs=sent).json == {"outputs": [{"b64": "/wA="}, {"b64": "/wA="}, {"b64": "YQ=="}]}
    assert echo("string", inputs=sent[0]).json == {"outputs": "\ufffd\0"}


@pytest.mark.parametrize(
    ("dtype", "value"), [("int8", 128), ("uint64", -1), ("float32", 1e39), ("float64", 10**400)]
)
def test_numbers_out_of_range(echo, dtype, value):
    status, message = refusal(echo(dtype, inputs=[value]))
    assert (status, f"outside {dtype}'s range" in message) == (400, True)


def test_tensors_that_do_not_fit_the_format(echo):
    assert echo("sum", inputs=[1, 2]).json == {"outputs": 3}
    assert refusal(echo("sum", instances=[1, 2]))[0] == 400
    assert refusal(echo("complex64", inputs=[1]))[0] == 501


@pytest.mark.parametrize(
    ("body", "headers"),
    [(BODY.decode().encode("utf-16"), {}), (zlib.compress(BODY), {"Content-Encoding": "deflate"})],
    ids=["PowerShell", "deflate"],
)
def test_more_bodies_as_they_are_sent(server, body, headers):
    assert answer(server.rest_address, PREDICT, body, headers) == ANSWER


UNREADABLE = {
    "not UTF-8, at byte 17": '{"instances": ["süd"]}'.encode("cp1252"),
    "set Content-Encoding": gzip.compress(BODY),
    "surrogate pair at character 1": b'{"instances": ["a\\udc00"]}',
    "not found": b'{"signature_name": "\\udc00", "instances": ["a"]}',
    "nested too deeply": b'{"inputs": ' + b"[" * 200_000,
    "more than 32 dimensions": b'{"inputs": ' + b"[" * 40 + b"]" * 40 + b"}",
    "opening brackets": b'{"inputs": [' + b"[]," * 2**20 + b"[]]}",
    "too large": b'{"inputs": [' + b"9" * 5000 + b"]}",
    "limit is 1,000": {"instances": [""] * 1001},
    "complex64, which JSON lacks": {"signature_name": "numbers", "instances": [{"text": "1", "scale": 1}]},
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_a_refusal_names_its_cause(server, cause):
    status, message = refusal(fetch(server.rest_address, body=UNREADABLE[cause]))
    assert (status, cause in message) == (400, True), message


def test_a_body_that_is_not_what_its_encoding_says(server):
    response = fetch(server.rest_address, PREDICT, BODY, {"Content-Encoding": "gzip"})
    assert (response.status, b"Content-Encoding" in response.body) == (400, True)


def test_classify_and_regress(server):
    for method in ("classify", "regress"):
        assert refusal(fetch(server.rest_address, f"{BASE}:{method}", BODY))[0] == 501


def test_no_path_reaches_the_disk(server):
    assert fetch(server.rest_address, "/").headers.get_content_type() == "text/html"
    for path in ("/playground/../rest.py", "/playground/%2e%2e%2frest.py", "/playground/"):
        assert fetch(server.rest_address, path).status == 404


def test_metrics_are_off_unless_asked_for(start):
    assert fetch(start(rest_port=0).server.rest_address, "/monitoring/prometheus/metrics").status == 404


def test_the_body_limit(serve):
    address = serve(limits=Limits(request_bytes=1000)).rest_address
    for _ in range(10):  # more than the memory for bodies, unless each gives its share back
        assert answer(address, body=BODY.ljust(1000)) == ANSWER
        assert refusal(fetch(address, body=[BODY.ljust(1000), b" "]))[0] == 413
    packed = gzip.compress(BODY.ljust(500_000))
    assert refusal(fetch(address, PREDICT, packed, {"Content-Encoding": "gzip"}))[0] == 413
    assert refusal(fetch(address, body=BODY.ljust(5_000_000)))[0] == 413  # and not a broken pipe
    assert refusal(fetch(address, PREDICT, b"", {"Content-Length": 10**12}))[0] == 413  # without waiting


def test_slow_senders_hold_no_worker_and_bounded_memory(serve):
    address = serve(limits=Limits(request_bytes=1000, requests=1), rest_timeout_seconds=0).rest_address
    senders = [half_sent(address, 1000) for _ in range(8)]
    assert answer(address, body=BODY) == ANSWER
    for sender in senders:
        sender.send(b" " * 999)
    assert fetch(address, BASE).status == 200  # by now the server has read those
    assert refusal(fetch(address, body=BODY))[0] == 503
    for sender in senders:
        sender.close()
    wait_until(lambda: fetch(address, body=BODY).status == 200)


@pytest.mark.parametrize("reset", [False, True])
def test_a_dropped_upload_logs_one_line(server, caplog, monkeypatch, reset):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(logging.getLogger("keras_transformer.server"), "propagate", True)
    sender = half_sent(server.rest_address)
    sender.send(BODY[:5])
    if reset:
        sender.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sender.close()
    wait_until(lambda: caplog.messages)
    assert answer(server.rest_address, body=BODY) == ANSWER
    assert caplog.messages == ["A client closed its connection before it had sent its whole request."]


def test_a_dropped_grpc_upload_logs_no_traceback(start, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("keras_transformer.server"), "propagate", True)
    stubs, dropped = start(), threading.Event()
    uploads = stubs.server._grpc._uploads._deadlines
    predict = stubs.channel.stream_unary("/tensorflow.serving.PredictionService/Predict")
    call = predict.future(iter(dropped.wait, True))  # Its message never comes.
    wait_until(lambda: uploads)
    call.cancel()
    dropped.set()
    wait_until(lambda: not uploads)
    assert stubs.translate("a") == "A!"
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


def test_timeouts(serve, gate):
    address = serve(rest_timeout_seconds=0.2).rest_address
    assert refusal(finish(half_sent(address)))[0] == 408
    assert refusal(fetch(address, body=gated(gate)))[0] == 504


@pytest.mark.parametrize(
    "options",
    [{"limits": Limits(requests=2), "batching": Batching(threads=1)}, {"batching": Batching(True, 1, 1, 1)}],
    ids=["requests", "queue"],
)
def test_overload_is_refused_while_probes_are_answered(serve, gate, options, monkeypatch):
    monkeypatch.setattr("keras_transformer.server.core.http._SPARE_THREADS", 0)
    server = serve(**options)
    running, waiting = occupy(server, gate), begin(server.rest_address, body=BODY)
    wait_until(lambda: queued(server) == 1)

    assert refusal(fetch(server.rest_address, body=BODY))[0] == 503
    assert [fetch(server.rest_address, path).status for path in (BASE, f"{BASE}/metadata", "/")] == [200] * 3

    (gate / "open").touch()
    assert (finish(running).json, finish(waiting).json) == ({"outputs": "!"}, ANSWER)
    assert answer(server.rest_address, body=BODY) == ANSWER


def test_a_request_whose_client_has_gone_is_not_computed(serve, gate, tmp_path):
    server = serve(batching=Batching(threads=1), rest_timeout_seconds=0)
    (tmp_path / "open").touch()
    running, abandoned = occupy(server, gate), begin(server.rest_address, body=gated(tmp_path))
    wait_until(lambda: queued(server) == 1)
    abandoned.close()
    wait_until(lambda: queued(server) == 0)

    (gate / "open").touch()
    assert finish(running).status == 200
    assert answer(server.rest_address, body=BODY) == ANSWER
    assert not (tmp_path / "entered").exists()


def test_what_batching_refuses(serve):
    address = serve(batching=Batching(strict=True, request_rows=2)).rest_address
    unequal = {"signature_name": "numbers", "inputs": {"text": ["1"], "scale": [1, 2]}}
    for body, cause in [({"inputs": "a"}, "first"), (unequal, "first"), ({"inputs": ["a"] * 3}, "max_batch")]:
        status, message = refusal(fetch(address, body=body))
        assert (status, cause in message) == (400, True)


@pytest.mark.parametrize(
    ("code", "status"),
    [("FAILED_PRECONDITION", 400), ("OUT_OF_RANGE", 400), ("RESOURCE_EXHAUSTED", 429), ("UNKNOWN", 500)],
)
def test_the_graph_s_codes(server, monkeypatch, code, status):
    def fail(*_, **__):
        raise ServingError(StatusCode[code], "why")

    monkeypatch.setattr(server.service, "predict", fail)
    assert refusal(fetch(server.rest_address, body=BODY)) == (status, "why")


def test_stopping_finishes_what_has_begun_and_refuses_the_rest(server, gate):
    rest = another_port(server)
    address = rest.address
    running, uploading, idle = begin(address, body=gated(gate)), half_sent(address), begin(address, BASE)
    idle.getresponse().read()
    wait_until((gate / "entered").exists)
    stopping = threading.Thread(target=rest.stop, args=[PATIENCE])
    stopping.start()

    def is_refused():
        idle.request("GET", BASE)
        response = idle.getresponse()
        return response.read() and response.status == 503

    wait_until(is_refused)
    uploading.send(BODY)
    (gate / "open").touch()
    assert (finish(running).json, finish(uploading).json) == ({"outputs": "!"}, ANSWER)
    stopping.join()


def test_stopping_waits_no_longer_than_its_grace(server):
    rest = another_port(server)
    stuck = half_sent(rest.address)
    rest.stop(0.01)
    with pytest.raises(ConnectionError):
        finish(stuck)


def test_a_port_in_use(server):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="--rest_api_port"):
        another_port(server, taken.getsockname()[1])


def test_users_text_is_never_logged(server, caplog, capfd, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(logging.getLogger("keras_transformer.server"), "propagate", True)
    address, secret = server.rest_address, "confidential"
    body = json.dumps({"instances": [secret]}).encode()
    assert fetch(address, f"{PREDICT}?{secret}", body).status == 200
    assert fetch(address, body=body[:-1]).status == 400
    # Not valid HTTP. It goes in one write: aiohttp leaves a bad chunk that comes later to the body's timeout.
    head = f"POST {PREDICT} HTTP/1.1\r\nHost: {address}\r\nTransfer-Encoding: chunked\r\n\r\n"
    host, port = address.rsplit(":", 1)
    with socket.create_connection((host, int(port)), PATIENCE) as connection:
        connection.sendall(head.encode() + body)
        assert connection.recv(100).split()[1] == b"400"

    monkeypatch.setattr(server.service, "predict", lambda request, _context: {}[str(request)])
    assert refusal(fetch(address, body=body))[0] == 500
    assert "KeyError while answering" in caplog.text
    assert secret not in caplog.text + "".join(capfd.readouterr())
