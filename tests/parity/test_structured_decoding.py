"""Constrained answers under every drafter, against transformers' logits under llguidance's own masks."""

import json
import time
from dataclasses import replace
from functools import cache

import jsonschema
import llguidance.hf
import pytest
import torch
from structured import ORDER, PICK, TOOLS, VOCABULARY, held_to, save_model
from tiny_heads import eagle_for, student_for
from transformers import AutoModelForCausalLM

from vla_runtime.backends.reference.sampler import hashed_noise
from vla_runtime.cli.main import main
from vla_runtime.config import Batching, Placement
from vla_runtime.errors import DecodeError
from vla_runtime.models.sampling import noise_key
from vla_runtime.speculation import sequence as sequences
from vla_runtime.speculation.draft import Draft
from vla_runtime.text.generator import TextGenerator
from vla_runtime.text.model import TextModel
from vla_runtime.text.prompts import Prompt
from vla_runtime.text.runner import TextRunner
from vla_runtime.text.settings import Settings
from vla_runtime.text.structured import grammar as grammars
from vla_runtime.text.structured.shape import read_shape

SEEDS = (None, 1, 2, 3)  # The first is greedy.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def generator(folder):
    return TextGenerator(folder)


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    """Otherwise a busy machine would cut drafts short."""
    monkeypatch.setattr(sequences, "MASKING_S", 60)


@cache
def loaded(folder, backend="auto"):
    return TextModel.load(folder, placement=Placement(backend=backend))


def prompt_for(folder, seed):
    return loaded(folder).checkpoint.tokenizer.encode(f'{seed}: [{{"kind": "arm"}}, {{"kind": "bin"}}], "done": true')


