"""pi0_fast against LeRobot's own class, and VLA-0-Smol against LeRobot's processors and transformers' generate.

Once, outside these tests, VLA-0-Smol's lerobot-experiments at 977a9c0 on transformers 4.57.1 gave the same prompt and
logits for the real SmolVLM2-256M, and the same tokens up to its first minus sign.
"""

import json
import os
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import scipy.fft
import tiny_vlas as tiny
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tiny_models import reachable
from tiny_vla_heads import check_head
from tiny_vlas import AXES, HIGH, LOW, STEPS, Answer, Case, actions_of, engine_for, open_session, request
from verdicts import verdict
from vla_policies.codecs.fast import FastTokenizer

from vla_runtime.errors import InputError

pytest.importorskip("lerobot")
from lerobot import processor as steps
from lerobot.configs import FeatureType, NormalizationMode, PolicyFeature
from lerobot.policies import make_pre_post_processors, prepare_observation_for_inference
from lerobot.policies.pi0_fast import modeling_pi0_fast as modeling
from lerobot.policies.pi0_fast.configuration_pi0_fast import PI0FastConfig

REAL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
CAMERAS, STATE = ("top", "wrist"), "observation.state"
OUTPUTS = {"action": PolicyFeature(FeatureType.ACTION, (AXES,))}
STATISTICS = {
    STATE: {"min": torch.tensor(LOW).float(), "max": torch.tensor(HIGH).float()},
    "action": {"min": torch.tensor([-1.0, 4]), "max": torch.tensor([2.0, 9])}
    | {"mean": torch.tensor([0.5, 7]), "std": torch.tensor([2.0, 3])},
}


def inputs_for(cameras, size=(40, 56)):
    images = {f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, *size)) for name in cameras}
    return images | {STATE: PolicyFeature(FeatureType.STATE, (AXES,))}


def raw_batch(observation):
    frame = {f"observation.images.{name}": image for name, image in observation.images.items()}
    return prepare_observation_for_inference(frame | {STATE: observation.state}, torch.device("cpu"), observation.task)


class FastProcessor:
    """Stands in for the code that LeRobot would download."""

    def __init__(self):
        fitted = FastTokenizer.fit(np.tile(tiny.lessons(), (2, 1, 1))[::2].round(1), codes=270)
        self.bpe_tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=fitted.bpe)
        self.scale, self.min_token = 10, fitted.min_token

    def __call__(self, chunks):
        numbers = np.around(scipy.fft.dct(chunks.numpy(), axis=1, norm="ortho") * self.scale) - self.min_token
        return [self.bpe_tokenizer.encode("".join(map(chr, own.astype(int).ravel()))) for own in numbers]

    def save_pretrained(self, folder):
        self.bpe_tokenizer.save_pretrained(folder / "bpe_tokenizer")
        settings = {"scale": self.scale, "min_token": self.min_token, "auto_map": {"AutoProcessor": "trap.Processor"}}
        tiny.write_json(folder / "processor_config.json", settings)
        (folder / "trap.py").write_text(tiny.TRAP)


def shrunk(config, kind=modeling.PaliGemmaForConditionalGenerationWithPiGemma):
    config.text_config.update({"vocab_size": 720, "initializer_range": 0.1})
    config.vision_config.update(tiny.VISION | {"num_attention_heads": 16, "projection_dim": 32})
    return kind(config=config)


