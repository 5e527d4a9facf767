"""LibreTranslate's API on a real server, through its own clients and as other tools speak it."""

import json
import logging
import math
import re
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.parse import urlencode

import pytest
import urllib3
from deep_translator import LibreTranslator
from deep_translator.exceptions import AuthorizationException
from libretranslatepy import LibreTranslateAPI

from keras_transformer import Translator
from keras_transformer.languages.directions import Directions
from keras_transformer.server.app import Server
from keras_transformer.server.core.config import Limits
from keras_transformer.server.core.keys import Keys
from keras_transformer.server.core.service import RequestContext
from keras_transformer.server.core.status import ServingError
from keras_transformer.server.libretranslate import routes
from keras_transformer.server.libretranslate.routes import CpuLock
from tests.server.plain_http import PREDICT, answer, begin, fetch, finish, refusal
from tests.server.support import PATIENCE, publish, wait_until

TEXT, GERMAN = "She has counted two birds.", "Sie hat zwei Vögel gezählt."
LONG_GERMAN = "Ich glaube, dass er zwei Münzen gefunden hat."
SPANISH = "Los niños están jugando en el jardín detrás de la casa vieja."
ASK = {"q": TEXT, "source": "en", "target": "de"}
KEY = "open-sesame"
JSON = {"Content-Type": "application/json"}
EN_DE = [
    {"code": "de", "name": "German", "targets": []},
    {"code": "en", "name": "English", "targets": ["de"]},
]
OFFER = "On offer: en to de; en to de, fr; de to fr, zh-hant."


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="module")
def server(trained, several, exclaiming, tmp_path_factory):
    """A model that is no translator, one for en to de, and one with several directions."""
    folder = tmp_path_factory.mktemp("libre")
    publish(exclaiming, folder / "other", 1)
    paths = {"other": folder / "other", "ende": trained / "onnx", "several": several / "onnx"}
    configs = (
        f'config {{ name: "{n}" base_path: "{p}" model_platform: "tensorflow" }}' for n, p in paths.items()
    )
    (folder / "models.config").write_text(f"model_config_list {{ {' '.join(configs)} }}")
    with Server(config_file=folder / "models.config", rest_port=0) as server:
        yield server


@pytest.fixture(scope="module")
def locked(trained):
    with Server("ende", trained / "onnx", rest_port=0, api_keys=Keys([KEY])) as server:
        yield server


def post(server, **changes):
    return fetch(server.rest_address, "/translate", ASK | changes, JSON)


def translate(server, **changes):
    return answer(server.rest_address, "/translate", ASK | changes, JSON)


# Clients


@pytest.mark.parametrize(("name", "key"), [("server", None), ("server", "anything"), ("locked", KEY)])
def test_libretranslatepy(request, name, key):
    client = LibreTranslateAPI(f"http://{request.getfixturevalue(name).rest_address}", key)
    assert client.translate(TEXT, "en", "de") == client.translate(TEXT, "auto", "de") == GERMAN
    assert [one["name"] for one in client.languages()][:2] == ["German", "English"]
    assert client.detect(TEXT)[0]["language"] == "en"


@pytest.mark.parametrize("name", ["server", "locked"])
@pytest.mark.parametrize("source", ["en", "auto"])
def test_deep_translator(request, name, source):
    url = f"http://{request.getfixturevalue(name).rest_address}/"
    client = LibreTranslator(source, "de", api_key=KEY, custom_url=url)
    assert client.translate_batch([TEXT, f"{TEXT}\n{TEXT}"]) == [GERMAN, f"{GERMAN}\n{GERMAN}"]


def test_both_clients_see_a_wrong_key_refused(locked):
    url = f"http://{locked.rest_address}/"
    with pytest.raises(AuthorizationException):
        LibreTranslator("en", "de", api_key="wrong", custom_url=url).translate(TEXT)
    with pytest.raises(HTTPError, match="403"):
        LibreTranslateAPI(url, "wrong").translate(TEXT, "en", "de")


