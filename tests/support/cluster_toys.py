"""Simulators for Ray's workers to trip over. Tests name them as `cluster_toys:NAME`."""

import os
import signal
import time
from pathlib import Path

import numpy as np
from toys import ShortRail
from vla_envs.conveyor.simulator import Conveyor

ROLE = "TEST_NODE_ROLE"  # in the environment of a node's processes


class Ambushed(Conveyor):
    """On the second node it stops in mid-episode, to be killed. The first waits for that, so that it surely happens."""

    def __init__(self, folder):
        self.folder = Path(folder)
        super().__init__()

    def send_action(self, action):
        if self.ticks == 20 and os.environ.get(ROLE) == "second":
            (self.folder / "trapped").touch()
            time.sleep(600)
        if os.environ.get(ROLE) == "first":
            wait_for(self.folder / "trapped")
        super().send_action(action)


class Guided(ShortRail):
    """It has an expert, so it needs no engine. The seed 2 ends its process, and the seed 101 never ends."""

    def reset(self, seed, task=None):
        super().reset(seed, task)
        self.seed = seed

    def expert_action(self):
        if self.seed == 2:
            os._exit(1)
        time.sleep(600 if self.seed == 101 else 0)
        return np.array([self.seed, 0.0])


class Contagious(Guided):
    """The seed 11 ends two workers. The first time, it takes along the one that played the seed 10."""

    def __init__(self, folder):
        self.folder = Path(folder)
        super().__init__()

    def expert_action(self):
        tries = len(list(self.folder.glob("try*")))
        if self.seed == 11 and tries < 2:
            (self.folder / f"try{tries}").touch()
            if tries == 0:
                wait_for(self.folder / "other")
                time.sleep(2)  # for it to finish
                os.kill(int((self.folder / "other").read_text()), signal.SIGKILL)
            os._exit(1)
        if self.seed == 10 and not (self.folder / "other").exists():
            wait_for(self.folder / "try0")
            (self.folder / "other").write_text(str(os.getpid()))
        return super().expert_action()


def wait_for(file):
    while not file.exists():
        time.sleep(0.05)
