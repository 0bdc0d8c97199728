"""A robot with a goal, on virtual time. The test is the task planner."""

import json
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import jsonschema
import pandas as pd
import pytest
from flights import ArmFlight, Flight
from toys import Clockwork, Rail

from vla_runtime import InputError
from vla_runtime.common import checkpoints, tasks
from vla_runtime.common.clock import VirtualClock
from vla_runtime.control.controller import Pacing
from vla_runtime.control.goals import MAX_GOAL_TASKS, Answer, GoalOptions, Question, StaleQuestion
from vla_runtime.control.link import Arrival
from vla_runtime.control.pursuit import Pursuit
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.robot.config import make_config
from vla_runtime.robot.console import _status_line
from vla_runtime.rollout.goals import Goal, pursue
from vla_runtime.rollout.report import summarise
from vla_runtime.rollout.virtual_link import VirtualLink
from vla_runtime.server.task_planner import later_steps, prompt

MET = Answer(verdict="met")


def task(text):
    return Answer(verdict="task", task=text)


class Oracle:
    """It answers what a test says, or else the next of `script` at once."""

    def __init__(self, *script):
        self.questions = []
        self.script = list(script)
        self.says = None

    def ask(self, question, images):
        self.questions.append(question)
        self.says = self.script.pop(0) if self.script else None

    def answer(self):
        if self.says is StaleQuestion:
            raise StaleQuestion
        return self.says


def with_goal(flight, *script, **options):
    oracle = Oracle(*script)
    options = GoalOptions(**{"task_s": 1, "planner_timeout_s": 10} | options)
    flight.pilot.pursue(Pursuit("tidy", options, oracle, flight.clock, 30))
    return oracle


def decisions(flight):
    return [(e["verdict"], e.get("task")) for e in flight.pilot.events.recent if e["event"] == "decision"]


def test_the_robot_waits_for_its_first_task_and_goes_on_while_the_planner_thinks():
    flight = ArmFlight(speed=0.05)
    oracle = with_goal(flight)
    assert set(flight.run(270)) == {0}  # It is longer than a gap that needs confirming.
    assert (flight.policy.tasks, flight.pilot.trouble) == ([], "Waiting for the planner's next task.")
    oracle.says = task("wipe")
    moved = flight.run(200)
    assert [question.done for question in oracle.questions] == [(), ("wipe",)]
    assert moved[-100:] == sorted(set(moved[-100:]))
    oracle.says = task("dry")
    flight.run(60)
    oracle.says = MET
    assert len(set(flight.run(300)[1:])) == 1
    assert list(dict.fromkeys(flight.policy.tasks)) == ["wipe", "dry"]
    assert decisions(flight) == [("task", "wipe"), ("task", "dry"), ("met", None)]
    status = flight.pilot.status()
    assert (status["state"], status["goal_state"], status["tasks_done"]) == ("holding", "met", ["wipe", "dry"])
    assert status["starved_ticks"] <= 4
    assert flight.pilot.failure(was_attended=False) is None


def test_the_same_task_again_does_not_stop_the_robot():
    flight = Flight()
    with_goal(flight, *[task("wipe")] * 3)
    assert all(flight.run(100)[6:])
    assert len(decisions(flight)) == 3


def test_a_late_planner_causes_a_hold_and_its_answer_is_never_applied():
    flight = Flight()
    oracle = with_goal(flight, task("wipe"), planner_timeout_s=2)
    assert flight.run(110)[-15:] == [False] * 15
    assert flight.pilot.trouble == "The planner failed. It gave no answer in 2 s (--planner-timeout-s)."
    oracle.says = task("dry")
    assert not any(flight.run(300))
    assert ("task", "dry") not in decisions(flight)
    assert "over 5 s" in flight.pilot.paused
    assert "The planner failed" in flight.pilot.failure(was_attended=False)
    flight.pilot.resume()
    assert not any(flight.run(20))
    oracle.says = task("dry")
    assert flight.run(20)[-1]


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (Answer.failure("It is on fire."), "The planner failed. It is on fire."),
        (task("juggle"), "The planner failed. Its task is not on the list: juggle"),
        (Answer(verdict="task"), "The planner failed. The task must have 1 to 2000 characters."),
        (Answer(verdict="impossible", task="wipe", reason="No mop."), "cannot be met. No mop."),
    ],
)
def test_any_other_answer_is_a_hold_with_its_reason(answer, reason):
    flight = Flight()
    with_goal(flight, answer, tasks=("wipe",))
    assert not any(flight.run(50))
    assert flight.policy.prefixes == {}
    assert flight.pilot.trouble.endswith(reason)
    assert flight.pilot.failure(was_attended=False).endswith(reason)


