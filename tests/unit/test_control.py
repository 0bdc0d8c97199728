"""The loop, on virtual time."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import Clockwork, Rail

from vla_runtime import EngineError, InputError
from vla_runtime.common.clock import VirtualClock, ticks_covering, ticks_to_ns
from vla_runtime.contracts import Axis, RobotSpec
from vla_runtime.control.controller import Pacing
from vla_runtime.control.link import Arrival
from vla_runtime.control.loop import ControlLoop
from vla_runtime.control.safety import Limits
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.rollout.episodes import play
from vla_runtime.rollout.report import summarise
from vla_runtime.rollout.virtual_link import VirtualLink


def run(delay_ticks, policy=None, link_type=VirtualLink, rail=None, **pacing):
    rail, clock, delay_ns = rail or Rail(), VirtualClock(), ticks_to_ns(delay_ticks, 30)
    link = link_type(PolicyRunner(policy or Clockwork()), "go", clock, delay_ns)
    (episode,) = play(rail, link, clock, Pacing(**{"expected_delay_ns": delay_ns} | pacing), [0])
    assert rail.sent[-1] == [rail.sent[-2][0], 0]  # the closing hold
    return rail.sent[:-1], episode.trace, summarise([episode])


def altering(change):
    """A link that passes each arrival through `change`, which returns a list of them."""

    class Altered(VirtualLink):
        def poll(self):
            return [changed for arrival in super().poll() for changed in change(arrival)]

    return Altered


@pytest.mark.parametrize("prefix", [True, False])
@pytest.mark.parametrize("delay", range(9))
def test_each_action_runs_at_its_own_tick_and_none_is_missing(delay, prefix):
    sent, trace, report = run(delay, prefix=prefix)
    assert sent == [[-3, 0]] * delay + [[tick, 0.5] for tick in range(delay, 120)]
    assert np.diff([request.tick for request in trace.requests]).max() <= 8
    assert report["starved_tick_rate"] == 0
    assert report["chunk_latency_ms"]["p50"] == pytest.approx(delay * 1000 / 30, abs=0.01)


@pytest.mark.parametrize(("delay", "share"), [(9, 2 / 9), (12, 2 / 3)])
def test_with_one_request_in_flight_a_chunk_under_twice_the_delay_starves_and_the_robot_holds(delay, share):
    class OneAtATime(VirtualLink):
        busy_ns = None

    sent, trace, report = run(delay, link_type=OneAtATime)
    assert report["starved_tick_rate"] == pytest.approx(share, abs=0.02)
    assert all(sent[i] == [sent[i - 1][0], 0] for i, t in enumerate(trace.ticks) if i and t.request_id is None)


@pytest.mark.parametrize("prefix", [True, False])
@pytest.mark.parametrize("delay", range(9, 15))
def test_beyond_half_a_chunk_requests_overlap_and_no_action_is_missing(delay, prefix):
    sent, _, report = run(delay, prefix=prefix)
    assert sent == [[-3, 0]] * delay + [[tick, 0.5] for tick in range(delay, 120)]
    assert report["starved_tick_rate"] == 0


def test_an_engine_too_slow_to_keep_the_robot_fed_is_sent_one_request_at_a_time():
    class Slow(VirtualLink):
        busy_ns = ticks_to_ns(5, 30)

    _, trace, _ = run(12, link_type=Slow)
    assert np.diff([request.tick for request in trace.requests]).min() == 12


@pytest.mark.parametrize("delay", [1, 6, 9, 12, 14])
def test_the_prefix_is_what_the_robot_then_does(delay):
    policy = Clockwork()
    sent, _, _ = run(delay, policy)
    whole = {tick: prefix for tick, prefix in policy.prefixes.items() if tick + delay <= 120}
    assert len(whole) > 5
    assert all(prefix == sent[tick : tick + delay] for tick, prefix in whole.items())


def test_the_loop_measures_a_delay_that_it_was_not_told():
    _, trace, report = run(5, expected_delay_ns=0)
    assert [request.prefix_steps for request in trace.requests[:3]] == [0, 5, 5]
    assert report["starved_ticks"] == 0


def test_stop_and_go_waits_and_then_plays_from_the_first_step():
    sent, trace, _ = run(3, execution="sync")
    assert [x for x, _ in sent[:16]] == [-3, -3, -3, *range(8), 7, 7, 7, 11, 12]
    assert not any(request.prefix_steps for request in trace.requests)


def test_first_steps_are_used_before_the_chunk_is_whole():
    class Streaming(VirtualLink):
        queue = ()

        def submit(self, request):
            (whole,), now_ns = self._runner.run(self.session, request), self._clock.now_ns()
            self.queue = [
                Arrival(replace(whole, actions=whole.actions[:6], final=False), now_ns + ticks_to_ns(2, 30)),
                Arrival(replace(whole, actions=whole.actions[6:], first_step=8), now_ns + ticks_to_ns(7, 30)),
            ]

        def poll(self):
            return [self.queue.pop(0)] if self.queue and self.queue[0].at_ns <= self._clock.now_ns() else []

    sent, _, report = run(2, link_type=Streaming)
    assert [x for x, _ in sent[2:]] == list(range(2, 120))
    assert report["first_step_latency_ms"]["p50"] < 70 < 230 < report["chunk_latency_ms"]["p50"]


def test_a_stale_chunk_is_counted_and_never_run():
    sent, _, report = run(17)
    assert sent == [[-3, 0]] * 120
    assert report["stale_chunks"] == report["chunks"] == 7
    assert report["starved_tick_rate"] == 1


def test_a_repeated_reply_and_one_to_an_earlier_request_are_ignored():
    def echo(arrival):
        old = replace(arrival.piece, request_id=arrival.piece.request_id - 1, actions=arrival.piece.actions + 9)
        return [arrival._replace(piece=old), arrival, arrival]

    assert run(4, link_type=altering(echo))[0] == run(4)[0]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda piece: replace(piece, fault="it does not decode"),
        lambda piece: replace(piece, actions=piece.actions * np.nan),
        lambda piece: replace(piece, actions=piece.actions[:, :1]),
        lambda piece: replace(piece, actions=piece.actions[:, 0]),
        lambda piece: replace(piece, actions=np.zeros((40, 2))),
        lambda piece: replace(piece, first_step=0),
    ],
)
def test_a_bad_chunk_holds_the_robot_until_a_good_one_comes(spoil):
    link = altering(lambda a: [a._replace(piece=spoil(a.piece)) if a.piece.request_id == 1 else a])
    sent, _, report = run(2, link_type=link)
    assert sent[9:13] == [[9, 0.5], [9, 0], [9, 0], [12, 0.5]]
    assert (report["faults"], report["starved_ticks"]) == (1, 2)


@pytest.mark.parametrize("chunk", [np.full((16, 2), np.nan), np.zeros((15, 2)), np.zeros(16), None, "stop"])
def test_a_broken_policy_never_moves_the_robot(chunk):
    policy = Clockwork()
    policy.predict = lambda *_: chunk
    sent, _, report = run(2, policy)
    assert sent == [[-3, 0]] * 120
    assert report["faults"] > 0


def test_the_robot_holds_at_once_when_the_engine_is_gone():
    def die(arrival):
        if arrival.piece.request_id == 1:
            raise EngineError("gone")
        return [arrival]

    rail = Rail()
    with pytest.raises(EngineError, match="gone"):
        run(2, link_type=altering(die), rail=rail)
    assert rail.sent[-2:] == [[9, 0.5], [9, 0]]


def test_ticks_missed_in_a_stall_are_holds_and_not_a_burst_of_old_actions():
    rail, clock = Rail(), VirtualClock()
    loop = ControlLoop(rail, VirtualLink(PolicyRunner(Clockwork()), "go", clock, 0), clock, Pacing(), 0, 0)
    for tick in range(40):
        if tick == 3:
            clock.sleep_until(ticks_to_ns(33, 30))
        loop.tick()
    assert rail.sent[2:35] == [[2, 0.5]] + [[2, 0]] * 30 + [[33, 0.5], [34, 0.5]]
    assert sum(tick.request_id is None for tick in loop.trace.ticks) == 30


def test_one_slow_reply_starves_the_robot_only_while_it_is_awaited():
    class OnceSlow(VirtualLink):
        def submit(self, request):
            self._delay_ns = ticks_to_ns(15 if request.request_id == 3 else 1, 30)
            super().submit(request)

    assert run(1, link_type=OnceSlow)[2]["starved_ticks"] == 7


AXES = (
    Axis("arm", -1, 1, max_step=0.1),
    Axis("grip", 0, 1, "gripper"),
    Axis("wheel", -2, 2, "velocity"),
    Axis("nudge", -1, 1, "delta"),
)
SPEC = RobotSpec(rate_hz=30, axes=AXES, state_names=("grip", "arm"), cameras={})


@given(st.lists(st.lists(st.floats(), min_size=4, max_size=4), min_size=1, max_size=20))
def test_no_action_gets_past_the_limits(actions):
    limits = Limits(SPEC)
    last = limits.at_rest(np.array([1.0, 0.5]))
    for action in map(np.array, actions):
        command = limits.command(action, last)
        assert all(axis.low <= value <= axis.high for axis, value in zip(AXES, command, strict=True))
        assert abs(command[0] - last[0]) <= 0.1 + 1e-12
        if not np.isfinite(action).all():
            assert command.tolist() == [last[0], last[1], 0, 0]
        last = command


def test_an_axis_that_starts_out_of_range_comes_back_gently():
    limits = Limits(SPEC)
    assert limits.command(np.zeros(4), limits.at_rest(np.array([0.0, 3.0])))[0] == pytest.approx(2.9)


def test_a_robot_that_cannot_be_held_is_refused():
    with pytest.raises(InputError, match="'arm'"):
        Limits(replace(SPEC, state_names=("grip",)))
    with pytest.raises(InputError, match="not finite"):
        Limits(SPEC).at_rest(np.array([0, np.nan]))


def test_ticks_are_counted_without_rounding_error():
    assert ticks_covering(140_000_000, 50) == 7
    assert ticks_covering(200_000_000, 30) == 6
    assert ticks_covering(200_000_001, 30) == 7
