"""A head's files are read whole, or refused with the reason."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from plain_heads import TARGET_NAME, make_dflash, make_eagle3
from safetensors.torch import load_file, save_file

from vla_runtime.common import hub
from vla_runtime.errors import DecodeError
from vla_runtime.models.heads import formats
from vla_runtime.models.heads.config import HeadCheckpoint, Target
from vla_runtime.models.heads.formats import is_head, read_head, save_head
from vla_runtime.models.heads.layouts import Unusable
from vla_runtime.models.heads.tensors import checked_tensors

TARGET = Target(name=TARGET_NAME, layers=10, hidden=64, vocabulary=61)
MODULE = SimpleNamespace(config=SimpleNamespace(num_hidden_layers=10, hidden_size=64, vocab_size=61))
WEIGHTS = "model.safetensors"
TAPS = "eagle_aux_hidden_state_layer_ids"
SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
MAKERS = {
    "flat": lambda folder, **options: make_eagle3(folder, MODULE, "specforge", **options),
    "nested": lambda folder, **options: make_eagle3(folder, MODULE, "speculators", **options),
    "flat dflash": lambda folder, **options: make_dflash(folder, MODULE, "specforge", **options),
    "nested dflash": lambda folder, **options: make_dflash(folder, MODULE, "speculators", **options),
}


def refusal(ref, target=TARGET):
    with pytest.raises(DecodeError) as caught:
        read_head(str(ref), target)
    assert str(ref) in str(caught.value)
    return str(caught.value)


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    for key, value in changes.items():
        if key == "layer":
            config.get("transformer_layer_config", config).update(value)
        else:
            config[key] = value
    (folder / "config.json").write_text(json.dumps(config))


def change_tensors(folder, changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / WEIGHTS)


def assert_same(head, other):
    torch.testing.assert_close(dict(head.tensors), dict(other.tensors), rtol=0, atol=0)


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Every id stands for `tmp_path`."""
    asked = []

    def download(ref, wanted, show_progress):
        asked.extend(wanted)
        return tmp_path

    monkeypatch.setattr(hub, "download", download)
    return asked


def test_a_head_is_known_by_its_config_alone(tmp_path):
    for name, make in MAKERS.items():
        (make(tmp_path / name) / WEIGHTS).unlink()
        assert is_head(tmp_path / name)
    assert is_head(make_eagle3(tmp_path / "first", MODULE, "safeailab"))
    assert not is_head(tmp_path)
    assert "config.json cannot be read" in refusal(tmp_path)
    for text, reason in {"{": "cannot be read", "[]": "not an object", '{"model_type": "llama"}': "neither"}.items():
        (tmp_path / "config.json").write_text(text)
        assert not is_head(tmp_path)
        assert reason in refusal(tmp_path)


