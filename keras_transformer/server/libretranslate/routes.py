"""The routes `/translate`, `/detect` and `/languages`."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from aiohttp import web
from aiohttp.multipart import BadContentDispositionHeader, BadContentDispositionParam
from grpc import StatusCode

from keras_transformer.errors import Adapted, UserError
from keras_transformer.languages.directions import LanguageRequest
from keras_transformer.languages.tags import english_name
from keras_transformer.server.core.http import HandlerPool, json_response, unguarded
from keras_transformer.server.core.keys import Keys, bearer
from keras_transformer.server.core.service import RequestContext, Service
from keras_transformer.server.core.status import ServingError, invalid
from keras_transformer.server.core.translating import ServedTranslator
from keras_transformer.server.libretranslate import detection
from keras_transformer.server.libretranslate.detection import Detected
from keras_transformer.server.libretranslate.language_index import (
    LanguageIndex,
    ModelDirection,
    standard_code,
)
from keras_transformer.server.libretranslate.parameters import (
    Parameters,
    TranslateRequest,
    body_parameters,
    form_parameters,
    text_to_detect,
)

_SMALL_BYTES = 4096  # a request up to this size does not wait for the CPU lock
_POLL_SECONDS = 0.1
# For these errors, LibreTranslate's clients expect another status than TF Serving's.
_STATUS = {StatusCode.UNAUTHENTICATED: 403, StatusCode.UNAVAILABLE: 429}
_NEEDS_KEY = "This server needs an API key. Send it as the parameter api_key."
# Weblate saves its settings only if this request succeeds, whatever languages the server lists.
_WEBLATE_PROBE = (["test"], "en", "de")

_Route = Callable[[Parameters, RequestContext, "CpuLock"], object]


def routes(service: Service, pool: HandlerPool, keys: Keys) -> list[web.RouteDef]:
    # These warnings quote a page's `lang` or a form's headers. Nothing that a client sends may be logged.
    warnings.filterwarnings("ignore", r"texts\[\d+\] states ", Adapted)
    for category in (BadContentDispositionHeader, BadContentDispositionParam):
        warnings.simplefilter("ignore", category)
    api = _Api(service, pool, keys)
    languages = unguarded(partial(api.languages))  # A bound method cannot take the mark.
    return [
        web.post("/translate", unguarded(partial(api.handle, api.translate))),
        web.post("/detect", unguarded(partial(api.handle, api.detect))),
        web.get("/languages", languages),
        web.post("/languages", languages),
    ]


@dataclass
class _Item:
    """The answer for one text. Until it is translated, `text` is the source."""

    text: str
    alternatives: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class CpuLock:
    """One request's hold on the shared `lock`, as a context manager. A request with no lock never waits.

    The lock covers long work in Python, so that many large requests slow the others no more than one does.
    """

    def __init__(self, lock: "threading.Lock | None", context: RequestContext) -> None:
        self._lock, self._context, self._held = lock, context, False

    def __enter__(self) -> Self:
        self.check()
        while self._lock and not self._lock.acquire(timeout=_POLL_SECONDS):
            self.check()
        self._held = True
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock and self._held:
            self._lock.release()
        self._held = False

    @contextmanager
    def released(self) -> Iterator[None]:
        """Let other requests have the lock during the block. After an error it is not taken again."""
        self.__exit__()
        yield
        self.__enter__()

    def check(self) -> None:
        self._context.check()


class _Api:
    """The routes. Every method that is not a coroutine runs on a thread of the pool."""

    def __init__(self, service: Service, pool: HandlerPool, keys: Keys) -> None:
        self._service, self._handlers, self._keys = service, pool, keys
        self._large_requests = threading.Lock()
        self._last_index = LanguageIndex({})

    async def languages(self, request: web.Request) -> web.Response:
        """It needs no key, as in LibreTranslate: Weblate, Mastodon and Discourse send none to this route."""
        return await self._answer(request, lambda _body, _context: json_response(self._index().languages()))

    async def handle(self, route: _Route, request: web.Request) -> web.Response:
        """Answer a route that takes parameters and a key."""
        query, headers = request.rel_url.raw_query_string.encode(errors="surrogateescape"), request.headers

        def work(body: bytearray, context: RequestContext) -> web.Response:
            lock = self._large_requests if len(body) + len(query) > _SMALL_BYTES else None
            with CpuLock(lock, context) as cpu_lock:
                key = bearer(headers.get("Authorization"))
                parameters = self._admitted(query, body, headers.get("Content-Type", ""), key)
                return json_response(route(parameters, context, cpu_lock))

        return await self._answer(request, work)

    async def _answer(
        self, request: web.Request, work: Callable[[bytearray, RequestContext], web.Response]
    ) -> web.Response:
        try:
            # These clients do not try again, and after one 429 Weblate stays away for 30 minutes.
            return await self._handlers.answer(request, work, patient=True)
        except web.HTTPRequestEntityTooLarge as error:
            return json_response({"error": error.text}, 400)
        except ServingError as error:
            if error.code not in _STATUS:
                raise
            return json_response({"error": error.message}, _STATUS[error.code])

    def detect(self, parameters: Parameters, _context: RequestContext, _cpu_lock: CpuLock) -> object:
        """A language on offer gets its code in `/languages`, since Discourse looks it up there."""
        text, index = text_to_detect(parameters, self._service.limits), self._index()
        if not index.codes:
            raise index.refusal("There are no languages to choose from.")
        sources = sorted(index.sources)
        [found] = detection.detect([text], index.codes, sources[0])
        if not found.foreign and found.language not in sources:
            # As with `auto`, it takes more evidence to say that a text is in a target language already.
            [found] = detection.detect([text], sources, found.language)
        return [_described(found)]

    def translate(self, parameters: Parameters, context: RequestContext, cpu_lock: CpuLock) -> object:
        request, index = TranslateRequest.read(parameters, self._service.limits), self._index()
        items = [_Item(text) for text in request.texts]
        detected = (
            [Detected(request.source, 1.0)] * len(items)
            if request.source
            else _detect(request, index, cpu_lock)
        )
        sources = {one.language for one in detected if not one.foreign}
        try:
            directions = {source: index.choose(source, request.target) for source in sources}
        except ServingError:
            if not index.codes or (request.texts, request.source, request.target) != _WEBLATE_PROBE:
                raise
            directions, detected = {}, [one._replace(foreign=True) for one in detected]
        groups = defaultdict[ModelDirection, list[_Item]](list)
        for item, one in zip(items, detected, strict=True):
            if one.foreign:
                item.warnings.append("untranslated")
            elif item.text.strip() and (direction := directions[one.language]):
                groups[direction].append(item)
            if one.doubtful and item.text.strip():
                item.warnings.append("language")
        for direction, group in groups.items():
            cpu_lock.check()
            with self._service.translating(direction.model, context, cpu_lock.released) as served:
                _fill(group, served, direction, request)

        columns: dict[str, list[Any]] = {"translatedText": [item.text for item in items]}
        if not request.source:
            columns["detectedLanguage"] = [_described(one) for one in detected]
        if request.alternatives:
            columns["alternatives"] = [item.alternatives for item in items]
        if any(item.warnings for item in items):
            columns["warnings"] = [item.warnings for item in items]
        return columns if request.is_list else {name: column[0] for name, column in columns.items()}

    def _admitted(self, query: bytes, body: bytearray, content_type: str, key: str | None) -> Parameters:
        """The parameters, if the request has a valid key. Those in the body override those in the query."""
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

    def _index(self) -> LanguageIndex:
        """The index is rebuilt only when the models change, since NLLB alone has 40,000 directions."""
        index, models = self._last_index, self._service.translators()
        if list(index.models.items()) != list(models.items()):
            self._last_index = index = LanguageIndex(models)
        return index


def _described(found: Detected) -> dict[str, object]:
    return {"confidence": round(100 * found.confidence, 1), "language": standard_code(found.language)}


def _detect(request: TranslateRequest, index: LanguageIndex, cpu_lock: CpuLock) -> list[Detected]:
    """Each text's language. It is an error if most of the prose is in one that no model translates."""
    if not (sources := index.sources_of(request.target)):
        raise index.refusal(f"No model translates to {request.target}.")
    texts = request.texts
    if request.format == "html":
        try:
            texts = [detection.html_prose(text, f"q[{row}]") for row, text in enumerate(texts)]
        except UserError as error:
            raise invalid(str(error)) from None
    cpu_lock.check()
    if len(index.sources) == 1:
        return detection.assume(texts, sources[0], request.target)
    detected = detection.detect(texts, sources, request.target)
    foreign = [(len(text), one.language) for text, one in zip(texts, detected, strict=True) if one.foreign]
    if 2 * sum(length for length, _ in foreign) > sum(map(len, texts)):
        _, language = max(foreign)
        raise index.refusal(
            f"The text seems to be in {english_name(language)}, and no model translates from {language} to "
            f"{request.target}. If it is in another language, give that as source."
        )
    return detected


def _fill(
    items: list[_Item], served: ServedTranslator, direction: ModelDirection, request: TranslateRequest
) -> None:
    """Translate the items in place."""
    asked = LanguageRequest(direction.source, direction.target)
    search = partial(served.translate, asked=asked, format=request.format)
    texts = [item.text for item in items]
    n_best = 1 if request.format == "html" else 1 + request.alternatives
    found = search(texts, n_best=n_best)
    ranked = [list(one.alternatives) for one in found]
    # A wider beam could change the best translation, so it runs as a second search that adds alternatives.
    if short := [row for row, hypotheses in enumerate(ranked) if len(hypotheses) < n_best]:
        wider = search([texts[row] for row in short], n_best=n_best, beam_size=n_best, is_repeat=True)
        for row, one in zip(short, wider, strict=True):
            ranked[row] += one.alternatives
    for item, one, hypotheses in zip(items, found, ranked, strict=True):
        item.text, item.alternatives = one.text, list(dict.fromkeys(h.text for h in hypotheses))[1:n_best]
        item.warnings += one.warnings
