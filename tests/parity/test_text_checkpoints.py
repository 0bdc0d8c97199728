"""A text checkpoint gives the logits that transformers gives for the same folder, or it is refused."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import byte_tokenizer, tiny
from transformers import AutoModelForCausalLM, Qwen3_5Config

from vla_runtime.backends.batch import BlockTable, Segment
from vla_runtime.config import Placement
from vla_runtime.errors import DecodeError
from vla_runtime.models.costs import CostModel
from vla_runtime.models.model import FIXED_COSTS, Model
from vla_runtime.text.checkpoint import Checkpoint
from vla_runtime.text.model import TextModel

TOKENS = torch.randint(61, (40,), generator=torch.Generator().manual_seed(0)).tolist()
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
MIXED = {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 1}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 9},
    "qwen2": MIXED,
    "qwen3": MIXED | {"head_dim": 32},
    "gemma": {"head_dim": 32, "num_key_value_heads": 1},
}
ORIGINAL = {"original_max_position_embeddings": 48}
ROPES = {
    "default": {},
    "linear": {"factor": 2.0},
    "dynamic": {"factor": 2.0},
    "llama3": ORIGINAL | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": ORIGINAL | {"factor": 2.0},
    "longrope": ORIGINAL | {"factor": 2.0, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8},
}


@pytest.fixture(params=["auto", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def from_files_only(monkeypatch):
    """Without this, a checkpoint that went the slow way, through a transformers model, would pass too."""
    monkeypatch.delattr(Checkpoint, "load_model")


def save(folder, model, **options):
    model.save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without}))


def edit_weights(folder, edit):
    file = folder / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    save_file(edit(weights), file, {"format": "pt"})


def without(name):
    return lambda weights: {key: weight for key, weight in weights.items() if key != name}


def load(folder, backend="auto", dtype="float32"):
    network = TextModel.load(str(folder), placement=Placement(device="cpu", dtype=dtype, backend=backend)).network
    return Model(network, cache_blocks=8, costs=CostModel(FIXED_COSTS))


def logits_of(model):
    """The last tokens go in a second pass, so that they read the others' keys from the cache."""
    table = BlockTable()
    return torch.cat([model.logits([Segment(table, part, len(part))]) for part in (TOKENS[:-3], TOKENS[-3:])]).float()


