"""An episode as a GIF and as a timeline. Both are drawn after the run, so they cost the control loop nothing."""

import logging
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont, ImageOps

from vla_runtime.common.clock import SECOND_NS
from vla_runtime.contracts import RobotSpec, Simulator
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
    for index, tick in enumerate(ticks):
        if index % stride == 0:
            frames.append(_frame(simulator, episode.task, "holding" if tick.request_id is None else ""))
        simulator.send_action(tick.command)
    frames.append(_frame(simulator, episode.task, episode.outcome.replace("_", " ")))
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
    trace, tick_s = episode.trace, 1 / robot.rate_hz
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    chunks, actions = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    for row, request in enumerate(trace.requests):
        asked_s = request.observed_ns / SECOND_NS
        chunks.barh(
            row, request.prefix_steps * tick_s, 0.7, request.tick * tick_s, color="#dfe3e8", label="forced prefix"
        )
        chunks.plot(asked_s, row, "k>", markersize=5, label="request")
        if request.last_step_ns is not None:
            received_s = request.last_step_ns / SECOND_NS
            chunks.plot([asked_s, received_s], [row, row], "k-", linewidth=1)
            chunks.plot(received_s, row, "ko", markersize=4, label="chunk received")
        if request.fault is not None:
            chunks.plot(asked_s, row, "x", color=STARVED_COLOUR, label="fault")
        executed = [
            (i * tick_s, 0.85 * tick_s) for i, t in enumerate(trace.ticks) if t.request_id == request.request_id
        ]
        chunks.broken_barh(executed, (row - 0.35, 0.7), color=EXECUTED_COLOUR, label="executed")
    for index, tick in enumerate(trace.ticks):
        if tick.request_id is None:
            starved = index >= trace.first_chunk_tick
            colour, label = (STARVED_COLOUR, "starved") if starved else ("#c9a227", "before the first chunk")
            for axes in (chunks, actions):
                axes.axvspan(index * tick_s, (index + 1) * tick_s, color=colour, alpha=0.2, linewidth=0, label=label)
    handles, labels = chunks.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    chunks.legend(legend.values(), legend.keys(), loc="upper right", fontsize=8)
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
