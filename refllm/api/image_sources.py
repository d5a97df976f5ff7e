"""From an image's URL to its bytes. Counterpart: llama-server's `handle_media`.

A URL in a stranger's message must not reach our files or our network. So only `data:` URLs are read, unless
the owner names a folder or some hosts.
"""

import base64
import os
import re
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from refllm.errors import InvalidInputError
from refllm.models.pictures import MAX_BYTES

FETCH_S = 10.0
_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True, kw_only=True)
class ImageSources:
    """Where a chat's images may come from, besides `data:` URLs."""

    folder: str | os.PathLike[str] | None = None  # file://NAME is a file inside it
    any_file: bool = False  # a path, or a file: URL, may lead anywhere
    hosts: Collection[str] = ()  # for http and https: "name" at the usual port, "name:port", or "*"

    def read(self, url: str) -> bytes:
        scheme, _, rest = url.lstrip().partition(":")
        scheme = scheme.lower()
        if scheme == "data":
            return _inline(rest)
        if scheme in _DEFAULT_PORTS:
            return self._fetch(url.strip())
        if self.any_file:
            return read_image_file(_local_path(url) if scheme == "file" else url)
        if scheme == "file" and self.folder is not None:
            return _read_inside(Path(self.folder).resolve(), unquote(rest.removeprefix("//")))
        raise InvalidInputError(
            "file: URLs need --media-path; send the image as a data: URL"
            if scheme == "file"
            else f"{url[:40]!r} is not a URL of the form data:image/png;base64,..."
        )

    def _check_host(self, url: str) -> None:
        parts = urlsplit(url)
        authority = parts.netloc.lower()
        usual_port = _DEFAULT_PORTS.get(parts.scheme)
        name = authority.removesuffix(f":{usual_port}")
        listed = {host.lower() for host in self.hosts} & {"*", name, authority, f"{name}:{usual_port}"}
        if usual_port is None or not listed:
            raise InvalidInputError(
                f"images are not fetched from {parts.scheme}://{authority:.100}; "
                "send a data: URL, or list the host in --media-hosts"
            )

    def _fetch(self, url: str) -> bytes:
        from http.client import HTTPException
        from urllib import request

        check_host = self._check_host
        deadline = time.monotonic() + FETCH_S

        def time_left() -> float:
            if (seconds := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"it took more than {FETCH_S:g} s")
            return seconds

        class CheckedRedirects(request.HTTPRedirectHandler):
            def redirect_request(self, *args: Any) -> request.Request | None:
                response = args[1]
                target = args[-1]
                response.close()  # or its body would be read, however long
                check_host(target)
                time_left()
                return super().redirect_request(*args)

        try:
            check_host(url)
            wanted = request.Request(url, headers={"User-Agent": "refllm"})
            data = bytearray()
            with request.build_opener(CheckedRedirects).open(wanted, timeout=time_left()) as response:
                while len(data) <= MAX_BYTES and time_left() and (part := response.read1(1 << 20)):
                    data += part
            return bytes(data)
        except InvalidInputError:
            raise
        except (OSError, HTTPException, ValueError) as error:
            raise InvalidInputError(f"cannot fetch {url[:100]!r}: {error}") from None


def read_image_file(path: str | os.PathLike[str], name: str | None = None) -> bytes:
    """At most one byte more than an image may have. An error calls the file `name`."""
    try:
        with Path(path).open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InvalidInputError(f"cannot read {name or os.fspath(path)[:200]}: {reason}") from None


def _inline(text: str) -> bytes:
    """The type that the URL claims is often wrong, so the bytes decide."""
    header, comma, payload = text.partition(",")
    if not comma or not header.strip().lower().endswith(";base64"):
        raise InvalidInputError("a data: URL must have the form data:image/png;base64,...")
    try:
        letters = payload.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), b"-_", validate=True)
    except ValueError:
        raise InvalidInputError("the data: URL is not valid base64") from None


def _local_path(url: str) -> str:
    from urllib.request import url2pathname

    return url2pathname(re.sub("^file:(//(localhost(?=/))?)?", "", url.strip(), flags=re.IGNORECASE))


def _read_inside(folder: Path, name: str) -> bytes:
    """One answer for a file that is missing and one that is outside, so that neither can be probed for."""
    if os.name == "nt":
        name = re.sub("^/(?=[A-Za-z]:)", "", name)  # file:///C:/photos/cat.png
    try:
        path = folder / name
        found = path.drive == folder.drive  # to resolve //HOST/share, Windows would log in to that host
        found = found and (path := path.resolve()).is_relative_to(folder) and path.is_file()
    except (OSError, ValueError, RuntimeError):
        found = False
    if not found:
        raise InvalidInputError(f"there is no file {name[:200]!r} inside the folder of --media-path")
    return read_image_file(path, name)
