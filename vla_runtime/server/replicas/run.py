"""`vla serve --replicas`: this process is the front door, and Ray runs the engines.

Each replica has every policy and model, and takes a GPU or else a share of the cores. `max_robots` and `max_queue` are
for each replica. One on another machine listens on Ray's network, whatever `bind` and `http` say.

When a replica is lost its robots hold and move, and a text request is tried on one other replica. A stream that has
begun ends with the error `replica_lost`. Robots do not move back to a restarted replica, and one that meets other
weights pauses. A replica that serves only text and hangs is passed over until it recovers, and is not restarted.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from vla_runtime.common import extras
from vla_runtime.common.addresses import Address
from vla_runtime.protocol.keys import Keys
from vla_runtime.server.config import ServeConfig
from vla_runtime.server.run import listen_http, operator_api
from vla_runtime.server.zeromq import Server

STEP_MS = 50


def serve_replicas(
    run_engine: Callable[..., None],
    settings: ServeConfig,
    bind: Address,
    keys: Keys | None,
    http: Address,
    api_key: str | None,
    on_ready: Callable[[dict[str, Any]], object] | None,
) -> None:
    extras.require("ray")
    from vla_runtime.cluster import driver
    from vla_runtime.cluster.placement import replica_share
    from vla_runtime.cluster.remote import Files
    from vla_runtime.cluster.replica import Orders
    from vla_runtime.cluster.roster import Roster
    from vla_runtime.server.replicas.balancer import Balancer
    from vla_runtime.server.replicas.desk import DoorDesk
    from vla_runtime.server.replicas.front_door import Door
    from vla_runtime.server.replicas.health import HealthWatch

    count, roster = settings.replicas or 1, Roster()
    served = [*settings.policies.values(), *settings.models.values()]
    with ExitStack() as stack:
        server = stack.enter_context(Server(bind, keys)) if settings.policies else None
        health = stack.enter_context(HealthWatch(roster))
        operator = operator_api(settings, http, api_key)
        routes = operator.routes if settings.policies else ()
        balancer = Balancer(roster, health, api_key, count * settings.max_queue, routes)
        url = listen_http(stack, balancer.app, http, settings)
        nodes = stack.enter_context(driver.joined(settings.ray_address or driver.LOCAL))
        share = replica_share(nodes, [own.device for own in served], count, settings.threads)
        sharers = 1 if share.gpus else min(count, max(share.places([node]) for node in nodes))
        orders = Orders(
            run_engine=partial(_run_replica, run_engine, replace(settings, api_key=None, operator_key=None), sharers),
            files=Files.named_in(*map(asdict, served)),
            door_node=driver.own_node(),
            door=None if server is None else bind,
            robots_keys=None if keys is None else keys.trusted,
        )
        roster.start(orders, count, share)
        operator.desk = DoorDesk(roster)
        if on_ready is not None:
            robots = {"bind": server and server.endpoint, "policies": list(settings.policies)}
            on_ready(robots | {"http": url, "models": list(settings.models), "replicas": count})
        door = None if server is None else Door(server.socket, roster, keys)
        while True:
            roster.update()
            if door is None:
                time.sleep(STEP_MS / 1000)
            else:
                door.step(STEP_MS)


def _run_replica(
    run_engine: Callable[..., None],
    settings: ServeConfig,
    sharers: int,
    number: int,
    swaps: Mapping[str, str],
    *arguments: Any,
) -> None:
    """A replica that restarts after a swap loads what the others now serve, on the terms of that swap."""
    policies = dict(settings.policies)
    for name, ref in swaps.items():
        from vla_runtime.engine.replacement import swap_options

        options = swap_options(policies[name].engine_options, ref)
        policies[name] = replace(policies[name], ref=options.policy, policy_options=options.policy_options, draft=None)
    run_engine(replace(settings, policies=policies), *arguments, sharers=sharers, replica=number)
