"""VLA-0 and one's own vision-language model, against transformers' generate.

Once, outside these tests, NVlabs/vla0 at 731bef2 on transformers 4.57.1 gave the same tokens and actions for a small
model.
"""

import pickle
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tiny_vlas as tiny
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_vla_heads import check_head
from tiny_vlas import AXES, HIGH, LOW, STEPS, Answer, Case, actions_of, engine_for, open_session, request
from verdicts import verdict
from vla_policies.codecs.fast import FastTokenizer
from vla_policies.vlm import family
from vla_policies.vlm.recipe import MODEL_TYPES

from vla_runtime import inspect_policy
from vla_runtime.errors import InputError

SYSTEM = (
    "Analyze the input image and predict robot actions for the next 4 timesteps. Each action has 2 dimensions. "
    "Output a single sequence of 8 integers (0-1000 each), representing the 4 timesteps sequentially. "
    "Provide only space separated numbers. Nothing else."
)
QWEN = {"action_type": "original", "history": 1, "rgb_input": True, "qwen_model_id": "Qwen/Qwen2.5-VL-3B-Instruct"}
QWEN |= {"horizon": STEPS, "original_action_dim": AXES, "num_bins_actions": 1000, "rgb_img_size": [56, 56]}
QWEN |= {"num_cam": 2, "tiled_rgb_imgs": True, "add_vision_id": True}
DATA = {"ROBOVERSE": {"cfg_opts": "IMAGE.crop_img:0.875:IMAGE.img_size:56:IMAGE.cam_list:('3p1','3p2')"}}
MANIFEST = {
    "format_version": 1,
    "family": "vlm",
    "chunk_steps": STEPS,
    "cameras": {"top": [40, 56]},
    "prompt": {"text": "{task} from {state}", "system": "Move."},
    "codec": {"type": "integers", "bins": 100},
    "action": {"names": ["lift", "grip"], "low": LOW, "high": HIGH},
    "state": {"names": ["grip", "lift"], "low": [-4, 0], "high": [6, 20], "bins": 10},
}


def vla0_inputs(processor, observation):
    frames = torch.tensor(np.stack(list(observation.images.values()))).permute(0, 3, 1, 2).float()[..., 2:37, 4:53]
    frames = torch.nn.functional.interpolate(frames, (56, 56), mode="bilinear").permute(0, 2, 3, 1).numpy()
    text = f"system:{SYSTEM}<end>user:Picture 1: <see><pixels><seen>{observation.task}<end>assistant:"
    return processor(text=[text], images=[Image.fromarray(np.hstack(frames).astype(np.uint8))], return_tensors="pt")


@pytest.fixture(scope="module")
def vla0(tmp_path_factory):
    run, (model, processor) = tmp_path_factory.mktemp("vla0"), tiny.stock_vlm("qwen2_5_vl")
    seen, words = tiny.observations(["3p1", "3p2"], states=0), processor.tokenizer
    prompts = [vla0_inputs(processor, observation) for observation in seen]
    texts = [" ".join(str(round(500 + 500 * value)) for value in chunk.ravel()) for chunk in tiny.lessons()]
    tiny.teach_text(model, words, prompts, texts)
    model.generation_config.repetition_penalty = 1.05
    for part in (model, processor):
        part.save_pretrained(run / "model_last")
    (run / "config.yaml").write_text(yaml.safe_dump({"MODEL": {"QWEN": QWEN}, "DATALOADER": DATA}))
    tiny.write_json(run / "dataset_stats.json", {"out_ori_act": {"min": LOW, "max": HIGH}})
    answers, allowed = [], words.encode("0123456789 <end>")  # its whole grammar
    for inputs in prompts:
        tokens, logits = tiny.generate(model, inputs, lambda _: allowed, words.eos_token_id)
        levels = np.array(words.decode(tokens[:-1]).split(" "), int).reshape(STEPS, AXES)
        answers.append(Answer(tokens, logits, LOW + levels / 1000 * (HIGH - LOW)))
    return Case(run, seen, answers)