@pytest.mark.parametrize(
    ("layout", "changes", "reason"),
    [
        ("flat", {"architectures": ["PEagleDraftModel"]}, "'PEagleDraftModel'"),
        ("flat", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("flat", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ("flat", {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}}, "three axes"),
        ("flat", {"rope_scaling": {"rope_type": "llama3"}}, "settings are invalid"),
        ("flat", {"rope_theta": -1}, "rope_theta"),
        ("flat", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("flat", {"logit_scale": 0.5}, "logit_scale"),
        ("flat", {"is_causal": False}, "is_causal"),
        ("flat", {"hidden_act": "relu"}, "'relu'"),
        ("flat", {"num_key_value_heads": 3}, "3 KV heads"),
        ("flat", {"hidden_size": "64"}, "hidden_size is '64'"),
        ("flat", {"intermediate_size": None}, "lacks intermediate_size"),
        ("flat", {"fc_norm": "false"}, "not true or false"),
        ("flat", {"eagle_config": [1]}, "not an object"),
        ("flat", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ("flat", {"eagle_config": {"gated_fc": True}}, "eagle_config.gated_fc"),
        ("flat", {"eagle_config": {TAPS: [1, 4, 10]}}, "has 10 layers"),
        ("nested", {"speculators_model_type": "eagle"}, "'eagle'"),
        ("nested", {"transformer_layer_config": None}, "lacks transformer_layer_config"),
        ("nested", {"layer": {"model_type": "gemma2"}}, "'gemma2'"),
        ("nested", {"layer": {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25}}}, "partial"),
        ("nested", {"layer": {"attention_bias": True}}, "lacks layers.0.self_attn.k_proj.bias"),
        ("nested", {"norm_before_fc": True, "fc_norm": True}, "exclude each other"),
        ("nested", {"norm_before_fc": True}, "lacks input_norm.weight"),
        ("nested", {TAPS: [1, -2, 3]}, "not a list of layer numbers"),
        ("nested", {TAPS: [1, 2]}, "fc.weight has the shape [64, 192], and not [64, 128]"),
        ("nested", {"vla_runtime": {"format_version": 2}}, "format_version is 2"),
        ("flat dflash", {"architectures": ["DSparkDraftModel"]}, "'DSparkDraftModel'"),
        ("flat dflash", {"dflash_config": {"projector_type": "domino"}}, "projector_type"),
        ("flat dflash", {"dflash_config": {}}, "mask_token_id is None"),
        ("flat dflash", {"dflash_config": {"mask_token_id": 61}}, "mask_token_id is 61"),
        ("flat dflash", {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [1, 4, 9]}}, "final norm"),
        ("flat dflash", {"dflash_config": {"mask_token_id": 1, "causal": True}}, "causal block"),
        ("flat dflash", {"block_size": 1}, "block_size is 1"),
        ("flat dflash", {"num_target_layers": 12}, "12 layers"),
        ("flat dflash", SLIDING, "positive sliding_window"),
        ("flat dflash", SLIDING | {"use_sliding_window": True, "sliding_window": 4}, "shorter than its block"),
        ("flat dflash", {"layer_types": ["linear_attention", "full_attention"]}, "layer_types"),
        ("nested dflash", {"aux_hidden_state_layer_ids": None}, "aux_hidden_state_layer_ids"),
    ],
)
def test_a_setting_that_we_cannot_honour_is_refused(tmp_path, layout, changes, reason):
    change_config(MAKERS[layout](tmp_path), **changes)
    assert is_head(tmp_path)
    assert reason in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"fc.bias": torch.zeros(64)}, "holds fc.bias"),
        ({"fc_norm.0.weight": torch.ones(64)}, "holds fc_norm.0.weight"),
        ({"layers.0.hidden_norm.weight": torch.ones(64)}, "twice"),
        ({"lm_head.weight": None}, "lacks lm_head.weight"),
        ({"norm.weight": torch.full((64,), torch.nan)}, "NaN"),
        ({"norm.weight": torch.ones(64, dtype=torch.int8)}, "torch.int8"),
        ({"d2t": None}, "lacks d2t"),
        ({"d2t": torch.zeros(40)}, "d2t is of the type"),
        ({"d2t": torch.full((40,), 22)}, "leads to token 61"),
        ({"d2t": torch.full((40,), -1)}, "leads to token -1"),
        ({"d2t": -torch.arange(40)}, "the same token"),
        ({"d2t": torch.zeros(40, dtype=torch.int64)}, "d2t and t2d name different tokens"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(tmp_path, changes, reason):
    change_tensors(MAKERS["flat"](tmp_path), changes)
    assert reason in refusal(tmp_path)


@pytest.mark.parametrize(("layout", "options"), [("nested", {"fc_norm": True}), ("nested dflash", {})])
def test_every_shape_is_checked(tmp_path, layout, options):
    head = read_head(str(MAKERS[layout](tmp_path, **options)), TARGET)
    stored = load_file(tmp_path / WEIGHTS)
    for name, tensor in stored.items():
        with pytest.raises(Unusable, match=f"{name} has the shape"):
            checked_tensors(stored | {name: tensor[:-1]}, head.config, 40, TARGET)


def test_a_head_of_another_width_cannot_borrow_the_embedding(tmp_path):
    assert "lacks embed_tokens.weight" in refusal(MAKERS["flat"](tmp_path, layer={"hidden_size": 128}))


def test_other_names_shards_and_a_trainers_leftovers_give_the_same_head(tmp_path):
    head = read_head(str(MAKERS["flat"](tmp_path / "whole")), TARGET)
    folder = MAKERS["flat"](tmp_path / "shards")
    tensors = {name.replace("midlayer", "layers.0"): t.clone() for name, t in load_file(folder / WEIGHTS).items()}
    tensors["verifier_norm.weight"] = torch.ones(64)
    (folder / WEIGHTS).write_bytes(b"cut short")
    assert "weights cannot be read" in refusal(folder)
    (folder / WEIGHTS).unlink()
    assert "has no model.safetensors" in refusal(folder)
    places = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(tensors)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert "which is no shard beside it" in refusal(folder)
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, folder / shard)
    assert_same(read_head(str(folder), TARGET), head)


def test_a_pickle_is_refused_with_a_conversion_that_works(tmp_path, monkeypatch, downloads):
    head = read_head(str(make_eagle3(tmp_path, MODULE, "safeailab")), TARGET)
    torch.save(load_file(tmp_path / WEIGHTS), tmp_path / "pytorch_model.bin")
    (tmp_path / WEIGHTS).unlink()
    with monkeypatch.context() as patch:
        patch.delattr(torch, "load")
        message = refusal(tmp_path)
        assert "hf download maker/head --local-dir head --revision v2 && (cd head &&" in refusal("maker/head@v2")
    assert all(name.endswith((".json", ".safetensors")) for name in downloads)
    assert "a pickle, which is never opened" in message
    monkeypatch.chdir(tmp_path)
    exec(shlex.split(message.partition("python -c ")[2])[0], {})
    assert_same(read_head(str(tmp_path), TARGET), head)


