"""The hardware and versions behind a measurement."""

import platform
import re
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from vla_runtime.common.workers import usable_cores


def describe_machine() -> dict[str, Any]:
    import torch

    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    machine = {
        "processor": named[1] if named else platform.processor(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "cores": usable_cores(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "python": platform.python_version(),
    }
    for package in ("vla-runtime", "torch", "transformers", "llvmlite", "mujoco"):
        try:
            machine[package] = version(package)
        except PackageNotFoundError:
            machine[package] = None
    return machine


def peak_memory_gb() -> float:
    """This process's largest resident size so far, in units of 1e9 bytes."""
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
