"""A reference checkpoint's `vla_policy.json`: what it expects, its statistics and its sizes."""

import json
import math
import re
import unicodedata
from dataclasses import asdict, dataclass
from pathlib import Path

from vla_policies.codecs.bins import BinCodec
from vla_runtime.contracts import PolicySpec
from vla_runtime.errors import InputError

CONFIG_FILE = "vla_policy.json"
FORMAT_VERSION = 1
MAX_TASK_WORDS = 32


def split_words(task: str) -> list[str]:
    """Letter case, spacing and punctuation carry no meaning here."""
    return re.findall(r"\w+", unicodedata.normalize("NFKC", task).casefold())


@dataclass(frozen=True, kw_only=True)
class ReferenceConfig:
    rate_hz: int
    camera: str
    image_shape: list[int]  # height, width
    action_names: list[str]
    action_low: list[float]
    action_high: list[float]
    state_names: list[str]
    state_mean: list[float]
    state_std: list[float]
    words: list[str]  # word i has id i + 1; 0 pads
    chunk_steps: int = 16
    bins: int = 256
    hidden: int = 128
    layers: int = 3
    heads: int = 4
    intermediate: int = 256

    def __post_init__(self) -> None:
        for name in ("rate_hz", "chunk_steps", "bins", "hidden", "layers", "heads", "intermediate"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise ValueError(f"{name} must be a whole number above 0")
        axes, states = len(self.action_names), len(self.state_names)
        counts = {"image_shape": 2, "action_low": axes, "action_high": axes, "state_mean": states, "state_std": states}
        for name, count in counts.items():
            values = getattr(self, name)
            if len(values) != count or not all(isinstance(v, int | float) and math.isfinite(v) for v in values):
                raise ValueError(f"{name} must hold {count} finite numbers")
        if not set(self.action_names) <= set(self.state_names):
            raise ValueError("each of action_names must be among state_names")

    @property
    def spec(self) -> PolicySpec:
        return PolicySpec(
            rate_hz=self.rate_hz,
            action_names=tuple(self.action_names),
            state_names=tuple(self.state_names),
            cameras={self.camera: (self.image_shape[0], self.image_shape[1])},
            chunk_steps=self.chunk_steps,
        )

    def codec(self) -> BinCodec:
        return BinCodec(self.action_low, self.action_high, self.bins, self.chunk_steps)

    def knows(self, task: str) -> bool:
        return set(split_words(task)) <= set(self.words)

    def word_ids(self, task: str) -> list[int]:
        """Padded to MAX_TASK_WORDS."""
        words = split_words(task)
        if not 0 < len(words) <= MAX_TASK_WORDS:
            raise InputError(f"The instruction has {len(words)} words; this policy takes 1 to {MAX_TASK_WORDS}.")
        if unknown := [word for word in dict.fromkeys(words) if word not in self.words]:
            raise InputError(
                f"This policy never learnt {', '.join(map(repr, unknown))}. It knows: {' '.join(self.words)}."
            )
        return [self.words.index(word) + 1 for word in words] + [0] * (MAX_TASK_WORDS - len(words))

    def save(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, "family": "reference", **asdict(self)}
        (folder / CONFIG_FILE).write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "ReferenceConfig":
        path = folder / CONFIG_FILE
        try:
            fields = dict(json.loads(path.read_bytes()))
            version = fields.pop("format_version", None)
            fields.pop("family", None)
            if version != FORMAT_VERSION:
                raise ValueError(f"its format_version is {version!r}, and this release reads {FORMAT_VERSION}")
            return cls(**fields)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"Cannot read {path}: {error}.") from error
