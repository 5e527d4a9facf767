"""Starting and stopping, as a user does."""

import json
import re
import signal
import socket
import subprocess
import sys
import urllib.request
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from keras_transformer.cli.main import app, main
from keras_transformer.errors import Audience, UserError
from keras_transformer.server.app import Server
from keras_transformer.server.core.config import Batching
from tests.server.support import PATIENCE, connect, fails_with, request, wait_until, write_warmup
from tests.support import python

ROOT = Path(__file__).parents[2]


@pytest.fixture
def refusal(monkeypatch, capsys):
    """What `serve` prints as it refuses these flags."""

    # `main` changes these two for the whole process, and later tests must find them as they were.
    monkeypatch.setattr(Audience, "on_command_line", False)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def refusal(*flags):
        monkeypatch.setattr(sys, "argv", ["keras-transformer", "serve", *flags])
        with pytest.raises(SystemExit) as caught:
            main()
        assert caught.value.code == 1
        return capsys.readouterr().err

    return refusal


@pytest.fixture
def options(base_path, monkeypatch):
    """What `serve` starts the server with, given these flags."""

    def options(*flags):
        given = {}
        monkeypatch.setattr(Server, "__init__", lambda _self, *_model, **options: given.update(options))
        monkeypatch.setattr(Server, "run_until_signalled", lambda _self: None)
        for name in ("return_tensor_memory", "_log_to_stderr", "_shorten_collections"):
            monkeypatch.setattr(f"keras_transformer.cli.serve.{name}", lambda *_: None)
        app(["serve", *flags, f"--model_base_path={base_path}", "--port=0"], standalone_mode=False)
        return given

    return options


def over_http(port, path, body=None):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}{path}", body, PATIENCE) as response:
        return response.read().decode()


def is_refusing(stubs):
    try:
        stubs.statuses()
    except grpc.RpcError:
        return True
    return False


def test_serve_answers_logs_no_text_and_drains_on_sigterm(base_path, gate, monkeypatch):
    write_warmup(base_path / "1", [request("a signature that is not there")])
    flags = "--model_name=ende --model_base_path=base --port=0 --file_system_poll_wait_seconds=0"
    with socket.create_server(("127.0.0.1", 0)) as free:
        rest = free.getsockname()[1]
    (base_path.parent / "monitoring").write_text('prometheus_config { enable: true path: "/metrics" }')
    flags += f" --rest_api_port={rest} --monitoring_config_file=monitoring --tensorflow_session_parallelism=2"
    flags += " --enable_model_warmup=false"
    command = [sys.executable, "-m", "keras_transformer", "serve", *flags.split()]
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

                assert 'model_name="ende",status="OK"} 1' in over_http(rest, "/metrics")

                health = HealthStub(stubs.channel).Watch(HealthCheckRequest())  # left open: it never ends
                assert next(health).status == HealthCheckResponse.SERVING
                call = stubs.enter_gate(gate)
                (gate / "entered").unlink()
                body = json.dumps({"signature_name": "gated", "inputs": str(gate)}).encode()
                posted = ThreadPoolExecutor(1).submit(over_http, rest, "/v1/models/ende:predict", body)
                wait_until((gate / "entered").exists)
                process.send_signal(signal.SIGTERM)
                assert next(health).status == HealthCheckResponse.NOT_SERVING
                wait_until(lambda: is_refusing(stubs))
                (gate / "open").touch()
                assert call.result().outputs["mark"].string_val == [b"!"]
                assert json.loads(posted.result()) == {"outputs": "!"}
                assert process.wait(PATIENCE) == 0
        finally:
            process.kill()

    first_words = [line.split()[2] for line in log.read_text().splitlines()]
    assert first_words == ["Loading", "Version", "Serving", "REST", "Stopping:", "Unloaded"]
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
    monkeypatch.setattr("keras_transformer.server.core.config.check_ports", lambda host, *_: host)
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
    assert "name is empty" in refusal(path, "--port=0", "--model_name=")
    assert "--model_base_path or --model_config_file" in refusal("--port=0")
    assert "both 8500" in refusal(path, "--rest_api_port=8500")
    assert "positive number of seconds" in refusal(path, "--port=0", "--max_request_seconds=0")
    assert "is empty" in refusal(path, "--port=0", "--api_keys_file=")
    assert "missing cannot be read" in refusal(path, "--port=0", "--api_keys_file=missing")
    assert "contradicts" in refusal(path, "--port=0", "--api_keys_file=any", "--allow_unauthenticated")
    assert "NAME=VALUE" in refusal(path, "--port=0", "--grpc_channel_arguments=a=1,b")
    assert "contradicts" in refusal(path, "--enable_batching=false", "--batching_parameters_file=any")
    assert "missing cannot be read" in refusal("--model_config_file=missing")


