"""Chooses tokens in torch. The number of tensor operations does not grow with the rows or the sequences."""

import math
from collections.abc import Collection, Generator, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from vla_runtime.backends.base import Stage
from vla_runtime.backends.choices import LOWEST_TEMPERATURE, NO_TOKEN, Choices, RowRule
from vla_runtime.backends.memory import to_device

LOGITS_IN_A_SLICE = 2**17  # On a CPU, sorting this many takes some milliseconds, and they stay in the cache.


def sample(logits: Tensor, choices: Choices) -> Tensor:
    """A token for each row of [rows, vocabulary]. The result stays on the device."""
    return _choose(logits, choices.low, choices.high, {rule.row: rule for rule in choices.rules})


def best_on_cpu(logits: Tensor, choices: Choices) -> list[int]:
    """The highest logit in each row's range. numpy's argmax is over ten times faster than torch's."""
    rows = zip(logits.float().numpy(), choices.low, choices.high, strict=True)
    return [_best(scores[low:high], range(low, high)) for scores, low, high in rows]


def apply_rules_on_cpu(
    logits: Tensor, choices: Choices, tokens: list[int], sliced: bool
) -> Generator[Stage, None, None]:
    """Replaces the tokens of the rows that have a rule, a few rows at a time."""
    demanding = []
    for rule in choices.rules:
        row = rule.row
        if rule.temperature or rule.edits:
            demanding.append(rule)
        elif rule.allowed is not None:
            tokens[row] = _best(logits[row].float().numpy()[rule.allowed], rule.allowed)
        elif rule.mask is not None and tokens[row] not in rule.mask:  # The best of all is usually allowed.
            scores = np.where(rule.mask.flags(logits.shape[1]), logits[row].float().numpy(), -np.inf)
            run = range(choices.low[row], choices.high[row])
            tokens[row] = _best(scores[run.start : run.stop], run)
    at_once = max(LOGITS_IN_A_SLICE // logits.shape[1], 1)
    for start in range(0, len(demanding), at_once):
        if sliced:
            yield Stage.SLICE_DONE
        rules = demanding[start : start + at_once]
        rows = [rule.row for rule in rules]
        low = [choices.low[row] for row in rows]
        high = [choices.high[row] for row in rows]
        for row, token in zip(rows, _choose(logits[rows], low, high, dict(enumerate(rules))).tolist(), strict=True):
            tokens[row] = token


def probabilities_of(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().softmax(dim=1).gather(1, tokens.clamp(min=0)[:, None])[:, 0]


def _best(scores: np.ndarray, tokens: Sequence[int]) -> int:
    """Of equal scores the lowest token wins, as it does in torch."""
    if not len(scores):
        return NO_TOKEN
    index = int(scores.argmax())
    return tokens[index] if math.isfinite(scores[index]) else NO_TOKEN


def _choose(logits: Tensor, low: list[int], high: list[int], rules: dict[int, RowRule]) -> Tensor:
    scores = _edited(logits.float(), rules)
    scores = _masked(_constrained(scores, low, high, rules), rules)
    if random := {row: rule for row, rule in rules.items() if rule.temperature > 0}:
        rows = to_device(list(random), scores.device)
        scores = scores.index_copy(0, rows, _perturbed(scores[rows], list(random.values())))
    best, tokens = scores.max(dim=1)
    return tokens.masked_fill(~best.isfinite(), NO_TOKEN)


def _edited(scores: Tensor, rules: dict[int, RowRule]) -> Tensor:
    edits = {row: rule.edits for row, rule in rules.items() if rule.edits}
    if not edits:
        return scores
    entries = _entries(dict(edits), scores.device)
    pairs = [pair for of_row in edits.values() for pair in of_row.values()]
    penalty, shift = to_device(pairs, scores.device, np.float32).unbind(1)
    old = scores[entries]
    return scores.index_put(entries, torch.where(old < 0, old * penalty, old / penalty) + shift)


def _constrained(scores: Tensor, low: list[int], high: list[int], rules: dict[int, RowRule]) -> Tensor:
    listed: dict[int, Collection[int]] = {row: rule.allowed for row, rule in rules.items() if rule.allowed is not None}
    if not listed and max(low) == 0 and min(high) >= scores.shape[1]:
        return scores
    # A range travels as its two ends. That of a row with a list is made empty, and then the list is let in.
    ends = to_device([low, [0 if row in listed else end for row, end in enumerate(high)]], scores.device)
    tokens = torch.arange(scores.shape[1], device=scores.device)
    forbidden = (tokens < ends[0, :, None]) | (tokens >= ends[1, :, None])
    if listed:
        forbidden.index_put_(_entries(listed, scores.device), forbidden.new_zeros(()))
    return scores.masked_fill(forbidden, -math.inf)


def _masked(scores: Tensor, rules: dict[int, RowRule]) -> Tensor:
    masks = {row: rule.mask for row, rule in rules.items() if rule.mask is not None}
    if not masks:
        return scores
    rows, vocabulary = scores.shape
    bits = np.full((rows, -(-vocabulary // 8)), 255, np.uint8)
    for row, mask in masks.items():
        bits[row] = 0
        bits[row, : len(mask.bits)] = mask.bits[: bits.shape[1]]
    if scores.is_cpu:
        forbidden = torch.from_numpy(np.unpackbits(~bits, axis=1, count=vocabulary, bitorder="little").view(np.bool_))
    else:  # The masks travel as bits.
        places = torch.arange(8, dtype=torch.uint8, device=scores.device)
        forbidden = (to_device(bits, scores.device, np.uint8)[:, :, None] >> places & 1 == 0).flatten(1)[:, :vocabulary]
    return scores.masked_fill(forbidden, -math.inf)


def _entries(tokens_by_row: dict[int, Collection[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    rows = np.repeat(list(tokens_by_row), [len(tokens) for tokens in tokens_by_row.values()])
    return to_device(rows, device), to_device(list(chain.from_iterable(tokens_by_row.values())), device)


def _perturbed(scores: Tensor, rules: list[RowRule]) -> Tensor:
    """Scores whose highest entry is a draw from the truncated distribution."""
    temperatures = [[max(rule.temperature, LOWEST_TEMPERATURE)] for rule in rules]
    # The highest score is subtracted first, so that a tiny temperature cannot overflow.
    scores = (scores - scores.amax(dim=1, keepdim=True)) / to_device(temperatures, scores.device, np.float32)
    return _truncated(scores, rules) + gumbel_noise([rule.noise_key for rule in rules], scores)


def _truncated(scores: Tensor, rules: list[RowRule]) -> Tensor:
    """Top-k, then top-p of what is left. Tokens tied with the last one kept are kept too."""
    vocabulary = scores.shape[1]
    top_k = [rule.top_k if rule.top_k < vocabulary else 0 for rule in rules]
    if any(top_k):
        counts = to_device(top_k, scores.device)[:, None]
        lowest = scores.topk(max(top_k)).values.gather(1, (counts - 1).clamp(min=0))
        scores = scores.masked_fill((scores < lowest) & (counts > 0), -math.inf)
    if any(rule.top_p < 1 for rule in rules):
        top_p = to_device([[rule.top_p if rule.top_p < 1 else math.inf] for rule in rules], scores.device, np.float32)
        ranked = scores.sort(dim=1, descending=True).values
        last = (ranked.softmax(dim=1).cumsum(dim=1) < top_p).sum(dim=1, keepdim=True)
        scores = scores.masked_fill(scores < ranked.gather(1, last.clamp(max=vocabulary - 1)), -math.inf)
    return scores


def gumbel_noise(keys: list[int], scores: Tensor) -> Tensor:
    return hashed_noise(to_device(keys, scores.device)[:, None], torch.arange(scores.shape[1], device=scores.device))


def hashed_noise(keys: Tensor, tokens: Tensor) -> Tensor:
    """SplitMix64 of the token, so its noise depends neither on the device nor on how far the vocabulary is padded."""
    bits = keys + tokens * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(factor - 2**64)
    # The winners come from uniforms near 0, where float32 is fine enough for the rarest token.
    uniform = (bits >> 11).bitwise_and_(2**53 - 1).float().mul_(2.0**-53).clamp_(2.0**-54, 1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()
