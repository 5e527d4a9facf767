"""`Client`, against the embedded server and against one that misbehaves."""

import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import tensorflow as tf
from grpc import StatusCode
from tensorflow_serving.apis import prediction_service_pb2_grpc as prediction

from keras_transformer import Client
from keras_transformer.cli.translate import client_options
from keras_transformer.errors import Adapted, UserError
from keras_transformer.server.app import Server
from keras_transformer.server.config import Batching, Limits
from tests.server.support import PATIENCE, connect, publish, wait_until
from tests.support import command, unavailable


class Relay(prediction.PredictionServiceServicer):
    """Passes requests on to a real server, once it has used up its `refusals`."""

    def __init__(self, upstream):
        self.upstream = upstream
        self.refusals = []
        self.reason = "not now"
        self.requests = []
        self.answering = threading.Event()
        self.answering.set()

    def Predict(self, request, context):
        self.requests.append(request)
        self.answering.wait(PATIENCE)
        if self.refusals and (code := self.refusals.pop()):
            context.abort(code, self.reason)
        try:
            response = self.upstream.Predict(request)
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())
        self.amend(response, [len(text) for text in request.inputs["text"].string_val])
        return response

    def amend(self, response, lengths):
        pass

    def rows(self):
        return [len(request.inputs["text"].string_val) for request in self.requests]


@contextmanager
def relay_to(server, **settings):
    with connect(server.address) as upstream:
        relay, front = Relay(upstream), grpc.server(ThreadPoolExecutor(2), **settings)
        prediction.add_PredictionServiceServicer_to_server(relay, front)
        relay.address = f"127.0.0.1:{front.add_insecure_port('127.0.0.1:0')}"
        front.start()
        try:
            yield relay
        finally:
            relay.answering.set()
            front.stop(PATIENCE).wait()


@pytest.fixture
def relay(server):
    with relay_to(server) as relay:
        yield relay


@pytest.fixture
def clock(monkeypatch):
    """The client's time, which passes only in its `waits`."""
    waits = []
    clock = SimpleNamespace(waits=waits, sleep=waits.append, monotonic=lambda: sum(waits))
    monkeypatch.setattr("keras_transformer.client.time", clock)
    return clock


