"""Which failures `Client` waits out, and what it says of the others."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from grpc import StatusCode

from keras_transformer import Client
from keras_transformer.errors import UserError
from keras_transformer.server.app import Server
from keras_transformer.server.core.config import Limits
from tests.server import relay as relays
from tests.server.relay import relay_to
from tests.server.support import PATIENCE, wait_until

# Fixtures, for pytest to find here.
relay, dead_address, short_waits = relays.relay, relays.dead_address, relays.short_waits


@pytest.fixture
def clock(monkeypatch):
    """The client's time, which passes only in its `waits`."""
    waits = []
    clock = SimpleNamespace(waits=waits, sleep=waits.append, monotonic=lambda: sum(waits))
    monkeypatch.setattr("keras_transformer.client.connection.time", clock)
    return clock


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
    monkeypatch.setattr("keras_transformer.client.connection._FIRST_WAIT_SECONDS", 2)
    with Server("ende", base_path) as server, Client(server.address, "ende") as client:
        assert client.translate(["a"]) == ["A!"]
        server.close()
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(client.translate, ["b"])
            with Server("ende", base_path, port=int(server.address.split(":")[1])):
                assert waiting.result() == ["B!"]


def test_a_retry_that_would_miss_the_deadline_is_not_made(relay, monkeypatch):
    monkeypatch.setattr("keras_transformer.client.connection._FIRST_WAIT_SECONDS", 2 * PATIENCE)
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
    # gRPC rounds a deadline up, so a prompt server can meet even one of 0 seconds. The relay therefore
    # holds the retry, for longer than the time that is left but not for the whole timeout.
    relay.refusals, timeout = [StatusCode.RESOURCE_EXHAUSTED], 2 * PATIENCE
    clock.sleep = lambda _: (clock.waits.append(timeout - 0.2), relay.answering.clear())
    with (
        Client(relay.address, "ende", timeout=timeout) as client,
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