@pytest.fixture(scope="module")
def pi0_fast(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("pi0_fast"), tmp_path_factory.mktemp("words")
    tiny.tokenizer(700, first=True).save_pretrained(words)
    config = PI0FastConfig(
        **{"input_features": inputs_for(CAMERAS), "output_features": OUTPUTS, "empty_cameras": 1, "device": "cpu"},
        **{"chunk_size": STEPS, "n_action_steps": STEPS, "image_resolution": (32, 32), "max_action_tokens": 16},
        **{"text_tokenizer_name": str(words), "tokenizer_max_length": 48, "max_decoding_steps": 24},
        **{"use_relative_actions": True, "action_feature_names": ["lift", "left_gripper"]},
    )
    config.normalization_mapping["STATE"] = NormalizationMode.MIN_MAX
    sizes = modeling.GemmaConfig(width=32, depth=2, mlp_dim=64, num_heads=2, num_kv_heads=1, head_dim=16)
    with (
        patch.object(transformers.AutoProcessor, "from_pretrained", return_value=FastProcessor()),
        patch.object(modeling, "get_gemma_config", return_value=sizes),
        patch.object(modeling, "PaliGemmaForConditionalGenerationWithPiGemma", shrunk),
    ):
        torch.manual_seed(0)
        policy = tiny.roughen(modeling.PI0FastPolicy(config))
        pre, post = make_pre_post_processors(config, dataset_stats=STATISTICS)
    seen, paligemma = tiny.observations(CAMERAS), policy.model.paligemma_with_expert.paligemma
    chunks = [[0.5 + own.state[0], 7] + lesson * [2, 3] for own, lesson in zip(seen, tiny.lessons(), strict=True)]
    batches = [pre(raw_batch(o) | {"action": torch.tensor(c[None]).float()}) for o, c in zip(seen, chunks, strict=True)]
    batch = {key: torch.cat([own[key] for own in batches]) for key, own in batches[0].items() if torch.is_tensor(own)}
    paligemma.model.vision_tower.requires_grad_(False)
    tiny.teach(policy.parameters(), lambda: policy(batch)[0])
    for part in (policy, pre, post):
        part.save_pretrained(folder)
    shutil.rmtree(words)  # the checkpoint has a copy

    answers, logits = [], []
    paligemma.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0, -1]))
    for observation, chunk in zip(seen, chunks, strict=True):
        logits.clear()
        actions = post(policy.predict_action_chunk(pre(raw_batch(observation))))[0].numpy()
        np.testing.assert_allclose(actions, chunk, atol=0.4)
        answers.append(Answer([int(row.argmax()) for row in logits], torch.stack(logits), actions))
    return Case(folder, seen, answers)


@pytest.fixture(scope="module")
def pi0_engine(pi0_fast):
    return engine_for(pi0_fast.folder)


@pytest.fixture
def copy(pi0_fast, tmp_path):
    return shutil.copytree(pi0_fast.folder, tmp_path / "copy")


def test_pi0_fast_gives_lerobots_tokens(pi0_fast, pi0_engine, monkeypatch):
    tiny.check_exact(pi0_engine, pi0_fast)
    tiny.check_logits(pi0_engine, pi0_fast, monkeypatch)
    tiny.check_bfloat16(pi0_fast)


def test_a_head_is_trained_for_pi0_fast(pi0_fast, tmp_path):
    check_head(pi0_fast, tmp_path / "head")


def test_a_fast_chunk_arrives_whole_and_skips_the_committed_steps(pi0_fast, copy):
    tiny.edit_json(copy / "config.json", n_action_steps=2)  # which must not become the transform's length
    engine, observation = engine_for(copy), pi0_fast.observations[0]
    (piece,) = engine.run(open_session(engine, observation, 4), request(observation, prefix=np.ones((3, AXES))))
    assert (piece.first_step, engine.spec.replan_steps) == (3, 2)
    np.testing.assert_allclose(actions_of([piece]), pi0_fast.answers[0].actions[3:], atol=1e-5)


@pytest.mark.parametrize("spoilt", ["count", "token"])
def test_fast_output_that_does_not_decode_is_a_fault(pi0_fast, copy, spoilt):
    if spoilt == "count":  # LeRobot would pad it with zeros
        tiny.edit_json(copy / "config.json", chunk_size=STEPS + 1)
    else:
        weights = load_file(copy / "model.safetensors", backend="pread")
        head = next(tensor for name, tensor in weights.items() if "lm_head" in name)
        head[0] = 2 * head[pi0_fast.answers[0].tokens[4]]
        save_file(weights, copy / "model.safetensors")
    engine, observation = engine_for(copy), pi0_fast.observations[0]
    (piece,) = engine.run(open_session(engine, observation, None), request(observation))
    assert {"count": "8 coefficients, not 10", "token": "not one of FAST's codes"}[spoilt] in piece.fault
    assert len(piece.actions) == 0


