import os
import signal
import stat
import subprocess
import sys

import pytest

from keras_transformer import atomic
from keras_transformer.cli.streams import open_output

pytestmark = [
    pytest.mark.quick,
    pytest.mark.skipif(os.name == "nt", reason="Windows has neither modes nor these signals"),
]

WRITER = """
import os, signal, sys
from pathlib import Path
from keras_transformer import atomic

for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
{before}
with atomic.writing(Path("folder")) as folder, atomic.writing(Path("old")) as file:
    folder.mkdir()
    (folder / "part").write_text("new")
    file.write_text("new")
    {during}
"""


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def run_writer(folder, during, before=""):
    (folder / "old").write_text("old")
    script = WRITER.format(before=before, during=during)
    status = subprocess.run([sys.executable, "-c", script], cwd=folder, check=False, timeout=60).returncode
    return status, sorted(path.name for path in folder.iterdir()), (folder / "old").read_text()


@pytest.mark.parametrize("old", [0o600, 0o640, 0o400, 0o775])
def test_a_replaced_file_keeps_its_mode_and_is_private_until_then(tmp_path, old):
    path = tmp_path / "out.txt"
    path.write_text("old")
    path.chmod(old)
    with open_output(path) as stream:
        stream.write("new")
        assert [mode(scratch) for scratch in tmp_path.glob(".*.partial")] == [0o600]
    assert (path.read_text(), mode(path)) == ("new", old)


def test_a_new_file_gets_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    atomic.write_bytes(tmp_path / "new", b"")
    assert mode(tmp_path / "new") == mode(tmp_path / "usual")


def test_a_group_that_cannot_be_kept_gains_no_rights(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    path = tmp_path / "out.txt"
    path.touch()
    path.chmod(0o664)
    monkeypatch.setattr(os, "chown", refuse)
    atomic.write_bytes(path, b"new")
    assert mode(path) == 0o644


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_ends_the_writer_and_leaves_nothing_new(tmp_path, name):
    outcome = run_writer(tmp_path, f"os.kill(os.getpid(), signal.{name})")
    assert outcome == (-getattr(signal, name), ["old"], "old")


@pytest.mark.parametrize("handler", ["signal.SIG_IGN", "lambda *_: None"])
def test_a_signal_that_the_program_takes_care_of_lets_the_writing_finish(tmp_path, handler):
    before = f"signal.signal(signal.SIGTERM, {handler})"
    assert run_writer(tmp_path, "os.kill(os.getpid(), signal.SIGTERM)", before) == (
        0,
        ["folder", "old"],
        "new",
    )


def test_a_forked_child_that_is_ended_leaves_its_parents_files(tmp_path):
    during = "os.wait() if os.fork() else os.kill(os.getpid(), signal.SIGTERM)"
    assert run_writer(tmp_path, during) == (0, ["folder", "old"], "new")


def test_the_handlers_are_put_back(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        atomic.write_bytes(tmp_path / "a", b"")
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
    finally:
        signal.signal(signal.SIGHUP, before)
