"""Loads and warms up what a server is configured to serve."""

import sys
from collections.abc import Callable
from dataclasses import asdict

import torch

from vla_runtime.config import Batching, EngineOptions
from vla_runtime.engine.fleet import Fleet
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.server.api.app import Api
from vla_runtime.server.api.service import TextService
from vla_runtime.server.config import ServeConfig
from vla_runtime.server.fleet_metrics import FleetMetrics
from vla_runtime.text.model import TextModel
from vla_runtime.text.runner import TextRunner


def set_threads(settings: ServeConfig) -> None:
    """With robots one core stays free: when one of torch's threads loses its core, all the others wait for it."""
    if settings.policies:  # each kernel call gives up the GIL, and would wait 5 ms for the HTTP thread to give it back
        sys.setswitchinterval(1e-4)
    torch.set_num_threads(settings.threads or max(torch.get_num_threads() - bool(settings.policies), 1))


def load_fleet(settings: ServeConfig, api: Api) -> Fleet:
    runners = {}
    for name, policy in settings.policies.items():
        options = asdict(policy)
        runners[name] = PolicyRunner.load(EngineOptions(policy=options.pop("ref"), **options), fingerprinted=True)
    fleet = Fleet(runners, settings.max_robots, 1 - settings.text_share if settings.models else 1)
    fleet.warm_up()
    api.registry.register(FleetMetrics(fleet))
    return fleet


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
