"""What the cuda back end asks of its device: to copy, to record work as a graph, and to be waited for.

With TRITON_INTERPRET=1, `--backend cuda --device cpu` runs this back end in Triton's interpreter, which has no
bfloat16. The interpreter of Triton 3.5 and 3.6 fails with numpy 2.5, and works with 2.3.
"""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from vla_runtime.common.exclusive import engine_held

Work = Callable[[], object]


class Device(Protocol):
    method: str  # How it runs recorded work, for reports.
    multiprocessors: int
    shared_bytes: int  # The most shared memory that one block may have.

    def current(self) -> AbstractContextManager[Any]:
        """Inside it, kernels are launched on this device."""

    def upload(self, target: Tensor, pinned: Tensor) -> None:
        """The copy is only queued, so `pinned` must not change before the next wait."""

    def download(self, pinned: Tensor, source: Tensor) -> None:
        """`pinned` holds the values after the next wait."""

    def record(self, work: Work) -> Work:
        """`work` reads and writes tensors that never move. Calling the result does it again."""

    def wait(self) -> None: ...


def device_for(device: torch.device) -> Device:
    return Gpu(device) if device.type == "cuda" else Interpreter()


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

    def upload(self, target: Tensor, pinned: Tensor) -> None:
        target.copy_(pinned, non_blocking=True)

    def download(self, pinned: Tensor, source: Tensor) -> None:
        pinned.copy_(source, non_blocking=True)

    def record(self, work: Work) -> Work:
        # A recording makes any thread's wait for the device an error, so a serving engine must not step meanwhile.
        with engine_held(), self.current():
            with self._on_side_stream():
                graph = self._capture(work)
            # The driver copies a graph to the device at its first replay, and no request should wait for that.
            graph.replay()
        return graph.replay

    def wait(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()

    # The first graph of a process makes tensors that each later capture writes to. Before torch 2.11 they take the
    # caller's mode, so a graph that began in inference mode would make every capture outside that mode fail.
    @torch.inference_mode(False)
    def _capture(self, work: Work) -> torch.cuda.CUDAGraph:
        # A first run compiles the kernels and lets cuBLAS set itself up, neither of which may be recorded.
        # Work that waits for the device must fail here, since a recording that fails can leave torch unusable.
        with on_implicit_waits("error"), torch.inference_mode():
            work()
        graph = torch.cuda.CUDAGraph()
        if torch.__version__ < "2.15":
            _IMMORTAL_GRAPHS.append(graph)
        # The server has other threads, whose calls to CUDA must not count as errors.
        recording = torch.cuda.graph(graph, self._pool, self._side_stream, capture_error_mode="thread_local")
        with _collector_paused(), recording, torch.inference_mode():
            work()
        return graph

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """The streams are joined even if the work fails, because the torch back end then takes over the same cache."""
        main_stream = torch.cuda.current_stream()
        self._side_stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(self._side_stream):
                yield
        finally:
            main_stream.wait_stream(self._side_stream)


@contextmanager
def on_implicit_waits(reaction: str) -> Iterator[None]:
    """Inside it, torch reacts with "warn" or "error" to an operation that waits for a GPU, on any thread."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode(reaction)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Freeing another graph in the middle of a recording would spoil it."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


# In some releases of torch before 2.15, freeing one graph also frees a workspace of cuBLAS's that the others use.
_IMMORTAL_GRAPHS: list[torch.cuda.CUDAGraph] = []


class Interpreter:
    """Triton's interpreter on the CPU, for trying the back end's code where there is no GPU."""

    method = "interpreted"
    multiprocessors = 1  # It runs one program after another, so dividing the keys would only add programs.
    shared_bytes = 0

    def current(self) -> AbstractContextManager[Any]:
        # A padding row may hold NaN, which numpy would warn of and a GPU does not.
        return warnings.catch_warnings(action="ignore", category=RuntimeWarning)

    def upload(self, target: Tensor, pinned: Tensor) -> None:
        target.copy_(pinned)

    def download(self, pinned: Tensor, source: Tensor) -> None:
        pinned.copy_(source)

    def record(self, work: Work) -> Work:
        return work

    def wait(self) -> None:
        """Its work is done by the time that a launch returns."""