def test_requests_like_weblate_s(server):
    codes = [one["code"] for one in answer(server.rest_address, "/languages")]
    assert codes == ["de", "en", "fr", "zh-Hant"]
    assert translate(server, api_key="", q=[TEXT, "", " ", TEXT]) == {
        "translatedText": [GERMAN, "", " ", GERMAN]
    }


def test_requests_like_mastodon_s(server):
    assert answer(server.rest_address, "/languages", headers=JSON) == [
        {"code": "de", "name": "German", "targets": ["fr", "zh-Hant"]},
        {"code": "en", "name": "English", "targets": ["de", "fr"]},
        {"code": "fr", "name": "French", "targets": []},
        {"code": "zh-Hant", "name": "Chinese (Traditional)", "targets": []},
    ]
    page = '<p>{}</p><p><span translate="no">:smile:</span></p>'
    texts = [page.format("She has counted <b>two</b> birds."), TEXT]
    found = translate(server, q=texts, source="auto", format="html", api_key=None)
    assert found["translatedText"] == [page.format("Sie hat <b>zwei</b> Vögel gezählt."), GERMAN]
    assert [one["language"] for one in found["detectedLanguage"]] == ["en", "en"]
    assert all(90 < one["confidence"] <= 100 for one in found["detectedLanguage"])


def test_weblate_and_mastodon_send_their_key_only_with_a_text(locked):
    assert answer(locked.rest_address, "/languages", headers=JSON) == EN_DE
    assert translate(locked, q=[TEXT], api_key=KEY) == {"translatedText": [GERMAN]}


def test_requests_like_discourse_s(locked):
    def send(path, **fields):
        return answer(locked.rest_address, path, urlencode(fields | {"api_key": KEY}).encode())

    [found] = send("/detect", q=TEXT)
    assert found["language"] in [one["code"] for one in answer(locked.rest_address, "/languages")]
    translated = send("/translate", q=f"<p>{TEXT}</p>", source=found["language"], target="de", format="html")
    assert translated == {"translatedText": f"<p>{GERMAN}</p>"}


def test_detect_names_any_language_and_one_on_offer_by_its_listed_code(server, locked):
    def detect(server, q):
        [found] = answer(server.rest_address, "/detect", {"q": q, "api_key": KEY})
        assert sorted(found) == ["confidence", "language"] and 0 <= found["confidence"] <= 100
        return found["language"]

    texts = [TEXT, LONG_GERMAN, SPANISH, [SPANISH, "OK"], "Warm winter jacket", "42"]
    assert [detect(locked, q) for q in texts] == ["en", "de", "es", "es", "en", "en"]
    assert detect(server, "孩子們正在老房子後面的花園裡玩耍。") == "zh-Hant"
    assert refusal(fetch(server.rest_address, "/detect", {"q": ""}))[0] == 400


@pytest.mark.parametrize("q", ["test", ["test"]], ids=["older", "newer"])
def test_weblate_can_be_set_up_without_english_to_german(locked, monkeypatch, q):
    assert translate(locked, q=q, api_key=KEY)["translatedText"] != q  # A model that can translate it does.
    monkeypatch.setattr(locked.service, "translators", lambda: {"ende": Directions(("fr", "es"))})
    warnings = [["untranslated"]] if q == ["test"] else ["untranslated"]
    assert translate(locked, q=q, api_key=KEY) == {"translatedText": q, "warnings": warnings}
    assert post(locked, q=q, api_key="wrong").status == 403
    for other in {"q": TEXT}, {"q": ["test", TEXT]}, {"q": q, "target": "ja"}:
        assert refusal(post(locked, api_key=KEY, **other))[0] == 400
    monkeypatch.setattr(locked.service, "translators", dict)
    assert "no translator is loaded" in refusal(post(locked, q=q, api_key=KEY))[1]


# Parameters


def encodings(fields):
    """The path, body and headers of each way to send them."""
    multipart, content_type = urllib3.encode_multipart_formdata(fields)
    return [
        (f"/translate?{urlencode(fields)}", b"", {}),
        ("/translate", urlencode(fields).encode(), {"Content-Type": "application/x-www-form-urlencoded"}),
        ("/translate", multipart, {"Content-Type": content_type}),
        (f"/translate?target=ja&{urlencode(fields[-1:])}", urlencode(fields[:-1]).encode(), {}),
    ]


