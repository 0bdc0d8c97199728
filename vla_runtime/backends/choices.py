"""How each row of a pass's logits becomes a token. Every back end's sampler reads this."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

NO_TOKEN = -1  # Chosen where the logits that are allowed hold NaN or infinity.
LOWEST_TEMPERATURE = 1e-30  # A lower one would be zero in float32.


class TokenMask:
    """A set of tokens that may be as wide as the vocabulary. Token t is bit t % 8 of byte t // 8."""

    __slots__ = ("_count", "bits")

    def __init__(self, bits: np.ndarray) -> None:
        """`bits` is uint8, and a whole number of 32-bit words. The tokens beyond it are not in the set."""
        self.bits = bits
        self._count = int(np.bitwise_count(bits.view(np.uint32)).sum())

    def __len__(self) -> int:
        return self._count

    def __contains__(self, token: object) -> bool:
        if not isinstance(token, int) or not 0 <= token < 8 * len(self.bits):
            return False
        return bool(self.bits.item(token >> 3) >> (token & 7) & 1)

    def __iter__(self) -> Iterator[int]:
        return iter(np.flatnonzero(self.flags(8 * len(self.bits))).tolist())

    def flags(self, vocabulary: int) -> np.ndarray:
        """bool, [vocabulary]."""
        return np.unpackbits(self.bits, count=vocabulary, bitorder="little").view(np.bool_)


@dataclass(slots=True, kw_only=True)
class RowRule:
    """What a row needs beyond the highest logit in its range of tokens."""

    row: int
    allowed: list[int] | None = None  # In rising order. It takes the place of the range.
    mask: TokenMask | None = None  # Of the range, only these tokens are allowed. A row with a list has no mask.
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
