"""Says which optional part of the package is missing, before an import fails on it."""

import sys
from importlib.util import find_spec

from vla_runtime.errors import InputError

MODULES = {
    "engine": (
        "torch",
        "transformers",
        "psutil",
        "scipy",
        "pydantic",
        "starlette",
        "uvicorn",
        "prometheus_client",
        "websockets",
    ),
    "lerobot": ("lerobot", "diffusers", "num2words"),
    "lerobot datasets": ("lerobot", "datasets", "av"),  # Only recording and training need this part of the extra.
    "pusht": ("gym_pusht",),
    "ray": ("ray", "httpx", "psutil"),
    "rerun": ("rerun",),
    "sim": ("mujoco", "gymnasium", "matplotlib"),
}


def require(*extras: str) -> None:
    if any(extra.startswith("lerobot") for extra in extras) and sys.version_info < (3, 12):
        raise InputError("LeRobot needs Python 3.12 or later.")
    if extras and sys.version_info < (3, 11):
        raise InputError(f"This needs the extras [{','.join(extras)}], and so Python 3.11 or later.")
    if missing := [extra for extra in extras if not all(map(find_spec, MODULES[extra]))]:
        names = ",".join(extra.split()[0] for extra in missing)
        raise InputError(
            f'This needs extras that are not installed. In a clone of the project: pip install ".[{names}]"'
        )