@cache
def reference(folder, seed):
    """One pass for each token, fixed or not. Returns the tokens and their log-probabilities."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    matcher = llguidance.LLMatcher(
        llguidance.hf.from_tokenizer(loaded(folder).checkpoint.tokenizer, VOCABULARY),
        llguidance.LLMatcher.grammar_from_json_schema(ORDER, layout),
    )
    tokens, logprobs = [], []
    while not matcher.is_stopped():
        with torch.no_grad():
            scores = logits = model(torch.tensor([prompt_for(folder, seed) + tokens])).logits[0, -1]
        if seed is not None:
            scores = logits / 0.8 + hashed_noise(torch.tensor(noise_key(seed, len(tokens))), torch.arange(VOCABULARY))
        forbidden = torch.tensor(list(matcher.compute_logit_bias())) == 0
        tokens.append(int(scores.masked_fill(forbidden, -torch.inf).argmax()))
        logprobs.append(logits.log_softmax(0)[tokens[-1]].item())
        assert matcher.consume_token(tokens[-1])
    return tokens, logprobs


class Forked:
    """Trees in which the right token is the second of two. The first is often one that the grammar forbids."""

    def __init__(self, answer):
        self.answer = answer

    def propose(self, sequence, depth):
        draft = Draft("forked", parents=[])
        for level, token in enumerate(self.answer[len(sequence.output) :][:4]):
            draft.tokens += [token + 1, token]
            draft.categories += [0, 0]
            draft.parents += [2 * level - 1] * 2
        return draft

    def observe(self, sequence, predicted):
        pass


def answer_all(folder, model, batching, forked=False, **settings):
    runner = TextRunner(model, batching)
    compiled = runner.compiler.compile(read_shape(held_to(ORDER)))
    jobs = []
    for seed in SEEDS:
        asked = Settings(temperature=0.8 if seed else 0, seed=seed, **settings)
        jobs.append(job := runner.prepare(Prompt(prompt_for(folder, seed)), asked, compiled))
        if forked:
            job.sequence.drafter = Forked(reference(folder, seed)[0])
        runner.submit(job)
    while runner.jobs:
        runner.step()
    assert [(job.token_ids, job.finish_reason) for job in jobs] == [(reference(folder, s)[0], "stop") for s in SEEDS]
    return runner.tokens.stats, [job.sequence for job in jobs]


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("drafter", ["none", "lookup", "model", "head", "forked"])
def test_the_tokens_are_those_of_plain_constrained_decoding(folder, backend, drafter):
    model = loaded(folder, backend)
    if drafter == "model":
        model = replace(model, draft_network=model.network)
    elif drafter == "head":
        said = sorted({token for seed in SEEDS for token in reference(folder, seed)[0]})
        model = replace(model, head=eagle_for(model.network, student_for(model.network, said)))
    depth = "off" if drafter == "none" else 16
    stats, done = answer_all(folder, model, Batching(), forked=drafter == "forked", speculation=depth)
    accepted = {name for name, figures in stats.summary()["drafters"].items() if figures["accepted"]}
    assert accepted == {drafter} - {"none"}
    assert all(sequence.grammar_tokens > 0 for sequence in done)


def test_a_preempted_answer_goes_on_where_it_was(folder):
    stats, _ = answer_all(folder, loaded(folder), Batching(kv_cache_mb=0.05), speculation=4)
    assert stats.preemptions > 0


def test_with_no_time_for_masks_each_token_takes_a_pass_and_is_the_same(folder, monkeypatch):
    monkeypatch.setattr(sequences, "MASKING_S", -1)
    _, done = answer_all(folder, loaded(folder), Batching(), forked=True, speculation=8)
    assert all(sequence.passes >= len(sequence.output) - 4 for sequence in done)


def count_masks(monkeypatch):
    """The list gets an entry for each mask that is computed."""
    masks = []
    monkeypatch.setattr(grammars, "mask_of", lambda matcher, real=grammars.mask_of: masks.append(1) or real(matcher))
    return masks


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_beside_robots_a_batch_pauses_between_its_sequences_masks(folder, backend, monkeypatch):
    """Each mask takes a second by the runner's clock. An answer may be collected or cancelled in any pause."""
    runner = TextRunner(loaded(folder, backend), Batching())
    compiled = runner.compiler.compile(read_shape(held_to(ORDER)))
    masks = count_masks(monkeypatch)
    monkeypatch.setattr(runner.tokens.model, "clock", lambda: time.perf_counter() + len(masks))
    jobs = {}
    for seed in (*SEEDS, 1):
        settings = Settings(temperature=0.8 if seed else 0, seed=seed, speculation=4, logprobs=0)
        job = runner.prepare(Prompt(prompt_for(folder, seed)), settings, compiled)
        job.sequence.drafter = Forked(reference(folder, seed)[0])
        jobs[job] = seed
        runner.submit(job)
    *kept, cancelled = jobs
    logprobs = {job: [] for job in jobs}
    while runner.jobs:
        before = {job: list(job.sequence.grammar._masks) for job in jobs}
        runner.launch(replace(runner.propose(0), budget_s=0.005))
        runner.finish()
        # An item is the start of a round and one slice, or else one slice.
        assert sum(list(job.sequence.grammar._masks) != before[job] for job in jobs) <= 2
        for job, delta in runner.collect():
            logprobs[job] += [token.logprobs.chosen for token in delta.tokens]
        if len(kept[0].token_ids) > 10:
            runner.cancel(cancelled)
    for job in kept:
        assert job.token_ids == reference(folder, jobs[job])[0]
        assert logprobs[job] == pytest.approx(reference(folder, jobs[job])[1], abs=1e-3)
    assert cancelled.sequence.finish_reason == "cancelled"


@pytest.mark.parametrize(("schema", "reason"), [({"const": "ab" * 50}, "stop"), ({"const": "x" * 2000}, "length")])
def test_the_text_that_a_schema_fixes_first_costs_the_engines_thread_no_mask(folder, monkeypatch, schema, reason):
    runner = TextRunner(loaded(folder), Batching())
    prompt = Prompt([1] * (runner.tokens.context_tokens - 120))
    job = runner.prepare(prompt, Settings(max_tokens=5000), runner.compiler.compile(read_shape(held_to(schema))))
    masks = count_masks(monkeypatch)
    runner.submit(job)
    ((_, delta),) = runner.step()
    assert (delta.text, delta.finish_reason, masks) == (json.dumps(schema["const"])[:120], reason, [])


def test_beside_robots_a_draft_model_does_not_spell_a_long_fixed_run_at_once(folder, monkeypatch):
    model = loaded(folder)
    runner = TextRunner(replace(model, draft_network=model.network), Batching())
    compiled = runner.compiler.compile(read_shape(held_to({"enum": ["x" * 300, "y" * 300]})))
    job = runner.prepare(Prompt([1, 2, 3]), Settings(max_tokens=400, speculation=4), compiled)
    masks = count_masks(monkeypatch)
    monkeypatch.setattr(sequences, "MASKING_S", -1)
    runner.submit(job)
    while job.sequence.passes < 2:
        runner.launch(replace(runner.propose(0), budget_s=0.005))
        runner.finish()
    assert len(masks) < 5


