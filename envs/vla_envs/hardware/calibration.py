"""Reads a LeRobot calibration file. LeRobot's own reader takes null for a number, which can turn a joint around."""

import json
import re
from pathlib import Path
from typing import Any

from vla_runtime.common import tables
from vla_runtime.common.encoding import read_text
from vla_runtime.errors import InputError

REMEDY = "Mend the file, or run lerobot-calibrate again."


def load_calibration(robot: Any, fpath: Path | None = None) -> None:
    """Stands in for the method `_load_calibration` of LeRobot's `Robot` and `Teleoperator`."""
    file = fpath or robot.calibration_fpath
    text = read_text(file, tables.MAX_FILE_BYTES)
    try:
        motors = json.loads(text, object_hook=_with_numbers)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}. {REMEDY}") from error
    if not isinstance(motors, dict):
        raise InputError(f"{file} must hold a table for each motor. {REMEDY}")
    robot.calibration = {name: _motor(name, table, file) for name, table in motors.items()}


def _motor(name: str, table: Any, file: Path) -> Any:
    from lerobot.motors import MotorCalibration

    try:
        return tables.build(MotorCalibration, table, f"{name}.", if_missing=REMEDY)
    except InputError as error:
        raise InputError(f"Cannot use {file}: {error}") from error


def _with_numbers(table: dict[str, Any]) -> dict[str, Any]:
    """LeRobot takes a whole number in quotes, so a file that it accepts may have some."""
    quoted = {key for key, value in table.items() if isinstance(value, str) and re.fullmatch(r"-?\d+", value)}
    return {key: int(value) if key in quoted else value for key, value in table.items()}
