"""Seeded schedules find no violation, and do find one as soon as a promise is taken out of the code."""

import numpy as np
import pytest

from vla_runtime.bench.faults.run import check
from vla_runtime.bench.faults.schedule import KINDS, draw
from vla_runtime.control.controller import Controller
from vla_runtime.control.gate import Gate
from vla_runtime.control.safety import Limits
from vla_runtime.control.tracking import Tracker
from vla_runtime.robot.pilot import Pilot
from vla_runtime.robot.watchdog import Watchdog

SEEDS = range(300)
# Each of these holds a rare meeting of faults.
RARE_SEEDS = [747, 1320, 1456, 3366, 3917, 4707, 5283, 6859, 7729]


def test_no_schedule_breaks_a_promise():
    assert {seed: found for seed in (*SEEDS, *RARE_SEEDS) if (found := check(seed).violations)} == {}


def test_the_schedules_hold_every_kind_of_fault():
    drawn = {fault.kind for seed in SEEDS for fault in draw(seed).faults}
    assert drawn == {kind for kinds in KINDS.values() for kind in kinds}


def without_range(limits, action, last, ease=1.0):
    return action.clip(last - limits._max_step, last + limits._max_step)


def without_step_limit(limits, action, last, ease=1.0):
    return action.clip(limits._low, limits._high)


def after_every_outage(tracker, *_):
    return tracker._limits.tracked & tracker.is_adrift


REMOVALS = [
    ("range", Limits, "command", without_range),
    ("step limit", Limits, "command", without_step_limit),
    ("drift", Tracker, "_moved_axes", after_every_outage),
    ("agreeing readings", Tracker, "_agrees", lambda *_: True),
    ("yank", Tracker, "_moved_axes", lambda _, pose, *others: np.zeros(len(pose), bool)),
    ("fresh reading", Pilot, "_stop", lambda _: None, Gate, "may_move", lambda gate, _: not gate.is_closed),
    ("fresh reading", Watchdog, "check", lambda _: None),
    ("believable reading", Tracker, "_check_following", lambda *_: None),
    ("whole chunk", Limits, "flaw", lambda *_: None),
    ("really played", Controller, "_leaps", lambda *_: False),
    ("policy", Pilot, "_check_policy", lambda _: None),
    ("pause", Pilot, "_pause", lambda *_: None),
    ("resumes", Tracker, "_agrees", lambda tracker, *_: not tracker.has_begun),
]
# The search for a broken promise begins at the seed that showed it last time, and goes on if that no longer does.
TELLING_SEEDS = {"agreeing readings": 15, "yank": 138, "believable reading": 24, "whole chunk": 16}
TELLING_SEEDS |= {"really played": 21, "resumes": 15}


@pytest.mark.parametrize("removal", REMOVALS, ids=[f"{removal[0]}, {removal[2]}" for removal in REMOVALS])
def test_the_checker_notices_a_promise_that_is_removed(removal, monkeypatch):
    promise, *patches = removal
    for first in range(0, len(patches), 3):
        monkeypatch.setattr(*patches[first : first + 3])
    first_seed = TELLING_SEEDS.get(promise, 0)
    assert any(promise in check(seed).violations for seed in (first_seed, *SEEDS))
