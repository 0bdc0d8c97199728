"""Prompts that attend both ways, and the repetition penalty, in the decoding core."""

import numpy as np
import pytest
import torch
from tiny_models import Scripted, finish, greedy, model_of, tiny

from vla_runtime.errors import DecodeError
from vla_runtime.models.sampling import Sampling
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.sequence import Sequence

PROMPTS = np.random.default_rng(0).integers(0, 61, (3, 40)).tolist()


@torch.no_grad()
def two_way_greedy(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        mask = torch.full((len(ids), len(ids)), -torch.inf).triu(1)
        mask[:, : len(prompt)] = 0
        ids.append(int(model(torch.tensor([ids]), attention_mask=mask[None, None]).logits[0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_two_way_prompt_is_neither_cut_nor_shared_with_a_causal_one(monkeypatch, backend):
    monkeypatch.setattr("vla_runtime.runners.tokens.MAX_PREFILL_ROWS", 16)
    model = tiny()
    causal, *answers = greedy(model, PROMPTS[0], 12), *(two_way_greedy(model, prompt, 12) for prompt in PROMPTS)
    assert causal != answers[0]
    runner = TokenRunner(model_of(model, backend))
    sequences = [
        Sequence(prompt=prompt, two_way=True, max_tokens=12, drafter=Scripted(answer, {3}), depth=5)
        for prompt, answer in zip(PROMPTS, answers, strict=True)
    ]
    before, after = (Sequence(prompt=PROMPTS[0], max_tokens=12) for _ in range(2))
    finish(runner, before, *sequences, after)
    assert [sequence.output for sequence in (before, *sequences, after)] == [causal, *answers, causal]


def test_the_repetition_penalty_is_that_of_transformers():
    model, prompt = tiny(), PROMPTS[0][:9]
    answer = greedy(model, prompt, 30, repetition_penalty=1.5)
    assert answer != greedy(model, prompt, 30)
    sampling = Sampling(repetition_penalty=1.5, said_before=prompt)
    sequence = Sequence(prompt=prompt, max_tokens=30, sampling=sampling, drafter=Scripted(answer, {7}), depth=12)
    assert finish(TokenRunner(model_of(model)), sequence).output == answer


def test_positions_must_fit_the_prompt():
    with pytest.raises(DecodeError, match=r"positions must be \[3, 2\]"):
        TokenRunner(model_of(tiny())).add(Sequence(prompt=[1, 2], positions=np.zeros((3, 5), int), max_tokens=1))


def test_positions_are_refused_by_a_decoder_that_would_ignore_them():
    with pytest.raises(DecodeError, match="no rotary positions in three axes"):
        TokenRunner(model_of(tiny())).add(Sequence(prompt=[1, 2], positions=np.zeros((3, 2), int), max_tokens=1))
