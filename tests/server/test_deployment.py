"""The files in serving/. The real TF Serving image is not run."""

import ast
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from keras_transformer import Client
from keras_transformer.server.app import Server
from keras_transformer.server.core.config import read_batching, read_metrics_path
from tests.server.image import DOCKERFILE, FLAGS, SERVING, VERSION, WHEELS
from tests.server.plain_http import fetch
from tests.server.support import publish, wait_until
from tests.support import ROOT

SCRIPT = SERVING / "grpc_client.py"


@pytest.fixture
def run_script(server, monkeypatch):
    def run_script(*arguments):
        monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), "--server", server.address, *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")

    return run_script


@pytest.fixture(scope="module")
def cluster():
    documents = yaml.safe_load_all((SERVING / "kubernetes" / "serving.yaml").read_text())
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


@pytest.fixture(scope="module")
def pod(cluster):
    return cluster["Deployment", "translator"]["spec"]["template"]


@pytest.fixture
def configure(base_path, tmp_path):
    """Writes serving/models.config for a base path of ours, with other version settings if given."""

    def configure(versions=None):
        text = (SERVING / "models.config").read_text().replace('"/models/ende"', f'"{base_path}"')
        (tmp_path / "next").write_text(re.sub("model_version_policy.*", versions or r"\g<0>", text))
        return (tmp_path / "next").replace(tmp_path / "models.config")

    return configure


def test_the_three_ways_to_run_the_image_agree(pod):
    dockerfile, built = DOCKERFILE, set(FLAGS)
    composed = yaml.safe_load((SERVING / "compose.yaml").read_text())["services"]["serving"]
    (container,) = pod["spec"]["containers"]
    assert built <= set(composed["command"]) <= set(container["args"])
    assert f"FROM {container['image']}\n" in dockerfile and composed["image"] == container["image"]

    paths = [Path(flag.partition("=")[2]) for flag in built if "_file=" in flag]
    (folder,) = {str(path.parent) for path in paths}
    (config_map,) = yaml.safe_load((SERVING / "kustomization.yaml").read_text())["configMapGenerator"]
    assert (
        {path.name for path in paths}
        == set(config_map["files"])
        == {p.name for p in SERVING.glob("*.config")}
    )
    assert f"COPY serving/*.config {folder}/" in dockerfile and f".:{folder}:ro" in composed["volumes"]
    assert {"name": "config", "mountPath": folder, "readOnly": True} in container["volumeMounts"]
    assert {"name": "config", "configMap": {"name": config_map["name"]}} in pod["spec"]["volumes"]

    config = text_format.Parse((SERVING / "models.config").read_text(), ModelServerConfig())
    assert f"${{BASE_PATH}} {config.model_config_list.config[0].base_path}\n" in dockerfile


def test_the_image_has_threads_for_all_that_its_batches_hold(pod):
    batching = read_batching(SERVING / "batching.config")
    running = batching.request_rows * batching.threads
    queued = batching.request_rows * batching.queued_batches
    composed = yaml.safe_load((SERVING / "compose.yaml").read_text())["services"]["serving"]["command"]
    for flags in FLAGS, composed, pod["spec"]["containers"][0]["args"]:
        values = dict(flag.split("=", 1) for flag in flags)
        assert int(values["--grpc_max_threads"]) > running + queued
        assert int(values["--rest_api_num_threads"]) >= running


def test_the_makefile_takes_the_image_and_its_flags_from_the_dockerfile():
    def planned(target):
        make = ["make", "--dry-run", "--always-make", target]
        bare = {"PATH": os.environ["PATH"]}  # without the variables of a make that is running these tests
        return subprocess.check_output(make, cwd=ROOT, env=bare, text=True).replace("\\\n", "")

    _toy, real = map(shlex.split, re.findall(r"docker run (.*?)\);", planned("protocol-test")))
    assert real[real.index(f"tensorflow/serving:{VERSION}") + 1 :] == FLAGS
    assert f"{SERVING}:/etc/tensorflow-serving:ro" in real
    assert f"--target {WHEELS.relative_to(ROOT)} " in planned("test")


