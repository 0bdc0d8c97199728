"""What users stored with release 0.1.0 opens whole, and what it computed for them comes out the same.

The files under support/released were taken from that release. When a test here fails, mend the product, not the file.
"""

import dataclasses
import hashlib
import json
import shutil
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
import zmq
from pyarrow import parquet
from safetensors.numpy import save_file
from vla_envs.conveyor.simulator import Conveyor
from vla_policies.reference.dataset import read as read_for_training

from vla_runtime import TextGenerator, compare_runs, inspect_policy, run_rollout
from vla_runtime.contracts import Axis, Observation, RobotSpec
from vla_runtime.control.trace import Frame, TickRecord
from vla_runtime.protocol.keys import Keys, make_keys
from vla_runtime.protocol.wire import decode, encode
from vla_runtime.recording.dataset import DatasetSink
from vla_runtime.recording.messages import Opening
from vla_runtime.robot.config import make_config as read_robot_config
from vla_runtime.server.config import make_config as read_serve_config

RELEASED = Path(__file__).parents[1] / "support" / "released"
MESSAGES = ("ask", "bye", "catalogue", "chunk", "hello", "inquiry", "ping", "pong", "referral", "refusal", "welcome")
ROWS = "data/chunk-000/file-000.parquet"

pytestmark = pytest.mark.usefixtures("scratch_folder")


def stored(name):
    return json.loads((RELEASED / name).read_text(encoding="utf-8"))


CHECKPOINTS = stored("checkpoints/expected.json")
CONFIGS = stored("configs/expected.json")
SAMPLES = stored("text/samples.json")


def differences(released, present, path=""):
    """Lists what is lost or changed. A key that was added, at any depth, is neither."""
    if isinstance(released, dict) and isinstance(present, dict):
        lost = [f"{path}.{key} is lost" for key in released if key not in present]
        kept = [key for key in released if key in present]
        return lost + [found for key in kept for found in differences(released[key], present[key], f"{path}.{key}")]
    if isinstance(released, list) and isinstance(present, list | tuple) and len(released) == len(present):
        pairs = enumerate(zip(released, present, strict=True))
        return [found for index, pair in pairs for found in differences(*pair, f"{path}[{index}]")]
    return [] if released == present else [f"{path} was {released!r}, and is {present!r}"]


