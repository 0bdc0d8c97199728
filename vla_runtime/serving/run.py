"""Starts the server, and runs it until it is interrupted."""

import os
import threading
from collections.abc import Callable
from typing import Any

from vla_runtime import extras
from vla_runtime.addresses import Address
from vla_runtime.collector import frozen_heap
from vla_runtime.decode.depth import resolve_depth
from vla_runtime.decode.options import Batching
from vla_runtime.errors import InputError


def serve(
    *,
    model: str,
    draft: str = "lookup",
    speculation: str | int = "auto",
    http: str = "127.0.0.1:8000",
    api_key: str | None = None,
    insecure: bool = False,
    max_queue: int = 256,
    max_batch: int = Batching.max_batch,
    kv_cache_mb: float | None = None,
    disable_speculation_above: int | None = None,
    device: str = "auto",
    dtype: str = "auto",
    portable: bool = False,
    on_ready: Callable[[dict[str, Any]], object] | None = None,
) -> None:
    address, api_key = Address.parse(http, "http"), api_key or os.environ.get("VLA_API_KEY") or None
    if not address.is_loopback and api_key is None and not insecure:
        raise InputError(f"{address} can be reached from other machines. Set VLA_API_KEY, or pass --insecure.")
    if not isinstance(max_queue, int) or max_queue < 1:
        raise InputError(f"max_queue must be at least 1, not {max_queue}.")
    resolve_depth(speculation)
    batching = Batching(
        max_batch=max_batch, kv_cache_mb=kv_cache_mb, disable_speculation_above=disable_speculation_above
    )
    extras.require("engine")
    from vla_runtime.api.app import Api
    from vla_runtime.api.listener import Listener
    from vla_runtime.api.service import TextService
    from vla_runtime.text.engine import TextEngine
    from vla_runtime.text.model import TextModel

    api, work = Api(api_key, max_queue), threading.Event()
    with Listener(api.app, address) as listener:
        service = TextService(
            TextEngine(TextModel.load(model, draft, device, dtype, portable), batching), speculation, work.set
        )
        api.services = {model: service}
        if on_ready is not None:
            on_ready({"http": listener.url, "models": [model]})
        try:
            with frozen_heap():
                while True:
                    work.clear()
                    service.step()
                    if not service.busy:
                        work.wait()
        finally:
            api.services = None
            service.abort("the server is stopping")
