"""What the trainer asks of a target and its inputs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from vla_runtime.models.heads.config import Target
from vla_runtime.models.loading import AnyNetwork
from vla_runtime.speculation.stats import Stats
from vla_runtime.training.samples import Sample, SampleStore


class Source(Protocol):
    """Its inputs are numbered prompts or episodes. Some are held out, and are never among the samples."""

    target: Target
    network: AnyNetwork
    identity: dict[str, Any]  # A run resumes only if this is the same.

    def samples(self, taps: tuple[int, ...], earlier: SampleStore) -> Iterator[tuple[Sample, int]]:
        """Those that `earlier` lacks, each with the count of the inputs begun. It ends only if the inputs do."""

    def try_out(self, head: Path | None, depth: int) -> Stats:
        """Runs the held-out inputs through the engine, with this head or else with the untrained drafter."""
