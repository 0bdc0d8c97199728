"""A policy whose actions say what they were made for, and a robot that records what it is sent."""

import ctypes
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from processes import eventually

from vla_runtime import PolicyClient, run_robot
from vla_runtime.contracts import Axis, Observation, PolicySpec, RobotSpec

SPEC = RobotSpec(
    rate_hz=30,
    axes=(Axis("arm", -1, 1), *(Axis(name, -1e9, 1e9, "velocity") for name in ("meant_for", "task", "pixel"))),
    state_names=("arm", "clock", "spoil"),
    cameras={"top": (24, 32)},
)
STEPS, NAN = 16, 1


def clock():
    return time.monotonic() % 10**4 + 1


class Stamper:
    """Each step holds the time that it is meant for, the task's length, and a pixel of the image."""

    spec = PolicySpec(
        rate_hz=30,
        action_names=tuple(axis.name for axis in SPEC.axes),
        state_names=SPEC.state_names,
        cameras=SPEC.cameras,
        chunk_steps=STEPS,
    )

    def __init__(self, goal=0.9):
        self.goal = goal

    def check_task(self, task):
        if task == "fly":
            raise ValueError("This policy cannot fly.")

    def predict(self, observation, prefix):
        _, now, spoil = observation.state
        arm, pixel = np.nan if spoil == NAN else self.goal, next(iter(observation.images.values()))[0, 0, 0]
        return np.array([[arm, now + step / 30, len(observation.task), pixel] for step in range(STEPS)])


class Sluggish(Stamper):
    def predict(self, observation, prefix):
        time.sleep(0.1)
        return super().predict(observation, prefix)


class Historian(Stamper):
    """In place of the task's length: whether its three readings are in order. The pixel is the oldest one's."""

    spec = replace(Stamper.spec, rate_hz=0, history_ticks=2, cameras={"past": SPEC.cameras["top"]})

    def new_memory(self):
        return None

    def predict_batch(self, requests, memories):
        chunks = [self.predict(request.observation, request.prefix) for request in requests]
        for chunk, request in zip(chunks, requests, strict=True):
            older, newer = request.history
            chunk[:, 2] = older.state[1] < newer.state[1] < request.observation.state[1]
            chunk[:, 3] = older.images["past"][0, 0, 0]
        return chunks


def garbled():
    """The reference policy, but its tokens do not decode while the task says please."""
    from vla_policies.reference.policy import load

    policy = load()
    prompt, decode = policy.prompt, policy.codec.decode

    def spoiling(observation):
        policy.codec.decode = lambda tokens: decode(
            [token + 10**4 * ("please" in observation.task) for token in tokens]
        )
        return prompt(observation)

    policy.prompt = spoiling
    return policy


class Probe:
    spec = SPEC

    def __init__(self, log=None):
        self.sent, self.calls, self.spoil, self.log = [], [], 0, log and Path(log)
        self.on_observe = self.on_send = lambda: None
        self.arm = -0.5

    def connect(self):
        self._note("connect")

    def observe(self):
        now = clock()
        self.on_observe()
        return Observation(
            images={"top": np.full((24, 32, 3), 200, np.uint8)}, state=np.array([self.arm, now, self.spoil])
        )

    def send_action(self, action):
        self.on_send()
        self.arm = action[0]
        self.sent.append((clock(), *action.tolist()))
        if self.log:
            self._note(action.tolist())

    def disconnect(self, release):
        self._note("release" if release else "keep holding")

    def _note(self, event):
        self.calls.append(event)
        if self.log:
            with self.log.open("a") as file:
                print(json.dumps(event), file=file)

    def moves(self, since=0):
        return [row for row in self.sent[since:] if row[2]]

    def runs(self):
        """Waits for some more actions."""
        since = len(self.sent)
        eventually(lambda: len(self.moves(since)) >= 5)

    def holds(self, at_most=STEPS + 2):
        """Waits for a run of holds, and checks how many actions came before it."""
        since = len(self.sent)
        eventually(lambda: len(self.sent) > since + 12 and not self.moves(-12))
        assert len(self.moves(since)) <= at_most
        assert len({row[1] for row in self.sent[-12:]}) == 1

    def check_history(self):
        """No action was a chunk's length away from its time."""
        assert all(abs(at - meant_for) < STEPS / 30 for at, _, meant_for, *_ in self.moves())
        assert np.isfinite(self.sent).all()


class Failing(Probe):
    """It goes wrong in the way that is named, from its tenth command if it hangs."""

    def __init__(self, log, way):
        super().__init__(log)
        self.way = way
        self.spoil = NAN if way == "bad chunks" else 0

    def send_action(self, action):
        if self.way == "refuses":
            raise OSError("unplugged")
        if self.way == "sleeps" and len(self.sent) >= 10:
            time.sleep(600)
        if self.way == "deadlocks" and len(self.sent) >= 10:
            # No signal gets a thread out of this.
            mutex = ctypes.create_string_buffer(128)
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(mutex)
        super().send_action(action)


@contextmanager
def own_loop(server, task="go", **options):
    """A probe that a `PolicyClient` drives from another thread."""
    probe, done = Probe(), threading.Event()
    probe.notices = []
    with PolicyClient(server, SPEC, task, on_notice=probe.notices.append, **options) as probe.client:

        def loop():
            for _ in probe.client.ticks():
                if done.is_set():
                    return
                seen = probe.observe()
                probe.send_action(probe.client.act(seen.state, seen.images))

        (thread := threading.Thread(target=loop, daemon=True)).start()
        try:
            probe.runs()
            yield probe
        finally:
            done.set()
            thread.join(60)
    probe.check_history()


@contextmanager
def driven(server, **options):
    """A probe that `run_robot` drives from another thread."""
    probe = Probe()
    thread = threading.Thread(
        target=run_robot, kwargs={"server": server, "robot": probe, "task": "go"} | options, daemon=True
    )
    thread.start()

    def interrupt():
        raise KeyboardInterrupt

    try:
        probe.runs()
        yield probe
    finally:
        probe.on_observe = interrupt
        thread.join(60)
    assert (probe.sent[-1][2:], probe.calls) == ((0, 0, 0), ["connect", "keep holding"])
    probe.check_history()
