"""Each benchmark runs, at a size at which its timings mean nothing."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import forks
import numpy as np
import pytest
import torch
from tiny_models import save_text_model
from toy_envs import spec
from toys import Rail

from vla_runtime import InputError
from vla_runtime.bench import delay, load, replay, soak, text
from vla_runtime.bench.fleet import run as fleet
from vla_runtime.bench.prompts import read_spec_bench
from vla_runtime.bench.served import as_arguments, served
from vla_runtime.bench.text_contenders import OURS, Contender
from vla_runtime.cli.main import main
from vla_runtime.common.workers import worker_pool
from vla_runtime.config import EngineOptions
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.server import run as serving

pytestmark = pytest.mark.usefixtures("scratch_folder")


@pytest.fixture(autouse=True)
def threads_restored():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def forked_servers(monkeypatch):
    monkeypatch.setattr("vla_runtime.bench.served.subprocess", forks)


@pytest.fixture
def vla(capsys):
    """In this process, since importing torch again would take longer than most of these benchmarks."""

    def run(*arguments):
        assert main(list(arguments)) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("model"), max_position_embeddings=256)


@pytest.fixture(scope="module")
def one_worker():
    """A real process stands in for all those that the benchmarks would start."""
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        with patch.context() as starting:
            if forks.CAN_FORK:
                context = forks.context()
                starting.setattr("multiprocessing.get_context", lambda _: context)
            pool = stack.enter_context(worker_pool(1))
        for benchmark in (delay, load, text):
            patch.setattr(benchmark, "worker_pool", lambda *_: nullcontext(pool))
        yield


@pytest.fixture(scope="module")
def served_once():
    """A real server for each set of options."""
    with ExitStack() as servers:
        yield cache(lambda **options: servers.enter_context(served(**options)))


def test_bench_actions(vla, forked_children):
    result = json.loads(vla("bench", "actions", "--episodes", "1", "--depths", "4", "--json"))
    assert [(row["identical_to_plain"], row["faults"]) for row in result["exactness"]] == [(1, 0), (1, 0)]
    plain, shallow, auto = (row["tokens_per_pass"] for row in result["latency"][:3])
    assert plain == 1 < shallow < auto
    assert all(row["chunks_equal_to_transformers"] == row["chunks"] for row in result["latency"])
    assert [row["robots"] for row in result["steps"] if min(row.values()) > 0] == [1, 16]
    assert result["wall_clock_off"]["episodes"] == result["wall_clock"]["episodes"] == 1
    assert result["machine"]["torch"]


def test_bench_delay(vla, one_worker):
    result = json.loads(vla("bench", "delay", "--episodes", "3", "--delays-ms", "200", "--json"))
    success = {point["mode"]: point["success_rate"] for point in result["points"]}
    assert success["async with prefix"] == 1 > success["sync"]
    assert all(row["success_rate"] < 0.5 for row in result["spoilt_inputs"])
    assert (Path(result["out"]) / "delay.png").is_file()


class Watcher:
    """Leaves its rate and its camera's size to the robot, and notes the brightness of the frames in each request."""

    spec = spec(cameras={"eye": (0, 0)}, history_ticks=1)

    def __init__(self):
        self.seen = set()

    def check_task(self, task):
        pass

    def new_memory(self):
        return None

    def predict_batch(self, requests, memories):
        for request in requests:
            self.seen.add(tuple(int(own.images["eye"].max()) for own in (*request.history, request.observation)))
        return np.zeros((len(requests), self.spec.chunk_steps, 2))


@pytest.mark.parametrize(("spoilt", "brightness"), [(None, 77), ("image blanked", 0)])
def test_the_delay_benchmark_fits_its_simulator_to_the_policy_and_spoils_every_frame(spoilt, brightness):
    arguments = EngineOptions(policy=f"{__name__}:Watcher"), "toy_envs:toy/Puck-v0"
    (policy := delay._of_this_worker(*arguments)[0].policy).seen.clear()
    counts = delay._play(*arguments, (delay.Point("async", 0, spoilt), range(1)))
    assert (counts["running"], counts["starved"], policy.seen) == (40, 0, {(brightness, brightness)})


