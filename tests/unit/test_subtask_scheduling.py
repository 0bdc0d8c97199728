"""Which subtask a chunk acts on, and when the next is written. The policy is a toy, and time is its own."""

from types import SimpleNamespace

import numpy as np
import pytest

from vla_runtime.common.compatibility import Layout
from vla_runtime.contracts import ChunkRequest, Observation, PolicySpec
from vla_runtime.engine.engine import Engine
from vla_runtime.engine.fleet import Fleet
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.engine.replacement import Trial, warm_replacement
from vla_runtime.engine.warm_up import warm_up
from vla_runtime.errors import InputError

SIZES = {"rate_hz": 10, "action_names": ("a",), "state_names": ("a",), "cameras": {}}


class Speaker:
    """Its subtask names the task, the episode and the tick that it was written from. A chunk lasts 2 s."""

    spec = PolicySpec(**SIZES, chunk_steps=20)

    def __init__(self, waits=False, every_s=1.0, text_s=0.2, longest=100):
        self.now_ns = 0
        self.answers = []
        self.acted_on = []
        self.written = []
        self._text_s = text_s
        self._longest = longest
        self.subtask_writer = SimpleNamespace(
            waits=waits, every_s=every_s, write=self._write, check_subtask=self._check
        )
        self.runner = PolicyRunner(self, clock=lambda: self.now_ns)

    def check_task(self, task):
        if task == "fly":
            raise ValueError("It cannot fly.")

    def predict(self, observation, prefix):
        self.now_ns += 50_000_000
        self.acted_on.append(observation.task)
        return np.zeros((20, 1))

    def _write(self, request):
        self.now_ns += int(self._text_s * 1e9)
        self.written.append(f"{request.observation.task} {request.episode}.{request.tick}")
        answer = self.answers.pop(0) if self.answers else self.written[-1]
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _check(self, text):
        if len(text) > self._longest:
            raise ValueError("it is too long")

    def ask(self, session, *arguments, slack=True, **keywords):
        self.runner.submit(session, request(*arguments, **keywords))
        while not (pieces := self.runner.step()):
            pass
        while slack and self.runner.propose(self.now_ns) is not None:
            assert self.runner.step() == []
        return pieces[0][1]


def request(tick, task="tidy", episode=0, state=(0.0,), **changes):
    observation = Observation(state=np.array(state), task=task)
    return ChunkRequest(
        request_id=tick, episode=episode, tick=tick, observation=observation, prefix=np.empty((0, 1)), **changes
    )


def robot_of(speaker):
    return speaker.runner.open_session("tidy")


@pytest.mark.parametrize(("waits", "ticks"), [(False, [0, 0, 0, 10, 10, 20]), (True, [0, 0, 10, 10, 20, 20])])
def test_a_text_is_written_when_it_is_due_and_each_chunk_names_what_it_acted_on(waits, ticks):
    speaker = Speaker(waits)
    robot = robot_of(speaker)
    said = [speaker.ask(robot, tick).subtask for tick in range(0, 30, 5)]
    assert said == speaker.acted_on == [f"tidy 0.{tick}" for tick in ticks]
    assert len(speaker.written) == 3


@pytest.mark.parametrize(
    ("following", "expected"),
    [((14, "wipe"), "wipe 0.14"), ((14, "tidy", 1), "tidy 1.14"), ((2,), "tidy 0.2"), ((200,), "tidy 0.200")],
    ids=["task", "episode", "earlier", "long after"],
)
@pytest.mark.parametrize("slack", [False, True])
def test_no_subtask_outlives_its_task_its_episode_or_its_time(following, expected, slack):
    speaker = Speaker()
    robot = robot_of(speaker)
    speaker.ask(robot, 3)
    speaker.ask(robot, 13, slack=slack)
    assert speaker.ask(robot, *following).subtask == expected
    assert len(speaker.written) == 2 + slack


