"""Many robots on one engine."""

from vla_runtime.bench.fleet.run import measure, plot

__all__ = ["measure", "plot"]
