"""No crash and no full disk costs a finished episode, and --append goes on from whatever they leave."""

import errno
import itertools
import json
import os
import shutil
import sys
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from probes import SPEC
from processes import eventually
from pyarrow import parquet

from vla_runtime import InputError, run_rollout
from vla_runtime.contracts import Axis, Observation, RobotSpec
from vla_runtime.control.trace import Frame, TickRecord
from vla_runtime.recording.dataset import DatasetSink
from vla_runtime.recording.messages import STAGING, EpisodeEnd, Opening
from vla_runtime.recording.recorder import Recorder
from vla_runtime.recording.unsaved import Unsaved
from vla_runtime.recording.writer import Writer

datasets = pytest.importorskip("lerobot.datasets")
pytestmark = pytest.mark.usefixtures("scratch_folder")
RELEASED = Path(__file__).parents[1] / "support/released/recording"
ROBOT = replace(SPEC, cameras={"top": (24, 32), "side": (162, 160)})  # One is kept as PNG, and one as video.
TICKS = 3
WRITES = {"open", "write", "flush", "close", "__exit__", "fsync", "mkdir", "replace", "unlink", "rmdir"}


def ticks(episode, robot=ROBOT, count=TICKS):
    """The pictures, the state and the action all say which episode and tick they are of."""
    for number in range(count):
        value = (episode * TICKS + number) * 10 % 250
        images = {name: np.full((*shape, 3), value, np.uint8) for name, shape in robot.cameras.items()}
        seen = Observation(images=images, state=np.full(len(robot.state_names), value), task=f"task {episode}")
        tick = TickRecord(command=np.full(len(robot.axes), value), request_id=0, limited=False, lateness_ns=0)
        plan = np.zeros((0, len(robot.axes)))
        yield Frame(episode=episode, number=number, observation=seen, tick=tick, chunk_step=0, latency_ns=0, plan=plan)


def record(folder, episodes, robot=ROBOT, on_saved=lambda: None):
    with closing(DatasetSink(Opening("dataset", str(folder), robot, "probe", hardware=False, append=True))) as sink:
        for episode in episodes:
            for frame in ticks(episode, robot):
                sink.add(frame)
            sink.end_episode("success")
            on_saved()


def opened(folder):
    # LeRobot's cache goes by path and time, so each look gets a path of its own.
    copy = next(path for number in itertools.count() if not (path := Path(f"look-{number}")).exists())
    return datasets.LeRobotDataset("local/any", root=shutil.copytree(folder, copy), video_backend="pyav")


def whole_episodes(folder, exact=False):
    """Reads every frame that training would, and gives how many episodes LeRobot counts."""
    dataset = opened(folder)
    listed = len(dataset.meta.episodes)
    assert len(dataset) == dataset.num_episodes * TICKS
    assert list(dataset.meta.episodes["dataset_to_index"]) == [(episode + 1) * TICKS for episode in range(listed)]
    for index in range(listed * TICKS):
        row = dataset[index]
        assert (row["index"], row["action"][0], row["task"]) == (index, index * 10, f"task {index // TICKS}")
        assert all(abs(row[key].mean() * 255 - index * 10) < 3 for key in dataset.meta.camera_keys)
    if exact:
        values = np.arange(len(dataset)) * 10
        assert len(dataset.hf_dataset) == len(dataset) == listed * TICKS
        for key, scale in {"action": 1, **dict.fromkeys(dataset.meta.camera_keys, 255)}.items():
            found = [dataset.meta.stats[key][name].flat[0] * scale for name in ("min", "max", "mean", "std")]
            assert found == pytest.approx([values.min(), values.max(), values.mean(), values.std()])
    return dataset.num_episodes


def files(folder):
    """What a reader of the dataset can see."""
    paths = (path for path in sorted(Path(folder).rglob("*")) if path.is_file() and STAGING not in path.parts)
    return tuple((str(path.relative_to(folder)), path.read_bytes()) for path in paths)


