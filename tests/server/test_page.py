"""The chat page in Chromium, against `ferrule serve`."""

import contextlib
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from support.command_line import PROGRAM
from support.ollama_store import add_model

import ferrule

KEY = "sésame"
QUIET = "--disable-background-networking", "--disable-component-update", "--disable-quic"
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on PATH")
expect.set_options(timeout=60_000)  # the first reply waits for kernels


@pytest.fixture(scope="module")
def address(small_model, tmp_path_factory):
    store = tmp_path_factory.mktemp("ollama")
    add_model(store, "brief:latest", small_model, params={"num_predict": 12, "temperature": 0})
    with ferrule.gguf.open(small_model) as file:
        no_ending = {"tokenizer.ggml.suppress_tokens": np.array([257], np.int32)}
        ferrule.gguf.write(store / "endless.gguf", file.typed_metadata | no_ending, file.tensors)
    add_model(store, "endless:latest", store / "endless.gguf")
    thinking = "{{ range .Messages }}{{ .Content }}{{ end }}<think>"
    add_model(store, "thinker:latest", small_model, template=thinking, params={"num_predict": 12, "temperature": 0})
    add_model(store, "mute:latest", small_model, template="{{ html .Prompt }}")
    with ferrule.gguf.open(small_model) as file:
        pooled = {"llama.pooling_type": np.uint32(1)}
        ferrule.gguf.write(store / "embedder.gguf", file.typed_metadata | pooled, file.tensors)
    add_model(store, "embedder:latest", store / "embedder.gguf")
    command = [*PROGRAM, "serve", "--port=0", "--threads=1", "--context=60000", f"--api-key={KEY}"]
    environment = os.environ | {"OLLAMA_MODELS": str(store)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        with contextlib.closing(
            driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        ) as chromium:
            yield chromium


@pytest.fixture
def locked(browser, address):
    """The page as it first opens. Whatever a test does, it may not throw, break its policy or call another host."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(address) or faults.append(request.url))
        page.goto(address)
        yield page
    assert not faults


@pytest.fixture
def page(locked):
    locked.get_by_label("API key", exact=True).fill(KEY)
    locked.keyboard.press("Enter")
    locked.get_by_label("Model").select_option("brief:latest")
    return locked


def say(page, text):
    """Returns the messages that the page sends."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/api/chat") as request:
        page.keyboard.press("Enter")
    return request.value.post_data_json["messages"]


def answer_with(page, *parts):
    page.route("**/api/chat", lambda route: route.fulfill(body="".join(json.dumps(part) + "\n" for part in parts)))


def test_the_key_is_asked_for_until_it_is_right_and_then_kept(locked):
    locked.get_by_role("button", name="Cancel").click()
    expect(locked.get_by_role("alert")).to_contain_text("needs its API key")
    locked.get_by_label("Message").fill("Hi")
    locked.keyboard.press("Enter")
    for key, note in (("wrong", "started with"), (KEY, "did not accept")):
        expect(locked.get_by_role("dialog")).to_contain_text(note)
        locked.keyboard.type(key + "\n")
    expect(locked.get_by_role("option", name="brief:latest")).to_be_attached()
    locked.reload()
    expect(locked.get_by_role("option", name="brief:latest")).to_be_attached()


def test_only_models_that_generate_are_offered(page):
    names = page.get_by_role("option").all_text_contents()
    assert "endless:latest" in names and "embedder:latest" not in names


def test_a_chat_keeps_its_history_until_a_new_one_begins(page, small_model):
    [question] = say(page, "Why?")
    expect(page.locator(".figures")).to_contain_text(re.compile(r"12 tokens · \d+\.\d tokens/s · cut short"))
    expected = {"role": "assistant", "content": ferrule.LLM(small_model).chat([question], max_tokens=12).text}
    assert say(page, "And then?") == [question, expected, {"role": "user", "content": "And then?"}]
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)
    page.keyboard.type("a")
    page.keyboard.press("Shift+Enter")
    expect(page.get_by_label("Message")).to_have_value("a\n")
    assert say(page, "Why?") == [question]


def test_a_reply_streams_and_can_be_stopped(page):
    page.get_by_label("Model").select_option("endless:latest")
    for count, stop in enumerate(
        (page.get_by_role("button", name="Stop").click, lambda: page.keyboard.press("Escape"))
    ):
        assert len(say(page, "Why?")) == 2 * count + 1
        expect(page.locator(".figures").nth(count)).to_contain_text(re.compile(r"about \d+ tokens/s"))
        stop()
        expect(page.locator(".figures").nth(count)).to_contain_text("stopped")
        expect(page.locator(".answer").nth(count)).not_to_be_empty()
        expect(page.get_by_label("Message")).to_be_focused()
    page.reload()
    expect(page.get_by_label("Model")).to_have_value("endless:latest")


def test_reasoning_is_folded(page):
    page.get_by_label("Model").select_option("thinker:latest")
    say(page, "Why?")
    expect(page.locator(".figures")).to_contain_text("12 tokens")
    expect(page.locator("details > div")).to_be_hidden()
    page.get_by_text("Reasoning").press("Enter")
    expect(page.locator("details > div")).to_be_visible()
    expect(page.locator(".answer")).to_be_empty()


def test_a_failure_is_explained_and_the_message_is_not_lost(page):
    page.get_by_label("Model").select_option("mute:latest")
    for prepare, explanation in (
        (lambda: None, "cannot follow its use of `html`"),
        (lambda: page.route("**/api/chat", lambda route: route.abort()), "cannot be reached"),
        (lambda: answer_with(page), "broke before"),
        (lambda: answer_with(page, {"error": "<b>Out</b> of memory"}), "<b>Out</b> of memory"),
    ):
        prepare()
        assert len(say(page, "Why?")) == 1
        expect(page.get_by_role("alert")).to_contain_text(explanation)
        expect(page.get_by_label("Message")).to_have_value("Why?")


def test_text_stays_text_and_markdown_becomes_nodes_within_a_phones_width(page):
    markup, wide = "<img src=x onerror=alert(1)>", "w" * 300
    lines = [f"## {markup}", "**b** *i* `<c>` 2*3*4 [a](javascript:x) ![p](https://example.com/p) " + wide]
    lines += [
        "3. one",
        "   - inner",
        "4. two",
        "```html",
        f"  {markup} **{wide}**",
        "```",
        "|h|k|",
        "|-|-|",
        "|1|2|",
        "> q",
    ]
    text = "\n".join(lines)
    answer_with(page, *({"message": {"content": each, "thinking": each}} for each in text), {"done": True})
    page.set_viewport_size({"width": 320, "height": 568})
    say(page, text)
    answer = page.locator(".answer")
    expect(answer.locator("blockquote")).to_have_text("q")
    assert page.locator(".user").text_content() == page.locator("details > div").text_content() == text
    tags = "h2 p strong em code a ol li p ul li p li p pre code table tr th th tr td td blockquote p"
    assert answer.locator("*").evaluate_all("all => all.map(each => each.localName)") == tags.split()
    assert answer.locator("h2").text_content() == markup and answer.locator("pre").text_content() == lines[6]
    assert answer.locator("a").get_attribute("href") == "https://example.com/p"
    assert page.locator("html, main").evaluate_all("all => all.map(each => each.scrollWidth)") == [320, 320]
