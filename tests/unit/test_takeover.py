"""A person takes the arm and gives it back, on virtual time."""

import threading
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from flights import Arm, ArmFlight
from processes import eventually
from toys import Rail

from vla_runtime import DriverError, EngineError, InputError
from vla_runtime.common.clock import SECOND_NS, VirtualClock
from vla_runtime.common.events import EventLog
from vla_runtime.contracts import Axis, RobotSpec
from vla_runtime.control.gate import Gate
from vla_runtime.control.goals import Answer, GoalOptions
from vla_runtime.control.pursuit import Pursuit
from vla_runtime.control.safety import Limits
from vla_runtime.robot.episodes import MARKING_S, Episodes
from vla_runtime.robot.leader import Leader, LeaderFault, make_leader
from vla_runtime.robot.pauses import Pause
from vla_runtime.robot.takeover import Coupling, TakeOver

MAX_STEP = Arm.spec.axes[0].max_step


class Hand:
    """Has the members of a LeRobot teleoperator. `action` is what it gives or raises."""

    is_connected = False
    is_calibrated = True

    def __init__(self, **action):
        self.action = action
        self.action_features = dict.fromkeys(action, float)

    def connect(self, calibrate=True):
        assert not calibrate
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def get_action(self):
        if isinstance(self.action, Exception):
            raise self.action
        return self.action


class LedFlight(ArmFlight):
    """The leader is read before each tick, unless it hangs."""

    def __init__(self, leader_at=0.0, **options):
        super().__init__(**options)
        self.hand = Hand(joint=leader_at)
        self.hangs = False
        self.frames = []
        self.pilot.leader = Leader(self.hand, Arm.spec, self.clock)
        self.pilot.controller.pacing = replace(self.pilot.controller.pacing, recording=True)

    def run(self, ticks):
        sent = []
        for _ in range(ticks):
            if not self.hangs:
                self.pilot.leader.read()
            sent += super().run(1)
            self.frames.append(self.pilot.frame)
        return sent

    def lead(self, poses):
        sent = []
        for pose in poses:
            self.hand.action = {"joint": pose}
            sent += self.run(1)
        return sent

    def take_over(self):
        """The policy drives first. Gives the pose at which the person gets the arm."""
        self.run(30)
        pose = self.arm.sent[-1]
        self.pilot.hand_over()
        assert self.run(10) == [pose] * 10
        return pose

    def events(self):
        return [event["event"] for event in self.pilot.events.recent]


@pytest.mark.parametrize("leader_at", [-85.0, 5.0, 85.0, 400.0])
def test_the_arm_stays_where_it_is_while_the_leader_rests_or_trembles(leader_at):
    flight = LedFlight(leader_at)
    pose = flight.take_over()
    assert flight.lead(leader_at + np.tile([0.1, -0.1], 150)) == pytest.approx([pose] * 300, abs=0.21)
    status = flight.pilot.status()
    assert (status["state"], status["teleoperated_ticks"], status["starved_ticks"]) == ("teleoperated", 310, 0)


def test_the_arm_goes_the_way_of_the_hand_and_comes_to_match_the_leader():
    flight = LedFlight(-20.0)
    pose = flight.take_over()
    path = np.concatenate([np.arange(-20.0, 50), np.arange(50.0, -10, -1)])
    sent = flight.lead(path)
    gains = np.diff(sent) / np.diff(path)
    assert (sent[0], gains.min(), gains.max()) == pytest.approx((pose, 0.5, 1))
    assert sent[-60:] == path[-60:].tolist()


def test_an_offset_shrinks_with_new_travel_and_at_the_end_of_the_range():
    def follow(kind, arm, path):
        robot = replace(Arm.spec, axes=(Axis("joint", -90, 90, kind),))
        coupling = Coupling(robot, np.array([path[0]]), np.array([arm]))
        return [coupling.action(np.array([pose])).item() for pose in path]

    assert follow("position", 40, [0, 20, 0, -20, 60]) == [40, 50, 30, 0, 60]
    assert follow("position", 80, [-80, 0, -10]) == [80, 90, 80]
    assert follow("gripper", 40, [0, 20, 40, 0]) == [40, 40, 40, 0]


