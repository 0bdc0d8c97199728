"""Starts the server, and runs it until it is interrupted."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vla_runtime.common import extras
from vla_runtime.common.addresses import Address
from vla_runtime.common.collector import frozen_heap
from vla_runtime.common.events import EventLog
from vla_runtime.errors import InputError
from vla_runtime.protocol.fleet_client import DEFAULT_HTTP, KEY_VARIABLE, checked_key
from vla_runtime.protocol.keys import Keys, keys_for
from vla_runtime.server.config import ServeConfig, make_config
from vla_runtime.server.gateways.config import GatewayConfig, OpenpiConfig
from vla_runtime.server.zeromq import Server

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from vla_runtime.server.gateways.gateway import Gateway
    from vla_runtime.server.operator.routes import OperatorApi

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
    settings = replace(settings, operator_key=_operator_key(settings, api_key))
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
    on_ready: Callable[[dict[str, Any], Server | None], object],
    sharers: int = 1,
    replica: int | None = None,
) -> None:
    """Takes its ports, loads, and serves, on any thread. `sharers` engines in all divide the device's memory."""
    with ExitStack() as stack:
        server = None
        if settings.policies:
            events = stack.enter_context(_open_events(settings, replica))
            server = stack.enter_context(Server(bind, keys, events))
        gateways = [stack.enter_context(_gateway(own, api_key)) for own in settings.gateways]
        from vla_runtime.server.api.app import Api
        from vla_runtime.server.loading import load_fleet, load_texts, open_desk, set_threads
        from vla_runtime.server.loop import Bell, Loop
        from vla_runtime.server.task_planner.service import PlannerService

        operator = operator_api(settings, http, api_key, is_replica=replica is not None)
        api = Api(api_key, settings.max_queue, operator.routes if settings.policies else ())
        url = listen_http(stack, api.app, http, settings)
        bell = stack.enter_context(closing(Bell()))
        set_threads(settings)
        if server is not None:
            server.fleet = load_fleet(settings, api)
            for gateway in gateways:
                gateway.attach(server)
        services = load_texts(settings, bell.ring, sharers)
        if server is not None and services:
            server.plan_goals_with(PlannerService(services, bell.ring))
        try:
            with frozen_heap():
                loop = Loop(server, list(services.values()), settings.text_share, settings.stuck_after_s)
                api.heartbeat = loop.heartbeat
                api.services = services
                if server is not None:
                    operator.desk = open_desk(settings, server, loop, bell.ring, gateways)
                    stack.callback(server.events.write, "stopped")
                for gateway in gateways:
                    gateway.open(loop.heartbeat)
                ready = {"bind": server and server.endpoint, "policies": list(settings.policies)}
                ready |= {gateway.config.name: gateway.endpoint for gateway in gateways}
                on_ready(ready | {"http": url, "models": list(services)}, server)
                loop.run(bell)
        finally:
            api.services = None
            operator.desk = None
            for service in services.values():
                service.abort("the server is stopping")


def operator_api(settings: ServeConfig, http: Address, api_key: str | None, is_replica: bool = False) -> "OperatorApi":
    """Only the front door knows a replica's key, which serves for text and for orders alike."""
    from vla_runtime.server.operator.guard import Guard
    from vla_runtime.server.operator.routes import OperatorApi
    from vla_runtime.server.operator.stages import stage_routes

    key = api_key if is_replica else settings.operator_key
    api = OperatorApi(Guard(key, is_shared=not http.is_loopback or api_key is not None), is_behind_door=is_replica)
    if is_replica:
        api.routes += stage_routes(api)
    return api


def _operator_key(settings: ServeConfig, api_key: str | None) -> str | None:
    key = settings.operator_key or os.environ.get(KEY_VARIABLE)
    if not key or not settings.policies:
        return None
    key = checked_key(key)
    if api_key is not None and key == api_key.strip():
        raise InputError("The operator's key moves arms, so it must differ from the API key.")
    return key


def _open_events(settings: ServeConfig, replica: int | None) -> EventLog:
    """Two processes must not rotate one file, so each port and each replica has its own."""
    suffix = "" if replica is None else f"-replica-{replica}"
    file = settings.event_log
    if file is not None and file != os.devnull:
        stem, extension = os.path.splitext(file)  # noqa: PTH122 (The path may have no name.)
        file = f"{stem}{suffix}{extension}"
    return EventLog.chosen_or_default(file, f"engine-{Address.parse(settings.bind, 'tcp').port}{suffix}")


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
        logging.getLogger(__name__).warning("There will be no page, `vla fleet`, /health or /metrics. %s", error)
        return None
