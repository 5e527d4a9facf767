"""The REST API as TF Serving defines it. Nothing here depends on our wording or our limits."""

import base64
import codecs
import gzip
import json

import pytest

from tests.server.plain_http import BASE, PREDICT, answer, fetch, refusal

SUD = {"translation": "SÜD!", "score": -4.0, "truncated": False}
BODY = '{"instances": ["süd"]}'.encode()
SEARCH = {
    "text": "ab",
    "beam_size": 3,
    "max_length": -1,
    "no_repeat_ngram": -1,
    "length_penalty": 2,  # a float input takes a whole number
    "split": True,
    "target_prefix": "",
    "glossary": "",
}


def search(**changes):
    return {"signature_name": "beam_search", "instances": [{**SEARCH, **changes}]}


def b64(text):
    return {"b64": base64.b64encode(text.encode()).decode()}


@pytest.fixture
def address(server):
    return server.rest_address


@pytest.mark.parametrize("instance", ["süd", b64("süd"), {"text": "süd"}, {"text": b64("süd")}])
def test_rows(address, instance):
    assert answer(address, body={"instances": [instance] * 2}) == {"predictions": [SUD, SUD]}


@pytest.mark.parametrize("inputs", [["süd", b64("a")], {"text": ["süd", "a"], "unknown": None}])
def test_columns(address, inputs):
    outputs = {"translation": ["SÜD!", "A!"], "score": [-4, -1], "truncated": [False, False]}
    assert answer(address, body={"inputs": inputs}) == {"outputs": outputs}


def test_empty_columns(address):
    outputs = {"translation": [], "score": [], "truncated": []}
    assert answer(address, body={"inputs": []}) == {"outputs": outputs}


def test_a_named_signature_with_several_inputs(address):
    row = {"translations": ["AB!", "3 -1 2.0"], "scores": [-2, -3], "count": 2, "truncated": False}
    assert answer(address, body=search()) == {"predictions": [row]}
    columns = {"signature_name": "beam_search", "inputs": {name: [value] for name, value in SEARCH.items()}}
    assert answer(address, body=columns) == {"outputs": {name: [value] for name, value in row.items()}}


def test_text_survives_json(address):
    text = '"\\/\n\t\u2028🐕<&>'
    assert answer(address, body={"instances": [text]})["predictions"][0]["translation"] == text + "!"


@pytest.mark.parametrize("path", [f"{BASE}/versions/7:predict", f"{BASE}/versions/007:predict"])
def test_a_version(address, path):
    assert answer(address, path, BODY) == {"predictions": [SUD]}