def counted(folder):
    info = Path(folder, "meta/info.json")
    return json.loads(info.read_text())["total_episodes"] if info.exists() else 0


@contextmanager
def before_each_write(act):
    """Calls `act` before each call that Python makes to the file system. It stops once `act` has raised."""

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in WRITES:
            owner = function.__self__
            if getattr(owner, "__name__", "") in ("posix", "io", "_io") or hasattr(owner, "raw"):
                act()

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_a_cut_before_any_write_leaves_every_finished_episode_and_can_be_continued():
    saved = []
    cuts = {}

    def cut():
        if Path("demos").exists() and (state := (files("demos"), len(saved))) not in cuts:
            cuts[state] = shutil.copytree("demos", f"cut-{len(cuts)}")

    with before_each_write(cut):
        record("demos", range(2), on_saved=lambda: saved.append(True))
    assert len(cuts) > 12  # Each episode brings seven files.
    for (_, finished), folder in cuts.items():
        if counted(folder) or finished:
            assert whole_episodes(folder) in (finished, finished + 1)
        record(folder, [])
        kept = counted(folder)
        assert kept >= finished
        record(folder, [kept])
        assert whole_episodes(folder, exact=True) == kept + 1
        assert not Path(folder, STAGING).exists()
        assert len(list(Path(folder, "meta/vla_episodes").iterdir())) == kept + 1


def test_a_full_disk_at_any_write_leaves_every_finished_episode():
    record("first", [0])
    outcomes = {}
    for failing in itertools.count():
        folder = shutil.copytree("first", f"full-{failing}")
        writes = itertools.count()
        saved = []

        def fill(writes=writes, failing=failing):
            if next(writes) == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        sink = DatasetSink(Opening("dataset", folder, ROBOT, "probe", hardware=False, append=True))
        with closing(sink), suppress(OSError), before_each_write(fill):
            for frame in ticks(1):
                sink.add(frame)
            sink.end_episode("success")
            saved.append(True)
        if (state := files(folder)) not in outcomes:
            outcomes[state] = whole_episodes(folder)
        assert outcomes[state] >= 1 + len(saved)
        if next(writes) <= failing:
            break
    assert failing > 30
    assert set(outcomes.values()) == {1, 2}


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux sets the limits of another process.")
@pytest.mark.parametrize("camera", ["top", "side"])
def test_a_write_that_fails_inside_an_encoder_is_one_clear_error(camera, writers, capfd):
    robot = replace(ROBOT, cameras={camera: ROBOT.cameras[camera]})
    record("demos", [0], robot)
    capfd.readouterr()
    writer = Writer(Opening("dataset", "demos", robot, "probe", hardware=False, append=True), may_wait=True)
    writer.wait_until_ready()
    for episode in (1, 2):
        for frame in ticks(episode, robot):
            writer.add(frame)
        writer.end_episode("success")
    before = files("demos")
    psutil.Process(writers[0].pid).rlimit(psutil.RLIMIT_FSIZE, (20_000, 20_000))
    noise = np.random.default_rng(0)
    for frame in ticks(3, robot, count=20):
        frame.observation.images[camera][:] = noise.integers(0, 256, (*robot.cameras[camera], 3))
        writer.add(frame)
    with pytest.raises(OSError, match=r"Cannot record to demos \(File too large\)\. It holds 3 whole episodes,"):
        writer.end_episode("success")
    writer.close()
    assert files("demos") == before
    assert capfd.readouterr().err == ""


