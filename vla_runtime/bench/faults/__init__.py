"""Seeded schedules of faults against the robot's side, on the virtual clock, with an independent checker."""

from vla_runtime.bench.faults.run import measure

__all__ = ["measure"]