@pytest.mark.parametrize("path", [BASE, f"{BASE}/versions/7", f"{BASE}/labels/ignored", "/V1/MODELS/ende"])
def test_status(address, path):
    status = {"version": "7", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert answer(address, path) == {"model_version_status": [status]}


@pytest.mark.parametrize("path", [f"{BASE}/metadata", f"{BASE}/versions/7/metadata"])
def test_metadata(address, path):
    found = answer(address, path)
    assert found["model_spec"] == {"name": "ende", "signature_name": "", "version": "7"}
    signatures = found["metadata"]["signature_def"]["signature_def"]
    assert {"serving_default", "beam_search", "__saved_model_init_op"} <= set(signatures)
    assert signatures["serving_default"]["inputs"]["text"] == {
        "name": "serving_default_text:0",
        "dtype": "DT_STRING",
        "tensor_shape": {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False},
    }


def test_metrics(address):
    answer(address, body=BODY)
    page = fetch(address, "/monitoring/prometheus/metrics")
    assert (page.status, page.headers.get_content_type()) == (200, "text/plain")
    lines = page.body.decode().splitlines()
    counts = [line for line in lines if line.startswith(":tensorflow:serving:request_latency_count{")]
    assert any('entrypoint="REST"' in line and 'model_name="ende"' in line for line in counts)


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        pytest.param(BODY, {"Content-Type": "application/x-www-form-urlencoded"}, id="curl -d"),
        pytest.param(BODY, {"Content-Type": "application/json; charset=utf-8"}, id="charset"),
        pytest.param(codecs.BOM_UTF8 + BODY + b"\r\n", {}, id="Notepad"),
        pytest.param(gzip.compress(BODY, mtime=0), {"Content-Encoding": "gzip"}, id="gzip"),
        pytest.param([BODY[:18], BODY[18:]], {}, id="chunks that part a character"),
    ],
)
def test_bodies_as_they_are_sent(address, body, headers):
    assert answer(address, PREDICT, body, headers) == {"predictions": [SUD]}


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/v1/models", 400),
        ("POST", "/v1/models/:predict", 400),
        ("POST", "/v1/models/enfr:predict", 404),
        ("GET", "/v1/models/enfr", 404),
        ("GET", "/v1/models/enfr/metadata", 404),
        ("POST", f"{BASE}/versions/2:predict", 404),  # on disk, but not loaded
        ("GET", f"{BASE}/versions/99", 404),
        ("GET", f"{BASE}/versions/99/metadata", 404),
        ("POST", f"{BASE}/labels/nosuch:predict", 400),
        ("POST", "/v1/models/enfr/labels/nosuch:predict", 400),
        ("GET", f"{BASE}/labels/nosuch/metadata", 400),
        ("GET", PREDICT, 400),
        ("POST", BASE, 400),
        ("PUT", PREDICT, 400),
        ("POST", f"{BASE}:translate", 400),
        ("GET", f"{BASE}/", 400),
        ("GET", f"{BASE}/versions/latest", 400),
        ("GET", f"{BASE}/versions/{2**63}", 400),
        ("GET", f"{BASE}/versions/7/labels/stable", 400),
        ("GET", "/v1/other", 400),
    ],
)
def test_wrong_routes(address, method, path, status):
    assert refusal(fetch(address, path, None if method == "GET" else BODY, method=method))[0] == status


def test_a_path_outside_the_api(address):
    response = fetch(address, "/v2/models/ende")
    assert (response.status, response.json) == (404, None)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"{'instances': ['a']}",
        b'["a"]',
        b'{"instances": ["a"]} {}',
        b'{"instances": ["\\ud83d"]}',
        json.dumps(search(length_penalty=0.125)).replace("0.125", "1e999").encode(),
        {},
        {"instances": ["a"], "inputs": ["a"]},
        {"instances": []},
        {"instances": "a"},
        {"signature_name": "nosuch", "instances": ["a"]},
        {"signature_name": 1, "instances": ["a"]},
        {"signature_name": "__saved_model_init_op", "inputs": {}},
        # Missing and extra inputs.
        {"instances": [{}]},
        {"instances": [{"text": "a", "extra": "b"}]},
        {"inputs": {"txet": ["a"]}},
        {"signature_name": "beam_search", "instances": ["a"]},
        {"signature_name": "beam_search", "inputs": ["a"]},
        {"signature_name": "beam_search", "instances": [SEARCH, {"text": "a"}]},
        # Unparsable ones.
        {"instances": ["a", {"text": "b"}]},
        {"instances": [{"text": "b"}, "a"]},
        {"instances": [["a"], "b"]},
        {"instances": ["a", ["b"]]},
        {"inputs": [["a"], ["b", "c"]]},
        {"instances": [{"b64": "not base64!"}]},
        {"inputs": [{"b64": 1}]},
        # Mistyped ones.
        {"instances": [1]},
        {"instances": [None]},
        search(beam_size=4.0),
        search(beam_size="4"),
        search(beam_size=True),
        search(beam_size=2**31),
        search(beam_size=b64("4")),
        search(length_penalty="0.6"),
        search(split=1),
        # An error in the graph.
        {"signature_name": "numbers", "instances": [{"text": "not a number", "scale": 1}]},
    ],
    ids=lambda body: repr(body)[-60:],
)
def test_wrong_bodies(address, body):
    assert refusal(fetch(address, body=body))[0] == 400
