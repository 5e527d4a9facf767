"""The playground's page, and what it asks the server."""

from functools import partial
from importlib import resources

from aiohttp import web

from keras_transformer.server.handling import Workers, json_response
from keras_transformer.server.keys import Keys
from keras_transformer.server.service import Service
from keras_transformer.server.translators import translators

_CONTENT_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


def routes(service: Service, workers: Workers, keys: Keys) -> list[web.RouteDef]:
    """The files are read now, so no request's path ever reaches the disk."""

    async def send(body: bytes, content_type: str, _request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    async def models(_request: web.Request) -> web.Response:
        return json_response({"models": list(translators(service))})

    found = [web.get("/playground/models", models)]
    for file in (resources.files(__package__) / "playground").iterdir():
        if content_type := _CONTENT_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/playground/{file.name}"
            found.append(web.get(path, partial(send, file.read_bytes(), content_type)))
    return found
