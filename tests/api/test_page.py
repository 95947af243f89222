"""The page at /: its files over HTTP, and then the page itself in Chromium."""

import re
import shutil

import pytest

from ferrule.api.page import PAGE_PATHS, POLL
from tests.support.server import Server, wait_until

KEY = "s3cret-ключ"
MARKUP = "<img src=x onerror=\"document.title='taken'\"><b>bold</b>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
SET_HIDDEN = """hidden => {
    Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def test_the_page_names_only_its_own_files(server):
    page = server.http.get("/")
    named = {f"/{name}" for name in re.findall(r'(?:src|href)="([^"]*)"', page.text)}
    types = {server.http.get(path).headers["content-type"].split(";")[0] for path in named}
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    assert named == set(PAGE_PATHS) - {"/"}
    assert types == {"text/css", "text/javascript", "image/svg+xml"}


@pytest.mark.parametrize("path", PAGE_PATHS)
def test_each_file_forbids_outside_and_inline_code(server, path):
    headers = server.http.get(path).headers
    policy = dict(rule.split(" ", 1) for rule in headers["content-security-policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert policy.pop("img-src") == "'self' data:"
    assert set(policy.values()) == {"'none'", "'self'", "'script'"}
    assert headers["x-content-type-options"] == "nosniff"


def test_nothing_else_is_served_from_the_folder(server):
    for path in ("/static/", "/static/index.html", "/static/%2e%2e/page.py"):
        assert server.http.get(path).status_code == 404
    assert server.http.post("/").status_code == 405


def test_the_pages_polls_stay_out_of_the_access_log(server):
    assert POLL.lstrip("/") in server.http.get("/static/page.js").text
    assert "sglang:num_running_reqs" in server.http.get(POLL).text
    server.http.get("/metrics?from=elsewhere")
    wait_until(lambda: "/metrics?from=elsewhere" in server.log)
    assert POLL not in server.log


@pytest.fixture
def tab():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser.new_page()
        browser.close()


@pytest.mark.full
def test_a_visit_to_a_server_with_a_key(tiny_llama, tab):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    requests, errors = [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("pageerror", lambda error: errors.append(error.message))
    flags = ("--api-key", KEY, "--served-model-name", MARKUP, "--max-running-requests", 3)
    positions = ("--json-model-override-args", '{"max_position_embeddings": 131072}')

    def enter(label, text):
        expect(tab.get_by_label(label, exact=True)).to_be_focused()
        tab.keyboard.insert_text(text)
        tab.keyboard.press("Enter")

    def answer_with(**options):
        """A random model says nothing in particular, so the request steers it."""
        tab.unroute("**/completions")
        tab.route(
            "**/completions", lambda r: r.continue_(post_data=r.request.post_data_json | options)
        )

    with Server(tiny_llama, *flags, *positions, "--cpu-threads", 1) as server:
        tab.goto(server.url)
        enter("API key", "wrong")
        expect(tab.locator("#key-note")).to_contain_text("refused")
        enter("API key", KEY)
        expect(tab.locator("#running")).to_have_text("0 of 3")

        # Markup stays text, from the user, from the model and in the model's name.
        answer_with(regex=MARKUP.replace(".", r"\."))
        enter("Message", MARKUP)
        expect(tab.locator(".assistant .note")).to_contain_text("tokens/s")
        for place in (".user", ".assistant .text", "#model-name"):
            expect(tab.locator(place)).to_have_text(MARKUP)
        assert tab.locator("b, img[onerror]").count() == 0
        assert tab.title() == "Ferrule"

        # The figures follow an answer as it streams, and Stop ends the server's work.
        answer_with(ignore_eos=True, max_tokens=100_000)
        enter("Message", "Go on.")
        expect(tab.locator("#running")).to_have_text("1 of 3")
        expect(tab.locator("#inter_token_latency")).to_contain_text("ms")
        expect(tab.locator(".assistant .text").last).not_to_be_empty()
        tab.get_by_role("button", name="Stop").click()
        expect(tab.locator(".assistant .note").last).to_contain_text("Stopped")
        expect(tab.locator("#running")).to_have_text("0 of 3")
        assert server.metric("num_aborted_requests_total") == 1

        # A refusal is shown, and the message is not lost.
        answer_with(temperature=-1)
        enter("Message", "Once more.")
        expect(tab.locator("#problem")).to_contain_text("temperature")
        expect(tab.get_by_label("Message")).to_have_value("Once more.")

        tab.set_viewport_size({"width": 320, "height": 640})
        assert tab.evaluate("document.documentElement.scrollWidth") == 320

        tab.evaluate(SET_HIDDEN, True)
        before = len(requests)
        tab.wait_for_timeout(4000)  # longer than the slowest polling
        assert len(requests) == before
        with tab.expect_request(server.url + POLL):
            tab.evaluate(SET_HIDDEN, False)

        assert tab.context.storage_state() == {"cookies": [], "origins": []}
        tab.reload()
        expect(tab.get_by_label("API key")).to_be_focused()

    assert not errors
    assert all(url.startswith(f"{server.url}/") and "s3cret" not in url for url in requests)
