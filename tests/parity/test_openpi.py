"""openpi's checkpoints, against a plain reference and through openpi's own client.

Once, outside these tests, all 17 set-ups were compared with openpi's own policy at commit 15a9616, with its PyTorch
network shrunk and in float32. They agreed within 5e-5.
"""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from foreign import OPENPI_PYTHON, Openpi, lab
from processes import ANY_PORTS, serving
from safetensors.torch import save_file
from websockets.sync.client import connect

pytest.importorskip("lerobot")
import tiny_openpi
from tiny_lerobot import edit_json
from tiny_openpi import RECIPES, plain_chunk, save
from vla_policies.denoising import noise_seed

from vla_runtime import InputError
from vla_runtime.common import checkpoints, hub
from vla_runtime.common.inspection import inspect_policy
from vla_runtime.contracts import ChunkRequest, Observation
from vla_runtime.engine.loading import load_policy

TASK = " put the_cup\ndown "
DROID = {"setup": "pi05_droid"}
STATISTICS = "assets/droid/norm_stats.json"
EXPERT_NORM = "paligemma_with_expert.gemma_expert.model.norm.dense.bias"


@pytest.fixture(autouse=True)
def nothing_from_elsewhere(monkeypatch, tmp_path):
    def unreachable(*_, **__):
        raise hub.HubError("no network")

    monkeypatch.setenv("OPENPI_DATA_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hub, "download", unreachable)


@pytest.fixture
def droid(tmp_path):
    return save(tmp_path / "droid", "pi05_droid", converted=True)


def load(folder, **options):
    return load_policy(str(folder), options, engine_backend="torch")


def request_for(spec, episode=1, size=(224, 224), task=TASK):
    """Some of the state lies beyond the quantiles. A gateway's first request is of episode 1."""
    random = np.random.default_rng(episode)
    images = {name: random.integers(0, 256, (*size, 3), np.uint8) for name in spec.cameras}
    state = random.uniform(-1.2, 1.6, len(spec.state_names))
    if len(state) == 14:
        state[[6, 13]] = random.uniform(0, 1, 2)
    observation = Observation(images=images, state=state, task=task)
    prefix = np.empty((0, len(spec.action_names)))
    return ChunkRequest(request_id=0, episode=episode, tick=0, observation=observation, prefix=prefix)


def expected(setup, request):
    noise = np.random.default_rng(noise_seed(0, request)).standard_normal((RECIPES[setup].horizon, 32), np.float32)
    seen = request.observation
    return plain_chunk(setup, list(seen.images.values()), seen.state, seen.task, noise)


def assert_runs_as(setup, policy):
    request = request_for(policy.spec)
    np.testing.assert_allclose(policy.predict_batch([request], [None])[0], expected(setup, request), atol=1e-4)


@pytest.mark.parametrize("setup", RECIPES)
def test_a_batch_of_unlike_robots_equals_the_plain_reference(tmp_path, setup):
    policy = load(save(tmp_path, setup, converted="droid" in setup), setup=setup)
    requests = [
        request_for(policy.spec, 1),
        request_for(policy.spec, 2, size=(250, 333), task="stack them"),
        request_for(policy.spec, 3, size=(97, 60)),
    ]
    for request, chunk in zip(requests, policy.predict_batch(requests, [None] * 3), strict=True):
        np.testing.assert_allclose(chunk, expected(setup, request), atol=1e-4)


@pytest.mark.skipif(not OPENPI_PYTHON.exists(), reason="launch/test installs openpi's client")
@pytest.mark.parametrize(
    ("setup", "options", "task", "steps"),
    [
        ("pi05_droid", {}, TASK, 10),
        ("pi0_libero", {}, TASK, 50),
        ("pi05_aloha", {"default_prompt": "fold it"}, "fold it", 25),
        ("pi0_aloha_sim", {}, "Transfer cube", 25),
    ],
)
def test_openpis_client_needs_no_configuration(tmp_path, setup, options, task, steps):
    policy = load(save(tmp_path, setup), setup=setup, **options)
    request = request_for(policy.spec, size=(180, 320), task=task)
    seen = request.observation
    np.savez(tmp_path / "seen.npz", frames=np.stack(list(seen.images.values())), state=seen.state)
    script = Path(tiny_openpi.__file__).with_name("openpi_examples.py")
    with lab(policy, openpi={}) as made:
        arguments = [made.gateways["openpi"].endpoint, RECIPES[setup].robot, tmp_path / "seen.npz", task]
        reply = json.loads(subprocess.check_output([OPENPI_PYTHON, "-I", script, *arguments], timeout=60))
    np.testing.assert_allclose(reply["actions"], expected(setup, request)[:steps], atol=1e-4)
    assert reply["metadata"].get("reset_pose") == ([0, -1.5, 1.5, 0, 0, 0] if setup == "pi05_aloha" else None)


def test_vla_serve_takes_a_training_run_and_its_options(tmp_path):
    save(tmp_path / "30000", "pi05_libero")
    options = ["--policy-option", "setup=pi05_libero", "--policy-option", "tolerance=0.003"]
    request = request_for(
        SimpleNamespace(cameras=["image", "wrist_image"], state_names=[""] * 8, action_names=[""] * 7)
    )
    seen = request.observation
    with (
        serving("--policy", str(tmp_path), *options, "--openpi", "127.0.0.1:0", *ANY_PORTS) as server,
        connect(server.ready["openpi"], proxy=None) as socket,
    ):
        actions = Openpi(socket).infer({**seen.images, "state": seen.state, "prompt": seen.task})
    np.testing.assert_allclose(actions, expected("pi05_libero", request), atol=0.03)


def test_the_gateways_table_wins_over_the_setup(droid):
    policy = load(droid, **DROID, default_prompt="wave")
    request = request_for(policy.spec, task="bow")
    seen = request.observation
    parts = {"observation/joint_position": seen.state[:7], "observation/gripper_position": seen.state[7]}
    with lab(policy, openpi={"reply_steps": 15, "task": "bow"}) as made:
        actions = made.openpi().infer(seen.images | parts)
    np.testing.assert_allclose(actions, expected("pi05_droid", request), atol=1e-4)


def test_a_default_prompt_never_replaces_a_clients_and_a_masked_camera_is_mentioned(tmp_path, caplog):
    policy = load(save(tmp_path, "pi0_aloha_sim"), setup="pi0_aloha_sim")
    request = request_for(policy.spec, task="insert it")
    seen = request.observation
    message = {"images": seen.images | {"cam_left_wrist": seen.images["cam_high"]}, "state": seen.state}
    with lab(policy, openpi={}) as made:
        actions = made.openpi().infer(message | {"prompt": b"insert it"})
        assert "must be one text" in made.openpi().infer(message | {"prompt": 7})
        assert "seems to be 'task'" in made.openpi().infer(message | {"task": "insert it"})
        assert "raise --policy-option max_token_len" in made.openpi().infer(message | {"prompt": "x" * 47})
    np.testing.assert_allclose(actions, expected("pi0_aloha_sim", request), atol=1e-4)
    assert caplog.text.count("sends cam_left_wrist, which the policy masks") == 1


def test_options_turn_one_setup_into_another(tmp_path):
    folder = save(tmp_path / "aloha", "pi0_aloha_sim")
    changes = {"cameras": "cam_high", "relative_actions": False, "statistics": RECIPES["pi0_aloha_sim"].assets}
    assert_runs_as("pi0_aloha_sim", load(folder, setup="pi0_aloha", **changes))
    folder = save(tmp_path / "libero", "pi05_libero")
    policy = load(folder, setup="pi05_libero", cameras="wrist_image, image", deltas=False, max_token_len=300)
    policy.check_task("x" * 250)
    assert not policy.spec.deltas
    assert_runs_as("pi05_libero", policy)


def test_an_aloha_that_is_not_adapted_keeps_its_signs(tmp_path):
    folder = save(tmp_path, "pi0_aloha_sim")
    policy = load(folder, setup="pi0_aloha_sim", adapt_to_pi=False)
    request = request_for(policy.spec)
    adapted = replace(request.observation, state=tiny_openpi.aloha_state(request.observation.state))
    (chunk,) = policy.predict_batch([replace(request, observation=adapted)], [None])
    np.testing.assert_allclose(chunk[:, :3] * [1, -1, -1], expected("pi0_aloha_sim", request)[:, :3], atol=1e-4)


def in_statistics(change):
    return lambda folder: edit_json(folder / STATISTICS, lambda content: change(content["norm_stats"]))


def in_config(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda content: content.update(changes))


def in_weights(changes):
    def change(folder):
        tensors = tiny_openpi.weights("pi05") | changes
        save_file({name: own for name, own in tensors.items() if own is not None}, folder / "model.safetensors")

    return change


def written(name, content):
    return lambda folder: (folder / name).write_bytes(content())


def untouched(folder):
    """Only the options are wrong."""


def as_jax(folder):
    for name in ("model.safetensors", "config.json"):
        (folder / name).unlink()
    (folder / "params").mkdir()
    (folder / "params/_METADATA").write_text("{}")


def verdict(folder, **options):
    try:
        return inspect_policy(str(folder), **options)["problems"][0]
    except InputError as error:
        return str(error)


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (untouched, {}, "setup=NAME, with one of pi0_droid, pi05_droid"),
        (untouched, {"setup": "droid"}, "no setup 'droid'"),
        (untouched, {"setup": "pi0_droid"}, "are a pi0.5's"),
        (untouched, {"setup": "pi05_libero", "action_horizon": 15}, "It has: droid"),
        (untouched, {"setup": "pi05_libero", "action_horizon": 15, "statistics": "droid"}, "actions has 8 values"),
        (untouched, {"setup": "pi05_aloha", "action_horizon": 15, "statistics": "droid"}, "state has 8 values"),
        (untouched, {"setup": "pi05_full_droid_finetune"}, "has action_horizon 15"),
        (untouched, DROID | {"adapt_to_pi": True}, "is for ALOHA"),
        (untouched, DROID | {"relative_actions": "yes"}, "true or false"),
        (untouched, DROID | {"cameras": "wrist_image"}, "Did you mean 'wrist_image_left'"),
        (untouched, DROID | {"denoising_steps": 0}, "from 1 to"),
        (untouched, DROID | {"statistics": ""}, "is empty"),
        (untouched, DROID | {"default_prompt": "x" * 160}, "the policy reads 200"),
        (untouched, DROID | {"set_up": "x"}, "Did you mean 'setup'"),
        (as_jax, {}, "convert_jax_model_to_pytorch.py"),
        (in_config(paligemma_variant="gemma_2b_lora"), DROID, "leaves the adapters out"),
        (in_config(action_horizon="15"), DROID, "action_horizon must be a whole number"),
        (in_config(action_dim=8), DROID, "action_dim 8"),
        (in_config(discrete_state_input=False), DROID, "Unknown key 'discrete_state_input'"),
        (lambda folder: shutil.rmtree(folder / "assets"), DROID, "statistics=PATH"),
        (in_statistics(lambda sets: sets["actions"].update(q01=None)), DROID, "no actions.q01"),
        (in_statistics(lambda sets: sets["state"].update(q99=[float("nan")] * 8)), DROID, "finite numbers"),
        (in_statistics(lambda sets: sets["state"].update(q99=[[1] * 8])), DROID, "finite numbers"),
        (in_statistics(lambda sets: sets["state"].update(q99=[1])), DROID, "differ in length"),
        (in_statistics(lambda sets: sets["state"].update(q99=[-5] * 8)), DROID, "negative spread"),
        (in_statistics(lambda sets: sets.update(action=sets.pop("actions"))), DROID, "Did you mean 'actions'"),
        (in_statistics(lambda sets: sets.pop("state")), DROID, "has no 'state'"),
        (in_weights({EXPERT_NORM: None}), DROID, "norm.dense.bias is missing"),
        (in_weights({EXPERT_NORM: torch.ones(3)}), DROID, "has shape [3], not [96]"),
        (in_weights({EXPERT_NORM: torch.ones(96, dtype=torch.int8)}), DROID, "of the type I8"),
        (in_weights({"lora_a": torch.ones(3)}), DROID, "no place for lora_a"),
        (written("model.safetensors", lambda: b"version https"), DROID, "Git LFS pointer"),
        (in_weights({EXPERT_NORM: torch.full((96,), torch.nan)}), DROID, "norm.dense.bias holds NaN"),
        (written("paligemma_tokenizer.model", lambda: b"{}"), DROID, "as a SentencePiece model"),
        (written("paligemma_tokenizer.model", lambda: tiny_openpi.tokenizer_bytes(99)), DROID, "has 99 tokens"),
        (lambda folder: (folder / "paligemma_tokenizer.model").unlink(), DROID, "tokenizer=FOLDER_OR_HUB_ID"),
    ],
)
def test_inspect_and_the_load_refuse_in_the_same_words(droid, damage, options, message):
    damage(droid)
    with pytest.raises(InputError) as refusal:
        load(droid, **options)
    assert message in str(refusal.value)
    assert verdict(droid, **options) == str(refusal.value)


