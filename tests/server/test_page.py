"""The chat page, in Chromium."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.serving import CHAT, saying, serving, slowed, until
from tests.server.test_models_dir import serving_folder
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.slow

MARKDOWN = """# Title
Some **bold *and* slanted**, `a <b>` and snake_case_name, 2 * 3 * 4. [Docs](https://example.com/a_(b))

1. one
   - inner
2. two

> quoted

| a | b |
|---|---|
| 1 | 2 |

```python
print("**<i>")
```"""
HTML = (
    '<script>window.ran = 1</script><img src=x onerror="window.ran = 1"> &lt; '
    '[a](javascript:window.ran=1) ![b](https://example.com/b.png) [c](https://example.com/"onclick="x)'
)


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("REFLLM_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "install Chromium, or set REFLLM_CHROMIUM"
    expect.set_options(timeout=300_000)
    with sync_playwright() as playwright:
        offline = [
            "--disable-gpu",
            "--disable-quic",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        yield playwright.chromium.launch(executable_path=program, args=offline, timeout=300_000)


class Chat:
    """The page in a fresh tab. `fields` are added to its requests, to dictate what the model writes."""

    def __init__(self, browser):
        self.page, self.fields, self.bodies, self.urls, self.errors = browser.new_page(), {}, [], [], []
        self.page.set_default_timeout(300_000)
        self.page.on("request", lambda request: self.urls.append(request.url))
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.route(f"**{CHAT}", self._add_fields)
        self.reply = self.page.locator(".assistant").last

    def _add_fields(self, route):
        self.bodies.append(route.request.post_data_json)
        route.continue_(post_data=self.bodies[-1] | self.fields)

    def send(self, text, **fields):
        self.fields = fields
        self.page.get_by_label("Message").fill(text)
        self.page.keyboard.press("Enter")

    def say(self, text, **fields):
        self.send(text, **fields)
        expect(self.page.get_by_role("button", name="Send")).to_be_visible()

    def texts(self, selector):
        return self.reply.locator(selector).all_text_contents()


@pytest.fixture
def chat(browser, client):
    chat = Chat(browser)
    chat.page.goto(client.url)
    yield chat
    chat.page.close()
    assert not chat.errors
    assert all(url.startswith("http://127.0.0.1:") for url in chat.urls)


def test_a_reply_is_shown_as_markdown_with_its_speed(chat):
    chat.say("Hello", grammar=saying(MARKDOWN))
    assert chat.texts("h1, strong, strong em") == ["Title", "bold and slanted", "and"]
    assert chat.texts("em, code") == ["and", "a <b>", 'print("**<i>")']
    assert chat.texts("ol > li > p, ol ul li") == ["one", "inner", "two"]
    assert chat.texts("blockquote, th, td") == ["quoted", "a", "b", "1", "2"]
    assert chat.reply.get_by_role("link", name="Docs").get_attribute("href") == "https://example.com/a_(b)"
    assert re.match(r"\d+ tokens, [\d.]+ tokens/s", *chat.texts(".speed"))


def test_html_stays_text_everywhere(chat):
    chat.say(HTML, grammar=saying(HTML))
    assert chat.page.locator(".user").text_content() == HTML
    assert chat.texts(".content")[0].startswith(HTML.partition(" ![b]")[0])
    links = chat.reply.locator("a").evaluate_all("links => links.map(link => link.protocol)")
    assert links == ["https:", "https:"]
    chat.reply.get_by_role("button", name="Tokens").click()
    assert chat.texts(".tokens") == [HTML]
    assert chat.page.locator("main :is(script, img, [onclick], [onerror])").count() == 0
    assert chat.page.evaluate("window.ran") is None


def test_a_token_shows_its_alternatives(chat, client):
    chat.say("Hello", temperature=0, max_tokens=4)
    (entry, *_) = client.chat(logprobs=True, top_logprobs=5)["choices"][0]["logprobs"]["content"]
    chat.reply.get_by_role("button", name="Tokens").click()
    chat.reply.locator(".token").first.hover()
    shown = chat.page.locator("#alternatives .percent").all_text_contents()
    assert shown == [f"{100 * 2.718281828 ** other['logprob']:.1f}%" for other in entry["top_logprobs"]]


def test_text_streams_in_and_stop_cancels_it(chat, client):
    with slowed(client.model, 0.1):
        chat.send("Hello", grammar=saying("a" * 900))
        expect(chat.reply.locator(".content")).to_contain_text("aaa")
        (job,) = client.model.engine.jobs
        chat.page.get_by_role("button", name="Stop").click()
        expect(chat.reply.locator(".speed")).to_contain_text("stopped")
        assert until(lambda: job.finish_reason) == "cancelled"


def test_settings_and_earlier_turns_are_sent_and_survive_a_reload(chat):
    chat.page.get_by_role("button", name="ServerSettings").click()
    chat.page.get_by_label("System prompt").fill("Be brief.")
    chat.page.get_by_label("Temperature").fill("0")
    chat.say("One", grammar=saying("Two"))
    chat.page.reload()
    chat.say("Three", grammar=saying("Four"))
    chat.fields = {"grammar": saying("Five")}
    chat.reply.get_by_role("button", name="Regenerate").click()
    expect(chat.page.locator(".content")).to_have_text(["Two", "Five"])
    assert [turn["content"] for turn in chat.bodies[-1]["messages"]] == ["Be brief.", "One", "Two", "Three"]
    assert chat.bodies[-1]["temperature"] == 0 and "top_k" not in chat.bodies[-1]
    chat.page.get_by_role("button", name="New chat").click()
    expect(chat.page.locator("article")).to_have_count(0)


def test_thinking_is_set_apart(chat, thinker):
    chat.page.goto(thinker.url)
    chat.say("Hello", grammar=saying("Yes."), reasoning_budget_tokens=0, reasoning_budget_message="<b>Hm")
    assert chat.texts(".thinking div, .content") == ["<b>Hm", "Yes."]


def test_the_page_asks_for_the_key(chat, coder):
    with serving(coder, "--api-key", "sesame") as client:
        chat.page.goto(client.url)
        chat.say("Hello", grammar=saying("Hi"))
        assert chat.texts(".error") == ["Invalid API Key"]
        chat.page.get_by_label("API key").fill("sesame")
        chat.reply.get_by_role("button", name="Regenerate").click()
        expect(chat.reply.locator(".content")).to_have_text("Hi")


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


def test_one_of_several_models_is_chosen_under_settings(browser, tmp_path):
    for name in "ab":
        tiny_model(tmp_path / f"{name}.gguf", "Q8_0")
    with serving_folder(tmp_path) as client:
        chat = Chat(browser)
        chat.page.goto(client.url)
        expect(chat.page.locator("#model")).to_have_text("Choose a model under Settings")
        chat.page.locator("select[name=model]").select_option("b")
        expect(chat.page.locator("#model")).to_have_text("b · context 256")
        chat.say("Hello", grammar=saying("Hi"))
        assert chat.texts(".content") == ["Hi"] and [model.path.stem for model in client.loads] == ["b"]
        chat.page.reload()
        expect(chat.page.locator("#model")).to_have_text("b · context 256")
        chat.page.close()