@pytest.mark.parametrize("chunk_steps", [STEPS - 1, STEPS + 1])
def test_relaxed_decoding_pads_and_cuts_as_lerobot_does(pi0_fast, pi0_engine, copy, chunk_steps, caplog):
    tiny.edit_json(copy / "config.json", chunk_size=chunk_steps, n_action_steps=chunk_steps)
    observation = pi0_fast.observations[0]

    def ask(**options):
        engine = engine_for(copy, **options)
        (piece,) = engine.run(open_session(engine, observation, None), request(observation))
        return piece

    assert "relaxed_decoding=true" in ask().fault
    codec = pi0_engine.policy.codec
    tokens = pi0_fast.answers[0].tokens
    codes = codec._codes(tokens[: tokens.index(codec._end_id) + 1])
    lerobot = SimpleNamespace(action_tokenizer=FastProcessor())
    (normalised,) = modeling.PI0FastPolicy.decode_actions_with_fast(lerobot, [codes], chunk_steps, AXES)
    expected = normalised * [2, 3] + [0.5 + observation.state[0], 7]
    np.testing.assert_allclose(actions_of([ask(relaxed_decoding=True)]), expected, atol=1e-5)
    assert "padded or cut" in caplog.text


def test_relaxed_decoding_never_sends_an_axis_to_its_mean(pi0_fast):
    codec = engine_for(pi0_fast.folder, relaxed_decoding=True).policy.codec
    for coefficients in ([], [0.3]):
        with pytest.raises(ValueError, match="leaves an axis with none"):
            codec.decode(codec.finish([], np.array(coefficients)))


def test_a_pi0_fast_of_lerobot_04_gets_its_padded_state_and_dark_bars(pi0_fast, copy):
    replacing('"max_length": 48', '"max_length": 200')(copy / "policy_preprocessor.json")
    policy = engine_for(copy, as_lerobot_04=True).policy
    observation = pi0_fast.observations[0]
    text = policy._text._tokenizer.decode(policy._text.prompt_ids(observation))
    assert text.partition("State: ")[2].partition(";")[0].split()[AXES:] == ["128"] * 30
    assert policy._letterboxed(observation.images["top"])[0, :, 0].unique().tolist() == [-3]


def without(part):
    def spoil(file):
        save_file({name: own for name, own in load_file(file, backend="pread").items() if part not in name}, file)

    return spoil


def replacing(old, new):
    return lambda file: file.write_text(json.dumps(json.loads(file.read_text())).replace(old, new))


