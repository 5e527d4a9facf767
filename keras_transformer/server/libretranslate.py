"""LibreTranslate's `/translate` and `/languages`, over all served translators."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiohttp import web
from grpc import StatusCode

from keras_transformer.errors import Adapted, UserError
from keras_transformer.inference.base import BaseTranslator
from keras_transformer.inference.rows import Prose
from keras_transformer.languages.tags import english_name
from keras_transformer.server import detection
from keras_transformer.server.detection import Detected
from keras_transformer.server.handling import Workers, json_response, unguarded
from keras_transformer.server.keys import Keys, bearer
from keras_transformer.server.libretranslate_requests import (
    Parameters,
    Wanted,
    body_parameters,
    form_parameters,
)
from keras_transformer.server.offer import Choice, Offer, written
from keras_transformer.server.service import Caller, Service
from keras_transformer.server.status import ServingError, invalid
from keras_transformer.server.translators import translating, translators
from keras_transformer.server.turns import Turn, Yielding

_SMALL_BYTES = 4096  # a request up to this size waits for no turn
# Where LibreTranslate's clients expect another status than TF Serving's.
_STATUS = {StatusCode.UNAUTHENTICATED: 403, StatusCode.UNAVAILABLE: 429}
_NEEDS_KEY = "This server needs an API key. Send it as the parameter api_key."

_Route = Callable[[Parameters, Caller, Turn], object]


def routes(service: Service, workers: Workers, keys: Keys) -> list[web.RouteDef]:
    # This warning quotes a page's `lang`, and nothing that a client sends may reach the log.
    warnings.filterwarnings("ignore", r"texts\[\d+\] states ", Adapted)
    api = _Api(service, workers, keys)
    translate, languages = (unguarded(partial(api.handle, one)) for one in (api.translate, api.languages))
    return [
        web.post("/translate", translate),
        web.get("/languages", languages),
        web.post("/languages", languages),
    ]


@dataclass
class _Item:
    """The answer for one text, which starts as that text."""

    text: str
    alternatives: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class _Api:
    """Both routes. All but `handle` runs on a worker's thread."""

    def __init__(self, service: Service, workers: Workers, keys: Keys) -> None:
        self._service, self._workers, self._keys = service, workers, keys
        self._large_requests = threading.Lock()
        self._last_offer = Offer({})

    async def handle(self, route: _Route, request: web.Request) -> web.Response:
        query, headers = request.rel_url.raw_query_string.encode(errors="surrogateescape"), request.headers

        def work(body: bytearray, caller: Caller) -> web.Response:
            lock = self._large_requests if len(body) + len(query) > _SMALL_BYTES else None
            with Turn(lock, caller) as turn:
                key = bearer(headers.get("Authorization"))
                parameters = self._admitted(query, body, headers.get("Content-Type", ""), key)
                return json_response(route(parameters, caller, turn))

        try:
            return await self._workers.answer(request, work)
        except web.HTTPRequestEntityTooLarge as error:
            return json_response({"error": error.text}, 400)
        except web.HTTPServiceUnavailable as error:
            return json_response({"error": error.text}, 429)
        except ServingError as error:
            if error.code not in _STATUS:
                raise
            return json_response({"error": error.message}, _STATUS[error.code])

    def languages(self, _parameters: Parameters, _caller: Caller, _turn: Turn) -> object:
        return self._offer().languages()

    def translate(self, parameters: Parameters, caller: Caller, turn: Turn) -> object:
        wanted, offer = Wanted.read(parameters, self._service.limits), self._offer()
        items = [_Item(text) for text in wanted.texts]
        detected = (
            [Detected(wanted.source, 1.0)] * len(items) if wanted.source else _auto(wanted, offer, turn)
        )
        sources = {one.language for one in detected if not one.foreign}
        choices = {source: offer.choose(source, wanted.target) for source in sources}
        groups = defaultdict[Choice, list[_Item]](list)
        for item, one in zip(items, detected, strict=True):
            if one.foreign:
                item.warnings.append("untranslated")
            elif item.text.strip() and (choice := choices[one.language]):
                groups[choice].append(item)
            if one.doubtful and item.text.strip():
                item.warnings.append("language")
        for choice, group in groups.items():
            turn.check()
            with translating(self._service, choice.model, caller) as translator:
                translator.runner = Yielding(translator.runner, turn)
                _fill(group, translator, choice, wanted)

        columns: dict[str, list[Any]] = {"translatedText": [item.text for item in items]}
        if not wanted.source:
            columns["detectedLanguage"] = [
                {"confidence": round(100 * one.confidence, 1), "language": written(one.language)}
                for one in detected
            ]
        if wanted.alternatives:
            columns["alternatives"] = [item.alternatives for item in items]
        if any(item.warnings for item in items):
            columns["warnings"] = [item.warnings for item in items]
        return columns if wanted.is_list else {name: column[0] for name, column in columns.items()}

    def _admitted(self, query: bytes, body: bytearray, content_type: str, key: str | None) -> Parameters:
        """The parameters, if the request has a valid key. The body's come before the query's."""
        parameters: Parameters = {}
        unreadable = None
        try:
            parameters |= form_parameters(query, self._service.limits)
            in_body = body_parameters(body, content_type, self._service.limits)
            parameters |= {name: value for name, value in in_body.items() if value is not None}
        except ServingError as error:
            unreadable = error.message
        if self._keys:
            given = [one for one in (parameters.get("api_key"), key) if one and isinstance(one, str)]
            if not given:
                why = f" None could be read. {unreadable}" if unreadable else ""
                raise ServingError(StatusCode.UNAUTHENTICATED, _NEEDS_KEY + why)
            try:
                self._keys.check(given[0])
            except ServingError:  # a tool may insist on a key of its own, while a proxy adds the real one
                self._keys.check(given[-1])
        if unreadable:
            raise invalid(unreadable)
        return parameters

    def _offer(self) -> Offer:
        """It is made anew only when the models change, since NLLB alone has 40,000 directions."""
        offer, models = self._last_offer, translators(self._service)
        if list(offer.models.items()) != list(models.items()):
            self._last_offer = offer = Offer(models)
        return offer