@pytest.mark.parametrize(
    ("setup", "expected"),
    [("pi05_droid", {"subtask", "discrete_state_input"}), ("pi0_droid", set()), ("pi0_aloha", {"adapt_to_pi"})],
)
def test_only_the_options_that_a_setup_takes_are_listed(droid, setup, expected):
    listed = set(inspect_policy(str(droid), setup=setup)["options"])
    assert listed & {"subtask", "discrete_state_input", "adapt_to_pi", "seed"} == expected | {"seed"}


def test_the_remedies_for_a_bare_converted_folder_work(droid, tmp_path):
    shutil.move(droid / "assets", tmp_path / "original")
    shutil.move(droid / "paligemma_tokenizer.model", tmp_path / "tokenizer.model")
    in_config(action_horizon=50)(droid)
    assert len(inspect_policy(str(droid), **DROID)["problems"]) == 3
    remedies = {"statistics": str(tmp_path / "original/droid"), "action_horizon": 15}
    assert_runs_as("pi05_droid", load(droid, **DROID, **remedies, tokenizer=str(tmp_path)))
    (cache := tmp_path / "cache/big_vision").mkdir(parents=True)
    shutil.move(tmp_path / "tokenizer.model", cache / "paligemma_tokenizer.model")
    assert not inspect_policy(str(droid), **DROID, **remedies)["problems"]


