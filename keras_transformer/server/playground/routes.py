"""The playground's page and its routes. Other programs may rely on `/playground/models` only."""

import base64
import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.resources import files
from typing import Any

from aiohttp import web

from keras_transformer.checks import well_formed
from keras_transformer.inference.options import MAX_TEXT_BYTES, check_option
from keras_transformer.languages.directions import LanguageRequest
from keras_transformer.languages.tags import english_name
from keras_transformer.server.core.http import HandlerPool, json_response, unguarded
from keras_transformer.server.core.keys import Keys, bearer
from keras_transformer.server.core.service import RequestContext, Service
from keras_transformer.server.core.status import ServingError, invalid
from keras_transformer.server.core.translating import ServedTranslator
from keras_transformer.server.playground import sentences

_MAX_BODY_BYTES = 2**21
_MAX_CHARACTERS = 100_000  # This limits one text.
_MAX_SENTENCES = 64  # This limits one request.
_TOO_LONG = (
    f"The playground takes a text of up to {_MAX_CHARACTERS:,} characters. "
    "Shorten it, or give it as a file to `keras-transformer translate`."
)
# The modules are joined into one, each after those that it imports, so their top-level names must differ.
_SCRIPTS = ("dom.js", "request.js", "parts.js", "languages.js", "view.js", "main.js")
_BETWEEN_MODULES = re.compile(r'^import [^;]* from "\./\w+\.js";\n|^export ', re.MULTILINE)

_Document = dict[str, Any]
_Work = Callable[[ServedTranslator, _Document], _Document]


def routes(service: Service, pool: HandlerPool, keys: Keys) -> list[web.RouteDef]:
    html, policy = _page()

    @unguarded
    async def page(request: web.Request) -> web.Response:
        """Browsers send no key for a page. They still show the body of a 401, which then asks for one."""
        response = web.Response(
            text=html, content_type="text/html", headers={"Content-Security-Policy": policy}
        )
        try:
            keys.check(bearer(request.headers.get("Authorization")))
        except ServingError:
            response.set_status(401)
        return response

    async def models(_request: web.Request) -> web.Response:
        found = service.translators()
        codes = {
            code for one in found.values() for code in (*one.sources, *one.targets, *(one.languages or ()))
        }
        return json_response(
            {
                "models": list(found),
                "directions": {name: directions.summary() for name, directions in found.items()},
                "language_names": {code: english_name(code) for code in sorted(codes)},
                "needs_key": bool(keys),
                "deadline_seconds": pool.timeout,
            }
        )

    async def answer(work: _Work, request: web.Request) -> web.Response:
        def with_model(body: bytearray, context: RequestContext) -> web.Response:
            document = _parse(body)
            with service.translating(_string(document, "model"), context) as served:
                return json_response(work(served, document))

        return await pool.answer(request, with_model)

    return [
        web.get("/", page),
        web.get("/playground/models", models),
        web.post("/playground/plan", partial(answer, _plan)),
        web.post("/playground/translate", partial(answer, _translate)),
    ]


def _page() -> tuple[str, str]:
    """The page, and a Content-Security-Policy that allows only the page's own script and style.

    It is one document, because a browser cannot send an API key when it fetches a script or a style.
    """
    script = _BETWEEN_MODULES.sub("", "\n".join(map(_read, _SCRIPTS)))
    style, icon = _read("style.css"), base64.b64encode(_read("icon.svg").encode()).decode()
    parts = {"script": script, "style": style, "icon": f"data:image/svg+xml;base64,{icon}"}
    return (
        re.sub(r"\{\{(\w+)\}\}", lambda found: parts[found[1]], _read("index.html")),
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'",
    )


def _read(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _parse(body: bytearray) -> _Document:
    if len(body) > _MAX_BODY_BYTES:
        raise invalid(_TOO_LONG)
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(body), dict):
            return document
    raise invalid("The body must be a JSON object.")


def _plan(served: ServedTranslator, document: _Document) -> _Document:
    if len(text := _string(document, "text")) > _MAX_CHARACTERS:
        raise invalid(_TOO_LONG)
    return sentences.plan(served, text, _settings(document))


def _translate(served: ServedTranslator, document: _Document) -> _Document:
    given = document.get("sentences")
    if not (isinstance(given, list) and all(isinstance(one, str) for one in given)):
        raise invalid("'sentences' must be a list of strings.")
    if len(given) > _MAX_SENTENCES or sum(map(len, given)) > MAX_TEXT_BYTES:
        raise invalid(f"Send at most {_MAX_SENTENCES} sentences and {MAX_TEXT_BYTES:,} characters at a time.")
    return {"sentences": sentences.translate(served, list(map(well_formed, given)), _settings(document))}


def _settings(document: _Document) -> sentences.Settings:
    if len((glossary := _string(document, "glossary")).encode()) > MAX_TEXT_BYTES:
        raise invalid(
            f"The glossary is over the playground's {MAX_TEXT_BYTES:,} bytes. "
            "Shorten it, or give it as a file to `keras-transformer translate --glossary`."
        )
    if (beam_size := document.get("beam_size")) is not None:
        check_option("beam_size", beam_size)
    languages = LanguageRequest(_string(document, "source") or None, _string(document, "target") or None)
    return sentences.Settings(languages, beam_size, *sentences.read_typed_glossary(glossary))


def _string(document: _Document, name: str) -> str:
    if not isinstance(value := document.get(name), str | None):
        raise invalid(f"'{name}' must be a string.")
    return well_formed(value or "")