def test_the_person_has_the_policys_limits_and_tracking():
    flight = LedFlight(reach=20)
    pose = flight.take_over()
    sent = flight.lead([80.0] * 20)
    assert (np.diff([pose, *sent]).max(), max(sent), flight.frames[-1].tick.limited) == (MAX_STEP, 20, True)
    flight.arm.lies = iter([20.0] * 100)  # Something blocks the arm.
    sent = flight.lead([-20.0] * 60)
    assert 0 <= sent[-1] == sent[-40] < 20
    assert "does not follow" in flight.pilot.trouble


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (OSError("unplugged"), "cannot be read (OSError: unplugged)"),
        ({"joint": float("nan")}, "gives nan for joint"),
        ({"joint": "far"}, "cannot be read (ValueError"),
        ({"elbow": 1.0}, "gives no joint, but elbow"),
        (None, "cannot be read (TypeError"),
        ("hangs", "has not answered within 0.2 s"),
    ],
)
def test_a_leader_that_fails_holds_the_arm_and_is_taken_up_again_without_a_jump(action, cause):
    flight = LedFlight()
    pose = flight.take_over()
    flight.hangs = action == "hangs"
    flight.hand.action = action
    assert flight.run(30) == [pose] * 30
    assert (flight.pilot.state, flight.frames[-1].tick.intervention) == ("holding", False)
    assert cause in flight.notices[-1]
    flight.hangs = False
    assert flight.lead([70.0] * 10) == [pose] * 10
    assert flight.lead([69.0]) == [pytest.approx(pose - 0.5)]
    assert (flight.pilot.state, flight.pilot.status()["starved_ticks"]) == ("teleoperated", 0)


def test_a_leader_that_stays_out_pauses_the_robot():
    flight = LedFlight()
    flight.take_over()
    flight.hangs = True
    flight.run(170)
    assert "over 5 s" in flight.pilot.paused


def test_an_encoder_that_wraps_around_is_not_chased():
    flight = LedFlight(89.0)
    pose = flight.take_over()
    assert flight.lead([-89.0] * 20) == [pose] * 20
    assert any("leapt from 89 to -89" in notice for notice in flight.notices)


def test_a_velocity_passes_without_an_offset_and_stops_with_its_leader():
    clock = VirtualClock()
    robot = replace(Rail.spec, axes=(Axis("x", -90, 90), Axis("fan", -1, 1, "velocity")), state_names=("x",))
    hand = Hand(x=50.0, fan=0.5)
    leader = Leader(hand, robot, clock)
    take_over = TakeOver(leader, robot, Gate(Limits(robot, robot), np.zeros(1)), longest_gap_ticks=8)
    commands = []
    for tick, fan in enumerate([0.5, 1000.0, -0.25]):
        hand.action["fan"] = fan
        leader.read()
        commands.append(take_over.command(tick, 0).command.tolist())
    clock.sleep_until(SECOND_NS)
    commands.append(take_over.command(3, 0).command.tolist())
    assert commands == [[0, 0.5], [0, 0], [0, -0.25], [0, 0]]


@pytest.mark.parametrize("outage", ["gone", "gone for good", "other weights"])
def test_the_person_drives_on_whatever_becomes_of_the_engine(outage):
    def gone():
        raise EngineError("for good")

    flight = LedFlight()
    flight.take_over()
    if outage == "gone":
        flight.link.trouble = "It is gone."
    elif outage == "gone for good":
        flight.link.poll = gone
    else:
        flight.link.fingerprint = "second"
    assert flight.lead(np.linspace(0, 60, 300))[-1] == 60
    assert (flight.pilot.state, flight.pilot.trouble, flight.pilot.failure(False)) == ("teleoperated", None, None)
    flight.pilot.hand_over()
    assert flight.run(1) == [60]
    if outage == "gone for good":
        with pytest.raises(EngineError, match="for good"):
            flight.run(1)
    else:
        assert flight.run(30) == [60] * 30
        assert flight.pilot.state == {"gone": "holding", "other weights": "paused"}[outage]


@pytest.mark.parametrize("ticks", [0, 1, 5, 60])
def test_the_policy_plans_afresh_from_where_the_person_left_the_arm_in_the_same_episode(ticks):
    flight = LedFlight(delay_ticks=6)
    requests = []
    submit = flight.link.submit
    flight.link.submit = lambda request: requests.append(request) or submit(request)
    flight.run(30)
    while not requests or requests[-1].tick < len(flight.frames) - 1:
        flight.run(1)  # It stops with a request in flight.
    old = len(requests)
    flight.pilot.hand_over()
    flight.lead(-np.arange(ticks) / 2)
    assert len(requests) == old
    pose = flight.arm.sent[-1]
    flight.pilot.hand_over()
    since = len(flight.frames)
    sent = flight.run(30)
    fresh = requests[old]
    assert (fresh.observation.state.item(), fresh.episode > requests[old - 1].episode) == (pose, True)
    assert min({frame.tick.request_id for frame in flight.frames[since:]} - {None}) >= fresh.request_id
    assert sent[:6] == [pose] * 6
    assert sent[-1] > pose
    frames = flight.frames[20:]
    assert len({frame.episode for frame in frames}) == 1
    assert [frame.number for frame in frames if frame.tick.intervention] == list(range(since - ticks, since))
    assert [event for event in flight.events() if event in ("takeover", "handback")] == ["takeover", "handback"]


