"""Simulators for Ray's workers to trip over. Tests name them as `cluster_toys:NAME`."""

import os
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
        while os.environ.get(ROLE) == "first" and not (self.folder / "trapped").exists():
            time.sleep(0.05)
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
