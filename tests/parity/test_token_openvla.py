"""OpenVLA, against transformers' own DINOv2, SigLIP and Llama holding the same weights.

Once, outside these tests, openvla/openvla at c8f03f4 on transformers 4.40.1 and timm 0.9.16 gave the same tokens and
actions, with random vision towers of full size and a small Llama.
"""

import shutil

import numpy as np
import pytest
import tiny_vlas as tiny
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_vla_heads import check_head
from tiny_vlas import Answer, Case, engine_for, open_session, request
from verdicts import verdict
from vla_policies.openvla import family
from vla_policies.openvla.eyes import _cropped

from vla_runtime.common.compatibility import Layout, check_robot
from vla_runtime.contracts import Axis, RobotSpec
from vla_runtime.errors import InputError

VISION = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 16, "image_size": 28, "patch_size": 14}
VISION |= {"initializer_range": 0.2, "layer_norm_eps": 1e-6, "hidden_act": "gelu"}
SCALES = [{"mean": [0.48, 0.46, 0.41], "std": [0.23, 0.22, 0.22]}, {"mean": [0.5] * 3, "std": [0.5] * 3}]
ARM = {"q01": [-0.1, -0.2, -0.3, -1, -2, -3, 0], "q99": [0.3, 0.2, 0.1, 3, 2, 1, 1], "mask": [True] * 6 + [False]}
SETS = {"bridge": {"action": ARM}, "cart": {"action": {"q01": [0, 0], "q99": [1, 2]}}}


def as_timm(tower):
    """Its weights under the names that they have in a checkpoint."""
    embeddings, weights = tower.embeddings, {}

    def add(name, *layers):
        weights.update({f"{name}.{p}": torch.cat([getattr(own, p) for own in layers]) for p in ("weight", "bias")})

    add("patch_embed.proj", next(own for own in embeddings.modules() if isinstance(own, torch.nn.Conv2d)))
    if dino := hasattr(embeddings, "cls_token"):
        weights["cls_token"] = embeddings.cls_token + embeddings.position_embeddings[:, :1]
        weights |= {"reg_token": embeddings.register_tokens, "pos_embed": embeddings.position_embeddings[:, 1:]}
    else:
        weights["pos_embed"] = embeddings.position_embedding.weight[None]
    for index, block in enumerate(next(own for own in tower.modules() if isinstance(own, torch.nn.ModuleList))):
        linears = {name.rpartition(".")[2]: own for name, own in block.named_modules() if hasattr(own, "in_features")}
        add(f"blocks.{index}.attn.qkv", *(own for n in "qkv" for name, own in linears.items() if name[0] == n))
        add(f"blocks.{index}.attn.proj", next(own for name, own in linears.items() if name[0] in "od"))
        for n, norm in enumerate((own for own in block.children() if isinstance(own, torch.nn.LayerNorm)), 1):
            add(f"blocks.{index}.norm{n}", norm)
            add(f"blocks.{index}.mlp.fc{n}", linears[f"fc{n}"])
            if dino:
                weights[f"blocks.{index}.ls{n}.scale_factor"] = getattr(block, f"layer_scale{n}").lambda1
    return weights


