"""Shows ticks in Rerun: cameras, commands, each plan as it stood, and timing."""

import os
import sysconfig
from pathlib import Path

import numpy as np

from vla_runtime.common.clock import MILLISECOND_NS
from vla_runtime.control.trace import Frame
from vla_runtime.protocol.frames import to_jpeg
from vla_runtime.recording.messages import INTERVENTION, LIVE, Opening


class RerunSink:
    episodes = 0  # It saves none.

    def __init__(self, opening: Opening) -> None:
        import rerun

        self._rerun, self._robot, self._stream = rerun, opening.robot, rerun.RecordingStream("vla")
        self._file: Path | None = None
        if opening.target == LIVE:
            os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])  # for the viewer
            self._stream.spawn()
        elif "://" in opening.target:
            self._stream.connect_grpc(opening.target)
        else:
            self._file = Path(opening.target)
            self._stream.save(self._file)
        axes = [axis.name for axis in opening.robot.axes]
        for path, names in (("command", axes), ("state", list(opening.robot.state_names))):
            self._stream.log(path, rerun.SeriesLines(names=names), static=True)
        self._hardware = opening.hardware
        self._interventions = opening.interventions
        self._ticks = 0
        self._task = ""
        self._subtask: str | None = None

    def add(self, frame: Frame) -> None:
        rerun, log, seen, tick = self._rerun, self._stream.log, frame.observation, frame.tick
        # A robot numbers its ticks by the clock, so a gap keeps its length. A simulator's begin anew in each episode.
        number = frame.number if self._hardware else self._ticks
        self._stream.set_time("time", duration=number / self._robot.rate_hz)
        self._ticks += 1
        for decision in frame.decisions:
            said = " ".join(filter(None, (f"{decision.task or decision.verdict}.", decision.reason)))
            log("decisions", rerun.TextLog(f"{decision.goal} -> {said}"))
        if frame.subtask != self._subtask:
            self._subtask = frame.subtask
            if frame.subtask is not None:
                log("subtask", rerun.TextLog(frame.subtask))
        if seen.task != self._task:
            self._task = seen.task
            log("events", rerun.TextLog(seen.task))
        for name, image in seen.images.items():
            log(["cameras", name], rerun.EncodedImage(contents=to_jpeg(image), media_type="image/jpeg"))
        log("command", rerun.Scalars(tick.command))
        log("state", rerun.Scalars(seen.state))
        log("timing/chunk_latency_ms", rerun.Scalars(frame.latency_ns / MILLISECOND_NS))
        log("timing/tick_lateness_ms", rerun.Scalars(tick.lateness_ns / MILLISECOND_NS))
        log("timing/planned_ticks", rerun.Scalars(len(frame.plan)))
        log("timing/holding", rerun.Scalars(float(tick.request_id is None and not tick.intervention)))
        if self._interventions:
            log(INTERVENTION, rerun.Scalars(float(tick.intervention)))
        log("plan", rerun.LineStrips2D(self._curves(frame), labels=[axis.name for axis in self._robot.axes]))

    def end_episode(self, outcome: str | None) -> None:
        self._stream.log("events", self._rerun.TextLog(f"Episode ended: {outcome or 'stopped'}"))
        if not self._hardware:  # A robot's task stands through a pause.
            self._task = ""

    def drop_episode(self) -> None:
        self.end_episode("dropped")

    def close(self) -> None:
        self._stream.disconnect()
        if self._file is not None and not self._ticks:  # or the same command would next be refused
            self._file.unlink()

    def _curves(self, frame: Frame) -> list[np.ndarray]:
        """One for each axis, in a lane of its own: ticks ahead to the right, and the axis's range upwards."""
        plan, lane = np.vstack([frame.tick.command, frame.plan]), 10
        curves = []
        for number, (axis, values) in enumerate(zip(self._robot.axes, plan.T, strict=True)):
            bounded = np.isfinite(axis.high - axis.low)
            low, high = (axis.low, axis.high) if bounded else (values.min(), values.max())
            heights = (values - low) / max(high - low, 1e-9)
            curves.append(np.stack([np.arange(len(plan)), (1.2 * number + 1 - heights) * lane], axis=1))
        return curves
