"""The figures of a replay."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vla_runtime.contracts import Floats
from vla_runtime.rollout.replay.playing import ReplayedEpisode

FORMAT_VERSION = 1


def summarise(episodes: Sequence[ReplayedEpisode], axis_names: Sequence[str]) -> dict[str, Any]:
    """A faulted chunk's frames count in neither the error nor the baseline. With no other frames, both are None."""
    recorded = np.concatenate([episode.recorded for episode in episodes])
    predicted = np.concatenate([episode.predicted for episode in episodes])
    baseline = np.concatenate([episode.baseline for episode in episodes])
    compared = ~np.isnan(predicted).any(axis=1)
    errors = np.abs(predicted - recorded)[compared]
    baseline_errors = np.abs(baseline - recorded)[compared]
    faults = [fault for episode in episodes for fault in episode.faults]

    def by_axis(values: Floats, reduce: Callable[..., Floats]) -> dict[str, float | None]:
        if not len(values):
            return dict.fromkeys(axis_names)
        return dict(zip(axis_names, reduce(values, axis=0).tolist(), strict=True))

    return {
        "mean_absolute_error": by_axis(errors, np.mean),
        "max_absolute_error": by_axis(errors, np.max),
        "baseline_mean_absolute_error": by_axis(baseline_errors, np.mean),
        "frames": len(recorded),
        "compared_frames": len(errors),
        "chunks": sum(episode.chunks for episode in episodes),
        "faults": len(faults),
        "first_fault": faults[0] if faults else None,
    }
