"""Sends arrays to a device without waiting for it, and stands in for a GPU's recorder where nothing is recorded."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_runtime.backends.cuda.device import Device, Work


def send(device: Device, target: Tensor, values: np.ndarray) -> None:
    """Fills the first rows of `target`. torch keeps each pinned copy out of use until the device has read it."""
    host = torch.empty(values.shape, dtype=target.dtype, pin_memory=target.is_cuda)
    np.copyto(host.numpy(), values, casting="same_kind")
    device.upload(target[: len(values)], host)


class Eager:
    """Runs work as it comes, on any device."""

    method = "op by op"
    multiprocessors = 1
    shared_bytes = 0

    def current(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def upload(self, target: Tensor, pinned: Tensor) -> None:
        target.copy_(pinned, non_blocking=target.is_cuda)

    def download(self, pinned: Tensor, source: Tensor) -> None:
        pinned.copy_(source)

    def record(self, work: Work) -> Work:
        return work

    def wait(self) -> None:
        """The download has already waited."""
