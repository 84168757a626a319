"""The web page, in a headless Chromium that can reach nothing but the loopback interface."""

import json
import re
import shutil
from html.parser import HTMLParser

import pytest
from markdown_cases import COSTLY, HOSTILE, ORDINARY
from markdown_it import MarkdownIt
from playwright.sync_api import expect, sync_playwright
from wire import LONG_CONTEXT, PATIENCE, fetch

HTML = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}
CHAT = "**/v1/chat/completions"
OFFLINE = [
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not installed"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def page(browser):
    """A tab with nothing stored. A script's error, or a breach of the policy, fails the test."""
    page = browser.new_page(permissions=["clipboard-read"], reduced_motion="reduce")
    faults = []
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    yield page
    page.close()
    assert not faults


def send(page, question):
    page.get_by_label("Message").fill(question)
    page.keyboard.press("Enter")
    return page.locator("article").last


def ask(page, question):
    """The turn, once its reply has ended."""
    turn = send(page, question)
    expect(turn.get_by_role("button", name="Retry")).to_be_visible()
    return turn


def make_endless(route):
    fields = {"ignore_eos": True, "temperature": 0}
    route.continue_(post_data=route.request.post_data_json | fields)


def test_only_a_browser_gets_the_page(start_server):
    server = start_server("--api-key", "secret")
    key = {"x-api-key": "secret"}
    for accept in None, "*/*", "application/json", "text/html;q=0.0, */*;q=1":
        for method in "GET", "HEAD":
            assert fetch(server, method, "/", None, {"Accept": accept}).status == 401
            probe = fetch(server, method, "/", None, key | {"Accept": accept})
            assert probe.getheader("Content-Type") == "text/plain; charset=utf-8"

    for path, kind in ("/", "html"), ("/web/main.js", "javascript"), ("/web/page.css", "css"):
        file = fetch(server, "GET", path, None, HTML)
        assert file.getheader("Content-Type") == f"text/{kind}; charset=utf-8"
        assert file.getheader("X-Content-Type-Options") == "nosniff"
        policy = file.getheader("Content-Security-Policy")
        assert "default-src 'none'" in policy and "unsafe" not in policy
        for foreign in {"Host": "other.test"}, {"Origin": "http://other.test"}:
            assert fetch(server, "GET", path, None, HTML | foreign).status == 403
        assert fetch(server, "POST", path, {}, HTML).status == 405
    for path in "/web/none.js", "/web/../metrics", "/web/index.html", "/web/":
        assert fetch(server, "GET", path, None, HTML).status == 401
        assert fetch(server, "GET", path, None, HTML | key).status == 404
    assert fetch(server, "GET", "/metrics", None, HTML).status == 401


def test_a_chat_and_its_figures(page, start_server):
    server = start_server()
    page.goto(server.url)
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("You are a helpful assistant.")
    page.get_by_label("Temperature").fill("0")
    page.get_by_role("button", name="Done").click()

    first = ask(page, "Count from 1 to 30.")
    numbers = ", ".join(map(str, range(1, 31))) + "."
    expect(first.locator(".answer")).to_have_text(numbers)
    expect(page.get_by_role("status")).to_have_text(numbers)
    expect(first.locator(".thoughts")).to_be_hidden()
    first.locator("summary").click()
    expect(first.locator(".thoughts")).to_have_text("I start at 1 and stop at 30.")
    expect(first.locator(".facts")).to_contain_text(re.compile(r"[1-9][\d,.]* tokens/s"))

    with page.expect_request(CHAT) as sent:
        ask(page, "What is the capital of France?")
    body = sent.value.post_data_json
    assert [each["role"] for each in body["messages"]] == ["system", "user", "assistant", "user"]
    assert body["temperature"] == 0
    page.get_by_role("button", name="Retry").click()
    second = page.locator("article").nth(1)
    expect(second.locator(".facts")).to_contain_text(re.compile(r"(64|128) of \d+ cached"))
    expect(second.locator(".answer")).to_have_text("The capital of France is Paris.")

    metrics = server.metrics()
    accepted, drafted = (metrics[f"lockstep_{k}_tokens_total"] for k in ("accepted", "drafted"))
    expect(page.locator("#acceptance")).to_have_text(f"{int(100 * accepted / drafted + 0.5)}%")
    expect(page.locator("#hits")).to_have_text(re.compile("33%|67%"))
    weights = metrics['lockstep_memory_bytes{use="weights"}']
    expect(page.locator("#memory-rows")).to_contain_text(f"Weights{weights / 2**20:.1f} MiB")
    assert "/metrics" not in server.log.read_text()

    page.get_by_role("button", name="New chat").click()
    page.get_by_role("switch", name="Think").uncheck()
    plain = ask(page, "What is 47 + 38?")
    assert page.locator(".answer").all_inner_texts() == ["47 + 38 = 85."]
    expect(plain.locator(".thinking")).to_be_hidden()

    refused = ask(page, "1 2 3 " * 1000)
    expect(refused.get_by_role("alert")).to_contain_text("start a new chat")


def test_stopping_cancels_and_a_lost_server_is_named(page, start_server):
    server = start_server(*LONG_CONTEXT, "--lanes", 2)
    page.route(CHAT, make_endless)
    page.goto(server.url)
    turn = send(page, "Hello")
    expect(turn.locator(".answer")).to_contain_text("Hello!")
    expect(page.locator("#lanes")).to_have_text("1 of 2")
    expect(page.locator("#speed")).to_have_text(re.compile("[1-9]"))
    page.get_by_role("button", name="Stop").click()
    expect(turn.locator(".facts")).to_have_text("Stopped")
    server.wait_for_log("POST /v1/chat/completions 499")
    server.wait_for_metrics(lanes_used=0)

    page.get_by_role("button", name="New chat").click()
    expect(send(page, "Hello").locator(".answer")).to_contain_text("Hello!")
    server.stop()
    expect(turn.get_by_role("alert")).to_contain_text("broke off")
    expect(ask(page, "Hello").get_by_role("alert")).to_have_text("The server cannot be reached.")


def test_a_key_on_a_phone(page, start_server):
    server = start_server("--api-key", "secret")
    page.set_viewport_size({"width": 360, "height": 640})
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(server.url)
    page.get_by_label("API key").fill("wrong")
    page.get_by_role("button", name="Connect").click()
    expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
    page.get_by_label("API key").fill("secret")
    page.get_by_role("button", name="Connect").click()
    expect(page.get_by_role("dialog")).to_be_hidden()
    page.reload()
    expect(ask(page, "Hello").locator(".facts")).to_contain_text("tokens/s")

    assert not any("metrics" in url or "secret" in url for url in requested)
    page.get_by_role("button", name="Server").click()
    expect(page.locator("#state")).to_have_text("Live")


def test_hostile_output_stays_text(page, server):
    bait = f"{server.url}/bait"
    text = HOSTILE.replace("BAIT", bait)
    deltas = [{field: letter} for field in ("reasoning_content", "content") for letter in text]
    chunks = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas]
    stream = "".join(f"data: {chunk}\n\n" for chunk in [*chunks, "[DONE]"])
    page.route(CHAT, lambda route: route.fulfill(body=stream, content_type="text/event-stream"))
    requested = []
    page.context.on("request", lambda request: requested.append(request.url))
    page.goto(server.url)
    turn = ask(page, text)
    turn.locator("summary").click()

    for part in ".question", ".thoughts", ".answer":
        expect(turn.locator(part)).to_contain_text("<script>window.ran = 1</script>")
    assert turn.locator("script, img, svg, iframe, link, style, meta, [onclick]").count() == 0
    addresses = turn.locator("a").evaluate_all("links => links.map((link) => link.href)")
    assert all(address.startswith(bait) for address in addresses)
    expect(turn.get_by_role("link", name="Image: picture")).to_have_count(2)
    turn.get_by_role("button", name="Copy the code").last.click()
    expect(page.get_by_role("status")).to_have_text("Copied.")
    assert page.evaluate("navigator.clipboard.readText()") == f'</code></pre><img src="{bait}">'
    assert page.evaluate("window.ran") is None
    own = re.escape(server.url) + r"/(|web/\w+\.\w+|metrics|v1/models|v1/chat/completions)"
    assert [url for url in requested if not re.fullmatch(own, url)] == []