@pytest.fixture
def dead_address():
    """A port that is ours, so that nothing else can be there, and that does not listen."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("keras_transformer.client._FIRST_WAIT_SECONDS", 0.002)


def test_translate(server):
    with Client(server.address, "ende", version=7) as client:
        assert client.translate(["süd", ""]) == ["SÜD!", "!"]
        assert client.search(["a\0"])[0].score == -2  # NumPy's own string types would drop the NUL
        assert client.translate([]) == []


def test_search_sends_its_options(server):
    with Client(server.address, "ende") as client:
        short, long = client.search(["ab", "a longer one"], n_best=2, beam_size=3, length_penalty=0.5)
    assert [(each.text, each.score) for each in short.alternatives] == [("AB!", -2), ("3 -1 0.5", -3)]
    assert (short.truncated, long.truncated) == (False, True)


def test_a_long_list_goes_in_several_requests_and_keeps_its_order(relay):
    with Client(relay.address, "ende") as client:
        assert client.translate(map(str, range(600))) == [f"{n}!" for n in range(600)]
    assert relay.rows() == [256, 256, 88]


def test_long_texts_stay_inside_the_server_s_limits(relay):
    with Client(relay.address, "ende") as client, pytest.warns(Adapted, match="cut"):
        found = client.translate(["a" * 30_000] * 3 + ["b" * 40_000_000, "c"], split=False)
    assert found == ["A" * 30_000 + "!"] * 3 + ["B" * 2**20 + "!", "C!"]
    assert relay.rows() == [2, 1, 1, 1]


@pytest.mark.parametrize("unit", ["b", "é", "ab ", "a b, ", "Ab. "])
def test_a_text_of_any_length_is_sent_in_parts(relay, unit):
    with Client(relay.address, "ende") as client:
        [found] = client.search([unit * 100_000])
    parts = [text.decode() for request in relay.requests for text in request.inputs["text"].string_val]
    assert "".join(parts) == unit * 100_000
    assert all(part.endswith(unit) and len(part.encode()) <= 32_768 for part in parts)
    assert found.text.count("!") == len(parts)


def test_alignments_of_different_widths_are_joined(relay):
    def one_word_a_letter(response, lengths):
        real = np.arange(max(lengths)) < np.array(lengths)[:, None]
        response.outputs["confidences"].CopyFrom(tf.make_tensor_proto(np.where(real, 0.5, -1)))
        response.outputs["alignments"].CopyFrom(tf.make_tensor_proto(np.zeros((*real.shape, 4), "int32")))

    relay.amend = one_word_a_letter
    with Client(relay.address, "ende") as client:
        found = client.search(["a", "ab", "a" * 70_000, "abc"], align=True, split=False)
    assert ([len(each.words) for each in found], relay.rows()) == ([1, 2, 70_000, 3], [2, 1, 1])


def test_the_server_s_batch_limit_is_found_and_kept(relay, start):
    relay.upstream = start(batching=Batching(strict=True, request_rows=40))
    with Client(relay.address, "ende") as client:
        for _ in range(2):
            assert client.translate(map(str, range(70))) == [f"{n}!" for n in range(70)]
    assert relay.rows() == [70, 64, 32, 32, 6, 32, 32, 6]


def test_a_refusal_for_another_cause_ends_and_leaves_the_size_alone(relay):
    relay.refusals = [StatusCode.INVALID_ARGUMENT] * 2 + [None, StatusCode.INVALID_ARGUMENT]  # last first
    with Client(relay.address, "ende") as client:
        with pytest.raises(UserError, match="refused the request"):
            client.translate(["a"] * 4)
        client.translate(["a"] * 4)
    assert relay.rows() == [4, 2, 2, 1, 4]


def test_requests_are_spread_over_a_name_s_addresses(relay, server, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    monkeypatch.setenv("grpc_proxy", "")
    with Client(f"ipv4:{server.address},{relay.address}", "ende") as client:
        wait_until(lambda: client.translate(["a"]) and relay.requests)


def test_unavailable_is_retried_a_bounded_number_of_times(relay):
    with Client(relay.address, "ende") as client:
        relay.refusals = [StatusCode.UNAVAILABLE] * 4
        assert client.translate(["a"]) == ["A!"]

        relay.refusals = [StatusCode.UNAVAILABLE] * 9
        with pytest.raises(UserError, match="unreachable or overloaded"):
            client.translate(["a"])
    assert len(relay.requests) == 10


@pytest.mark.parametrize("text", ["a", "a" * 2**20], ids=["short", "as long as is sent"])
def test_the_embedded_server_s_overload_is_retried(start, text):
    server = start(limits=Limits(requests=0)).server
    with Client(server.address, "ende") as client, pytest.raises(UserError, match="queue is full"):
        client.search([text], target_prefix=text)
    assert b'status="UNAVAILABLE"} 5.0' in server.service.metrics.text()


def test_the_retries_outlast_a_restart(base_path, monkeypatch):
    monkeypatch.setattr("keras_transformer.client._FIRST_WAIT_SECONDS", 2)
    with Server("ende", base_path) as server, Client(server.address, "ende") as client:
        assert client.translate(["a"]) == ["A!"]
        server.close()
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(client.translate, ["b"])
            with Server("ende", base_path, port=int(server.address.split(":")[1])):
                assert waiting.result() == ["B!"]


def test_a_retry_that_would_miss_the_deadline_is_not_made(relay, monkeypatch):
    monkeypatch.setattr("keras_transformer.client._FIRST_WAIT_SECONDS", 2 * PATIENCE)
    relay.refusals = [StatusCode.UNAVAILABLE]
    with Client(relay.address, "ende", timeout=PATIENCE) as client, pytest.raises(UserError, match="not now"):
        client.translate(["a"])


def test_calls_beyond_a_server_s_threads_wait_for_their_turn(server, clock):
    clock.sleep = lambda seconds: (clock.waits.append(seconds), time.sleep(0.01))
    with (
        relay_to(server, maximum_concurrent_rpcs=2) as relay,
        Client(relay.address, "ende", timeout=10**6) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        relay.answering.clear()
        calls = [pool.submit(client.translate, [str(n)]) for n in range(8)]
        wait_until(lambda: len(clock.waits) > 60 or any(call.done() for call in calls))
        relay.answering.set()
        assert [call.result() for call in calls] == [[f"{n}!"] for n in range(8)]
    assert len(relay.requests) == 8


OVERLOADS = {
    "no thread": (StatusCode.RESOURCE_EXHAUSTED, "Server Threadpool Exhausted"),
    "no thread, in an older gRPC": (StatusCode.RESOURCE_EXHAUSTED, ""),
    "full queue": (StatusCode.UNAVAILABLE, "The batch scheduling queue for this task is full"),
}


@pytest.mark.parametrize("overload", OVERLOADS)
def test_overload_is_retried_with_growing_waits_until_the_deadline(relay, clock, overload):
    code, relay.reason = OVERLOADS[overload]
    relay.refusals = [code] * 1000
    with (
        Client(relay.address, "ende", timeout=30) as client,
        pytest.raises(UserError, match=r"overloaded.* 30 seconds.*--grpc_max_threads") as caught,
    ):
        client.translate(["a"])
    assert caught.value.__cause__.code() == code
    assert clock.waits[:10] == sorted(clock.waits[:10]) and 1 < max(clock.waits) <= 2
    assert 26 <= sum(clock.waits) <= 28


def test_a_retry_has_only_the_time_that_is_left(relay, clock):
    relay.refusals = [StatusCode.RESOURCE_EXHAUSTED]
    clock.sleep = lambda _: clock.waits.append(PATIENCE)
    with (
        Client(relay.address, "ende", timeout=PATIENCE) as client,
        pytest.raises(UserError, match="did not answer"),
    ):
        client.translate(["a"])


def test_closing_the_client_ends_its_retries(relay, clock):
    relay.refusals = [StatusCode.RESOURCE_EXHAUSTED]
    with Client(relay.address, "ende") as client, pytest.raises(UserError, match="closed"):
        clock.sleep = lambda _: client.close()
        client.translate(["a"])


def test_a_message_that_is_too_large_is_not_retried(start, clock):
    server = start(limits=Limits(request_bytes=1000)).server
    with Client(server.address, "ende") as client, pytest.raises(UserError, match=r"too large.* vs\. 1000"):
        client.translate(["a" * 2000])
    assert clock.waits == []


def test_a_model_that_runs_out_of_memory_is_not_retried(relay):
    relay.refusals, relay.reason = [StatusCode.RESOURCE_EXHAUSTED], "OOM when allocating tensor"
    with Client(relay.address, "ende") as client, pytest.raises(UserError, match=r"failed to run.*OOM"):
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
    with pytest.raises(UserError, match="timeout is None"):
        Client(dead_address, "ende", timeout=None)
    with Client(dead_address, "ende") as client:
        pass
    with pytest.raises(UserError, match="closed"):
        client.translate(["a"])
    with pytest.raises(UserError, match="name is empty"):
        Client(dead_address, "")
    for options, cause in [
        ({"version": "stable"}, "as `label`"),
        ({"version": 2**63}, "version's number"),
        ({"label": 2}, "version_labels"),
        ({"version": 1, "label": "stable"}, "not both"),
        ({"credentials": "ca.pem"}, "ssl_channel_credentials"),
    ]:
        with pytest.raises(UserError, match=cause):
            Client(dead_address, "ende", **options)


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A self-signed certificate for 127.0.0.1, and its key."""
    if not shutil.which("openssl"):
        unavailable("needs openssl")
    folder = tmp_path_factory.mktemp("pem")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True)
    return folder / "cert.pem", folder / "key.pem"