@pytest.fixture(scope="module")
def vla0_engine(vla0):
    return engine_for(vla0.folder)


@pytest.fixture
def run(vla0, tmp_path):
    return shutil.copytree(vla0.folder, tmp_path / "a run")


def test_vla0_gives_its_own_tokens(vla0, vla0_engine, monkeypatch):
    tiny.check_exact(vla0_engine, vla0)
    tiny.check_logits(vla0_engine, vla0, monkeypatch)
    tiny.check_bfloat16(vla0)


def test_a_head_is_trained_for_vla0(vla0, tmp_path):
    check_head(vla0, tmp_path / "head")


def test_vla0_streams_its_first_step_early(vla0, vla0_engine):
    pieces = vla0_engine.run(open_session(vla0_engine, vla0.observations[0], 0), request(vla0.observations[0]))
    assert (len(pieces[0].actions), pieces[0].final) == (1, False)


def test_a_number_beyond_the_bins_is_a_fault(vla0, run):
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("actions: 1000", "actions: 100"))
    engine, observation = engine_for(run), vla0.observations[0]
    (piece,) = engine.run(open_session(engine, observation, 0), request(observation))
    assert "is not one of 0 to 100" in piece.fault
    assert len(piece.actions) == 0


def test_the_run_s_data_settings_are_read_from_their_file(run, caplog):
    loader = {"ROBOVERSE": {"cfg_path": "configs/mine.yaml", "cfg_opts": ""}}
    (run / "config.yaml").write_text(yaml.safe_dump({"MODEL": {"QWEN": QWEN}, "DATALOADER": loader}))
    assert (inspect_policy(str(run))["facts"]["crop"], "data_config=FILE" in caplog.text) == ("1.0", True)
    (file := run.parent / "configs/mine.yaml").parent.mkdir()
    file.write_text("IMAGE: {crop_img: 0.5, cam_list: [left, right]}")
    found = inspect_policy(str(run))
    assert (found["facts"]["crop"], list(found["spec"]["cameras"])) == ("0.5", ["left", "right"])
    assert "data_config" in found["options"]
    file.write_text("LEROBOT: {convert_ori_act_to_delta_act: true}")
    with pytest.raises(InputError, match="convert_ori_act_to_delta_act"):
        inspect_policy(str(run))


def test_pickled_statistics_are_refused_with_a_conversion_that_works(run, monkeypatch):
    (run / "dataset_stats.json").unlink()
    with pytest.raises(InputError, match="lacks statistics"):
        engine_for(run)
    (run / "dataset_stats.pkl").write_bytes(pickle.dumps({"out_ori_act": {"min": LOW, "max": HIGH}}))
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    with pytest.raises(InputError, match="a pickle, which is never opened") as refusal:
        engine_for(run)
    subprocess.run([sys.executable, *shlex.split(str(refusal.value).splitlines()[1])[1:]], cwd=run, check=True)
    assert family.describe(run / "model_last").problems == ()


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("dataset_stats.json", "-3.0,", "", "have 1 and 2 values, not 2"),
        ("dataset_stats.json", "-3.0", "NaN", "finite numbers"),
        ("dataset_stats.json", "out_ori_act", "other", "has no 'out_ori_act'"),
        ("config.yaml", "history: 1", "history: 2", "its history is 2"),
        ("config.yaml", "horizon: 4", "horizon: !!python/object/apply:os.getcwd []", "config.yaml"),
        ("model_last/config.json", '"intermediate_size": 64', '"intermediate_size": 48', "do not fit its config"),
    ],
)
def test_a_bad_vla0_file_is_refused(run, file, old, new, message):
    (run / file).write_text((run / file).read_text().replace(old, new))
    with pytest.raises(InputError, match=message) as refusal:
        engine_for(run)
    assert verdict(run) == str(refusal.value)


