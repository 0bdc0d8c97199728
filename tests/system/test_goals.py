"""Goals over real sockets, planned by a real model under its grammar."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from operating import MARKUP, call, events_in, lab, robot_named
from peers import peer
from PIL import Image
from probes import SPEC, Probe, Stamper, own_loop
from processes import eventually
from tiny_models import save_text_model
from tiny_planner import BLUE, MOON, RED, SOAR, TIDY, taught_planner
from tiny_vlas import stock_vlm

from vla_runtime import InputError, PolicyClient, run_robot, run_rollout
from vla_runtime.bench import goals as goals_bench
from vla_runtime.cli.main import main
from vla_runtime.common.addresses import Address
from vla_runtime.common.compatibility import Layout
from vla_runtime.config import Batching
from vla_runtime.control.goals import Question, StaleQuestion
from vla_runtime.engine.fleet import Fleet
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.protocol import wire
from vla_runtime.protocol.client import RemoteLink
from vla_runtime.server.api.service import TextService
from vla_runtime.server.loop import Loop
from vla_runtime.server.task_planner.service import PlannerService
from vla_runtime.server.zeromq import Server
from vla_runtime.text.model import TextModel
from vla_runtime.text.runner import TextRunner

pytestmark = pytest.mark.usefixtures("scratch_folder")
PATIENT = {"confirm_after_s": 600}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with lab(tmp_path_factory.mktemp("goals"), "--model", taught_planner(), operator_key="sesame") as process:
        yield process


def decided(events):
    return [event.get("task") or event["verdict"] for event in events]


def test_a_robot_works_through_a_goal_of_several_steps_and_records_it(engine, forked_children):
    lerobot = pytest.importorskip("lerobot.datasets")
    probe = Probe()
    Path("tasks.txt").write_text(f"{BLUE}\n{RED}\n")
    options = {"tasks": "tasks.txt", "task_s": 0.3, "event_log": "robot.jsonl", "record": "demos"} | PATIENT
    status = run_robot(server=engine.bind, robot=probe, goal=TIDY, planner=taught_planner(), **options)
    assert (status["goal_state"], status["tasks_done"], status["failure"]) == ("met", [RED, BLUE], None)
    assert list(dict.fromkeys(row[3] for row in probe.moves() if row[3] in (len(RED), len(BLUE)))) == [33, 35]
    assert probe.sent[-1][2:] == (0, 0, 0)
    assert decided(events_in(Path("robot.jsonl"), "decision")) == [RED, BLUE, "met"]
    assert decided(event for event in engine.fleet.status()["events"] if event["event"] == "decision") == [
        RED,
        BLUE,
        "met",
    ]
    notes = [json.loads(file.read_text()) for file in sorted(Path("demos/meta/vla_episodes").iterdir())]
    assert decided(decision for own in notes for decision in own.get("decisions", ())) == [RED, BLUE, "met"]
    assert list(lerobot.LeRobotDataset("local/any", root="demos").meta.tasks.index) == [RED, BLUE]


def test_a_goal_that_cannot_be_met_moves_nothing_and_fails_the_run(engine):
    probe = Probe()
    status = run_robot(server=engine.bind, robot=probe, goal=MOON)
    assert "the goal cannot be met" in status["failure"]
    assert probe.moves() == []


def test_an_operator_gives_a_goal_under_the_guards_of_a_task(engine, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    key = {"authorization": "Bearer sesame"}
    with own_loop(engine.bind, name="arm", task_s=600, **PATIENT) as probe, own_loop(engine.bind, **PATIENT):
        path = "/fleet/robots/arm/goal"
        assert call(engine.http, path, {"goal": TIDY})[0] == 401
        assert call(engine.http, path, {"goal": " "}, **key)[0] == 400
        assert call(engine.http, path, {"goal": TIDY, "expires_s": 0}, **key)[0] == 504
        unnamed = next(robot["id"] for robot in engine.fleet.status()["robots"] if robot["name"] is None)
        with pytest.raises(InputError, match="takes no orders"):
            engine.fleet.set_goal(unnamed, TIDY)
        assert probe.client.status()["goal"] is None

        engine.fleet.set_goal("arm", SOAR)
        eventually(lambda: "This policy cannot fly" in (robot_named(engine.fleet, "arm")["reason"] or ""))
        probe.holds(at_most=0)

        engine.fleet.pause("arm")
        assert main(["fleet", "goal", "arm", TIDY + MARKUP, "--http", engine.http, "--operator-key", "sesame"]) == 0
        printed = capsys.readouterr().out
        assert "Goal (planning): tidy up<img" in printed and "\x1b" not in printed
        probe.holds(at_most=0)
        engine.fleet.swap("operating:First", "second")  # A robot without a task fits any policy.
        engine.fleet.resume("arm")
        probe.runs()
        assert probe.client.status()["task"] == RED
        assert engine.fleet.set_task("arm", "stack")["goal"] is None


def test_an_answer_outlives_neither_a_later_question_nor_a_swap_nor_a_reconnect(engine):
    def answered(*goals):
        for goal in goals:
            line.ask(Question(goal=goal, budget_ns=60 * 10**9), {})
        eventually(line.answer)
        return line.answer().task

    with RemoteLink(engine.bind, SPEC, TIDY, has_task=False) as link:
        line = link.task_planner
        assert answered(MOON, TIDY) == RED
        engine.fleet.swap("operating:First", "talker")
        with pytest.raises(StaleQuestion):
            eventually(lambda: not line.answer())
        engine.fleet.swap("operating:First", "first")
        eventually(
            lambda: len(link.replaced) > 1 and link.fingerprint == engine.fleet.status()["policies"][0]["checkpoint"]
        )
        assert answered(TIDY) == RED
        link._channel.silence_s = 0.2  # The link now takes the wait between two pings for an outage.
        with pytest.raises(StaleQuestion):
            eventually(lambda: not line.answer())


def test_a_question_needs_a_session_and_keeps_to_the_limits(engine):
    def consult(*pictures, **changes):
        question = Question(**{"goal": TIDY, "budget_ns": 60 * 10**9} | changes)
        return robot.exchange(wire.Consult(robot.session, 1, question, ("top",) * len(pictures)), *pictures)

    with peer(engine.bind) as robot:
        assert consult().code == "session"
        robot.hello()
        assert "at most 4 pictures" in consult(*[b"x"] * 5).reason
        assert "at most 4 pictures" in consult(bytes(2**20 + 1)).reason
        for changes, cause in [
            ({"goal": "x" * 2001}, "1 to 2000 characters"),
            ({"done": (RED,) * 51}, "50 tasks at most"),
            ({"tasks": tuple(map(str, range(201)))}, "has 201 tasks"),
            ({"planner": "other"}, "not served"),
        ]:
            answer = consult(**changes).answer
            assert (answer.verdict, answer.task, cause in answer.reason) == ("failed", None, True)
        assert consult().answer.task == RED
        robot.send(wire.Bye(robot.session))


def test_a_planner_that_can_see_gets_the_frames_and_makes_way_for_chunks():
    model, processor = stock_vlm("smolvlm")
    model.config.text_config.max_position_embeddings = 8192
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    model.save_pretrained("vlm")
    processor.save_pretrained("vlm")
    text = TextService(TextRunner(TextModel.load("vlm"), Batching(max_batch=1)), "auto", lambda: None)
    with Server(Address("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as thread:
        server.fleet = Fleet({"stamper": PolicyRunner(Stamper())}, 2)
        server.plan_goals_with(PlannerService({"vlm": text}, lambda: None))
        loop = Loop(server, [text])

        def step_until(condition):
            return eventually(lambda: (loop.step(), condition())[1])

        connecting = thread.submit(RemoteLink, server.endpoint, SPEC, TIDY, has_task=False)
        step_until(connecting.done)
        with connecting.result() as link, peer(server.endpoint) as other:
            other.send(wire.Hello(other.session, Layout.of(SPEC), "go"))
            step_until(lambda: other.socket.poll(0))
            assert other.receive().planners == {"vlm": True}
            frames = {"top": np.full((768, 1024, 3), 200, np.uint8)}
            link.task_planner.ask(Question(goal=TIDY, tasks=(RED,), budget_ns=60 * 10**9), frames)
            frames["top"][:] = 0  # A camera may reuse its buffer.
            (job,) = step_until(lambda: list(text.runner.jobs))
            (picture,) = job.prompt.pictures
            assert (picture.pixels().size, picture.pixels().getpixel((0, 0))) == ((512, 384), (200, 200, 200))

            other.send(other.ask(0))
            eventually(lambda: server.receive() or loop.robots_wait())
            loop.step()
            assert (other.receive().fault, list(text.runner.jobs)) == (None, [job])
            assert step_until(link.task_planner.answer).verdict != "failed"


@pytest.mark.parametrize("clock", ["wall", "virtual"])
def test_a_model_that_cannot_chat_is_refused_at_the_start(clock, forked_children):
    base = save_text_model(Path("base"))
    Path(base, "chat_template.jinja").unlink()
    with pytest.raises(InputError, match="base has no chat template"):
        run_rollout("toys:Clockwork", "toys:ShortRail", goal=TIDY, planner=base, clock=clock)


def test_a_mistake_shows_before_anything_moves(engine, endpoint):
    for options, cause in [
        ({"goal": TIDY, "planner": "other"}, "'other' is not served. The engine's chat models are: /"),
        ({"goal": TIDY, "tasks": [RED, "fly"]}, "refuses 'fly', which is among the --tasks"),
        ({"goal": TIDY, "task": "go"}, "not both"),
        ({"goal": TIDY, "task_s": 0}, "task_s must be above 0"),
        ({}, "Give --task or --goal"),
    ]:
        with pytest.raises(InputError, match=cause):
            # The list is judged at the start only if the engine answers promptly.
            eventually(lambda options=options: PolicyClient(engine.bind, SPEC, **options).close())
    with pytest.raises(InputError, match="serves no chat model"):
        PolicyClient(endpoint, SPEC, goal=TIDY, policy="stamper")
    for options, cause in [({"goal": TIDY}, "needs a --planner"), ({"planner": "any"}, "need a --goal")]:
        with pytest.raises(InputError, match=cause):
            run_rollout(**options)


def test_the_conveyors_arm_meets_a_goal_of_two_steps_and_the_run_repeats(monkeypatch):
    replayed = []

    def frame(simulator, caption, status):
        """Drawing the scene would take ten times as long as the episode."""
        replayed.append((caption, simulator.outcome()))
        return Image.new("RGB", (8, 8))

    monkeypatch.setattr("vla_runtime.rollout.pictures._frame", frame)
    options = {"goal": TIDY, "planner": taught_planner(), "clock": "virtual", "latency_ms": 50, "episodes": 1}
    first = run_rollout(out="first", **options)
    (episode,) = first["by_episode"]
    assert (episode["outcome"], decided(episode["decisions"])) == ("success", [RED, BLUE, "met"])
    assert decided(events_in(Path("first/events.jsonl"))) == [RED, BLUE, "met"]
    assert (replayed[0], replayed[-1]) == ((RED, None), (BLUE, "success"))
    assert json.loads(Path("first/report.json").read_text()) == first
    assert run_rollout(out="second", pictures=False, **options)["by_episode"] == [episode]
    judged = [run_rollout(task=task, pictures=False, **options)["success_rate"] for task in (RED, BLUE)]
    assert judged == [1, 0]


def test_a_rollouts_own_engine_plans_on_the_wall_clock(forked_children):
    options = {"policy": "toys:Clockwork", "env": "toys:ShortRail", "episodes": 1, "pictures": False}
    (episode,) = run_rollout(goal=TIDY, planner=taught_planner(), **options)["by_episode"]
    assert (episode["outcome"], episode["task"]) == ("success", RED)


def test_the_benchmark_scores_first_choices_and_whole_sequences(monkeypatch):
    monkeypatch.setattr(goals_bench, "CASES", [(TIDY, RED), (TIDY, BLUE), (MOON, RED), (MOON, BLUE)] * 2)
    monkeypatch.setattr(goals_bench, "SEQUENCES", {TIDY: ("red left", "blue right"), "tidy too": ("red left",)})
    report = goals_bench.measure(on_progress=lambda *_: None, planner=taught_planner(), goals=8)
    assert [row["chosen"] for row in report["by_goal"][:4]] == [RED, RED, "impossible", "impossible"]
    assert (report["right_tasks"], report["successes"]) == (2, 2)
    assert [(row["chosen"], row["right"]) for row in report["by_sequence"]] == [
        ([RED, BLUE, "met"], True),
        ([RED, BLUE], False),
    ]
