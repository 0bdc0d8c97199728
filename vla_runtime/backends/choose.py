"""Turns the user's names for a device, a dtype and a back end into those things."""

import logging
import os
from importlib.util import find_spec
from typing import Literal

import torch

from vla_runtime.backends.base import Backend
from vla_runtime.backends.reference.backend import TorchBackend
from vla_runtime.config import Placement
from vla_runtime.errors import DecodeError, named

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
INT8 = "int8"  # This is float32, with the linear layers' weights rounded to 8 bits. It is lossy.
Rounding = Literal["int8", "int6"] | None


def resolve_device(name: str) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    present += ["mps:0"] * torch.backends.mps.is_available() + ["cpu"]
    wanted = name.strip().lower()
    for device in present:
        if wanted in ("auto", device, device.removesuffix(":0")):
            return torch.device(device)
    raise DecodeError(f"The device {name!r} is not present. This machine has: {', '.join(present)}.")


def resolve_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == INT8:
        if cpu_lanes(device, torch.float32) is None:
            raise DecodeError(
                "int8 weights need the cpu back end: an x86-64 Linux CPU with AVX2. Choose another dtype."
            )
        return torch.float32
    if name == "auto":
        return torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float32
    if (dtype := DTYPES.get(DTYPE_ALIASES.get(name.lower(), name.lower()))) is None:
        raise DecodeError(f"Unknown dtype {name!r}. Choose auto, {', '.join(DTYPES)} or {INT8}.")
    return dtype


def resolve_placement(placement: Placement) -> tuple[torch.device, torch.dtype]:
    wants_cpu = placement.backend == "cpu" and placement.device == "auto"
    device = resolve_device("cpu" if wants_cpu else placement.device)
    dtype = resolve_dtype(placement.dtype, device)
    if placement.dtype == INT8 and placement.wanted_backend not in ("auto", "cpu"):
        asked = "portable" if placement.portable else f"backend {placement.backend}"
        raise DecodeError(f"int8 weights need the cpu back end, so they do not go with {asked}.")
    _check_backend(placement.wanted_backend, device, dtype)
    return device, dtype


def make_backend(name: str, device: torch.device, dtype: torch.dtype, rounding: Rounding = None) -> Backend:
    """Only the cpu back end rounds weights. The others ignore `rounding`."""
    _check_backend(name, device, dtype)
    if name in ("auto", "cpu") and (lanes := cpu_lanes(device, dtype)) is not None:
        from vla_runtime.backends.cpu.backend import CpuBackend

        return CpuBackend(lanes, rounding)
    # torch calls AMD's GPUs "cuda" too, and the kernels' launches are sized for NVIDIA's.
    if name == "cuda" or (name == "auto" and device.type == "cuda" and torch.version.hip is None):
        try:
            from vla_runtime.backends.cuda.backend import CudaBackend
        except ImportError as error:
            logging.getLogger(__name__).warning("Using the torch back end, which is slower: %s.", named(error))
        else:
            return CudaBackend(device, dtype)
    return TorchBackend(device, dtype)


def cpu_lanes(device: torch.device, dtype: torch.dtype) -> int | None:
    """The floats in a vector of the cpu back end's kernels, or None where they cannot run."""
    if device.type != "cpu" or dtype != torch.float32 or find_spec("llvmlite") is None:
        return None
    from vla_runtime.backends.cpu.compile import vector_lanes

    return vector_lanes()


def _check_backend(name: str, device: torch.device, dtype: torch.dtype) -> None:
    if name == "cpu" and cpu_lanes(device, dtype) is None:
        raise DecodeError(
            "The cpu back end runs float32 on an x86-64 Linux CPU with AVX2, and this is "
            f"{str(dtype).removeprefix('torch.')} on {device}. Leave out --backend."
        )
    is_interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if name == "cuda" and device.type != "cuda" and not is_interpreted:
        raise DecodeError(
            f"The cuda back end needs an NVIDIA GPU, and the device is {device}. "
            "Leave out --backend, or set TRITON_INTERPRET=1 to try its code slowly on the CPU."
        )