def test_the_services_and_the_autoscaler_find_the_pods(cluster, pod):
    ports = {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
    for name in ("translator", "translator-pods"):
        service = cluster["Service", name]["spec"]
        assert service["selector"] == pod["metadata"]["labels"]
        assert all(ports[port["targetPort"]] == port["port"] for port in service["ports"])
    target = cluster["HorizontalPodAutoscaler", "translator"]["spec"]["scaleTargetRef"]
    assert "replicas" not in cluster[target["kind"], target["name"]]["spec"]


def test_only_labelled_clients_reach_the_server(cluster, pod):
    policy = cluster["NetworkPolicy", "translator"]["spec"]
    assert policy["podSelector"] == {"matchLabels": pod["metadata"]["labels"]}
    assert policy["policyTypes"] == ["Ingress"]
    clients, metrics = policy["ingress"]
    label = {"matchLabels": {"translator-client": "true"}}
    assert clients["from"] == [{"podSelector": label}, {"namespaceSelector": label}]
    ports = [port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]]
    assert [one["port"] for one in clients["ports"]] == ports
    assert metrics["ports"] == [{"port": int(pod["metadata"]["annotations"]["prometheus.io/port"])}]
    assert all(peer["namespaceSelector"]["matchLabels"] for peer in metrics["from"])


def test_only_workers_reach_a_worker():
    policy, service, job = yaml.safe_load_all((SERVING / "kubernetes" / "training-job.yaml").read_text())
    workers = {"matchLabels": {"job-name": job["metadata"]["name"]}}
    assert policy["kind"] == "NetworkPolicy" and service["spec"]["selector"] == workers["matchLabels"]
    assert policy["spec"] == {
        "podSelector": workers,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": workers}]}],
    }


def test_the_configs_and_the_probes_on_our_server(pod, configure, base_path):
    readiness = pod["spec"]["containers"][0]["readinessProbe"]["httpGet"]["path"]
    with Server(
        config_file=configure(),
        batching=read_batching(SERVING / "batching.config"),
        metrics_path=read_metrics_path(SERVING / "monitoring.config"),
        rest_port=0,
        poll_seconds=0.01,
    ) as server:
        with Client(server.address, "ende") as client:
            assert client.translate(["a"] * 600) == ["A!"] * 600
        page = fetch(server.rest_address, pod["metadata"]["annotations"]["prometheus.io/path"]).body
        assert b'status="OK"} 3' in page and b"INVALID_ARGUMENT" not in page  # the client's requests fit

        assert fetch(server.rest_address, readiness).status == 200
        (base_path / "1").rename(base_path / "gone")
        wait_until(lambda: fetch(server.rest_address, readiness).status == 404)


def test_the_manual_s_canary_and_rollback(configure, base_path, asking):
    manual = (SERVING.parent / "docs" / "deployment.md").read_text()
    pin, canary, promote, finish = re.findall("```protobuf(.*?)```", manual, re.DOTALL)
    options = {"config_poll_seconds": 0.01, "poll_seconds": 0.01, "allow_early_labels": True, "rest_port": 0}
    with Server(config_file=configure(pin), **options) as server:

        def translate(which):
            path = f"/v1/models/ende/{which}:predict"
            response = fetch(server.rest_address, path, {"inputs": ["a"]})
            assert response.status == 200 or which != "labels/stable"
            return response.status == 200 and response.json["outputs"]["translation"][0]

        publish(asking, base_path, 2)
        for step, expected in [
            (pin, ["A!", False, "A!"]),
            (canary, ["A!", "A?", "A!"]),
            (promote, ["A?", "A?", "A!"]),
            (canary, ["A!", "A?", "A!"]),
            (finish, ["A?", False, False]),
        ]:
            configure(step)
            routes = ("labels/stable", "labels/canary", "versions/1")
            wait_until(lambda routes=routes, expected=expected: list(map(translate, routes)) == expected)


def test_the_plain_client_translates(run_script, capsys):
    run_script("süd", "west")
    assert capsys.readouterr().out == "SÜD!\nWEST!\n"


def test_the_plain_client_reports_errors(run_script):
    with pytest.raises(
        SystemExit, match="NOT_FOUND: Servable not found for request: no model is named 'enfr'"
    ):
        run_script("--model", "enfr", "a")


def test_the_plain_client_does_not_import_our_package():
    nodes = ast.walk(ast.parse(SCRIPT.read_text()))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert not [line for line in imports if "keras" in line]
