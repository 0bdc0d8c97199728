"""A robot for a computer that has only the base install and openpi's client. As a script, it is a user's own loop."""

import json
import sys

import numpy as np

from vla_runtime import PolicyClient
from vla_runtime.contracts import Axis, Observation, RobotSpec

GREY = 200


class Wide:
    """It fits `probes.Stamper` but for its camera, which is larger and wider. That policy sends back a corner pixel."""

    spec = RobotSpec(
        rate_hz=30,
        axes=(Axis("arm", -1, 1), *(Axis(name, -1e9, 1e9, "velocity") for name in ("meant_for", "task", "pixel"))),
        state_names=("arm", "clock", "spoil"),
        cameras={"top": (48, 128)},
    )

    def __init__(self):
        self.arm = 0.0

    def observe(self):
        frame = np.full((48, 128, 3), GREY, np.uint8)
        frame[:, :16] = GREY // 2
        return Observation(images={"top": frame}, state=np.array([self.arm, 1, 0]))

    def send_action(self, action):
        self.arm = action[0]


def corner_pixel(server, **options):
    """What the policy saw at the top left of the frame."""
    robot = Wide()
    with PolicyClient(server, robot.spec, "go", **options) as client:
        for tick in client.ticks():
            seen = robot.observe()
            robot.send_action(action := client.act(seen.state, seen.images))
            assert tick < 1800, "No action came."
            if action[1]:
                return round(action[-1])


if __name__ == "__main__":
    print(json.dumps(corner_pixel(sys.argv[1], resize_cameras="crop", frames="jpeg")))
