"""Starts the server, and runs it until it is interrupted."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vla_runtime import extras
from vla_runtime.addresses import Address
from vla_runtime.collector import frozen_heap
from vla_runtime.errors import InputError
from vla_runtime.net.keys import keys_for
from vla_runtime.net.server import Server
from vla_runtime.serving.config import ServeConfig, make_config

if TYPE_CHECKING:
    from vla_runtime.api.app import Api

DEFAULT_HTTP = "127.0.0.1:8000"


def serve(
    *, config: str | Path | None = None, on_ready: Callable[[dict[str, Any]], object] | None = None, **options: Any
) -> None:
    """The options are those of `vla serve`, and win over the file `config`. `on_ready` gets the addresses."""
    settings = make_config(config, {name: value for name, value in options.items() if value is not None})
    http = Address.parse(settings.http or DEFAULT_HTTP, "http")
    api_key = settings.api_key or os.environ.get("VLA_API_KEY") or None
    if not http.is_loopback and api_key is None and not settings.insecure:
        raise InputError(f"{http} can be reached from other machines. Set VLA_API_KEY, or pass --insecure.")
    bind = Address.parse(settings.bind, "tcp")
    keys = keys_for(bind, settings.keys, settings.insecure, engine=True)
    extras.require("engine")
    with ExitStack() as stack:
        server = stack.enter_context(Server(bind, keys)) if settings.policies else None
        from vla_runtime.api.app import Api
        from vla_runtime.serving.loading import load_fleet, load_texts, set_threads
        from vla_runtime.serving.turns import Turns

        api = Api(api_key, settings.max_queue)
        url = _listen(stack, api, http, settings)
        turns = stack.enter_context(closing(Turns(server, settings.text_share)))
        set_threads(settings)
        if server is not None:
            server.fleet = load_fleet(settings, api)
        services = load_texts(settings, turns)
        try:
            with frozen_heap():
                api.services = services
                if on_ready is not None:
                    robots = {"bind": server and server.endpoint, "policies": list(settings.policies)}
                    on_ready(robots | {"http": url, "models": list(services)})
                turns.run()
        finally:
            api.services = None
            for service in services.values():
                service.abort("the server is stopping")


def _listen(stack: ExitStack, api: "Api", address: Address, settings: ServeConfig) -> str | None:
    from vla_runtime.api.listener import Listener

    try:
        return stack.enter_context(Listener(api.app, address)).url
    except InputError as error:
        if settings.models or settings.http is not None:
            raise
        logging.getLogger(__name__).warning("There will be no /health or /metrics. %s", error)
        return None
