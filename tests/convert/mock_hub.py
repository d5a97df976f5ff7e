"""As much of the Hugging Face hub as a download needs, on loopback."""

import hashlib
import json
import os
import random
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import close_session, constants, file_download

DATA = random.Random(0).randbytes(5 << 16)


@contextmanager
def serving():
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def only_hub(server, folder):
    """Make `server` the hub, with caches under `folder`, and the only thing that can be reached.

    This process can look up no other address. A child has it as the proxy for every address.
    """
    look_up = socket.getaddrinfo

    def look_up_mock(host, port, *args, **options):
        if f"{host}:{port}" != server.address:
            server.strays.append(f"{host}:{port}")
            raise OSError("this test may reach only the mock hub")
        return look_up(host, port, *args, **options)

    variables = {"HF_ENDPOINT": server.url, "HF_TOKEN": "hf_test", "HF_HOME": folder / "hf"}
    variables |= {"REFLLM_CACHE": folder / "cache", "http_proxy": server.url, "https_proxy": server.url}
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if re.fullmatch(r"(HF|HUGGING_?FACE|TRANSFORMERS)_\w+|\w+_PROXY", name.upper()):
                patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, str(value))
        patch.setattr(socket, "getaddrinfo", look_up_mock)
        # The client read the environment when it was imported.
        patch.setattr(constants, "ENDPOINT", server.url)
        patch.setattr(constants, "HF_HUB_CACHE", str(folder / "hf" / "hub"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in ("constants", "file_download"):  # older versions keep a second copy
            patch.setattr(f"huggingface_hub.{module}.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        patch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1 << 16)
        patch.setattr(file_download, "time", SimpleNamespace(sleep=lambda seconds: None))  # between retries
        if os.name == "nt":  # as for a user without the privilege; Wine only pretends to make links
            patch.setattr(file_download, "are_symlinks_supported", lambda *args, **options: False)
        close_session()  # a session remembers its proxies
        try:
            yield
        finally:
            close_session()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        self.repos = {"me/m": {"m-Q8_0.gguf": DATA, "README.md": b"hello"}}  # a branch is OWNER/REPO@NAME
        self.strays = []  # every other address that someone tried to reach
        self.requests = []  # every path asked for
        self.sent = []  # (file name, first byte) of every download
        self.cut_at = None  # no download gets past this byte
        self.corrupt = self.ignore_ranges = self.bare_listing = self.xet = False
        self.token = None  # if set, every request needs it


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if (address := self.headers["Host"] or self.path) != hub.address:
            hub.strays.append(address)
            return self.reply(403)
        hub.requests.append(path)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401)
        if (repo := path.removeprefix("/api/models/").replace("/revision/", "@")) in hub.repos:
            return self.reply(200, json.dumps(self.listing(repo)).encode())
        match = re.fullmatch("/([^/]+/[^/]+)/(resolve|cdn)/[^/]+/(.+)", path)
        branches = [files for name, files in hub.repos.items() if match and name.split("@")[0] == match[1]]
        files = next((each for each in branches if _commit(each) in path), branches[0] if branches else {})
        if not match or match[3] not in files:
            return self.reply(404)
        data = files[match[3]]
        if self.command == "HEAD":
            headers = {"ETag": f'"{_sha256(data)}"', "X-Repo-Commit": _commit(files)}
            xet = {"X-Xet-Hash": _sha256(data), "X-Xet-Refresh-Route": hub.url} if hub.xet else {}
            return self.reply(200, data, headers | xet)
        if match[2] == "resolve":
            return self.reply(302, headers={"Location": self.path.replace("/resolve/", "/cdn/")})
        return self.download(match[3], data[::-1] if hub.corrupt else data)

    do_HEAD = do_CONNECT = do_GET

    def listing(self, repo):
        files = self.server.repos[repo]
        siblings = [{"rfilename": name} for name in files]
        for sibling, data in zip([] if self.server.bare_listing else siblings, files.values(), strict=False):
            sibling |= {
                "size": len(data),
                "lfs": {"size": len(data), "sha256": _sha256(data), "pointerSize": 1},
            }
        return {"id": repo, "sha": _commit(files), "siblings": siblings}

    def download(self, name, data):
        hub, wanted = self.server, self.headers["Range"]
        start = int(wanted.removeprefix("bytes=").rstrip("-")) if wanted and not hub.ignore_ranges else 0
        hub.sent.append((name, start))
        self.reply(206 if start else 200, data[start : hub.cut_at], {"Content-Length": len(data) - start})

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def _commit(files):
    return _sha256(b"".join(files.values()))[:40]


def _sha256(data):
    return hashlib.sha256(data).hexdigest()
