"""The playground in headless Chromium, on real exports."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from itertools import product

import pytest
from playwright.sync_api import expect

from keras_transformer import Client
from keras_transformer.server.app import Server
from keras_transformer.server.playground.sentences import DOUBTFUL
from tests.browser import chromium, needs_chromium
from tests.server.support import PATIENCE, publish

pytestmark = needs_chromium
needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")

MODELS, PLAN, TRANSLATE = "**/playground/models", "**/playground/plan", "**/playground/translate"
PHONE = {"width": 320, "height": 640}


@pytest.fixture(scope="module")
def server(trained, several, exclaiming, tmp_path_factory):
    folder = tmp_path_factory.mktemp("playground")
    publish(exclaiming, folder / "other", 1)
    models = {"ende": trained / "onnx", "it's/many": several / "onnx", "other": folder / "other"}
    configs = "".join(
        f'config {{ name: "{name}" base_path: "{path}" model_platform: "tensorflow" }}'
        for name, path in models.items()
    )
    (folder / "models.config").write_text(f"model_config_list {{ {configs} }}")
    with Server(config_file=folder / "models.config", rest_port=0, rest_timeout_seconds=PATIENCE) as server:
        yield server


@pytest.fixture(scope="module")
def context():
    """One for all tests, because starting one is slow and the page stores nothing beyond its tab."""
    expect.set_options(timeout=1000 * PATIENCE)
    permissions = ["clipboard-read", "clipboard-write"]
    with chromium() as browser, browser.new_context(permissions=permissions) as context:
        yield context


@contextmanager
def tab(context, server):
    """Fails the test if the page throws, breaks its security policy, or asks another host for anything."""
    origin, faults = f"http://{server.rest_address}/", []
    with context.new_page() as page:
        page.set_default_timeout(1000 * PATIENCE)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
        page.response = page.goto(origin)
        settled(page)
        yield page
    assert not faults


@pytest.fixture
def page(context, server):
    with tab(context, server) as page:
        yield page


def settled(page):
    expect(page.locator("#result")).to_have_attribute("aria-busy", "false")


def translate(page, text, glossary=""):
    page.fill("#glossary", glossary)
    page.fill("#text", text)
    page.keyboard.press("Control+Enter")
    settled(page)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def copied(page, button="#copy-translation"):
    page.click(button)
    expect(page.locator(button)).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def echo(route):
    """Answers as a model that copies its text."""
    found = []
    for sentence in route.request.post_data_json["sentences"]:
        text = sentence.rstrip()
        words = [
            {"before": " " if index else "", "text": word, "source": word, "probability": 0.9}
            for index, word in enumerate(text.split())
        ]
        rest = {"after": "", "alternatives": [{"text": text, "score": -1}], "warnings": []}
        found.append({"text": text, "words": words, "gap": sentence[len(text) :], **rest})
    route.fulfill(json={"sentences": found})


def in_a_shell(script, folder, **variables):
    environment = {**os.environ, "no_proxy": "*", **variables}
    done = subprocess.run(["sh"], input=script.encode(), cwd=folder, env=environment, capture_output=True)
    return json.loads(done.stdout)


def offer(page, directions, names):
    """Reload, with a list of models that says this of `ende`."""
    answer = {"models": ["ende"], "directions": {"ende": directions}, "language_names": names}
    page.route(MODELS, lambda route: route.fulfill(json=answer))
    page.reload()
    settled(page)


def test_the_page_shows_what_the_model_gives_over_grpc(page, server):
    # An emoji is one character to the model and two to JavaScript, and here it is on both sides.
    text = "🐕 dog twenty-one quickly vexes jumpy zebras"
    with Client(server.address, "ende") as client:
        (found,) = client.search([text], n_best=3, beam_size=3, glossary={"dog": "🐩 Hund"}, align=True)
    page.select_option("#beam", "3")
    translate(page, text, "dog => 🐩 Hund\n")

    assert "🐩 Hund" in found.text
    assert texts(page, ".sentence") == [found.text] == [copied(page)]
    assert texts(page, "#alternatives span") == [each.text for each in found.alternatives]
    scores = [float(score) for score in texts(page, "#alternatives data")]
    assert scores == pytest.approx([each.score for each in found.alternatives], abs=0.006)

    written = [found.text[word.start : word.end] for word in found.words]
    assert texts(page, "#map .word") == written
    attended = [text[word.source_start : word.source_end] for word in found.words]
    origins = [word if word in ("🐕", "-") else one for word, one in zip(written, attended, strict=True)]
    assert texts(page, "#map .origin") == origins
    term = {written.index("🐩"), written.index("🐩") + 1}  # the model may give Hund an ending
    kinds = [certainty.split()[-1] for certainty in texts(page, "#map small")]
    special = {written.index("🐕"): "copied", **dict.fromkeys(term, "glossary")}
    assert kinds == [special.get(place, "sure") for place in range(len(written))]

    unlikely = [place for place, word in enumerate(found.words) if word.confidence < DOUBTFUL]
    marked = [written[place] for place in unlikely if place not in term and written[place].isalnum()]
    assert term <= set(unlikely) and marked
    assert texts(page, "#translation mark") == marked


def test_an_ordinary_sentence_has_no_marks_and_its_figures_are_explained(page):
    translate(page, "She has counted two birds.")
    assert page.locator("#translation mark").count() == 0 and not page.is_visible("#legend")
    assert "how many drafts" in page.inner_text("#form")
    assert "Nearer 0 is likelier" in page.inner_text("#ranking")
    assert "how sure the model was" in page.inner_text("#alignment")


def test_a_copied_span_is_one_word_and_its_own_source(page):
    address = "https://example.com/a?b=1"
    translate(page, f"She has counted two birds at {address} with {{name}}.")
    shown = list(zip(*(texts(page, f"#map {part}") for part in (".word", ".origin", "small")), strict=True))
    assert sorted(one for one in shown if one[2] == "copied") == [
        (span, span, "copied") for span in (address, "{name}")
    ]
    assert "/" not in texts(page, "#map .word") and address in copied(page)


def test_a_glossary_line_may_end_in_a_comma(page):
    translate(page, "He has one house.", "house = Gebäude")
    wanted = copied(page)
    translate(page, "He has one house.", "house = Gebäude,")
    assert copied(page) == wanted and '"house\\tGebäude"' in page.text_content("#curl")


def test_languages_are_shown_and_chosen(page, server):
    text = "She has counted two birds."
    assert page.inner_text("#only-direction") == "English → German" and not page.is_visible("#languages")
    page.select_option("#model", "it's/many")
    assert texts(page, "#source option") == ["English", "German"]
    assert texts(page, "#target option") == ["French", "German"]
    page.select_option("#source", "de")
    assert texts(page, "#target option") == ["Chinese (HANT)", "French"]

    def shown(typed):
        translate(page, typed)
        return page.text_content("#direction"), float(
            page.locator("#alternatives data").first.get_attribute("value")
        )

    with Client(server.address, "it's/many") as client:
        de_fr, en_de = client.search([f">>de:fr<< {text}", f">>en:de<< {text}"])
    assert de_fr.score != pytest.approx(en_de.score, abs=1e-3)
    assert shown(text) == ("German → French", pytest.approx(de_fr.score, abs=1e-4))
    # The menu's source, German, cannot go with this tag.
    assert shown(f">>de<< {text}") == ("English → German", pytest.approx(en_de.score, abs=1e-4))
    assert shown(f">>fr<< {text}")[0] == "German → French"
    translate(page, ">>ja<< Hello")
    assert "It has: en to de, fr; de to fr, zh-hant." in page.text_content("#error")


def test_two_hundred_languages(page):
    codes = ["".join(letters) for letters in product("abcdefghij", "ab", "abcdefghij")]
    groups = [{"sources": codes, "targets": codes}]
    names = {code: f"{code[::-1]}ish, as it is spoken in a land far away" for code in codes}
    page.set_viewport_size(PHONE)
    offer(page, {"default": ["aab", "jbj"], "reads_tags": True, "groups": groups}, names)
    assert texts(page, "#source option") == sorted(names.values())
    assert page.locator("#target option").count() == 199
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    page.click("#swap")
    with page.expect_request(PLAN) as sent:
        translate(page, "one")
    assert (sent.value.post_data_json["source"], sent.value.post_data_json["target"]) == ("jbj", "aab")


def test_a_model_without_languages(page):
    translate(page, "one")
    offer(page, {"default": None, "reads_tags": False, "groups": []}, {})
    assert page.inner_text("#only-direction") == "Languages not recorded"
    assert page.text_content("#translation") and not page.is_visible("#languages")


def test_a_model_that_is_no_export_of_ours(page):
    translate(page, "one")
    page.select_option("#model", "other")
    expect(page.locator("#error")).to_contain_text("not written by `keras-transformer export`")


def test_a_warning_follows_its_sentence_and_is_not_copied(page):
    long_term = " ".join(["dog"] * 13)
    text = f"She has counted two birds. He has one {long_term}. She has counted ten birds."
    translate(page, text, f"{long_term} = Rudel")
    assert "more than 12 words" in page.locator(".warning.term").text_content(timeout=20_000)
    order = page.locator("#translation > *").evaluate_all("all => all.map(one => one.classList[0])")
    assert order == ["sentence", "sentence", *["warning"] * (len(order) - 3), "sentence"]
    assert copied(page) == " ".join(texts(page, ".sentence"))


def test_a_half_typed_glossary_line_keeps_the_result(page):
    translate(page, "He has one house.", "house => Gebäude\ncat -> Katze")
    before = copied(page)
    assert "Gebäude" in before and ">" not in before
    assert page.inner_text("#glossary-notes").startswith("Not found in the text: cat.")
    page.fill("#glossary", "house => Gebäude\ndog =")
    expect(page.locator("#glossary-notes")).to_contain_text("Line 2 is left out")
    assert copied(page) == before and not page.is_visible("#error")


def test_copying_without_the_clipboard_api(page):
    translate(page, "one")
    page.evaluate("() => { navigator.clipboard.writeText = undefined }")  # as over plain HTTP
    assert copied(page) == page.text_content(".sentence")


def test_a_reload_keeps_the_form(page):
    page.select_option("#model", "it's/many")
    page.select_option("#target", "fr")
    page.select_option("#beam", "2")
    translate(page, "one\ntwo", "one = eins")
    before = copied(page)
    page.reload()
    assert copied(page) == before
    values = [page.input_value(f"#{name}") for name in ("model", "target", "beam", "text", "glossary")]
    assert values == ["it's/many", "fr", "2", "one\ntwo", "one = eins"]


def test_markup_stays_text(page):
    markup = '<img src=x onerror="alert(1)">'
    translate(page, f"one {markup}", "one\t<b>x</b>\n<i>y</i>\tz")
    assert "<b>x</b>" in page.text_content("#translation")
    assert "<i>y</i>" in page.text_content("#glossary-notes")
    assert page.locator("main img, main i, #translation b").count() == 0
    page.route(PLAN, lambda route: route.fulfill(status=400, json={"error": markup}))
    translate(page, markup)
    assert page.text_content("#error") == f"{markup} (HTTP 400)"
    policy = page.response.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'; script-src 'sha256-") and "unsafe" not in policy


@needs_curl
def test_the_curl_line_repeats_the_request_in_a_shell(page, tmp_path):
    text = "one's \"two\" $(touch a) `touch b` '; touch c; ' \\ !! é\u202e\x7f\nthree"
    page.select_option("#model", "it's/many")
    page.select_option("#target", "fr")
    translate(page, text, "three => drei")
    line = copied(page, "#copy")
    assert line.isprintable()
    [sent] = in_a_shell(f'curl() {{ printf %s "$3"; }}; {line}', tmp_path)["instances"]
    assert (sent["text"], sent["glossary"]) == (f">>en:fr<< {text}", "three\tdrei")
    assert in_a_shell(line, tmp_path)["predictions"][0]["translations"][0] == copied(page)
    assert not list(tmp_path.iterdir())


def test_errors_are_shown_until_they_pass(page):
    def error(text="one"):
        translate(page, text)
        assert page.is_visible("#error") != bool(page.text_content("#translation")) or not text
        return page.text_content("#error")

    assert error() == ""
    page.route(TRANSLATE, lambda route: route.abort())
    assert "cannot be reached" in error()
    page.route(TRANSLATE, lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"))
    assert "HTTP 502" in error()
    assert error(text="") == ""
    page.unroute(TRANSLATE)
    assert error() == ""


def test_an_error_is_on_a_phone_s_screen(page):
    page.set_viewport_size({"width": 320, "height": 400})
    page.route(PLAN, lambda route: route.fulfill(status=400, json={"error": "No such direction. " * 100}))
    page.fill("#text", "one\n" * 30)
    page.click("#translate")
    settled(page)
    assert page.evaluate("scrollY") > 150
    expect(page.locator("#error")).to_be_in_viewport(ratio=1, timeout=5000)


@pytest.mark.parametrize("lines", [1, 30])
def test_the_text_and_its_translation_share_a_phone_s_screen(page, lines):
    page.set_viewport_size(PHONE)
    page.route(TRANSLATE, echo)
    page.select_option("#model", "it's/many")  # Its menus of languages take the most room.
    page.fill("#text", "He has one.\n" * lines)
    settled(page)
    assert page.evaluate("scrollY") == 0
    for part in page.locator("#text"), page.locator(".sentence").first:
        expect(part).to_be_in_viewport(ratio=1, timeout=5000)


def test_by_keyboard_alone(page):
    expect(page.locator("#text")).to_be_focused()
    page.keyboard.type("He has one. She has two.")
    page.keyboard.press("Control+Enter")
    settled(page)
    stops = []
    for _ in range(8):
        page.keyboard.press("Tab")
        stops.append(page.evaluate("document.activeElement.id"))
        if stops[-1] == "next":
            page.keyboard.press("Enter")
    assert stops == ["glossary", "beam", "translate", "copy-translation", "previous", "next", "copy", "curl"]
    assert page.text_content("#chosen-source") == "She has two."
    assert texts(page, "#alternatives span")[0] == texts(page, ".sentence")[1]
    page.locator(".sentence").first.click()
    assert page.text_content("#position") == "Sentence 1 of 2"


def test_long_right_to_left_text_on_a_phone(page):
    page.set_viewport_size(PHONE)
    page.route(TRANSLATE, echo)
    translate(page, " ".join(["שלום" * 50, *(f"מילה{number}." for number in range(200))]))
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    for selector in ("#text", "#translation", "#alternatives span", "#map"):
        expect(page.locator(selector)).to_have_css("direction", "rtl")


def test_light_and_dark(page):
    for scheme, background in (("light", "rgb(244, 245, 249)"), ("dark", "rgb(17, 19, 26)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", background)


def test_a_match_in_the_memory_is_shown(context, trained, tmp_path):
    (memory := tmp_path / "memory.tsv").write_text("She has two birds.\tIhr gehören zwei.\n")
    with (
        Server("ende", trained / "onnx", rest_port=0, memory_files=[memory]) as server,
        tab(context, server) as page,
    ):
        translate(page, "She has two birds. She has ten birds.")
        assert texts(page, "#similarity") == ["Exact match"]
        assert set(texts(page, "#map small")) == {"approved"}
        page.click("#next")
        assert texts(page, "#similarity, #entries p") == [
            "80% match",
            "She has two birds.",
            "Ihr gehören zwei.",
        ]
        translate(page, "On May 4 they buy dogs")
        expect(page.locator("#memory")).to_be_hidden()
