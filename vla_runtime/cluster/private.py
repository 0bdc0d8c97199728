"""A Ray cluster of our own on this machine. It listens on loopback, wants a token, and contacts nobody."""

import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from vla_runtime.common.children import read_answer, start_child
from vla_runtime.common.workers import usable_cores
from vla_runtime.errors import EngineError

MAX_TEMPORARY_PATH = 24  # characters. Ray puts sockets deep inside it, and a socket's path may have about 105
SETTINGS = {
    # Despite its name, on any system: use loopback, and do not find the node's address by routing towards 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill our workers when other programs fill the machine
    "RAY_enable_metrics_collection": "0",
    "RAY_AUTH_MODE": "token",
}


class PrivateCluster:
    """Each node is a process that ends with this one, however this one ends, and takes its Ray processes along."""

    def __init__(self) -> None:
        short = len(tempfile.gettempdir()) <= MAX_TEMPORARY_PATH
        self.folder = tempfile.mkdtemp(prefix="vla-ray-", dir=None if short else "/tmp")
        self.environment = SETTINGS | {"RAY_TMPDIR": self.folder, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.nodes: list[subprocess.Popen[bytes]] = []
        self.address: str | None = None  # the head's, which is the first node

    def add_node(self, cores: int | None = None, gpus: int | None = None) -> subprocess.Popen[bytes]:
        """By default it has all of the machine's."""
        orders = {"folder": self.folder, "head": self.address, "cores": cores or usable_cores(), "gpus": gpus}
        # Ray's settings for some other cluster, such as the address of its Redis, must not leak into this one.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        node = start_child("vla_runtime.cluster.node_main", orders, inherited | self.environment)
        self.nodes.append(node)
        answer = read_answer(node) or {"failure": "its process ended"}
        if "failure" in answer:
            raise EngineError(f"Ray did not start: {answer['failure']}.")
        self.address = answer["address"]
        return node

    @contextmanager
    def environment_set(self) -> Iterator[None]:
        """For this process, or one that it starts, to join with."""
        before = {name: os.environ[name] for name in self.environment if name in os.environ}
        os.environ.update(self.environment)
        try:
            yield
        finally:
            for name in self.environment:
                del os.environ[name]
            os.environ.update(before)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for node in reversed(self.nodes):
            node.communicate()  # closes its lifeline, and waits
        shutil.rmtree(self.folder, ignore_errors=True)
