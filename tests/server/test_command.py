"""Starting and stopping, as a user does."""

import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from keras_transformer.cli.main import main
from keras_transformer.errors import UserError
from keras_transformer.server.app import Server
from tests.server.support import PATIENCE, connect, fails_with, request, wait_until, write_warmup

ROOT = Path(__file__).parents[2]


@pytest.fixture
def refusal(monkeypatch, capsys):
    """What `serve` prints as it refuses these flags."""

    def refusal(*flags):
        monkeypatch.setattr(sys, "argv", ["keras-transformer", "serve", *flags])
        with pytest.raises(SystemExit) as caught:
            main()
        assert caught.value.code == 1
        return capsys.readouterr().err

    return refusal


def is_refusing(stubs):
    try:
        stubs.statuses()
    except grpc.RpcError:
        return True
    return False


def test_serve_answers_logs_no_text_and_drains_on_sigterm(base_path, gate, monkeypatch):
    write_warmup(base_path / "1", [request("a signature that is not there")])
    flags = "--model_name=ende --model_base_path=base --port=0 --file_system_poll_wait_seconds=0"
    command = [
        sys.executable,
        "-m",
        "keras_transformer",
        "serve",
        *flags.split(),
        "--enable_model_warmup=false",
    ]
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    log = gate / "log"
    with log.open("w") as stderr, subprocess.Popen(command, cwd=base_path.parent, stderr=stderr) as process:
        try:
            wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None)
            (address,) = re.findall(r"Serving 'ende' over gRPC at (127\.0\.0\.1:\d+)\n", log.read_text())
            with connect(address) as stubs:
                assert stubs.translate("my diary") == "MY DIARY!"
                with fails_with("INVALID_ARGUMENT", "my diary"):
                    stubs.Predict(request("numbers", text=["my diary"], scale=[1.0]))

                call = stubs.enter_gate(gate)
                process.send_signal(signal.SIGTERM)
                wait_until(lambda: is_refusing(stubs))
                (gate / "open").touch()
                assert call.result().outputs["mark"].string_val == [b"!"]
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()

    first_words = [line.split()[2] for line in log.read_text().splitlines()]
    assert first_words == ["Loading", "Version", "Serving", "Stopping:", "Unloaded"]
    assert "diary" not in log.read_text().lower()


def test_closing_cancels_a_request_that_outlasts_the_drain(base_path, gate, monkeypatch):
    monkeypatch.setattr("keras_transformer.server.app._DRAIN_SECONDS", 0)
    with Server("ende", base_path) as server, connect(server.address) as stubs:
        call = stubs.enter_gate(gate)
        server.close()
        assert call.exception(PATIENCE).code().name in ("UNAVAILABLE", "CANCELLED")


def test_a_port_that_another_grpc_server_has_is_refused(server, base_path, refusal):
    port = server.address.split(":")[1]
    message = refusal(f"--model_base_path={base_path}", f"--port={port}")
    assert f"Port {port} on 127.0.0.1 is already in use" in message


def test_a_shareable_port_taken_during_the_load_is_not_shared(base_path, monkeypatch):
    monkeypatch.setattr("keras_transformer.server.ports.check_ports", lambda host, *_: host)
    with (
        socket.create_server(("127.0.0.1", 0), reuse_port=True) as rival,
        pytest.raises(UserError, match="taken"),
    ):
        Server("ende", base_path, port=rival.getsockname()[1])


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("missing", "missing does not exist"),
        ("empty", "Write one with `keras-transformer export MODEL empty`"),
        ("run", "Run `keras-transformer export run BASE_PATH`"),
        ("run/manifest.json", "is a file"),
        ("base/1", "Give the folder above it"),
        ("unnumbered", "Move it to BASE_PATH/1"),
        ("gs://bucket/ende", "not a local folder"),
    ],
)
def test_a_path_without_versions_gets_advice(base_path, refusal, monkeypatch, path, advice):
    monkeypatch.chdir(base_path.parent)
    for file in ("empty/notes.txt", "run/manifest.json", "unnumbered/saved_model.pb"):
        Path(file).parent.mkdir()
        Path(file).touch()
    assert advice in refusal(f"--model_base_path={path}", "--port=0")


def test_bad_flag_values(base_path, refusal):
    path = f"--model_base_path={base_path}"
    assert "=true or =false" in refusal(path, "--port=0", "--enable_model_warmup=maybe")
    assert "Give 0" in refusal(path, "--port=0", "--file_system_poll_wait_seconds=-1")
    assert "no port 70000" in refusal(path, "--port=70000")
    with pytest.raises(UserError, match="name is empty"):
        Server("", base_path)
