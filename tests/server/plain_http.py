"""HTTP by the standard library alone, as any client of the REST port might speak it."""

import json
from contextlib import closing
from http.client import HTTPConnection

from tests.server.support import PATIENCE

BASE = "/v1/models/ende"
PREDICT = f"{BASE}:predict"


def begin(address, path=PREDICT, body=None, headers=None, method=None):
    """Send a request, and leave its answer unread. A dict goes as JSON, and an iterator in chunks."""
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    connection = HTTPConnection(address, timeout=PATIENCE)
    connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
    return connection


def finish(connection):
    """The response, with its bytes as `.body` and, if those are JSON, their value as `.json`."""
    with closing(connection):
        response = connection.getresponse()
        response.body = response.read()
    is_json = response.headers.get_content_type() == "application/json" and response.body
    response.json = json.loads(response.body) if is_json else None
    return response


def fetch(*arguments, **options):
    return finish(begin(*arguments, **options))


def answer(*arguments, **options):
    response = fetch(*arguments, **options)
    assert response.status == 200, response.body
    return response.json


def refusal(response):
    assert list(response.json) == ["error"], response.body
    return response.status, response.json["error"]
