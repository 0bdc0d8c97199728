"""What `vla robot` is started with, from keywords and a TOML file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from vla_runtime.common import tables
from vla_runtime.common.resizing import Resizing
from vla_runtime.control.goals import PLANNER_TIMEOUT_S, TASK_S
from vla_runtime.errors import InputError
from vla_runtime.protocol.frames import Frames
from vla_runtime.protocol.keys import check_name
from vla_runtime.robot.limits import AxisConfig
from vla_runtime.robot.pilot import CONFIRM_AFTER_S


@dataclass(frozen=True, kw_only=True)
class RobotConfig:
    robot: Any  # a type's name, module:factory, or the driver itself
    options: dict[str, Any] = field(default_factory=dict)  # the driver's own
    teleop: Any = None  # A LeRobot teleoperator's type, or the teleoperator itself.
    teleop_options: dict[str, Any] = field(default_factory=dict)
    rate_hz: int | None = None
    limits: dict[str, AxisConfig] = field(default_factory=dict)
    rename_cameras: dict[str, str] = field(default_factory=dict)
    resize_cameras: Resizing | None = None
    name: str | None = None
    server: str = "127.0.0.1:5570"
    wait: bool = False
    start_paused: bool = False
    event_log: str | None = None
    task: str | None = None
    goal: str | None = None
    planner: str | None = None
    tasks: Any = None  # A list, a file with one on each line, or a LeRobotDataset's folder.
    task_s: float = TASK_S
    planner_timeout_s: float = PLANNER_TIMEOUT_S
    policy: str | None = None
    keys: str | None = None
    insecure: bool = False
    frames: Frames = "auto"
    execution: Literal["async", "sync"] = "async"
    confirm_after_s: float = CONFIRM_AFTER_S
    duration_s: float | None = None
    dry_run: bool = False
    home: bool = False
    release: bool = False
    record: str | None = None
    append: bool = False
    rerun: str | None = None

    def __post_init__(self) -> None:
        if self.name is not None:
            check_name(self.name)
        if self.teleop_options and self.teleop is None:
            raise InputError("The teleop_options need a teleoperator. Give --teleop, or teleop in the --config file.")
        if self.duration_s is not None and self.duration_s <= 0:
            raise InputError(f"duration_s must be above 0, not {self.duration_s}.")


def make_config(file: str | Path | None, given: Mapping[str, Any]) -> RobotConfig:
    """A keyword wins over the file, key by key within a table."""
    table = {} if file is None else tables.read_toml(file)
    if file is not None:
        table |= {key: tables.beside(file, table[key]) for key in table.keys() & {"keys", "tasks"}}
    keywords = {name: value for name, value in given.items() if value is not None}
    if keywords.keys() & {"task", "goal"}:  # They are two ways to make one choice, so either replaces both.
        table = {key: value for key, value in table.items() if key not in ("task", "goal")}
    for side in (table, keywords):
        if isinstance(side.get("limits"), Mapping):
            side["limits"] = _by_axis(side["limits"])
    return tables.build(RobotConfig, tables.overlaid(table, keywords))


def _by_axis(limits: Mapping[str, Any]) -> dict[str, Any]:
    """TOML reads [limits.elbow.pos] as tables within tables, where the axis `elbow.pos` was meant."""
    flat: dict[str, Any] = {}
    for name, value in limits.items():
        axes = {name: value}
        if isinstance(value, Mapping) and value and all(isinstance(inner, Mapping) for inner in value.values()):
            axes = _by_axis({f"{name}.{key}": inner for key, inner in value.items()})
        if twice := sorted(flat.keys() & axes.keys()):
            raise InputError(f"limits has {twice[0]} twice, with quotes and without. Join the two tables.")
        flat |= axes
    return flat
