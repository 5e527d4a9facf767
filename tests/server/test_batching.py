"""The queue and its batches, through the stock stubs."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client.parser import text_string_to_metric_families

from keras_transformer.server.core import batching
from keras_transformer.server.core.config import Batching, Limits, read_batching
from keras_transformer.server.core.saved_model import SessionRunner
from tests.server.support import PATIENCE, fails_with, request, strings, wait_until

FOR_EVER = 100 * PATIENCE


class Runs:
    """The texts of each run of the graph. A run with a text that starts with "hold" waits for `release`."""

    def __init__(self):
        self.texts, self.inputs = [], []
        self.holding, self.release = threading.Event(), threading.Event()

    def note(self, inputs, timeout):
        self.timeout = timeout
        self.texts.append([text.decode() for text in inputs["text"].flat])
        self.inputs.append(weakref.ref(inputs["text"]))
        if any(text.startswith("hold") for text in self.texts[-1]):
            self.holding.set()
            assert self.release.wait(PATIENCE)

    def hold(self, stubs, *texts):
        call = stubs.send(*texts or ["hold"])
        assert self.holding.wait(PATIENCE)
        return call


@pytest.fixture
def runs(monkeypatch, start):
    runs, run = Runs(), SessionRunner.run

    def watched(runner, signature, inputs, options):
        runs.note(inputs, options.timeout)
        return run(runner, signature, inputs, options)

    monkeypatch.setattr(SessionRunner, "run", watched)
    yield runs
    runs.release.set()


@pytest.fixture
def held(start, runs):
    """Starts a server whose only thread is busy, so that requests queue."""
    calls = []  # gRPC cancels a call that nothing refers to

    def held(limits=None, **settings):
        stubs = start(batching=Batching(threads=1, **settings), limits=limits)
        calls.append(runs.hold(stubs))
        return stubs

    return held


def figure(stubs, name, **labels):
    families = text_string_to_metric_families(stubs.server.service.metrics.text().decode())
    samples = [
        each for family in families for each in family.samples if each.name.removesuffix("_total") == name
    ]
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


def depth(stubs):
    return figure(stubs, "keras_transformer_queue_depth")


def enqueue(stubs, *requests, **options):
    """In this order."""
    calls = []
    for each in requests:
        before = depth(stubs)
        calls.append(stubs.Predict.future(request(text=[each]) if isinstance(each, str) else each, **options))
        wait_until(lambda before=before: depth(stubs) > before or calls[-1].done())
    return calls


def texts(call, output="translation"):
    return [text.decode() for text in call.result(PATIENCE).outputs[output].string_val]


def test_clients_share_a_run_and_each_gets_its_own_rows_and_outputs(held, runs):
    stubs = held()
    one, two, filtered = enqueue(
        stubs, "a", request(text=["b", "c"]), request(text=["four"], output_filter=["score"])
    )
    runs.release.set()

    assert (texts(one), texts(two)) == (["A!"], ["B!", "C!"])
    assert {name: tensor.float_val for name, tensor in filtered.result().outputs.items()} == {"score": [-4]}
    assert runs.texts == [["hold"], ["a", "b", "c", "four"]]
    assert [figure(stubs, f"keras_transformer_batch_size_{part}") for part in ("count", "sum")] == [2, 5]


def test_without_batching_each_request_has_its_own_run(start, runs):
    stubs = start(batching=Batching(enabled=False, threads=1))
    holding = [runs.hold(stubs), stubs.send("hold")]
    wait_until(lambda: len(runs.texts) == len(holding))
    calls = enqueue(stubs, "a", "b", request(text=["c"] * 100))
    runs.release.set()
    assert [len(texts(call)) for call in calls] == sorted(map(len, runs.texts[2:])) == [1, 1, 100]


def test_the_oldest_request_goes_next_with_those_nearest_in_length(held, runs):
    sent = ["x" * length for length in (200, 5, 90, 6, 180, 7)]
    calls = enqueue(held(batch_rows=2), *sent)
    runs.release.set()
    assert [texts(call) for call in calls] == [[text.upper() + "!"] for text in sent]
    assert [list(map(len, run)) for run in runs.texts[1:]] == [[200, 180], [5, 6], [90, 7]]


def test_a_large_request_goes_in_sorted_parts_with_other_clients_between(start, runs):
    stubs = start(batching=Batching(threads=1, batch_rows=2))
    sent = ["x" * 90, "hold", "x" * 70, "x" * 50, "x" * 80, "x" * 60]
    large = runs.hold(stubs, *sent)
    (other,) = enqueue(stubs, request(text=["a"] * 3))
    runs.release.set()

    assert (texts(large), texts(other)) == ([text.upper() + "!" for text in sent], ["A!"] * 3)
    assert [list(map(len, run)) for run in runs.texts[:2]] == [[4, 50], [1, 1]]
    assert [list(map(len, run)) for run in runs.texts if len(run[0]) > 50] == [[60, 70], [80, 90]]


def test_a_request_whose_outputs_vary_in_width_is_not_cut(start, runs):
    stubs = start(batching=Batching(batch_rows=2))
    assert texts(stubs.Predict.future(request("table", text=[["a"]] * 3)), "text") == ["a!"] * 3
    assert runs.texts == [["a"] * 3]


def test_a_client_alone_never_waits_for_others(start, monkeypatch):
    for name in ("_GATHER_SHARE", "_GATHER_SECONDS", "_MIN_OVERDUE_SECONDS"):
        monkeypatch.setattr(batching, name, 1000 * FOR_EVER)
    stubs = start()
    for _ in range(50):
        assert texts(stubs.send("a")) == ["A!"]


def test_clients_that_come_straight_back_stay_in_one_batch(start, runs, monkeypatch):
    """Taking whatever is queued would alternate batches of 1 and 7, and a free thread would scatter them."""
    for name in ("_GATHER_SHARE", "_GATHER_SECONDS", "_MIN_OVERDUE_SECONDS"):
        monkeypatch.setattr(batching, name, 1000 * FOR_EVER)
    stubs = start(batching=Batching(threads=4))

    def client(first):
        for text in [*first, *"abc"]:
            texts(stubs.send(text))

    with ThreadPoolExecutor(8) as pool:
        pool.submit(client, ["hold"])
        assert runs.holding.wait(PATIENCE)
        for _ in range(7):
            pool.submit(client, [])
        wait_until(lambda: depth(stubs) == 7)
        runs.release.set()
    assert list(map(len, runs.texts)) == [1, 8, 8, 8]


def test_a_run_that_is_overdue_does_not_keep_others_waiting(start, runs, monkeypatch):
    monkeypatch.setattr(batching, "_MIN_OVERDUE_SECONDS", 0.05)
    stubs = start()
    stuck = runs.hold(stubs)
    assert texts(stubs.send("a")) == ["A!"]
    assert not stuck.done()


def test_long_texts_leave_a_thread_for_short_ones(start, runs):
    stubs = start(batching=Batching(threads=2))
    long = [runs.hold(stubs, "hold" * 10_000), *enqueue(stubs, "hold" * 10_000)]
    assert texts(stubs.send("a")) == ["A!"]
    assert not any(call.done() for call in long)


def test_a_bad_request_fails_no_other(held, runs):
    stubs = held()
    numbers = [request("numbers", text=[text], scale=[2.0]) for text in ("1", "2", "three", "4", "5")]
    calls = enqueue(stubs, *numbers)
    runs.release.set()

    with fails_with("INVALID_ARGUMENT", "three"):
        calls.pop(2).result()
    assert [call.result().outputs["int32"].int_val for call in calls] == [[2], [4], [8], [10]]
    assert len(runs.texts[1]) == 5


def test_odd_shapes_do_not_disturb_their_neighbours(held, runs):
    odd = request(text="b"), request(text=[["c", "d"]]), request(text=strings([0]))
    tables = [request("table", text=rows) for rows in ([["e"]], [["f", "g"]], [["h"]])]
    fewer = [request("distinct", text=["i"])] * 2
    calls = enqueue(held(), "a", *odd, "z", *tables, *fewer)
    runs.release.set()

    assert [texts(call) for call in calls[:5]] == [["A!"], ["B!"], ["C!", "D!"], [], ["Z!"]]
    assert [texts(call, "text") for call in calls[5:]] == [["e!"], ["f!", "g!"], ["h!"], ["i"], ["i"]]
    assert ["a", "z"] in runs.texts
    assert ["e", "h"] in runs.texts


def test_expired_and_cancelled_requests_are_not_computed(held, runs):
    stubs = held()
    cancelled, kept = enqueue(stubs, "cancelled", "kept")
    cancelled.cancel()
    with fails_with("DEADLINE_EXCEEDED"):
        stubs.send("expired", timeout=0.3).result()
    wait_until(lambda: depth(stubs) == 1 and stubs.server.service.in_progress == 2)
    runs.release.set()

    assert texts(kept) == ["KEPT!"]
    assert runs.texts == [["hold"], ["kept"]]


def test_the_rest_of_a_cancelled_large_request_is_not_computed(start, runs):
    stubs = start(batching=Batching(threads=1, batch_rows=1))
    runs.hold(stubs, "hold", "the second part").cancel()
    wait_until(lambda: not stubs.server.service.in_progress)
    runs.release.set()
    assert stubs.translate("a") == "A!"
    assert runs.texts == [["hold"], ["a"]]


def test_a_neighbours_deadline_does_not_stop_a_batch(held, runs):
    stubs = held()
    calls = enqueue(stubs, "a", timeout=PATIENCE) + enqueue(stubs, "b", timeout=FOR_EVER)
    runs.release.set()
    assert [texts(call) for call in calls] == [["A!"], ["B!"]]
    assert runs.texts[-1] == ["a", "b"]
    assert runs.timeout > 2 * PATIENCE


def test_a_batch_timeout_waits_for_a_full_batch(start, runs):
    calls = enqueue(start(batching=Batching(batch_rows=3, wait_seconds=FOR_EVER)), *"abc")
    assert [texts(call) for call in calls] == [["A!"], ["B!"], ["C!"]]
    assert runs.texts == [["a", "b", "c"]]


def test_a_full_queue_refuses_and_then_recovers(held, runs):
    stubs = held(batch_rows=2, queued_batches=2)
    calls = enqueue(stubs, *"abcd")
    with fails_with("UNAVAILABLE", "queue is full"):
        stubs.translate("e")
    runs.release.set()
    assert [texts(call) for call in calls] == [["A!"], ["B!"], ["C!"], ["D!"]]
    assert stubs.translate("e") == "E!"


def test_queued_inputs_take_bounded_memory(held, runs):
    stubs = held(Limits(held_bytes=1000))
    first, second, small = enqueue(stubs, "a" * 600, "b" * 600, "c")
    runs.release.set()
    assert [call.code().name for call in (first, second, small)] == ["OK", "UNAVAILABLE", "OK"]
    assert stubs.send("b" * 600).code().name == "OK"


def test_a_flood_is_refused_while_every_place_is_taken_and_probes_still_answer(held, runs):
    stubs, places = held(), Limits().requests - 1
    calls = [stubs.send("a") for _ in range(1000)]
    wait_until(lambda: sum(call.done() for call in calls) == len(calls) - places)

    assert {call.code().name for call in calls if call.done()} == {"UNAVAILABLE"}
    assert HealthStub(stubs.channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
    assert stubs.states() == [(1, "AVAILABLE")]
    runs.release.set()
    assert sum(call.code().name == "OK" for call in calls) == places
    assert figure(stubs, ":tensorflow:serving:request_count", status="UNAVAILABLE") == len(calls) - places


def test_a_request_that_would_expire_in_a_long_queue_is_refused_at_once(held, runs):
    stubs = held(batch_rows=1)
    time.sleep(0.5)  # the least that a row now seems to take
    calls = enqueue(stubs, "hold again", *"a" * 60)
    first, runs.release = runs.release, threading.Event()
    first.set()
    wait_until(lambda: len(runs.texts) == 2)

    with fails_with("UNAVAILABLE", "beyond the deadline"):
        stubs.send("hasty", timeout=30).result()
    calls += enqueue(stubs, "patient", timeout=FOR_EVER)
    runs.release.set()
    assert {call.code().name for call in calls} == {"OK"}


def test_requests_are_freed_without_the_garbage_collector(start, runs):
    stubs = start()
    gc.disable()
    try:
        stubs.translate("a")
        with fails_with("INVALID_ARGUMENT"):
            stubs.Predict(request("numbers", text=["three"], scale=[1.0]))
        wait_until(lambda: [each() for each in runs.inputs] == [None, None])
    finally:
        gc.enable()


def test_clients_cannot_add_series_to_the_metrics(start):
    stubs = start()
    for name in ("secret 1", "secret 2"):
        with fails_with("NOT_FOUND"):
            stubs.translate("a", name=name)
    assert figure(stubs, ":tensorflow:serving:request_count", model_name="", status="NOT_FOUND") == 2
    assert b"secret" not in stubs.server.service.metrics.text()


def test_with_a_parameters_file_tf_servings_refusals_apply(start, tmp_path):
    (tmp_path / "batching").write_text("max_batch_size { value: 2 }")
    stubs = start(batching=read_batching(tmp_path / "batching"))

    assert texts(stubs.send("a", "b")) == ["A!", "B!"]
    for message, code, text in [
        (request(text="a"), "INVALID_ARGUMENT", "first dimension"),
        (request("numbers", text=["1", "2"], scale=[1.0]), "INVALID_ARGUMENT", "same size"),
        (request(text=["a"] * 3), "INVALID_ARGUMENT", "max_batch_size is 2"),
        (request("distinct", text=["a", "a"]), "FAILED_PRECONDITION", "every output"),
    ]:
        with fails_with(code, text):
            stubs.Predict(message)
