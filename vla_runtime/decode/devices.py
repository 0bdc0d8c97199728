"""Turns a user's device and dtype names into torch's."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from vla_runtime.errors import DecodeError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
INT8 = "int8"  # float32, with the linear layers' weights rounded to 8 bits. Lossy


def sent(values: ArrayLike, device: torch.device, dtype: type = np.int64) -> torch.Tensor:
    """Without making the host wait for a GPU. CUDA has taken its own copy of pageable memory on return."""
    return torch.from_numpy(np.asarray(values, dtype)).to(device, non_blocking=device.type == "cuda")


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
        from vla_runtime.decode.linears import packing_lanes

        if packing_lanes(device, torch.float32) is None:
            raise DecodeError(
                "int8 weights need the packed kernel: an x86-64 Linux CPU with AVX2. Choose another dtype."
            )
        return torch.float32
    if name == "auto":
        return torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float32
    if (dtype := DTYPES.get(DTYPE_ALIASES.get(name.lower(), name.lower()))) is None:
        raise DecodeError(f"Unknown dtype {name!r}. Choose auto, {', '.join(DTYPES)} or {INT8}.")
    return dtype
