"""Counts what a step asks of the device."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from vla_runtime.backends.cuda.device import Device, Work, device_for, on_implicit_waits

COUNTED = ("uploads", "replays", "downloads", "waits", "recordings", "other_operations")


class CountingDevice:
    """It is given to the cuda back end, and passes each call on to the real device."""

    def __init__(self, device: torch.device, inner: Device | None = None) -> None:
        self._inner = inner or device_for(device)
        self.method = self._inner.method
        self.multiprocessors = self._inner.multiprocessors
        self.shared_bytes = self._inner.shared_bytes
        self.counts: Counter[str] = Counter()
        self.has_graphs = False
        self._skips_replays = False
        self._is_gpu = device.type == "cuda"
        self._is_in_call = False

    def current(self) -> AbstractContextManager[Any]:
        return self._inner.current()

    def upload(self, target: Tensor, pinned: Tensor) -> None:
        self._call("uploads", self._inner.upload, target, pinned)

    def download(self, pinned: Tensor, source: Tensor) -> None:
        self._call("downloads", self._inner.download, pinned, source)

    def record(self, work: Work) -> Work:
        replay = self._call("recordings", self._inner.record, work)
        self.has_graphs = True
        return lambda: None if self._skips_replays else self._call("replays", replay)

    @contextmanager
    def skipping_replays(self) -> Iterator[None]:
        """Inside it the graphs do nothing, so their results are stale and the time is the host's."""
        self._skips_replays = True
        try:
            yield
        finally:
            self._skips_replays = False

    def wait(self) -> None:
        # torch would report this wait too, and it would count twice.
        with on_implicit_waits("default") if self._is_gpu else nullcontext():
            self._call("waits", self._inner.wait)

    def count(self, step: Callable[[], object]) -> dict[str, int]:
        """What goes past the device is counted too: any other tensor operation, and on a GPU any wait inside torch."""
        self.counts.clear()
        with _implicit_waits(self._is_gpu) as messages, _Operations(self._on_operation):
            step()
        self.counts["waits"] += sum("called a synchronizing" in str(message.message) for message in messages)
        return {name: self.counts[name] for name in COUNTED}

    def _call(self, name: str, function: Callable[..., Any], *arguments: object) -> Any:
        self.counts[name] += 1
        self._is_in_call = True
        try:
            return function(*arguments)
        finally:
            self._is_in_call = False

    def _on_operation(self) -> None:
        if not self._is_in_call:
            self.counts["other_operations"] += 1


class _Operations(TorchDispatchMode):
    """Reports each of torch's operations, except the views, which give the device no work."""

    def __init__(self, report: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._report = report

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            self._report()
        return func(*args, **kwargs or {})


@contextmanager
def _implicit_waits(is_gpu: bool) -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as messages, on_implicit_waits("warn") if is_gpu else nullcontext():
        warnings.simplefilter("always")
        yield messages
