"""Each family runs exactly, or is refused by name."""

import pytest
import torch
from safetensors.torch import save_file
from tiny_models import Scripted, byte_tokenizer, finish, greedy, model_of, tiny
from transformers import AutoConfig, AutoModelForCausalLM

from vla_runtime.backends.base import completed
from vla_runtime.backends.batch import BlockTable, Segment
from vla_runtime.backends.choices import Choices
from vla_runtime.backends.choose import cpu_lanes
from vla_runtime.backends.reference.ops import TorchOps
from vla_runtime.errors import DecodeError
from vla_runtime.models.limits import PASS_THEIR_WINDOW
from vla_runtime.models.model import Model
from vla_runtime.models.weights import read_safetensors
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.sequence import Sequence
from vla_runtime.text.checkpoint import Checkpoint

WINDOW = {"sliding_window": 9}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
EXPERTS = {"num_experts_per_tok": 2}
GEMMA4 = MIXED | {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
# As in the small Gemma 4 models, each layer has an embedding, and the last layers read the keys of earlier ones.
SMALL_GEMMA4 = {"vocab_size_per_layer_input": 61, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}
SMALL_GEMMA4 |= {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "initializer_range": 0.4},
    "mistral": WINDOW,
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": MIXED | {"use_sliding_window": True},
    "gemma": {"head_dim": 16},
    "ministral": MIXED,
    "mixtral": WINDOW | EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": WINDOW | EXPERTS | {"use_sliding_window": True, "num_experts": 4, "moe_intermediate_size": 16},
    "phi3": WINDOW,
    "starcoder2": WINDOW,
    "gemma2": MIXED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gemma3_text": MIXED,
    "gemma4_text": GEMMA4 | SMALL_GEMMA4,
    "gemma4_unified_text": GEMMA4,
    "gpt_oss": MIXED | EXPERTS | {"num_local_experts": 4},
    "olmo3": MIXED,
    "cohere2": MIXED,
    "gpt2": {},
    "gpt_neox": {},
}
PROMPTS = [[5, 9, 2, 44, 17, 3, 3, 60, 21, 8, 30, 1], [7]]
FALLBACK = "in transformers' layers"
HAS_KERNELS = cpu_lanes(torch.device("cpu"), torch.float32) is not None


def test_every_family_trusted_with_its_window_is_tested_past_it():
    assert all("sliding_window" in FAMILIES[family] for family in PASS_THEIR_WINDOW)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("family", FAMILIES)
def test_ragged_speculation_equals_generate(family, backend):
    model = tiny(family, **FAMILIES[family])
    answers = [greedy(model, prompt, 30) for prompt in PROMPTS]
    assert len(set(answers[0] + answers[1])) > 5
    ours = model_of(model, backend)
    assert ours.backend == ("cpu" if backend == "auto" and HAS_KERNELS else "torch")
    assert (FALLBACK not in ours.path) == (family in ("llama", "mistral", "qwen2", "qwen3", "gemma"))
    # This Llama has output biases, which the compiled layers cannot add.
    assert ("compiled" in ours.path) == (ours.backend == "cpu" and family in ("mistral", "qwen2", "qwen3", "gemma"))
    sequences = [
        Sequence(prompt=prompt, max_tokens=30, drafter=Scripted(answer, wrong_at={2, 3, 11, 20}), depth=depth)
        for prompt, answer, depth in zip(PROMPTS, answers, (12, 3), strict=True)
    ]
    finish(TokenRunner(ours), *sequences)
    assert [sequence.output for sequence in sequences] == answers


@pytest.mark.parametrize(
    ("family", "changes"),
    [("lfm2", {"layer_types": ["conv", "full_attention"]}), ("bloom", {}), ("gptj", {"rotary_dim": 4}), ("mamba", {})],
)
def test_a_model_that_we_cannot_run_is_refused_by_name(family, changes):
    with pytest.raises(DecodeError, match=f"{family} models are not supported"):
        model_of(tiny(family, **changes))


def test_a_wrong_pass_of_our_transformer_falls_back_to_the_stock_layers(monkeypatch, caplog):
    model = tiny()
    answer = greedy(model, PROMPTS[0], 10)
    monkeypatch.setattr(TorchOps, "add_norm", lambda self, stream, delta, weight: stream * weight)
    ours = model_of(model, "torch")
    assert FALLBACK in ours.path
    assert "differs from the model's plain one" in caplog.text
    assert finish(TokenRunner(ours), Sequence(prompt=PROMPTS[0], max_tokens=10)).output == answer


def test_the_context_ends_where_a_cached_pass_would_go_wrong():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    assert model_of(tiny("phi3", rope_parameters=rope, original_max_position_embeddings=24)).context_tokens == 24
    assert model_of(tiny("phimoe", num_local_experts=4, sliding_window=20)).context_tokens == 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gemma4_as_published_has_its_whole_context_and_never_searches_its_embedding(dtype, monkeypatch):
    text = tiny("gemma4_text", **FAMILIES["gemma4_text"], pad_token_id=0, initializer_range=0.05).config
    whole = AutoConfig.for_model("gemma4", text_config=text.to_dict(), vision_config=None, audio_config=None)
    model = AutoModelForCausalLM.from_config(whole).eval()
    answer = greedy(model, PROMPTS[0], 20)
    layers = model.model.language_model
    look_up = layers.get_per_layer_inputs

    def look_up_by_id(ids, embeddings):
        assert ids is not None
        return look_up(ids, embeddings)

    monkeypatch.setattr(layers, "get_per_layer_inputs", look_up_by_id)
    ours = model_of(model, dtype=dtype)
    assert ours.context_tokens == 96
    output = finish(TokenRunner(ours), Sequence(prompt=PROMPTS[0], max_tokens=20)).output
    assert output == answer if dtype == torch.float32 else len(output) == 20


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_bfloat16_runs_on_the_torch_back_end(family):
    ours = model_of(tiny(family, initializer_range=0.1), dtype=torch.bfloat16)
    assert (ours.backend, ours.dtype) == ("torch", torch.bfloat16)
    assert len(finish(TokenRunner(ours), Sequence(prompt=[1, 2], max_tokens=5)).output) == 5


