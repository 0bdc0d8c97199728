"""The run's end of a recording. It needs no torch."""

import json
import logging
import os
import sys
from dataclasses import asdict, replace
from pathlib import Path

from typing_extensions import Self

from vla_runtime.common import extras, outputs
from vla_runtime.contracts import RobotSpec
from vla_runtime.control.goals import Decision
from vla_runtime.control.trace import Frame
from vla_runtime.errors import InputError
from vla_runtime.recording.messages import LIVE, OTHER_DECISIONS, STAGING, Opening
from vla_runtime.recording.writer import Writer


class Recorder:
    """Making one checks the targets, and starts nothing. With neither target it does nothing."""

    def __init__(self, record: str | Path | None, rerun: str | Path | None, append: bool = False) -> None:
        self.episode_ticks = 0  # The length of the episode that has not been ended yet.
        self._append = append
        self._record = None if record is None else os.path.expanduser(record)
        self._rerun = None if rerun is None else os.path.expanduser(rerun)
        self._writers: list[Writer] = []
        self._last: Frame | None = None
        self._other_decisions: list[Decision] = []
        if self._record is not None:
            extras.require("lerobot datasets")
            _check_record(Path(self._record), append)
            self._record = os.path.realpath(self._record)
        elif append:
            raise InputError("--append needs --record, with the dataset to continue.")
        if self._rerun is not None:
            extras.require("rerun")
            _check_rerun(self._rerun)

    @property
    def wanted(self) -> bool:
        return self._record is not None or self._rerun is not None

    @property
    def has_dataset(self) -> bool:
        return self._record is not None

    def start(
        self, robot: RobotSpec, robot_type: str, *, may_wait: bool, hardware: bool, interventions: bool = False
    ) -> Self:
        """Returns once the writers are ready. `may_wait` is for a clock that stands still meanwhile."""
        openings = []
        if self._record is not None:
            openings.append(Opening("dataset", self._record, robot, robot_type, hardware, self._append, interventions))
        if self._rerun is not None:
            openings.append(Opening("rerun", self._rerun, robot, robot_type, hardware, interventions=interventions))
        self._writers = [Writer(opening, may_wait) for opening in openings]
        try:
            for writer in self._writers:
                writer.wait_until_ready()
        except BaseException:
            self._close()
            raise
        return self

    def add(self, frame: Frame) -> None:
        """A tick that the robot missed repeats the one before as a hold, so that the timestamps stay true."""
        if frame.is_idle:
            self.show(frame)
            return
        missed: list[Frame] = []
        if (last := self._last) is None or last.episode != frame.episode:
            self.end_episode()
        elif frame.number > last.number + 1:
            held = replace(last.tick, request_id=None, limited=False)
            hold = replace(last, tick=held, chunk_step=-1, latency_ns=0, fingerprint=None, decisions=())
            missed = [replace(hold, number=number) for number in range(last.number + 1, frame.number)]
        self.episode_ticks += len(missed) + 1
        self._last = frame
        for writer in self._writers:
            for tick in (*missed, frame):
                writer.add(tick)

    def show(self, frame: Frame) -> None:
        """Takes a tick that is not to be recorded, and that only Rerun gets. It interrupts the episode."""
        self.interrupt()
        self._other_decisions += frame.decisions
        for writer in self._writers:
            if writer.opening.sink == "rerun":
                writer.add(frame)

    def interrupt(self) -> None:
        """The episode takes no more ticks. Until it is ended or the next begins, it can be given an outcome."""
        self._last = None

    def end_episode(self, outcome: str | None = None, is_dropped: bool = False) -> None:
        """In a simulator this waits until the episode is on the disk, and raises OSError if it cannot be saved."""
        if self.episode_ticks:
            self.episode_ticks = 0
            self._last = None
            for writer in self._writers:
                writer.end_episode(outcome, is_dropped)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Waits until all is written. A writer that failed is an error, unless another is on its way."""
        failures = self._close()
        if failures and error is None:
            raise OSError(" ".join(failures))
        for failure in failures:
            if failure != str(error):
                logging.getLogger(__name__).warning("%s", failure)

    def _close(self) -> list[str]:
        writers = self._writers
        self._writers = []
        failures = [failure for writer in writers if (failure := writer.close())]
        try:
            self._write_other_decisions()
        except OSError as error:
            failures.append(f"Cannot write {OTHER_DECISIONS} in {self._record} ({error.strerror}).")
        return failures

    def _write_other_decisions(self) -> None:
        """They wait until the run is over, as the control loop must not touch a disk. An empty dataset is not kept."""
        if self._record is None or not self._other_decisions or not Path(self._record, "meta").is_dir():
            return
        with Path(self._record, OTHER_DECISIONS).open("a", encoding="ascii") as file:
            for decision in self._other_decisions:
                print(json.dumps({"format_version": 1} | asdict(decision)), file=file)


def _check_record(folder: Path, append: bool) -> None:
    """The writer compares the features, once the robot is known and the folder is locked."""
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    if (folder / "meta/info.json").is_file():
        if not append:
            raise InputError(
                f"{folder} is not empty. Nothing is overwritten: add --append, or choose another --record."
            )
    elif append and names - {STAGING}:
        raise InputError(f"Cannot append to {folder}: it has no meta/info.json. Choose another --record.")
    elif names != {STAGING}:  # A run that was killed as it began leaves only that.
        outputs.check_folder(folder, "--record")
    if names and not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write to {folder}. Choose another --record.")


def _check_rerun(target: str) -> None:
    if target == LIVE:
        if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            raise InputError("There is no screen for Rerun's viewer. Give a file: --rerun run.rrd")
    elif "://" not in target:
        if not target.endswith(".rrd"):
            raise InputError(f"--rerun takes a file that ends in .rrd, or a viewer's URL, not {target!r}.")
        if os.path.lexists(target):
            raise InputError(f"{target} exists. Choose another file for --rerun.")
        if not os.access(folder := Path(target).absolute().parent, os.W_OK):
            raise InputError(f"Cannot write to {folder}. Choose another file for --rerun.")