def test_weights_in_bfloat16_run_on_the_default_back_end(droid):
    in_weights({name: tensor.bfloat16() for name, tensor in tiny_openpi.weights("pi05").items()})(droid)
    policy = load_policy(str(droid), DROID)
    request = request_for(policy.spec)
    np.testing.assert_allclose(policy.predict_batch([request], [None])[0], expected("pi05_droid", request), atol=0.05)


def test_a_run_gives_its_last_step_and_its_statistics_are_in_the_digest(tmp_path):
    first, last = (save(tmp_path / step, "pi05_droid") for step in ("5000", "10000"))
    assert checkpoints.locate(str(tmp_path)).folder == last
    assert checkpoints.digest(first) == checkpoints.digest(last)
    in_statistics(lambda sets: sets["state"].update(q99=[9] * 8))(last)
    assert checkpoints.digest(first) != checkpoints.digest(last)


def test_the_params_folder_of_a_jax_checkpoint_names_the_converter_too(droid):
    as_jax(droid)
    assert "convert_jax_model_to_pytorch.py" in verdict(droid / "params")


def test_a_hub_checkpoint_is_judged_before_its_weights_come(tmp_path, monkeypatch):
    (save(tmp_path, "pi05_droid") / "model.safetensors").rename(tmp_path / "on the hub")
    for pickle in tmp_path.glob("*.pt"):
        pickle.unlink()

    def download(ref, wanted, unwanted, show_progress):
        if checkpoints.WEIGHT_FILES in wanted:
            (tmp_path / "on the hub").rename(tmp_path / "model.safetensors")
        return tmp_path

    monkeypatch.setattr(hub, "download", download)
    with pytest.raises(InputError, match="no statistics named 'trossen'"):
        load("me/pi", setup="pi05_aloha")
    assert not inspect_policy("me/pi", **DROID)["problems"]
    assert not (tmp_path / "model.safetensors").exists()
    assert_runs_as("pi05_droid", load("me/pi", **DROID))


def test_inspect_imports_neither_torch_nor_lerobot(droid):
    program = (
        "import sys; from vla_runtime.common.inspection import inspect_policy;"
        "said = inspect_policy(sys.argv[1], setup='pi05_droid');"
        "print(said['kind'], said['problems'], sorted({'torch', 'lerobot'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, droid], text=True) == "openpi pi0.5 () []\n"