def _auto(wanted: Wanted, offer: Offer, turn: Turn) -> list[Detected]:
    """Each text's language. It is an error if most of the prose is in one that no model translates."""
    if not (sources := offer.sources_of(wanted.target)):
        raise offer.refusal(f"No model translates to {wanted.target}.")
    texts = wanted.texts
    if wanted.format == "html":
        try:
            texts = [detection.html_prose(text, f"q[{row}]") for row, text in enumerate(texts)]
        except UserError as error:
            raise invalid(str(error)) from None
    turn.check()
    if len(offer.sources) == 1:
        return detection.assume(texts, sources[0], wanted.target)
    detected = detection.detect(texts, sources, wanted.target)
    foreign = [(len(text), one.language) for text, one in zip(texts, detected, strict=True) if one.foreign]
    if 2 * sum(length for length, _ in foreign) > sum(map(len, texts)):
        _, language = max(foreign)
        raise offer.refusal(
            f"The text seems to be in {english_name(language)}, and no model translates from {language} to "
            f"{wanted.target}. If it is in another language, give that as source."
        )
    return detected


def _fill(items: list[_Item], translator: BaseTranslator, choice: Choice, wanted: Wanted) -> None:
    """Translate the items in place."""
    search = partial(
        translator.search, format=wanted.format, source_language=choice.source, target_language=choice.target
    )
    texts = [Prose(item.text) for item in items]  # `target` counts, whatever a text begins with
    n_best = 1 if wanted.format == "html" else 1 + wanted.alternatives
    found = search(texts, n_best=n_best)
    ranked = [list(one.alternatives) for one in found]
    # A wider beam may find another best, so it is a search of its own, and only adds alternatives.
    if short := [row for row, hypotheses in enumerate(ranked) if len(hypotheses) < n_best]:
        wider = search([texts[row] for row in short], n_best=n_best, beam_size=n_best)
        for row, one in zip(short, wider, strict=True):
            ranked[row] += one.alternatives
    for item, one, hypotheses in zip(items, found, ranked, strict=True):
        item.text, item.alternatives = one.text, list(dict.fromkeys(h.text for h in hypotheses))[1:n_best]
        item.warnings += one.warnings
