"""--record and --rerun, read back by LeRobot and by Rerun."""

import json
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from probes import SPEC, driven
from processes import eventually, running
from vla_envs.conveyor.simulator import Conveyor

from vla_runtime import InputError, run_rollout
from vla_runtime.contracts import Observation
from vla_runtime.control.trace import Frame, TickRecord
from vla_runtime.recording import recorder as recorders
from vla_runtime.recording.messages import Opening
from vla_runtime.recording.writer import Writer

LeRobotDataset = pytest.importorskip("lerobot.datasets").LeRobotDataset
pytestmark = pytest.mark.usefixtures("scratch_folder")
TASK = "put the red block in the left bin"


def opened(folder):
    return LeRobotDataset("local/any", root=folder, video_backend="pyav")


def column(dataset, name):
    return np.array(dataset.hf_dataset.with_format("numpy")[name][:])


def notes(folder):
    return [json.loads(path.read_text()) for path in sorted(Path(folder, "meta/vla_episodes").iterdir())]


def shown_seconds(file, entity):
    chunks = pytest.importorskip("rerun.chunk").RrdReader(file).stream()
    batches = [chunk.to_record_batch() for chunk in chunks if chunk.entity_path == entity]
    return sorted(time.value / 1e9 for batch in batches for time in batch["time"])


def frame(number, episode=0, shape=(24, 32)):
    seen = Observation(images={"top": np.full((*shape, 3), number, np.uint8)}, state=np.zeros(3), task="go")
    tick = TickRecord(command=np.full(4, float(number)), request_id=0, limited=False, lateness_ns=0)
    return Frame(
        episode=episode, number=number, observation=seen, tick=tick, chunk_step=0, latency_ns=0, plan=np.zeros((2, 4))
    )


def test_a_rollout_is_recorded_tick_for_tick(forked_children):
    report = run_rollout(
        task=TASK, episodes=2, clock="virtual", latency_ms=50, record="demos", rerun="run.rrd", pictures=False
    )
    dataset, lengths = opened("demos"), [episode["ticks"] for episode in report["by_episode"]]
    assert (dataset.num_episodes, len(dataset), dataset.fps) == (2, sum(lengths), Conveyor.spec.rate_hz)
    assert dataset.features["action"]["names"] == [axis.name for axis in Conveyor.spec.axes]

    world, actions = Conveyor(), column(dataset, "action")
    world.reset(0, TASK)
    for index in range(12):  # each row holds what was seen before its action
        row, seen = dataset[index], world.observe()
        pixels = (row["observation.images.front"] * 255).round().permute(1, 2, 0).numpy()
        assert (row["task"], np.abs(pixels - seen.images["front"]).mean() < 0.01) == (TASK, True)
        np.testing.assert_allclose(row["observation.state"], seen.state, atol=1e-4)
        world.send_action(actions[index])

    index, step, latency = (column(dataset, f"chunk.{name}") for name in ("index", "step", "latency_ms"))
    assert (index[:5].tolist(), step[:5].tolist()) == ([-1, -1, 0, 0, 0], [-1, -1, 2, 3, 4])  # 50 ms is 2 ticks
    assert set(latency[index >= 0]) == {50}
    ends = (np.cumsum(lengths) - 1).tolist()
    assert [np.flatnonzero(column(dataset, f"next.{name}")).tolist() for name in ("done", "success")] == [ends, ends]
    assert [note["outcome"] for note in notes("demos")] == ["success", "success"]
    (checkpoint,) = notes("demos")[0]["checkpoints"]
    assert (len(checkpoint["fingerprint"]), checkpoint["first_frame"]) == (64, 2)

    stats = subprocess.run([sys.executable, "-m", "rerun", "rrd", "print", "run.rrd"], capture_output=True, text=True)
    assert all(path in stats.stdout for path in ("/cameras/front", "/plan", "/timing/chunk_latency_ms", "/command"))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_a_run_that_is_cut_short_keeps_its_finished_episodes(ending):
    arguments = "rollout", "--policy", "expert", "--episodes", "1000", "--record", "demos"
    with running(*arguments, stderr=subprocess.PIPE) as process:
        while "episode 3" not in (line := process.stderr.readline()):
            assert line
        process.send_signal(ending)
        process.stderr.read()  # the writer holds it open too
    dataset = opened("demos")
    assert column(dataset, "next.success").sum() == dataset.num_episodes >= 3
    assert not list(Path("demos").rglob("*.png"))


def test_a_robot_is_recorded_up_to_its_last_tick(endpoint, forked_children):
    with driven(endpoint, record="demos") as probe:
        probe.runs()
    dataset = opened("demos")
    moves = column(dataset, "action")[column(dataset, "chunk.index") >= 0]
    np.testing.assert_allclose(moves, np.array(probe.moves())[:, 1:], rtol=1e-6)
    assert json.loads(Path("demos/meta/vla_recording.json").read_text()) == {"format_version": 1}
    checkpoint = next(one for note in notes("demos") for one in note["checkpoints"])
    assert checkpoint["fingerprint"]
    assert checkpoint["first_frame"] == column(dataset, "frame_index")[column(dataset, "chunk.index") >= 0][0]


