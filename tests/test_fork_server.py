"""A program in a fork behaves as it does in a new interpreter, and gets one when it would not."""

import signal
import subprocess

import pytest

from tests.support import environment, forking_program, forking_python, python

# The server's collector is frozen, and a new interpreter's is not.
IS_FORKED = "import gc; print(gc.get_freeze_count() > 0)"

REPORT = """
import atexit, os, sys
atexit.register(print, "at exit")
print(__name__, sys.argv, sys.path, os.getcwd(), os.getenv("ONLY_NOW"), sys.stdin.read(), sys.stdout.encoding)
os.write(2, b"to descriptor 2")
sys.exit(3)
"""


@pytest.mark.parametrize("form", [["-c", REPORT], ["report.py"]], ids=["command", "file"])
def test_a_fork_sees_and_does_what_a_new_interpreter_does(form, tmp_path, monkeypatch):
    (tmp_path / "report.py").write_text(REPORT)
    monkeypatch.chdir(tmp_path)
    forking_python()
    monkeypatch.setenv("ONLY_NOW", "set after the server started")
    forked, fresh = (python(*form, "a b", stdin="Vögel", status=3, fresh=fresh) for fresh in (False, True))
    assert (forked.stdout, forked.stderr) == (fresh.stdout, fresh.stderr)
    assert "set after the server started Vögel" in forked.stdout


def test_a_fork_has_run_no_op_and_imports_our_package_from_its_own_path(tmp_path):
    (tmp_path / "keras_transformer.py").write_text("print('imported now')")
    script = f"""{IS_FORKED}
import keras_transformer, tensorflow as tf
tf.config.threading.set_intra_op_parallelism_threads(1)  # refused after the first op
"""
    assert python("-c", script, cwd=tmp_path).stdout == "True\nimported now\n"


def test_an_exception_is_a_traceback_and_status_1():
    assert "ZeroDivisionError" in python("-c", "1 / 0", status=1).stderr


def test_whatever_may_change_start_up_gets_a_new_interpreter(monkeypatch):
    assert python("-c", IS_FORKED).stdout == "True\n"
    assert python("-c", IS_FORKED, fresh=True).stdout == "False\n"
    assert python("-c", IS_FORKED, ANY_VARIABLE=1).stdout == "False\n"
    assert python("-O", "-c", IS_FORKED).stdout == "False\n"
    assert python("-c", f"{IS_FORKED}; import sys; sys.modules['keras'] = None").stdout == "False\n"
    monkeypatch.setenv("XLA_FLAGS", "--set-by-a-test")
    assert python("-c", IS_FORKED).stdout == "False\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_program_and_shows_in_its_status(number, tmp_path):
    (script := tmp_path / "waits").write_text(
        f"{IS_FORKED}; import sys, time; sys.stdout.flush(); time.sleep(600)"
    )
    (programs := tmp_path / "bin").mkdir()
    forking_program(script, programs)
    with subprocess.Popen([programs / "waits"], stdout=subprocess.PIPE, env=environment()) as process:
        assert process.stdout.readline() == b"True\n"
        process.send_signal(number)
        process.communicate(timeout=60)  # the pipe closes only when the fork has ended too
    assert process.returncode == -number
