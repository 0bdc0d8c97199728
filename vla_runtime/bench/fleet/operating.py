"""What operating a fleet costs its engine and its robots: an open page, and swaps."""

import time
from collections import Counter
from concurrent.futures import Executor
from contextlib import closing
from http.client import HTTPConnection
from typing import Any

import psutil

from vla_runtime.bench.replay import Recording, gather, start_robots
from vla_runtime.errors import EngineError
from vla_runtime.protocol.fleet_client import FleetClient

ROBOTS = 16
OPERATOR_KEY = "benchmark"
TURNS = 4  # The page is closed and opened so many times, so that a drift of the machine falls on both.
PAGE_EVERY_S = 1.0  # As in page.js.


def page_cost(pool: Executor, recording: Recording, server: dict[str, Any], seconds: float) -> dict[str, Any]:
    """It makes the page's requests without a browser, which would not be on the engine's cores."""
    robots, begin_at = start_robots(pool, recording, server["bind"], ROBOTS, 2 * TURNS * seconds)
    time.sleep(max(begin_at - time.monotonic(), 0))
    engine = psutil.Process(server["pid"])
    spent: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}
    with closing(HTTPConnection(server["http"].removeprefix("http://"), timeout=60)) as connection:
        for is_open in (False, True) * TURNS:
            before = _times(engine)
            while (left_s := before["wall"] + seconds - time.monotonic()) > 0:
                if is_open:
                    _poll(connection)
                time.sleep(min(PAGE_EVERY_S, left_s))
            spent[is_open].update({name: now - before[name] for name, now in _times(engine).items()})
            connection.close()
    closed, opened = ({name: own[name] / own["wall"] for name in ("all", "beside_loop")} for own in spent.values())
    return gather(robots) | {
        "engine_cores_closed": closed["all"],
        "engine_cores_open": opened["all"],
        # The loop's own time varies by more than the page takes, so the page's thread is also given alone.
        "page_cores": opened["beside_loop"] - closed["beside_loop"],
    }


def swaps(pool: Executor, recording: Recording, server: dict[str, Any], ref: str, seconds: float) -> dict[str, Any]:
    """The policy is swapped for a new load of itself, again and again while the robots run."""
    robots, begin_at = start_robots(pool, recording, server["bind"], ROBOTS, seconds)
    time.sleep(max(begin_at - time.monotonic(), 0))
    fleet = FleetClient(server["http"], operator_key=OPERATOR_KEY)
    engine = psutil.Process(server["pid"])
    took_s: list[float] = []
    memory_mb = []
    while not took_s or time.monotonic() + max(took_s) < begin_at + seconds:
        began = time.monotonic()
        fleet.swap(ref, ref)
        took_s.append(time.monotonic() - began)
        memory_mb.append(engine.memory_info().rss / 1e6)
        time.sleep(min(1.0, seconds))
    figures = {"swaps": len(took_s), "slowest_swap_s": max(took_s)}
    return gather(robots) | figures | {"engine_mb_after_first": memory_mb[0], "engine_mb_after_last": memory_mb[-1]}


def _poll(connection: HTTPConnection) -> None:
    connection.request("GET", "/fleet?frames=1", headers={"Authorization": f"Bearer {OPERATOR_KEY}"})
    reply = connection.getresponse()
    text = reply.read()
    if reply.status != 200:
        raise EngineError(f"The server refused the page's request: {text.decode()}")


def _times(engine: psutil.Process) -> dict[str, float]:
    """In seconds. The loop runs on the first thread."""
    loop, *others = (thread.user_time + thread.system_time for thread in engine.threads())
    return {"wall": time.monotonic(), "all": loop + sum(others), "beside_loop": sum(others)}
