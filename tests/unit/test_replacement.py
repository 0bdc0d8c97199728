"""What a swap checks before the robots change over, and what it carries across."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import vla_policies.reference
from toys import Clockwork, Rail

from vla_runtime import InputError
from vla_runtime.common.compatibility import Layout
from vla_runtime.config import EngineOptions
from vla_runtime.contracts import ChunkRequest
from vla_runtime.engine.fleet import Fleet
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.engine.replacement import load_replacement, swap_options

CHECKPOINT = Path(vla_policies.reference.__file__).with_name("checkpoint")
ROBOT = Layout.of(Rail.spec)


def timed(chunk_s):
    runner = PolicyRunner(Clockwork())
    runner.meter.start_from(chunk_s)
    return runner


def test_consent_to_remote_code_does_not_pass_to_the_next_checkpoint(tmp_path):
    (tmp_path / "last").symlink_to(CHECKPOINT)
    options = EngineOptions(policy="old", draft="its-head", policy_options={"trust_remote_code": True, "seed": 3})
    assert swap_options(options, str(tmp_path / "last")) == EngineOptions(
        policy=str(CHECKPOINT.resolve()), policy_options={"seed": 3}
    )


def test_a_checkpoint_that_would_not_fit_in_memory_is_not_loaded(monkeypatch):
    monkeypatch.setattr("vla_runtime.models.budget.free_bytes", lambda _: 2**20)
    with pytest.raises(InputError, match="beside the old one, and cpu has"):
        load_replacement(EngineOptions(policy=str(CHECKPOINT), device="cpu"))


def test_a_policy_that_is_too_slow_for_the_robots_is_refused():
    fleet = Fleet({"p": timed(0.05)})
    for _ in range(4):
        served, _ = fleet.admit("p", ROBOT, "go")
    fleet.check_load(served, timed(0.055))
    with pytest.raises(InputError, match="the 4 robots would take 150% of the engine's time, where they now take 75%"):
        fleet.check_load(served, timed(0.1))


def test_a_request_that_overlaps_the_swap_continues_the_old_policys_chunk():
    fleet = Fleet({"p": timed(0.01)})
    served, session = fleet.admit("p", ROBOT, "go")
    first = ChunkRequest(request_id=0, episode=0, tick=0, observation=Rail().observe(), prefix=np.empty((0, 2)))
    served.runner.run(session, first)
    new = timed(0.01)
    fleet.replace(served, new, {session: (moved := new.session_like(session, "go", ROBOT))})
    (piece,) = new.run(moved, replace(first, request_id=1, tick=5, prefix_steps=10))
    assert (piece.first_step, [x for x, _ in new.policy.prefixes[0]]) == (10, list(range(5, 15)))