def test_a_rest_port_in_use(base_path, refusal):
    with socket.create_server(("127.0.0.1", 0)) as rival:
        flags = f"--model_base_path={base_path}", "--port=0", f"--rest_api_port={rival.getsockname()[1]}"
        assert re.search("already in use.*--rest_api_port", refusal(*flags))


def test_the_defaults(options):
    given = options()
    assert (given["host"], given["rest_port"], given["metrics_path"]) == ("127.0.0.1", None, None)
    assert given["batching"] == Batching(enabled=True)
    assert (given["api_keys"], given["cors"], given["limits"].request_seconds) == (None, False, 600)


def test_deadlines_and_cors(options):
    assert options("--rest_api_timeout_in_ms=900000")["limits"].request_seconds == 900
    given = options("--max_request_seconds", "2.5", "--rest_api_enable_cors_support")
    assert (given["limits"].request_seconds, given["cors"]) == (2.5, True)


@pytest.mark.parametrize(
    ("flags", "verifies_clients", "is_open"),
    [
        ("--host=localhost", False, False),
        ("--host=127.0.0.2", False, False),
        ("--host=0.0.0.0", False, True),
        ("--host=192.0.2.1", False, True),
        ("--host=0.0.0.0 --api_keys_file=keys", False, False),
        ("--host=0.0.0.0 --ssl_config_file=ssl", False, True),
        ("--host=0.0.0.0 --ssl_config_file=ssl", True, False),
        ("--host=0.0.0.0 --ssl_config_file=ssl --rest_api_port=8501", True, True),
    ],
)
def test_a_server_that_is_open_to_the_network_must_be_asked_for(
    options, tmp_path, monkeypatch, capsys, flags, verifies_clients, is_open
):
    monkeypatch.chdir(tmp_path)
    Path("keys").write_text("key")
    monkeypatch.setattr(
        "keras_transformer.server.core.config.read_credentials", lambda _: (1, verifies_clients)
    )
    monkeypatch.setattr(
        "keras_transformer.server.core.config.check_ports", lambda host, *_: socket.gethostbyname(host)
    )
    if is_open:
        with pytest.raises(UserError, match=r"--api_keys_file, or pass --allow_unauthenticated"):
            options(*flags.split())
        flags += " --allow_unauthenticated"
    assert bool(options(*flags.split())["api_keys"]) == ("keys" in flags)
    assert ("warning: Anyone who can reach" in capsys.readouterr().err) == is_open


def test_flags_are_read_as_tf_serving_reads_them(options, tmp_path, capsys):
    (tmp_path / "batching").write_text("max_batch_size { value: 2000 }")
    given = options(
        "--allow_version_labels_for_unavailable_models",
        *("--enable_model_warmup", "false"),
        "--enable_batching",
        f"--batching_parameters_file={tmp_path / 'batching'}",
        "--grpc_channel_arguments=grpc.max_connection_age_ms=60000,grpc.primary_user_agent=x",
        "--rest_api_timeout_in_ms=1500",
        "--saved_model_tags=serve",
        "--num_load_threads=4",
    )
    assert (given["allow_early_labels"], given["warm_up"], given["rest_timeout_seconds"]) == (
        True,
        False,
        1.5,
    )
    assert given["batching"].batch_rows == given["limits"].rows == 2000
    assert given["channel_arguments"] == {"grpc.max_connection_age_ms": 60000, "grpc.primary_user_agent": "x"}
    assert capsys.readouterr().err == "--num_load_threads has no effect on this server.\n"
    for flag in ("--saved_model_tags=gpu", "--use_alts_credentials", "--grpc_socket_path=socket"):
        with pytest.raises(UserError, match="not supported"):
            options(flag)


def test_help_and_mistakes_need_no_tensorflow(tmp_path):
    script = (
        "import sys; sys.modules['tensorflow'] = None; from keras_transformer.cli.main import main; main()"
    )
    assert "--ssl_config_file" in python("-c", script, "serve", "--help", NO_COLOR=1, COLUMNS=200).stdout
    (tmp_path / "models").write_text("models {}")
    assert (
        "line 1" in python("-c", script, "serve", f"--model_config_file={tmp_path}/models", status=1).stderr
    )
