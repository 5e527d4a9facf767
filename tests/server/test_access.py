"""Who may call: API keys, and pages from other sites."""

import logging

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from keras_transformer.errors import UserError
from keras_transformer.server.core.keys import Keys
from keras_transformer.server.core.status import ServingError
from tests.server.plain_http import BASE, PREDICT, fetch
from tests.server.support import fails_with, request

KEY, OTHER = "s3cret-one", "s3cret#two"


@pytest.fixture
def guarded(start):
    return start(api_keys=Keys([KEY, OTHER]), rest_port=0, metrics_path="/metrics")


def test_grpc_needs_a_key_for_all_but_health(guarded):
    def reflect():
        asked = iter([ServerReflectionRequest(list_services="")])
        return list(ServerReflectionStub(guarded.channel).ServerReflectionInfo(asked))

    for call in (lambda: guarded.translate("a"), guarded.metadata, guarded.statuses, reflect):
        with fails_with("UNAUTHENTICATED", "needs an API key"):
            call()
    for wrong in (KEY[:-1], KEY + "x", KEY.upper()):
        with fails_with("UNAUTHENTICATED", "not one of"):
            guarded.Predict(request(text=["a"]), metadata=[("authorization", f"Bearer {wrong}")])
    for right in (f"Bearer {KEY}", f"bearer  {OTHER}"):
        found = guarded.Predict(request(text=["a"]), metadata=[("authorization", right)])
        assert found.outputs["translation"].string_val == [b"A!"]
    health = HealthStub(guarded.channel)
    for name in ("", "PredictionService", "ModelService", "tensorflow.serving.PredictionService"):
        assert health.Check(HealthCheckRequest(service=name)).status == HealthCheckResponse.SERVING
    assert next(health.Watch(HealthCheckRequest())).status == HealthCheckResponse.SERVING


def test_no_route_but_health_and_languages_answers_without_a_key_and_none_is_logged(
    guarded, caplog, capfd, monkeypatch
):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(logging.getLogger("keras_transformer.server"), "propagate", True)
    address, body = guarded.server.rest_address, {"instances": ["a"]}
    fixed = guarded.server._rest._application.router.routes()
    routes = {(one.method, one.resource.canonical) for one in fixed if "{" not in one.resource.canonical}
    routes |= {("GET", BASE), ("GET", f"{BASE}/metadata"), ("POST", PREDICT)}
    assert {"/", "/metrics", "/translate", "/detect", "/languages", "/playground/models"} < {
        path for _, path in routes
    }
    for method, path in routes:
        sent = body if method == "POST" else None
        for header in ("", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer \xe9"):
            response = fetch(address, path, sent, {"Authorization": header}, method)
            assert response.status in ((200,) if path in ("/health", "/languages") else (401, 403)), (
                method,
                path,
            )
            assert b"ende" not in response.body.split(b"<")[0]
        assert fetch(address, path, sent, {"Authorization": f"Bearer {KEY}"}, method).status in (200, 400)
    assert fetch(address, "/nothing").headers["WWW-Authenticate"] == "Bearer"
    assert "s3cret" not in caplog.text + "".join(capfd.readouterr())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_keys(tmp_path, encoding):
    (tmp_path / "keys").write_bytes(f"{KEY} \r\n\r\n#old\r\n\t{OTHER}".encode(encoding))
    keys = Keys.read(tmp_path / "keys")
    keys.check(KEY)
    keys.check(OTHER)
    for refused in ("#old", "old", "", None, "s3cret"):
        with pytest.raises(ServingError):
            keys.check(refused)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no API key"),
        ("# none\n", "holds no API key"),
        (f"a\n{KEY} # Anna", "line 2"),
        ("clé", "line 1"),
    ],
)
def test_a_file_that_would_not_guard_as_meant_is_refused(tmp_path, text, message):
    (tmp_path / "keys").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=message) as caught:
        Keys.read(tmp_path / "keys")
    assert KEY not in str(caught.value)


@pytest.mark.parametrize("cors", [False, True])
def test_other_sites_may_read_answers_only_if_asked_for(start, cors):
    address = start(rest_port=0, cors=cors, api_keys=Keys([KEY])).server.rest_address
    asking = fetch(address, "/translate", None, {"Origin": "https://example.org"}, "OPTIONS")
    assert (
        (asking.status == 200)
        == cors
        == ("Authorization" in asking.headers.get("Access-Control-Allow-Headers", ""))
    )
    for response in (
        asking,
        fetch(address, BASE),
        fetch(address, BASE, None, {"Authorization": f"Bearer {KEY}"}),
    ):
        assert response.headers["Access-Control-Allow-Origin"] == ("*" if cors else None)
