"""Loading, swapping and rolling back versions under a running server."""

import platform
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
import tensorflow as tf

from keras_transformer.errors import UserError
from tests.server.support import connect, fails_with, publish, request, serving, wait_until, write_warmup


def withdraw(folder):
    shutil.rmtree(folder.rename(folder.with_name("outgoing")))


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_a_swap_and_a_rollback_fail_no_request(base_path, start, asking):
    stubs = start()
    answers = []

    def keep_asking():
        while answers != ["A!", "A?", "A!"]:
            if [answer := stubs.translate("a")] != answers[-1:]:
                answers.append(answer)

    pool = ThreadPoolExecutor(1)
    client = pool.submit(keep_asking)
    pool.shutdown(wait=False)
    wait_until(lambda: answers or client.done())
    publish(asking, base_path, 10)
    wait_until(lambda: len(answers) == 2 or client.done())
    withdraw(base_path / "10")
    wait_until(client.done)

    client.result()
    wait_until(lambda: stubs.states() == [(10, "END"), (1, "AVAILABLE")])


def test_the_old_version_serves_until_the_new_is_warm(base_path, start, asking, gate):
    stubs = start()
    warmup = [request("gated", gate=str(gate), spec={"name": "any name"})]
    publish(asking, base_path, 2, lambda folder: write_warmup(folder, warmup))
    wait_until((gate / "entered").exists)

    assert stubs.states() == [(2, "LOADING"), (1, "AVAILABLE")]
    assert stubs.translate("a") == "A!"
    (gate / "open").touch()
    wait_until(lambda: stubs.states() == [(2, "AVAILABLE"), (1, "END")])
    assert stubs.translate("a") == "A?"


def test_a_request_finishes_on_its_version_which_is_then_freed(base_path, start, asking, gate, monkeypatch):
    sessions, session_class = weakref.WeakSet(), tf.compat.v1.Session

    def tracked_session(**options):
        sessions.add(session := session_class(**options))
        return session

    monkeypatch.setattr(tf.compat.v1, "Session", tracked_session)
    stubs = start()
    call = stubs.enter_gate(gate)
    publish(asking, base_path, 2)
    wait_until(lambda: stubs.states() == [(2, "AVAILABLE"), (1, "UNLOADING")])
    with fails_with("NOT_FOUND"):
        stubs.translate("a", version={"value": 1})

    (gate / "open").touch()
    assert call.result().outputs["mark"].string_val == [b"!"]
    wait_until(lambda: stubs.states() == [(2, "AVAILABLE"), (1, "END")])
    assert len(sessions) == 1


DAMAGE = {
    "no graph": (lambda folder: (folder / "saved_model.pb").unlink(), "saved_model.pb"),
    "cut graph": (lambda folder: cut_short(folder / "saved_model.pb"), "saved_model.pb"),
    "cut weights": (lambda folder: (folder / "variables/variables.index").write_bytes(b"x"), "too short"),
    "failing warm-up": (lambda folder: write_warmup(folder, [request("sing")]), "request 1 of"),
    "cut warm-up": (lambda folder: cut_short(write_warmup(folder, [request(text=["a"])])), "corrupt"),
    "long warm-up": (lambda folder: write_warmup(folder, [request(text=["a"])] * 1001), "1,000"),
}


@pytest.mark.parametrize(("damage", "reason"), DAMAGE.values(), ids=DAMAGE)
def test_a_broken_version_is_reported_while_the_old_serves(base_path, start, asking, caplog, damage, reason):
    stubs = start()
    publish(asking, base_path, 2, damage)
    wait_until(lambda: "Cannot load version 2" in caplog.text)

    assert stubs.states() == [(2, "END"), (1, "AVAILABLE")]
    status = stubs.statuses()[0].status
    assert status.error_code != grpc.StatusCode.OK.value[0]
    assert reason in status.error_message
    assert str(base_path.parent) not in status.error_message
    assert str(base_path) in caplog.text
    assert stubs.translate("a") == "A!"
    assert caplog.text.count("Cannot load") == 1


