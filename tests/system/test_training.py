import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
import torch
from vla_envs.conveyor.tasks import BINS, COLOURS
from vla_policies.reference import dataset, examples, fitting
from vla_policies.reference import train as training
from vla_policies.reference.config import FastConfig
from vla_policies.reference.fast_loss import FastLoss, fit_tokenizer, spell
from vla_policies.reference.losses import ChunkLoss
from vla_policies.reference.network import ReferenceNetwork
from vla_policies.reference.policy import ReferencePolicy, load
from vla_policies.reference.train import train, train_on_dataset

from vla_runtime import InputError, run_rollout
from vla_runtime.cli.main import main
from vla_runtime.contracts import ChunkRequest, Observation
from vla_runtime.engine.policy import PolicyRunner


def test_the_exported_tables_give_the_logits_that_were_trained():
    policy = load()
    torch.manual_seed(0)
    loss = ChunkLoss(policy.network, policy.config)
    torch.nn.init.normal_(loss.output_map, std=0.1)
    loss.write_tables()
    pose, shown, first_ids = torch.randint(256, (1, 5)), torch.randint(256, (1, 16, 5)), torch.arange(5) * 256
    senses = {"keypoints": torch.rand(1, 2), "words": torch.tensor([[3, 4]]), "state": torch.rand(1, 10)}
    trained = loss.logits(senses | {"pose": pose.float(), "shown": shown.float()})
    embed = policy.decoder.model.embed_tokens
    prompt = policy.network.prompter(*senses.values(), embed(pose + first_ids))
    logits = policy.decoder(inputs_embeds=torch.cat([prompt, embed(shown + first_ids).flatten(1, 2)], dim=1)).logits
    own_axis = logits[0, 5:-1].view(16, 5, 5, 256).diagonal(dim1=1, dim2=2).mT
    torch.testing.assert_close(own_axis, trained[0], atol=1e-3, rtol=1e-3)


