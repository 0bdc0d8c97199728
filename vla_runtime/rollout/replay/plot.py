"""Draws a replay: for each axis, its worst episode's actions, and its error over all episodes."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vla_runtime.common.encoding import printable
from vla_runtime.contracts import Floats
from vla_runtime.rollout.replay.playing import ReplayedEpisode

MAX_ROWS = 16
ROW_INCHES = 1.25
RECORDED_COLOUR = "#b4bac3"
POLICY_COLOUR = "#2f6fde"
BASELINE_COLOUR = "#c9a227"
FAULT_COLOUR = "#e5484d"
PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}


def write_plot(episodes: Sequence[ReplayedEpisode], report: Mapping[str, Any], path: Path) -> None:
    with rc_context(PLAIN_TEXT), warnings.catch_warnings():
        # A character that the font lacks is drawn as a box, which says enough.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        draw(episodes, report).savefig(path, dpi=110)


def draw(episodes: Sequence[ReplayedEpisode], report: Mapping[str, Any]) -> Figure:
    names = list(report["mean_absolute_error"])
    errors = _relative_errors(episodes)
    worst = episodes[int(errors.mean(axis=1).argmax())]
    columns = sorted(np.argsort(-errors.mean(axis=0), kind="stable")[:MAX_ROWS].tolist())
    figure = Figure(figsize=(11, 1.4 + ROW_INCHES * len(columns)), layout="constrained")
    rows = figure.subplots(len(columns), 2, squeeze=False, width_ratios=(4, 1))
    for column, (actions, bars) in zip(columns, rows, strict=True):
        name = names[column]
        _draw_actions(actions, worst, column, report["rate_hz"])
        actions.set_title(_label(name, 80), loc="left", fontsize=9, fontweight="bold")
        actions.tick_params(labelsize=8, labelbottom=column == columns[-1])
        _draw_errors(bars, report["mean_absolute_error"][name], report["baseline_mean_absolute_error"][name])
    rows[0, 1].set_title("mean error, all episodes", loc="right", fontsize=9)
    rows[-1, 0].set_xlabel("seconds", fontsize=9)
    figure.legend(*rows[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    summary = f"{report['faults']} of {report['chunks']} chunks faulted"
    if len(columns) < len(names):
        summary += f"; the worst {len(columns)} of {len(names)} axes"
    heading = f"{_label(report['policy'], 36)} on {_label(report['dataset'], 36)} ({summary})"
    figure.suptitle(f"{heading}\nEpisode {worst.index}, the worst: {_label(worst.task, 90)}", fontsize=10)
    return figure


def _relative_errors(episodes: Sequence[ReplayedEpisode]) -> Floats:
    """[episodes, axes], as a share of each axis's recorded range. A faulted frame counts as the whole range."""
    spans = np.ptp(np.concatenate([episode.recorded for episode in episodes]), axis=0)
    spans = np.where(spans > 0, spans, 1)
    shares = [np.abs(episode.predicted - episode.recorded) / spans for episode in episodes]
    return np.array([np.nan_to_num(share, nan=1).mean(axis=0) for share in shares])


def _draw_actions(axes: Axes, episode: ReplayedEpisode, column: int, rate_hz: int) -> None:
    edges_s = np.arange(len(episode.recorded) + 1) / rate_hz
    predicted = episode.predicted[:, column]
    axes.stairs(
        episode.recorded[:, column], edges_s, baseline=None, color=RECORDED_COLOUR, linewidth=3, label="recorded"
    )
    axes.stairs(predicted, edges_s, baseline=None, color=POLICY_COLOUR, linewidth=1.2, label="policy")
    # Each run of faulted ticks is its first tick, and the one after its last.
    runs = np.flatnonzero(np.diff([False, *np.isnan(predicted), False])).reshape(-1, 2)
    if len(runs):
        spans_s = [(first / rate_hz, (end - first) / rate_hz) for first, end in runs]
        whole_height = axes.get_xaxis_transform()
        limits = axes.get_ylim()
        axes.broken_barh(spans_s, (0, 1), transform=whole_height, color=FAULT_COLOUR, alpha=0.2, label="fault")
        axes.set_ylim(limits)
    axes.set_xlim(0, edges_s[-1])


def _draw_errors(axes: Axes, error: float | None, baseline: float | None) -> None:
    if error is None or baseline is None:
        axes.set_axis_off()
        return
    bars = axes.barh(["holding", "policy"], [baseline, error], color=[BASELINE_COLOUR, POLICY_COLOUR])
    axes.bar_label(bars, fmt="%.3g", padding=3, fontsize=8)
    axes.set_xlim(0, 1.5 * max(error, baseline) or 1)
    axes.set_xticks([])
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _label(text: str, most_characters: int) -> str:
    """A long text loses its middle, since paths and joints' names often differ only at the end."""
    text = printable(text)
    if len(text) <= most_characters:
        return text
    half = most_characters // 2
    return f"{text[:half]}…{text[-half:]}"
