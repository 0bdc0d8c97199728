"""Chooses tokens. The choice is a pure function of logits, settings and position, which makes speculation exact.

The token at position t is argmax(logits / temperature + G(seed, t)), with Gumbel noise G. A drafter uses the same
noise, and its guess is accepted only if it is that very token.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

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

    def __post_init__(self) -> None:
        if not 0 <= self.temperature <= 100:
            raise DecodeError(f"temperature must be from 0 (greedy) to 100, not {self.temperature}.")
        if not isinstance(self.top_k, int) or self.top_k < 0:
            raise DecodeError(f"top_k must be a whole number, 0 (off) or more, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise DecodeError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if not isinstance(self.seed, int) or self.seed < 0:
            raise DecodeError(f"seed must be a whole number, 0 or more, not {self.seed}.")


def choose(logits: Tensor, sampling: Sampling, first_position: int, allowed: list[Collection[int]] | None) -> list[int]:
    """One token for each row of [rows, vocabulary]; row j is position `first_position + j`, held to `allowed[j]`."""
    scores = logits.float()
    if sampling.temperature == 0 and scores.is_cpu:  # numpy's argmax is over ten times faster than torch's
        rows = scores.numpy()
        return [
            _best(row, tokens) for row, tokens in zip(rows, allowed or [range(len(rows[0]))] * len(rows), strict=True)
        ]
    if allowed is not None:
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
