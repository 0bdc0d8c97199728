"""Who goes next: the scheduler alone, and then the engine over real runners on a scripted clock."""

from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tiny_models import fixed_costs, save_text_model
from toys import Clockwork, Rail
from vla_envs.conveyor.simulator import Conveyor
from vla_policies.reference.policy import load

from vla_runtime.config import Batching, Placement
from vla_runtime.contracts import ChunkRequest
from vla_runtime.engine.engine import Engine
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.engine.scheduler import OVERDUE_S, TEXT_TURN_S, Scheduler
from vla_runtime.runners.base import Runner, WorkItem
from vla_runtime.runners.tokens import LONGEST_SLICE_S
from vla_runtime.server.loop import Loop
from vla_runtime.text.model import TextModel
from vla_runtime.text.runner import TextRunner
from vla_runtime.text.settings import Settings

MS = 10**6
LAYERS = 8


def robot(deadline_ms, name="robots"):
    return WorkItem(name, 0.001, deadline_ms * MS)


def text(name="text"):
    return WorkItem(name, 0.001)


def owing(seconds):
    """A scheduler whose robots have just kept text waiting, so that it is owed so much."""
    scheduler = Scheduler(0.5, has_robots=True)
    scheduler.charge(scheduler.pick([text(), robot(1000)], 0), seconds)
    return scheduler


def test_the_earliest_deadline_goes_first_and_text_after_all():
    scheduler = Scheduler(0.2, has_robots=True)
    items = [text(), robot(30, "a"), robot(0, "b"), robot(-5, "c"), robot(20, "d")]
    order = []
    while (item := scheduler.pick(items, 0)) is not None:
        order.append(item.runner)
        items.remove(item)
    assert order == ["c", "b", "d", "a", "text"]


def test_text_has_a_budget_only_where_robots_may_come():
    assert Scheduler(0.2, has_robots=False).pick([text()], 0).budget_s is None
    assert Scheduler(0.2, has_robots=True).pick([text()], 0).budget_s == TEXT_TURN_S


@pytest.mark.parametrize(
    ("owed_s", "deadline_ms", "winner"),
    [
        (TEXT_TURN_S / 2, 1000, "robots"),  # So little is not worth changing over for.
        (0.01, 12, "text"),
        (0.01, 10, "robots"),  # The robot's own millisecond would no longer fit.
        (OVERDUE_S, 0, "text"),
    ],
)
def test_text_that_is_owed_time_waits_for_slack_until_it_is_overdue(owed_s, deadline_ms, winner):
    assert owing(owed_s).pick([text(), robot(deadline_ms)], 0).runner == winner


def test_two_text_items_never_follow_each_other_while_a_robot_waits():
    scheduler = owing(1.0)
    first = scheduler.pick([text(), robot(1000)], 0)
    scheduler.charge(first, 0.001)
    assert (first.runner, scheduler.pick([text(), robot(1000)], 0).runner) == ("text", "robots")


def test_text_saves_nothing_up_while_it_has_no_work():
    scheduler = owing(1.0)
    scheduler.charge(scheduler.pick([robot(1000)], 0), 1.0)
    assert scheduler.pick([text(), robot(1000)], 0).runner == "robots"


def test_text_models_share_their_time_evenly_and_a_newcomer_starts_level():
    scheduler = Scheduler(0.2, has_robots=False)
    for _ in range(100):
        scheduler.charge(scheduler.pick([text("slow")], 0), 0.01)
    used_s = {"slow": 0.0, "quick": 0.0}
    for _ in range(110):
        item = scheduler.pick([text("slow"), text("quick")], 0)
        seconds = 0.01 if item.runner == "slow" else 0.001
        scheduler.charge(item, seconds)
        used_s[item.runner] += seconds
    assert used_s == pytest.approx({"slow": 0.1, "quick": 0.1}, abs=0.011)


def test_the_host_is_lent_out_only_while_a_device_works():
    class Device(Runner):
        is_asynchronous = True

        def propose(self, now_ns):
            return WorkItem(self, 0.001)

        def launch(self, work):
            events.append("launch")
            return self.is_asynchronous

        def finish(self):
            events.append("finish")

    events = []
    device = Device()
    engine = Engine([], [device])
    assert engine.step(lambda: events.append("host")) is device
    device.is_asynchronous = False
    engine.step(lambda: events.append("host"))
    assert events == ["launch", "host", "finish", "launch", "finish"]
    assert Engine([]).step() is None


def test_a_robot_that_asks_while_a_device_works_on_text_goes_next():
    class Device(Runner):
        def propose(self, now_ns):
            return WorkItem(self, 0.001)

        def launch(self, work):
            events.append("text")
            return True

        def finish(self):
            socket.append(request(Rail().observe(), 2))  # It has come while the host waited for the device.

    def receive():
        while socket:
            robots.submit(robots.open_session("go"), socket.pop())

    events = []
    socket = []
    robots = PolicyRunner(Clockwork())
    fleet = SimpleNamespace(policies={"robots": SimpleNamespace(runner=robots)})
    server = SimpleNamespace(fleet=fleet, receive=receive, send_chunks=lambda chunks: events.append("robot"))
    loop = Loop(server, [SimpleNamespace(runner=Device(), exchange=lambda: None)])
    for _ in range(4):
        loop.step()
    assert events == ["text", "robot", "text", "robot"]