def test_bad_weights_are_refused(run):
    weights = load_file(file := run / "model_last/model.safetensors", backend="pread")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match="truncated"):
        engine_for(run)
    save_file({name: tensor for name, tensor in weights.items() if "merger.mlp.0.bias" not in name}, file)
    with pytest.raises(InputError, match="lacks 1 of its weights"):
        engine_for(run)
    assert "lacks 1 of its weights" in verdict(run)
    save_file({name: tensor * np.nan if "merger" in name else tensor for name, tensor in weights.items()}, file)
    with pytest.raises(InputError, match="holds NaN") as refusal:
        engine_for(run)
    assert verdict(run) == str(refusal.value)
    file.rename(file.with_name("pytorch_model.bin"))
    with pytest.raises(InputError, match="a pickle"):
        engine_for(run)


def test_a_task_cannot_spell_a_marker(vla0_engine):
    with pytest.raises(InputError, match="<pixels>, one of the model's own markers"):
        vla0_engine.open_session("look at <pixels>")


def save_own(folder, kind="smolvlm", **changes):
    model, processor = tiny.stock_vlm(kind)
    model.generation_config.repetition_penalty = 1.3
    for part in (model, processor):
        part.save_pretrained(folder)
    tiny.write_json(folder / "vla_policy.json", MANIFEST | changes)
    return model, processor


