"""Chromium, and the chat page as a user works it."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.server.serving import CHAT, saying

PATIENCE_MS = 300_000  # a first run compiles kernels
PHONE = {"viewport": {"width": 390, "height": 780}, "has_touch": True, "is_mobile": True}


@contextmanager
def chromium():
    program = os.environ.get("REFLLM_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "install Chromium, or set REFLLM_CHROMIUM"
    offline = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=offline, timeout=PATIENCE_MS)


@contextmanager
def fresh_chat(browser, **options):
    """The page in a profile of its own. It must raise nothing, and request nothing from elsewhere."""
    errors = []
    urls = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("request", lambda request: urls.append(request.url))
        context.on("weberror", lambda error: errors.append(error.error))
        yield Chat(context.new_page())
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") for url in urls)


class Chat:
    """One tab. `fields` are added to its requests, to dictate what the model writes."""

    def __init__(self, page):
        self.page = page
        self.fields = {}
        self.bodies = []
        self.typed = ""  # the answer to a prompt; every dialog is accepted
        self.input = page.get_by_label("Message", exact=True)
        self.question = page.locator(".user").last
        self.reply = page.locator(".assistant").last
        self.transcript = page.locator(".bubble, .content")
        self.titles = page.locator("#chat-list a")
        self.notices = page.locator("#notices")
        page.route(f"**{CHAT}", self._add_fields)
        page.on("dialog", lambda dialog: dialog.accept(self.typed))

    def _add_fields(self, route):
        self.bodies.append(route.request.post_data_json)
        route.continue_(post_data=self.bodies[-1] | self.fields)

    def open(self, url):
        self.page.goto(url)
        expect(self.input).to_be_enabled()

    def button(self, name, inside=None):
        return (inside or self.page).get_by_role("button", name=name, exact=True)

    @contextmanager
    def answering(self, reply=None, **fields):
        """Wait for the end of the reply that the block asks for."""
        self.fields = fields | ({} if reply is None else {"grammar": saying(reply)})
        with self.page.expect_request(f"**{CHAT}"):
            yield
        expect(self.button("Send")).to_be_visible()

    def say(self, text, reply=None, **fields):
        self.input.fill(text)
        with self.answering(reply, **fields):
            self.button("Send").click()

    def edit(self, message, text):
        self.button("Edit", message).click()
        message.get_by_label("Edited text").fill(text)

    def download(self, name):
        with self.page.expect_download() as download:
            self.button(name).first.click()
        return download.value.path().read_text(encoding="utf-8")

    def sent(self):
        """The last request's turns."""
        return [(turn["role"], turn["content"]) for turn in self.bodies[-1]["messages"]]

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")
