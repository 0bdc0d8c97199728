"""The gate's promises, one fault at a time. The arm's range is -90 to 90, and its max_step is 2."""

from contextlib import suppress
from itertools import cycle, repeat

import numpy as np
import pytest
from flights import ArmFlight, Flight

from vla_runtime.contracts import Axis, RobotSpec
from vla_runtime.control.gate import Gate
from vla_runtime.control.safety import Limits
from vla_runtime.control.tracking import Tracker, Unsettled

UNPLUGGED = OSError("unplugged")
BOTH_LOOPS = pytest.mark.parametrize("own_loop", [False, True])


def largest_step(commands):
    return np.abs(np.diff(commands)).max()


def fail(*_):
    raise UNPLUGGED


@BOTH_LOOPS
@pytest.mark.parametrize("pattern", [[UNPLUGGED, None], [np.nan, None], [UNPLUGGED, *[None] * 10]])
def test_a_sagging_arm_that_is_paused_stays_whatever_its_sensors_do(pattern, own_loop):
    flight = ArmFlight(sag=1, reach=35, own_loop=own_loop)
    last = flight.run(20)[-1]
    flight.pilot.pause()
    flight.arm.lies = cycle(pattern)
    assert set(flight.run(750)) == {last}


@BOTH_LOOPS
@pytest.mark.parametrize("sag", [4, 6.5])
def test_a_sag_of_nearly_max_error_is_followed_once_at_most(sag, own_loop):
    flight = ArmFlight(sag=sag, reach=35, speed=sag + 1, own_loop=own_loop)
    last = flight.run(22)[-1]
    flight.pilot.pause()
    flight.arm.lies = cycle([*[None] * 10, UNPLUGGED])
    assert min(flight.run(750)) >= last - sag


@BOTH_LOOPS
def test_pausing_again_and_again_does_not_lower_a_sagging_arm(own_loop):
    flight = ArmFlight(sag=1, own_loop=own_loop)
    last = flight.run(20)[-1]
    for _ in range(40):
        flight.pilot.pause()
        flight.run(10)
        flight.pilot.resume()
        flight.run(1)
    assert flight.arm.sent[-1] == last


@BOTH_LOOPS
@pytest.mark.parametrize("lies", [[250], [250] * 40, [80], [80, 80], [80, -80] * 20, [np.inf], [1e30]])
def test_an_unconfirmed_reading_never_becomes_a_command(lies, own_loop):
    flight = ArmFlight(own_loop=own_loop)
    flight.run(20)
    flight.arm.lies = iter([UNPLUGGED, *lies])
    flight.run(120)
    assert largest_step(flight.arm.sent) <= 2
    assert max(flight.arm.sent) < 40
    assert flight.notices[-1] == "Running again."


@pytest.mark.parametrize("lies", [[70, -70], [250] * 20])
def test_a_wrong_first_reading_is_not_sent(lies):
    flight = ArmFlight(pose=10)
    flight.arm.lies = iter(lies)
    assert flight.run(40)[0] == 10


@BOTH_LOOPS
def test_an_arm_found_outside_its_range_comes_back_at_the_step_limit(own_loop):
    flight = ArmFlight(pose=60, reach=35, own_loop=own_loop)
    sent = flight.run(60)
    assert largest_step([60, *sent]) <= 2
    assert (np.diff(sent) <= 0).all()
    assert sent[-1] == 35


def test_an_arm_that_fell_while_its_motors_were_out_is_taken_up_where_it_lies():
    flight = ArmFlight()
    flight.run(20)
    flight.arm.send_action = fail
    flight.run(20)
    flight.arm.pose = -60.0
    del flight.arm.send_action
    sent = flight.run(40)
    assert sent[0] == -60
    assert largest_step(sent) <= 2
    assert sent[-1] > -60