def test_each_episode_lists_the_weights_that_moved_the_robot_and_where_they_began(forked_children):
    episodes = [["hold", "old", "missed", "old", "new", "hold", "new", "old"], ["old", None], ["hold"]]
    with recorders.Recorder("demos", None).start(SPEC, "probe", may_wait=False, hardware=True) as recorder:
        for episode, sources in enumerate(episodes):
            for number, source in enumerate(sources):
                played = frame(number, episode)
                if source == "hold":
                    recorder.add(replace(played, tick=replace(played.tick, request_id=None)))
                elif source != "missed":
                    recorder.add(replace(played, fingerprint=source))
    listed = [[(one["fingerprint"], one["first_frame"]) for one in note["checkpoints"]] for note in notes("demos")]
    assert listed == [[("old", 1), ("new", 4), ("old", 7)], [("old", 0), (None, 1)], []]
    assert [note["episode_index"] for note in notes("demos")] == [0, 1, 2]


def test_on_hardware_each_episode_is_safe_at_once_and_missed_ticks_are_holds(forked_children):
    shape = 240, 320  # large enough to be video
    recorder = recorders.Recorder("demos", None)
    with recorder.start(replace(SPEC, cameras={"top": shape}), "probe", may_wait=False, hardware=True):
        for number, episode in [(10, 0), (11, 0), (14, 0), (90, 1), (91, 1)]:
            recorder.add(frame(number, episode, shape))
        eventually(lambda: json.loads(Path("demos/meta/info.json").read_text())["total_episodes"])
        assert len(opened("demos")) == 5
    dataset = opened("demos")
    assert column(dataset, "episode_index").tolist() == [0, 0, 0, 0, 0, 1, 1]
    assert column(dataset, "action")[:, 0].tolist() == [10, 11, 11, 11, 14, 90, 91]
    assert column(dataset, "chunk.index").tolist() == [0, 0, -1, -1, 0, 0, 0]
    assert dataset.features["observation.images.top"]["dtype"] == "video"
    assert abs(dataset[5]["observation.images.top"].mean() * 255 - 90) < 3


def test_a_pause_is_shown_in_real_time_and_is_not_recorded(forked_children):
    with recorders.Recorder("demos", "run.rrd").start(SPEC, "probe", may_wait=False, hardware=True) as recorder:
        recorder.add(frame(0))
        recorder.show(frame(1))
        recorder.show(frame(30))
        recorder.add(frame(90))
    dataset = opened("demos")
    assert column(dataset, "action")[:, 0].tolist() == [0, 90]
    assert column(dataset, "episode_index").tolist() == [0, 1]
    assert shown_seconds("run.rrd", "/cameras/top") == pytest.approx([0, 1 / 30, 1, 3], abs=1e-5)


def test_a_rollout_continues_its_dataset(forked_children):
    options = {"policy": "expert", "episodes": 1, "record": "demos", "append": True, "pictures": False}
    reports = [run_rollout(seed=seed, **options) for seed in (0, 1)]
    lengths = [report["by_episode"][0]["ticks"] for report in reports]
    assert np.bincount(column(opened("demos"), "episode_index")).tolist() == lengths
    with pytest.raises(InputError, match="add --append"):
        run_rollout("expert", record="demos")


def test_a_writer_that_falls_behind_costs_frames_and_never_time(caplog):
    writer = Writer(Opening("rerun", "run.rrd", SPEC, "probe", False), may_wait=False, max_backlog_bytes=10_000)
    for number in range(50):  # it is still starting
        writer.add(frame(number))
    assert (writer.close(), writer.dropped_frames) == ("", 46)
    assert "46 ticks are missing" in caplog.text


def test_a_run_that_recorded_nothing_leaves_nothing_in_the_way(forked_children):
    Path("disk").mkdir()
    Path("link").symlink_to("disk")
    with recorders.Recorder("link", "run.rrd").start(SPEC, "probe", may_wait=False, hardware=True):
        assert Path("disk/meta").is_dir()
    assert [path.name for path in Path().iterdir()] == ["link"]


def test_a_writer_that_fails_is_reported_at_the_end():
    with (
        pytest.raises(OSError, match=r"Cannot record to run\.rrd \(ValueError"),
        recorders.Recorder(None, "run.rrd").start(SPEC, "probe", may_wait=True, hardware=False) as recorder,
    ):
        recorder.add(replace(frame(0), plan=np.zeros((2, 9))))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"record": "old"}, "old is not empty.*another --record"),
        ({"record": "old/notes.rrd"}, "not a writable folder"),
        ({"record": "new", "out": "new/report"}, "must not be the dataset's folder"),
        ({"record": "old", "append": True}, "has no meta/info.json"),
        ({"append": True}, "--append needs --record"),
        ({"rerun": "old/notes.rrd"}, "exists"),
        ({"rerun": "run.mp4"}, r"ends in \.rrd"),
        ({"policy": "expert", "env": "toys:Rail"}, "no scripted expert"),
    ],
)
def test_nothing_is_overwritten(options, cause):
    Path("old").mkdir()
    Path("old/notes.rrd").write_text("mine")
    with pytest.raises(InputError, match=cause):
        run_rollout(**options)
    assert [(str(path), path.is_dir() or path.read_text()) for path in sorted(Path().rglob("*"))] == [
        ("old", True),
        ("old/notes.rrd", "mine"),
    ]