def test_robots_do_not_share_subtasks():
    speaker = Speaker()
    one, other = robot_of(speaker), robot_of(speaker)
    said = [speaker.ask(robot, tick).subtask for robot, tick in ((one, 0), (other, 1), (one, 2), (other, 3))]
    assert said == ["tidy 0.0", "tidy 0.1"] * 2


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (" \n", "it is empty"),
        ("...", "it has no words"),
        ("go\x1b[2J", "not printable"),
        (None, "not text"),
        ("a" * 101, "too long"),
        ("a" * 1001, "the limit is 1000"),
        ("go\ud800", "not printable"),
        (RuntimeError("no memory"), "RuntimeError: no memory"),
    ],
    ids=range(8),
)
def test_after_a_failure_nothing_is_acted_on_until_there_is_a_new_text(answer, cause, caplog):
    speaker = Speaker()
    robot = robot_of(speaker)
    speaker.answers = ["reach\n for it ", answer, answer]
    assert [speaker.ask(robot, tick).subtask for tick in (0, 10)] == ["reach for it"] * 2
    assert cause in caplog.text
    failed = speaker.ask(robot, 12)
    assert cause in failed.fault
    assert (len(failed.actions), failed.subtask, len(speaker.acted_on)) == (0, None, 2)
    assert speaker.ask(robot, 14).subtask == "tidy 0.14"


def test_a_bad_request_is_a_fault_and_gets_no_text():
    speaker = Speaker()
    assert "cannot fly" in speaker.ask(robot_of(speaker), 0, "fly").fault
    assert "state" in speaker.ask(robot_of(speaker), 0, state=(0.0, 1.0)).fault
    assert speaker.written == []


def test_a_robot_that_asks_again_keeps_the_text_that_it_waits_for_and_one_that_leaves_drops_it():
    speaker = Speaker()
    robot = robot_of(speaker)
    speaker.runner.submit(robot, request(0))
    piece = speaker.ask(robot, 500)
    assert (piece.request_id, piece.subtask) == (500, "tidy 0.0")
    speaker.runner.submit(robot, request(501, "wipe"))
    speaker.runner.cancel(robot)
    assert speaker.runner.propose(speaker.now_ns) is None


def test_chunks_go_before_an_awaited_text_but_not_for_ever():
    speaker = Speaker()
    engine = Engine([speaker.runner], clock=lambda: speaker.now_ns)
    moving, newcomer = robot_of(speaker), robot_of(speaker)
    speaker.ask(moving, 0)
    speaker.runner.submit(newcomer, request(0, "wipe"))
    chunks = 0
    while len(speaker.written) == 1:
        speaker.runner.submit(moving, request(1, budget_ns=10**9))
        chunks += len(engine.step().collect())
    assert chunks == 3  # These take 150 ms.


@pytest.mark.parametrize(("text_s", "refreshed_at"), [(1.5, 20), (2.5, 120)])
def test_a_text_that_is_one_call_is_begun_only_if_no_robot_would_run_out_or_else_when_it_is_overdue(
    text_s, refreshed_at
):
    speaker = Speaker(text_s=text_s)
    robot = robot_of(speaker)
    said = [speaker.ask(robot, tick).subtask for tick in range(0, 130, 10)]
    assert 10 * said.count("tidy 0.0") == refreshed_at


def test_admission_counts_only_the_texts_that_chunks_wait_for():
    assert warm_up(Speaker().runner) == pytest.approx(0.05)
    assert warm_up(Speaker(waits=True).runner) == pytest.approx(0.25)


def test_a_policy_with_nothing_to_say_of_blank_frames_is_warmed_up_and_swapped_in():
    speaker = Speaker()
    speaker.answers = [""] * 99
    assert warm_up(speaker.runner) == pytest.approx(0.05)
    warm_replacement(speaker.runner, [])
    assert "it is empty" in speaker.ask(robot_of(speaker), 0).fault


def test_a_swap_is_refused_if_the_text_fails_on_what_a_robot_saw_or_its_writer_breaks():
    speaker = Speaker()
    speaker.answers = ["", RuntimeError("no memory")]
    with pytest.raises(InputError, match=r"robot left last saw.*it is empty"):
        warm_replacement(speaker.runner, [Trial("left", Layout(**SIZES), request(0))])
    with pytest.raises(InputError, match=r"warm-up.*no memory"):
        warm_replacement(speaker.runner, [])


@pytest.mark.parametrize(("longest", "said"), [(100, ["old words", "tidy 0.2"]), (8, ["tidy 0.2", "tidy 0.2"])])
def test_a_swap_stops_no_robot_unless_the_new_policy_cannot_read_its_subtask(longest, said):
    old, new = Speaker(), Speaker(longest=longest)
    fleet = Fleet({"arm": old.runner})
    served, before = fleet.admit("arm", Layout(**SIZES), "tidy")
    old.answers = ["old words"]
    old.ask(before, 0)
    after = new.runner.session_like(before, "tidy", Layout(**SIZES))
    fleet.replace(served, new.runner, {before: after})
    assert [new.ask(after, tick).subtask for tick in (2, 4)] == said
