"""Who may see the robots' frames and give them orders."""

import hmac
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.requests import Request

from vla_runtime.common.addresses import Address
from vla_runtime.server.api.errors import ApiError

PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


@dataclass(frozen=True)
class Guard:
    key: str | None = field(repr=False)
    is_shared: bool  # The address is beyond loopback, or has a text key, which shows that others reach it.

    def check(self, request: Request) -> None:
        if self.key is not None:
            self._check_key(request, self.key)
        elif self.is_shared or _is_from_proxy(request):
            raise ApiError(
                403,
                "Others can reach this engine, so its robots are shown and controlled only with an operator's key. "
                "Start it with VLA_OPERATOR_KEY set.",
                code="no_operator_key",
            )
        else:
            _check_same_site(request)

    def _check_key(self, request: Request, key: str) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), key.encode()):
            message = "This needs the operator's key (VLA_OPERATOR_KEY), which is not the text key."
            raise ApiError(401, message, code="invalid_operator_key")


def _is_from_proxy(request: Request) -> bool:
    """nginx adds no header by default, but it then speaks HTTP/1.0, which no browser does."""
    return request.scope["http_version"] == "1.0" or any(name in request.headers for name in PROXY_HEADERS)


def _check_same_site(request: Request) -> None:
    """A browser lets any page send to loopback, and lets it read the answer if its own name leads there."""
    host = request.headers.get("host", "")
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        name = ""
    is_local = name == "localhost" or Address(name, 0).is_loopback
    is_own_origin = request.headers.get("origin", f"http://{host}") == f"http://{host}"
    is_own_site = request.headers.get("sec-fetch-site", "none") in ("none", "same-origin")
    if not (is_local and is_own_origin and is_own_site):
        message = "Only the engine's own page may do this, opened as localhost or 127.0.0.1."
        raise ApiError(403, message, code="other_site")
