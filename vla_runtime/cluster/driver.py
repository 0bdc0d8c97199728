"""Joins a Ray cluster for as long as a command runs, and leaves this process as it was."""

import logging
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray

from vla_runtime.cluster.placement import Node
from vla_runtime.cluster.private import PrivateCluster
from vla_runtime.cluster.ray_internals import private_settings, without_uv_environment
from vla_runtime.common.addresses import Address
from vla_runtime.errors import InputError, one_line

LOCAL = "local"
CONNECT_S = 5


@contextmanager
def joined(ray_address: str) -> Iterator[list[Node]]:
    """Yields the nodes that can take work. Only a cluster that is named is joined, never one that happens to run."""
    if ray.is_initialized():
        raise InputError("This process has already joined a Ray cluster. Call ray.shutdown() first.")
    with ExitStack() as stack:
        address = _start_private(stack) if ray_address == LOCAL else _reachable(ray_address)
        stack.enter_context(without_uv_environment())
        stack.callback(ray.shutdown)
        _join(address)
        nodes = [
            Node(node["NodeManagerAddress"], int(node["Resources"]["CPU"]), int(node["Resources"].get("GPU", 0)))
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get("CPU", 0) >= 1
        ]
        if not nodes:
            raise InputError(f"The Ray cluster at {address} has no node with a CPU. Start one with `ray start`.")
        yield nodes


def own_node() -> str:
    """This machine's address in the cluster that has been joined."""
    return str(ray.util.get_node_ip_address())


def _start_private(stack: ExitStack) -> str:
    cluster = stack.enter_context(PrivateCluster())
    cluster.add_node()
    stack.enter_context(private_settings(cluster.environment_set()))
    return str(cluster.address)


def _reachable(ray_address: str) -> str:
    """Ray itself would go on trying for many minutes."""
    try:
        address = Address.parse(ray_address, "tcp")
        socket.create_connection(address, CONNECT_S).close()
    except InputError:
        raise InputError(f"--ray-address must be local, or the head's HOST:PORT, not {ray_address!r}.") from None
    except OSError as error:
        raise InputError(
            f"No Ray cluster answers at {ray_address} ({error.strerror or error}). "
            "Start one with `ray start --head`, or use --ray-address local."
        ) from error
    return str(address)


def _join(address: str) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        cause = one_line(error.__cause__ or error)
        raise InputError(
            f"Cannot join the Ray cluster at {address}: {cause}.\n"
            "Run this on one of its nodes, with its releases of Ray and Python, and its token."
        ) from error
    finally:
        if threading.current_thread() is threading.main_thread() and on_sigterm is not None:
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own in
