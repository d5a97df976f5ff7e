"""Attaching images in the chat page, in Chromium."""

import base64
import io
import random

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.images.helpers import NOISE, data_url, plain, user
from tests.server.browsing import chromium, fresh_chat
from tests.server.serving import serving

pytestmark = pytest.mark.slow

# A paste or a drop, which Playwright cannot make with a file.
DELIVER = """(target, [kind, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], `${kind}.png`, { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  target.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def client(path, mmproj):
    with serving(path, "--mmproj", mmproj, "--image-max-tokens", 32) as client:
        yield client


@pytest.fixture
def chat(browser):
    with fresh_chat(browser) as chat:
        yield chat


def choose(chat, name, data, kind="image/png"):
    with chat.page.expect_file_chooser() as chooser:
        chat.button("Attach").click()
    chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})


def deliver(chat, kind, data):
    chat.input.evaluate(DELIVER, [kind, list(data)])


def test_images_are_chosen_pasted_dropped_and_kept(chat, client):
    chat.open(client.url)
    choose(chat, "noise.png", NOISE)
    choose(chat, "unwanted.png", plain("green"))
    deliver(chat, "paste", plain("red"))
    deliver(chat, "drop", plain("blue"))
    choose(chat, "<b>broken.png", b"no image")
    expect(chat.page.locator("#attach-error")).to_contain_text("<b>broken.png is damaged")
    chat.page.reload()
    chat.button("Remove picture 2").click()
    chat.say("Compare", "one")
    assert chat.bodies[0]["messages"] == [user(NOISE, plain("red"), plain("blue"), "Compare")]
    assert chat.page.locator("#attachments img").count() == 0

    chat.page.reload()
    assert chat.page.locator(".user img").first.get_attribute("src") == data_url(NOISE)
    photo = io.BytesIO()
    exif = Image.Exif()
    exif[0x0112] = 6  # taken on its side
    Image.new("RGB", (4096, 2048), "red").save(photo, "JPEG", exif=exif)
    choose(chat, "photo.jpg", photo.getvalue(), "image/jpeg")
    chat.say("", "two")
    first, _, last = chat.bodies[1]["messages"]
    assert first == chat.bodies[0]["messages"][0]
    sent = base64.b64decode(last["content"][0]["image_url"]["url"].partition(",")[2])
    assert Image.open(io.BytesIO(sent)).size == (1449, 2897)


def test_large_photos_are_kept_and_a_full_store_is_reported(chat, client, tmp_path):
    photo = tmp_path / "photo.jpg"
    Image.frombytes("RGB", (1800, 1800), random.Random(0).randbytes(3 * 1800**2)).save(photo, quality=90)
    files = chat.page.locator("#files")
    chat.page.goto(f"{client.url}/health")
    devtools = chat.page.context.new_cdp_session(chat.page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": client.url, "quotaSize": 2**20})
    chat.open(client.url)
    files.set_input_files(photo)
    expect(chat.notices).to_contain_text("storage is full")
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": client.url})
    chat.button("Save again").click()
    expect(chat.notices).to_be_empty()

    files.set_input_files(photo)
    expect(chat.page.locator("#attachments img")).to_have_count(2)
    # Playwright takes minutes to report so large a request, so none is made.
    chat.page.evaluate("() => { fetch = () => Promise.reject() }")
    chat.input.fill("Two photos")
    chat.input.press("Enter")
    expect(chat.reply.locator(".error")).to_be_visible()
    # Megabytes take a moment to store, and a read waits for the writes before it.
    chat.page.evaluate("async () => (await import('./store.js')).readSummaries()")
    chat.page.reload()
    expect(chat.transcript).to_have_text(["Two photos", ""])
    sizes = chat.page.locator(".user img").evaluate_all("images => images.map(image => image.src.length)")
    assert len(sizes) == 2 and sum(sizes) > 5 * 2**20  # more than sessionStorage holds


def test_a_restart_takes_the_projector_away_or_brings_it(chat, path, mmproj):
    with serving(path) as first:
        chat.open(first.url)
        expect(chat.page.locator("#context")).to_contain_text("context")
        expect(chat.page.locator("#attach")).to_be_hidden()
        deliver(chat, "drop", NOISE)
        expect(chat.page.locator("#attach-error")).to_contain_text("--mmproj")
    with serving(path, "--port", first.port, "--mmproj", mmproj):
        deliver(chat, "drop", NOISE)
        expect(chat.button("Remove picture 1")).to_be_visible()
    with serving(path, "--port", first.port):
        chat.say("Look")
        expect(chat.reply.locator(".error")).to_contain_text("Edit or remove")
        chat.say("Hi", "Hello")
        assert chat.sent() == [("user", "Hi")]
        chat.button("Edit").first.click()
        chat.button("Remove picture 1").click()
        with chat.answering("At what?"):
            chat.button("Save and send").click()
        expect(chat.transcript).to_have_text(["Look", "At what?", "Hi", "Hello"])