def test_a_label_over_mutual_tls(pem, base_path, asking, tmp_path):
    cert, key = pem
    publish(asking, base_path, 2)
    (tmp_path / "models.config").write_text(
        f'model_config_list {{ config {{ name: "ende" base_path: "{base_path}" model_platform: "tensorflow" '
        'model_version_policy { all {} } version_labels { key: "stable" value: 1 } } }'
    )
    mutual = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())], cert.read_bytes(), True)
    with Server(
        config_file=tmp_path / "models.config", allow_early_labels=True, credentials=mutual
    ) as server:
        flags = ["--cacert", cert, "--cert", cert, "--key", key, "--model-version", "stable"]
        assert command("translate", "ende", "--server", server.address, *flags, stdin="a").stdout == "A!\n"

        def translate(version=None, tls=False, cacert=cert, cert=cert, key=key):
            options = client_options(version, None, tls, cacert, cert, key)
            with Client(server.address, "ende", **options) as client:
                return client.translate(["a"])

        (tmp_path / "notepad.pem").write_text(cert.read_text(), "utf-8-sig", newline="\r\n")
        assert (translate(), translate("1", cacert=tmp_path / "notepad.pem")) == (["A?"], ["A!"])
        with pytest.raises(UserError, match="with the label 'canary'"):
            translate("canary")
        with pytest.raises(UserError, match="not trusted"):
            translate(cacert=None)
        anonymous = {"cert": None, "key": None}
        for lacking in (anonymous, {"cacert": None, **anonymous}):
            with pytest.raises(UserError, match="TLS settings"):
                translate(**lacking)


def test_the_wrong_tls_files(pem, tmp_path):
    cert, key = pem
    (tmp_path / "binary").write_bytes(b"0\x82\x03\xff")
    lock = ["openssl", "pkey", "-in", key, "-out", tmp_path / "locked", "-aes128", "-passout", "pass:word"]
    subprocess.run(lock, check=True)
    for files, cause in [
        ((key, None, None), "holds no certificate"),
        ((tmp_path / "binary", None, None), "holds no certificate"),
        ((tmp_path / "absent", None, None), "Cannot read"),
        ((None, cert, cert), "holds no private key"),
        ((None, cert, tmp_path / "locked"), "passphrase"),
        ((None, cert, None), "go together"),
    ]:
        with pytest.raises(UserError, match=cause):
            client_options(None, None, False, *files)
    assert "need --server" in command("translate", tmp_path, "--tls", status=1).stderr
