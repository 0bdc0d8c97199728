"""The tutorial's own commands, at a size at which nothing is learnt."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import forks
import numpy as np
import pytest
from operating import robot_named
from processes import ANY_PORTS, eventually, running, serving
from tiny_planner import TIDY, taught_planner
from vla_envs.conveyor.simulator import SPEC, Conveyor

from vla_runtime import FleetClient, run_rollout
from vla_runtime.cli.main import main

pytest.importorskip("lerobot.datasets")
PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text().replace("\\\n", "")
COMMANDS = [shlex.split(line) for block in re.findall(r"```sh\n(.*?)```", PAGE, re.S) for line in block.splitlines()]
SMALLER = {"launch/vla rollout": ["--episodes", "2", "--no-pictures"], "lerobot-train": ["--steps=2", "--batch_size=2"]}


class Unlimited(Conveyor):
    """As LeRobot's evaluation drives it: an untrained policy leaps, and we would limit that."""

    spec = replace(SPEC, axes=tuple(replace(axis, low=-99, high=99, max_step=None) for axis in SPEC.axes))


def spy(actions, send=Conveyor.send_action):
    return lambda world, action: (actions.append(action), send(world, action))


@pytest.fixture
def background():
    with ExitStack() as stack:
        yield stack


@pytest.mark.usefixtures("scratch_folder", "forked_children")
def test_record_train_run_and_match_lerobot_s_own_evaluation(monkeypatch, background):
    from lerobot.scripts import lerobot_eval

    monkeypatch.setattr("signal.signal", lambda *_: None)  # the command takes over this process's signals
    sent = []
    for program, *arguments in COMMANDS:
        name = Path(program).name
        if name == "vla" and arguments[0] == "serve":
            ready = background.enter_context(serving(*arguments[1:], *ANY_PORTS)).ready
            fleet = FleetClient(ready["http"])
        elif name == "vla" and arguments[0] == "robot":
            background.enter_context(running(*arguments, "--server", ready["bind"], stdin=subprocess.DEVNULL))
            eventually(lambda fleet=fleet: robot_named(fleet, "belt").get("ticks"))
        elif name == "vla" and "--goal" in arguments:
            assert main([*arguments, "--goal", TIDY, "--planner", taught_planner(), "--no-pictures"]) == 0
        elif name == "vla":
            address = ["--http", ready["http"]] if arguments[0] == "fleet" else []
            assert main(arguments + address + SMALLER.get(f"{program} {arguments[0]}", [])) == 0
        elif name == "lerobot-train":
            assert forks.exit_status(Path(sys.executable).parent / name, *arguments, *SMALLER[name]) == 0
        else:
            with monkeypatch.context() as spying:
                spying.setattr(sys, "argv", [name, *arguments, "--eval.n_episodes=1", "--eval.use_async_envs=false"])
                spying.setattr(Conveyor, "send_action", spy(sent))
                spying.setattr(Conveyor, "render", lambda world: np.zeros((64, 64, 3), np.uint8))  # its video is slow
                lerobot_eval.main()
    assert json.loads(Path("async-100/report.json").read_text())["faults"] == 0
    status = fleet.status()
    assert "conveyor-act-2" in status["policies"][0]["ref"]
    assert status["robots"][0]["checkpoint"] == status["policies"][0]["checkpoint"]
    background.close()

    ours = []
    monkeypatch.setattr(Conveyor, "send_action", spy(ours))
    options = {"episodes": 1, "clock": "virtual", "execution": "sync", "pictures": False}
    run_rollout("conveyor-act", f"{__name__}:Unlimited", task="put the red block in the left bin", **options)
    assert len(sent) > 24
    np.testing.assert_allclose(ours[:-1], sent, atol=1e-4)  # we end with a hold
