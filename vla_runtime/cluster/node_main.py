"""One node of a private cluster. It answers its parent with one line of JSON: the head's address, or a failure."""

import contextlib
import os
import shutil
from pathlib import Path

import psutil

from vla_runtime.common.children import Parent, end_with_parent
from vla_runtime.errors import named


def main() -> None:
    parent = Parent()
    orders = parent.orders
    with Path(orders["folder"], "nodes.log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    watcher = end_with_parent(clean_up=lambda: _clean_up(None if orders["head"] else orders["folder"]))
    try:
        # Ray is imported here so that a failure to import it reaches the parent as an answer.
        from vla_runtime.cluster.ray_internals import start_node

        node = start_node(**orders)
        parent.answer(address=node.gcs_address)
    except Exception as error:
        parent.answer(failure=named(error))
    finally:
        watcher.join()


def _clean_up(folder: str | None) -> None:
    """Kills Ray's processes, which have nothing to save. The head also removes the cluster's folder."""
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


if __name__ == "__main__":
    main()
