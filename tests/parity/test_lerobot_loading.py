"""Whatever is wrong with a LeRobot checkpoint is refused at load, in a line or two; what is merely old is read."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import fields, replace
from functools import cache, partial

import numpy as np
import pytest

pytest.importorskip("lerobot")

import tiny_lerobot as tiny
import torch
import torchvision
from lerobot.utils import import_utils
from safetensors.torch import load_file, save_file
from tiny_lerobot import ACTION, STATE, Original, edit_json, random_request
from torch.utils._python_dispatch import TorchDispatchMode
from verdicts import verdict
from vla_policies.denoising import noise_seed
from vla_policies.lerobot import family
from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.loading import guarded, load_config
from vla_policies.lerobot.options import Reading
from vla_policies.lerobot.shapes import empty_network
from vla_policies.reference import family as reference
from vla_policies.reference_flow import family as reference_flow
from vla_policies.tensors import BLOCK_VALUES, check_values

from vla_runtime import InputError
from vla_runtime.common import extras
from vla_runtime.common.compatibility import check_robot
from vla_runtime.contracts import Axis, PolicySpec, RobotSpec
from vla_runtime.engine.loading import load_policy

WEIGHTS, PRE, POST = "model.safetensors", "policy_preprocessor.json", "policy_postprocessor.json"
WIDE_STATE = {"mean": torch.arange(5.0), "std": torch.arange(5.0) + 1}
SAVERS = {
    "act": partial(tiny.save_act, cameras={}, scene=2),
    "seeing act": partial(tiny.save_act, cameras={"left_wrist": (32, 48)}, scene=2),
    "diffusion": partial(tiny.save_diffusion, cameras={}, scene=2),
    "pi0": partial(tiny.save_pi, kind="pi0"),
    "pi05": partial(tiny.save_pi, kind="pi05"),
    "smolvla": tiny.save_smolvla,
    "vqbet": tiny.save_vqbet,
    # As LeRobot fine-tunes a base model: its config keeps the base's state and cameras.
    "fine-tune": partial(
        tiny.save_smolvla,
        cameras=dict.fromkeys(("camera1", "camera2", "camera3"), (256, 256)),
        statistics={STATE: WIDE_STATE, "observation.images.camera3": None},
        rename={
            "observation.images.wrist": "observation.images.camera2",
            "observation.images.top": "observation.images.camera1",
        },
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with tiny.small_gemma():
        yield cache(lambda name: SAVERS[name](tmp_path_factory.mktemp("saved") / "checkpoint"))


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name), tmp_path / "copy")


def load(folder, **options):
    return load_policy(str(folder), options)


def refusal(folder, **options):
    with pytest.raises(InputError) as raised:
        load(folder, **options)
    assert "\n" not in str(raised.value) and len(str(raised.value).replace(str(folder), "")) < 700
    return str(raised.value)


def assert_runs_as(policy, folder):
    request = random_request(policy.spec, 1)
    (ours,), theirs = (
        policy.predict_batch([request], [policy.new_memory()]),
        Original(folder).chunk(request, noise_seed(0, request)),
    )
    np.testing.assert_allclose(ours[: len(theirs)], theirs, atol=1e-4, rtol=0)


def edit_tensors(file, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(change(tensors), file)


def statistics_file(folder, side):
    (file,) = folder.glob(f"policy_{side}processor*.safetensors")
    return file


def step_of(content, name):
    return next(step for step in content["steps"] if step["registry_name"] == name)


def make_older(folder, prefix=""):
    """As LeRobot saved before it had processors: the statistics are buffers of the policy."""
    buffers = {}
    for name, tensor in load_file(statistics_file(folder, "pre")).items():
        key, _, part = name.rpartition(".")
        for owner in ("normalize_targets", "unnormalize_outputs") if key == ACTION else ("normalize_inputs",):
            buffers[f"{owner}.{prefix}buffer_{key.replace('.', '_')}.{part}"] = tensor.clone()
    edit_tensors(folder / WEIGHTS, lambda tensors: tensors | buffers)
    for file in folder.glob("policy_*"):
        file.unlink()


@pytest.mark.parametrize("name", ["act", "pi0", "pi05"])
@pytest.mark.parametrize(
    ("kept", "message"), [(None, "no weights"), (0, "truncated"), (100, "truncated"), (-1, "truncated")]
)
def test_missing_or_truncated_weights_are_refused(copy_of, name, kept, message):
    folder = copy_of(name)
    data = (folder / WEIGHTS).read_bytes()
    (folder / WEIGHTS).unlink() if kept is None else (folder / WEIGHTS).write_bytes(data[:kept])
    assert message in refusal(folder)
    assert message in str(family.describe(folder).problems[0])


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("act", "model.decoder.norm.weight"),
        ("pi0", "model.action_out_proj.weight"),
        ("pi05", "model.paligemma_with_expert.paligemma.model.language_model.norm.weight"),
    ],
)
def test_weights_that_lack_a_tensor_are_refused(copy_of, name, tensor):
    folder = copy_of(name)
    edit_tensors(folder / WEIGHTS, lambda tensors: {key: own for key, own in tensors.items() if key != tensor})
    if name != "act":
        Original(folder)  # LeRobot takes it, although asked to be strict
    assert f"{tensor} is missing" in refusal(folder)
    assert f"{tensor} is missing" in verdict(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("pi0", {"model.action_out_proj.bias": torch.ones(7)}, "has shape [7], and config.json asks for [8]"),
        (
            "act",
            {"model.action_head.bias": torch.ones(7)},
            "model.action_head.bias has shape [7], and config.json asks for [3]",
        ),
        ("act", {"model.action_head.bias": torch.full((3,), torch.nan)}, "holds NaN"),
        ("pi0", {"model.action_out_proj.bias": torch.full((8,), -torch.nan, dtype=torch.bfloat16)}, "holds NaN"),
        ("act", {"model.encoder.layers.1.linear1.bias": torch.ones(64)}, "has no place for"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(copy_of, name, change, message):
    edit_tensors((folder := copy_of(name)) / WEIGHTS, lambda tensors: tensors | change)
    assert message in refusal(folder)
    assert verdict(folder) == refusal(folder)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_nan_is_found_at_the_end_of_a_long_tensor_and_infinity_is_none(tmp_path, dtype):
    long = torch.full((BLOCK_VALUES + 3,), -torch.inf, dtype=dtype)
    unread = {"gemma_expert.lm_head.weight": torch.full((2,), torch.nan, dtype=dtype)}
    save_file({"long": long} | unread, tmp_path / WEIGHTS)
    check_values(tmp_path)
    long[-1] = torch.nan
    save_file({"long": long} | unread, tmp_path / WEIGHTS)
    with pytest.raises(InputError, match="long holds NaN"):
        check_values(tmp_path)


@pytest.mark.parametrize("shipped", [reference.SHIPPED_CHECKPOINT, reference_flow.SHIPPED_CHECKPOINT])
@pytest.mark.parametrize("damage", [lambda tensor: tensor * torch.nan, lambda tensor: tensor[:1].clone()])
def test_our_own_policies_damaged_weights_get_one_verdict_too(tmp_path, shipped, damage):
    folder = shutil.copytree(shipped, tmp_path / "copy")
    edit_tensors(folder / WEIGHTS, lambda tensors: {name: damage(tensor) for name, tensor in tensors.items()})
    assert verdict(folder) == refusal(folder)


def test_a_git_lfs_pointer_is_named(copy_of):
    ((folder := copy_of("act")) / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\nsize 206\n")
    assert "git lfs pull" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "renamed"),
    [
        ("pi05", lambda key: key.removeprefix("model.").replace("vision_tower.", "vision_tower.vision_model.")),
        ("diffusion", lambda key: key.replace("unet.", "unet._orig_mod.")),
    ],
)
def test_weights_under_older_or_compiled_names_load(copy_of, saved, name, renamed):
    folder = copy_of(name)
    edit_json(folder / "config.json", {"compile_model": True})
    edit_tensors(folder / WEIGHTS, lambda tensors: {renamed(key): own for key, own in tensors.items()})
    assert verdict(folder) == ""
    assert_runs_as(load(folder), saved(name))


def test_weights_in_shards_load_only_if_all_are_there(copy_of, saved):
    folder = copy_of("act")
    tensors = load_file(folder / WEIGHTS)
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: own for name, own in tensors.items() if shards[name] == shard}, folder / shard)
    (folder / WEIGHTS).unlink()
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_runs_as(load(folder), saved("act"))
    (folder / "model-1.safetensors").unlink()
    assert "model-1.safetensors is missing" in refusal(folder)


@pytest.mark.parametrize(
    ("side", "change", "message"),
    [
        ("post", None, "unnormalizer_processor.safetensors is missing"),
        ("post", {"action.std": None}, "no std of action"),
        ("pre", {"observation.state.mean": None}, "no mean of observation.state"),
        ("pre", {"action.mean": None}, "no mean of action"),
        ("post", {"action.mean": torch.full((3,), torch.inf)}, "NaN or infinity"),
        ("post", {"action.std": torch.ones(1)}, "has 1 values, and its config.json says 3"),
    ],
)
def test_missing_or_unusable_statistics_are_refused(copy_of, side, change, message):
    file = statistics_file(folder := copy_of("act"), side)
    if change is None:
        file.unlink()
    else:
        edit_tensors(file, lambda tensors: {key: own for key, own in (tensors | change).items() if own is not None})
    assert message in refusal(folder)


@pytest.mark.parametrize(
    "spoil",
    [lambda own: own["steps"].pop(0), lambda own: own["steps"][0].pop("state_file")],
    ids=["no step", "no file"],
)
def test_a_postprocessor_that_would_not_unnormalise_is_refused(copy_of, spoil):
    edit_json((folder := copy_of("act")) / POST, spoil)
    assert "lacks statistics" in refusal(folder)


def test_a_normaliser_that_would_skip_a_feature_is_refused(copy_of):
    folder = copy_of("act")
    edit_json(folder / PRE, lambda own: step_of(own, "normalizer_processor")["config"]["features"].pop(STATE))
    assert "would leave observation.state unscaled" in refusal(folder)


def test_statistics_in_sets_are_listed_and_one_is_chosen(copy_of, saved):
    folder = copy_of("smolvla")
    for side in ("pre", "post"):
        edit_tensors(
            statistics_file(folder, side),
            lambda tensors: {
                f"{robot}.buffer.{key}": own + shift
                for robot, shift in (("so100", 0), ("so100-blue", 1))
                for key, own in tensors.items()
            },
        )
    assert "in sets: so100, so100-blue. Choose" in refusal(folder)
    assert "Its sets: so100, so100-blue" in refusal(folder, statistics="koch")
    assert_runs_as(load(folder, statistics="so100"), saved("smolvla"))


@pytest.mark.parametrize("name", ["smolvla", "fine-tune"])
def test_a_base_model_with_statistics_of_actions_alone_runs_with_a_datasets(copy_of, saved, tmp_path, name):
    folder = copy_of(name)
    statistics = {}
    renames = step_of(json.loads((folder / PRE).read_text()), "rename_observations_processor")["config"]["rename_map"]
    recorded_as = {new: old for old, new in renames.items()}
    for tensor, values in load_file(statistics_file(folder, "pre")).items():
        key, _, part = tensor.rpartition(".")
        statistics.setdefault(recorded_as.get(key, key), {"count": [100]})[part] = values.tolist()
    (file := tmp_path / "dataset/meta/stats.json").parent.mkdir(parents=True)
    file.write_text(json.dumps(statistics))
    for side in ("pre", "post"):  # So lerobot/smolvla_base has them.
        edit_tensors(
            statistics_file(folder, side),
            lambda tensors: {f"so100.buffer.{key}": own + 1 for key, own in tensors.items() if key.startswith(ACTION)},
        )
    for options in ({}, {"statistics": "so100"}):
        assert "statistics=DATASET_FOLDER" in refusal(folder, **options)
        assert verdict(folder, **options) == refusal(folder, **options)
    assert "statistics=so100" not in refusal(folder)
    assert verdict(folder, statistics=str(file)) == ""
    assert_runs_as(load(folder, statistics=str(tmp_path / "dataset")), saved(name))
    file.write_text('{"action": [1]}')
    assert "does not hold a dataset's statistics" in refusal(folder, statistics=str(file))


@pytest.mark.parametrize("name", ["act", "smolvla"])
def test_a_wrong_action_width_is_refused(copy_of, name):
    folder = copy_of(name)
    spec = family.describe(folder).spec
    axes = tuple(Axis(f"joint{index}", -1, 1) for index in range(4))
    robot = RobotSpec(rate_hz=30, axes=axes, state_names=spec.state_names, cameras={"top": (32, 48)})
    with pytest.raises(InputError, match="axes: policy 3 unnamed values"):
        check_robot(spec, robot)
    edit_json(folder / "config.json", lambda own: own["output_features"][ACTION].update(shape=[4]))
    assert "has 3 values, and its config.json says 4" in refusal(folder)


def test_uint8_frames_are_converted(saved):
    policy, seen = load(saved("seeing act")), {}
    policy.network.model.backbone.register_forward_pre_hook(lambda _, inputs: seen.update(frames=inputs[0]))
    request = random_request(policy.spec, 1)
    policy.predict_batch([request], [policy.new_memory()])
    statistics = load_file(statistics_file(saved("seeing act"), "pre"))
    mean, std = (statistics[f"observation.images.left_wrist.{part}"] for part in ("mean", "std"))
    frame = (seen["frames"][0] * std + mean).permute(1, 2, 0) * 255
    np.testing.assert_allclose(frame, request.observation.images["left_wrist"], atol=1e-3)


@pytest.mark.parametrize("name", ["seeing act", "diffusion"])
def test_an_older_checkpoint_is_migrated_in_memory(copy_of, saved, name, monkeypatch):
    make_older(folder := copy_of(name))
    older = {"pretrained_backbone_weights": "ResNet18_Weights.IMAGENET1K_V1", "device": "cuda", "optimizer_gone": 1}
    edit_json(folder / "config.json", older)
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: pytest.fail("a download"))
    before = {file: file.stat().st_mtime_ns for file in folder.iterdir()}
    assert_runs_as(load(folder), saved(name))
    assert {file: file.stat().st_mtime_ns for file in folder.iterdir()} == before
    assert "older" in family.describe(folder).facts["format"]


def test_an_older_checkpoints_sets_are_listed_too(copy_of, saved):
    make_older(folder := copy_of("smolvla"), "so100-red_")
    assert "in sets: so100-red." in refusal(folder)
    assert_runs_as(load(folder, statistics="so100-red"), saved("smolvla"))


@pytest.mark.parametrize(("lost", "message"), [((PRE,), f"lacks {PRE}"), ((PRE, POST), "lacks statistics")])
def test_a_checkpoint_that_lost_its_processors_is_not_taken_for_an_older_one(copy_of, lost, message):
    folder = copy_of("act")
    for file in lost:
        (folder / file).unlink()
    assert message in refusal(folder)


def test_a_fine_tune_keeps_its_rename_map_and_drops_its_bases_leftovers(saved):
    folder = saved("fine-tune")
    policy = load(folder)
    assert (policy.spec.cameras, len(policy.spec.state_names)) == ({"top": (0, 0), "wrist": (0, 0)}, 5)
    assert_runs_as(policy, folder)
    assert family.describe(folder).facts["listed, but not given"] == "observation.images.camera3"
    assert list(family.describe(folder, cameras="camera3, wrist").spec.cameras) == ["wrist", "camera3"]


def test_no_camera_is_dropped_that_may_have_been_trained_under_another_name(copy_of):
    file = statistics_file(folder := copy_of("fine-tune"), "pre")
    edit_tensors(file, lambda tensors: {key.replace("camera2", "side"): own for key, own in tensors.items()})
    assert list(family.describe(folder).spec.cameras) == ["top", "wrist", "camera3"]


def test_relative_actions_that_would_be_sent_as_positions_are_refused(copy_of):
    folder = copy_of("pi0")
    edit_json(folder / PRE, lambda own: step_of(own, "relative_actions_processor")["config"].update(enabled=True))
    assert "disagree on whether its actions are relative" in refusal(folder)


@pytest.mark.parametrize("path", ["/home/user/models/SmolVLM2-500M-Video-Instruct", r"D:\SmolVLM2-500M-Video-Instruct"])
def test_a_backbone_on_the_trainers_computer_is_named_and_can_be_replaced(copy_of, saved, path):
    def point_away(content):
        step = step_of(content, "tokenizer_processor")
        step["config"]["tokenizer_name"] = path
        del step["artifacts"]

    folder = copy_of("smolvla")
    backbone = json.loads((folder / "config.json").read_text())["vlm_model_name"]
    edit_json(folder / "config.json", {"vlm_model_name": path, "load_vlm_weights": True})
    edit_json(folder / PRE, point_away)
    message = refusal(folder)
    assert path in message and "backbone=HuggingFaceTB/SmolVLM2-500M-Video-Instruct" in message
    assert_runs_as(load(folder, backbone=backbone), saved("smolvla"))  # which has no weights to load


def test_a_lost_tokenizer_is_named_and_can_be_replaced(copy_of, saved, tmp_path):
    folder = copy_of("pi0")
    (folder / "tokenizer").rename(tmp_path / "elsewhere")
    assert "--policy-option tokenizer=" in refusal(folder)
    assert_runs_as(load(folder, tokenizer=str(tmp_path / "elsewhere")), saved("pi0"))


def test_nothing_is_unpickled(copy_of):
    folder = copy_of("act")
    torch.save(load_file(folder / WEIGHTS), pickle := folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="a pickle"), guarded(Checkpoint.read(folder, Reading())):
        torch.load(pickle)  # as some types' own loaders would
    (folder / WEIGHTS).unlink()
    assert "pytorch_model.bin is a pickle, which is never opened" in refusal(folder)


def test_a_processor_steps_class_is_imported_only_with_consent(copy_of, saved, tmp_path, monkeypatch):
    (tmp_path / "own_step.py").write_text("from lerobot.processor import IdentityProcessorStep as Step")
    monkeypatch.syspath_prepend(tmp_path)
    folder = copy_of("act")
    edit_json(folder / PRE, lambda own: own["steps"].append({"class": "own_step.Step", "config": {}}))
    edit_json(folder / "config.json", {"trust_remote_code": True})  # a checkpoint cannot consent for the user
    assert "trust_remote_code=true" in refusal(folder)
    assert "own_step" not in sys.modules
    assert_runs_as(load(folder, trust_remote_code=True), saved("act"))
    del sys.modules["own_step"]


def test_a_step_that_asks_for_remote_code_is_refused(copy_of):
    step = {"registry_name": "action_tokenizer_processor", "config": {"trust_remote_code": True}}
    edit_json((folder := copy_of("act")) / PRE, lambda own: own["steps"].append(step))
    assert "action_tokenizer_processor" in refusal(folder)


def test_a_tokenizers_code_is_neither_run_nor_offered(copy_of, monkeypatch):
    tokenizer = (folder := copy_of("pi0")) / "tokenizer"
    (tokenizer / "own.py").write_text("raise SystemExit('it ran')")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    edit_json(tokenizer / "tokenizer_config.json", own)
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked on the terminal"))
    assert "code of its own" in refusal(folder)


def test_a_missing_extra_names_the_install_command(saved, monkeypatch):
    monkeypatch.setitem(extras.MODULES, "lerobot", ("a_module_that_is_not_installed",))
    assert 'pip install ".[lerobot]"' in refusal(saved("act"))
    assert 'pip install ".[lerobot]"' in str(family.describe(saved("act")).problems[0])


def test_a_missing_extra_of_lerobots_names_the_install_command(saved, monkeypatch):
    folder = saved("diffusion")
    monkeypatch.setitem(import_utils._require_package_cache, "diffusers", False)
    assert "pip install 'lerobot[diffusion]'" in refusal(folder)


def test_a_training_run_resolves_to_its_last_checkpoint(saved, tmp_path):
    for step, name in (("000900", "diffusion"), ("001000", "act")):
        shutil.copytree(saved(name), tmp_path / "checkpoints" / step / "pretrained_model")
    assert load(tmp_path).network.name == "act"
    (tmp_path / "checkpoints/last").symlink_to("000900")
    assert load(tmp_path).network.name == "diffusion"


def test_files_with_a_byte_order_mark_load_and_nothing_is_printed(copy_of, saved, capsys):
    folder = copy_of("pi0")
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    capsys.readouterr()
    policy = load(folder)
    assert capsys.readouterr().out == ""
    assert_runs_as(policy, saved("pi0"))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"type": "homemade"}, "no policy type 'homemade'"),
        ("config.json", {"type": "sac"}, "Its last release that runs this checkpoint is 0.5.1"),
        (PRE, lambda own: own["steps"].append({"registry_name": "groot_pack_inputs_v3"}), "no longer has GR00T N1.5"),
        (PRE, lambda own: own["steps"].append({"registry_name": "render_messages_processor"}), "is 0.6.1"),
        ("config.json", {"n_heads": 5}, "divisible"),
        ("config.json", {"type": "lingbot_va"}, "must see every tick's observation"),
        ("config.json", lambda config: config.pop("type"), "does not say what policy it is"),
        ("config.json", {"dim_modle": 3}, "lacks: dim_modle"),
        ("config.json", {"dim_model": "wide"}, "dim_model"),
        ("config.json", {"chunk_size": 10**9}, "must be from 1 to 4096"),
        ("config.json", {"n_action_steps": 13}, "predicts 12 steps"),
        ("config.json", {"output_features": None}, "names no action"),
        ("config.json", {"input_features": [1]}, "needs a type and a shape"),
        ("config.json", {"input_features": {"observation.image": {"type": "VISUAL", "shape": [1, 8, 8]}}}, "Only RGB"),
        ("config.json", {"type": "smolvla", "rtc_config": "on"}, "must be a table or null, not 'on'"),
        (PRE, lambda own: own["steps"][0]["config"].update(rename_map=["a", "b"]), "must be a table"),
        (PRE, lambda own: own["steps"][0]["config"].update(enabled="false"), "must be true or false"),
        (POST, lambda own: own["steps"][0]["config"].update(eps="1e-8"), "must be a number"),
        (PRE, {"steps": [3]}, "no list of processor steps"),
        (PRE, lambda own: own["steps"].append({"registry_name": "homemade"}), "Install the package that has this step"),
        (POST, lambda own: own["steps"][0].update(state_file="../other.safetensors"), "lies outside it"),
    ],
)
def test_a_spoilt_setting_is_named(copy_of, file, change, message):
    edit_json((folder := copy_of("act")) / file, change)
    assert message in refusal(folder)
    assert message in verdict(folder)


@pytest.mark.parametrize(
    ("spoil", "remedy", "mend"),
    [
        (lambda config: config.pop("type"), '"type": "act"', {"type": "act"}),
        ({"n_action_steps": 13}, "Lower it", {"n_action_steps": 12}),
        ({"dim_modle": 3}, "Remove them", lambda config: config.pop("dim_modle")),
    ],
)
def test_an_edit_that_a_message_asks_for_works(copy_of, saved, spoil, remedy, mend):
    edit_json((folder := copy_of("act")) / "config.json", spoil)
    assert remedy in verdict(folder)
    edit_json(folder / "config.json", mend)
    assert_runs_as(load(folder), saved("act"))


def test_a_checkpoint_that_cannot_load_is_refused_before_its_weights_are_downloaded(copy_of, monkeypatch):
    edit_json((folder := copy_of("act")) / "config.json", {"dim_modle": 3})
    (folder / "model.safetensors").unlink()
    wanted = []
    monkeypatch.setattr("vla_runtime.common.hub.download", lambda ref, files, *_, **__: wanted.extend(files) or folder)
    assert "lacks: dim_modle" in refusal("someone/policy")
    assert "lacks: dim_modle" in verdict("someone/policy")
    assert "*.safetensors" not in wanted


def test_a_backbone_that_cannot_be_read_is_named_before_the_weights_are_needed(saved, tmp_path):
    folder = saved("smolvla")
    options = {"backbone": str(tmp_path), "tokenizer": str(folder / "tokenizer")}
    assert verdict(folder, **options) == refusal(folder, **options)


@pytest.mark.parametrize("save", [tiny.save_tdmpc, tiny.save_multi_task_dit])
def test_inspect_finds_nothing_wrong_with_a_whole_checkpoint(tmp_path, save):
    assert verdict(save(tmp_path / "checkpoint")) == ""


def channels_last(config):
    config["input_features"]["observation.images.left_wrist"]["shape"] = [32, 48, 3]


def old_step_name(pipeline):
    step_of(pipeline, "relative_actions_processor")["registry_name"] = "delta_actions_processor"


@pytest.mark.parametrize(
    ("name", "file", "change"),
    [
        ("seeing act", "config.json", channels_last),
        ("act", "config.json", lambda config: config.pop("type")),
        ("pi05", PRE, old_step_name),
        ("vqbet", "config.json", {"mlp_hidden_dim": 1024}),
    ],
)
def test_what_older_releases_saved_loads_and_acts_as_before(copy_of, saved, name, file, change):
    edit_json((folder := copy_of(name)) / file, change)
    (folder / "train_config.json").write_text(json.dumps({"policy": {"type": "act"}}))
    assert verdict(folder) == ""
    old, new = load(folder), load(saved(name))
    request = random_request(new.spec, 1)
    assert old.spec == new.spec
    assert np.array_equal(*(policy.predict_batch([request], [policy.new_memory()]) for policy in (old, new)))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("act", {"sead": 1}, "Did you mean 'seed'"),
        ("act", {"trust_remote_code": "no"}, "must be true or false"),
        ("act", {"as_lerobot_04": True}, "Leave as_lerobot_04 out"),
        ("act", {"rtc": True}, "rtc is for smolvla, pi0, pi05"),
        ("act", {"temporal_ensemble": 50}, "from -1 to 1"),
        ("act", {"replan_steps": 13}, "from 1 to the chunk's 12"),
        ("act", {"rate_hz": -1}, "rate_hz must be"),
        ("act", {"backbone": "x"}, "names no backbone"),
        ("act", {"dataset": "nowhere"}, "must be a LeRobotDataset"),
        ("diffusion", {"temporal_ensemble": True}, "is for act"),
        ("diffusion", {"denoising_steps": 21}, "from 1 to 20"),
        ("smolvla", {"cameras": "tip"}, "some of top"),
    ],
)
def test_a_wrong_option_is_named(saved, name, options, message):
    assert message in refusal(saved(name), **options)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("act", {"temporal_ensemble"}),
        ("diffusion", {"denoising_steps", "tolerance"}),
        ("smolvla", {"denoising_steps", "tolerance", "rtc", "rtc_horizon"}),
        (
            "pi05",
            {"denoising_steps", "tolerance", "rtc", "rtc_horizon", "subtask", "subtask_every_s", "subtask_prompt"},
        ),
    ],
)
def test_only_the_options_that_a_type_takes_are_listed(saved, name, expected):
    common = {"seed", *(field.name for field in fields(Reading))}
    assert set(family.describe(saved(name)).options) == common | expected


def test_rate_and_names_come_from_the_training_data_only_where_it_is_there(copy_of, tmp_path, monkeypatch):
    folder, joints = copy_of("act"), ["pan", "lift", "gripper"]
    scene = ("environment_state.0", "environment_state.1")
    open_spec = PolicySpec(
        rate_hz=0, action_names=("",) * 3, state_names=("",) * 3 + scene, cameras={}, chunk_steps=12, replan_steps=6
    )
    (folder / "train_config.json").write_text(json.dumps({"dataset": {"repo_id": "a/b", "root": str(tmp_path)}}))
    assert family.describe(folder).spec == open_spec

    (info := tmp_path / "meta/info.json").parent.mkdir()
    features = {ACTION: {"shape": [3], "names": {"motors": joints}}, STATE: {"shape": [3], "names": joints}}
    info.write_text(json.dumps({"fps": 25, "features": features}))
    named = replace(open_spec, rate_hz=25, action_names=tuple(joints), state_names=(*joints, *scene))
    assert family.describe(folder).spec == named
    assert family.describe(folder, check_names=False, rate_hz=0).spec == open_spec

    (folder / "train_config.json").unlink()
    assert family.describe(folder, dataset=str(tmp_path)).spec == named

    monkeypatch.setenv("HF_LEROBOT_HOME", str(home := tmp_path / "home"))
    shutil.copytree(info.parent, home / "hub/datasets--a--b/snapshots/0123/meta")
    (folder / "train_config.json").write_text(json.dumps({"dataset": {"repo_id": "a/b", "root": None}}))
    assert family.describe(folder).spec == named


@pytest.mark.parametrize("kind", ["pi0_fast", "vla0"])
def test_policies_with_tokens_are_left_to_their_own_families(copy_of, kind):
    folder = copy_of("act")
    assert family.recognises(folder)
    edit_json(folder / "config.json", {"type": kind})
    assert not family.recognises(folder)


def test_describing_needs_no_torch(saved):
    code = (
        "import sys, pathlib; from vla_policies.lerobot import family;"
        "print(family.describe(pathlib.Path(sys.argv[1])));"
        "assert not {'torch', 'lerobot', 'safetensors'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", code, saved("fine-tune")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = r"LeRobot smolvla.*'wrist'.*over its denoising steps.*denoising_steps=2.*problems=\(\)"
    assert re.search(expected, done.stdout)


@pytest.mark.parametrize("name", ["pi0", "pi05", "smolvla"])
def test_the_network_that_inspect_compares_with_takes_no_memory(saved, name):
    elements = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            made = operation(*arguments, **keywords or {})
            if isinstance(made, torch.Tensor) and not made.is_meta:
                elements.append(made.numel())
            return made

    config = load_config(Checkpoint.read(saved(name), Reading()), "cpu", torch.float32)
    with Watching():
        network = empty_network(config)
    assert all(parameter.is_meta for parameter in network.parameters())
    assert sum(elements) < 100