def test_a_failure_that_passes_soon_needs_no_confirming():
    flight = Flight()
    with_goal(flight, Answer.failure("Busy."), task("wipe"))
    assert flight.run(75).index(True) > 60


def test_a_goal_that_is_never_met_ends():
    flight = Flight()
    oracle = with_goal(flight, *[task("wipe")] * 99, task_s=0.1)
    assert not any(flight.run(400)[-90:])
    assert len(oracle.questions) == MAX_GOAL_TASKS + 1
    assert flight.pilot.instructions.pursuit.is_over


@pytest.mark.parametrize("paused_ticks", [0, 60])
def test_an_answer_neither_lifts_a_pause_nor_outlives_it(paused_ticks):
    flight = Flight()
    oracle = with_goal(flight)
    flight.run(5)
    flight.pilot.pause()
    oracle.says = task("wipe")
    if paused_ticks:
        assert not any(flight.run(paused_ticks))
        assert (flight.pilot.state, len(oracle.questions)) == ("paused", 1)
    flight.pilot.resume()
    assert not any(flight.run(20))
    assert (decisions(flight), len(oracle.questions)) == ([], 2)


def test_a_question_from_before_a_swap_or_a_reconnect_is_put_again():
    flight = Flight()
    oracle = with_goal(flight, StaleQuestion, task("wipe"))
    assert flight.run(10)[-1]
    assert (decisions(flight), len(oracle.questions)) == ([("task", "wipe")], 2)


@pytest.mark.parametrize("flicker", ["sensor", "link"])
def test_questions_that_are_put_again_and_again_do_not_prolong_a_task(flicker):
    flight = ArmFlight(speed=0.05)
    oracle = with_goal(flight, task("wipe"), planner_timeout_s=2)
    for _ in range(5):
        flight.run(30)
        if flicker == "sensor":
            flight.arm.lies = iter([OSError("a loose cable")])
        else:
            oracle.says = StaleQuestion
    assert len(oracle.questions) > 3
    assert flight.pilot.trouble == "The planner failed. It gave no answer in 2 s (--planner-timeout-s)."
    assert flight.pilot.counts["moving_ticks"] <= 92


def test_a_task_is_not_done_by_standing_still():
    flight = Flight()
    oracle = with_goal(flight, task("wipe"))
    flight.run(10)
    flight.pilot.pause()
    flight.run(100)
    flight.pilot.resume()
    flight.run(10)
    assert len(oracle.questions) == 1


def test_an_answer_for_an_earlier_goal_is_not_applied_and_a_task_ends_the_goal():
    flight = Flight()
    earlier = with_goal(flight)
    flight.run(5)
    later = with_goal(flight)
    earlier.says = task("wipe")
    assert not any(flight.run(20))
    flight.pilot.set_task("stack")
    flight.link.verdict.set_result(None)
    later.says = task("dry")
    assert flight.run(90)[-1]
    assert (flight.pilot.task, flight.pilot.status()["goal"], decisions(flight)) == ("stack", None, [])


def test_the_goal_stands_if_the_policy_refuses_the_task_that_was_to_end_it():
    flight = Flight()
    with_goal(flight, task("wipe"))
    flight.run(10)
    flight.pilot.follow("fly", verdict := Future())
    flight.run(3)
    verdict.set_result("No wings.")
    flight.run(3)
    assert (flight.pilot.task, flight.pilot.status()["goal"]) == ("wipe", "tidy")