@pytest.mark.parametrize(
    ("changes", "sizes"),
    [
        ({"hidden": 32}, ("size of 64", "size of 32")),
        ({"vocabulary": 62}, ("61 tokens", "62 tokens")),
        ({"layers": 2}, ("[2, 1, -1]", "2 layers")),
    ],
)
def test_other_sizes_are_refused_before_the_weights_are_fetched(tmp_path, downloads, changes, sizes):
    MAKERS["nested"](tmp_path)
    message = refusal("maker/head", replace(TARGET, name="other/model", **changes))
    assert all(part in message for part in (TARGET_NAME, "other/model", *sizes))
    assert downloads == ["config.json"]
    assert read_head("maker/head", TARGET).config.taps == (2, 5, 7)


def test_a_name_that_is_neither_folder_nor_id_is_refused(tmp_path):
    assert "is not a folder, and cannot be fetched" in refusal(tmp_path / "absent")


@pytest.mark.parametrize(
    ("recorded", "name", "verdict"),
    [
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B@main", "same"),
        ("Qwen/Qwen3-8B", "/models/qwen3-8b/", "same"),
        ("/cache/models--Qwen--Qwen3-8B/snapshots/0a1b", "unsloth/Qwen3-8B", "same"),
        ("Qwen/Qwen3-8B", "outputs/run-2b", "doubt"),
        ("Qwen/Qwen3-8B", "deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", "doubt"),
        ("Qwen/Qwen2.5-7B-Instruct-1M", "me/qwen-chat-8m-4bit", "doubt"),
        ("mistralai/Mistral-7B-v0.1", "me/dolphin-2.1", "doubt"),
        ("Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-1.7B", "other"),
        ("meta-llama/Llama-2-7b-hf", "mistralai/Mistral-7B-v0.1", "other"),
    ],
)
def test_only_a_plainly_different_name_is_refused(tmp_path, caplog, recorded, name, verdict):
    MAKERS["nested"](tmp_path, speculators_config={"verifier": {"name_or_path": recorded}})
    target = replace(TARGET, name=name)
    if verdict == "other":
        message = refusal(tmp_path, target)
    else:
        read_head(str(tmp_path), target)
        message = caplog.text
    assert not message if verdict == "same" else recorded in message and name in message


def test_a_head_that_records_no_target_is_doubted_by_its_own_name(tmp_path, caplog):
    folder = MAKERS["flat"](tmp_path / "EAGLE3-LLaMA3.1-Instruct-8B")
    read_head(str(folder), replace(TARGET, name="meta-llama/Llama-3.1-8B-Instruct"))
    assert not caplog.text
    read_head(str(folder), replace(TARGET, name="Qwen/Qwen3-8B"))
    assert "another model than Qwen/Qwen3-8B" in caplog.text


def test_a_final_norm_that_specforge_left_out_is_reported(tmp_path, caplog):
    read_head(str(MAKERS["flat"](tmp_path, norm_output=False)), TARGET)
    assert not caplog.text
    change_tensors(tmp_path, {"norm.weight": torch.ones(64)})
    read_head(str(tmp_path), TARGET)
    assert "without its final norm" in caplog.text


@pytest.mark.parametrize("draft_tokens", [40, 61])
def test_a_saved_head_reads_back_with_its_tokens_in_order(tmp_path, draft_tokens):
    options = {"fc_norm": True, TAPS: [1, 5, 10], "layer": {"rope_theta": 500.0}, "draft_tokens": draft_tokens}
    head = read_head(str(MAKERS["nested"](tmp_path / "source", **options)), TARGET)
    places = torch.arange(draft_tokens)
    tokens = places + head.tensors.get("d2t", 0)
    backwards = {"d2t": tokens.flip(0) - places, "lm_head.weight": head.tensors["lm_head.weight"].flip(0)}
    folder = tmp_path / "saved"
    save_head(folder, HeadCheckpoint(head.config, {**head.tensors, **backwards}), TARGET, {"steps": 3})
    assert sorted(file.name for file in folder.iterdir()) == ["config.json", WEIGHTS]
    again = read_head(str(folder), TARGET)
    assert again.config == replace(head.config, is_foreign=False)
    assert_same(again, head)
    assert load_file(folder / WEIGHTS).keys() == load_file(tmp_path / "source" / WEIGHTS).keys()
    notes = json.loads((folder / "config.json").read_text())["vla_runtime"]
    assert notes == {"steps": 3, "format_version": 1, "target_layers": 10}
    assert "with 10 layers" in refusal(folder, replace(TARGET, layers=12))


def test_a_save_that_fails_leaves_the_earlier_head(tmp_path, monkeypatch):
    head = read_head(str(MAKERS["nested"](tmp_path)), TARGET)
    diverged = {**head.tensors, "norm.weight": torch.full((64,), torch.inf)}
    with pytest.raises(DecodeError, match="holds NaN or infinity"):
        save_head(tmp_path, HeadCheckpoint(head.config, diverged), TARGET, {})
    with pytest.raises(DecodeError, match="Only an EAGLE-3"):
        save_head(tmp_path, HeadCheckpoint(replace(head.config, kind="dflash"), head.tensors), TARGET, {})

    def fill_the_disk(tensors, file, metadata):
        Path(file).write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(formats, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        save_head(tmp_path, head, TARGET, {})
    assert sorted(file.name for file in tmp_path.iterdir()) == ["config.json", WEIGHTS]
    assert_same(read_head(str(tmp_path), TARGET), head)