class World(Clockwork):
    """A policy and a text model in one engine. Only the policy's calls and the text's layers move the clock."""

    def __init__(self, model, call_ms, layer_ms, row_ms=0.0):
        self.now_ns = 0
        self.text_ns = 0
        self.asked_ms = 0
        self.call_ms = call_ms
        self.robots = PolicyRunner(self, clock=lambda: self.now_ns)
        self.text = TextRunner(model, Batching(kv_cache_mb=4))
        self.engine = Engine([self.robots], [self.text], 0.2, lambda: self.now_ns)
        self.model = self.text.tokens.model
        self.model.clock = lambda: self.now_ns / 1e9
        costs = fixed_costs({rows: LAYERS * (layer_ms + row_ms * rows) / 1000 for rows in (1, 512)})
        self.model.costs = self.text.tokens.speculator.costs = costs
        run = self.model.executor.run

        def timed(batch, choices, sliced):
            layers = run(batch, choices, sliced)
            while True:
                try:
                    stage = next(layers)
                except StopIteration as stop:
                    return stop.value
                layer_ns = round((layer_ms + row_ms * batch.rows) * MS)
                self.now_ns += layer_ns
                self.text_ns += layer_ns
                yield stage

        self.model.executor.run = timed

    def predict(self, observation, prefix):
        assert not torch.is_inference_mode_enabled()
        self.now_ns += self.call_ms * MS
        return np.zeros((16, 2))

    def write(self, prompt, max_tokens):
        settings = Settings(max_tokens=max_tokens, speculation=0, logit_bias={256: -100})
        self.text.submit(self.text.prepare(self.text.prompter.raw(prompt), settings))

    def run(self, robots_busy, milliseconds, prompt="hello"):
        """Returns the seconds of each text item, and how many of them in a row have ended with a robot waiting."""
        text_items_s = []
        kept_waiting = []
        self.ask(robots_busy)
        while self.now_ns < milliseconds * MS:
            if not self.text.jobs:
                self.write(f"{self.now_ns} {prompt}", 40)
            started_ns = self.now_ns
            runner = self.engine.step()
            for _, result in runner.collect():
                assert (result.fault if runner is self.robots else result.error) is None
            self.ask(robots_busy)
            kept_waiting.append(runner is self.text and self.robots.busy)
            if runner is self.text:
                text_items_s.append((self.now_ns - started_ns) / 1e9)
        return text_items_s, {len(list(items)) for kept, items in groupby(kept_waiting) if kept}

    def ask(self, robots_busy):
        """The robots' work comes in a burst every 100 ms."""
        while self.asked_ms < robots_busy * 100 * (self.now_ns // (100 * MS) + 1):
            self.robots.submit(self.robots.open_session("go"), request(Rail().observe(), 2))
            self.asked_ms += self.call_ms


def request(observation, axes):
    return ChunkRequest(request_id=0, episode=0, tick=0, observation=observation, prefix=np.empty((0, axes)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("text"), num_hidden_layers=LAYERS, max_position_embeddings=600)


@pytest.fixture(scope="module")
def model(folder):
    return TextModel.load(folder)


@pytest.mark.parametrize(("robots_busy", "share"), [(1.0, 0.2), (0.95, 0.2), (0.5, 0.5), (0.0, 1.0)])
def test_text_gets_the_slack_and_never_less_than_its_share(model, robots_busy, share):
    world = World(model, call_ms=5, layer_ms=2)
    world.run(robots_busy, 3000)
    assert world.text_ns / world.now_ns == pytest.approx(share, abs=0.02)
    # The text's planner learns its own costs, without the time that the robots took in the middle of its passes.
    assert world.model.busy_s == pytest.approx(world.text_ns / 1e9, abs=LAYERS * 0.002)


def test_text_gets_its_share_also_if_its_passes_are_far_shorter_than_the_robots_calls(model):
    world = World(model, call_ms=80, layer_ms=0.25)
    text_items_s, in_a_row = world.run(1.0, 3000)
    assert world.text_ns / world.now_ns == pytest.approx(0.2, abs=0.02)
    assert in_a_row == {1}
    assert max(text_items_s) <= 0.08 / 4 + OVERDUE_S


@pytest.mark.parametrize("robots_busy", [0.3, 1.0])
def test_a_robot_waits_for_one_bounded_item_of_text_however_long_the_prompt(model, robots_busy):
    """In one pass, the prompt would take over two seconds, and a quarter of a second in each layer."""
    world = World(model, call_ms=5, layer_ms=2, row_ms=0.5)
    text_items_s, in_a_row = world.run(robots_busy, 3000, "word " * 100)
    assert in_a_row == {1}
    assert LONGEST_SLICE_S / 2 < max(text_items_s) <= LONGEST_SLICE_S


@pytest.fixture(scope="module")
def reference():
    return PolicyRunner(load())


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_robots_served_inside_a_pass_of_text_change_neither(reference, folder, backend):
    model = TextModel.load(folder, placement=Placement(backend=backend))
    seen = Conveyor().observe()
    chunks = set()
    outputs = []
    for budget_s in (None, 0.0):
        runner = TextRunner(model, Batching(kv_cache_mb=4))
        job = runner.prepare(runner.prompter.raw("hello there"), Settings(max_tokens=2, speculation=0))
        runner.submit(job)
        items = 0
        while (work := runner.propose(0)) is not None:
            work.budget_s = budget_s
            runner.launch(work)
            runner.finish()
            runner.collect()
            items += 1
            assert not torch.is_inference_mode_enabled()
            parts = reference.run(reference.open_session(seen.task), request(seen, 5))
            chunks.add(np.concatenate([part.actions for part in parts]).tobytes())
        outputs.append(job.token_ids)
    assert (outputs[0], len(chunks), items) == (outputs[1], 1, 2 * (LAYERS + 1))
