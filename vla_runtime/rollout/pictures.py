"""An episode as a GIF and as a timeline. Both are drawn after the run, so they cost the control loop nothing."""

import logging
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont, ImageOps

from vla_runtime.common.clock import SECOND_NS
from vla_runtime.contracts import RobotSpec, Simulator
from vla_runtime.control.trace import Trace
from vla_runtime.errors import InputError
from vla_runtime.rollout.episodes import Episode
from vla_runtime.rollout.report import UNJUDGED

GIF_FRAME_MS = 70  # a GIF counts in hundredths of a second
MAX_GIF_FRAMES = 120
GIF_SIDES = (256, 720)  # a picture's longer side is brought within these
MAX_LEGEND_AXES = 16
EXECUTED_COLOUR = "#2f6fde"
STARVED_COLOUR = "#e5484d"


def write_gif(simulator: Simulator, episode: Episode, task: str | None, path: Path) -> None:
    """Replays the episode's commands. `task` is what the episode was reset with."""
    ticks, rate_hz = episode.trace.ticks, simulator.spec.rate_hz
    stride = max(1, round(GIF_FRAME_MS * rate_hz / 1000), -(-len(ticks) // MAX_GIF_FRAMES))
    simulator.reset(episode.seed, task)
    try:
        simulator.render()
    except InputError as error:  # the run itself has gone well
        logging.getLogger(__name__).warning("No %s was written. %s", path.name, error)
        return
    frames = []
    caption = episode.task
    for index, tick in enumerate(ticks):
        for step in episode.steps:
            if step.tick == index and step.decision.task is not None:
                caption = step.decision.task
                if step.is_staged:
                    simulator.stage(caption)  # type: ignore[attr-defined]
        if index % stride == 0:
            frames.append(_frame(simulator, caption, "holding" if tick.request_id is None else ""))
        simulator.send_action(tick.command)
    frames.append(_frame(simulator, caption, episode.outcome.replace("_", " ")))
    # One palette for all frames, so that what stands still neither flickers nor takes space.
    samples = Image.fromarray(np.vstack([np.asarray(frames[i]) for i in (0, len(frames) // 2, -1)]))
    palette = samples.quantize(255, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations_ms = [round(stride * 100 / rate_hz) * 10] * len(rest) + [1000]
    first.save(path, save_all=True, append_images=rest, duration=durations_ms, loop=0)


def _frame(simulator: Simulator, task: str, status: str) -> Image.Image:
    frame = Image.fromarray(simulator.render())
    side = min(max(*frame.size, GIF_SIDES[0]), GIF_SIDES[1])
    frame = ImageOps.contain(frame, (side, side))
    for view in list(simulator.observe().images.values())[:1]:  # what the policy sees
        inset = Image.fromarray(view)
        inset.thumbnail((frame.width // 4, frame.height // 3))
        frame.paste(inset, (frame.width - inset.width - 9, 9))
        ImageDraw.Draw(frame).rectangle(
            (frame.width - inset.width - 10, 8, frame.width - 9, inset.height + 9), None, "gray"
        )
    draw, font = ImageDraw.Draw(frame), ImageFont.load_default(14)
    write = partial(draw.text, font=font, stroke_width=1, stroke_fill="white")  # legible on a dark scene too
    write((10, frame.height - 24), " ".join(task.split()), "#20242c")
    write((10, 8), status, {"success": "#1a7f37", UNJUDGED: "#20242c"}.get(status, STARVED_COLOUR))
    return frame


def write_timeline(robot: RobotSpec, episode: Episode, path: Path) -> None:
    trace = episode.trace
    tick_s = 1 / robot.rate_hz
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    chunks, actions = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    _draw_requests(chunks, trace, tick_s)
    for axes in (chunks, actions):
        _shade_holds(axes, trace, tick_s)
    if chunks.get_legend_handles_labels()[0]:
        chunks.legend(loc="upper right", fontsize=8)
    chunks.set(ylabel="request", ylim=(len(trace.requests), -1))
    chunks.set_title(f"{' '.join(episode.task.split())}: {episode.outcome}", parse_math=False)
    commands = np.array([tick.command for tick in trace.ticks]).reshape(-1, len(robot.axes))
    lines = actions.step(np.arange(len(commands)) * tick_s, commands, where="post", linewidth=1.2)
    shown = [axis.name for axis in robot.axes[:MAX_LEGEND_AXES]]
    names = figure.legend(lines[: len(shown)], shown, loc="outside right lower", fontsize=8)
    for text in names.get_texts():
        text.set_parse_math(False)
    actions.set(xlabel="seconds", ylabel="command")
    figure.savefig(path, dpi=110)


def _draw_requests(axes: Axes, trace: Trace, tick_s: float) -> None:
    """Each request has a row. Each kind of mark is one artist, because a long episode has thousands of marks."""
    rows = {request.request_id: row for row, request in enumerate(trace.requests)}
    prefixes = []
    asked = []
    waits = []
    faults = []
    for row, request in enumerate(trace.requests):
        start = (request.observed_ns / SECOND_NS, row)
        prefixes.append(_bar(request.tick * tick_s, request.prefix_steps * tick_s, row))
        asked.append(start)
        if request.last_step_ns is not None:
            waits.append((start, (request.last_step_ns / SECOND_NS, row)))
        if request.fault is not None:
            faults.append(start)
    executed = [
        _bar(index * tick_s, 0.85 * tick_s, rows[tick.request_id])
        for index, tick in enumerate(trace.ticks)
        if tick.request_id in rows
    ]
    for bars, colour, label in ((prefixes, "#dfe3e8", "forced prefix"), (executed, EXECUTED_COLOUR, "executed")):
        if bars:
            axes.add_collection(PolyCollection(bars, color=colour, label=label))
    axes.add_collection(LineCollection(waits, color="k", linewidth=1))
    marks = (
        (asked, ">", "k", 5, "request"),
        ([end for _, end in waits], "o", "k", 4, "chunk received"),
        (faults, "x", STARVED_COLOUR, 6, "fault"),
    )
    for points, marker, colour, size, label in marks:
        if points:
            axes.plot(*np.transpose(points), marker, color=colour, markersize=size, label=label)


def _bar(left_s: float, width_s: float, row: int) -> list[tuple[float, float]]:
    right_s = left_s + width_s
    return [(left_s, row - 0.35), (right_s, row - 0.35), (right_s, row + 0.35), (left_s, row + 0.35)]


def _shade_holds(axes: Axes, trace: Trace, tick_s: float) -> None:
    held = [tick.request_id is None for tick in trace.ticks]
    # Each run of holds is its first tick, and the one after its last.
    runs = np.flatnonzero(np.diff([False, *held, False])).reshape(-1, 2)
    starved = runs[:, 0] >= trace.first_chunk_tick
    kinds = ((runs[~starved], "#c9a227", "before the first chunk"), (runs[starved], STARVED_COLOUR, "starved"))
    for chosen, colour, label in kinds:
        if len(chosen):
            spans = [[(left, 0), (right, 0), (right, 1), (left, 1)] for left, right in chosen * tick_s]
            shade = PolyCollection(spans, color=colour, alpha=0.2, linewidth=0, label=label)
            shade.set_transform(axes.get_xaxis_transform())
            axes.add_collection(shade, autolim=False)
