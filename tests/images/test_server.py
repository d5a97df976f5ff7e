"""Images over HTTP."""

import struct
import zlib

import openai
import pytest

from refllm.cli.serve import server_settings
from refllm.errors import InvalidInputError
from tests.engine.pausing import paused
from tests.images.helpers import NOISE, image, plain, user, website
from tests.server.serving import CHAT, joined, parse_flags, serving


@pytest.fixture(scope="module")
def client(path, mmproj):
    with serving(path, "-c", 512, "--mmproj", mmproj, "--max-body-size", 1) as client:
        yield client


def choices(client, *parts):
    return client.chat([user(*parts, "Hi")], logprobs=True)["choices"]


def refusal(client, *parts, path=CHAT):
    answer = client.ask(path, {"messages": [user(*parts)], "stream": True})
    assert answer.status == 400
    return answer.json["error"]["message"]


def test_the_server_says_that_it_sees(client):
    assert client.ask("/props").json["modalities"]["vision"]
    models = client.ask("/v1/models").json
    assert "image" in models["data"][0]["architecture"]["input_modalities"]
    assert "multimodal" in models["models"][0]["capabilities"]


def test_openais_client_sends_an_image(client):
    part = image(NOISE)
    part["image_url"]["detail"] = "high"
    with openai.OpenAI(base_url=client.url + "/v1", api_key="none") as api:
        messages = [user(part, "Hi")]
        reply = api.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=8, n=2)
    assert reply.usage.prompt_tokens == client.chat([user("Hi")])["usage"]["prompt_tokens"] + 21 + 2
    assert {choice.message.content for choice in reply.choices} == {
        joined(client.chat(messages, stream=True))
    }


def test_the_reply_follows_the_pixels(client):
    red = choices(client, plain("red"))
    assert choices(client, plain("blue")) != red == choices(client, plain("red", "BMP"))


def test_a_bad_image_is_refused_without_the_engine(client):
    header = b"IHDR" + struct.pack(">II", 30000, 30000) + NOISE[24:29]
    vast = NOISE[:12] + header + struct.pack(">I", zlib.crc32(header)) + NOISE[33:]
    with paused(client.model.engine):
        assert "too many pixels" in refusal(client, vast)
        assert "damaged" in refusal(client, NOISE[:2000])
        assert "PNG, JPEG" in refusal(client, b"<svg/>")
        assert "too many for a context" in refusal(client, plain("red", size=(1000, 1000)))
        assert "image_url" in refusal(client, NOISE, path="/apply-template")
    announced = {"Content-Length": str(2**20 + 1)}
    assert client.ask(CHAT, b"", announced).status == 413


def test_other_urls_need_their_flags(client, path, mmproj, tmp_path):
    (tmp_path / "a.png").write_bytes(NOISE)
    with website({"/a.png": NOISE}) as site:
        file, remote = image((tmp_path / "a.png").as_uri()), image(f"http://{site.host}/a.png")
        assert "--media-path" in refusal(client, file) and "--media-hosts" in refusal(client, remote)
        assert site.requests == []
        with serving(path, "--mmproj", mmproj, "--media-path", tmp_path, "--media-hosts", site.host) as wider:
            for part in (file, image("file://a.png"), remote):
                assert choices(wider, part) == choices(client, NOISE)
            assert "data:" in refusal(wider, image(str(tmp_path / "a.png")))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--media-path .", "need --mmproj"),
        ("--mmproj a --media-path none", "not a folder"),
        ("--mmproj a --media-hosts http://host/", "host:8000"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message):
    with pytest.raises(InvalidInputError, match=message):
        server_settings(parse_flags(*flags.split()))
