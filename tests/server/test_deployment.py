"""The files in serving/. The real TF Serving image is not run."""

import ast
import re
import runpy
import sys
from pathlib import Path

import pytest
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

SERVING = Path(__file__).parents[2] / "serving"
SCRIPT = SERVING / "grpc_client.py"


@pytest.fixture
def run_script(server, monkeypatch):
    def run_script(*arguments):
        monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), "--server", server.address, *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")

    return run_script


def test_the_config_parses_and_agrees_with_the_dockerfile():
    config = text_format.Parse((SERVING / "models.config").read_text(), ModelServerConfig())
    (model,) = config.model_config_list.config
    dockerfile = (SERVING / "Dockerfile").read_text()
    copies = dict(re.findall(r"^COPY (\S+) (\S+)$", dockerfile, re.MULTILINE))

    assert (model.name, model.model_platform) == ("ende", "tensorflow")
    assert model.base_path == copies["${BASE_PATH}"]
    assert f'"--model_config_file={copies["serving/models.config"]}"' in dockerfile


def test_the_plain_client_translates(run_script, capsys):
    run_script("süd", "west")
    assert capsys.readouterr().out == "SÜD!\nWEST!\n"


def test_the_plain_client_reports_errors(run_script):
    with pytest.raises(SystemExit, match="NOT_FOUND: No model is named 'enfr'"):
        run_script("--model", "enfr", "a")


def test_the_plain_client_does_not_import_our_package():
    nodes = ast.walk(ast.parse(SCRIPT.read_text()))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert not [line for line in imports if "keras" in line]
