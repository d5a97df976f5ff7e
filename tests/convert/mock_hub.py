"""As much of the Hugging Face hub as a download needs, on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name -> file name -> bytes
        self.requests = []  # every path asked for
        self.sent = []  # (file name, first byte) of every download
        self.cut_at = None  # no download gets past this byte
        self.corrupt = self.ignore_ranges = self.bare_listing = False
        self.token = None  # if set, every request needs it


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401)
        if (repo := path.removeprefix("/api/models/")) in hub.repos:
            return self.reply(200, json.dumps(self.listing(repo)).encode())
        match = re.fullmatch("/([^/]+/[^/]+)/(resolve|cdn)/[^/]+/(.+)", path)
        if not match or match[3] not in hub.repos.get(match[1], {}):
            return self.reply(404)
        data = hub.repos[match[1]][match[3]]
        if self.command == "HEAD":
            return self.reply(200, data, {"ETag": f'"{_sha256(data)}"', "X-Repo-Commit": "0" * 40})
        if match[2] == "resolve":
            return self.reply(302, headers={"Location": self.path.replace("/resolve/", "/cdn/")})
        return self.download(match[3], data[::-1] if hub.corrupt else data)

    do_HEAD = do_GET

    def listing(self, repo):
        files = self.server.repos[repo]
        siblings = [{"rfilename": name} for name in files]
        for sibling, data in zip([] if self.server.bare_listing else siblings, files.values(), strict=False):
            sibling |= {
                "size": len(data),
                "lfs": {"size": len(data), "sha256": _sha256(data), "pointerSize": 1},
            }
        return {"id": repo, "sha": _sha256(b"".join(files.values()))[:40], "siblings": siblings}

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


def _sha256(data):
    return hashlib.sha256(data).hexdigest()
