"""Run vision-language-action policies in real time, with exact speculative decoding.

The public API is the names below and `vla_runtime.contracts`. Each is imported on first use, so that the robot side
never pays for torch and text never imports robot code.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vla_runtime.common.inspection import inspect_policy
    from vla_runtime.errors import DecodeError, DriverError, EngineError, InputError
    from vla_runtime.protocol.fleet_client import FleetClient
    from vla_runtime.robot.client import PolicyClient
    from vla_runtime.robot.conformance import check_driver
    from vla_runtime.robot.run import run_robot
    from vla_runtime.rollout.compare import compare_runs
    from vla_runtime.rollout.replay.run import replay_dataset
    from vla_runtime.rollout.run import run_rollout
    from vla_runtime.server.run import serve
    from vla_runtime.text.generator import Completion, TextGenerator
    from vla_runtime.training.run import train_drafter

__all__ = [
    "Completion",
    "DecodeError",
    "DriverError",
    "EngineError",
    "FleetClient",
    "InputError",
    "PolicyClient",
    "TextGenerator",
    "check_driver",
    "compare_runs",
    "inspect_policy",
    "replay_dataset",
    "run_robot",
    "run_rollout",
    "serve",
    "train_drafter",
]

_HOMES = {
    "Completion": "text.generator",
    "DecodeError": "errors",
    "DriverError": "errors",
    "EngineError": "errors",
    "FleetClient": "protocol.fleet_client",
    "InputError": "errors",
    "PolicyClient": "robot.client",
    "TextGenerator": "text.generator",
    "check_driver": "robot.conformance",
    "compare_runs": "rollout.compare",
    "inspect_policy": "common.inspection",
    "replay_dataset": "rollout.replay.run",
    "run_robot": "robot.run",
    "run_rollout": "rollout.run",
    "serve": "server.run",
    "train_drafter": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name].startswith("text."):
        import_module("vla_runtime.common.extras").require("engine")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
