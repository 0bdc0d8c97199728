"""Worker processes that neither outlive a failure nor hide one."""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.connection import Connection

from vla_runtime.common.children import end_with_parent
from vla_runtime.errors import EngineError

MAX_WORKERS = 8


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def worker_pool(count: int | None = None) -> Iterator[ProcessPoolExecutor]:
    """One worker for each core by default. Leaving the block ends them, whatever they are doing."""
    context = multiprocessing.get_context("spawn")
    lifeline, held_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(count or min(usable_cores(), MAX_WORKERS), context, _watch, (lifeline,))
    try:
        yield pool
        pool.shutdown()
    except BrokenProcessPool as error:
        raise EngineError("A worker process died. The machine may have run out of memory.") from error
    finally:
        held_end.close()
        pool.shutdown(wait=False, cancel_futures=True)


def _watch(lifeline: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    end_with_parent(lifeline)