def test_the_fleet_benchmark_fits_its_simulator_to_the_policy():
    recording = fleet.record(PolicyRunner(policy := Watcher()), "toy_envs:toy/Puck-v0")
    assert (recording.spec.cameras, policy.seen) == ({"eye": (30, 40)}, {(77, 77)})


def test_a_benchmarks_server_gets_its_options(vla, monkeypatch):
    options, got = {"policy_options": {"seed": 3, "name": "7", "inner": {"on": True}}, "max_batch": 1}, {}
    monkeypatch.setattr(serving, "serve", lambda on_ready, **given: got.update(given))
    vla("serve", *as_arguments(options | {"portable": True, "insecure": False, "model": None}))
    assert got == options | {"portable": True}


def test_bench_text_pairs_constrained_answers_with_free_ones(vla, model):
    sizes = "--prompts", "1", "--max-tokens", "12", "--out", "run"
    table = vla("bench", "text", "--structured", "--model", model, "--draft", "lookup", *sizes)
    rows = json.loads(Path("run/text.json").read_text())["structured"]
    assert [row["speculation"] for row in rows] == ["off", "auto"] * 3
    assert all(
        row["ratio"] == row["constrained"] / row["free"] and row["tokens"] > row["fixed_tokens"] for row in rows[2:]
    )
    assert rows[0]["fixed_tokens"] > 0
    assert "one string" in table


def test_bench_text(vla, model, one_worker, served_once):
    sizes = "--prompts", "1", "--max-tokens", "8", "--concurrent", "2", "--out", "run"
    peer = served_once(model=model, http="127.0.0.1:0")
    table = vla("bench", "text", "--model", model, "--draft", model, "--peer-url", peer["http"], *sizes)
    result = json.loads(Path("run/text.json").read_text())
    runs = [run for run in result["runs"] if run["dtype"] != "bfloat16"]
    assert [(run["prompts_equal_to_plain"], run["prompt_tokens"]) for run in runs] == [
        (1, runs[0]["prompt_tokens"])
    ] * 6
    assert [(row["group"], row["ratio"] > 0) for row in result["groups"]] == [("chat", True), ("together", True)]
    assert result["draft_step"]["ms"] > 0
    assert "prompt lookup" in table


def test_int8_weights_are_near_but_not_exact(model):
    quality = Contender(OURS, "int8", model, "lookup", "cpu").quality(["Hello", "Why?"], 40)
    assert (quality["same_choice"] > 0.8, 0 < quality["divergence_nats"] < 0.02) == (True, True)


def test_bench_load(vla, model, one_worker):
    sizes = ["--loads", "1", "4", "--mix-loads", "2", "--depths", "2", "--requests", "2", "--max-tokens", "8", "--json"]
    result = json.loads(vla("bench", "load", "--model", model, "--draft", model, *sizes))
    assert {run["same_tokens"] for run in result["runs"]} == {1}
    accepted = {run["mode"]: sum(run["accepted"].values()) for run in result["runs"]}
    assert accepted["off"] == 0 < accepted["model 2"]
    assert [row["concurrent"] for row in result["planner"]] == [1, 4, 2]
    assert all(row["tokens_per_second"] > 0 for row in result["batch_of_16"])
    assert (Path(result["out"]) / "load.png").is_file()