@pytest.fixture(scope="module")
@torch.no_grad()
def openvla(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("checkpoint"), tiny.tokenizer()
    torch.manual_seed(0)
    text = tiny.TEXT | {"vocab_size": 32064, "eos_token_id": None}
    llama = tiny.roughen(transformers.LlamaForCausalLM(transformers.LlamaConfig(**text)))
    llama.lm_head.weight[: 32000 - 256] = llama.lm_head.weight[32000:] = 0  # as training would teach it
    dino = transformers.Dinov2WithRegistersModel(transformers.Dinov2WithRegistersConfig(**VISION))
    siglip = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION, intermediate_size=48))
    layers = {"fc1": torch.nn.Linear(64, 256), "fc2": torch.nn.Linear(256, 32), "fc3": torch.nn.Linear(32, 32)}
    parts = {
        "language_model": llama.state_dict(),
        "vision_backbone.featurizer": as_timm(tiny.roughen(dino)),
        "vision_backbone.fused_featurizer": as_timm(tiny.roughen(siglip)),
        "projector": torch.nn.ModuleDict(layers).state_dict(),
    }
    shards = {f"model-{n:05}-of-00004.safetensors": part for n, part in enumerate(parts, 1)}
    for file, part in shards.items():
        save_file({f"{part}.{name}": tensor.clone() for name, tensor in parts[part].items()}, folder / file)
    files = {f"{part}.{name}": file for file, part in shards.items() for name in parts[part]}
    tiny.write_json(folder / "model.safetensors.index.json", {"weight_map": files})
    config = {"model_type": "openvla", "text_config": text | {"model_type": "llama"}, "norm_stats": SETS}
    config |= {"vision_backbone_id": "dinosiglip-vit-so-224px", "llm_backbone_id": "llama2-7b-pure"}
    tiny.write_json(folder / "config.json", config | {"auto_map": {"AutoConfig": "configuration_prismatic.Config"}})
    (folder / "configuration_prismatic.py").write_text(tiny.TRAP)
    pixels = {"tvf_resize_params": [{"size": [28, 28], "interpolation": 3}] * 2, "tvf_do_letterbox": False}
    pixels |= {"tvf_crop_params": [{"output_size": [28, 28]}] * 2, "tvf_normalize_params": SCALES}
    tiny.write_json(folder / "preprocessor_config.json", pixels)
    words.save_pretrained(folder)

    seen, answers = tiny.observations(["image"], states=0), []
    for observation in seen:
        image = np.array(Image.fromarray(observation.images["image"]).resize((28, 28), Image.BICUBIC)) / 255
        first, second = (torch.tensor((image - s["mean"]) / s["std"]).float().permute(2, 0, 1)[None] for s in SCALES)
        pairs = (dino, first), (siglip, second)
        x = torch.cat([tower(own, output_hidden_states=True).hidden_states[-2][:, -4:] for tower, own in pairs], 2)
        x = layers["fc3"](torch.nn.GELU()(layers["fc2"](torch.nn.GELU()(layers["fc1"](x)))))
        ids = words.encode(f"In: What action should the robot take to {observation.task.lower()}?\nOut:")
        rows = llama.model.embed_tokens(torch.tensor([[1, *ids, 29871]]))
        options = {"max_new_tokens": 7, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        done = llama.generate(inputs_embeds=torch.cat([rows[:, :1], x, rows[:, 1:]], 1), **options)
        values = -1 + (np.minimum(31999 - done.sequences.numpy(), 254) + 0.5) * 2 / 255
        scaled = ARM["q01"] + (values + 1) / 2 * np.subtract(ARM["q99"], ARM["q01"])
        answers.append(
            Answer(done.sequences[0].tolist(), torch.cat(done.logits), np.where(ARM["mask"], scaled, values))
        )
    return Case(folder, seen, answers)


@pytest.fixture(scope="module")
def engine(openvla):
    return engine_for(openvla.folder, dataset="bridge")


@pytest.fixture
def copy(openvla, tmp_path):
    return shutil.copytree(openvla.folder, tmp_path / "copy")


def test_it_gives_its_own_tokens(openvla, engine, monkeypatch):
    tiny.check_exact(engine, openvla)
    tiny.check_logits(engine, openvla, monkeypatch)
    tiny.check_bfloat16(openvla, dataset="bridge")


def test_a_head_is_trained_for_it(openvla, tmp_path):
    check_head(openvla, tmp_path / "head", dataset="bridge")


def test_a_robot_of_another_width_is_refused(engine):
    with pytest.raises(InputError, match="policy 7 unnamed values"):
        engine.open_session("go", Layout(rate_hz=5, action_names=("a",), state_names=(), cameras={"image": (8, 8)}))


def test_a_token_that_is_no_bin_is_a_fault(openvla, copy):
    weights = load_file(file := copy / "model-00001-of-00004.safetensors", backend="pread")
    head = weights["language_model.lm_head.weight"]
    head[2] = 2 * head[openvla.answers[0].tokens[3]]  # OpenVLA itself would make the highest bin of it
    save_file(weights, file)
    engine, observation = engine_for(copy, dataset="bridge"), openvla.observations[0]
    (piece,) = engine.run(open_session(engine, observation, None), request(observation, axes=7))
    assert "not one of the action bins" in piece.fault
    assert len(piece.actions) == 0


def test_statistics_are_chosen_by_dataset(copy):
    with pytest.raises(InputError, match=r"several datasets.*dataset=NAME: bridge, cart"):
        engine_for(copy)
    with pytest.raises(InputError, match="no statistics for 'kuka'"):
        engine_for(copy, dataset="kuka")
    assert len(family.describe(copy, dataset="cart").spec.action_names) == 2
    tiny.edit_json(copy / "config.json", norm_stats=None)
    with pytest.raises(InputError, match="lacks statistics"):
        engine_for(copy)


def test_a_fine_tunes_statistics_replace_its_bases(copy):
    tiny.write_json(copy / "dataset_statistics.json", {"mine": {"action": {"q01": [0], "q99": [255]}}})
    assert family.load(copy).codec.decode([31999]) == pytest.approx(0.5)
    tiny.write_json(copy / "dataset_statistics.json", {"mine": {"action": ARM | {"q99": [1]}}})
    with pytest.raises(InputError, match="have 7 and 1 values"):
        family.load(copy)


def test_a_libero_fine_tune_gets_libero_s_gripper(copy):
    gripper = {"q01": [0], "q99": [1], "mask": [False]}
    tiny.write_json(copy / "dataset_statistics.json", {"libero_10_no_noops": {"action": gripper}})
    codec, opened, closed = family.load(copy).codec, 31744, 31872
    assert codec.decode([opened, closed]).tolist() == [[-1], [1]]
    assert codec.encode(np.array([[-1.0], [1.0]])) == [opened, closed]
    assert family.describe(copy).facts["crop"] == "0.9 of the area"


def test_deltas_are_not_sent_to_joints(copy):
    names = tuple("abcdefg")
    arm = RobotSpec(rate_hz=5, axes=tuple(Axis(n, -1, 1) for n in names), state_names=names, cameras={"image": (8, 8)})
    with pytest.raises(InputError, match="actions are deltas"):
        check_robot(family.describe(copy, dataset="bridge").spec, arm)
    assert check_robot(family.describe(copy, dataset="bridge", deltas=False).spec, arm).action_names == names


def without_a_scale(file):
    save_file({name: own for name, own in load_file(file, backend="pread").items() if "1.ls2" not in name}, file)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("model-00002-of-00004.safetensors", lambda file: file.unlink(), "model-00002"),
        ("model-00001-of-00004.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-9]), "truncated"),
        ("model-00002-of-00004.safetensors", without_a_scale, "blocks.1.ls2.scale_factor"),
        ("preprocessor_config.json", lambda file: file.unlink(), "preprocessor_config.json"),
        ("tokenizer.json", lambda file: file.unlink(), "tokenizer.json"),
        ("action_head--150000_checkpoint.pt", lambda file: file.touch(), "OpenVLA-OFT"),
        ("config.json", lambda file: tiny.edit_json(file, llm_backbone_id="vicuna-v15-7b"), "vicuna"),
    ],
)
def test_a_bad_checkpoint_is_refused(copy, name, spoil, message):
    spoil(copy / name)
    with pytest.raises(InputError, match=message) as refusal:
        engine_for(copy, dataset="bridge")
    assert verdict(copy, dataset="bridge") == str(refusal.value)


def test_inspect_finds_nothing_wrong_with_a_whole_checkpoint(openvla):
    assert verdict(openvla.folder, dataset="bridge") == ""


def test_the_crop_keeps_a_share_of_the_area():
    ramp = np.tile(np.arange(0, 201, 2, dtype=np.uint8)[None, :, None], (5, 1, 3))
    assert _cropped(ramp, 0.25)[0, :, 0].tolist() == list(range(50, 151))
