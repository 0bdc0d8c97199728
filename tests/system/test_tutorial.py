"""The tutorial's own commands, at a size at which nothing is learnt."""

import json
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import forks
import numpy as np
import pytest
from vla_envs.conveyor.simulator import SPEC, Conveyor

from vla_runtime import run_rollout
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


@pytest.mark.usefixtures("scratch_folder", "forked_children")
def test_record_train_run_and_match_lerobot_s_own_evaluation(monkeypatch):
    from lerobot.scripts import lerobot_eval

    monkeypatch.setattr("signal.signal", lambda *_: None)  # the command takes over this process's signals
    sent = []
    for program, *arguments in COMMANDS:
        name = Path(program).name
        if name == "vla":
            assert main(arguments + SMALLER.get(f"{program} {arguments[0]}", [])) == 0
        elif name == "lerobot-train":
            assert forks.exit_status(Path(sys.executable).parent / name, *arguments, *SMALLER[name]) == 0
        else:
            with monkeypatch.context() as spying:
                spying.setattr(sys, "argv", [name, *arguments, "--eval.n_episodes=1", "--eval.use_async_envs=false"])
                spying.setattr(Conveyor, "send_action", spy(sent))
                spying.setattr(Conveyor, "render", lambda world: np.zeros((64, 64, 3), np.uint8))  # its video is slow
                lerobot_eval.main()
    assert json.loads(Path("async-100/report.json").read_text())["faults"] == 0

    ours = []
    monkeypatch.setattr(Conveyor, "send_action", spy(ours))
    options = {"episodes": 1, "clock": "virtual", "execution": "sync", "pictures": False}
    run_rollout("conveyor-act", f"{__name__}:Unlimited", task="put the red block in the left bin", **options)
    assert len(sent) > 24
    np.testing.assert_allclose(ours[:-1], sent, atol=1e-4)  # we end with a hold