@pytest.fixture
def writers(monkeypatch, forked_children):
    """The processes of the writers that are started from now on."""
    from vla_runtime.recording import writer

    started = []
    start_child = writer.start_child

    def start(*arguments, **options):
        started.append(start_child(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(writer, "start_child", start)
    return started


def test_a_rollout_whose_writer_is_killed_stops_and_has_reported_only_saved_episodes(writers):
    reported = []

    def note(episode):
        reported.append(episode["ticks"])
        if len(reported) == 2:
            writers[0].kill()

    with pytest.raises(OSError, match="It holds 2 whole episodes"):
        run_rollout("expert", episodes=50, record="demos", out="report", on_episode=note)
    assert list(opened("demos").meta.episodes["length"]) == reported
    assert json.loads(Path("report/report.json").read_text())["complete"] is False


def test_a_robot_whose_writer_is_killed_gets_another_and_loses_nothing(writers, caplog):
    with Recorder("demos", None).start(ROBOT, "probe", may_wait=False, hardware=True) as recorder:
        writers[0].kill()
        for frame in itertools.chain(ticks(0), ticks(1), ticks(2)):
            recorder.add(frame)
        eventually(lambda: counted("demos") == 2 and any(Path("demos", STAGING).iterdir()))
        with pytest.raises(InputError, match="Another run is writing"):
            Recorder("demos", None, append=True).start(ROBOT, "probe", may_wait=False, hardware=True)
        writers[1].kill()
        for frame in ticks(3):
            recorder.add(frame)
    assert whole_episodes("demos", exact=True) == 4
    assert caplog.text.count("another takes over. Nothing is lost.") == 2


def test_a_dropped_episode_leaves_no_trace_even_if_its_writer_is_killed(writers):
    with Recorder("demos", None).start(ROBOT, "probe", may_wait=False, hardware=True) as recorder:
        for episode in (7, 0, 8, 1, 9):
            for frame in ticks(episode):
                recorder.add(frame)
            if episode == 8:
                eventually(lambda: counted("demos") == 1 and any(Path("demos", STAGING).iterdir()))
                writers[0].kill()
            recorder.end_episode(is_dropped=episode > 1)
    assert whole_episodes("demos", exact=True) == 2
    assert list(opened("demos").meta.tasks.index) == ["task 0", "task 1"]
    assert len(list(Path("demos").rglob("*.mp4"))) == 2


@pytest.mark.parametrize(("found", "again"), [(7, ["a2", "end", "b1"]), (8, ["b1"])])
def test_a_new_writer_gets_the_newest_ticks_that_the_dataset_lacks(monkeypatch, found, again):
    monkeypatch.setattr("vla_runtime.recording.unsaved.KEPT_BYTES", 2)
    unsaved = Unsaved()
    unsaved.take(7)
    for message in [("a1", 1), ("a2", 1), (EpisodeEnd(), 0), ("b1", 1)]:
        unsaved.add(*message)
    assert unsaved.forgotten_ticks == 1
    assert [message if size else "end" for message, size in unsaved.take(found)] == again


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rate_hz": 10}, "its rate is 30 Hz, and this run's is 10 Hz"),
        ({"axes": SPEC.axes[::-1]}, r"its action has the names \['arm', .* this run's \['pixel', "),
        ({"cameras": {"top": (32, 24)}}, r"top has the shape \(24, 32, 3\), and this run's \(32, 24, 3\)"),
        ({"cameras": {"eye": (24, 32)}}, "it lacks observation.images.eye; this run lacks observation.images.top"),
    ],
)
def test_another_robot_is_not_appended(change, cause):
    record("demos", [0], SPEC)
    before = files("demos")
    with pytest.raises(InputError, match=cause):
        record("demos", [1], replace(SPEC, **change))
    assert files("demos") == before


def released_robot():
    info = json.loads((RELEASED / "meta/info.json").read_text())
    features = info["features"]
    cameras = [key for key in features if ".images." in key]
    return RobotSpec(
        rate_hz=info["fps"],
        axes=tuple(Axis(name, -1, 1) for name in features["action"]["names"]),
        state_names=tuple(features["observation.state"]["names"]),
        cameras={key.removeprefix("observation.images."): tuple(features[key]["shape"][:2]) for key in cameras},
    )


