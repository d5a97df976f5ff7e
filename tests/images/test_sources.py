"""Which URLs are read. Every file and host here is one that the test made."""

import base64
import os
import socket
from urllib.parse import quote

import pytest

from refllm.api import ImageSources, image_sources
from refllm.errors import InvalidInputError
from tests.images.helpers import NOISE, data_url, website


@pytest.mark.parametrize(
    "url",
    [
        data_url(NOISE),
        data_url(NOISE).rstrip("="),
        "DATA:image/jpg;name=a.jpg;BASE64," + base64.encodebytes(NOISE).decode().replace("\n", "\r\n"),
        " data:application/octet-stream;base64," + base64.urlsafe_b64encode(NOISE).decode(),
    ],
    ids=["usual", "unpadded", "wrapped", "url-safe"],
)
def test_the_usual_spellings_of_a_data_url_are_read(url):
    assert ImageSources().read(url) == NOISE


@pytest.mark.parametrize("url", ["", "AAAA", "data:", "data:,AAAA", "data:;base64,A", "data:;base64,AAé?"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(InvalidInputError, match="data:"):
        ImageSources().read(url)


def test_by_default_no_file_and_no_host_is_read(tmp_path):
    (file := tmp_path / "a.png").write_bytes(NOISE)
    with website({"/a.png": NOISE}) as site:
        for url in (str(file), file.as_uri(), f"http://{site.host}/a.png", f" HTTP://{site.host}/a.png"):
            with pytest.raises(InvalidInputError, match="data:"):
                ImageSources().read(url)
    assert site.requests == []


def test_a_folder_gives_its_own_files_and_no_others(tmp_path):
    (folder := tmp_path / "media").mkdir()
    (inside := folder / "my cat.png").write_bytes(NOISE)
    (outside := tmp_path / "media.png").write_bytes(NOISE)
    if os.name != "nt":  # where a link needs a privilege
        (folder / "link.png").symlink_to(outside)
    read = ImageSources(folder=folder).read
    assert read("file://my cat.png") == read("file://my%20cat.png") == read(inside.as_uri()) == NOISE
    for name in ("../media.png", "%2e%2e/media.png", quote(str(outside)), "link.png", "none.png", "", "a%00"):
        with pytest.raises(InvalidInputError, match="there is no file"):
            read(f"file://{name}")


def test_a_program_may_allow_any_file(tmp_path):
    (file := tmp_path / "100% cat.png").write_bytes(NOISE)
    read = ImageSources(any_file=True).read
    assert read(str(file)) == read(file.as_uri()) == NOISE
    with pytest.raises(InvalidInputError, match=r"cannot read .*none\.png"):
        read(str(tmp_path / "none.png"))


def test_only_listed_hosts_are_asked_even_after_a_redirect():
    with website({"/a.png": NOISE}) as other:
        pages = {"/a.png": NOISE, "/moved": "/a.png", "/loop": "/loop", "/away": f"http://{other.host}/a.png"}
        with website(pages) as site:
            read = ImageSources(hosts=[site.host]).read
            assert read(f"http://{site.host}/a.png") == read(f"http://{site.host}/moved") == NOISE
            for url in (f"{other.host}/a.png", f"{site.host}/away", f"{site.host}@{other.host}/a.png"):
                with pytest.raises(InvalidInputError, match="--media-hosts"):
                    read(f"http://{url}")
            with pytest.raises(InvalidInputError, match="--media-hosts"):  # a bare name is its usual port
                ImageSources(hosts=["127.0.0.1"]).read(f"http://{other.host}/a.png")
            assert other.requests == []
            for page in ("none", "loop", "a b"):
                with pytest.raises(InvalidInputError, match="cannot fetch"):
                    read(f"http://{site.host}/{page}")
            assert ImageSources(hosts=["*"]).read(f"http://{site.host}/away") == NOISE


def test_a_host_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(image_sources, "FETCH_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(InvalidInputError, match="cannot fetch"):
            ImageSources(hosts=[host]).read(f"http://{host}/a.png")
