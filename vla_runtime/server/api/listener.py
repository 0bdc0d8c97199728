"""Serves an ASGI app from a thread of its own."""

import socket
import threading
from typing import Self

import uvicorn
from starlette.types import ASGIApp

from vla_runtime.common.addresses import Address
from vla_runtime.errors import InputError

SHUTDOWN_S = 2


class Listener:
    def __init__(self, app: ASGIApp, address: Address) -> None:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            self._socket = socket.create_server((address.host, address.port), family=family, backlog=1024)
        except OSError as error:
            raise InputError(f"Cannot listen on {address} ({error.strerror}). Choose another --http.") from error
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{Address(address.host, self._socket.getsockname()[1])}"
        config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=SHUTDOWN_S)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._socket],), name="vla-http", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        self._thread.join(2 * SHUTDOWN_S)
        self._socket.close()
