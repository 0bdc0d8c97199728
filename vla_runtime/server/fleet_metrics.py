"""The robots' figures at /metrics."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from vla_runtime.engine.fleet import Fleet


class FleetMetrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        robots = GaugeMetricFamily("vla_robots", "Robots with a session", labels=["policy"])
        load = GaugeMetricFamily("vla_robot_load", "The share of the time that they take", labels=["policy"])
        chunks = CounterMetricFamily("vla_chunks", "Chunks that have ended", labels=["policy", "outcome"])
        drafts = CounterMetricFamily("vla_action_drafts", "Drafted action tokens", labels=["policy", "outcome"])
        for name, served in self._fleet.policies.items():
            robots.add_metric([name], served.runner.meter.robots)
            load.add_metric([name], served.load)
            for outcome in ("done", "fault"):
                chunks.add_metric([name, outcome], served.runner.meter.outcomes[outcome])
            if served.runner.tokens is not None:
                counts = list(served.runner.tokens.stats.drafts.items())  # The engine's thread goes on counting.
                drafts.add_metric([name, "accepted"], sum(accepted * n for (_, _, accepted), n in counts))
                drafts.add_metric([name, "wasted"], sum((depth - accepted) * n for (_, depth, accepted), n in counts))
        yield from (robots, load, chunks, drafts)
