"""Access control: the API key, and protection from cross-site requests (CSRF) and DNS rebinding.

Withholding CORS headers is not enough, since a browser sends a plain POST from any page without asking first.
So a foreign `Origin` is refused outright. A page can also point its own domain at this machine and become
"same-origin" (DNS rebinding), so a public host name is trusted only if it is listed, or if a key is needed.
"""

import ipaddress
import secrets
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from refllm.server.failures import HttpError
from refllm.server.settings import ServerSettings

_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".lan", ".home.arpa")  # nobody can register these


class Guard:
    def __init__(self, app: ASGIApp, settings: ServerSettings, public_paths: Collection[str]) -> None:
        self._app = app
        self._public_paths = public_paths
        self._keys = [key.encode() for key in settings.api_keys]
        self._origins = settings.cors_origins
        self._listed_hosts = {_host_name(origin) for origin in self._origins}
        self._only_local = is_loopback(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        error = self._check_origin(headers)
        if not error and scope["path"] not in self._public_paths:
            error = self._check_fetch_site(headers) or self._check_key(headers)
        await (error.response(scope["path"]) if error else self._app)(scope, receive, send)

    def _check_origin(self, headers: Headers) -> HttpError | None:
        origin, host = headers.get("origin", "").lower(), headers.get("host", "").lower()
        if "*" in self._origins or origin in self._origins:
            return None
        name = _host_name(f"//{host}")
        trusted = self._keys or name in self._listed_hosts or _is_private(name)
        if origin and not (trusted and origin.partition("://")[2] == host):
            return HttpError(403, f"pages from {origin} may not use this server; see --cors-origins")
        if self._only_local and not trusted:
            return HttpError(403, f"this server is not known as {host}; set --api-key or --cors-origins")
        return None

    def _check_fetch_site(self, headers: Headers) -> HttpError | None:
        """A page's images and links are requested with no `Origin`, and a GET of /props loads a model."""
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_foreign and "origin" not in headers and "*" not in self._origins:
            return HttpError(403, "other pages may not use this server; see --cors-origins")
        return None

    def _check_key(self, headers: Headers) -> HttpError | None:
        return None if self._has_key(headers) else HttpError(401, "Invalid API Key")

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else scheme, headers.get("x-api-key", "")]
        return not self._keys or any(
            secrets.compare_digest(text.strip().encode("latin-1"), key)
            for text in offered
            for key in self._keys
        )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return url


def _is_private(name: str) -> bool:
    """Whether the name is outside public DNS, so that no third party can rebind it."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." not in name or name.endswith(_PRIVATE_DOMAINS)
    return True
