"""reference-flow on the cuda back end against torch's. A subclass gives `device`."""

import numpy as np
import pytest
import torch
from vla_policies.reference_flow.family import load

from vla_runtime.backends.cuda.device import device_for
from vla_runtime.bench.device_counts import CountingDevice
from vla_runtime.contracts import ChunkRequest, Observation
from vla_runtime.engine.policy import PolicyRunner

TASKS = ("put the red block in the left bin", "blue right")


def requests_for(policy, count):
    config = policy.config
    random = np.random.default_rng(0)
    requests = []
    for robot in range(count):
        images = {name: random.integers(0, 256, (*shape, 3), np.uint8) for name, shape in config.cameras.items()}
        state = np.array(config.state_mean) + 0.3 * np.array(config.state_std) * random.standard_normal()
        observation = Observation(images=images, state=state, task=TASKS[robot % 2])
        prefix = np.tile(config.pose(state), (robot % 5, 1))
        requests.append(ChunkRequest(request_id=0, episode=robot, tick=0, observation=observation, prefix=prefix))
    return requests


def served(runner, requests):
    """The chunks after their prefixes, end to end, in normalised units."""
    sessions = [runner.open_session(TASKS[0]) for _ in requests]
    for session, request in zip(sessions, requests, strict=True):
        runner.submit(session, request)
    pieces = {}
    while runner.busy:
        pieces |= dict(runner.step())
    assert [piece.fault for piece in pieces.values()] == [None] * len(requests)
    return np.concatenate([pieces[session].actions for session in sessions]) / runner.policy.config.action_scale


class FlowChecks:
    batches = (2,)
    depths = (0,)

    def test_chunks_equal_torchs_and_plain_steps_take_one_wait(self, device, monkeypatch, caplog):
        counter = CountingDevice(device, device_for(device))
        monkeypatch.setattr("vla_runtime.backends.cuda.backend.device_for", lambda _: counter)
        placement = {"device": str(device), "dtype": torch.float32, "tolerance": 1e-9}
        ours, plain = (load(engine_backend=backend, **placement) for backend in ("cuda", "torch"))
        assert "slower" not in caplog.text
        for count in self.batches:
            requests = requests_for(plain, count)
            expected = served(PolicyRunner(plain, "off", clock=lambda: 0), requests)
            for depth in self.depths:
                runner = PolicyRunner(ours, depth, clock=lambda: 0)
                assert runner.backend == "cuda"
                chunks = []
                counts = counter.count(lambda: chunks.append(served(runner, requests)))  # noqa: B023
                # cuDNN rounds the float32 inputs of the locator's convolutions.
                assert chunks[0] == pytest.approx(expected, abs=1e-4 if device.type == "cpu" else 2e-2)
                assert counts["recordings"] == 0
                assert depth or counts["waits"] == 1