def test_a_rollback_passes_over_a_broken_version(base_path, start, asking):
    stubs = start()
    publish(asking, base_path, 2, DAMAGE["cut graph"][0])
    publish(asking, base_path, 3)
    wait_until(lambda: stubs.states()[-1] == (1, "END"))
    withdraw(base_path / "3")
    wait_until(lambda: stubs.translate("a") == "A!")


def test_a_version_keeps_a_thread_only_while_it_is_loaded(base_path, start, asking):
    def loaders():
        return {each for each in threading.enumerate() if each.name.startswith("version")} - others

    others = set(threading.enumerate())
    stubs = start()
    publish(asking, base_path, 2)
    wait_until(lambda: stubs.states() == [(2, "AVAILABLE"), (1, "END")])
    (second,) = loaders()
    publish(asking, base_path, 3, lambda folder: cut_short(folder / "saved_model.pb"))
    wait_until(lambda: stubs.states()[0] == (3, "END"))
    assert loaders() == {second}
    publish(asking, base_path, 4)
    wait_until(lambda: (2, "END") in stubs.states())
    assert len(loaders()) == 1 and second not in loaders()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators return memory when they like")
def test_unloading_gives_the_weights_back_to_the_system(base_path):
    model = tf.Module()
    # One block of 100 MB: of smaller ones, glibc may keep up to 64 MB for reuse in each thread's heap.
    model.weights = tf.Variable(np.ones(25_000_000, np.int32))
    add = tf.function(lambda: {"sum": tf.reduce_sum(model.weights)})
    tf.saved_model.save(model, str(base_path / "2"), signatures=add.get_concrete_function())
    # The command, since a process chooses its allocator once, as it starts.
    flags = "--model_name=ende", f"--model_base_path={base_path}"
    with serving("-m", "keras_transformer", "serve", *flags) as server, connect(server.address) as stubs:
        assert stubs.Predict(request()).outputs["sum"].int_val == [25_000_000]
        loaded = psutil.Process(server.pid).memory_info().rss

        withdraw(base_path / "1")  # or the rollback would take memory of its own
        withdraw(base_path / "2")
        wait_until(lambda: stubs.states() == [(2, "END")])
        assert loaded - psutil.Process(server.pid).memory_info().rss > 80e6


def test_a_half_copied_version_loads_once_it_is_whole(base_path, start, asking):
    stubs = start()
    (base_path / "2").mkdir()
    wait_until(lambda: stubs.states() == [(2, "END"), (1, "AVAILABLE")])
    shutil.copytree(asking, base_path / "2", dirs_exist_ok=True)
    wait_until(lambda: stubs.translate("a") == "A?")


def test_deleting_every_version_unloads_the_model_until_another_comes(base_path, start, asking):
    stubs = start()
    withdraw(base_path / "1")
    wait_until(lambda: stubs.states() == [(1, "END")])
    with fails_with("NOT_FOUND", "no version loaded"):
        stubs.translate("a")

    publish(asking, base_path, 1)
    wait_until(lambda: stubs.states() == [(1, "AVAILABLE")])
    assert stubs.translate("a") == "A?"


def test_an_unreadable_base_path_changes_nothing(base_path, start, caplog):
    stubs = start()
    base_path.rename(base_path.with_name("unmounted"))
    wait_until(lambda: "Cannot read" in caplog.text)
    assert stubs.translate("a") == "A!"


def test_a_broken_first_version_stops_the_start_with_no_fallback(base_path, start, asking):
    publish(asking, base_path, 2, lambda folder: write_warmup(folder, [request("sing")]))
    with pytest.raises(UserError, match=r"Cannot load .*2: request 1 .*sing.*delete that version"):
        start()
    assert start(warm_up=False).translate("a") == "A?"