def test_every_encoding_carries_the_same_text_and_key(locked):
    text = "Größe: 1+1 & 100% 語\r\n--x " * 300
    fields = [("q", text), ("q", "b"), ("source", "de"), ("target", "de"), ("api_key", KEY)]
    as_curl_does = json.dumps(dict(fields) | {"q": [text, "b"]}, ensure_ascii=False).encode()
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    for request in [*encodings(fields), ("/translate", as_curl_does, form)]:
        assert answer(locked.rest_address, *request) == {"translatedText": [text, "b"]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"q": q}, "q is missing or empty") for q in (None, "", [])),
        *(({"q": q}, "q must be a string") for q in (5, [TEXT, None], [[TEXT]], {"a": TEXT})),
        ({"source": None}, "source must be"),
        ({"target": ["de"]}, "target must be"),
        ({"target": "d" * 99}, "target must be"),
        ({"format": "markdown"}, "format must be"),
        *(({"alternatives": n}, "alternatives must be") for n in (-1, 1.5, "two", True)),
        ({"target": "ja"}, f"No model translates from en to ja. {OFFER}"),
        ({"source": "fr", "q": " "}, f"No model translates from fr to de. {OFFER}"),
        ({"source": "auto", "target": "ja"}, f"No model translates to ja. {OFFER}"),
        ({"source": "auto", "q": [SPANISH, "Sí"]}, "seems to be in Spanish"),
        ({"q": ["a"] * 1001}, "limit of 1,000"),
        ({"q": ["é" * 300_000] * 2}, "limit of 1,000,000 bytes"),
        ({"q": "a" * 200_001, "format": "html"}, "limit of 200,000 bytes"),
        ({"q": ["<p>" * 2501] * 2, "format": "html"}, "limit of 5,000"),
        *(({"q": "<b>a" * 200, "format": "html", "source": one}, "nested") for one in ("en", "auto")),
    ],
)
def test_what_is_refused(server, changes, message):
    status, error = refusal(post(server, **changes))
    assert status == 400 and message in error


MULTIPART = {"Content-Type": "multipart/form-data; boundary=x"}
PART = b'--x\r\nContent-Disposition: form-data; name="q"'
BAD_BODIES = {
    "not valid JSON": (b'{"q": ', JSON),
    "must be an object": (b"[]", JSON),
    "nested too deeply": (b"[" * 50_000, JSON),
    "opening brackets": (b"[" + b"[]," * 200_000, JSON),
    "JSON is not UTF-8": (b'{"q": "\xe9"}', JSON),
    "parameters are not UTF-8": (b"q=%E9", {}),
    "over 1,032 parameters": (b"q=a&" * 500_000, {}),
    "Send fewer texts": ((PART + b"\r\n\r\na\r\n") * 2000, MULTIPART),
    "not a multipart form": (PART + b"\r\n\r\ncut short", MULTIPART),
    "multipart form of": (PART + b"; a=b" * 500_000 + b"\r\n\r\na\r\n--x--\r\n", MULTIPART),
    "form of UTF-8 texts": (b"\n" * 3_000_000 + PART + b"\r\n\r\na\r\n--x--\r\n", MULTIPART),
    "a multipart form": (PART + b"\r\n\r\na\r\n--x--\r\n", {"Content-Type": "multipart/form-data"}),
    "body is over the limit": (b" " * 4_000_001, JSON),
}


@pytest.mark.parametrize("message", BAD_BODIES)
def test_a_bad_body_is_refused_and_without_a_key_is_403(server, locked, message):
    status, error = refusal(fetch(server.rest_address, "/translate", *BAD_BODIES[message]))
    assert status == 400 and message in error
    assert fetch(locked.rest_address, "/translate", *BAD_BODIES[message]).status == 403


# Answers