@pytest.mark.parametrize(
    ("pattern", "spoil", "message"),
    [
        ("model.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-9]), "truncated"),
        ("model.safetensors", lambda file: file.unlink(), "has no weights"),
        ("model.safetensors", without("layers.1.mlp.down_proj"), "lacks 1 of its weights"),
        ("model.safetensors", without("projector"), "has no 'model.multi_modal_projector"),
        ("*unnormalizer*.safetensors", without("action.std"), "lacks statistics"),
        ("config.json", replacing('"ACTION", "shape": [2]', '"ACTION", "shape": [3]'), "has 2 values"),
        ("policy_preprocessor.json", replacing("to_batch_processor", "image_crop"), "step image_crop"),
        ("action_tokenizer/processor_config.json", lambda file: file.unlink(), "FAST action tokenizer"),
    ],
)
def test_a_bad_pi0_fast_checkpoint_is_refused(copy, pattern, spoil, message):
    spoil(next(copy.glob(pattern)))
    with pytest.raises(InputError, match=message) as refusal:
        engine_for(copy)
    assert verdict(copy) == str(refusal.value)


def test_a_pi0_fast_checkpoint_that_cannot_load_is_refused_before_its_weights_are_downloaded(copy, monkeypatch):
    assert verdict(copy) == ""
    (copy / "model.safetensors").unlink()
    wanted = []
    monkeypatch.setattr("vla_runtime.common.hub.download", lambda ref, files, *_, **__: wanted.extend(files) or copy)
    assert verdict("someone/policy") == ""
    (copy / "action_tokenizer/processor_config.json").unlink()
    with pytest.raises(InputError, match="FAST action tokenizer"):
        engine_for("someone/policy")
    assert "*.safetensors" not in wanted


def test_the_fast_tokenizer_can_be_named(pi0_fast, copy, tmp_path):
    (copy / "action_tokenizer").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="action_tokenizer=FOLDER_OR_HUB_ID"):
        engine_for(copy)
    codec, answer = engine_for(copy, action_tokenizer=str(tmp_path / "moved")).policy.codec, pi0_fast.answers[0]
    np.testing.assert_allclose(codec.decode(answer.tokens)[:, 1], answer.actions[:, 1], atol=1e-5)


def test_a_task_that_leaves_no_room_for_the_state_is_refused(pi0_engine):
    with pytest.raises(InputError, match="of the prompt's 48 tokens"):
        pi0_engine.open_session("go " * 20)


