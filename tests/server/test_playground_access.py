"""The playground behind an API key, and behind a proxy."""

import pytest
from playwright.sync_api import expect

from keras_transformer.server.app import Server
from keras_transformer.server.core.keys import Keys
from tests.browser import needs_chromium
from tests.server import test_playground, test_playground_routes
from tests.server.plain_http import fetch
from tests.server.support import PATIENCE
from tests.server.test_playground import copied, in_a_shell, needs_curl, settled, tab, translate

pytestmark = needs_chromium
context, page, server = test_playground.context, test_playground.page, test_playground_routes.server


@pytest.fixture(scope="module")
def keyed(trained):
    options = {"rest_port": 0, "rest_timeout_seconds": PATIENCE, "api_keys": Keys(["s3cret"])}
    with Server("ende", trained / "onnx", **options) as server:
        yield server


@needs_curl
def test_the_key_is_asked_for_sent_kept_and_never_shown(context, keyed, tmp_path):
    def enter(key):
        expect(page.locator("#key")).to_be_focused()
        page.fill("#key", key)
        page.keyboard.press("Enter")
        settled(page)

    with tab(context, keyed) as page:
        assert page.response.status == 401 and not page.is_visible("#error")
        assert page.get_attribute("#key", "type") == "password"
        for key, complaint in (("schlüssel", "only ASCII"), ("wrong", "does not accept")):
            enter(key)
            assert complaint in page.inner_text("#error")
        enter("s3cret")
        expect(page.locator("#text")).to_be_focused()
        translate(page, "one")
        page.reload()
        line = copied(page, "#copy")
        assert not page.is_visible("#key") and "s3cret" not in page.content()
        answer = in_a_shell(line, tmp_path, KERAS_TRANSFORMER_API_KEY="s3cret")
        assert answer["predictions"][0]["translations"][0] == copied(page)

        page.click("#forget-key")
        expect(page.locator("#key")).to_be_visible()
        assert "s3cret" not in page.evaluate("JSON.stringify(sessionStorage)")


@pytest.mark.parametrize("by_keyboard", [False, True])
def test_translate_asks_for_a_missing_key_and_takes_a_typed_one(context, keyed, by_keyboard):
    def submit():
        if by_keyboard:
            page.keyboard.press("Control+Enter")
        else:
            page.click("#translate")
        settled(page)

    with tab(context, keyed) as page:
        page.fill("#text", "one")
        submit()
        assert "needs an API key" in page.inner_text("#error")
        expect(page.locator("#key")).to_be_focused()
        page.keyboard.type("s3cret")
        submit()
        assert page.text_content(".sentence") and not page.is_visible("#error")


def test_a_withdrawn_key_leaves_the_focus_in_the_text(context, keyed):
    with tab(context, keyed) as page:
        page.fill("#key", "s3cret")
        page.keyboard.press("Enter")
        expect(page.locator("#text")).to_be_focused()
        page.route("**/playground/*", lambda route: route.fulfill(status=401, json={"error": "No."}))
        page.keyboard.type("He has")
        expect(page.locator("#key")).to_be_visible()
        assert "does not accept" in page.inner_text("#error")
        page.keyboard.type(" one.")
        settled(page)
        assert (page.input_value("#text"), page.input_value("#key")) == ("He has one.", "")
        assert "needs an API key" in page.inner_text("#error")


@pytest.mark.parametrize("path", ["/mt/", "/mt"])
def test_under_a_proxy_s_path_prefix(page, server, path):
    def proxy(route):
        asked = route.request.url.removeprefix(origin)
        if not asked.startswith("/mt"):
            return route.abort()
        found = fetch(server.rest_address, asked.removeprefix("/mt") or "/", route.request.post_data_buffer)
        return route.fulfill(status=found.status, headers=dict(found.headers), body=found.body)

    origin = f"http://{server.rest_address}"
    page.route("**/*", proxy)
    page.goto(origin + path)
    translate(page, "one")
    assert page.text_content(".sentence")
    assert page.text_content("#curl").startswith(f"curl '{origin}/mt/v1/models/ende:predict'")