@pytest.mark.parametrize("crashed", [False, True])
def test_a_released_recording_is_continued(crashed):
    old = opened(RELEASED)
    folder = shutil.copytree(RELEASED, Path("demos"))
    if crashed:  # The release counted an episode before it closed the episode's files.
        for kind in ("data", "meta/episodes"):
            (folder / kind / "chunk-000/file-001.parquet").write_bytes(b"PAR1 and no footer")
        info = json.loads((folder / "meta/info.json").read_text())
        info |= {"total_episodes": 3, "total_frames": len(old) + 5}
        (folder / "meta/info.json").write_text(json.dumps(info))
        (folder / "meta/stats.json").write_text("")
    record(folder, [2], released_robot())
    new = opened(folder)
    assert (new.num_episodes, len(new), new.meta.stats["action"]["count"]) == (3, len(old) + TICKS, len(old) + TICKS)
    assert [new[index]["task"] for index in (0, len(old))] == [old[0]["task"], "task 2"]
    assert new[len(old) - 1]["observation.images.top"].equal(old[len(old) - 1]["observation.images.top"])
    assert new[len(old)]["action"][0] == 60


def correct(folder, episodes, robot):
    """A person drives on each episode's second tick."""
    opening = Opening("dataset", str(folder), robot, "probe", hardware=True, append=True, interventions=True)
    with closing(DatasetSink(opening)) as sink:
        for episode in episodes:
            for frame in ticks(episode, robot):
                sink.add(replace(frame, tick=replace(frame.tick, intervention=frame.number == 1)))
            sink.end_episode(None)


def interventions(dataset):
    return [index for index in range(len(dataset)) if dataset[index]["intervention"].item()]


def test_a_released_recording_takes_corrections_and_then_episodes_without_any():
    folder = shutil.copytree(RELEASED, Path("demos"))
    correct(folder, [2], released_robot())
    record(folder, [3], released_robot())
    old = parquet.read_table(RELEASED / "data")
    assert parquet.read_table(folder / "data").select(old.column_names).slice(0, len(old)).equals(old)
    new = opened(folder)
    assert (new.num_episodes, len(new), interventions(new)) == (4, len(old) + 2 * TICKS, [len(old) + 1])
    assert {stats["count"].item() for key, stats in new.meta.stats.items() if "images" not in key} == {len(new)}


def test_a_cut_while_the_column_for_interventions_is_added_loses_nothing():
    record("demos", range(2), SPEC)
    cuts = {}

    def cut():
        if (state := files("demos")) not in cuts:
            cuts[state] = shutil.copytree("demos", f"cut-{len(cuts)}")

    with before_each_write(cut):
        correct("demos", [], SPEC)
    assert len(cuts) == 4  # Before anything, and after info.json and each of the two files of rows.
    for folder in list(cuts.values())[1:]:
        assert whole_episodes(folder) == 2
        record(folder, [2], SPEC)
        assert (whole_episodes(folder, exact=True), interventions(opened(folder))) == (3, [])


@pytest.mark.parametrize("name", ["data/chunk-000/file-000.parquet", "meta/episodes/chunk-000/file-000.parquet"])
def test_a_damaged_dataset_is_left_as_it_is(name):
    folder = shutil.copytree(RELEASED, Path("demos"))
    (folder / name).write_bytes((folder / name).read_bytes()[:-100])
    before = files(folder)
    with pytest.raises(InputError, match="it is damaged"):
        record(folder, [2], released_robot())
    assert files(folder) == before


def test_files_and_row_groups_roll_over(monkeypatch):
    monkeypatch.setattr("vla_runtime.recording.store.EPISODES_PER_INDEX_FILE", 2)
    monkeypatch.setattr("vla_runtime.recording.episode.ROW_GROUP_BYTES", 1)
    record("demos", [0], SPEC)
    info = Path("demos/meta/info.json")
    info.write_text(json.dumps(json.loads(info.read_text()) | {"chunks_size": 2}))
    record("demos", range(1, 6), SPEC)
    assert whole_episodes("demos", exact=True) == 6
    assert len(list(Path("demos/meta/episodes").glob("*/*"))) == 4