def test_an_emergency_stop_while_the_planner_thinks_still_needs_confirming_at_the_robot():
    flight = ArmFlight()
    oracle = with_goal(flight)
    flight.run(30)
    flight.arm.lies = iter([OSError("no power")] * 200)
    flight.run(260)
    oracle.says = task("wipe")
    flight.run(30)
    assert flight.pilot.pauses.is_local
    assert flight.policy.tasks == []


def test_the_frames_hold_each_decision_and_only_those_with_a_task_are_examples():
    flight = Flight(recording=True)
    with_goal(flight, task("wipe"), task("dry"), MET)
    frames = [flight.run(1) and flight.pilot.frame for _ in range(90)]
    kept = [frame for frame in frames if not frame.is_idle]
    assert len({frame.episode for frame in kept}) == 1
    assert [(f.observation.task, d.verdict) for f in kept for d in f.decisions] == [
        ("wipe", "task"),
        ("dry", "task"),
        ("dry", "met"),
    ]
    assert frames[0].is_idle and frames[-1].is_idle and kept[-1].decisions


def test_the_status_line_and_the_frames_have_the_subtask_of_the_chunk_that_is_played():
    flight = Flight(recording=True)
    poll = flight.link.poll
    flight.link.poll = lambda: [Arrival(replace(p, subtask=f"step {p.request_id}"), at) for p, at in poll()]
    frames = [flight.run(1) and flight.pilot.frame for _ in range(30)][2:]
    assert [frame.subtask for frame in frames] == [f"step {frame.tick.request_id}" for frame in frames]
    status = flight.pilot.status() | {"sent_bytes": 0}
    assert _status_line((0, status), (1, status)).endswith(f"| {frames[-1].subtask} < go")
    flight.pilot.pause()
    flight.run(1)
    assert flight.pilot.status()["subtask"] is None


@pytest.mark.parametrize(
    ("script", "outcome", "ticks"),
    [
        ([task("wipe"), task("dry"), MET], "success", Rail.length_ticks),
        ([task("wipe"), Answer(verdict="impossible")], "impossible", 31),
        ([MET], "no_task", 1),
        ([], "planner_failed", 1),
    ],
)
def test_a_simulator_judges_an_episode_unless_the_planner_ends_it(script, outcome, ticks):
    clock = VirtualClock()
    link = VirtualLink(PolicyRunner(Clockwork()), "go", clock, 0)
    goal = Goal(text="tidy", options=GoalOptions(task_s=1, planner_timeout_s=1))
    (episode,) = pursue(Rail(), link, Oracle(*script), clock, Pacing(), [0], goal)
    figures = summarise([episode])
    assert (episode.outcome, figures["ticks"], figures["starved_ticks"]) == (outcome, ticks, 0)
    assert (figures["failure"] is not None) == (outcome == "planner_failed")


@pytest.mark.parametrize(
    ("said", "verdict"),
    [
        ("goal met", "met"),
        ("The goal is met.", "met"),
        ("cannot be met", "impossible"),
        ("Goal can't be met!", "impossible"),
        ("lift the helmet", "task"),
    ],
)
def test_an_ending_is_never_taken_for_a_task(said, verdict):
    assert prompt.parse(json.dumps({"meaning": "", "task": said})).verdict == verdict
    assert prompt.parse(json.dumps({"meaning": "", "tasks": ["wipe", said]}), done=1).verdict == verdict


@pytest.mark.parametrize(
    ("listed", "read"), [(["wipe", "dry"], ("met", None)), (["wipe", "dry", "wipe"], ("task", "wipe"))]
)
def test_a_later_answer_goes_on_from_the_tasks_that_are_done(listed, read):
    question = Question(goal="tidy", done=("wipe", "dry"), tasks=("dry", "wipe"), budget_ns=0)
    schema = jsonschema.Draft202012Validator(later_steps.response_format(question)["json_schema"]["schema"])
    fields = {"meaning": "", "count": 1, "tasks": listed}
    assert schema.is_valid(fields)
    assert not any(schema.is_valid(fields | {"tasks": wrong}) for wrong in (listed[1:], [*listed, "dry", "dry"]))
    answer = prompt.parse(json.dumps(fields), done=2)
    assert (answer.verdict, answer.task) == read


