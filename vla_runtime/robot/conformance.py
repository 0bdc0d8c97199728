"""Checks a driver against the contract, before a policy is let near it."""

import time
from statistics import median
from typing import Any

import numpy as np

from vla_runtime.contracts import Driver, Observation, RobotSpec
from vla_runtime.control.safety import Limits
from vla_runtime.errors import DriverError, InputError
from vla_runtime.robot.drivers import blaming_driver, make_driver
from vla_runtime.robot.limits import check_reading, with_limits

TICKS = 10
TOLERANCE = 0.05  # of an axis's range


def check_driver(driver: Any, *, send: bool = True) -> list[str]:
    """The problems found; none if it conforms. With `send` the robot is told to stay where it is, and nothing else."""
    made = make_driver(driver, {})
    return problems_of(made, made.spec, send)


def problems_of(driver: Driver, spec: RobotSpec, send: bool) -> list[str]:
    try:
        spec = with_limits(spec)
        with blaming_driver("connect"):
            driver.connect()
        try:
            return _exercise(driver, spec, send)
        finally:
            with blaming_driver("disconnect"):
                driver.disconnect(False)
    except (InputError, DriverError) as error:
        return [str(error)]


def _exercise(driver: Driver, spec: RobotSpec, send: bool) -> list[str]:
    limits, seconds = Limits(spec), []
    rest = limits.at_rest(_observe(driver, spec).state)
    slack = np.array([TOLERANCE * (axis.high - axis.low) for axis in spec.axes])
    for _ in range(TICKS):
        began = time.perf_counter()
        if send:
            with blaming_driver("send a hold"):
                driver.send_action(rest.copy())
        moved = abs(limits.at_rest(_observe(driver, spec).state) - rest) > slack
        if moved.any():
            names = ", ".join(axis.name for axis, own in zip(spec.axes, moved, strict=True) if own)
            return [f"{names} moved while it should stay. Commands and state must have the same units and order."]
        seconds.append(time.perf_counter() - began)
        time.sleep(max(1 / spec.rate_hz - seconds[-1], 0))
    if median(seconds) > 1 / spec.rate_hz:
        return [f"A tick's calls take {median(seconds) * 1000:.0f} ms, too long for {spec.rate_hz} Hz."]
    return []


def _observe(driver: Driver, spec: RobotSpec) -> Observation:
    with blaming_driver("be read"):
        seen = driver.observe()
    check_reading(spec, seen)
    return seen
