"""Chooses tokens. The choice is a pure function of logits, settings and position, which makes speculation exact.

The token at position t is argmax(logits / temperature + G(seed, t)), with Gumbel noise G. A drafter uses the same
noise, and its guess is accepted only if it is that very token.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vla_runtime.decode.errors import DecodeError

NO_TOKEN = -1  # chosen where the logits are not finite


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int = 0
    presence_penalty: float = 0.0  # taken off the logit of each token that the output holds
    frequency_penalty: float = 0.0  # the same, once for each time
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0  # as in transformers: shrinks the logit of each token that was already said
    said_before: Collection[int] = ()  # the prompt's tokens, which that penalty counts too

    def __post_init__(self) -> None:
        if not 0 <= self.temperature <= 100:
            raise DecodeError(f"temperature must be from 0 (greedy) to 100, not {self.temperature}.")
        if not isinstance(self.top_k, int) or self.top_k < 0:
            raise DecodeError(f"top_k must be a whole number, 0 (off) or more, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise DecodeError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if not isinstance(self.seed, int) or self.seed < 0:
            raise DecodeError(f"seed must be a whole number, 0 or more, not {self.seed}.")
        for name in ("presence_penalty", "frequency_penalty"):
            if not -2 <= getattr(self, name) <= 2:
                raise DecodeError(f"{name} must be from -2 to 2, not {getattr(self, name)}.")
        if not 0 < self.repetition_penalty < math.inf:
            raise DecodeError(f"repetition_penalty must be above 0, not {self.repetition_penalty}.")
        if not all(isinstance(token, int) and -100 <= bias <= 100 for token, bias in self.logit_bias.items()):
            raise DecodeError("logit_bias must map token ids to numbers from -100 to 100.")


class Logprobs(NamedTuple):
    """Under the model's own distribution: before bias, penalties, temperature and truncation."""

    chosen: float
    top: list[tuple[int, float]]  # the likeliest tokens, in order


def logprobs_of(logits: Tensor, token: int, top: int) -> Logprobs:
    scores = logits.float().log_softmax(dim=0)
    best = scores.topk(min(top, len(scores)))
    return Logprobs(float(scores[token]), list(zip(best.indices.tolist(), best.values.tolist(), strict=True)))


def penalise(logits: Tensor, sampling: Sampling, output: list[int], draft: list[int]) -> Tensor:
    """The last row follows the whole draft, and each row before it one token less."""
    if (factor := sampling.repetition_penalty) != 1:
        logits, known = logits.to(torch.float32, copy=True), [*sampling.said_before, *output, *draft]
        for later_rows, scores in enumerate(reversed(logits.unbind())):
            tokens = torch.tensor(known[: len(known) - later_rows], dtype=torch.long, device=scores.device)
            scores[tokens] = torch.where((own := scores[tokens]) < 0, own * factor, own / factor)
    if not (sampling.presence_penalty or sampling.frequency_penalty or sampling.logit_bias):
        return logits
    (rows, vocabulary), said = logits.shape, np.array(output + draft, dtype=np.int64)
    shifts = np.empty((rows, vocabulary), dtype=np.float32)
    for row in range(rows):
        counts = np.bincount(said[: len(said) - (rows - 1 - row)], minlength=vocabulary)
        shifts[row] = -sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
    shifts[:, list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), dtype=np.float32)
    return logits.float() + torch.from_numpy(shifts).to(logits.device)


def choose(logits: Tensor, sampling: Sampling, first_position: int, allowed: list[Collection[int]] | None) -> list[int]:
    """One token for each row of [rows, vocabulary]; row j is position `first_position + j`, held to `allowed[j]`."""
    scores = logits.float()
    if sampling.temperature == 0 and scores.is_cpu:  # numpy's argmax is over ten times faster than torch's
        rows = scores.numpy()
        return [
            _best(row, tokens) for row, tokens in zip(rows, allowed or [range(len(rows[0]))] * len(rows), strict=True)
        ]
    if allowed is not None and any(len(tokens) < scores.shape[1] for tokens in allowed):
        scores = scores + _grammar_bias(allowed, scores.shape[1]).to(scores.device)
    if sampling.temperature > 0:
        noise = np.stack([_gumbel(sampling.seed, first_position + j, scores.shape[1]) for j in range(len(scores))])
        # Shifted first, so that a tiny temperature cannot overflow.
        scores = (scores - scores.amax(dim=1, keepdim=True)) / max(sampling.temperature, 1e-30)
        scores = _truncate(scores, sampling) + torch.from_numpy(noise).to(scores.device)
    best, tokens = scores.max(dim=1)
    return [t if math.isfinite(score) else NO_TOKEN for score, t in zip(best.tolist(), tokens.tolist(), strict=True)]


def _best(scores: np.ndarray, allowed: Collection[int]) -> int:
    """Of equal scores the lowest token wins, as it does in torch."""
    if isinstance(allowed, range) and allowed.step == 1:
        token = allowed.start + int(scores[allowed.start : allowed.stop].argmax())
    else:
        tokens = sorted(allowed)
        token = tokens[scores[tokens].argmax()]
    return token if math.isfinite(scores[token]) else NO_TOKEN


def _grammar_bias(allowed: list[Collection[int]], vocabulary: int) -> Tensor:
    bias = np.full((len(allowed), vocabulary), -np.inf, dtype=np.float32)
    for row, tokens in enumerate(allowed):
        bias[row, list(tokens)] = 0
    return torch.from_numpy(bias)


def _gumbel(seed: int, position: int, vocabulary: int) -> np.ndarray:
    """A token's noise depends neither on the device nor on how far the vocabulary is padded."""
    uniform = np.random.Generator(np.random.PCG64([seed, position])).random(vocabulary).clip(min=1e-300)
    return np.asarray(-np.log(-np.log(uniform)), dtype=np.float32)


def _truncate(scores: Tensor, sampling: Sampling) -> Tensor:
    """Top-k, then top-p of what is left. Tokens tied with the last one kept are kept too."""
    if 0 < sampling.top_k < scores.shape[1]:
        scores = scores.masked_fill(scores < scores.topk(sampling.top_k).values[:, -1:], -math.inf)
    if sampling.top_p < 1:
        ranked = scores.sort(dim=1, descending=True).values
        last = (ranked.softmax(dim=1).cumsum(dim=1) < sampling.top_p).sum(dim=1, keepdim=True)
        scores = scores.masked_fill(scores < ranked.gather(1, last.clamp(max=scores.shape[1] - 1)), -math.inf)
    return scores
