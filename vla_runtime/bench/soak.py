"""Many requests to a real server, a third abandoned midway: is all cache returned, and does memory stay flat?"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from vla_runtime.bench.prompts import CHAT
from vla_runtime.bench.served import request, served, streamed_chat
from vla_runtime.common.progress import OnProgress

CLIENTS, STAGES = 16, 10


def measure(
    *, on_progress: OnProgress, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", requests: int = 1000, **options: Any
) -> dict[str, Any]:
    stages = []
    with served(model=model, http="127.0.0.1:0", **options) as server, ThreadPoolExecutor(CLIENTS) as clients:
        address = server["http"]
        for stage in range(STAGES):
            numbers = range(requests * stage // STAGES, requests * (stage + 1) // STAGES)
            list(clients.map(partial(_ask, address, model), numbers))
            time.sleep(0.5)  # for the last disconnect to arrive
            resident_mb = psutil.Process(server["pid"]).memory_info().rss / 1e6
            stages.append({"requests": numbers.stop, "resident_mb": round(resident_mb), **_metrics(address)})
            on_progress("stages", stage + 1, STAGES)
    return {"model": model, "stages": stages}


def _ask(address: str, model: str, number: int) -> None:
    leaves, messages = number % 3 == 0, [{"role": "user", "content": f"{number}. {CHAT[number % len(CHAT)]}"}]
    body = {"model": model, "messages": messages, "max_tokens": 24, "seed": number}
    with streamed_chat(address, body) as response:
        for lines, _ in enumerate(response):
            if leaves and lines >= 8:  # four events
                return


def _metrics(address: str) -> dict[str, int]:
    with closing(request(address, "/metrics")) as connection:
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    values = {sample.labels.get("reason", sample.name): sample.value for f in families for sample in f.samples}
    return {
        "cancelled": int(values.get("cancelled", 0)),
        "still_running": int(values["vla_requests_running"] + values["vla_requests_waiting"]),
        "cache_held_tokens": int(values["vla_kv_cache_used_tokens"]),
    }
