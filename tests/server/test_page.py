"""The chat page, in Chromium. The tests share the browser, and the server unless they must restart it."""

import json
import math
import re

import pytest
from playwright.sync_api import expect

from tests.outside import ROOT
from tests.server.browsing import PHONE, Chat, chromium, fresh_chat
from tests.server.serving import THINKING, saying, serving, slowed, until
from tests.server.test_models_dir import loaded, serving_folder
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.slow

STORED = ROOT / "tests/data/page"
MARKDOWN = """# Title
__Bold__, 2*3*4, \\(x^2\\). [Docs](https://example.com/a)

1. one

2. two

| year | note |
|---|---|
| 1995 | a very long cell, which would squeeze its neighbour if it could break a word |

Python هي لغة برمجة

```python
print("**<i>")
```

    indented"""
HTML = '<script>window.ran = 1</script><img src=x onerror="window.ran = 1"> [a](javascript:window.ran=1)'

# The boxes in which a word of an element's text is drawn.
BOXES = """(node, word) => {
  const range = new Range();
  const start = node.firstChild.data.indexOf(word);
  range.setStart(node.firstChild, start);
  range.setEnd(node.firstChild, start + word.length);
  return [...range.getClientRects()].map((box) => box.toJSON());
}"""
# Make the database without the page's help.
STORE = """({version, tables}) => new Promise((resolve) => {
  const request = indexedDB.open("refllm", version);
  request.onupgradeneeded = () => {
    for (const [name, records] of Object.entries(tables)) {
      const table = request.result.createObjectStore(name);
      for (const [key, value] of records) table.put(value, key);
    }
  };
  request.onsuccess = () => resolve(request.result.close());
})"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def chat(browser):
    with fresh_chat(browser) as chat:
        yield chat


@pytest.fixture
def phone(browser):
    with fresh_chat(browser, **PHONE) as chat:
        yield chat


def test_markdown_on_a_phone(phone, client):
    phone.open(client.url)
    phone.say("Hello", MARKDOWN)
    reply = phone.reply
    expect(reply.locator("code")).to_have_text(["\\(x^2\\)", 'print("**<i>")', "indented"])
    expect(reply.locator("h1, strong, em, ol > li")).to_have_text(["Title", "Bold", "one", "two"])
    expect(reply.locator("p").first).to_contain_text("2*3*4")
    expect(reply.get_by_role("link", name="Docs")).to_have_attribute("href", "https://example.com/a")
    expect(reply.locator(".status")).to_have_text(re.compile(r"tiny · \d+ tokens, [\d.]+ tokens/s"))
    assert len(reply.locator("td").first.evaluate(BOXES, "1995")) == 1
    arabic = reply.get_by_text("Python هي")
    assert arabic.evaluate(BOXES, "Python")[0]["x"] > arabic.evaluate(BOXES, "برمجة")[0]["x"]
    for box in ("html", "main"):
        assert phone.page.locator(box).evaluate("box => box.scrollWidth") == 390

    phone.button("Copy code").first.click()
    expect(phone.button("Copied")).to_be_visible()
    assert phone.clipboard() == 'print("**<i>")'
    phone.page.evaluate("navigator.clipboard.writeText = undefined")  # as over plain HTTP
    phone.button("Copy", reply).click()
    expect(reply.locator("footer")).to_contain_text("Copied")
    assert phone.clipboard() == MARKDOWN


def test_html_stays_text_and_tokens_show_their_alternatives(chat, client):
    chat.open(client.url)
    chat.say(HTML, HTML)
    expect(chat.reply.locator(".content p")).to_have_text(HTML)
    chat.button("Tokens").click()
    expect(chat.page.locator(".bubble, .tokens")).to_have_text([HTML, HTML])
    assert chat.page.locator("body :is(script, img, [onerror]), main a").count() == 0
    assert chat.page.evaluate("window.ran") is None

    answer = client.chat(chat.bodies[0]["messages"], logprobs=True, top_logprobs=5)
    rivals = answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    alternatives = chat.page.locator("#alternatives")
    chat.reply.locator(".token").first.hover()
    shown = alternatives.locator(".percent").all_text_contents()
    assert shown[:5] == [f"{100 * math.exp(rival['logprob']):.1f}%" for rival in rivals]
    chat.page.keyboard.press("Escape")
    expect(alternatives).to_be_hidden()

    chat.button("Remove", chat.question).press("Tab")
    chat.page.keyboard.press("ArrowRight")
    expect(chat.reply.locator(".token").nth(1)).to_be_focused()
    expect(alternatives).to_be_visible()
    chat.page.keyboard.press("Tab")
    expect(chat.button("Tokens")).to_be_focused()


def test_a_reply_under_way_survives_a_double_click_and_a_reload_and_can_be_stopped(chat, client):
    chat.open(client.url)
    chat.fields = {"grammar": saying("".join(f"p{n}\n\n" for n in range(150)))}
    paragraphs = chat.reply.locator(".content p")
    with slowed(client.model, 0.05):
        chat.input.fill("Hello")
        chat.button("Send").dblclick(delay=100)
        expect(paragraphs.nth(6)).to_have_text("p6")
        assert paragraphs.all_text_contents()[:7] == [f"p{n}" for n in range(7)]
        chat.input.fill("A draft")
        chat.page.reload()
        expect(chat.reply.locator(".status")).to_contain_text("unfinished")
        expect(paragraphs.nth(6)).to_have_text("p6")
        expect(chat.question).to_contain_text("Hello")
        expect(chat.input).to_have_value("A draft")
        chat.button("Tokens").click()
        expect(chat.reply.locator(".tokens")).to_contain_text("p6")

        until(lambda: not client.model.engine.jobs)
        chat.input.press("Enter")
        expect(chat.page.locator(".content").nth(1)).to_contain_text("p1")
        (job,) = client.model.engine.jobs
        chat.button("Stop").click()
        expect(chat.reply.locator(".status")).to_contain_text("stopped")
        assert until(lambda: job.finish_reason) == "cancelled"


def test_editing_removing_and_regenerating(chat, client):
    chat.open(client.url)
    chat.button("Settings").click()
    chat.page.get_by_label("System prompt").fill("Be brief.")
    chat.page.get_by_label("Temperature").fill("0")
    chat.say("One", "Two")
    chat.edit(chat.reply, "Deux")
    chat.button("Save").click()
    chat.say("Three", "Four")
    chat.page.reload()
    chat.edit(chat.question, "Trois")
    with chat.answering("Quatre"):
        chat.button("Save and send").click()
    assert [text for _, text in chat.sent()] == ["Be brief.", "One", "Deux", "Trois"]
    assert chat.bodies[-1]["temperature"] == 0 and "top_k" not in chat.bodies[-1]
    expect(chat.transcript).to_have_text(["One", "Deux", "Trois", "Quatre"])
    chat.button("Earlier version").click()

    chat.button("Remove").first.click()
    chat.button("Undo").click()
    chat.button("Remove").nth(1).dblclick(delay=100)
    expect(chat.transcript).to_have_text(["One", "Trois", "Four"])
    chat.page.reload()
    chat.say("Five", "Six")
    assert chat.sent()[1:] == [("user", "One\n\nTrois"), ("assistant", "Four"), ("user", "Five")]
    with chat.answering("Zwei"):
        chat.button("Get a reply").click()
    expect(chat.transcript).to_have_text(["One", "Zwei", "Trois", "Four", "Five", "Six"])


def test_a_failed_turn_spoils_no_later_one(chat, client):
    chat.open(client.url)
    chat.say("qz" * 2000)
    expect(chat.reply.locator(".error")).to_contain_text(re.compile("context of 1024.*Edit or remove"))
    expect(chat.question).to_contain_text("left out")
    chat.say("Hi", "Hello")
    assert chat.sent() == [("user", "Hi")]
    chat.button("Remove").first.click()
    expect(chat.transcript).to_have_text(["Hi", "Hello"])

    with slowed(client.model, 1):
        chat.input.fill("Wait")
        with chat.answering("Never seen"):
            chat.input.press("Enter")
            chat.button("Stop").click()
    expect(chat.reply).to_contain_text("Stopped before")
    chat.say("Go", "Gone")
    assert chat.sent() == [("user", "Hi"), ("assistant", "Hello"), ("user", "Wait\n\nGo")]


def test_chats_are_listed_renamed_exported_deleted_and_shared_by_tabs(chat, client):
    chat.open(client.url)
    chat.say("First", "One")
    chat.button("New chat").click()
    expect(chat.transcript).to_have_count(0)
    chat.say("Second", "Two")
    chat.typed = "Renamed"
    chat.button("Rename").click()
    assert chat.download("Export") == "# Renamed\n\n## You\n\nSecond\n\n## tiny\n\nTwo\n"

    other = Chat(chat.page.context.new_page())
    other.open(client.url)
    expect(other.titles).to_have_text(["Renamed", "First"])
    other.say("More", "Three")
    chat.page.bring_to_front()
    expect(chat.transcript).to_have_text(["Second", "Two", "More", "Three"])
    exported = chat.download("Export all")
    chat.button("Delete").click()
    expect(other.titles).to_have_text(["First"])
    expect(other.transcript).to_have_count(0)
    chat.page.reload()
    chat.titles.click()
    expect(chat.transcript).to_have_text(["First", "One"])

    for text, outcome in [
        ("{", "not a file that Export all wrote"),
        (exported.replace('"version":1', '"version":2'), "a newer refllm"),
        (exported.replace('"content":"More"', '"content":7'), "damaged"),
        (exported, "Imported 1 chat."),
    ]:
        file = {"name": "chats.json", "mimeType": "application/json", "buffer": text.encode()}
        chat.page.locator("#import-file").set_input_files(file)
        expect(chat.notices).to_contain_text(outcome)
    chat.page.reload()
    chat.titles.get_by_text("Renamed").click()
    expect(chat.transcript).to_have_text(["Second", "Two", "More", "Three"])


def test_what_earlier_pages_stored_still_opens(chat, client):
    """Each sample was written by the page that it is named after, and is never rewritten."""
    chat.page.goto(f"{client.url}/health")
    chat.page.evaluate(STORE, json.loads((STORED / "stored_1.json").read_text(encoding="utf-8")))
    for storage, items in json.loads((STORED / "stored_0.1.0.json").read_text(encoding="utf-8")).items():
        chat.page.evaluate(f"items => Object.assign({storage}, items)", items)
    chat.open(client.url)
    chat.page.reload()
    expect(chat.titles).to_have_count(2)
    expect(chat.transcript).to_have_text(
        ["What colour is this?", "It is red.", "Are you sure?", "Yes.", "And now?", ""]
    )
    expect(chat.page.locator(".thinking:visible")).to_contain_text("Look again.")
    assert chat.page.locator(".user img").evaluate("image => image.naturalWidth") == 64
    chat.say("Well?")
    roles = [role for role, _ in chat.sent()]
    assert roles == ["system", "user", "assistant", "user", "assistant", "user"]
    assert chat.sent()[0][1] == "Be brief." and chat.bodies[0]["temperature"] == 0.25

    chat.titles.get_by_text("Counting").click()
    expect(chat.transcript).to_have_text(["One", "Three"])
    expect(chat.input).to_have_value("Four")
    chat.button("Earlier version").click()
    chat.button("Tokens").click()
    expect(chat.reply.locator(".tokens")).to_have_text("Two")


def test_a_newer_page_s_storage_is_left_alone(chat, client):
    chat.page.goto(f"{client.url}/health")
    chat.page.evaluate(STORE, {"version": 2, "tables": {}})
    chat.open(client.url)
    chat.say("Hello", "Hi")
    expect(chat.notices).to_contain_text(re.compile("not being saved.*a newer refllm"))
    assert '"content":"Hi"' in chat.download("Export all")
    assert chat.page.evaluate("indexedDB.databases()") == [{"name": "refllm", "version": 2}]


def test_the_server_stops_and_comes_back_with_other_settings(phone, coder):
    with serving(coder, "-c", 256, "--temp", 0.5, "--chat-template", THINKING) as first:
        phone.open(first.url)
        phone.say("Hello", "Old", reasoning_budget_tokens=0, reasoning_budget_message="<b>Hm")
        expect(phone.reply.locator(".thinking > div, .content p")).to_have_text(["<b>Hm", "Old"])
        expect(phone.page.get_by_label("Temperature")).to_have_attribute("placeholder", "0.5")
    with phone.answering():
        phone.button("Regenerate").click()
    expect(phone.reply.locator(".error")).to_contain_text("The server cannot be reached")
    expect(phone.notices).to_contain_text("The server cannot be reached")
    expect(phone.reply.locator(".content p")).to_have_text("Old")

    small = ("--max-body-size", 0.01)
    with serving(coder, "--port", first.port, "-c", 512, "--temp", 0.25, "--api-key", "sesame", *small):
        phone.button("Enter the key").click()
        phone.page.keyboard.type("wrong\n")
        notice = phone.notices.get_by_text("The API key is wrong")
        expect(notice).to_be_in_viewport(ratio=1)
        notice.click(trial=True)  # nothing covers it
        phone.page.get_by_label("API key").fill("sesame")
        phone.page.keyboard.press("Enter")
        expect(phone.notices).to_be_empty()
        expect(phone.page.locator("#context")).to_have_text("context 512")
        expect(phone.page.get_by_label("Temperature")).to_have_attribute("placeholder", "0.25")
        phone.button("Settings").click()
        with phone.answering("New"):
            phone.button("Regenerate").click()
        expect(phone.reply.locator(".content, .pager span")).to_have_text(["New", "2 / 2"])
        phone.say("word " * 20_000)
        expect(phone.reply.locator(".error")).to_contain_text("too large to send")


def test_each_chat_keeps_its_model_and_looking_loads_none(chat, tmp_path):
    for name in "ab":
        tiny_model(tmp_path / f"{name}.gguf", "Q8_0")
    tiny_model(tmp_path / "0-embedder.gguf", like="bert")  # first in the list, and not offered
    with serving_folder(tmp_path) as client:
        chat.open(client.url)
        model = chat.page.get_by_label("Model", exact=True)
        expect(model.locator("option")).to_have_text(["a", "b"])
        model.select_option("b")
        chat.say("First", "One")
        expect(chat.page.locator("#context")).to_have_text("context 256")
        chat.button("New chat").click()
        model.select_option("a")
        chat.input.fill("Second")
        chat.page.reload()
        expect(model).to_have_value("a")
        chat.titles.get_by_text("First").click()
        expect(model).to_have_value("b")
        assert loaded(client) == ["b"] and len(client.loads) == 1


def test_a_page_from_another_origin_cannot_make_the_model_work(chat, client, thinker):
    chat.page.goto(f"{thinker.url}/health")  # another port, and no policy of ours that stops the request
    n_steps = client.model.engine.scheduler.n_steps
    post = (
        "url => fetch(url, {method: 'POST', mode: 'no-cors', body: '{\"prompt\": \"Hi\", \"n_predict\": 1}'})"
    )
    chat.page.evaluate(post, f"{client.url}/completion")
    assert client.model.engine.scheduler.n_steps == n_steps
    chat.page.goto(f"{client.url}/health")
    chat.page.evaluate(post, f"{client.url}/completion")
    assert client.model.engine.scheduler.n_steps > n_steps