def test_a_token_reads_only_the_experts_that_it_is_sent_to():
    one, two = (model_of(tiny("mixtral", num_local_experts=4, num_experts_per_tok=n), "torch").network for n in (1, 2))
    assert two.weight_bytes - one.weight_bytes == 2 * 3 * 64 * 128 * 4  # layers, matrices, their size, fp32


def test_weights_of_any_size_are_read_whole_and_outlive_their_file(tmp_path):
    saved = {"large": torch.randn(1031, 1021).bfloat16(), "scalar": torch.tensor(3), "empty": torch.zeros(0, 4)}
    save_file(saved, file := tmp_path / "model.safetensors")
    read = read_safetensors([file])
    file.write_bytes(b"")
    torch.testing.assert_close(read, saved, rtol=0, atol=0)


def test_nan_weights_are_refused():
    model = tiny()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(DecodeError, match="NaN"):
        model_of(model)


def test_layers_of_different_sizes_stay_off_the_compiled_path():
    model = tiny()
    model.model.layers[1].mlp = tiny(intermediate_size=512).model.layers[1].mlp
    answer = greedy(model, PROMPTS[0], 10)
    ours = model_of(model)
    assert "compiled" not in ours.path
    assert finish(TokenRunner(ours), Sequence(prompt=PROMPTS[0], max_tokens=10)).output == answer


def test_a_pass_beyond_the_context_is_refused():
    with pytest.raises(DecodeError, match="past the model's context"):
        model_of(tiny(max_position_embeddings=64)).logits([Segment(BlockTable(), [1] * 80, 1)])


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_bfloat16_checkpoint_gives_the_logits_of_transformers_in_fp32(tmp_path, family):
    tiny(family, hidden_size=96).bfloat16().save_pretrained(tmp_path)  # the root of 96 is not a bfloat16
    byte_tokenizer().save_pretrained(tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
    model = model_of(Checkpoint(str(tmp_path)).load_model(torch.float32))
    ours = model.logits([Segment(BlockTable(), PROMPTS[0], 12)])
    theirs = stock(torch.tensor(PROMPTS[:1])).logits[0]
    assert (ours - theirs).norm() < 2e-5 * theirs.norm()


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "mixtral"])
def test_a_pass_in_transformers_layers_lets_other_work_run_after_each_layer(family):
    module = tiny(family, **FAMILIES[family])
    expected = [greedy(module, prompt, 1) for prompt in PROMPTS]
    first = model_of(module)
    second = Model(first.network)
    table = BlockTable()
    assert first.pool.reserve(table, len(PROMPTS[0]))
    steps = first.run([Segment(table, PROMPTS[0], 1)], Choices([0], [first.vocabulary]), sliced=True)
    for _ in range(1 + module.config.num_hidden_layers):  # It also stops before the first layer.
        next(steps)
        assert not torch.is_inference_mode_enabled()
        assert second.logits([Segment(BlockTable(), PROMPTS[1], 1)]).argmax(dim=1).tolist() == expected[1]
    assert completed(steps).tokens == expected[0]


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_a_model_that_was_cast_keeps_its_own_rounded_rotary_frequencies(family):
    def cast():
        return tiny(family, head_dim=16, max_position_embeddings=512).bfloat16().float()

    tokens = [n % 61 for n in range(500)]
    ours = model_of(cast())
    assert FALLBACK not in ours.path
    expected = cast()(torch.tensor([tokens])).logits[0, -4:]
    torch.testing.assert_close(ours.logits([Segment(BlockTable(), tokens, 4)]), expected, atol=1e-3, rtol=1e-3)


def test_frequencies_that_an_earlier_long_pass_left_behind_are_not_taken():
    model = tiny(rope_parameters={"rope_type": "dynamic", "rope_theta": 500.0, "factor": 8.0})
    model(torch.zeros(1, 200, dtype=torch.long))
    assert FALLBACK not in model_of(model).path


@pytest.mark.parametrize("how", ["hook", "subclass", "attribute"])
def test_an_embedding_that_treats_one_token_differently_is_obeyed(how):
    """The check at load does not try this token."""
    placeholder = PROMPTS[0][-1]

    def with_soft_prompt(tokens, rows):
        return torch.where((tokens == placeholder)[..., None], 1.0, rows)

    class Soft(torch.nn.Embedding):
        def forward(self, tokens):
            return with_soft_prompt(tokens, self.weight[tokens])

    model = tiny()
    plain_answer = greedy(model, PROMPTS[0], 10)
    table = model.get_input_embeddings()
    if how == "hook":
        table.register_forward_hook(lambda _, inputs, rows: with_soft_prompt(inputs[0], rows))
    elif how == "subclass":
        table.__class__ = Soft
    else:
        table.forward = lambda tokens: Soft.forward(table, tokens)
    answer = greedy(model, PROMPTS[0], 10)
    assert answer != plain_answer
    assert finish(TokenRunner(model_of(model)), Sequence(prompt=PROMPTS[0], max_tokens=10)).output == answer


def test_a_head_that_is_narrower_than_the_embedding_passes_the_check_at_load(caplog):
    model = tiny()
    model.lm_head = torch.nn.Linear(64, 32, bias=False)
    ours = model_of(model)
    assert (ours.backend, caplog.text) == ("cpu" if HAS_KERNELS else "torch", "")
