import os
import time

import psutil
import pytest

from vla_runtime import EngineError
from vla_runtime.common.workers import worker_pool


def test_a_dead_worker_is_an_error_and_no_hang():
    with pytest.raises(EngineError, match="worker process died"), worker_pool(1) as pool:
        pool.submit(os._exit, 1).result()


def test_an_interrupt_ends_a_busy_worker():
    with pytest.raises(KeyboardInterrupt), worker_pool(1) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        sleeping = pool.submit(time.sleep, 3600)
        while not sleeping.running():
            time.sleep(0.01)
        raise KeyboardInterrupt
    assert sleeping.exception(timeout=60) is not None
    worker.wait(timeout=60)
