"""Attaching images in the chat page, in Chromium."""

import base64
import io

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.images.helpers import NOISE, data_url, plain, user
from tests.server.serving import saying, serving
from tests.server.test_page import Chat, browser  # noqa: F401 (a fixture)

pytestmark = pytest.mark.slow

# A paste or a drop, which Playwright cannot make with a file.
DELIVER = """(target, [kind, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], `${kind}.png`, { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  target.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


@pytest.fixture
def chat(browser):  # noqa: F811
    chat = Chat(browser)
    yield chat
    chat.page.close()
    assert not chat.errors


def choose(chat, name, data, kind="image/png"):
    with chat.page.expect_file_chooser() as chooser:
        chat.page.get_by_role("button", name="Attach", exact=True).click()
    chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})


def deliver(chat, kind, data):
    chat.page.get_by_label("Message").evaluate(DELIVER, [kind, list(data)])


def say(chat, text, reply):
    chat.send(text, grammar=saying(reply))
    expect(chat.reply.locator(".content")).to_have_text(reply)
    expect(chat.page.get_by_role("button", name="Send")).to_be_visible()


def test_images_are_chosen_pasted_and_dropped(chat, path, mmproj):
    with serving(path, "--mmproj", mmproj, "--image-max-tokens", 32) as client:
        chat.page.goto(client.url)
        choose(chat, "noise.png", NOISE)
        choose(chat, "unwanted.png", plain("green"))
        deliver(chat, "paste", plain("red"))
        deliver(chat, "drop", plain("blue"))
        choose(chat, "<b>broken.png", b"no image")
        expect(chat.page.locator("#attach-error")).to_contain_text("<b>broken.png is damaged")
        chat.page.get_by_role("button", name="Remove unwanted.png").click()
        say(chat, "Compare", "one")
        assert chat.bodies[0]["messages"] == [user(NOISE, plain("red"), plain("blue"), "Compare")]
        assert chat.page.locator("#attachments img").count() == 0

        chat.page.reload()
        assert chat.page.locator(".user img").first.get_attribute("src") == data_url(NOISE)
        photo, exif = io.BytesIO(), Image.Exif()
        exif[0x0112] = 6  # taken on its side
        Image.new("RGB", (4096, 2048), "red").save(photo, "JPEG", exif=exif)
        choose(chat, "photo.jpg", photo.getvalue(), "image/jpeg")
        say(chat, "", "two")
        first, _, last = chat.bodies[1]["messages"]
        assert first == chat.bodies[0]["messages"][0]
        sent = base64.b64decode(last["content"][0]["image_url"]["url"].partition(",")[2])
        assert Image.open(io.BytesIO(sent)).size == (1449, 2897)


def test_a_server_without_a_projector_offers_no_button(chat, path):
    with serving(path) as client:
        chat.page.goto(client.url)
        expect(chat.page.locator("#model")).to_contain_text("context")
        expect(chat.page.locator("#attach")).to_be_hidden()
        deliver(chat, "drop", NOISE)
        expect(chat.page.locator("#attach-error")).to_contain_text("--mmproj")