def test_bench_fleet(vla, tmp_path, monkeypatch):
    monkeypatch.setattr(fleet, "RECORDED_EPISODES", 1)
    monkeypatch.setattr(fleet, "ENDURING_ROBOTS", 2)
    counts = []

    def gather(robots):
        counts.append([robot.result() for robot in robots])
        return replay.gather(robots)

    monkeypatch.setattr(fleet, "gather", gather)
    model = save_text_model(tmp_path / "model", max_position_embeddings=8192)
    sizes = "--robots", "2", "--seconds", "1", "--minutes", "0.02", "--model", model, "--json"
    result = json.loads(vla("bench", "fleet", "--parts", "capacity", "overhead", "client", "endurance", *sizes))
    assert [(point["mode"], point["robots"]) for point in result["points"]] == [(fleet.OURS, 2), (fleet.BASELINE, 2)]
    # How many ticks starve depends on the machine, so each figure is held to what its own robots counted.
    for point, robots in zip(result["points"], counts[:2], strict=True):
        assert all(0 < robot["moving"] <= robot["ticks"] for robot in robots)
        ticks = sum(robot["ticks"] for robot in robots)
        starved = sum(robot["ticks"] - robot["moving"] for robot in robots)
        assert point["starved_tick_rate"] == pytest.approx(starved / ticks)
        assert result["most_robots_under_1_percent"][point["mode"]] == (2 if point["starved_tick_rate"] < 0.01 else 0)
    assert (
        min(result["overhead"][0]["p50_ms"], result["client"]["import_s"], result["endurance"]["tokens_per_second"]) > 0
    )
    assert (Path(result["out"]) / "fleet.png").is_file()


class ScriptedClient:
    """Ticks eight times a second on a scripted clock. It holds for a second, and then on every `period`-th tick."""

    def __init__(self, clock, period):
        self.clock = clock
        self.period = period
        self.counts = {"ticks": 0, "moving_ticks": 0}

    def __enter__(self):
        self.clock.now_s = 0  # The robots run one after another, and each starts at the same time.
        return self

    def __exit__(self, *_):
        pass

    def ticks(self):
        while True:
            self.clock.sleep(1 / 8)
            yield

    def act(self, state, images):
        self.counts["ticks"] += 1
        if self.counts["ticks"] > 8 and self.counts["ticks"] % self.period:
            self.counts["moving_ticks"] += 1

    def status(self):
        return dict(self.counts)

    def pause(self):
        pass

    def resume(self):
        pass


class ScriptedClock:
    now_s = 0

    def monotonic(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds


def test_a_fleets_starved_ticks_are_counted_once_it_has_settled(monkeypatch):
    clock = ScriptedClock()
    clients = iter([ScriptedClient(clock, period=4), ScriptedClient(clock, period=2)])
    monkeypatch.setattr(replay, "time", clock)
    monkeypatch.setattr(replay, "PolicyClient", lambda *_, **__: next(clients))
    recording = replay.Recording(Rail.spec, "go", [SimpleNamespace(state=None, images={})])
    with ThreadPoolExecutor(1) as pool:
        robots, _ = replay.start_robots(pool, recording, "unused", count=2, seconds=1)
        assert replay.gather(robots) == {"robots": 2, "starved_tick_rate": (2 + 4) / 16, "worst_robot": 4 / 8}


def test_bench_soak(vla, model, served_once, monkeypatch):
    monkeypatch.setattr(soak, "served", lambda **options: nullcontext(served_once(**options)))
    monkeypatch.setattr(soak, "STAGES", 2)
    last = json.loads(vla("bench", "soak", "--model", model, "--requests", "60", "--json"))["stages"][-1]
    assert (last["requests"], last["still_running"], last["cache_held_tokens"]) == (60, 0, 0)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_spec_bench_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    questions = [("math", "1+1?"), ("math", "2+2?"), ("writing", "Grüße\u2028!")]
    lines = [json.dumps({"category": kind, "turns": [text, "more"]}, ensure_ascii=False) for kind, text in questions]
    (file := tmp_path / "question.jsonl").write_text("\n".join(lines) + "\n\n", encoding, newline=newline)
    assert read_spec_bench(str(file)) == [("conversation", text) for text in ("1+1?", "Grüße\u2028!", "2+2?")]


@pytest.mark.parametrize("line", ["{", "[]", '{"turns": "a"}', '{"turns": []}', '{"turns": [1]}'])
def test_a_bad_line_of_a_spec_bench_file_is_named(tmp_path, line):
    (file := tmp_path / "question.jsonl").write_text('{"turns": ["a"]}\n' + line)
    with pytest.raises(InputError, match="Line 2"):
        read_spec_bench(str(file))
