"""Loads and warms up what a server is configured to serve."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from vla_runtime.config import Batching
from vla_runtime.engine.fleet import Fleet
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.server.api.app import Api
from vla_runtime.server.api.service import TextService
from vla_runtime.server.config import ServeConfig
from vla_runtime.server.fleet_metrics import FleetMetrics
from vla_runtime.server.gateways.gateway import Gateway
from vla_runtime.server.loop import Loop
from vla_runtime.server.operator.desk import EngineDesk
from vla_runtime.server.operator.swapper import Swapper
from vla_runtime.server.zeromq import Server
from vla_runtime.text.model import TextModel
from vla_runtime.text.runner import TextRunner


def set_threads(settings: ServeConfig) -> None:
    """With robots one core stays free: when one of torch's threads loses its core, all the others wait for it."""
    if settings.policies:  # each kernel call gives up the GIL, and would wait 5 ms for the HTTP thread to give it back
        sys.setswitchinterval(1e-4)
    torch.set_num_threads(settings.threads or max(torch.get_num_threads() - bool(settings.policies), 1))


def load_fleet(settings: ServeConfig, api: Api) -> Fleet:
    runners = {
        name: PolicyRunner.load(own.engine_options, fingerprinted=True) for name, own in settings.policies.items()
    }
    fleet = Fleet(runners, settings.max_robots, 1 - settings.text_share if settings.models else 1)
    fleet.warm_up()
    api.registry.register(FleetMetrics(fleet))
    return fleet


def open_desk(
    settings: ServeConfig, server: Server, loop: Loop, wake: Callable[[], None], gateways: Sequence[Gateway[Any]]
) -> EngineDesk:
    options = {name: policy.engine_options for name, policy in settings.policies.items()}
    for name, served in server.fleet.policies.items():
        server.events.write("serving", policy=name, ref=options[name].policy, checkpoint=served.runner.fingerprint)
    return EngineDesk(server, Swapper(server, loop, wake, options, gateways), loop.heartbeat, wake)


def load_texts(settings: ServeConfig, wake: Callable[[], None], sharers: int) -> dict[str, TextService]:
    """All weights are loaded first, so that the caches share out half of the memory that is left."""
    models = {name: TextModel.load(config.ref, config.draft, config) for name, config in settings.models.items()}
    services = {}
    for name, config in settings.models.items():
        batching = Batching(
            max_batch=config.max_batch,
            kv_cache_mb=config.kv_cache_mb,
            disable_speculation_above=config.disable_speculation_above,
        )
        runner = TextRunner(models[name], batching, memory_share=0.5 / len(models) / sharers)
        services[name] = TextService(runner, config.speculation, wake)
    return services