def test_each_direction_reaches_its_model_whatever_the_text_begins_with(server, several):
    local, texts = Translator.load(several / "onnx"), [TEXT, ">>de<< The village has ten inhabitants."]
    seen = set()
    for source, target in ("en", "fr"), ("de", "fr"), ("de", "zh-hant"):
        wanted = [one.text for one in local.search([f">>{source}:{target}<< {text}" for text in texts])]
        assert translate(server, q=texts, source=source, target=target)["translatedText"] == wanted
        seen.add(tuple(wanted))
    assert len(seen) == 3


def test_auto_chooses_text_by_text(server):
    found = translate(server, q=[TEXT, LONG_GERMAN], source="auto", target="fr")
    assert [one["language"] for one in found["detectedLanguage"]] == ["en", "de"]
    alone = [
        translate(server, q=q, source=code, target="fr") for q, code in ((TEXT, "en"), (LONG_GERMAN, "de"))
    ]
    assert found["translatedText"] == [one["translatedText"] for one in alone]


def test_a_text_in_the_target_or_in_no_language_on_offer_stays_as_it_is(server):
    found = translate(server, q=[TEXT, LONG_GERMAN, SPANISH], source="auto")
    assert found["translatedText"] == [GERMAN, LONG_GERMAN, SPANISH]
    assert [one["language"] for one in found["detectedLanguage"]] == ["en", "de", "es"]
    assert found["warnings"] == [[], [], ["untranslated"]]


def test_with_one_source_auto_means_that_and_warns_of_a_doubt(locked):
    found = translate(locked, source="auto", api_key=KEY)
    assert found == {"translatedText": GERMAN, "detectedLanguage": {"confidence": 100, "language": "en"}}
    found = translate(locked, q=SPANISH, source="auto", api_key=KEY)
    assert (
        found["detectedLanguage"] == {"confidence": 0, "language": "en"} and "language" in found["warnings"]
    )


def test_alternatives_are_others_than_the_best_even_beyond_the_stored_beam(server, trained):
    [wanted] = Translator.load(trained / "onnx").search([TEXT], n_best=3)
    others = [one.text for one in wanted.alternatives[1:]]
    assert translate(server, alternatives="2") == {"translatedText": GERMAN, "alternatives": others}
    found = translate(server, q=[TEXT, ""], alternatives=99)
    many, none = found["alternatives"]
    assert found["translatedText"] == [GERMAN, ""] and none == []
    assert many[:2] == others and GERMAN not in many and 4 < len(set(many)) == len(many) <= 15
    assert translate(server, alternatives=2, format="html") == {"translatedText": GERMAN, "alternatives": []}


def test_warnings_are_passed_on(server):
    html = f'<p>{TEXT}</p><p lang="es">{SPANISH}</p>'
    assert translate(server, q=html, format="html")["warnings"] == ["untranslated"]


def test_a_new_version_changes_the_offer(trained, several, tmp_path):
    publish(trained / "onnx/1", tmp_path, 1)
    with Server("ende", tmp_path, rest_port=0, poll_seconds=0.01) as server:
        assert answer(server.rest_address, "/languages") == EN_DE
        publish(several / "onnx/1", tmp_path, 2)
        wait_until(lambda: post(server, target="fr").status == 200)


def test_a_saved_model_answers_too(export_server):
    found = translate(export_server("export"), alternatives=1)
    assert (found["translatedText"], len(found["alternatives"])) == (GERMAN, 1)


# Keys and load


@pytest.mark.parametrize("key", [None, "", "wrong", 5, [KEY], "\ud800"], ids=ascii)
@pytest.mark.parametrize("path", ["/translate", "/detect"])
def test_nothing_is_told_without_a_key(locked, path, key):
    status, error = refusal(fetch(locked.rest_address, path, ASK | {"target": "ja", "api_key": key}))
    assert status == 403 and "API key" in error and "offer" not in error


def test_the_key_may_be_in_the_query_or_the_header(locked):
    header = {"Authorization": f"Bearer {KEY}"}
    assert fetch(locked.rest_address, "/translate", ASK).status == 403
    assert answer(locked.rest_address, f"/translate?api_key={KEY}", ASK) == {"translatedText": GERMAN}
    assert answer(locked.rest_address, "/translate?api_key=stale", ASK, header) == {"translatedText": GERMAN}


