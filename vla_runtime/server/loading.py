"""Loads and warms up what a server is configured to serve."""

import sys
from dataclasses import asdict

import torch

from vla_runtime.config import Batching, EngineOptions
from vla_runtime.decode.memory import MEGABYTE, free_bytes
from vla_runtime.engine.engine import Engine
from vla_runtime.engine.fleet import Fleet
from vla_runtime.server.api.app import Api
from vla_runtime.server.api.service import TextService
from vla_runtime.server.config import ServeConfig
from vla_runtime.server.fleet_metrics import FleetMetrics
from vla_runtime.server.turns import Turns
from vla_runtime.text.engine import TextEngine
from vla_runtime.text.model import TextModel


def set_threads(settings: ServeConfig) -> None:
    """With robots one core stays free: when one of torch's threads loses its core, all the others wait for it."""
    if settings.policies:  # each kernel call gives up the GIL, and would wait 5 ms for the HTTP thread to give it back
        sys.setswitchinterval(1e-4)
    torch.set_num_threads(settings.threads or max(torch.get_num_threads() - bool(settings.policies), 1))


def load_fleet(settings: ServeConfig, api: Api) -> Fleet:
    engines = {}
    for name, policy in settings.policies.items():
        options = asdict(policy)
        engines[name] = Engine.load(EngineOptions(policy=options.pop("ref"), **options))
    fleet = Fleet(engines, settings.max_robots, 1 - settings.text_share if settings.models else 1)
    fleet.warm_up()
    api.registry.register(FleetMetrics(fleet))
    return fleet


def load_texts(settings: ServeConfig, turns: Turns, sharers: int) -> dict[str, TextService]:
    models = {
        name: TextModel.load(own.ref, own.draft, own.device, own.dtype, own.portable)
        for name, own in settings.models.items()
    }
    services = {}
    for name, own in settings.models.items():
        default_mb = free_bytes(models[name].runner.device) / MEGABYTE / 2 / len(models) / sharers
        batching = Batching(
            max_batch=own.max_batch,
            kv_cache_mb=own.kv_cache_mb or default_mb,
            disable_speculation_above=own.disable_speculation_above,
        )
        engine = TextEngine(models[name], batching, turns.text_clock)
        if settings.policies:
            engine.give_way_to(turns.give_way)
        services[name] = TextService(engine, own.speculation, turns.wake)
    turns.texts = list(services.values())
    return services
