"""Worker processes that neither outlive a failure nor hide one."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.connection import Connection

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
    def end_when_cut() -> None:
        lifeline.poll(None)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=end_when_cut, daemon=True).start()
