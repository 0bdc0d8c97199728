"""Gaps, pauses and lost messages, on virtual time."""

from dataclasses import replace

import numpy as np
import pytest
from toys import Clockwork, Rail

from vla_runtime import EngineError
from vla_runtime.common.clock import SECOND_NS, VirtualClock, ticks_to_ns
from vla_runtime.contracts import Axis, RobotSpec
from vla_runtime.control.controller import Pacing
from vla_runtime.control.link import Arrival
from vla_runtime.control.safety import Limits
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.robot.pilot import Pilot
from vla_runtime.rollout.virtual_link import VirtualLink


class Flight:
    def __init__(self, delay_ticks=2, max_step=50, **pacing):
        self.rail, self.clock, self.notices, self.policy = Rail(), VirtualClock(), [], Clockwork()
        self.link = VirtualLink(PolicyRunner(self.policy), "go", self.clock, ticks_to_ns(delay_ticks, 30))
        spec = replace(Rail.spec, axes=(replace(Rail.spec.axes[0], max_step=max_step), Rail.spec.axes[1]))
        pacing = Pacing(**{"expected_delay_ns": ticks_to_ns(2, 30)} | pacing)
        self.pilot = Pilot(spec, self.link, self.clock, pacing, self.rail.observe(), notify=self.notices.append)

    def run(self, ticks):
        """Says for each tick whether the robot had an action."""
        for _ in range(ticks):
            self.rail.send_action(self.pilot.command(self.rail.observe))
        return [fan != 0 for _, fan in self.rail.sent[-ticks:]]


@pytest.mark.parametrize(("outage_ticks", "resumes"), [(150, True), (170, False)])
def test_after_a_gap_of_over_5_s_only_a_confirmation_resumes(outage_ticks, resumes):
    flight = Flight()
    flight.run(20)
    flight.link.trouble = "It is gone."
    assert flight.run(outage_ticks) == [True] * 12 + [False] * (outage_ticks - 12)
    flight.link.trouble = None
    assert any(flight.run(60)) == resumes
    flight.pilot.resume()
    assert flight.run(10)[2:] == [True] * 8


def test_a_stall_of_the_users_own_loop_is_a_gap_too():
    flight = Flight()
    flight.run(20)
    flight.clock.sleep_until(7 * SECOND_NS)
    flight.rail.sent.append([-200, 0])  # where it has fallen meanwhile
    assert not any(flight.run(30))
    assert {x for x, _ in flight.rail.sent[-30:]} == {-200}
    assert "over 5 s" in flight.notices[0]


def test_the_first_moves_after_a_gap_are_small_and_the_prefix_knows_it():
    flight = Flight(max_step=8)
    flight.run(20)
    flight.pilot.pause()
    assert not any(flight.run(200))
    flight.pilot.resume()
    flight.run(20)
    assert np.diff([x for x, _ in flight.rail.sent[-21:]])[:12].tolist() == [0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 8, 8]
    assert [fan for _, fan in flight.rail.sent[-18:-14]] == [0.125, 0.25, 0.375, 0.5]
    assert flight.policy.prefixes[228] == flight.rail.sent[228:230]
    assert flight.pilot.status()["starved_ticks"] == 2


def test_a_long_delay_is_pointed_out_once_and_the_robot_never_goes_back():
    flight = Flight(delay_ticks=11)
    assert 0.2 < np.mean(flight.run(300)) < 0.8
    assert (np.diff([x for x, _ in flight.rail.sent]) >= 0).all()
    assert len(flight.notices) == 1
    flight.pilot.stop_and_go()
    assert flight.run(38) == ([False] * 11 + [True] * 8) * 2


def test_a_lost_request_is_sent_again_after_a_second():
    flight = Flight()
    flight.run(8)
    submit, flight.link.submit = flight.link.submit, lambda _: None
    flight.run(1)
    flight.link.submit = submit
    assert flight.run(40).index(True, 8) == 32


def test_an_engine_slower_than_our_patience_is_heard_in_the_end():
    flight = Flight(delay_ticks=50, execution="sync")
    flight.pilot._confirm_after_s = 60
    assert any(flight.run(300))


@pytest.mark.parametrize(("order", "asked_again"), [([0, 0, 1, 0, 2, 1], False), ([0, 2], True)])
def test_a_repeated_piece_is_ignored_and_a_lost_one_is_made_up_for(order, asked_again):
    flight = Flight()
    poll = flight.link.poll

    def in_pieces():
        return [
            Arrival(replace(p, first_step=p.first_step + 5 * n, actions=p.actions[5 * n : 5 * n + 5], final=n == 2), at)
            for p, at in poll()
            for n in order
        ]

    flight.link.poll = in_pieces
    assert flight.run(60)[2:] == [True] * 58
    assert [x for x, _ in flight.rail.sent[2:]] == list(range(2, 60))
    assert (len(flight.policy.prefixes) > 8) == asked_again


def test_the_wait_in_stop_and_go_is_no_gap():
    flight = Flight(delay_ticks=180, execution="sync", expected_delay_ns=6 * SECOND_NS)
    assert sum(flight.run(400)) == 16


@pytest.mark.parametrize("rolling", [False, True])
def test_with_sensors_and_motors_out_only_a_rolling_robot_is_still_sent_holds(rolling):
    flight = Flight()
    flight.run(10 if rolling else 1)
    flight.pilot.sent(None)
    for number in range(30):
        command = flight.pilot.command(lambda: 1 / 0)
        flight.pilot.sent(OSError(number))
    assert (command is not None, len(flight.notices) <= 2) == (rolling, True)


def test_an_absurd_reading_is_never_held():
    flight = Flight()
    flight.run(10)
    flight.pilot.pause()
    flight.pilot.resume()
    assert flight.pilot.command(lambda: replace(flight.rail.observe(), state=np.array([9999.0, 0])))[0] == 9
    assert "far outside its range" in flight.pilot.trouble


def test_a_hold_goes_out_before_a_final_error_is_raised():
    flight = Flight()
    flight.run(10)

    def gone():
        raise EngineError("for good")

    flight.link.poll = gone
    assert flight.run(1) == [False]
    with pytest.raises(EngineError, match="for good"):
        flight.run(1)


def test_a_gripper_keeps_its_grasp_when_the_arm_is_measured_anew():
    axes = Axis("arm", -1, 1), Axis("grip", 0, 1, "gripper"), Axis("wheel", -1, 1, "velocity")
    limits = Limits(RobotSpec(rate_hz=30, axes=axes, state_names=("arm", "grip"), cameras={}))
    assert limits.at_rest(np.array([0.3, 0.4]), np.array([0.9, 0.1, 0.5])).tolist() == [0.3, 0.1, 0]