def with_weights(source, folder):
    """Copies a model, and draws weights for the stored names and shapes. Real ones would be too large to keep."""
    folder = Path(shutil.copytree(RELEASED / source, folder))
    random = np.random.RandomState(0)  # Unlike default_rng, this gives the same numbers in every version of numpy.
    weights = {}
    for name, shape in stored(f"{source}/shapes.json").items():
        values = random.standard_normal(shape) * (0.1 if len(shape) == 1 else 1.5 / np.sqrt(np.prod(shape[1:])))
        weights[name] = (values + ("norm" in name and name.endswith("weight"))).astype(np.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


class Noise:
    """A simulator that fits a policy, shows it seeded noise, and keeps what it is sent."""

    def __init__(self, policy, task):
        self.task = task
        self.spec = RobotSpec(
            rate_hz=policy["rate_hz"],
            axes=tuple(Axis(name, -1000, 1000, start=0.0) for name in policy["action_names"]),
            state_names=tuple(policy["state_names"]),
            cameras={name: tuple(shape) for name, shape in policy["cameras"].items()},
        )
        self.reset(0)

    def reset(self, seed, task=None):
        self.sent = []

    def observe(self):
        random = np.random.RandomState(len(self.sent))
        images = {name: random.randint(0, 256, (*shape, 3), np.uint8) for name, shape in self.spec.cameras.items()}
        state = random.uniform(-1, 1, len(self.spec.state_names)).astype(np.float32)
        return Observation(images=images, state=state, task=self.task)

    def send_action(self, action):
        self.sent.append(action.tolist())

    def outcome(self):
        return "success" if len(self.sent) == 8 else None

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


class WatchedConveyor(Conveyor):
    def reset(self, seed, task=None):
        super().reset(seed, task)
        self.sent = []

    def send_action(self, action):
        super().send_action(action)
        self.sent.append(action.tolist())


def play(policy, world, monkeypatch, **options):
    monkeypatch.setitem(sys.modules, "released_world", SimpleNamespace(make=lambda: world))
    return run_rollout(
        policy, "released_world:make", episodes=1, clock="virtual", device="cpu", pictures=False, **options
    )


def checkpoint(name):
    if name.startswith("reference"):
        return str(with_weights(f"checkpoints/{name}", name))
    folder = with_weights("checkpoints/vlm", name)
    shutil.copy(RELEASED / "checkpoints" / name / "vla_policy.json", folder)
    return str(folder)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_expects_and_does_what_it_did(name, monkeypatch):
    released = CHECKPOINTS[name]
    folder = checkpoint(name)
    described = inspect_policy(folder)
    assert list(described["problems"]) == []
    assert differences(released["spec"], described["spec"]) == []
    world = Noise(released["spec"], released["task"])
    assert play(folder, world, monkeypatch, execution="sync")["first_fault"] is None
    np.testing.assert_allclose(world.sent, released["actions"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("speculation", ["auto", "off"])
def test_the_shipped_policy_sends_the_released_actions(speculation, monkeypatch):
    released = stored("rollout/report.json")
    world = WatchedConveyor()
    settings = {key: released["settings"][key] for key in ("seed", "latency_ms")}
    report = play("reference", world, monkeypatch, speculation=speculation, **settings)
    # The tolerance is far below one bin, so that every token must be the same.
    np.testing.assert_allclose(world.sent, stored("rollout/actions.json"), rtol=0, atol=1e-5)
    episode = {key: released["by_episode"][0][key] for key in ("seed", "task", "outcome", "ticks", "starved_ticks")}
    assert differences(episode, report["by_episode"][0]) == []
    # A digest that is worked out in another way could not be compared with those of stored reports.
    commands = np.array(world.sent[: report["ticks"]], "<f4")  # The hold that follows the episode is not in it.
    assert report["actions_sha256"] == hashlib.sha256(commands.tobytes()).hexdigest()


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    return TextGenerator(str(with_weights("text/model", tmp_path_factory.mktemp("text") / "model")), device="cpu")


def settings_of(sample):
    """JSON has only strings for keys, and logit_bias takes token ids."""
    settings = dict(sample["settings"])
    if "logit_bias" in settings:
        settings["logit_bias"] = {int(token): bias for token, bias in settings["logit_bias"].items()}
    return settings


@pytest.mark.parametrize("speculation", ["auto", "off", 3])
@pytest.mark.parametrize("name", SAMPLES)
def test_a_seed_gives_the_released_tokens(generator, name, speculation):
    sample = SAMPLES[name]
    completion = generator.generate(sample["prompt"], speculation=speculation, **settings_of(sample))
    assert differences(sample["completion"], dataclasses.asdict(completion)) == []


def test_a_seed_gives_the_released_tokens_in_a_batch_and_in_a_stream(generator):
    sample = SAMPLES["everything"]
    _, completion = generator.generate_batch(["Another prompt.", sample["prompt"]], **settings_of(sample))
    assert completion.token_ids == sample["completion"]["token_ids"]
    assert "".join(generator.stream(sample["prompt"], **settings_of(sample))) == sample["completion"]["text"]


def test_log_probabilities_are_the_released_ones(generator):
    completion = generator.generate(SAMPLES["greedy"]["prompt"], max_tokens=4, logprobs=2)
    for present, released in zip(completion.logprobs, stored("text/logprobs.json"), strict=True):
        assert present["token_id"] == released["token_id"]
        assert present["logprob"] == pytest.approx(released["logprob"], abs=1e-3)
        assert present["top"] == pytest.approx({int(token): own for token, own in released["top"].items()}, abs=1e-3)


def test_a_report_opens_whole_and_pairs_with_a_new_one():
    released = stored("rollout/report.json")
    run_rollout("expert", episodes=1, seed=released["settings"]["seed"], pictures=False, out="new")
    compared = compare_runs(RELEASED / "rollout", "new")
    del released["by_episode"]
    assert differences(released, compared["a"]) == []
    assert compared["success"]["paired_seeds"] == 1
    assert compared["differing_settings"]["policy"] == ["reference", "expert"]


def test_training_reads_all_of_a_recording():
    pytest.importorskip("lerobot.datasets")
    folder = Path(shutil.copytree(RELEASED / "recording", "recording")).resolve()
    rows = parquet.read_table(folder / ROWS).to_pydict()
    config, examples = read_for_training(folder, 1000, lambda *_: None)
    # The release trained this checkpoint on this recording.
    trained = stored("checkpoints/reference-2/vla_policy.json")
    for key in ("rate_hz", "cameras", "action_names", "state_names", "pose_columns", "words"):
        assert differences(trained[key], getattr(config, key), key) == []
    for key in ("action_low", "action_high", "state_mean", "state_std"):
        assert getattr(config, key) == pytest.approx(trained[key], abs=1e-5), key
    np.testing.assert_allclose(examples["state"], rows["observation.state"])


def test_the_same_ticks_are_recorded_in_the_released_columns():
    datasets = pytest.importorskip("lerobot.datasets")
    old = datasets.LeRobotDataset("local/any", root=shutil.copytree(RELEASED / "recording", "old"), return_uint8=True)
    info = stored("recording/meta/info.json")
    features = info["features"]
    cameras = {key.removeprefix("observation.images."): key for key in features if ".images." in key}
    robot = RobotSpec(
        rate_hz=info["fps"],
        axes=tuple(Axis(name, -1, 1) for name in features["action"]["names"]),
        state_names=tuple(features["observation.state"]["names"]),
        cameras={name: tuple(features[key]["shape"][:2]) for name, key in cameras.items()},
    )
    sink = DatasetSink(Opening("dataset", "new", robot, info["robot_type"], hardware=False))
    for row in (old[index] for index in range(len(old))):
        images = {name: row[key].permute(1, 2, 0).numpy() for name, key in cameras.items()}
        tick = TickRecord(
            command=row["action"].numpy(),
            request_id=None if row["chunk.index"] < 0 else int(row["chunk.index"]),
            limited=bool(row["tick.limited"]),
            lateness_ns=round(float(row["tick.lateness_ms"]) * 1e6),
        )
        frame = Frame(
            episode=int(row["episode_index"]),
            number=int(row["frame_index"]),
            observation=Observation(images=images, state=row["observation.state"].numpy(), task=row["task"]),
            tick=tick,
            chunk_step=int(row["chunk.step"]),
            latency_ns=round(float(row["chunk.latency_ms"]) * 1e6),
            plan=np.zeros((0, len(robot.axes))),
        )
        sink.add(frame)
        if row["next.done"]:
            sink.end_episode("success" if row["next.success"] else "missed")
    sink.close()

    assert differences(features, json.loads(Path("new/meta/info.json").read_text())["features"]) == []
    marker = "meta/vla_recording.json"
    assert differences(stored(f"recording/{marker}"), json.loads(Path("new", marker).read_text())) == []
    # The bytes of a PNG depend on the encoder's version, so the pictures are compared as pixels.
    columns = parquet.read_table(Path("old", ROWS)).drop_columns(list(cameras.values())).to_pydict()
    assert differences(columns, parquet.read_table("new/data").to_pydict()) == []
    new = datasets.LeRobotDataset("local/any", root="new", return_uint8=True)
    for key in cameras.values():
        assert new[len(old) - 1][key].equal(old[len(old) - 1][key])


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_file_means_what_it_did(name, monkeypatch):
    read = read_serve_config if name.startswith("serve") else read_robot_config
    monkeypatch.chdir(RELEASED)
    assert differences(CONFIGS[name], dataclasses.asdict(read(f"configs/{name}", {}))) == []


@pytest.mark.parametrize("name", ["serve-full.toml", "robot-full.toml"])
def test_the_keys_of_a_config_file_are_keywords_too(name, monkeypatch):
    read = read_serve_config if name.startswith("serve") else read_robot_config
    monkeypatch.chdir(RELEASED / "configs")
    keywords = tomllib.loads(Path(name).read_text())
    del keywords["format_version"]
    assert read(None, keywords) == read(name, {})


def test_keys_open_and_take_another_robot():
    shutil.copytree(RELEASED / "keys", "lab")
    for path in Path("lab").glob("*/secret.key"):
        path.chmod(0o600)  # The release wrote it so, and git does not keep that.
    secrets = {side: Path("lab", side, "secret.key").read_bytes().split()[2] for side in ("engine", "arm")}
    make_keys("lab", ["cart"])
    engine = Keys.read("lab/engine", engine=True)
    arm = Keys.read("lab/arm", engine=False)
    cart = Keys.read("lab/cart", engine=False)
    assert {"engine": engine.secret, "arm": arm.secret} == secrets
    assert engine.trusted == {"arm": zmq.curve_public(secrets["arm"]), "cart": cart.public}
    assert arm.trusted == cart.trusted == {"engine": zmq.curve_public(secrets["engine"])}
    # The new robot may still run the release, which reads only this form.
    assert Path("lab/cart/secret.key").read_bytes() == b"vla-key 1 " + cart.secret + b"\n"


@pytest.mark.parametrize("name", MESSAGES)
def test_a_message_is_read_whole_and_written_as_released(name):
    """No stored value is its field's default, so one that the reader passes over is missed when it is written again."""
    frame = (RELEASED / "wire" / f"{name}.msgpack").read_bytes()
    assert differences(msgpack.unpackb(frame), msgpack.unpackb(encode(decode(frame)))) == []


def test_the_arrays_of_a_message_hold_the_released_values():
    request = decode((RELEASED / "wire/ask.msgpack").read_bytes()).request
    assert request.observation.images["top"].tolist() == [[[0, 1, 2], [3, 4, 5]]]
    assert request.observation.state.tolist() == [0.5, -1.25]
    assert request.prefix.tolist() == [[0.1, 0.2], [0.3, 0.4]]
