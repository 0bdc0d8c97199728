"""Chooses tokens. The choice is a pure function of logits, settings and position, which makes speculation exact.

The token at position t is argmax(logits / temperature + G(seed, t)), with Gumbel noise G. A drafter uses the same
noise, and its guess is accepted only if it is that very token.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from vla_runtime.backends.choices import Choices, RowRule, TokenMask
from vla_runtime.backends.memory import to_device
from vla_runtime.errors import DecodeError
from vla_runtime.models.limits import check_ids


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

    @cached_property
    def edits_logits(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.logit_bias or self.repetition_penalty != 1)

    @cached_property
    def is_argmax(self) -> bool:
        return self.temperature == 0 and not self.edits_logits


class Logprobs(NamedTuple):
    """Under the model's own distribution: before bias, penalties, temperature and truncation."""

    chosen: float
    top: list[tuple[int, float]]  # the likeliest tokens, in order


def logprobs_of(logits: Tensor, rows: list[int], tokens: list[int], top: int) -> list[Logprobs]:
    """For each of these rows: the log-probability of its token, and those of the `top` likeliest."""
    scores = logits[to_device(rows, logits.device)].float().log_softmax(dim=1)
    chosen = scores.gather(1, to_device(tokens, logits.device)[:, None])[:, 0]
    best = scores.topk(min(top, scores.shape[1]))
    return [
        Logprobs(logprob, list(zip(indices, values, strict=True)))
        for logprob, indices, values in zip(chosen.tolist(), best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def add_argmax_rows(choices: Choices, allowed: Sequence[Collection[int]]) -> bool:
    """The quick way to add greedy rows. It adds nothing, and says so, unless each row is held to a run of tokens."""
    low = []
    high = []
    for tokens in allowed:
        if type(tokens) is not range or tokens.step != 1 or tokens.start < 0:
            return False
        low.append(tokens.start)
        high.append(tokens.stop)
    choices.low += low
    choices.high += high
    return True


def add_rows(
    choices: Choices,
    sampling: Sampling,
    output: list[int],
    paths: list[list[int]],
    allowed: Sequence[Collection[int]],
    vocabulary: int,
    lenient: bool = False,
) -> None:
    """Adds one sequence's rows. Row j follows the output and then `paths[j]`, and is held to `allowed[j]`.

    A token outside the vocabulary is an error, and then nothing is added. If `lenient`, it is left out, as suits a
    draft model whose vocabulary is smaller than its target's.
    """
    output_edits = _edits(sampling, output) if sampling.edits_logits else {}
    rules = []
    for row, (path, tokens) in enumerate(zip(paths, allowed, strict=True), len(choices.low)):
        rule = RowRule(row=row, edits=output_edits)
        if isinstance(tokens, TokenMask):
            rule.mask = tokens
        elif type(tokens) is not range or tokens.step != 1 or tokens.start < 0:
            rule.allowed = sorted(tokens)
        if sampling.edits_logits and path:
            rule.edits = output_edits | {token: _edit(sampling, token, (output + path).count(token)) for token in path}
        if sampling.temperature:
            rule.temperature = sampling.temperature
            rule.top_k = sampling.top_k
            rule.top_p = sampling.top_p
            rule.noise_key = noise_key(sampling.seed, len(output) + len(path))
        if lenient:
            rule.allowed = rule.allowed and [token for token in rule.allowed if 0 <= token < vocabulary]
            rule.edits = {token: edit for token, edit in rule.edits.items() if 0 <= token < vocabulary}
        check_ids(rule.edits, vocabulary)
        check_ids(rule.allowed[:1] + rule.allowed[-1:] if rule.allowed else (), vocabulary)
        rules.append(rule)
    for rule, tokens in zip(rules, allowed, strict=True):
        run = tokens if rule.allowed is None and isinstance(tokens, range) else range(0)
        if rule.mask is not None:
            run = range(vocabulary)
        choices.low.append(run.start)
        choices.high.append(run.stop)
        if rule.allowed is not None or rule.mask is not None or rule.edits or rule.temperature:
            choices.rules.append(rule)


def noise_key(seed: int, position: int) -> int:
    digest = hashlib.blake2b(b"%x,%x" % (seed, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _edits(sampling: Sampling, output: list[int]) -> dict[int, tuple[float, float]]:
    edits = {token: (1.0, bias) for token, bias in sampling.logit_bias.items()}
    if sampling.repetition_penalty != 1:
        for token in sampling.said_before:
            edits[token] = (sampling.repetition_penalty, sampling.logit_bias.get(token, 0.0))
    for token, count in Counter(output).items():
        edits[token] = _edit(sampling, token, count)
    return edits


def _edit(sampling: Sampling, token: int, count: int) -> tuple[float, float]:
    """For a token that the output holds `count` times, which is once at least."""
    shift = sampling.logit_bias.get(token, 0.0) - sampling.frequency_penalty * count - sampling.presence_penalty
    return sampling.repetition_penalty, shift