def own_inputs(processor, observation, text="system:Move.<end>user:<image>{}<end>assistant:"):
    levels = ((observation.state - [-4, 0]) // [1, 2]).astype(int)
    text = text.format(f"{observation.task} from {levels[0]} {levels[1]}")
    return processor(text=[text], images=[[Image.fromarray(observation.images["top"])]], return_tensors="pt")


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_ones_own_model_gives_the_tokens_of_generate(kind, tmp_path):
    text = "system:Move.<end>user:<image>{}<end>assistant:"
    text = text.replace("<image>", "<see><pixels><seen>") if kind.startswith("qwen") else text
    changes = {"prompt": {"text": "<image>{task} from {state}", "chat": False}} if kind == "paligemma" else {}
    (model, processor), text = save_own(tmp_path, kind, **changes), "<image>{}" if changes else text
    engine, words, seen, answers = engine_for(tmp_path), processor.tokenizer, tiny.observations(["top"]), []
    for observation in seen:
        inputs = own_inputs(processor, observation, text)
        tokens, logits = tiny.generate(model, inputs, engine.policy.codec.allowed, words.eos_token_id)
        levels = np.array(words.decode(tokens[:-1]).split(" "), int).reshape(STEPS, AXES)
        answers.append(Answer(tokens, logits, LOW + levels / 99 * (HIGH - LOW)))
    tiny.check_exact(engine, Case(tmp_path, seen, answers))
    assert verdict(tmp_path) == ""


def test_a_forced_prefix_is_continued_and_relative_actions_follow_each_robots_state(tmp_path):
    model, processor = save_own(tmp_path, action=MANIFEST["action"] | {"relative": ["lift"]})
    engine, words, seen = engine_for(tmp_path), processor.tokenizer, tiny.observations(["top"])
    origins = [np.array([observation.state[1], 0]) for observation in seen]
    forced = LOW + np.array([[7, 99], [0, 42]]) / 99 * (HIGH - LOW)
    requests = [request(own, prefix=forced + origin) for own, origin in zip(seen, origins, strict=True)]
    results = tiny.run_together(engine, [open_session(engine, own, 4) for own in seen], requests)
    for observation, origin, (tokens, pieces) in zip(seen, origins, results, strict=True):
        inputs = tiny.followed_by(own_inputs(processor, observation), said := words.encode("7 99 0 42 "))
        assert tokens == tiny.generate(model, inputs, engine.policy.codec.allowed, words.eos_token_id, said)[0]
        levels = np.array(words.decode(tokens[:-1]).split(" "), int).reshape(STEPS, AXES)[2:]
        assert pieces[0].first_step == 2
        np.testing.assert_allclose(actions_of(pieces), origin + LOW + levels / 99 * (HIGH - LOW))


def test_ones_own_bins_and_fast_codes_have_the_ids_that_the_file_names(tmp_path):
    model, processor = save_own(tmp_path, codec={"type": "bins", "bins": 50, "first_id": 1350})
    engine, observation = engine_for(tmp_path), tiny.observations(["top"])[0]
    inputs = own_inputs(processor, observation)
    tokens, _ = tiny.generate(model, inputs, lambda said: range(1350, 1400) if len(said) < 8 else (), 0)
    pieces = engine.run(open_session(engine, observation, 3), request(observation))
    levels = np.reshape(tokens[:-1], (STEPS, AXES)) - 1350
    np.testing.assert_allclose(actions_of(pieces), LOW + levels / 49 * (HIGH - LOW))

    (tmp_path / "action_tokenizer").mkdir()
    (fast := FastTokenizer.fit(tiny.lessons(), codes=256)).bpe.save(str(tmp_path / "action_tokenizer/tokenizer.json"))
    tiny.write_json(tmp_path / "action_tokenizer/processor_config.json", {"scale": 10, "min_token": fast.min_token})
    tiny.edit_json(tmp_path / "vla_policy.json", codec={"type": "fast", "first_id": 1399, "descending": True})
    zero = 1399 - fast.bpe.encode(chr(-fast.min_token)).ids[0]
    middle = family.load(tmp_path).codec.decode([zero] * 8 + [processor.tokenizer.eos_token_id])
    np.testing.assert_allclose(middle, np.tile((LOW + HIGH) / 2, (STEPS, 1)))


@pytest.fixture(scope="module")
def own_folder(tmp_path_factory):
    save_own(folder := tmp_path_factory.mktemp("own"))
    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "format_version is 2"),
        ({"promt": {}}, r"vla_policy\.json: Unknown key 'promt'. Did you mean 'prompt'"),
        ({"chunk_steps": 0}, "chunk_steps must be"),
        ({"action": {}}, "statistics action.low and action.high must be lists"),
        ({"action": {"low": [0], "high": [1, 2]}}, "have 1 and 2 values"),
        ({"action": {"low": [3], "high": [1]}}, "wrong order"),
        ({"action": {"low": [0], "high": [1], "names": ["a", "b"]}}, "action.names must be 1"),
        ({"action": MANIFEST["action"] | {"relative": ["elbow"]}}, "action.relative"),
        ({"state": None}, "so state must give"),
        ({"cameras": {"top": [40]}}, "cameras.top must be a height and a width"),
        ({"codec": {"type": "bins", "centres": True}}, "Unknown key 'codec.centres'"),
        ({"codec": {"type": "bins", "first_id": 1300}}, "needs token 1555, and the model has 1400"),
        ({"codec": {"end": "stop"}}, "spells 'stop' with 4 tokens"),
        ({"codec": {"type": "fast", "first_id": 400, "tokenizer": "../other"}}, "lies outside it"),
        ({"prompt": {"chat": False}}, "number of images"),
    ],
)
def test_a_mistake_in_ones_own_file_is_named(own_folder, changes, message):
    tiny.write_json(own_folder / "vla_policy.json", MANIFEST | changes)
    with pytest.raises(InputError, match=message) as refusal:
        engine_for(own_folder)
    assert "\n" not in str(refusal.value)
    assert verdict(own_folder) == str(refusal.value)


def test_code_in_ones_own_folder_is_never_run(tmp_path):
    save_own(tmp_path)
    (tmp_path / "trap.py").write_text(tiny.TRAP)
    tiny.edit_json(tmp_path / "config.json", auto_map={"AutoConfig": "trap.Config", "AutoModel": "trap.Model"})
    tiny.edit_json(tmp_path / "processor_config.json", auto_map={"AutoProcessor": "trap.Processor"})
    tiny.edit_json(tmp_path / "tokenizer_config.json", auto_map={"AutoTokenizer": ["trap.Words", None]})
    assert family.load(tmp_path).spec.action_names == ("lift", "grip")
    tiny.edit_json(tmp_path / "config.json", model_type="trap")
    with pytest.raises(InputError, match="holds a trap model"):
        family.load(tmp_path)
