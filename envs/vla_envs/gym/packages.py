"""The simulators' packages: how to get them, and what they need to draw."""

import gc
import os
import sys
from ctypes.util import find_library
from importlib.util import find_spec

from vla_runtime.common import extras
from vla_runtime.errors import InputError

# Each of these pins a MuJoCo of its own, so none can be an extra beside the others.
REQUIREMENTS = {"gym_aloha": "gym-aloha", "metaworld": '"metaworld>=3.1.1"', "libero": '"lerobot[libero]"'}


def require(module: str) -> None:
    if module == "gym_pusht":
        extras.require("pusht")
    elif module in REQUIREMENTS and find_spec(module) is None:
        raise InputError(f"This environment needs a package that is not installed: pip install {REQUIREMENTS[module]}")


def free_renderers() -> None:
    """Call after closing a scene. Collected later, its renderer would free the next one's buffers: black pictures."""
    gc.collect()


def choose_gl() -> None:
    """MuJoCo picks its OpenGL when it is imported, and by default one that needs a display."""
    if sys.platform != "linux" or any(map(os.environ.get, ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"))):
        return
    if library := next(filter(find_library, ("EGL", "OSMesa")), None):
        os.environ["MUJOCO_GL"] = library.lower()