def test_nothing_that_a_client_sends_is_logged(several, caplog, recwarn):
    caplog.set_level(logging.DEBUG)
    with Server("ende", several / "onnx", rest_port=0, api_keys=Keys([KEY])) as server:
        translate(server, q=f"<html lang=secret><p>{TEXT}", format="html", api_key=KEY)
        assert post(server, api_key="secret").status == 403
        bad_header = PART + b"; secret\r\n\r\na\r\n--x--\r\n"
        assert fetch(server.rest_address, "/translate", bad_header, MULTIPART).status == 403
    said = caplog.text + "".join(str(one.message) for one in recwarn)
    assert not any(word in said for word in ("secret", KEY, "birds"))


def test_the_server_s_limits_hold(trained):
    limits = Limits(rows=2, text_bytes=60, requests=1, request_bytes=1000)
    with Server("ende", trained / "onnx", rest_port=0, limits=limits, rest_timeout_seconds=1) as server:
        for q, limit in (["a"] * 3, "2"), ("a" * 61, "60"), ("a" * 1000, "1,000"):
            status, error = refusal(post(server, q=q))
            assert status == 400 and f"limit of {limit}" in error
        with server.service.translating("ende", RequestContext(math.inf, "REST", Future())):
            assert refusal(post(server))[0] == 429


def test_a_request_waits_for_room_and_holds_none_meanwhile(trained):
    def refused_tries():
        counts = re.findall(r'status="UNAVAILABLE"} (\d+)', server.service.metrics.text().decode())
        return sum(map(int, counts))

    options = {"rest_port": 0, "limits": Limits(requests=1), "rest_timeout_seconds": PATIENCE}
    with Server("ende", trained / "onnx", **options) as server:
        with server.service.translating("ende", RequestContext(math.inf, "REST", Future())):
            waiting = begin(server.rest_address, "/translate", ASK)
            wait_until(lambda: refused_tries() >= 2)
            assert server.service.in_progress == 1
            assert answer(server.rest_address, "/languages") == EN_DE
            assert fetch(server.rest_address, PREDICT, {"instances": [TEXT]}).status == 503
        assert finish(waiting).json == {"translatedText": GERMAN}


def test_large_requests_take_turns_which_small_ones_skip_and_gone_ones_never_get(server, monkeypatch):
    read, parsing, go_on, waiting, ended = routes.TranslateRequest.read, [], threading.Event(), [], []

    def slowly(parameters, limits):
        if len(parameters["q"]) > 5000:
            parsing.append(parameters["q"][0])
            go_on.wait(PATIENCE)
        return read(parameters, limits)

    class Watched(CpuLock):
        def __enter__(self):
            waiting.append(self)
            try:
                return super().__enter__()
            except ServingError as error:
                ended.append(error.code.name)
                raise

    monkeypatch.setattr(routes.TranslateRequest, "read", slowly)
    monkeypatch.setattr(routes, "CpuLock", Watched)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(translate, server, q="a" * 6000, source="de")
        try:
            wait_until(lambda: parsing)
            second = begin(server.rest_address, "/translate", ASK | {"q": "b" * 6000})
            wait_until(lambda: len(waiting) == 2)
            assert translate(server) == {"translatedText": GERMAN}
            second.close()
            wait_until(lambda: ended == ["CANCELLED"])
        finally:
            go_on.set()
        assert first.result() == {"translatedText": "a" * 6000} and parsing == ["a"]


def test_a_large_request_gives_up_its_turn_while_the_model_works(server, monkeypatch):
    run, large, found = server.service.run, " " * 6000, []

    def with_another_request(*arguments):
        found.append(post(server, q=large).status)
        return run(*arguments)

    monkeypatch.setattr(server.service, "run", with_another_request)
    assert translate(server, q=[TEXT, large])["translatedText"] == [GERMAN, large]
    assert found == [200]


def test_waiting_for_a_turn_ends_at_the_deadline():
    with (lock := threading.Lock()), pytest.raises(ServingError, match="deadline passed"):
        CpuLock(lock, RequestContext(time.monotonic() + 0.05, "REST", Future())).__enter__()