@pytest.mark.parametrize("is_rolling", [False, True])
def test_after_a_failed_send_only_a_rolling_robot_is_sent_holds_without_a_reading(is_rolling):
    axes = Axis("arm", -1, 1), Axis("wheel", -1, 1, "velocity")
    gate = Gate(Limits(RobotSpec(rate_hz=30, axes=axes, state_names=("arm",), cameras={})), np.array([0.5]))
    gate.sent(np.array([0.5, float(is_rolling)]), was_taken=True)
    gate.sent(np.array([0.6, 1.0]), was_taken=False)
    assert gate.standstill().tolist() == [0.5, 0] if is_rolling else gate.standstill() is None


def test_a_gripper_keeps_its_grasp_when_the_arm_is_measured_anew():
    axes = Axis("arm", -1, 1, max_step=0.01), Axis("grip", 0, 1, "gripper"), Axis("wheel", -1, 1, "velocity")
    limits = Limits(RobotSpec(rate_hz=30, axes=axes, state_names=("arm", "grip"), cameras={}))
    tracker = Tracker(limits, 30, np.array([0.9, 0.1]), can_withhold=False)
    gate = Gate(limits, np.array([0.9, 0.1]), tracker)
    tracker.lose_track()
    for tick in range(2):
        with pytest.raises(Unsettled):
            gate.read(np.array([0.3, 0.4]), tick)
    gate.read(np.array([0.3, 0.4]), 2)
    assert gate.last.tolist() == [0.3, 0.1, 0]


@pytest.mark.parametrize(("reading", "command"), [(40, 0), (20, 0), (90, 90)])
def test_a_gripper_is_followed_only_if_it_has_left_what_it_grasped(reading, command):
    axes = (Axis("grip", 0, 100, "gripper", max_step=5),)
    limits = Limits(RobotSpec(rate_hz=30, axes=axes, state_names=("grip",), cameras={}))
    tracker = Tracker(limits, 30, np.array([40.0]), can_withhold=False)
    tracker.lose_track()
    tracker.trust_next_reading()
    restart = tracker.read(np.array([reading]), np.zeros(1), 0)
    assert (0 if restart is None else restart[0]) == command


def test_a_fast_robot_with_a_noisy_encoder_starts():
    axes = (Axis("joint", -90, 90, max_step=0.9),)
    limits = Limits(RobotSpec(rate_hz=200, axes=axes, state_names=("joint",), cameras={}))
    tracker = Tracker(limits, 200, np.zeros(1), can_withhold=True)
    for tick, reading in enumerate(np.random.default_rng(0).normal(size=(400, 1))):
        with suppress(Unsettled):
            tracker.read(reading, np.zeros(1), tick)
    assert tracker.has_begun


def test_a_robot_with_slow_cameras_still_moves():
    flight = ArmFlight()
    observe = flight.arm.observe
    flight.arm.observe = lambda: flight.clock.sleep_until(flight.clock.now_ns() + 350_000_000) or observe()
    flight.run(100)
    assert flight.arm.pose > 5
    assert largest_step(flight.arm.sent) <= 2


@pytest.mark.parametrize("lie", [UNPLUGGED, np.nan, 250])
def test_homing_stops_when_the_sensors_die(lie):
    flight = ArmFlight()
    last = flight.run(100)[-1]
    flight.pilot.go_home()
    flight.arm.lies = repeat(lie)
    assert set(flight.run(50)) == {last}
    assert not flight.pilot.is_homing
    assert flight.pilot.robot_fault


def test_homing_goes_back_at_a_quarter_of_the_step_limit():
    flight = ArmFlight(pose=5)
    flight.run(100)
    flight.pilot.go_home()
    while flight.pilot.is_homing:
        flight.run(1)
    assert (flight.arm.pose, largest_step(flight.arm.sent[90:])) == (5, 0.5)


@BOTH_LOOPS
@pytest.mark.parametrize("wild", [5000, -5000, 200])
def test_no_step_of_a_wild_chunk_is_played(wild, own_loop):
    flight = ArmFlight(own_loop=own_loop)
    flight.policy.change = lambda chunk: np.where(np.arange(30)[:, None] < 3, chunk, wild)
    assert set(flight.run(60)) == {0}
    assert f"sends joint to {wild}, far outside its range of -90 to 90" in flight.notices[0]


