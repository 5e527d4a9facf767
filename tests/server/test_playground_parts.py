"""How the playground sends long text in parts, and what it shows while they are on their way."""

import pytest
from playwright.sync_api import expect

from keras_transformer import Client
from keras_transformer.server.app import Server
from tests.browser import needs_chromium
from tests.server import test_playground, test_playground_routes
from tests.server.support import wait_until
from tests.server.test_playground import TRANSLATE, copied, echo, in_a_shell, settled, tab, translate

pytestmark = needs_chromium
context, page, server = test_playground.context, test_playground.page, test_playground_routes.server


def numbered(count):
    """Sentences that all differ, five to a paragraph."""
    ends = (" " if number % 5 else "\n\n" for number in range(1, count + 1))
    return "".join(f"She has counted {number} birds.{end}" for number, end in enumerate(ends)).strip()


def hold(page):
    """Requests for sentences get no answer. The function returned waits for the next one."""
    held = []
    page.route(TRANSLATE, lambda route: held.append(route))

    def next_request():
        wait_until(lambda: page.title() and held)  # Playwright runs handlers only while it is called
        return held.pop(0)

    return next_request


def record(page):
    sent = []
    page.on(
        "request", lambda one: one.url.endswith("translate") and sent.append(one.post_data_json["sentences"])
    )
    return sent


def test_the_parts_add_up_to_the_model_s_translation(page, server):
    text, sent = numbered(130), record(page)
    translate(page, text)
    with Client(server.address, "ende") as client:
        [whole] = client.search([text])
    assert len(text) > 3200 and len(sent) > 3
    assert copied(page) == whole.text and whole.text.count("\n\n") == 25


def test_a_very_long_text_goes_in_short_requests(page, tmp_path):
    text, sent = numbered(1500), record(page)
    page.route(TRANSLATE, echo)
    translate(page, text)
    assert len(text) > 40_000 and copied(page) == page.text_content("#translation") == text
    assert max(len("".join(part)) for part in sent) <= 3000
    request = in_a_shell(f"curl() {{ cat; }}; {copied(page, '#copy')}", tmp_path)
    assert "".join(instance["text"] for instance in request["instances"]) == text


def test_parts_are_shown_as_they_arrive_and_stop_when_superseded(page):
    next_request, sent, dropped = hold(page), record(page), []
    page.on("requestfailed", lambda request: dropped.append(request))
    page.fill("#text", numbered(100))  # and no key: a pause sends it
    echo(next_request())
    second = next_request()
    assert page.text_content("#translation") == "".join(sent[0])
    assert page.inner_text("#status") == f"{len(sent[0])} of 100 sentences"
    assert page.is_visible("#progress") and page.get_attribute("#progress", "value") == str(len(sent[0]))
    assert page.is_disabled("#copy-translation")

    page.fill("#text", "other")
    echo(next_request())
    settled(page)
    echo(second)
    assert dropped == [second.request] and sent[2:] == [["other"]]
    assert (page.text_content("#translation"), page.is_visible("#error")) == ("other", False)


def test_nothing_stale_can_be_copied(page):
    translate(page, "first")
    next_request = hold(page)
    # In one step, so that the pause in typing cannot pass.
    typed = """() => {
        const text = document.getElementById("text");
        text.value = "second";
        text.dispatchEvent(new Event("input"));
        return ["copy", "copy-translation"].map((id) => document.getElementById(id).disabled);
    }"""
    assert page.evaluate(typed) == [True, True]
    request = next_request()
    assert page.is_disabled("#copy-translation") and '"second"' in copied(page, "#copy")
    echo(request)
    assert copied(page) == "second"


def test_an_edit_sends_only_the_changed_sentence_and_the_button_sends_all(page):
    page.route(TRANSLATE, echo)
    translate(page, "He has one. She has two.")
    sent = record(page)
    page.fill("#text", "He has six. She has two.")
    assert copied(page) == "He has six. She has two." and sent == [["He has six. "]]
    page.click("#translate")
    settled(page)
    assert sent[1:] == [["He has six. ", "She has two."]]


def test_a_part_that_times_out_is_sent_again_in_smaller_ones(page):
    def slow(route):
        return (
            echo(route) if len(route.request.post_data_json["sentences"]) <= 2 else route.fulfill(status=504)
        )

    page.route(TRANSLATE, slow)
    translate(page, numbered(20))
    assert copied(page) == numbered(20) and not page.is_visible("#error")


def test_a_timeout_gives_advice_and_translating_again_goes_on(page):
    def stuck(route):
        if "counted 12 " in route.request.post_data:
            return route.fulfill(status=504, body="<h1>Gateway timeout</h1>")
        return echo(route)

    page.route(TRANSLATE, stuck)
    translate(page, numbered(20))
    assert "Press Translate to go on, or choose a narrower beam" in page.inner_text("#error")
    assert page.inner_text("#status") == "Stopped after 12 of 20 sentences"
    assert page.text_content("#translation").strip() == numbered(12) == copied(page).strip()

    page.route(TRANSLATE, echo)
    sent = record(page)
    page.click("#translate")
    assert copied(page) == numbered(20) and sum(map(len, sent)) == 8


def test_the_server_s_own_deadline_gives_the_advice_too(context, trained):
    hurried = Server("ende", trained / "onnx", rest_port=0, rest_timeout_seconds=1e-4)
    with hurried, tab(context, hurried) as page:
        translate(page, "one")
        expect(page.locator("#error")).to_contain_text("--rest_api_timeout_in_ms")


@pytest.fixture
def timed_page(context, server):
    """A page whose clock the test moves. A clock belongs to a whole context, so the page has its own."""
    with context.browser.new_context() as own:
        own.clock.install()
        with tab(own, server) as page:
            yield page


def test_a_frozen_server_is_reported_and_translating_again_goes_on(timed_page):
    page, held = timed_page, []
    page.route("**/*", lambda route: held.append(route))
    page.fill("#text", "one")
    page.click("#translate")
    expect(page.locator("#status")).to_have_text("Translating…")
    page.clock.run_for(16_000)
    expect(page.locator("#error")).to_contain_text("stopped answering")
    assert page.inner_text("#status") == ""
    page.unroute("**/*")
    translate(page, "one")
    assert page.text_content(".sentence") and not page.is_visible("#error")


def test_a_slow_server_is_waited_for_until_its_own_deadline(timed_page, server):
    page = timed_page
    next_request = hold(page)
    page.fill("#text", "one")
    next_request()
    for _ in range(15):  # This is past both the wait for a frozen server and the default deadline.
        page.clock.run_for(3000)
        page.evaluate("fetch('health').then(() => null)")  # The page's own probe gets real time to return.
    assert page.inner_text("#status") == "Translating…" and not page.is_visible("#error")
    page.clock.fast_forward(1000 * server.service.limits.request_seconds)
    expect(page.locator("#error")).to_contain_text("stopped answering")
