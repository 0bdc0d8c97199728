"""Gaps, pauses and lost messages, on virtual time."""

from dataclasses import replace

import numpy as np
import pytest
from flights import Flight

from vla_runtime import EngineError
from vla_runtime.common.clock import SECOND_NS
from vla_runtime.control.link import Arrival


@pytest.mark.parametrize(("outage_ticks", "resumes"), [(150, True), (170, False)])
def test_after_a_gap_of_over_5_s_only_a_confirmation_resumes(outage_ticks, resumes):
    flight = Flight()
    flight.run(20)
    flight.link.trouble = "It is gone."
    assert flight.run(outage_ticks) == [True] * 12 + [False] * (outage_ticks - 12)
    flight.link.trouble = None
    assert any(flight.run(60)) == resumes
    flight.pilot.resume()
    assert flight.run(12)[4:] == [True] * 8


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
    flight.run(22)
    # The first chunk would leap, so it is asked for again with no holds in its prefix.
    assert np.diff([x for x, _ in flight.rail.sent[-23:]])[:14].tolist() == [0, 0, 0, 0, *range(1, 9), 8, 8]
    assert [fan for _, fan in flight.rail.sent[-18:-14]] == [0.125, 0.25, 0.375, 0.5]
    assert flight.policy.prefixes[230] == flight.rail.sent[230:232]
    assert flight.pilot.status()["starved_ticks"] == 4


def test_a_long_delay_is_pointed_out_once_and_the_robot_never_goes_back():
    flight = Flight(delay_ticks=11)
    flight.link.busy_ns = None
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


def test_a_hold_goes_out_before_a_final_error_is_raised():
    flight = Flight()
    flight.run(10)

    def gone():
        raise EngineError("for good")

    flight.link.poll = gone
    assert flight.run(1) == [False]
    with pytest.raises(EngineError, match="for good"):
        flight.run(1)
