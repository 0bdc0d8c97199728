"""What a caller may ask of one generation."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vla_runtime.config import resolve_depth
from vla_runtime.errors import DecodeError
from vla_runtime.models.sampling import Sampling
from vla_runtime.text.structured.shape import Shape, ShapeKeywords, read_shape

MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
MAX_TOP_LOGPROBS = 20


class Keywords(ShapeKeywords, total=False):
    """`Settings` and the answer's shape, as keyword arguments."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    stop: str | Sequence[str]
    logprobs: int | None
    speculation: str | int


@dataclass(frozen=True, kw_only=True)
class Settings:
    max_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None  # None: a random one
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: str | Sequence[str] = ()
    logprobs: int | None = None  # how many alternatives come with each token's own; None: no log-probabilities
    speculation: str | int = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.max_tokens, int) or self.max_tokens < 1:
            raise DecodeError(f"max_tokens must be at least 1, and a whole number, not {self.max_tokens}.")
        stops = self.stops
        if len(stops) > MAX_STOPS or not all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_CHARACTERS for s in stops):
            raise DecodeError(f"stop must be at most {MAX_STOPS} strings, of 1 to {MAX_STOP_CHARACTERS} characters.")
        if (top := self.logprobs) is not None and (type(top) is not int or not 0 <= top <= MAX_TOP_LOGPROBS):
            raise DecodeError(f"logprobs must be a count of alternatives from 0 to {MAX_TOP_LOGPROBS}, not {top}.")
        resolve_depth(self.speculation)
        self.sampling()

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            seed=secrets.randbelow(2**31) if self.seed is None else self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
        )


def read_keywords(keywords: Mapping[str, Any]) -> tuple[Settings, Shape | None]:
    of_shape = {name: value for name, value in keywords.items() if name in ShapeKeywords.__annotations__}
    settings = Settings(**{name: value for name, value in keywords.items() if name not in of_shape})
    if (shape := read_shape(**of_shape)) is not None:
        shape.check_stops(settings.stops)
    return settings, shape
