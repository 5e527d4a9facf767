"""The playground's page, and what it asks the server. Only `/playground/models` is meant for others too."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from aiohttp import web

from keras_transformer.inference.base import BaseTranslator
from keras_transformer.inference.options import MAX_TEXT_BYTES, check_option
from keras_transformer.inference.served import summary
from keras_transformer.languages.directions import LanguageRequest
from keras_transformer.languages.tags import english_name
from keras_transformer.server.handling import Workers, json_response, unguarded, valid_unicode
from keras_transformer.server.keys import Keys, bearer
from keras_transformer.server.playground import sentences
from keras_transformer.server.playground.page import assemble
from keras_transformer.server.playground.terms import TypedGlossary
from keras_transformer.server.service import Caller, Service
from keras_transformer.server.status import ServingError, invalid
from keras_transformer.server.translators import translating, translators

_MAX_BODY_BYTES = 2**21
_MAX_CHARACTERS = 100_000  # of a text
_MAX_SENTENCES = 64  # in one request
_TOO_LONG = (
    f"The playground takes a text of up to {_MAX_CHARACTERS:,} characters. "
    "Shorten it, or give it as a file to `keras-transformer translate`."
)

_Document = dict[str, Any]
_Work = Callable[[BaseTranslator, _Document], _Document]


def routes(service: Service, workers: Workers, keys: Keys) -> list[web.RouteDef]:
    assembled = assemble()

    @unguarded
    async def page(request: web.Request) -> web.Response:
        """A browser sends no key for a page. It shows a 401's body all the same, and that asks for one."""
        headers = {"Content-Security-Policy": assembled.policy}
        response = web.Response(text=assembled.html, content_type="text/html", headers=headers)
        try:
            keys.check(bearer(request.headers.get("Authorization")))
        except ServingError:
            response.set_status(401)
        return response

    async def models(_request: web.Request) -> web.Response:
        found = translators(service)
        codes = {
            code for one in found.values() for code in (*one.sources, *one.targets, *(one.languages or ()))
        }
        return json_response(
            {
                "models": list(found),
                "directions": {name: summary(directions) for name, directions in found.items()},
                "language_names": {code: english_name(code) for code in sorted(codes)},
                "needs_key": bool(keys),
            }
        )

    async def answer(work: _Work, request: web.Request) -> web.Response:
        return await workers.answer(request, partial(_with_model, service, work))

    return [
        web.get("/", page),
        web.get("/playground/models", models),
        web.post("/playground/plan", partial(answer, _plan)),
        web.post("/playground/translate", partial(answer, _translate)),
    ]


def _with_model(service: Service, work: _Work, body: bytearray, caller: Caller) -> web.Response:
    document = _parse(body)
    with translating(service, _string(document, "model"), caller) as translator:
        return json_response(work(translator, document))


def _parse(body: bytearray) -> _Document:
    if len(body) > _MAX_BODY_BYTES:
        raise invalid(_TOO_LONG)
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(body), dict):
            return document
    raise invalid("The body must be a JSON object.")


def _plan(translator: BaseTranslator, document: _Document) -> _Document:
    if len(text := _string(document, "text")) > _MAX_CHARACTERS:
        raise invalid(_TOO_LONG)
    return sentences.plan(translator, text, _settings(document))


def _translate(translator: BaseTranslator, document: _Document) -> _Document:
    given = document.get("sentences")
    if not (isinstance(given, list) and all(isinstance(one, str) for one in given)):
        raise invalid("'sentences' must be a list of strings.")
    if len(given) > _MAX_SENTENCES or sum(map(len, given)) > MAX_TEXT_BYTES:
        raise invalid(f"Send at most {_MAX_SENTENCES} sentences and {MAX_TEXT_BYTES:,} characters at a time.")
    return {
        "sentences": sentences.translate(translator, list(map(valid_unicode, given)), _settings(document))
    }


def _settings(document: _Document) -> sentences.Settings:
    if len((glossary := _string(document, "glossary")).encode()) > MAX_TEXT_BYTES:
        raise invalid(
            f"The glossary is over the playground's {MAX_TEXT_BYTES:,} bytes. "
            "Shorten it, or give it as a file to `keras-transformer translate --glossary`."
        )
    if (beam_size := document.get("beam_size")) is not None:
        check_option("beam_size", beam_size)
    languages = LanguageRequest(_string(document, "source") or None, _string(document, "target") or None)
    return sentences.Settings(languages, TypedGlossary(glossary), beam_size)


def _string(document: _Document, name: str) -> str:
    if not isinstance(value := document.get(name), str | None):
        raise invalid(f"'{name}' must be a string.")
    return valid_unicode(value or "")
