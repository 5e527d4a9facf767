"""The playground in headless Chromium, on a real export."""

import json
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect

from keras_transformer import Client
from keras_transformer.server.app import Server
from tests.browser import chromium, needs_chromium
from tests.server.support import PATIENCE, publish, wait_until

pytestmark = needs_chromium

PREDICT = "**/*:predict"


@pytest.fixture(scope="module")
def server(trained, exclaiming, tmp_path_factory):
    folder = tmp_path_factory.mktemp("playground")
    publish(exclaiming, folder / "other", 1)
    models = {"ende": trained / "export", "it's/other": folder / "other"}
    configs = "".join(
        f'config {{ name: "{name}" base_path: "{path}" model_platform: "tensorflow" }}'
        for name, path in models.items()
    )
    (folder / "models.config").write_text(f"model_config_list {{ {configs} }}")
    with Server(config_file=folder / "models.config", rest_port=0, rest_timeout_seconds=PATIENCE) as server:
        yield server


@pytest.fixture(scope="module")
def context():
    """One for all tests, because starting one is slow and the page stores nothing."""
    expect.set_options(timeout=1000 * PATIENCE)
    permissions = ["clipboard-read", "clipboard-write"]
    with chromium() as browser, browser.new_context(permissions=permissions) as context:
        yield context


@pytest.fixture
def page(context, server):
    """Fails the test if the page throws, breaks its security policy, or asks another host for anything."""
    origin, faults = f"http://{server.rest_address}/", []
    with context.new_page() as page:
        page.set_default_timeout(1000 * PATIENCE)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
        page.policy = page.goto(origin).headers["content-security-policy"]
        expect(page.locator("#model")).to_be_visible()
        yield page
    assert not faults


def translate(page, text, glossary=""):
    page.fill("#glossary", glossary)
    page.fill("#text", text)
    page.keyboard.press("Control+Enter")
    expect(page.locator("#result")).to_have_attribute("aria-busy", "false")


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def canned(text, truncated=False):
    """An answer that aligns each word of `text` to itself."""
    spans = [[text.index(word), text.index(word) + len(word)] * 2 for word in text.split()]
    row = {"translations": [text], "scores": [-1], "count": 1, "truncated": truncated}
    return {"predictions": [{**row, "alignments": spans, "confidences": [0.9] * len(spans)}]}


def test_the_page_shows_what_the_model_gives_over_grpc(page, server):
    # An emoji is one character to the model and two to JavaScript, and here it is on both sides.
    text = "🐕 dog twenty-one.\nthree hundred"
    with Client(server.address, "ende") as client:
        (found,) = client.search([text], n_best=3, beam_size=3, glossary={"dog": "🐩 Hund"}, align=True)
    page.select_option("#beam", "3")
    translate(page, text, "dog = 🐩 Hund\n")

    assert "🐩 Hund" in found.text
    assert texts(page, "#translation") == [found.text]
    assert texts(page, "#alternatives span") == [each.text for each in found.alternatives]
    scores = [float(score) for score in texts(page, "#alternatives data")]
    assert scores == pytest.approx([each.score for each in found.alternatives], abs=0.006)

    doubtful = [found.text[word.start : word.end] for word in found.words if word.confidence < 0.5]
    assert 0 < len(doubtful) < len(found.words)
    assert texts(page, "#translation mark") == doubtful

    columns = texts(page, "#map thead th")
    assert "".join(columns) == "".join(text.split())
    places = page.locator("#map .aligned").evaluate_all("cells => cells.map(cell => cell.cellIndex - 1)")
    assert list(zip(texts(page, "#map tbody th"), [columns[place] for place in places], strict=True)) == [
        (found.text[word.start : word.end], text[word.source_start : word.source_end]) for word in found.words
    ]


def test_a_typed_tag_chooses_the_direction_and_an_unknown_one_is_explained(context, several):
    text = ">>de:fr<< She has counted two birds."
    with Server("ende", several / "onnx", rest_port=0) as server, context.new_page() as page:
        with Client(server.address, "ende") as client:
            (found,) = client.search([text], beam_size=3, align=True)
        page.goto(f"http://{server.rest_address}/")
        page.select_option("#beam", "3")
        translate(page, text)
        assert texts(page, "#translation") == [found.text]
        columns = texts(page, "#map thead th")
        places = page.locator("#map .aligned").evaluate_all("cells => cells.map(cell => cell.cellIndex - 1)")
        assert [columns[place] for place in places] == [
            text[w.source_start : w.source_end] for w in found.words
        ]
        translate(page, ">>ja<< Hello")
        assert "It has: en to de, fr; de to fr, zh-hant." in page.text_content("#error")