def test_a_pause_stops_the_person_and_no_remote_order_gives_the_arm_to_the_policy():
    flight = LedFlight()
    pilot = flight.pilot
    pose = flight.take_over()
    asked = len(flight.policy.tasks)
    pilot.between_ticks(lambda: pilot.resume_for_operator("ops"))
    pilot.between_ticks(lambda: pilot.retask_for_operator("stack", "ops"))
    assert (flight.run(20), pilot.state) == ([pose] * 20, "teleoperated")
    pilot.between_ticks(lambda: pilot.pause_now(Pause.OPERATOR, "ops"))
    assert (flight.lead(np.arange(60.0)), pilot.state) == ([pose] * 60, "paused")
    pilot.between_ticks(lambda: pilot.resume_for_operator("ops"))
    assert (flight.run(20), pilot.state) == ([pose] * 20, "teleoperated")
    assert flight.lead([58.0]) == [pytest.approx(pose - 0.5)]
    assert len(flight.policy.tasks) == asked
    pilot.hand_over()
    flight.run(10)
    assert set(flight.policy.tasks[asked:]) == {"stack"}


def test_handing_over_never_lifts_a_pause():
    flight = LedFlight()
    pose = flight.run(30)[-1]
    flight.pilot.pause()
    for _ in range(2):
        flight.pilot.hand_over()
        assert (flight.lead(np.arange(20.0)), flight.pilot.state) == ([pose] * 20, "paused")


def test_homing_takes_the_arm_from_the_person():
    flight = LedFlight()
    flight.take_over()
    flight.pilot.go_home()
    while flight.pilot.is_homing:
        flight.lead([50.0])
    assert (flight.arm.sent[-1], flight.events()[-1]) == (0, "handback")


def test_without_a_leader_the_key_only_says_so():
    flight = ArmFlight()
    flight.run(30)
    flight.pilot.hand_over()
    assert np.diff(flight.run(10)).min() > 0
    assert "--teleop" in flight.notices[-1]


@pytest.mark.parametrize("seed", range(12))
def test_no_mixture_of_hand_overs_and_faults_exceeds_a_limit_or_moves_the_arm_by_itself(seed):
    random = np.random.default_rng(seed)
    flight = LedFlight(reach=70, speed=random.uniform(-1, 1), delay_ticks=int(random.integers(8)))
    pilot = flight.pilot
    flight.run(10)
    pose = 0.0
    driven = 0
    for _ in range(70):
        pose = random.choice([pose, random.uniform(-180, 180)])
        flight.hangs = random.random() < 0.1
        flight.link.trouble = "It is gone." if random.random() < 0.1 else None
        if random.random() < 0.1:
            flight.clock.sleep_until(flight.clock.now_ns() + int(random.uniform(0, 0.6) * SECOND_NS))
        orders = [pilot.hand_over, pilot.toggle, pilot.resume, pilot.stop_and_go, lambda: pilot.follow("go", Future())]
        random.choice(orders, p=[0.55, 0.1, 0.25, 0.02, 0.08])()
        for _ in range(random.integers(1, 12)):
            pose += random.normal(0, 3)
            was_driving = flight.frames[-1] is not None and flight.frames[-1].tick.intervention
            before = flight.arm.sent[-1]
            sent = flight.lead([pose if random.random() < 0.95 else np.nan])
            if flight.frames[-1] is not None and flight.frames[-1].tick.intervention:
                driven += 1
                assert was_driving or sent == [pytest.approx(before)]
    assert driven > 20
    assert np.abs(np.diff(flight.arm.sent)).max() <= MAX_STEP + 1e-9
    assert np.abs(flight.arm.sent).max() <= 70


def test_a_leader_may_leave_out_wheels_and_their_robots_prefix():
    axes = (Axis("x.vel", -1, 1, "velocity"), Axis("arm_elbow.pos", -90, 90))
    robot = RobotSpec(rate_hz=30, axes=axes, state_names=("arm_elbow.pos",), cameras={})
    leader = Leader(Hand(**{"elbow.pos": 7.0}), robot, VirtualClock())
    leader.read()
    assert leader.pose().tolist() == [0, 7]