@pytest.mark.parametrize(("reach", "action"), [(90, 95), (35, 90)])
def test_a_slight_overshoot_and_a_target_beyond_a_fence_are_clipped(reach, action):
    flight = ArmFlight(reach=reach)
    flight.policy.change = lambda chunk: np.full_like(chunk, action)
    assert (flight.run(90)[-1], flight.notices) == (reach, [])


@BOTH_LOOPS
def test_a_late_first_chunk_is_not_joined_far_along(own_loop):
    flight = ArmFlight(speed=2, delay_ticks=21, own_loop=own_loop)
    while not flight.policy.tasks:
        flight.run(1)
    flight.link.set_delay(2)
    moves = [command for command in flight.run(60) if command]
    assert moves[0] <= 2
    assert (np.diff(moves) >= 0).all()
    # It keeps up with the policy: chasing a far target, it would run at its step limit and then turn back.
    assert len(moves) > 30


def test_a_paused_client_follows_an_arm_that_is_moved_by_hand():
    flight = ArmFlight(own_loop=True)
    flight.run(20)
    flight.pilot.pause()
    flight.arm.pose = -50.0
    assert flight.run(5) == [-50] * 5
    flight.pilot.resume()
    assert largest_step([-50, *flight.run(20)]) <= 2


def test_a_paused_client_follows_a_hand_far_beyond_its_fence():
    flight = ArmFlight(reach=35, own_loop=True)
    flight.pilot.pause()
    flight.arm.lies = iter([*range(80), *[80] * 5])
    assert flight.run(85)[-1] == pytest.approx(80, abs=3.5)


def test_a_paused_client_does_not_trust_one_reading_outside_the_range():
    flight = ArmFlight(own_loop=True)
    last = flight.run(20)[-1]
    flight.pilot.pause()
    flight.arm.lies = iter([130])
    assert set(flight.run(10)) == {last}


@BOTH_LOOPS
def test_an_arm_whose_reading_freezes_is_held(own_loop):
    flight = ArmFlight(own_loop=own_loop)
    flight.run(20)
    frozen = flight.arm.pose
    flight.policy.change = lambda chunk: np.full_like(chunk, 80)
    flight.arm.lies = repeat(frozen)
    sent = flight.run(200)
    # It may go max_error, and then as far as it gets before the next reading.
    assert max(sent) <= frozen + 18 + 9 * 2
    assert len(set(sent[-150:])) == 1
    assert "does not follow" in flight.notices[0]


@BOTH_LOOPS
def test_another_policy_moves_nothing_until_the_operator_agrees(own_loop):
    flight = ArmFlight(own_loop=own_loop)
    last = flight.run(20)[-1]
    flight.link.fingerprint = "second"
    assert set(flight.run(60)) == {last}
    assert "other weights or options" in flight.notices[0]
    flight.pilot.resume()
    assert flight.run(20)[-1] > last


def test_a_task_that_is_refused_late_gives_way_to_the_old_one():
    flight = ArmFlight()
    flight.pilot.set_task("fly")
    flight.run(20)
    flight.link.verdict.set_result("It cannot fly.")
    flight.run(20)
    assert (flight.policy.tasks[0], flight.policy.tasks[-1], flight.pilot.task) == ("fly", "go", "go")
    assert "It cannot fly." in flight.notices[0]


def test_a_run_fails_if_nothing_was_played_or_it_ends_in_a_fault():
    flight = Flight()
    flight.link.trouble = "It is gone."
    flight.run(10)
    assert flight.pilot.failure(was_attended=True) == "No action was played. It is gone."
    flight.link.trouble = None
    flight.run(10)
    assert flight.pilot.failure(was_attended=False) is None
    flight.link.trouble = "It is gone."
    flight.run(10)
    assert flight.pilot.failure(was_attended=False) == "The run ended in a hold. It is gone."
    assert flight.pilot.failure(was_attended=True) is None
