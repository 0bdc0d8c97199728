"""What the cuda back end asks of its device: to record work as a graph, and to be waited for."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch

Work = Callable[[], object]


class Device(Protocol):
    method: str  # How it runs recorded work, for reports.
    multiprocessors: int
    shared_bytes: int  # The most shared memory that one block may have.

    def current(self) -> AbstractContextManager[Any]:
        """Inside it, kernels are launched on this device."""

    def record(self, work: Work) -> Work:
        """`work` reads and writes tensors that never move. Calling the result does it again."""

    def wait(self) -> None: ...


class Gpu:
    method = "in graphs"

    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.multiprocessors: int = properties.multi_processor_count
        self.shared_bytes: int = properties.shared_memory_per_block_optin
        self._device = device
        self._side_stream = torch.cuda.Stream(device)
        # The graphs never run at the same time, so they share their memory.
        self._pool = torch.cuda.graph_pool_handle()

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self._device)

    def record(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        with self.current():
            # A first run compiles the kernels and lets cuBLAS set itself up, neither of which may be recorded.
            self._side_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._side_stream):
                work()
            torch.cuda.current_stream().wait_stream(self._side_stream)
            was_collecting = gc.isenabled()
            gc.disable()  # Freeing another graph in the middle of a recording would spoil it.
            try:
                # The server has other threads, whose calls to CUDA must not count as errors.
                with torch.cuda.graph(graph, self._pool, self._side_stream, capture_error_mode="thread_local"):
                    work()
            finally:
                if was_collecting:
                    gc.enable()
        if torch.__version__ < "2.15":
            _IMMORTAL_GRAPHS.append(graph)
        return graph.replay

    def wait(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()


# In some releases of torch before 2.15, freeing one graph also frees a workspace of cuBLAS's that the others use.
_IMMORTAL_GRAPHS: list[torch.cuda.CUDAGraph] = []


class Interpreter:
    """Triton's interpreter on the CPU, for trying the back end's code where there is no GPU."""

    method = "interpreted"
    multiprocessors = 1  # It runs one program after another, so dividing the keys would only add programs.
    shared_bytes = 0

    def current(self) -> AbstractContextManager[Any]:
        # A padding row holds NaN, which numpy would warn of and a GPU does not.
        return np.errstate(all="ignore")

    def record(self, work: Work) -> Work:
        return work

    def wait(self) -> None:
        """Its work is done by the time that a launch returns."""
