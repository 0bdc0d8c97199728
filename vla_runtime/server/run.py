"""Starts the server, and runs it until it is interrupted."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vla_runtime.common import extras
from vla_runtime.common.addresses import Address
from vla_runtime.common.collector import frozen_heap
from vla_runtime.errors import InputError
from vla_runtime.protocol.keys import Keys, keys_for
from vla_runtime.server.config import ServeConfig, make_config
from vla_runtime.server.gateways.config import GatewayConfig, OpenpiConfig
from vla_runtime.server.zeromq import Server

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from vla_runtime.engine.fleet import Fleet
    from vla_runtime.server.gateways.gateway import Gateway

DEFAULT_HTTP = "127.0.0.1:8000"
HTTP_BESIDE_OPENPI = "127.0.0.1:8001"


def serve(
    *, config: str | Path | None = None, on_ready: Callable[[dict[str, Any]], object] | None = None, **options: Any
) -> None:
    """The options are those of `vla serve`, and win over the file `config`. `on_ready` gets the addresses."""
    settings = make_config(config, {name: value for name, value in options.items() if value is not None})
    http = Address.parse(settings.http or _default_http(settings), "http")
    api_key = settings.api_key or os.environ.get("VLA_API_KEY") or None
    for address in (http, *(gateway.address for gateway in settings.gateways)):
        if not address.is_loopback and api_key is None and not settings.insecure:
            raise InputError(f"{address} can be reached from other machines. Set VLA_API_KEY, or pass --insecure.")
    bind = Address.parse(settings.bind, "tcp")
    keys = keys_for(bind, settings.keys, settings.insecure, engine=True)
    extras.require("engine")
    if settings.replicas is None:
        run_engine(settings, bind, keys, http, api_key, lambda ready, _: on_ready and on_ready(ready))
    else:
        from vla_runtime.server.replicas.run import serve_replicas

        serve_replicas(run_engine, settings, bind, keys, http, api_key, on_ready)


def run_engine(
    settings: ServeConfig,
    bind: Address,
    keys: Keys | None,
    http: Address,
    api_key: str | None,
    on_ready: Callable[[dict[str, Any], "Fleet | None"], object],
    sharers: int = 1,
) -> None:
    """Takes its ports, loads, and serves, on any thread. `sharers` engines in all divide the device's memory."""
    with ExitStack() as stack:
        server = stack.enter_context(Server(bind, keys)) if settings.policies else None
        gateways = [stack.enter_context(_gateway(own, api_key)) for own in settings.gateways]
        from vla_runtime.server.api.app import Api
        from vla_runtime.server.loading import load_fleet, load_texts, set_threads
        from vla_runtime.server.loop import Bell, Loop

        api = Api(api_key, settings.max_queue)
        url = listen_http(stack, api.app, http, settings)
        bell = stack.enter_context(closing(Bell()))
        set_threads(settings)
        if server is not None:
            server.fleet = load_fleet(settings, api)
            for gateway in gateways:
                gateway.attach(server)
        services = load_texts(settings, bell.ring, sharers)
        try:
            with frozen_heap():
                loop = Loop(server, list(services.values()), settings.text_share, settings.stuck_after_s)
                api.heartbeat = loop.heartbeat
                api.services = services
                for gateway in gateways:
                    gateway.open(loop.heartbeat)
                ready = {"bind": server and server.endpoint, "policies": list(settings.policies)}
                ready |= {gateway.config.name: gateway.endpoint for gateway in gateways}
                on_ready(ready | {"http": url, "models": list(services)}, None if server is None else server.fleet)
                loop.run(bell)
        finally:
            api.services = None
            for service in services.values():
                service.abort("the server is stopping")


def _default_http(settings: ServeConfig) -> str:
    """openpi's usual port is also ours, and its clients are the harder to change."""
    taken = settings.openpi is not None and settings.openpi.address.port == Address.parse(DEFAULT_HTTP, "http").port
    return HTTP_BESIDE_OPENPI if taken else DEFAULT_HTTP


def _gateway(config: GatewayConfig, api_key: str | None) -> "Gateway[Any]":
    from vla_runtime.server.gateways.groot import GrootGateway
    from vla_runtime.server.gateways.openpi import OpenpiGateway

    kind: type[Gateway[Any]] = OpenpiGateway if isinstance(config, OpenpiConfig) else GrootGateway
    return kind(config, api_key)


def listen_http(stack: ExitStack, app: "ASGIApp", address: Address, settings: ServeConfig) -> str | None:
    from vla_runtime.server.api.listener import Listener

    try:
        return stack.enter_context(Listener(app, address)).url
    except InputError as error:
        if settings.models or settings.http is not None:
            raise
        logging.getLogger(__name__).warning("There will be no /health or /metrics. %s", error)
        return None
