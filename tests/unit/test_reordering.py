"""A robot may list a policy's joints in another order."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest

from vla_runtime import InputError
from vla_runtime.common.compatibility import Layout, check_robot
from vla_runtime.contracts import ChunkRequest, Observation, PolicySpec
from vla_runtime.engine.policy import PolicyRunner

POSE = {"pan": 10.0, "lift": 20.0, "grip": 30.0}
NAMES = tuple(POSE)


class Follower:
    spec = PolicySpec(rate_hz=30, action_names=NAMES, state_names=NAMES, cameras={}, chunk_steps=4, history_ticks=1)

    def check_task(self, task):
        pass

    def new_memory(self):
        return None

    def predict_batch(self, requests, memories):
        (self.request,) = requests
        return [np.tile(self.request.observation.state + 1, (4, 1))]


def layout(actions, state):
    return Layout(rate_hz=30, action_names=actions, state_names=state, cameras={})


@pytest.mark.parametrize("actions", list(permutations(NAMES)))
@pytest.mark.parametrize("state", [NAMES, ("lift", "grip", "pan")])
def test_each_value_reaches_the_joint_of_its_name(actions, state):
    runner = PolicyRunner(policy := Follower())
    session = runner.open_session("go", layout(actions, state))
    seen = Observation(state=np.array([POSE[name] for name in state]), task="go")
    prefix = np.array([[POSE[name] for name in actions]])
    request = ChunkRequest(request_id=0, episode=0, tick=1, observation=seen, prefix=prefix, history=(seen,))
    (chunk,) = runner.run(session, request)
    assert chunk.actions.tolist() == (prefix + 1).tolist() * 3
    given = policy.request
    assert [*given.observation.state, *given.history[0].state, *given.prefix[0]] == [10, 20, 30] * 3
    # A robot compares the welcome with its own names.
    assert (session.spec.action_names, session.spec.state_names) == (actions, state)


def test_no_order_is_guessed_for_a_state_without_names():
    with pytest.raises(InputError, match="does not fit"):
        check_robot(replace(Follower.spec, state_names=("",) * 3), layout(NAMES[::-1], NAMES[::-1]))
