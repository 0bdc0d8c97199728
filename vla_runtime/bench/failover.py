"""How long robots hold when a replica's node is killed, or vanishes without closing a socket."""

import contextlib
import json
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from vla_runtime.bench.served import request, served
from vla_runtime.cluster.private import PrivateCluster
from vla_runtime.common.progress import OnProgress
from vla_runtime.contracts import Observation, RobotSpec
from vla_runtime.errors import EngineError, InputError
from vla_runtime.robot.client import PolicyClient
from vla_runtime.robot.limits import untracked
from vla_runtime.rollout.simulators import prepare_simulator

ENDINGS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}
WATCHING_S = 8
RESTART_S = 600


def measure(
    *, on_progress: OnProgress, env: str = "conveyor", robots: int = 4, rounds: int = 3, **engine: Any
) -> dict[str, Any]:
    """Two nodes of one core. `resumed_s` runs from the signal to the end of the longest hold, if it ended."""
    if robots < 2 or rounds < 1:
        raise InputError("There must be at least 2 robots, so that each replica has one, and 1 round.")
    simulator, rows = prepare_simulator(env, {}, {})(None), []
    simulator.reset(0, None)
    with PrivateCluster() as cluster, cluster.environment_set():
        for _ in range(2):
            cluster.add_node(cores=1, gpus=0)
        ports = {"bind": "127.0.0.1:0", "http": "127.0.0.1:0"}
        with served(**engine, **ports, replicas=2, ray_address=cluster.address, max_robots=robots) as door:
            for done, ending in enumerate(list(ENDINGS) * rounds, 1):
                victim = psutil.Process(cluster.nodes[-1].pid)
                processes = [victim, *victim.children(recursive=True)]
                with _fleet(door["bind"], simulator.spec, simulator.observe(), robots) as moves:
                    robots_by_replica, struck = _robots_by_replica(door["http"]), time.monotonic()
                    try:
                        _signal(processes, ENDINGS[ending])
                        time.sleep(WATCHING_S)
                    finally:
                        _signal(processes, signal.SIGKILL)
                    hold_s, resumed_s = max(_longest_hold(own, struck, simulator.spec.rate_hz) for own in moves)
                    all_move = min(own[-1] for own in moves) > time.monotonic() - 1
                began = time.monotonic()
                cluster.add_node(cores=1, gpus=0)
                _await(lambda: _replicas(door["http"]) == 2, "Ray did not restart the replica")
                rows.append(
                    {
                        "node": ending,
                        "robots_by_replica": robots_by_replica,
                        "resumed_s": resumed_s if all_move else None,
                        "longest_hold_s": hold_s,
                        "replaced_s": time.monotonic() - began,
                    }
                )
                on_progress("failures", done, len(ENDINGS) * rounds)
    return {"robots": robots, "failures": rows}


@contextlib.contextmanager
def _fleet(server: str, robot: RobotSpec, seen: Observation, count: int) -> Iterator[list[list[float]]]:
    """Yields, for each robot, the times of its ticks that had an action."""
    done, moves = threading.Event(), [list[float]() for _ in range(count)]

    def drive(own: list[float]) -> None:
        with PolicyClient(server, untracked(robot), seen.task, confirm_after_s=math.inf) as client:
            while not done.is_set():
                client.act(seen.state, seen.images)
                if client.status()["moving_ticks"] > len(own):
                    own.append(time.monotonic())

    threads = [threading.Thread(target=drive, args=(own,), daemon=True) for own in moves]
    for thread in threads:
        thread.start()
    try:
        _await(lambda: all(len(own) > robot.rate_hz for own in moves), "The robots did not start")
        yield moves
    finally:
        done.set()
        for thread in threads:
            thread.join(WATCHING_S)


def _longest_hold(moves: list[float], struck: float, rate_hz: int) -> tuple[float, float]:
    """The longest time between two actions, and when it ended. Zeros, if the robot missed no tick."""
    gaps = pairwise([struck, *(at for at in moves if at > struck), time.monotonic()])
    holds = ((ended - began, ended - struck) for began, ended in gaps if ended - began > 1.5 / rate_hz)
    return max(holds, default=(0.0, 0.0))


def _signal(processes: list[psutil.Process], ending: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(ending)


def _replicas(http: str) -> int:
    with contextlib.closing(request(http, "/health")) as sent:
        return int(json.load(sent.getresponse()).get("replicas", 0))


def _robots_by_replica(http: str) -> dict[str, int]:
    with contextlib.closing(request(http, "/metrics")) as sent:
        families = text_string_to_metric_families(sent.getresponse().read().decode())
    samples = (sample for family in families for sample in family.samples if sample.name == "vla_robots")
    return {sample.labels["replica"]: int(sample.value) for sample in samples}


def _await(condition: Callable[[], bool], failure: str) -> None:
    deadline = time.monotonic() + RESTART_S
    while not condition():
        if time.monotonic() > deadline:
            raise EngineError(f"{failure} in {RESTART_S} s.")
        time.sleep(0.1)