def check(folder, backend="auto", dtype="float32", tolerance=5e-5):
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        theirs = stock(torch.tensor([TOKENS])).logits[0]
    model = load(folder, backend, dtype)
    assert (logits_of(model) - theirs).norm() < tolerance * theirs.norm()
    return model


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_read_from_its_files(tmp_path, from_files_only, backend, family, tied):
    save(tmp_path, tiny(family, **FAMILIES[family], tie_word_embeddings=tied))
    assert (HEAD in load_file(tmp_path / "model.safetensors")) != tied
    check(tmp_path, backend)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_shards_of_another_dtype_are_read(tmp_path, from_files_only, backend, stored):
    model = tiny("gemma", **FAMILIES["gemma"], tie_word_embeddings=True)
    save(tmp_path, model.to(stored), max_shard_size="20KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 5
    check(tmp_path, backend)


@pytest.mark.parametrize("shard_size", ["20KB", "1GB"])
def test_stale_shards_beside_the_weights_are_left_alone(tmp_path, from_files_only, shard_size):
    model = tiny("llama")
    save(tmp_path, model, max_shard_size=shard_size)
    save_file({HEAD: -model.lm_head.weight.detach()}, tmp_path / "model-00099-of-00099.safetensors")
    check(tmp_path)
    if (index := tmp_path / "model.safetensors.index.json").exists():
        index.unlink()
        with pytest.raises(DecodeError, match="shards of several saves"):
            load(tmp_path)


def test_a_hybrid_decoder_within_a_larger_model_is_refused_from_its_configuration(tmp_path):
    Qwen3_5Config().save_pretrained(tmp_path)
    with pytest.raises(DecodeError, match="linear_attention layers"):
        Checkpoint(str(tmp_path))


@pytest.mark.parametrize("family", ["qwen2", "gemma"])
def test_a_checkpoint_runs_in_bfloat16(tmp_path, from_files_only, family):
    save(tmp_path, tiny(family, **FAMILIES[family], initializer_range=0.05))
    assert check(tmp_path, dtype="bfloat16", tolerance=0.03).dtype == torch.bfloat16


@pytest.mark.parametrize("kind", ROPES)
def test_each_kind_of_rope_is_that_of_transformers(tmp_path, from_files_only, backend, kind):
    save(tmp_path, tiny(rope_parameters={"rope_type": kind, "rope_theta": 500.0} | ROPES[kind]))
    assert check(tmp_path, backend).context_tokens == (48 if kind == "longrope" else 96)


def test_rope_settings_in_the_form_of_transformers_4_are_read(tmp_path, from_files_only):
    save(tmp_path, tiny())
    edit_config(tmp_path, ["rope_parameters"], rope_theta=500.0, rope_scaling={"type": "linear", "factor": 4.0})
    check(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True}),
        ("llama", {"mlp_bias": True}),
        ("qwen3", {"attention_bias": True, "head_dim": 16}),
        ("gemma", {"attention_bias": True, "head_dim": 16}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
        ("llama", {"hidden_size": 36, "intermediate_size": 50, "num_attention_heads": 6}),
        ("llama", {"head_dim": 6}),
        ("llama", {"rms_norm_eps": 0.1}),
    ],
    ids=str,
)
def test_biases_and_odd_sizes_are_read_from_the_files(tmp_path, from_files_only, backend, family, changes):
    save(tmp_path, tiny(family, **changes))
    check(tmp_path, backend)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"hidden_act": "relu"}),
        ("gemma", {"hidden_act": "gelu"}),
        ("gemma", {"hidden_act": "gelu", "hidden_activation": "gelu_pytorch_tanh"}),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}),
        ("llama", {"rope_parameters": {"rope_type": "proportional", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}),
        ("llama", {"sliding_window": 64}),
        ("mistral", {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen2", {"sliding_window": 9, "use_sliding_window": False}),
        ("qwen2", {"attention_bias": False, "mlp_bias": True}),
        ("llama", {"num_hidden_layers": 1}),
        ("llama", {"tie_word_embeddings": True}),
    ],
    ids=str,
)
def test_an_unusual_configuration_means_what_it_does_in_transformers(tmp_path, family, changes):
    save(tmp_path, tiny(family, head_dim=16))
    edit_config(tmp_path, **changes)
    check(tmp_path)


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(lambda weights: weights | {"model.rotary_emb.inv_freq": torch.ones(8)}, id="a stored buffer"),
        pytest.param(lambda weights: {HEAD: weights.pop(EMBEDDING)} | weights, id="only the head"),
        pytest.param(lambda weights: {k.removeprefix("model."): w for k, w in weights.items()}, id="a base model"),
        pytest.param(
            lambda weights: {k: w.half() if "k_proj" in k else w for k, w in weights.items()}, id="two dtypes"
        ),
    ],
)
def test_unusual_weight_files_mean_what_they_do_in_transformers(tmp_path, backend, edit):
    save(tmp_path, tiny("qwen2", tie_word_embeddings=True))
    edit_weights(tmp_path, edit)
    check(tmp_path, backend)


def test_a_tied_head_that_is_stored_twice_is_held_once(tmp_path, from_files_only):
    save(tmp_path, tiny(tie_word_embeddings=True))
    edit_weights(tmp_path, lambda weights: weights | {HEAD: weights[EMBEDDING].clone()})
    weights = check(tmp_path, "torch").network.weights
    assert weights.head.weight.data_ptr() == weights.embedding.data_ptr()


def test_a_loaded_model_does_not_depend_on_its_file(tmp_path, from_files_only, backend):
    save(tmp_path, tiny(attention_bias=True, mlp_bias=True))
    model = load(tmp_path, backend)
    before = logits_of(model)
    file = tmp_path / "model.safetensors"
    size = file.stat().st_size
    with file.open("r+b") as opened:
        opened.write(bytes(size))
    assert torch.equal(logits_of(model), before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "is quantised"),
        ({"is_causal": False}, "llama models are not supported"),
        ({"intermediate_size": 96}, "Cannot read the weights"),
        ({"num_hidden_layers": 3}, "lacks 9 of its weights"),
        ({"attention_bias": True}, "lacks 8 of its weights"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": "two"}}, "Cannot read the"),
        ({"rope_parameters": ROPES["longrope"] | {"rope_type": "longrope", "short_factor": [1, 2]}}, "Cannot read the"),
    ],
    ids=str,
)
def test_a_configuration_that_cannot_be_run_is_refused(tmp_path, changes, message):
    save(tmp_path, tiny())
    edit_config(tmp_path, **changes)
    with pytest.raises(DecodeError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without(HEAD), "lacks 1 of its weights, such as lm_head"),
        (lambda weights: weights | {HEAD: weights[HEAD] * torch.nan}, "NaN"),
    ],
)
def test_missing_or_broken_weights_are_refused(tmp_path, backend, edit, message):
    save(tmp_path, tiny())
    edit_weights(tmp_path, edit)
    with pytest.raises(DecodeError, match=message):
        load(tmp_path, backend)


def test_pickled_weights_are_refused(tmp_path):
    model = tiny()
    save(tmp_path, model)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(DecodeError, match="Pickled weights are not read"):
        load(tmp_path)
