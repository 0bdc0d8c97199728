"""A whole rollout: start the engine, play the episodes, write the report and the pictures."""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

from vla_runtime import extras, outputs
from vla_runtime.compatibility import check_task
from vla_runtime.contracts import PolicySpec, Simulator
from vla_runtime.control.clock import MILLISECOND_NS
from vla_runtime.control.controller import Pacing
from vla_runtime.control.delay import check_delay
from vla_runtime.decode.depth import resolve_depth
from vla_runtime.engine.options import EngineOptions
from vla_runtime.errors import EngineError, InputError
from vla_runtime.net.frames import Frames
from vla_runtime.recording.recorder import Recorder
from vla_runtime.rollout import connect
from vla_runtime.rollout.episodes import Episode, play
from vla_runtime.rollout.report import FORMAT_VERSION, describe, summarise
from vla_runtime.rollout.simulators import prepare_simulator

EXPERT = "expert"  # in place of a policy: the simulator's own
MAX_EPISODES = 100_000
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
    server: str | None = None,
    keys: str | Path | None = None,
    insecure: bool = False,
    frames: Frames = "auto",
    out: str | Path | None = None,
    pictures: bool = True,
    record: str | Path | None = None,
    rerun: str | Path | None = None,
    on_episode: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """Returns the report, which it also writes to `out`. Episode i has the seed `seed + i`.

    The policy is "reference" by default. With `server`, it is the name of one that the server has.

    On KeyboardInterrupt or EngineError the finished episodes' report is written, and the error is raised with a note
    that says where.
    """
    _check(task, episodes, seed, execution, clock, latency_ms)
    resolve_depth(speculation)
    options = EngineOptions(
        policy_options=dict(policy_options or {}),
        speculation=speculation,
        device=device,
        dtype=dtype,
        portable=portable,
    )
    if server is not None and (clock == "virtual" or options != EngineOptions()):
        raise InputError(
            "With --server the clock is the wall's; "
            "speculation, device, dtype and the policy's options are set by `vla serve`."
        )
    if server is None and (keys is not None or insecure or frames != "auto"):
        raise InputError("--keys, --insecure and --frames need --server.")
    if expert := server is None and policy == EXPERT:
        if latency_ms or options != EngineOptions():
            raise InputError("The expert runs on no engine, so it takes no latency and no engine's options.")
        clock, execution = "virtual", "sync"
    extras.require("sim", *(["engine"] if server is None and not expert else []))
    outputs.check_folder(out)
    recorder, env_options, mapping = Recorder(record, rerun), dict(env_options or {}), dict(mapping or {})
    if record is not None and out is not None and outputs.lies_in(out, record):
        raise InputError("--out must not be the dataset's folder, nor inside it.")
    options = replace(options, policy="reference" if policy is None else policy)
    settings = asdict(options) if server is None else {"server": server, "policy": policy, "frames": frames}
    settings |= {"env": env, "env_options": env_options, "mapping": mapping, "task": task, "seed": seed}
    settings |= {"execution": execution, "prefix": prefix, "clock": clock, "latency_ms": latency_ms}
    make, latency_ns = prepare_simulator(env, env_options, mapping), round(latency_ms * MILLISECOND_NS)
    with ExitStack() as whole_run:

        def fit(spec: PolicySpec | None) -> Simulator:
            simulator = make(spec)
            whole_run.callback(getattr(simulator, "close", lambda: None))
            simulator.reset(seed, task)
            return simulator

        if expert:
            start = connect.to_expert(fit)
        elif server is None:
            start = (connect.in_child if clock == "wall" else connect.in_process)(options, fit, latency_ns)
        else:
            start = connect.on_server(
                server, fit, latency_ns, policy=policy, keys=keys, insecure=insecure, frames=frames
            )
        with recorder, start as engine:
            if execution == "async":
                check_delay(engine.link.spec, engine.delay_ns)
            recorder.start(engine.simulator.spec, env, may_wait=clock == "virtual", hardware=False)
            pacing = Pacing(
                execution=execution, prefix=prefix, expected_delay_ns=engine.delay_ns, recording=recorder.wanted
            )
            folder, seeds = outputs.make_folder(out, "rollout"), range(seed, seed + episodes)
            played: list[Episode] = []
            settings["engine"] = engine.path
            try:
                for episode in play(engine.simulator, engine.link, engine.clock, pacing, seeds, task, recorder.add):
                    recorder.end_episode(episode.outcome)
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
        if (report["tick_lateness_ms"]["p50"] or 0) > 1000 / engine.simulator.spec.rate_hz:
            logging.getLogger(__name__).warning(
                "The simulator is slower than real time, so the robot held. Use --clock virtual."
            )
        if pictures:
            _write_pictures(folder, engine.simulator, played[0], task)
    return report


def _check(task: str | None, episodes: int, seed: int, execution: str, clock: str, latency_ms: float) -> None:
    if not isinstance(episodes, int) or not 1 <= episodes <= MAX_EPISODES:
        raise InputError(f"episodes must be a whole number from 1 to {MAX_EPISODES}, not {episodes}.")
    if not isinstance(seed, int) or not 0 <= seed < 2**62:
        raise InputError(f"seed must be a whole number, from 0 to 2^62, not {seed}.")
    if not 0 <= latency_ms <= MAX_LATENCY_MS:
        raise InputError(f"latency-ms must be from 0 to {MAX_LATENCY_MS}, not {latency_ms}.")
    if execution not in ("async", "sync"):
        raise InputError(f"execution must be async or sync, not {execution!r}.")
    if clock not in ("wall", "virtual"):
        raise InputError(f"clock must be wall or virtual, not {clock!r}.")
    if task is not None:
        check_task(task)


def _write_report(folder: Path, played: list[Episode], settings: dict[str, Any], complete: bool) -> dict[str, Any]:
    report = {"format_version": FORMAT_VERSION, "complete": complete, **summarise(played), "out": str(folder)}
    report |= {"settings": settings, "by_episode": [describe(episode) for episode in played]}
    (folder / "report.json").write_text(json.dumps(report, indent=1, default=str) + "\n", encoding="utf-8")
    return report


def _write_pictures(folder: Path, simulator: Simulator, episode: Episode, task: str | None) -> None:
    from vla_runtime.rollout.pictures import write_gif, write_timeline  # matplotlib takes a second to import

    write_timeline(simulator.spec, episode, folder / "timeline.png")
    write_gif(simulator, episode, task, folder / "rollout.gif")
