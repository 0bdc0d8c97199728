"""Runs a policy over a dataset with no robot, and writes its report and its plot."""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vla_runtime.common import datasets, extras, outputs, tables
from vla_runtime.common.compatibility import check_task
from vla_runtime.common.progress import OnProgress
from vla_runtime.common.resizing import Resizing
from vla_runtime.config import EngineOptions
from vla_runtime.errors import InputError
from vla_runtime.rollout.replay.adapter import Adapter


def replay_dataset(
    dataset: str | Path,
    policy: str | Path = "reference",
    *,
    policy_options: Mapping[str, Any] | None = None,
    episodes: int | None = None,
    task: str | None = None,
    rename_cameras: Mapping[str, str] | None = None,
    resize_cameras: Resizing | None = None,
    speculation: str | int = "auto",
    device: str = "auto",
    dtype: str = "auto",
    portable: bool = False,
    backend: str = "auto",
    out: str | Path | None = None,
    on_progress: OnProgress | None = None,
) -> dict[str, Any]:
    """Returns the report, which it also writes to `out` as replay.json, beside replay.png.

    `dataset` is a LeRobotDataset's folder or Hugging Face id, and `episodes` keeps to its first so many.
    The report's `failure` is None unless every chunk faulted. `on_progress` gets "chunks", those done, and their total.
    """
    if episodes is not None and (type(episodes) is not int or episodes < 1):
        raise InputError(f"episodes must be a whole number, 1 or more, not {episodes!r}.")
    if task is not None:
        check_task(task)
    tables.checked(resize_cameras, Resizing | None, "resize_cameras")
    options = EngineOptions(
        policy=os.fspath(policy),
        policy_options=dict(policy_options or {}),
        speculation=speculation,
        device=device,
        dtype=dtype,
        portable=portable,
        backend=backend,
    )
    source = datasets.locate(os.fspath(dataset))
    outputs.check_folder(out)
    # Of the extra `sim`, only the plotting library is needed.
    extras.require("engine", "lerobot datasets", *([] if find_spec("matplotlib") else ["sim"]))
    from vla_runtime.engine.policy import PolicyRunner
    from vla_runtime.rollout.replay.dataset import RecordedDataset
    from vla_runtime.rollout.replay.playing import played_steps, replay_episodes
    from vla_runtime.rollout.replay.plot import write_plot
    from vla_runtime.rollout.replay.report import FORMAT_VERSION, summarise

    recording = RecordedDataset(source, episodes, task)
    runner = PolicyRunner.load(options, fingerprinted=True)
    adapter = Adapter(runner.spec, recording.layout, rename_cameras or {}, resize_cameras)
    if adapter.unchecked:
        logging.getLogger(__name__).warning(
            "The checkpoint or the dataset does not say its %s. Make sure that the two agree.",
            ", or its ".join(adapter.unchecked),
        )
    replayed = replay_episodes(runner, recording, adapter, on_progress)

    summary = summarise(replayed, adapter.axis_names)
    failure = None
    if summary["faults"] == summary["chunks"]:
        failure = f"Every chunk faulted, so there is no error to give. The first was in {summary['first_fault']}"
    settings = asdict(options) | {
        "engine": runner.path,
        "task": task,
        "rename_cameras": dict(rename_cameras or {}),
        "resize_cameras": resize_cameras,
    }
    folder = outputs.make_folder(out, "replay")
    report = {
        "format_version": FORMAT_VERSION,
        "dataset": os.fspath(dataset),
        "policy": options.policy,
        "fingerprint": runner.fingerprint,
        "backend": runner.backend,
        "rate_hz": adapter.spec.rate_hz,
        "played_steps": played_steps(adapter.spec),
        "episodes": len(replayed),
        **summary,
        "failure": failure,
        "unchecked": adapter.unchecked,
        "out": str(folder),
        "settings": settings,
        "by_episode": [
            {"episode": episode.index, "task": episode.task, **summarise([episode], adapter.axis_names)}
            for episode in replayed
        ],
    }
    (folder / "replay.json").write_text(json.dumps(report, indent=1, default=str) + "\n", encoding="utf-8")
    write_plot(replayed, report, folder / "replay.png")
    return report