def test_a_list_of_tasks_is_read_however_it_was_saved(tmp_path):
    (file := tmp_path / "tasks.txt").write_bytes("wipe \r\n\r\nessuie l'évier\r\nwipe".encode("utf-16"))
    assert tasks.read_tasks(file) == ("wipe", "essuie l'évier")
    (tmp_path / "robot.toml").write_text('robot = "arm"\ntask = "wipe"\ntasks = "tasks.txt"')
    settings = make_config(tmp_path / "robot.toml", {"goal": "tidy"})
    assert (settings.task, settings.tasks) == (None, str(file))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tasks.txt", "# Mornings\nwipe it, gently\n  dry 2. shelf"),
        ("tasks.md", "- wipe it, gently\n2. dry 2. shelf\n"),
        ("tasks.json", '[\n  "wipe it, gently",\n  "dry 2. shelf"\n]'),
        ("meta/tasks.jsonl", '{"task_index": 0, "task": "wipe it, gently"}\n{"task": "dry 2. shelf"}\n'),
        ("tasks.csv", '"wipe it, gently"\r\ndry 2. shelf\r\n'),
        ("TASKS.CSV", 'id,Task\r\n1,"wipe it, gently"\r\n2,dry 2. shelf\r\n3\r\n'),
        ("tasks.csv", "id;task\n1;wipe it, gently\n2;dry 2. shelf"),
        ("tasks.tsv", "task\tid\nwipe it, gently\t1\ndry 2. shelf\t2"),
    ],
)
def test_a_files_punctuation_is_no_part_of_a_task(tmp_path, name, text):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_bytes(text.encode("utf-8-sig"))
    assert tasks.read_tasks(tmp_path if name.startswith("meta") else file) == ("wipe it, gently", "dry 2. shelf")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("tasks.json", '{"tasks": 1}', "must list texts"),
        ("tasks.json", "[1]", "only text"),
        ("tasks.jsonl", "wipe", "Expecting value"),
        ("tasks.csv", "1,wipe\n2,dry", "several columns"),
        ("tasks.csv", "1;wipe\n2;dry", "several columns"),
        ("tasks.csv", "", "has 0 tasks"),
        ("tasks.yaml", "tasks:\n- wipe", "each line of a .txt"),
        ("tasks.parquet", "wipe", "Cannot read"),
    ],
)
def test_a_file_that_is_no_list_is_refused(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        tasks.read_tasks(tmp_path / name)


@pytest.mark.parametrize("own", [list(map(str, range(201))), {"wipe": 0}, "wipe", len])
def test_a_policy_is_served_whatever_it_keeps_under_the_name_known_tasks(own):
    assert tasks.known_tasks(SimpleNamespace(known_tasks=own), "toys:Clockwork", {}) == ()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([" "], "has 0 tasks"),
        (list(map(str, range(201))), "has 201 tasks"),
        (["a", "b" * 2001], "task 2"),
        ([1], "only text"),
        (7, "must be a list"),
        ("no-such-file", "Cannot read"),
        (".", "has no meta/tasks.parquet"),
    ],
)
def test_a_bad_list_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        tasks.read_tasks(source)


@pytest.mark.parametrize("index_name", ["task", None])
def test_a_checkpoint_knows_its_training_datas_tasks_unless_it_has_a_list(tmp_path, index_name):
    (data := tmp_path / "data" / "meta").mkdir(parents=True)
    table = pd.DataFrame({"task_index": [0, 1]}, index=pd.Index(["wipe", "dry"], name=index_name))
    table.to_parquet(data / "tasks.parquet")
    assert tasks.of_checkpoint(tmp_path) == ()
    assert tasks.of_checkpoint(tmp_path, {"dataset": str(data.parent)}) == ("wipe", "dry")
    (tmp_path / "train_config.json").write_text(json.dumps({"dataset": {"root": str(data.parent)}}))
    (tmp_path / "config.json").write_text("{}")
    assert tasks.known_tasks(object(), str(tmp_path), {}) == ("wipe", "dry")
    digest = checkpoints.digest(tmp_path)
    tasks.write_tasks(tmp_path, ["fold\nit"])
    assert (tasks.of_checkpoint(tmp_path), checkpoints.digest(tmp_path)) == (("fold it",), digest)
