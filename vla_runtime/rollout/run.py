"""A whole rollout: start the engine, play the episodes, write the report and the pictures."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from vla_runtime.common import extras, outputs
from vla_runtime.common.clock import MILLISECOND_NS
from vla_runtime.common.compatibility import check_task
from vla_runtime.common.events import EventLog
from vla_runtime.common.tasks import TaskSource
from vla_runtime.config import EngineOptions
from vla_runtime.contracts import Simulator
from vla_runtime.control.controller import Pacing
from vla_runtime.control.execution import check_execution
from vla_runtime.control.goals import PLANNER_TIMEOUT_S, TASK_S, GoalOptions, check_goal
from vla_runtime.errors import EngineError, InputError
from vla_runtime.protocol.frames import Frames
from vla_runtime.recording.recorder import Recorder
from vla_runtime.rollout.episodes import Episode
from vla_runtime.rollout.goals import Goal
from vla_runtime.rollout.plan import Plan, Stage
from vla_runtime.rollout.report import FORMAT_VERSION, describe, summarise

EXPERT = "expert"  # in place of a policy: the simulator's own
MAX_EPISODES = 100_000
MAX_WORKERS = 4096
MAX_LATENCY_MS = 10_000


def run_rollout(
    policy: str | None = None,
    env: str = "conveyor",
    *,
    policy_options: Mapping[str, Any] | None = None,
    env_options: Mapping[str, Any] | None = None,
    mapping: Mapping[str, str] | None = None,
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
    backend: str = "auto",
    server: str | None = None,
    keys: str | Path | None = None,
    insecure: bool = False,
    frames: Frames = "auto",
    out: str | Path | None = None,
    pictures: bool = True,
    record: str | Path | None = None,
    append: bool = False,
    rerun: str | Path | None = None,
    on_episode: Callable[[dict[str, Any]], object] | None = None,
    ray_address: str | None = None,
    workers: int | None = None,
    draft: str | Path | None = None,
    goal: str | None = None,
    planner: str | Path | None = None,
    tasks: TaskSource | None = None,
    task_s: float = TASK_S,
    planner_timeout_s: float = PLANNER_TIMEOUT_S,
) -> dict[str, Any]:
    """Returns the report, which it also writes to `out`. Episode i has the seed `seed + i`.

    The policy is "reference" by default. With `server`, it is the name of one that the server has.
    With `ray_address`, the episodes are spread over a cluster, and `on_episode` gets them as they end, in any order.
    With a `goal`, the model `planner` chooses the policy's tasks, and `task` only sets the scene and what is a success.

    On KeyboardInterrupt, EngineError or the OSError of an episode that cannot be recorded, the finished episodes'
    report is written, and the error is raised with a note that says where.
    """
    _check(task, episodes, seed, clock, latency_ms)
    check_execution(execution)
    goal_options = GoalOptions.given(None if planner is None else str(planner), tasks, task_s, planner_timeout_s)
    _check_goal(goal, goal_options, server, policy)
    _check_cluster(ray_address, workers, server, recording=record is not None or rerun is not None)
    options = EngineOptions(
        policy_options=dict(policy_options or {}),
        draft=None if draft is None else str(draft),
        speculation=speculation,
        device=device,
        dtype=dtype,
        portable=portable,
        backend=backend,
    )
    if server is not None and (clock == "virtual" or options != EngineOptions()):
        raise InputError(
            "With --server the clock is the wall's; "
            "speculation, the drafter, device, dtype, back end and the policy's options are set by `vla serve`."
        )
    if server is None and (keys is not None or insecure or frames != "auto"):
        raise InputError("--keys, --insecure and --frames need --server.")
    if expert := server is None and policy == EXPERT:
        if latency_ms or options != EngineOptions():
            raise InputError("The expert runs on no engine, so it takes no latency and no engine's options.")
        clock, execution = "virtual", "sync"
    extras.require(
        "sim", *(["engine"] if server is None and not expert else []), *([] if ray_address is None else ["ray"])
    )
    outputs.check_folder(out)
    recorder = Recorder(record, rerun, append)
    env_options = dict(env_options or {})
    mapping = dict(mapping or {})
    if record is not None and out is not None and outputs.lies_in(out, record):
        raise InputError("--out must not be the dataset's folder, nor inside it.")
    options = replace(options, policy="reference" if policy is None else policy)
    settings = asdict(options) if server is None else {"server": server, "policy": policy, "frames": frames}
    settings |= {"env": env, "env_options": env_options, "mapping": mapping, "task": task, "seed": seed}
    settings |= {"execution": execution, "prefix": prefix, "clock": clock, "latency_ms": latency_ms}
    if goal is not None:
        settings |= {"goal": goal} | asdict(goal_options) | {"tasks": list(goal_options.tasks)}
    plan = Plan(
        engine=options if server is None and not expert else None,
        server=server,
        link_options={} if server is None else {"policy": policy, "keys": keys, "insecure": insecure, "frames": frames},
        env=env,
        env_options=env_options,
        mapping=mapping,
        task=task,
        first_seed=seed,
        clock=clock,
        pacing=Pacing(execution=execution, prefix=prefix, recording=recorder.wanted),
        latency_ns=round(latency_ms * MILLISECOND_NS),
        goal=None if goal is None else Goal(text=goal, options=goal_options),
    )
    with ExitStack() as whole_run:
        stage, seeds = Stage(plan, whole_run), range(seed, seed + episodes)
        if ray_address is None:
            with recorder, stage.connected() as engine:
                settings |= {"engine": engine.path, "backend": engine.backend}
                recorder.start(engine.simulator.spec, env, may_wait=clock == "virtual", hardware=False)
                played = _recorded(stage.play(engine, seeds, recorder.add), recorder)
                report, first = _gather(played, episodes, out, settings, on_episode)
            _warn(report, engine.simulator.spec.rate_hz)
            simulator = engine.simulator if pictures else None
        else:
            from vla_runtime.rollout.spread import on_cluster  # Ray is an extra

            with on_cluster(plan, seeds, ray_address, workers) as results:
                earliest = next(results)  # a mistake shows here, before there is a folder
                settings |= {"engine": earliest.path, "backend": earliest.backend}
                played = (result.episode for result in chain([earliest], results))
                report, first = _gather(played, episodes, out, settings, on_episode)
            _warn(report, earliest.rate_hz)
            simulator = stage.fit(earliest.fitted_to) if pictures else None
        if simulator is not None:
            _write_pictures(Path(report["out"]), simulator, first, task)
    return report


def _recorded(episodes: Iterator[Episode], recorder: Recorder) -> Iterator[Episode]:
    for episode in episodes:
        recorder.end_episode(episode.outcome)
        yield episode


def _gather(
    episodes: Iterator[Episode],
    count: int,
    out: str | Path | None,
    settings: dict[str, Any],
    on_episode: Callable[[dict[str, Any]], object] | None,
) -> tuple[dict[str, Any], Episode]:
    """Gives the report, and the episode of the first seed."""
    folder = outputs.make_folder(out, "rollout")
    played: list[Episode] = []

    def write_report() -> dict[str, Any]:
        played.sort(key=lambda episode: episode.seed)
        return _write_report(folder, played, settings, complete=len(played) == count)

    try:
        with EventLog(folder / "events.jsonl" if "goal" in settings else None) as events:
            for episode in episodes:
                played.append(episode)
                for step in episode.steps:
                    events.write("decision", seed=episode.seed, tick=step.tick, **asdict(step.decision))
                if on_episode is not None:
                    on_episode(describe(episode))
    except BaseException as error:
        held = "The robot was told to hold. " if isinstance(error, EngineError) else ""
        try:
            write_report()
        except OSError as failure:  # The disk may be full, and the first error says more than this one.
            error.add_note(f"{held}No report could be written to {folder} ({failure.strerror}).")
        else:
            error.add_note(f"{held}The report of {len(played)} finished episodes is in {folder}.")
        raise
    report = write_report()
    return report, played[0]


def _warn(report: dict[str, Any], rate_hz: int) -> None:
    log = logging.getLogger(__name__)
    if report["faults"]:
        log.warning("%d chunks failed, and the robot held. The first: %s", report["faults"], report["first_fault"])
    if (report["tick_lateness_ms"]["p50"] or 0) > 1000 / rate_hz:
        log.warning("The simulator is slower than real time, so the robot held. Use --clock virtual.")


def _check_cluster(ray_address: str | None, workers: int | None, server: str | None, recording: bool) -> None:
    if workers is not None and ray_address is None:
        raise InputError("--workers needs --ray-address.")
    if workers is not None and not (isinstance(workers, int) and 1 <= workers <= MAX_WORKERS):
        raise InputError(f"workers must be a whole number from 1 to {MAX_WORKERS}, not {workers}.")
    if server is not None and ray_address is not None and workers is None:
        raise InputError("Each worker is one of the server's robots. Say how many with --workers.")
    if recording and ray_address is not None:
        raise InputError("--record and --rerun need every frame in one process, so they cannot go with --ray-address.")


def _check_goal(goal: str | None, options: GoalOptions, server: str | None, policy: str | None) -> None:
    if goal is None:
        if options != GoalOptions():
            raise InputError("--planner, --tasks, --task-s and --planner-timeout-s need a --goal.")
        return
    check_goal(goal)
    if server is None and options.planner is None:
        raise InputError("--goal needs a --planner: a chat model's folder or Hugging Face id.")
    if server is None and policy == EXPERT:
        raise InputError("The expert follows the simulator's own task, so it takes no --goal.")


def _check(task: str | None, episodes: int, seed: int, clock: str, latency_ms: float) -> None:
    if not isinstance(episodes, int) or not 1 <= episodes <= MAX_EPISODES:
        raise InputError(f"episodes must be a whole number from 1 to {MAX_EPISODES}, not {episodes}.")
    if not isinstance(seed, int) or not 0 <= seed < 2**62:
        raise InputError(f"seed must be a whole number, from 0 to 2^62, not {seed}.")
    if not 0 <= latency_ms <= MAX_LATENCY_MS:
        raise InputError(f"latency-ms must be from 0 to {MAX_LATENCY_MS}, not {latency_ms}.")
    if clock not in ("wall", "virtual"):
        raise InputError(f"clock must be wall or virtual, not {clock!r}.")
    if task is not None:
        check_task(task)


def _write_report(folder: Path, played: list[Episode], settings: dict[str, Any], complete: bool) -> dict[str, Any]:
    report = {"format_version": FORMAT_VERSION, "complete": complete, **summarise(played), "out": str(folder)}
    report |= {
        "backend": settings["backend"],
        "settings": settings,
        "by_episode": [describe(episode) for episode in played],
    }
    (folder / "report.json").write_text(json.dumps(report, indent=1, default=str) + "\n", encoding="utf-8")
    return report


def _write_pictures(folder: Path, simulator: Simulator, episode: Episode, task: str | None) -> None:
    from vla_runtime.rollout.pictures import write_gif, write_timeline  # matplotlib takes a second to import

    write_timeline(simulator.spec, episode, folder / "timeline.png")
    write_gif(simulator, episode, task, folder / "rollout.gif")
