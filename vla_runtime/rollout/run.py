"""A whole rollout: start the engine, play the episodes, write the report and the pictures."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from vla_runtime import extras, outputs
from vla_runtime.contracts import Simulator
from vla_runtime.control.clock import MILLISECOND_NS
from vla_runtime.control.loop import Pacing
from vla_runtime.decode.depth import resolve_depth
from vla_runtime.engine.options import EngineOptions
from vla_runtime.errors import EngineError, InputError
from vla_runtime.rollout import connect
from vla_runtime.rollout.episodes import Episode, make_simulator, play
from vla_runtime.rollout.report import FORMAT_VERSION, describe, summarise

MAX_EPISODES = 100_000
MAX_LATENCY_MS = 10_000
MAX_TASK_CHARACTERS = 2000


def run_rollout(
    policy: str = "reference",
    env: str = "conveyor",
    *,
    task: str | None = None,
    episodes: int = 5,
    seed: int = 0,
    execution: Literal["async", "sync"] = "async",
    prefix: bool = True,
    speculation: str | int = "auto",
    clock: Literal["wall", "virtual"] = "wall",
    latency_ms: float = 0,
    device: str = "auto",
    dtype: str = "auto",
    portable: bool = False,
    out: str | Path | None = None,
    pictures: bool = True,
    on_episode: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """Returns the report, which it also writes to `out`. Episode i has the seed `seed + i`.

    On KeyboardInterrupt or EngineError the finished episodes' report is written, and the error is raised with a note
    that says where.
    """
    _check(task, episodes, seed, execution, clock, latency_ms)
    resolve_depth(speculation)
    extras.require("engine", "sim")
    outputs.check_folder(out)
    options = EngineOptions(policy=policy, speculation=speculation, device=device, dtype=dtype, portable=portable)
    simulator = make_simulator(env)
    simulator.reset(seed, task)
    settings = asdict(options) | {"env": env, "task": task, "seed": seed, "execution": execution, "prefix": prefix}
    settings |= {"clock": clock, "latency_ms": latency_ms}
    played: list[Episode] = []
    start = connect.in_child if clock == "wall" else connect.in_process
    with start(options, simulator, round(latency_ms * MILLISECOND_NS)) as engine:
        if execution == "async":
            connect.check_delay(engine.link.spec, engine.delay_ns)
        pacing = Pacing(execution=execution, prefix=prefix, expected_delay_ns=engine.delay_ns)
        folder = outputs.make_folder(out, "rollout")
        settings["engine"] = engine.path
        try:
            for episode in play(simulator, engine.link, engine.clock, pacing, range(seed, seed + episodes), task):
                played.append(episode)
                if on_episode is not None:
                    on_episode(describe(episode))
        except BaseException as error:
            held = "The robot was told to hold. " if isinstance(error, EngineError) else ""
            error.add_note(f"{held}The report of {len(played)} finished episodes is in {folder}.")
            raise
        finally:
            report = _write_report(folder, played, settings, complete=len(played) == episodes)
    if report["faults"]:
        logging.getLogger(__name__).warning(
            "%d chunks failed, and the robot held. The first: %s", report["faults"], report["first_fault"]
        )
    if pictures:
        _write_pictures(folder, simulator, played[0], task)
    return report


def _check(task: str | None, episodes: int, seed: int, execution: str, clock: str, latency_ms: float) -> None:
    if not isinstance(episodes, int) or not 1 <= episodes <= MAX_EPISODES:
        raise InputError(f"episodes must be a whole number from 1 to {MAX_EPISODES}, not {episodes}.")
    if not isinstance(seed, int) or seed < 0:
        raise InputError(f"seed must be a whole number, 0 or more, not {seed}.")
    if not 0 <= latency_ms <= MAX_LATENCY_MS:
        raise InputError(f"latency-ms must be from 0 to {MAX_LATENCY_MS}, not {latency_ms}.")
    if execution not in ("async", "sync"):
        raise InputError(f"execution must be async or sync, not {execution!r}.")
    if clock not in ("wall", "virtual"):
        raise InputError(f"clock must be wall or virtual, not {clock!r}.")
    if task is not None and not 0 < len(task.strip()) <= len(task) <= MAX_TASK_CHARACTERS:
        raise InputError(
            f"The task must have 1 to {MAX_TASK_CHARACTERS} characters. Leave it out for the simulator's own."
        )
    if task is not None and any("\ud800" <= character <= "\udfff" for character in task):
        raise InputError("The task is not valid UTF-8. Check your terminal's encoding.")


def _write_report(folder: Path, played: list[Episode], settings: dict[str, Any], complete: bool) -> dict[str, Any]:
    report = {"format_version": FORMAT_VERSION, "complete": complete, **summarise(played), "out": str(folder)}
    report |= {"settings": settings, "by_episode": [describe(episode) for episode in played]}
    (folder / "report.json").write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    return report


def _write_pictures(folder: Path, simulator: Simulator, episode: Episode, task: str | None) -> None:
    from vla_runtime.rollout.pictures import write_gif, write_timeline  # matplotlib takes a second to import

    write_timeline(simulator.spec, episode, folder / "timeline.png")
    write_gif(simulator, episode, task, folder / "rollout.gif")