def test_markup_stays_text(page):
    markup = '<img src=x onerror="alert(1)">'
    translate(page, f"one {markup}", "one\t<b>x</b>")
    assert "<b>x</b>" in page.text_content("#translation")
    page.route(PREDICT, lambda route: route.fulfill(status=400, json={"error": markup}))
    translate(page, markup)
    assert page.text_content("#error") == f"{markup} (HTTP 400)"
    assert page.locator("main img, main b").count() == 0
    assert page.policy.startswith("default-src 'none'") and "unsafe" not in page.policy


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_curl_line_repeats_the_request_in_a_shell(page, tmp_path):
    text = "one's \"two\" $(touch a) `touch b` '; touch c; ' \\ !! é\u202e\x7f\nthree"
    translate(page, text)
    page.click("#copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    line = page.evaluate("navigator.clipboard.readText()")
    assert line.isprintable()

    def run(script):
        environment = {**os.environ, "no_proxy": "*"}
        done = subprocess.run(["sh", "-c", script], cwd=tmp_path, env=environment, capture_output=True)
        return json.loads(done.stdout)

    assert run(f'curl() {{ printf %s "$3"; }}; {line}')["instances"][0]["text"] == text
    assert run(line)["predictions"][0]["translations"][0] == page.text_content("#translation")
    assert not list(tmp_path.iterdir())


def test_a_reply_to_earlier_text_is_dropped(page):
    held, dropped = [], []
    page.route(PREDICT, lambda route: held.append(route))
    page.on("requestfailed", lambda request: dropped.append(request))
    for count, text in enumerate(["first", "second"], 1):
        page.fill("#text", text)  # and no key: a pause sends it
        wait_until(lambda count=count: page.title() and len(held) == count)
    held[1].fulfill(json=canned("zweiter"))
    expect(page.locator("#translation")).to_have_text("zweiter")
    held[0].fulfill(json=canned("erster"))
    wait_until(lambda: page.title() and dropped)
    assert dropped == [held[0].request]
    assert (page.text_content("#translation"), page.is_visible("#error")) == ("zweiter", False)


def test_errors_are_shown_until_they_pass(page):
    def error(text="one", glossary=""):
        translate(page, text, glossary)
        assert page.is_visible("#error") != bool(page.text_content("#translation")) or not text
        return page.text_content("#error")

    assert error() == ""
    assert "Line 2 of the glossary" in error(glossary="one = eins\ntwo")
    page.route(PREDICT, lambda route: route.abort())
    assert "cannot be reached" in error()
    page.route(PREDICT, lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"))
    assert "HTTP 502" in error()
    assert error(text="") == ""
    page.unroute(PREDICT)
    assert error() == ""


def test_choosing_a_model(page):
    assert texts(page, "#model option") == ["ende", "it's/other"]
    translate(page, "one")
    page.select_option("#model", "it's/other")
    expect(page.locator("#error")).to_contain_text("not written by `keras-transformer export`")


def test_by_keyboard_alone(page):
    expect(page.locator("#text")).to_be_focused()
    page.keyboard.type("one")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#alternatives li").first).to_be_visible()
    stops = []
    for _ in range(6):
        page.keyboard.press("Tab")
        stops.append(page.evaluate("document.activeElement.id || document.activeElement.className"))
    assert stops == ["glossary", "beam", "primary", "scroll", "copy", "curl"]


def test_long_right_to_left_text_on_a_phone(page):
    text = " ".join(["שלום" * 50, *(f"מילה{number}." for number in range(200))])
    page.set_viewport_size({"width": 320, "height": 640})
    page.route(PREDICT, lambda route: route.fulfill(json=canned(text, truncated=True)))
    translate(page, text)

    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    for selector in ("#text", "#translation", "#alternatives span"):
        expect(page.locator(selector)).to_have_css("direction", "rtl")
    assert page.text_content("#map-note") == "These are the first 120 of 201 words."
    assert page.is_visible("#truncated") and page.is_visible("#map-scrolls")


def test_light_and_dark(page):
    for scheme, background in (("light", "rgb(244, 245, 249)"), ("dark", "rgb(17, 19, 26)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", background)
