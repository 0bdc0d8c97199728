"""`vla replay`, on datasets from LeRobot's own writer."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("lerobot")

import tiny_lerobot as tiny
from lerobot.datasets import LeRobotDataset
from matplotlib.figure import Figure
from PIL import Image
from vla_envs.conveyor.simulator import Conveyor

from vla_runtime import InputError, replay_dataset, train_drafter
from vla_runtime.cli.main import main
from vla_runtime.config import EngineOptions
from vla_runtime.contracts import PolicySpec
from vla_runtime.engine.policy import PolicyRunner

pytestmark = pytest.mark.usefixtures("scratch_folder")
LIFT = r"$\lift{$"  # As mathematics, this does not parse.
GRIP = "grip\x1b[2J"
TASKS = (r"pay $5 or \$ $\frac{$", "wave\x1b]0;title\x07 你好")
LENGTHS = (6, 3)
SPY = f"{__name__}:Spy"


class Spy:
    """Its lift is 0.5 too high, and it never grips. It lists its axes and its state in another order than the data."""

    def __init__(self, faults_from=1e9, refuses="", **changes):
        spec = PolicySpec(
            rate_hz=10,
            action_names=(GRIP, LIFT),
            state_names=("episode", "height"),
            cameras={"top": (8, 12)},
            chunk_steps=7,
            replan_steps=4,
        )
        self.spec = replace(spec, **changes)
        self._faults_from = faults_from
        self._refuses = refuses
        Spy.seen = []  # Each request, with the ticks that the memory held by then.

    def check_task(self, task):
        if self._refuses and self._refuses in task:
            raise InputError(f"It cannot {task}.")

    def new_memory(self):
        return []

    def predict_batch(self, requests, memories):
        (request,), (memory,) = requests, memories
        memory.append(request.tick)
        Spy.seen.append((request, list(memory)))
        height = request.observation.state[1]
        if height >= self._faults_from:
            raise RuntimeError(f"too high to {request.observation.task}")
        steps = np.arange(self.spec.chunk_steps)
        return [np.stack([0 * steps, height + steps + 0.5], axis=1)]


def vector(width, names=None):
    return {"dtype": "float32", "shape": (width,), "names": names}


def camera(height, width):
    return {"dtype": "image", "shape": (height, width, 3), "names": ["height", "width", "channels"]}


def write_dataset(root, features):
    """On tick t of episode e, the lift and the height are 100 e + t, the grip is t, and each pixel is 10 t."""
    writer = LeRobotDataset.create("local/test", 10, features, root)
    for episode, length in enumerate(LENGTHS):
        for tick in range(length):
            height = 100 * episode + tick
            frame = {
                "task": TASKS[episode],
                "action": np.float32([height, tick]),
                "observation.state": np.float32([height, episode]),
                "observation.images.top": np.full((8, 12, 3), 10 * tick, np.uint8),
                "observation.environment_state": np.float32([7]),
            }
            writer.add_frame({key: frame[key] for key in ("task", *features)})
        writer.save_episode()
    writer.finalize()
    return str(root)


@pytest.fixture(scope="module")
def ramps(tmp_path_factory):
    features = {
        "action": vector(2, [LIFT, GRIP]),
        "observation.state": vector(2, ["height", "episode"]),
        "observation.images.top": camera(8, 12),
    }
    return write_dataset(tmp_path_factory.mktemp("data") / "ramps", features)


@pytest.fixture(scope="module")
def unnamed(tmp_path_factory):
    features = {"action": vector(2), "observation.state": vector(2), "observation.environment_state": vector(1)}
    return write_dataset(tmp_path_factory.mktemp("data") / "unnamed", features)


@pytest.fixture
def no_plot(monkeypatch):
    """Drawing takes longer than all the rest."""
    monkeypatch.setattr("vla_runtime.rollout.replay.plot.write_plot", lambda *_: None)


def test_the_error_is_exact_and_goes_by_the_axes_names(ramps, tmp_path, capsys, monkeypatch):
    figures = []
    save = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, *a, **k: (figures.append(figure), save(figure, *a, **k)))
    assert main(["replay", ramps, "--policy", SPY, "--out", "out", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)

    # The grips are 0 to 5 and 0 to 2. A step past an episode's end would spoil the lift's error.
    assert report["mean_absolute_error"] == {LIFT: 0.5, GRIP: 18 / 9}
    assert report["max_absolute_error"] == {LIFT: 0.5, GRIP: 5}
    # Holding is off by 0, 1, 2, 3, then by 1, 2, and in the second episode by 0, 1, 2.
    assert report["baseline_mean_absolute_error"] == {LIFT: 12 / 9, GRIP: 12 / 9}
    assert [episode["mean_absolute_error"][GRIP] for episode in report["by_episode"]] == [2.5, 1]
    assert [report[key] for key in ("frames", "compared_frames", "chunks", "faults")] == [9, 9, 3, 0]
    assert [report[key] for key in ("format_version", "failure", "unchecked")] == [1, None, []]
    assert report["fingerprint"] == PolicyRunner.load(EngineOptions(policy=SPY), fingerprinted=True).fingerprint
    assert json.loads((tmp_path / "out/replay.json").read_text()) == report

    with Image.open(tmp_path / "out/replay.png") as picture:
        assert picture.format == "PNG"
    assert [axes.get_title("left") for axes in figures[0].axes[::2]] == [LIFT, "grip [2J"]
    assert figures[0].get_suptitle().endswith(f"Episode 0, the worst: {TASKS[0]}")


def test_history_and_memory_stay_within_an_episode(ramps, no_plot):
    replay_dataset(ramps, SPY, policy_options={"history_ticks": 2})
    heights = [[seen.state[1] for seen in (*request.history, request.observation)] for request, _ in Spy.seen]
    assert heights == [[0, 0, 0], [2, 3, 4], [100, 100, 100]]
    assert [seen.images["top"].max() for seen in Spy.seen[1][0].history] == [20, 30]
    assert [memory for _, memory in Spy.seen] == [[0], [0, 4], [0]]
    assert [request.observation.task for request, _ in Spy.seen] == [TASKS[0], TASKS[0], TASKS[1]]
    assert not any(len(request.prefix) for request, _ in Spy.seen)


def test_episodes_the_task_and_the_cameras_can_be_chosen(ramps, no_plot, capsys):
    camera = ["--policy-option", "cameras.wrist=[12, 12]", "--rename-camera", "top=wrist", "--resize-cameras", "pad"]
    assert main(["replay", ramps, "--policy", SPY, "--episodes", "1", "--task", "rise", *camera]) == 0
    assert [request.observation.task for request, _ in Spy.seen] == ["rise", "rise"]
    assert Spy.seen[1][0].observation.images["wrist"][:, 0, 0].tolist() == [0] * 2 + [40] * 8 + [0] * 2
    shown = capsys.readouterr().out
    assert shown.splitlines()[2].split() == ["grip", "[2J", "2.5", "1.5", "1.67", "5"]
    assert "6 of 6 frames" in shown


def test_faults_are_counted_and_left_out_of_both_errors(ramps, no_plot, capsys):
    assert main(["replay", ramps, "--policy", SPY, "--policy-option", "faults_from=100", "--out", "out"]) == 0
    shown = capsys.readouterr().out
    assert "1 of 3 chunks" in shown and "episode 1, frame 0: RuntimeError: too high" in shown
    assert "\x1b" not in shown
    report = replay_dataset(ramps, SPY, policy_options={"faults_from": 4})
    assert (report["faults"], report["compared_frames"], report["failure"]) == (2, 4, None)
    assert report["mean_absolute_error"][GRIP] == report["baseline_mean_absolute_error"][GRIP] == 1.5


def test_a_replay_fails_if_every_chunk_faults(ramps, tmp_path, capsys):
    assert main(["replay", ramps, "--policy", SPY, "--policy-option", "faults_from=0", "--out", "out", "--json"]) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out)["mean_absolute_error"] == {LIFT: None, GRIP: None}
    assert "error: Every chunk faulted" in printed.err and "too high" in printed.err
    assert (tmp_path / "out/replay.png").is_file()


def test_unnamed_values_are_taken_in_order_with_a_warning(unnamed, no_plot, caplog):
    report = replay_dataset(unnamed, SPY, policy_options={"cameras": {}})
    assert report["by_episode"][1]["mean_absolute_error"][GRIP] == 101  # It is now compared with the first column.
    assert report["unchecked"] == ["axes' order", "state's order"]
    assert "does not say its axes' order" in caplog.text
    assert Spy.seen[-1][0].observation.state.tolist() == [100, 1]  # The policy does not read the scene.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--policy-option", "rate_hz=30"], "recorded at 30 Hz"),
        (["--policy-option", 'action_names=["a", "b"]'], "axes: policy ['a', 'b']"),
        (["--policy-option", "cameras.wrist=[8, 12]"], "--rename-camera"),
        (["--policy-option", "cameras.top=[4, 4]"], "--resize-cameras"),
        (["--policy-option", "refuses=wave"], "of episode 1: It cannot wave"),
        (["--rename-camera", "side=top"], "no camera 'side' to rename. It has: 'top'"),
        (["--episodes", "0"], "episodes must be"),
        (["--task", " "], "The task must have"),
    ],
)
def test_a_misfit_is_refused_before_any_chunk(ramps, tmp_path, capsys, arguments, message):
    Spy.seen = []
    assert main(["replay", ramps, "--policy", SPY, *arguments]) == 2
    complaint = capsys.readouterr().err
    assert message in complaint and "\x1b" not in complaint
    assert not Spy.seen and not (tmp_path / "outputs").exists()


def test_a_dataset_that_cannot_be_read_is_named(ramps, tmp_path):
    with pytest.raises(InputError, match="no folder"):
        replay_dataset(tmp_path / "missing", SPY)
    damaged = shutil.copytree(ramps, tmp_path / "damaged")
    next(damaged.glob("data/*/*")).write_bytes(b"PAR1")
    with pytest.raises(InputError, match="cannot read"):
        replay_dataset(damaged, SPY)


def test_a_lerobot_policy_with_history_is_replayed(unnamed, tmp_path, no_plot):
    tiny.save_diffusion(tmp_path / "policy", cameras={}, state=2, action=2, scene=1)
    report = replay_dataset(unnamed, tmp_path / "policy")
    assert (report["chunks"], report["faults"], report["compared_frames"]) == (2, 0, 9)
    # The policy's statistics keep its actions between -3 and 10, and the second episode's lift is about 101.
    assert 91 < report["by_episode"][1]["mean_absolute_error"]["action.0"] < 104


@pytest.fixture(scope="module")
def demonstrations(tmp_path_factory):
    """The start of two of the expert's episodes."""
    root = tmp_path_factory.mktemp("conveyor") / "demos"
    world = Conveyor()
    axes = [axis.name for axis in world.spec.axes]
    features = {
        "action": vector(len(axes), axes),
        "observation.state": vector(len(world.spec.state_names), list(world.spec.state_names)),
        "observation.images.front": camera(*world.spec.cameras["front"]),
    }
    writer = LeRobotDataset.create("local/test", world.spec.rate_hz, features, root)
    for seed in range(2):
        world.reset(seed)
        for _ in range(16):
            seen = world.observe()
            action = np.float32(world.expert_action())
            frame = {"observation.state": np.float32(seen.state), "observation.images.front": seen.images["front"]}
            writer.add_frame(frame | {"action": action, "task": seen.task})
            world.send_action(action)
        writer.save_episode()
    writer.finalize()
    return root


def test_a_head_learns_on_one_episode_of_a_dataset_and_is_tried_on_the_other(demonstrations, tmp_path):
    report = train_drafter(policy="reference", dataset=demonstrations, out=tmp_path / "head", epochs=1)
    assert report["tokens"] > 100 and report["held_out_tokens"] > 100
    assert report["tokens_per_pass_untrained"] > 2
    assert sorted(file.name for file in (tmp_path / "head").iterdir()) == ["config.json", "model.safetensors"]


def test_the_shipped_policies_beat_holding_on_the_experts_actions(demonstrations, no_plot):
    for policy in ("reference", "reference-flow"):
        report = replay_dataset(demonstrations, policy, backend="torch")
        assert report["faults"] == 0
        assert sum(report["mean_absolute_error"].values()) < sum(report["baseline_mean_absolute_error"].values()) / 2
