"""Chooses tokens. The choice is a pure function of logits, settings and position, which makes speculation exact.

The token at position t is argmax(logits / temperature + G(seed, t)), with Gumbel noise G. A drafter uses the same
noise, and its guess is accepted only if it is that very token.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from vla_runtime.decode.devices import sent
from vla_runtime.decode.limits import check_ids
from vla_runtime.errors import DecodeError

NO_TOKEN = -1  # chosen where the logits are not finite
Choices = list[int] | Tensor  # a tensor is still on its device
Key = TypeVar("Key")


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


def penalise(logits: Tensor, sampling: Sampling, output: list[int], paths: list[list[int]]) -> Tensor:
    """Row j follows the output and then `paths[j]`."""
    device = logits.device
    if (factor := sampling.repetition_penalty) != 1:
        known = {*sampling.said_before, *output}
        at = _entries([known.union(path) for path in paths], logits)
        own = (logits := logits.float())[at]
        logits = logits.index_put(at, torch.where(own < 0, own * factor, own / factor))
    if sampling.presence_penalty or sampling.frequency_penalty or sampling.logit_bias:
        shifts, said = [dict(sampling.logit_bias) for _ in paths], Counter(output)
        for row, path in zip(shifts, paths, strict=True):
            for token, count in (said + Counter(path)).items():
                row[token] = row.get(token, 0) - sampling.frequency_penalty * count - sampling.presence_penalty
        at, logits = _entries(shifts, logits), logits.float()
        logits = logits.index_put(
            at, logits[at] + sent([s for row in shifts for s in row.values()], device, np.float32)
        )
    return logits


def choose(logits: Tensor, sampling: Sampling, positions: list[int], allowed: list[Collection[int]] | None) -> Choices:
    """One token for each row of [rows, vocabulary]; row j is at `positions[j]`, and held to `allowed[j]`."""
    scores = logits.float()
    if sampling.temperature == 0 and scores.is_cpu:  # numpy's argmax is over ten times faster than torch's
        rows = scores.numpy()
        return [
            _best(row, tokens) for row, tokens in zip(rows, allowed or [range(len(rows[0]))] * len(rows), strict=True)
        ]
    if allowed is not None and any(len(tokens) < scores.shape[1] for tokens in allowed):
        scores = scores.masked_fill(_forbidden(allowed, scores), -math.inf)
    if sampling.temperature > 0:
        # Shifted first, so that a tiny temperature cannot overflow.
        scores = (scores - scores.amax(dim=1, keepdim=True)) / max(sampling.temperature, 1e-30)
        scores = _truncate(scores, sampling) + _gumbel(sampling.seed, positions, scores)
    best, tokens = scores.max(dim=1)
    return tokens.masked_fill(~best.isfinite(), NO_TOKEN)


def fetch(choices: Mapping[Key, Choices]) -> dict[Key, list[int]]:
    """Brings a whole batch's choices to the host. This is a step's one wait for a GPU."""
    pending = [own for own in choices.values() if isinstance(own, Tensor)]
    fetched = iter(torch.cat(pending).tolist() if pending else ())
    return {key: own if isinstance(own, list) else list(islice(fetched, len(own))) for key, own in choices.items()}


def _best(scores: np.ndarray, allowed: Collection[int]) -> int:
    """Of equal scores the lowest token wins, as it does in torch."""
    if isinstance(allowed, range) and allowed.step == 1:
        token = allowed.start + int(scores[allowed.start : allowed.stop].argmax())
    else:
        tokens = sorted(allowed)
        token = tokens[scores[tokens].argmax()]
    return token if math.isfinite(scores[token]) else NO_TOKEN


def _entries(tokens_by_row: Sequence[Collection[int]], scores: Tensor) -> tuple[Tensor, Tensor]:
    check_ids(tokens := list(chain.from_iterable(tokens_by_row)), scores.shape[1])
    rows = np.repeat(np.arange(len(tokens_by_row)), [len(tokens) for tokens in tokens_by_row])
    return sent(rows, scores.device), sent(tokens, scores.device)


def _forbidden(allowed: list[Collection[int]], scores: Tensor) -> Tensor:
    """Made on the device: a run of tokens travels as its two ends."""
    runs = [own if isinstance(own, range) and own.step == 1 else range(0) for own in allowed]
    ends = sent([(run.start, run.stop) for run in runs], scores.device)
    tokens = torch.arange(scores.shape[1], device=scores.device)
    at = _entries([() if run else own for own, run in zip(allowed, runs, strict=True)], scores)
    forbidden = (tokens < ends[:, :1]) | (tokens >= ends[:, 1:])
    return forbidden.index_put_(at, forbidden.new_zeros(()))


def _gumbel(seed: int, positions: list[int], scores: Tensor) -> Tensor:
    """SplitMix64 of the token, so its noise depends neither on the device nor on how far the vocabulary is padded."""
    starts = b"".join(hashlib.blake2b(b"%x,%x" % (seed, at), digest_size=8).digest() for at in positions)
    bits = sent(np.frombuffer(starts, "<i8").copy(), scores.device)[:, None]
    bits = bits + torch.arange(scores.shape[1], device=scores.device) * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(factor - 2**64)
    # The winners come from uniforms near 0, where float32 is fine enough for the rarest token.
    uniform = (bits >> 11).bitwise_and_(2**53 - 1).float().mul_(2.0**-53).clamp_(2.0**-54, 1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _truncate(scores: Tensor, sampling: Sampling) -> Tensor:
    """Top-k, then top-p of what is left. Tokens tied with the last one kept are kept too."""
    if 0 < sampling.top_k < scores.shape[1]:
        scores = scores.masked_fill(scores < scores.topk(sampling.top_k).values[:, -1:], -math.inf)
    if sampling.top_p < 1:
        ranked = scores.sort(dim=1, descending=True).values
        last = (ranked.softmax(dim=1).cumsum(dim=1) < sampling.top_p).sum(dim=1, keepdim=True)
        scores = scores.masked_fill(scores < ranked.gather(1, last.clamp(max=scores.shape[1] - 1)), -math.inf)
    return scores
