"""Every use of Ray's private modules. They pin us to one release of Ray, so check this file before moving to another.

Ray's public ways to start a node, `ray.init` and `ray start`, always start its API server. That server asks three
clouds' metadata addresses even with the dashboard and usage reports off, and a private cluster must contact nobody.
Ray also reads some settings only once, when it is imported, and has no public way to change them afterwards.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ray._private import ray_constants
from ray._private.authentication_test_utils import reset_auth_token_state

from vla_runtime.common.overrides import overridden

LOOPBACK = "127.0.0.1"
OBJECT_STORE_BYTES = 256 * 2**20  # Only episodes' traces pass through the object store.


def without_uv_environment() -> AbstractContextManager[None]:
    """Under `uv run`, Ray would upload the working folder and build an environment for the workers."""
    return overridden(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


@contextmanager
def private_settings(environment_set: AbstractContextManager[None]) -> Iterator[None]:
    """Makes Ray keep to loopback, and take its token from the environment that `environment_set` sets."""
    try:
        with environment_set, overridden(ray_constants, "ENABLE_RAY_CLUSTER", False):
            reset_auth_token_state()
            yield
    finally:
        # The environment is the user's again, so Ray must forget the private cluster's token.
        reset_auth_token_state()


def start_node(folder: str, head: str | None, cores: int, gpus: int | None) -> Any:
    """Starts Ray's processes as children of this one. Without a `head` to join, the node is the head."""
    # These are imported here so that a change in them cannot stop anyone from joining a cluster of their own.
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.services import wait_for_node

    if ray_constants.ENABLE_RAY_CLUSTER or not hasattr(Node, "start_api_server"):
        raise RuntimeError("this release of Ray cannot be kept to loopback")

    class QuietNode(Node):
        def start_api_server(self, *_: object, **__: object) -> None:
            """With the dashboard and usage reports both off, it would still ask three clouds' metadata addresses."""

    parameters = RayParams(
        node_ip_address=LOOPBACK,
        gcs_address=head,
        temp_dir=folder,
        num_cpus=cores,
        num_gpus=0 if sys.platform == "darwin" else gpus,  # or Apple's one GPU would allow one engine
        resources={"TPU": 0},  # about a TPU, Ray would ask Google's metadata address
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        min_worker_port=0,
        max_worker_port=0,
        node_manager_port=0,
        dashboard_agent_listen_port=0,
    )
    node = QuietNode(parameters, head=head is None, shutdown_at_exit=False)
    wait_for_node(node.gcs_address, node.plasma_store_socket_name)
    return node
