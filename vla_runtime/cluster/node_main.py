"""One node of a private cluster. It answers its parent with one line of JSON: the head's address, or a failure."""

import contextlib
import json
import os
import shutil
import sys
import threading
from pathlib import Path
from typing import Any

import psutil

from vla_runtime.errors import named

LOOPBACK = "127.0.0.1"
OBJECT_STORE_BYTES = 256 * 2**20  # only episodes' traces pass through it


def main() -> None:
    orders, answer = json.loads(sys.argv[1]), os.fdopen(os.dup(1), "w")
    with Path(orders["folder"], "nodes.log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    ending = threading.Thread(target=_end_with_parent, args=(None if orders["head"] else orders["folder"],))
    ending.start()
    try:
        node = _start(**orders)
        print(json.dumps({"address": node.gcs_address}), file=answer, flush=True)
    except Exception as error:
        print(json.dumps({"failure": named(error)}), file=answer, flush=True)
    ending.join()


def _start(folder: str, head: str | None, cores: int, gpus: int | None) -> Any:
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.ray_constants import ENABLE_RAY_CLUSTER
    from ray._private.services import wait_for_node

    if ENABLE_RAY_CLUSTER or not hasattr(Node, "start_api_server"):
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


def _end_with_parent(folder: str | None) -> None:
    """The pipe closes however the parent ends, SIGKILL included. Nothing here has anything to save."""
    os.read(0, 1)
    stopped: set[psutil.Process] = set()
    # All are stopped before any is killed: a process whose parent has died is no longer found among our children.
    while fresh := set(psutil.Process().children(recursive=True)) - stopped:
        for process in fresh:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        stopped |= fresh
    for process in stopped:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(psutil.Process().children(), timeout=5)
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
