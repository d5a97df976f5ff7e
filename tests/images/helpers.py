import base64
import io
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from tests.models.hf_models import noise_png

NOISE = noise_png(230, 100)  # 3 x 7 tokens


def plain(colour, kind="PNG", size=(230, 100)):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), kind)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image(source):
    return {"type": "image_url", "image_url": {"url": data_url(source) if type(source) is bytes else source}}


def user(*parts):
    """Strings are text, and bytes are images."""
    made = {str: lambda text: {"type": "text", "text": text}, bytes: image, dict: dict}
    return {"role": "user", "content": [made[type(part)](part) for part in parts]}


class _Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        page = self.server.pages.get(self.path)
        self.send_response({bytes: 200, str: 302}.get(type(page), 404))
        if isinstance(page, str):
            self.send_header("Location", page)
        self.end_headers()
        self.wfile.write(page if isinstance(page, bytes) else b"")

    def log_message(self, *args):
        pass


@contextmanager
def website(pages):
    """On loopback. A page is its bytes, or the URL that it redirects to."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Pages) as site:
        site.pages, site.requests, site.host = pages, [], f"127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()