class Outline(HTMLParser):
    """The elements and texts of some HTML, without what only serves its look."""

    def __init__(self, html):
        super().__init__()
        self.parts = []
        html = re.sub(r'<div class="code-bar">.*?</div>', "", html)
        self.feed(re.sub(r"\n(?=</code></pre>)|(?<=<br />)\n", "", html))

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        cell = given.get("class") or given.get("style") or "" if tag in ("th", "td") else ""
        alignment = re.findall("center|right", cell)
        if tag != "div":
            self.parts.append((tag, given.get("href"), given.get("start", "1"), alignment))

    def handle_endtag(self, tag):
        if tag not in ("div", "br", "hr"):
            self.parts.append(("end", tag))

    def handle_data(self, data):
        if text := data.strip("\n"):
            self.parts.append(text)


RENDER = """async ([texts, step]) => {
  const { MarkdownView } = await import("./web/markdown.js");
  return texts.map((text) => {
    const element = document.createElement("div");
    const view = new MarkdownView(element);
    for (let end = step; end < text.length; end += step) view.show(text.slice(0, end), true);
    view.show(text, false);
    return element.innerHTML;
  });
}"""


def test_markdown(page, server):
    page.goto(server.url)
    reference = MarkdownIt("js-default", {"breaks": True, "xhtmlOut": True})
    texts = [*ORDINARY, "\n\n".join(ORDINARY)]
    whole = page.evaluate(RENDER, [texts, 10**9])
    for text, html in zip(texts, whole, strict=True):
        assert Outline(html).parts == Outline(reference.render(text)).parts, text
    assert page.evaluate(RENDER, [texts, 1]) == whole
    for html in page.evaluate(RENDER, [COSTLY, 10**9]):
        assert 0 < len(re.findall("<(?:blockquote|ul|em|strong|p|h1)", html)) < 100
