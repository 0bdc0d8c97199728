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
            robots.add_metric([name], served.robots)
            load.add_metric([name], served.chunks_per_second * served.chunk_s)
            for outcome in ("done", "fault"):
                chunks.add_metric([name, outcome], served.counts[outcome])
            if served.engine.decoder is not None:
                stats = served.engine.decoder.stats  # copied below, since the engine's thread goes on counting
                drafted, accepted = (
                    sum(own.total() for own in list(c.values())) for c in (stats.drafted, stats.accepted)
                )
                drafts.add_metric([name, "accepted"], accepted)
                drafts.add_metric([name, "wasted"], max(drafted - accepted, 0))
        yield from (robots, load, chunks, drafts)
