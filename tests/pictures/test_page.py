"""The HTML page, in a real browser."""

import re

import numpy as np
import pytest
from matplotlib import colormaps

from keras_transformer.visualization.attention import attention_page, legend
from tests.browser import chromium
from tests.pictures.support import made_up

TEXT = "</script><!-- <b>$x$ &amp; {{data}} {{script}}"
FOUND = made_up(
    ["▁한국어", "▁العربية", "<b>", "</script>", *"abcdefghijklmnopqrstuvwxyz"], text=TEXT, heads=8
)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, tmp_path):
    path = tmp_path / "attention.html"
    path.write_bytes(attention_page(FOUND))
    with browser.new_page() as page:
        page.set_default_timeout(120_000)
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(path.as_uri())
        yield page
        assert (requests, errors) == ([path.as_uri()], [])


def assert_painted(colours, weights):
    wanted = 255 * colormaps["Blues"](weights**0.5)[..., :3]
    assert np.abs(np.reshape(colours, wanted.shape) - wanted).max() < 8  # weights are kept to 0.001


def assert_readout(page, weight, before, after):
    found = re.fullmatch(r"The row that (.*) gives (.*) to (.*)", page.inner_text("#readout"))
    assert (found[1], float(found[2]), found[3]) == (before, pytest.approx(weight, abs=6e-4), after)


def test_text_stays_text(page):
    assert page.inner_text("#text") == TEXT
    assert page.title() == f"Attention: {TEXT}"
    assert tuple(page.locator("#matrix th[scope=col]").all_text_contents()) == FOUND.source
    assert page.locator("b").count() == 0


def test_the_prefix_and_the_marks_are_explained(browser, tmp_path):
    found = made_up(["▁translate", "▁to", "▁<b>", ":", "▁trans", "late", "▁it"], text="translate it")
    (tmp_path / "attention.html").write_bytes(attention_page(found))
    with browser.new_page() as page:
        page.goto((tmp_path / "attention.html").as_uri())
        labels, meanings = (page.locator(f"#legend {tag}").all_inner_texts() for tag in ("dt", "dd"))
    assert labels == ["▁translate▁to▁<b>:", "<s>", "</s>", "▁"]
    assert [meaning.split()[:3] for meaning in meanings[:3]] == [
        ["The", "model's", "prefix."],
        ["The", "start", "mark,"],
        ["The", "end", "mark."],
    ]


@pytest.mark.parametrize(
    ("source", "target", "added"),
    [
        (["▁", "A", "▁dog"], ["▁Ein", "▁Hund"], []),
        (["eng_Latn", "▁A", "▁dog"], ["deu_Latn", "▁Ein", "▁Hund"], ["eng_Latn", "deu_Latn"]),
        (["▁A", "▁", "<unk>"], ["▁Ein", "▁Hund"], ["…"]),
    ],
)
def test_only_what_is_known_to_be_added_is_named(source, target, added):
    assert [label for label, _ in legend(made_up(source, target))] == [*added, "<s>", "</s>", "▁"]


def test_the_overview_has_every_head(page):
    script = "all => all.map(c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data].join())"
    heads = [head for kind in (FOUND.encoder, FOUND.decoder, FOUND.cross) for layer in kind for head in layer]
    for pixels, weights in zip(page.locator("canvas").evaluate_all(script), heads, strict=True):
        assert_painted(np.array(pixels.split(","), int).reshape(-1, 4)[:, :3], weights)


def test_a_click_shows_one_head_large(page):
    page.get_by_role("button", name="Decoder self-attention, layer 2, head 3").click()
    cells = page.locator("#matrix td")
    colours = cells.evaluate_all("all => all.map(cell => cell.style.background).join()")
    assert_painted(np.array(re.findall(r"\d+", colours), int), FOUND.decoder[1, 2])
    cells.nth(3).hover()
    assert_readout(page, FOUND.decoder[1, 2, 1, 0], "reads ▁Ein and predicts ▁Hund", "<s>")


def test_the_keyboard_reaches_every_weight(page):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    press("Tab", "Tab", "ArrowDown", "Tab", "ArrowDown", "ArrowDown")  # layer 2, head 3
    press("Tab", "ArrowUp", "ArrowDown", "ArrowDown", "ArrowDown", "ArrowRight")  # it stops at the edges
    assert_readout(page, FOUND.cross[1, 2, 2, 1], "reads ▁Hund and predicts </s>", "▁العربية")
    press("Tab", "ArrowRight", "ArrowDown")  # into the overview
    assert page.locator("button:focus").get_attribute("title") == "Encoder self-attention, layer 2, head 2"
    assert_readout(page, FOUND.encoder[1, 1, 2, 1], "reads <b>", "▁العربية")


def test_it_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 640})
    page.get_by_role("button", name="Encoder-decoder attention, layer 2, head 8").click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert 0 <= page.locator("#scroller").bounding_box()["y"] < 320

    page.focus("#scroller")
    for _ in FOUND.source:
        page.keyboard.press("ArrowRight")
    label, cell = (page.locator(f"tbody {kind}.chosen").bounding_box() for kind in ("th", "td"))
    assert 0 <= label["x"] < label["x"] + label["width"] <= cell["x"] <= 360 - cell["width"]