def test_an_interrupted_run_resumes_and_its_checkpoint_runs(tmp_path):
    out, stages = tmp_path / "policy", []

    def interrupt(stage, done, total):
        if (stage, done) == ("decoder", 2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(out, seed=0, effort=0.002, device="cpu", on_progress=interrupt)
    with pytest.raises(InputError, match="another seed"):
        train(out, seed=1, effort=0.002, device="cpu", on_progress=interrupt)
    train(out, seed=0, effort=0.002, device="cpu", on_progress=lambda stage, *_: stages.append(stage))
    assert set(stages) == {"decoder"}
    assert sorted(path.name for path in out.iterdir()) == ["model.safetensors", "vla_policy.json", "vla_tasks.txt"]
    with pytest.raises(InputError, match="not empty"):
        train(out, seed=0, effort=0.002, device="cpu", on_progress=interrupt)

    words = load(out).config.words
    task = " ".join(next(word for word in kind if word in words) for kind in (COLOURS, BINS))
    report = run_rollout(str(out), task=task, episodes=1, clock="virtual", pictures=False, out=tmp_path / "run")
    assert report["chunks"] > 0
    assert report["faults"] == 0


SMALL = {"hidden": 32, "layers": 1, "heads": 2, "intermediate": 64}


def test_a_decoder_that_learnt_fast_codes_writes_them_in_the_engine(tmp_path):
    """The chunks differ in length, so training packs them, and the engine then runs each alone."""
    shipped = load()
    seen = [
        {"images": {"front": np.zeros((72, 128, 3), np.uint8)}, "state": np.full(10, at), "task": "red left"}
        for at in (-0.5, 0.5)
    ]
    ramp = np.linspace(40, 200, 16)[:, None] + np.arange(5) * 10
    labels = torch.tensor(np.array([np.full((16, 5), 90), ramp]), dtype=torch.float32)
    tokenizer = fit_tokenizer(labels, shipped.config)
    tokenizer.save(tmp_path)
    config = FastConfig(**(asdict(shipped.config) | SMALL), codes=tokenizer.bpe.get_vocab_size())
    codec = config.fast_codec(tmp_path)
    grid = config.codec().grid
    torch.manual_seed(0)
    network = ReferenceNetwork(config)
    states = np.array([one["state"] for one in seen], np.float32)
    words = torch.tensor([config.word_ids("red left")] * 2)
    senses = {
        "words": words,
        "state": torch.from_numpy(states),
        "keypoints": network.locator([torch.zeros(2, 72, 128, 3)], words).detach(),
        "pose": torch.from_numpy(grid.levels(config.pose(states))),
    }
    batch = spell(senses | {"labels": labels}, config, codec)
    assert (batch["codes"][:, -1] < 0).sum() == 1
    loss = FastLoss(network, config, tokenizer)
    optimiser = torch.optim.Adam(loss.parameters(), 5e-3)
    for _ in range(60):
        loss(batch).backward()
        optimiser.step()
        optimiser.zero_grad()
    loss.write_tables()

    engine = PolicyRunner(ReferencePolicy(config, network, codec))
    for one, levels in zip(seen, labels.numpy(), strict=True):
        wanted = codec.decode(codec.encode(grid.first + levels * grid.width))
        np.testing.assert_allclose(chunk_for(engine, **one)[0], wanted, atol=1e-6)
        assert np.abs(grid.levels(wanted) - levels).max() < 16


def test_training_for_fast_resumes_and_saves_its_tokenizer(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(examples, "worker_pool", ThreadPoolExecutor)  # A process takes seconds to start.
    monkeypatch.setattr(training, "FAST_SIZES", SMALL)
    monkeypatch.setattr(fitting, "SAVE_EVERY_STEPS", 2)
    out = tmp_path / "policy"
    settings = {"seed": 0, "effort": 0.004, "device": "cpu"}
    reports = []

    def interrupt(stage, done, total):
        if (stage, done) == ("decoder", 2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(out, **settings, codec="fast", on_progress=interrupt)
    with pytest.raises(InputError, match="another codec"):
        train(out, **settings, on_progress=interrupt)
    train(out, **settings, codec="fast", on_progress=lambda *report: reports.append(report))
    assert reports[0][:2] == ("decoder", 3)
    assert json.loads((out / "vla_policy.json").read_text())["format_version"] == 3
    codec = load(out).codec
    assert not codec.streams
    assert codec.tokenizer.scale == 10

    fit_tokenizer(torch.zeros(1, 16, 5), load().config).save(out)
    with pytest.raises(InputError, match="codes, not"):
        load(out)
    (out / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"tokenizer\.json"):
        load(out)
    assert main(["train", "--codec", "fast", "--dataset", "owner/name"]) != 0
    assert "conveyor's expert only" in capsys.readouterr().err


def write_dataset(root, features, episodes):
    """Through LeRobot's own writer. `episodes` are lists of frames."""
    writer = pytest.importorskip("lerobot.datasets").LeRobotDataset.create("local/test", 10, features, root)
    for frames in episodes:
        for frame in frames:
            writer.add_frame(dict(frame))
        writer.save_episode(parallel_encoding=False)
    writer.finalize()
    return str(root)


def vector(width, names=None):
    return {"dtype": "float32", "shape": (width,), "names": names}


def camera(kind, height, width):
    return {"dtype": kind, "shape": (height, width, 3), "names": ["height", "width", "channels"]}


def spot(place):
    """A bright square, from the left at 0 to the right at 1."""
    image, column = np.zeros((16, 32, 3), np.uint8), round(place * 28)
    image[6:10, column : column + 4] = 255
    return image


def chunk_for(engine, depth=None, **seen):
    observation, axes = Observation(**seen), len(engine.spec.action_names)
    session = engine.open_session(observation.task)
    session.depth = depth
    request = ChunkRequest(request_id=0, episode=0, tick=0, observation=observation, prefix=np.empty((0, axes)))
    pieces = engine.run(session, request)
    assert pieces[-1].fault is None
    return np.concatenate([piece.actions for piece in pieces]), pieces[-1]


@pytest.fixture(scope="module")
def two_cameras(tmp_path_factory):
    """A position that the state measures under another name, and a speed that it does not."""
    features = {
        "action": vector(2, {"motors": ["target", "speed"]}),
        "observation.state": vector(2, ["current", "angle"]),
        "observation.environment_state": vector(1),
        "observation.images.wide": camera("video", 96, 256),
        "observation.image": camera("image", 16, 32),
    }

    def frame(task, tick):
        numbers = {
            "action": [tick, tick % 3],
            "observation.state": [7, tick - 0.5],
            "observation.environment_state": [1],
        }
        images = {"observation.images.wide": np.full((96, 256, 3), 20 * tick, np.uint8), "observation.image": spot(0)}
        return {"task": task, **images, **{key: np.float32(values) for key, values in numbers.items()}}

    tasks = ("Put red on blue.", "put blue on red", "wait " * 40)
    episodes = [[frame(task, tick) for tick in range(10)] for task in tasks]
    return write_dataset(tmp_path_factory.mktemp("data") / "set", features, episodes)


def test_a_dataset_gives_its_cameras_joints_and_tasks(two_cameras):
    config, frames = dataset.read(dataset.locate(two_cameras), 1000, lambda *_: None)
    assert (config.rate_hz, config.cameras) == (10, {"wide": [96, 256], "image": [16, 32]})
    assert (config.action_names, config.state_names) == (
        ["target", "speed"],
        ["current", "angle", "environment_state.0"],
    )
    assert (config.action_low, config.action_high, config.pose_columns) == ([0, 0], [9, 2], [1, None])
    assert frames["images.0"].shape == (30, 48, 128, 3) and abs(frames["images.0"][13].float().mean() - 60) < 4
    assert np.array_equal(frames["images.1"][0], spot(0))
    # From an episode's last but one frame: the position is held past the end, and the speed is not learnt there.
    assert (frames["labels"][8, :4, 0] / 255 * 9).round().tolist() == [8, 9, 9, 9]
    assert frames["counted"][8, :3].tolist() == [[True, True], [True, True], [True, False]]
    assert set(config.word_ids("put red on blue")) != set(config.word_ids("put blue on red"))
    config.check_task("wait " * 40)
    with pytest.raises(InputError, match="put blue on red; put red on blue"):
        config.check_task("on red put blue")


def test_a_dataset_too_large_for_memory_is_sampled_evenly(two_cameras, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_BYTES", 130_000)
    config, frames = dataset.read(dataset.locate(two_cameras), 1000, lambda *_: None)
    assert 100_000 < sum(rows.nbytes for rows in frames.values()) <= 130_000
    assert {"red", "wait"} <= set(config.words)


def test_training_on_a_dataset_resumes_without_reading_it_again(two_cameras, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "SAVE_EVERY_STEPS", 2)
    out, reports, settings = tmp_path / "policy", [], {"seed": 0, "effort": 0.001, "device": "cpu"}

    def interrupt(stage, done, total):
        if (stage, done) == ("locator", 3):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_on_dataset(out, two_cameras, **settings, on_progress=interrupt)
    with pytest.raises(InputError, match="another seed, effort or dataset"):
        train_on_dataset(out, str(shutil.copytree(two_cameras, tmp_path / "other")), **settings, on_progress=interrupt)
    train_on_dataset(out, two_cameras, **settings, on_progress=lambda *report: reports.append(report))
    assert reports[0] == ("locator", 3, 4)
    assert sorted(path.name for path in out.iterdir()) == ["model.safetensors", "vla_policy.json", "vla_tasks.txt"]

    images = {"wide": np.zeros((96, 256, 3), np.uint8), "image": spot(0)}
    actions, _ = chunk_for(PolicyRunner(load(out)), images=images, state=np.zeros(3), task="put red on blue")
    assert actions.shape == (16, 2) and (actions >= 0).all() and (actions <= [9.001, 2.001]).all()


def test_vision_is_learnt_from_actions_alone_and_the_policy_speculates(tmp_path):
    """No state, no names and no instruction: only the picture says where to go."""
    features = {"action": vector(1), "observation.images.top": camera("image", 16, 32)}
    episodes = [
        [{"task": "", "action": np.float32([place]), "observation.images.top": spot(place)}] * 16
        for place in (0, 0.5, 1)
    ]
    source = write_dataset(tmp_path / "set", features, episodes)
    assert main(["train", "--dataset", source, "--effort", "0.012", "--out", str(tmp_path / "policy")]) == 0
    engine = PolicyRunner(load(tmp_path / "policy"))
    assert (engine.spec.action_names, engine.spec.state_names) == (("",), ())
    for place in (0, 0.5, 1):
        seen = {"images": {"top": spot(place)}, "state": np.ones(0), "task": "whatever"}
        (actions, last), (plain, _) = chunk_for(engine, 12, **seen), chunk_for(engine, 0, **seen)
        assert np.abs(actions - place).max() < 0.15
        assert len(engine.policy.prompt(Observation(**seen | {"state": np.ones(4)}))) == 2  # a robot sends its own
        assert np.array_equal(actions, plain) and last.tokens > 2 * last.passes


def state_only(root, action=1.0):
    features = {"action": vector(1), "observation.state": vector(1)}
    frames = [{"task": "go", "action": np.float32([a]), "observation.state": np.float32([a + 5])} for a in (0, action)]
    return write_dataset(root, features, [frames])


def test_a_dataset_with_no_camera_trains_after_a_wrong_one_was_named(tmp_path):
    out, settings = tmp_path / "policy", {"seed": 0, "effort": 1e-4, "device": "cpu", "on_progress": lambda *_: None}
    with pytest.raises(InputError, match="an action that is not finite"):
        train_on_dataset(out, state_only(tmp_path / "spoilt", np.nan), **settings)
    train_on_dataset(out, state_only(tmp_path / "set"), **settings)
    policy = load(out)
    assert policy.spec.cameras == {}
    assert chunk_for(PolicyRunner(policy), state=np.zeros(1), task="go")[0].shape == (16, 1)


def as_version_2(root):
    info = root / "meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"codebase_version": "v2.1"}))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (as_version_2, "convert_dataset_v21_to_v30 .*--root=.*--push-to-hub=false"),
        (shutil.rmtree, "no folder"),
        (lambda root: (root / "meta/info.json").unlink(), "no meta/info.json"),
        (lambda root: shutil.rmtree(root / "videos"), "files are missing"),
        (lambda root: next(root.glob("data/*/*")).write_bytes(b"PAR1"), "cannot read"),
        (lambda root: next(root.glob("videos/*/*/*")).write_bytes(b""), "cannot read"),
    ],
)
def test_a_dataset_that_cannot_be_read_is_named(two_cameras, tmp_path, spoil, message):
    spoil(root := shutil.copytree(two_cameras, tmp_path / "set"))
    with pytest.raises(InputError, match=message):
        dataset.read(dataset.locate(str(root)), 10, lambda *_: None)