@pytest.mark.parametrize("forked", [False, True])
def test_fixed_tokens_have_log_probabilities_too(folder, forked):
    _, done = answer_all(folder, loaded(folder), Batching(), forked=forked, speculation=8, logprobs=0)
    for sequence, seed in zip(done, SEEDS, strict=True):
        assert [one.chosen for one in sequence.logprobs] == pytest.approx(reference(folder, seed)[1], abs=1e-3)


def test_only_a_whole_answer_ends_with_stop(generator):
    options = {"response_format": held_to(ORDER), "logit_bias": {300: 100, 301: 100, 340: 100}}  # None of them is text.
    whole = generator.generate("Go", **options)
    jsonschema.validate(json.loads(whole.text), ORDER)
    assert "".join(generator.stream("Go", **options)) == whole.text
    count = len(whole.token_ids)
    assert [generator.generate("Go", max_tokens=n, **options).finish_reason for n in (1, count - 1, count)] == [
        *("length", "length", "stop")
    ]
    with pytest.raises(DecodeError, match="stop would cut"):
        generator.generate("Go", stop="}", **options)


def test_an_answer_that_is_all_fixed_needs_no_pass(generator):
    done = generator.generate("Go", response_format=held_to({"const": [True]}))
    assert (done.text, done.finish_reason, done.tokens_per_pass) == ("[true]", "stop", len(done.token_ids))


def test_a_grammar_that_runs_out_of_fuel_fails_its_answer_by_name(generator):
    wide = {
        "anyOf": [
            {"anyOf": [{"prefixItems": [{"const": n + 250 * m}], "type": "array"} for n in range(250)]}
            for m in range(5)
        ]
    }
    with pytest.raises(DecodeError, match=r"the schema cannot be followed after 2 tokens \(.*max is 2000\)"):
        generator.generate("Go", response_format=held_to({"type": "array", "items": wide, "minItems": 1}))


def test_calls_and_their_results_go_back_into_a_chat(generator):
    chat = [{"role": "user", "content": "Go"}]
    done = generator.generate(chat, tools=TOOLS, tool_choice=TOOLS[0] | {"function": {"name": "pick"}})
    (call,) = done.tool_calls
    jsonschema.validate(json.loads(arguments := call["function"]["arguments"]), PICK)
    assert (done.text, done.finish_reason) == ("", "tool_calls")
    second = {"id": "b", "function": {"name": "pick_none", "arguments": "{}"}}
    chat.append({"role": "assistant", "content": None, "tool_calls": [call, second]})
    chat += [{"role": "tool", "tool_call_id": id_, "content": text} for id_, text in (("b", "2"), (call["id"], "1"))]
    spelt = (
        f'<user>Go<assistant><tool_call>\n{{"name": "pick", "arguments": {arguments}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "pick_none", "arguments": {}}\n</tool_call>'
        "<user><tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response><assistant>"
    )
    ours, plain = generator.generate(chat, max_tokens=8), generator.generate(spelt, raw=True, max_tokens=8)
    assert (ours.prompt_tokens, ours.token_ids) == (plain.prompt_tokens, plain.token_ids)


def test_the_command_takes_a_schema_from_a_file_and_prints_calls(folder, generator, tmp_path, capsys):
    command = ["generate", "Go", "--model", folder]
    expected = generator.generate("Go", response_format=held_to(ORDER)).text
    for saved in (ORDER, held_to(ORDER)["json_schema"], held_to(ORDER)):
        (file := tmp_path / "order.json").write_text(json.dumps(saved), encoding="utf-16")
        assert main([*command, "--response-format", str(file)]) == 0
        assert capsys.readouterr().out == f"{expected}\n"
    assert main([*command, "--tools", json.dumps(TOOLS), "--tool-choice", "pick_none"]) == 0
    assert capsys.readouterr().out == "pick_none({})\n"
    assert main(["generate", "Go", "--model", "absent", "--response-format", '{"not": {}}']) != 0
    assert "'not'" in capsys.readouterr().err
