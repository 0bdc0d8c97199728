"""How each row of a pass's logits becomes a token. Every back end's sampler reads this."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

NO_TOKEN = -1  # Chosen where the logits that are allowed hold NaN or infinity.
LOWEST_TEMPERATURE = 1e-30  # A lower one would be zero in float32.


@dataclass(slots=True, kw_only=True)
class RowRule:
    """What a row needs beyond the highest logit in its range of tokens."""

    row: int
    allowed: list[int] | None = None  # In rising order. It takes the place of the range.
    # By token: a penalty that divides a positive logit and multiplies a negative one, then a shift that is added.
    edits: dict[int, tuple[float, float]] = field(default_factory=dict)
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    noise_key: int = 0  # A signed 64-bit integer, from which each token's Gumbel noise is hashed.


@dataclass(slots=True)
class Choices:
    """Row j may choose the tokens from `low[j]` up to, but not including, `high[j]`."""

    low: list[int] = field(default_factory=list)
    high: list[int] = field(default_factory=list)
    rules: list[RowRule] = field(default_factory=list)
    want_probabilities: bool = False


@dataclass(slots=True)
class Sampled:
    tokens: list[int]
    probabilities: list[float]  # Of those tokens, under the model's own distribution. Empty unless they were wanted.
    logits: Callable[[], Tensor]  # Gives [rows, vocabulary], until the same model's next pass.