@pytest.mark.parametrize(
    ("teleop", "cause"),
    [
        (Hand(elbow=0.0), "It gives elbow, and the robot takes joint"),
        (Hand(joint=0.0, elbow=0.0), "It gives joint, elbow, and"),
        (Hand(), "It gives nothing"),
        (object(), "not a LeRobot teleoperator. It lacks action_features"),
    ],
)
def test_a_teleoperator_that_does_not_fit_is_refused(teleop, cause):
    with pytest.raises(InputError, match=cause):
        make_leader(teleop, {}, Arm(0, 0), Arm.spec)


def test_a_leader_without_a_first_pose_is_refused_and_disconnected():
    hand = Hand(joint=float("inf"))
    with pytest.raises(DriverError, match="gives inf"), Leader(hand, Arm.spec, VirtualClock()).connected():
        pytest.fail("It was taken.")
    assert not hand.is_connected


def test_a_leader_that_never_returns_holds_up_neither_a_tick_nor_the_end(monkeypatch):
    monkeypatch.setattr("vla_runtime.robot.leader.CLOSING_S", 0.01)
    clock = VirtualClock()
    hand = Hand(joint=1.0)
    leader = Leader(hand, Arm.spec, clock)
    entered = threading.Event()
    released = threading.Event()
    with leader.connected():
        hand.action = {"joint": 2.0}
        eventually(lambda: leader.pose() == 2)
        hand.get_action = hand.disconnect = lambda: entered.set() or released.wait()
        entered.wait()
        clock.sleep_until(SECOND_NS)
        with pytest.raises(LeaderFault, match="has not answered"):
            leader.pose()
    released.set()


class Tape:
    """Stands for a recorder, and keeps each episode's length and what became of it."""

    has_dataset = True

    def __init__(self):
        self.episode_ticks = 0
        self.ended = []

    def add(self, frame):
        self.episode_ticks += 1

    def end_episode(self, outcome=None, is_dropped=False):
        if self.episode_ticks:
            self.ended.append((self.episode_ticks, "dropped" if is_dropped else outcome))
        self.episode_ticks = 0

    def interrupt(self):
        pass


@pytest.mark.parametrize(
    ("is_attended", "script", "ended", "told"),
    [
        (True, "run success run", [(30, "success"), (30, None)], "marked a success"),
        (True, "run pause dropped pause", [(30, "dropped")], "30 frames is dropped"),
        (True, "run pause failure", [(30, "failure")], "marked a failure"),
        (True, "run success tick dropped run", [(30, "success"), (31, None)], "ignored"),
        (True, "run " + "pause " * MARKING_S + "tick-paused dropped", [(30, None)], "no episode to mark"),
        (False, "run tick-paused dropped", [(30, None)], "no episode to mark"),
    ],
)
def test_a_mark_goes_to_the_episode_that_is_running_or_has_just_stopped(is_attended, script, ended, told):
    clock = VirtualClock()
    tape = Tape()
    notices = []
    episodes = Episodes(tape, clock, notices.append, EventLog(), is_attended)
    example = SimpleNamespace(is_idle=False)
    spans = {"run": (30, example), "tick": (1, example), "pause": (30, None), "tick-paused": (1, None)}
    for word in script.split():
        if word not in spans:
            episodes.mark(word)
            continue
        ticks, frame = spans[word]
        for _ in range(ticks):
            clock.sleep_until(clock.now_ns() + SECOND_NS // 30)
            episodes.note_tick(frame, is_recorded=True)
    episodes.finish()
    assert tape.ended == ended
    assert told in notices[-1]


def test_a_person_who_steps_in_for_the_planner_is_recorded_and_outlives_its_answer():
    flight = LedFlight()
    answers = []  # There is one for each question.
    planner = SimpleNamespace(ask=lambda *_: answers.append(None), answer=lambda: answers[-1])
    flight.pilot.pursue(Pursuit("tidy", GoalOptions(), planner, flight.clock, 30))
    flight.run(10)
    flight.pilot.hand_over()
    answers[0] = Answer(verdict="task", task="wipe")
    flight.lead(np.linspace(0, 10, 30))
    assert {(frame.observation.task, frame.is_idle) for frame in flight.frames[10:]} == {("tidy", False)}
    flight.pilot.hand_over()
    flight.run(20)
    assert (flight.policy.tasks, len(answers), flight.frames[-1].is_idle) == ([], 2, True)