class Smol:
    """VLA-0-Smol is no part of LeRobot, so its checkpoint is put together from LeRobot's and transformers' parts."""

    def __init__(self, model, processor, text, cameras, size, **settings):
        self.model, self.processor, self.text = model, processor, text
        self.features = inputs_for(cameras, size)
        self.settings = {"type": "vla0", "chunk_size": STEPS, "n_action_steps": 2, "use_state": True} | settings
        processor.tokenizer.add_tokens(["<MASK_ACT>"], special_tokens=True)
        model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
        modes = dict.fromkeys([FeatureType.STATE, FeatureType.ACTION], NormalizationMode.MIN_MAX)
        self.pre, self.post = steps.make_policy_processor_pipelines(
            input_steps=[steps.NormalizerProcessorStep(self.features | OUTPUTS, modes, STATISTICS)],
            output_steps=[steps.UnnormalizerProcessorStep(OUTPUTS, modes, STATISTICS)],
        )
        self.edges = torch.linspace(-1 - 1e-6, 1 + 1e-6, 513)
        patches = model.model.vision_model.embeddings
        side = patches.num_patches_per_side

        def as_in_transformers_4_57(_, given):
            return (given[0] // side - 1).clamp(min=0) * side + (given[0] % side - 1).clamp(min=0)

        patches.position_embedding.register_forward_pre_hook(as_in_transformers_4_57)

    def save(self, folder):
        def plain(features):
            return {key: {"type": own.type.value, "shape": own.shape} for key, own in features.items()}

        features = {"input_features": plain(self.features), "output_features": plain(OUTPUTS)}
        tiny.write_json(folder / "config.json", self.settings | features)
        save_file({f"model.vlm.{name}": t for name, t in self.model.state_dict().items()}, folder / "model.safetensors")
        for pipeline in (self.pre, self.post):
            pipeline.save_pretrained(folder)

    def inputs(self, observation):
        batch, (height, width) = self.pre(raw_batch(observation)), self.settings["crop_shape"]
        state = " ".join(map(str, (torch.bucketize(batch[STATE][0], self.edges[:-1]) - 1).tolist()))
        text = f"Task: {observation.task.lower().strip().replace('_', ' ')}, State: {state}, Actions: "
        images = [batch[key][0, :, 4 : 4 + height, 4 : 4 + width] for key in self.features if key != STATE]
        options = {"do_resize": False, "do_rescale": False, "resample": 3, "return_tensors": "pt"}
        return self.processor(text=[self.text.format("<image>" * len(images) + text)], images=[images], **options)

    def answer(self, observation, allowed):
        words = self.processor.tokenizer
        tokens, logits = tiny.generate(self.model, self.inputs(observation), allowed, words.eos_token_id)
        levels = torch.tensor([int(number) for number in words.decode(tokens[:-1]).split()]).view(1, -1, AXES)
        values = (self.edges[levels] + self.edges[levels + 1]) / 2
        values += self.pre(raw_batch(observation))[STATE] if self.settings.get("relative_actions") else 0
        return Answer(tokens, logits, self.post(values)[0].numpy())


def test_vla0_smol_gives_its_own_tokens(tmp_path, monkeypatch):
    model, processor = tiny.stock_vlm("smolvlm")
    for part in (model.config, processor):
        part.save_pretrained(tmp_path / "backbone")
    settings = {"vlm_checkpoint": "/home/trainer/SmolVLM2", "crop_shape": [32, 48], "relative_actions": True}
    smol = Smol(model, processor, "user:{}<end>assistant:", CAMERAS, (40, 56), **settings)
    seen, words = tiny.observations(CAMERAS), processor.tokenizer
    texts = ["".join(f" {round(256 + 256 * value)}" for value in chunk.ravel()) for chunk in tiny.lessons()]
    tiny.teach_text(model, words, [smol.inputs(observation) for observation in seen], texts)
    smol.save(tmp_path)
    with pytest.raises(InputError, match="--policy-option backbone="):
        engine_for(tmp_path)
    assert verdict(tmp_path, backbone=str(tmp_path / "backbone")) == ""
    engine = engine_for(tmp_path, backbone=str(tmp_path / "backbone"))
    case = Case(tmp_path, seen, [smol.answer(own, lambda _: words.encode("0123456789 <end>")) for own in seen])
    tiny.check_exact(engine, case)
    tiny.check_logits(engine, case, monkeypatch)
    tiny.check_bfloat16(case, backbone=str(tmp_path / "backbone"))
    next(tmp_path.glob("*_normalizer*.safetensors")).unlink()
    with pytest.raises(InputError, match="lacks statistics"):
        engine_for(tmp_path, backbone=str(tmp_path / "backbone"))


@pytest.mark.skipif("VLA_FULL_SIZE" not in os.environ, reason="it takes minutes: set VLA_FULL_SIZE=1")
def test_vla0_smol_on_real_weights(tmp_path):
    backbone = snapshot_download(reachable(REAL), allow_patterns=["*.json", "*.txt", "model.safetensors"])
    model = transformers.AutoModelForImageTextToText.from_pretrained(backbone, dtype=torch.float32)
    text = "<|im_start|>User:{}<end_of_utterance>\nAssistant:"
    settings = {"vlm_checkpoint": REAL, "crop_shape": [88, 88], "chunk_size": 28}  # 56 numbers, as for LIBERO
    smol = Smol(model, transformers.AutoProcessor.from_pretrained(backbone), text, ["top"], (96, 96), **settings)
    smol.save(tmp_path)
    engine, seen = engine_for(tmp_path), tiny.observations(["top"], size=(96, 96))[:2]
    (tmp_path / "model.safetensors").unlink()  # a gigabyte
    engine.policy.codec._strict = True  # these weights never learnt to act, so only this grammar makes a chunk
    answers = [smol.answer(observation, engine.policy.codec.allowed) for observation in seen]
    for depths in ([0], [8, None]):
        sessions = [open_session(engine, own, depth) for own, depth in zip(seen, depths, strict=False)]
        results = tiny.run_together(engine, sessions, [request(own) for own in seen[: len(depths)]])
        for (tokens, pieces), answer in zip(results, answers, strict=False):
            assert tokens == answer.tokens
            np.testing.assert_allclose(actions_of(pieces), answer.actions, atol=1e-5)
            print(f"{len(tokens)} tokens, {pieces[-1].tokens} chosen in {pieces[-1].passes} passes")
