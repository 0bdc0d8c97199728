"""A reference checkpoint's `vla_policy.json`: what it expects, its statistics and its sizes."""

import json
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from vla_policies.codecs.bins import BinCodec
from vla_runtime.common import tables
from vla_runtime.common.checkpoints import MANIFEST, read_json
from vla_runtime.contracts import Floats, PolicySpec
from vla_runtime.errors import InputError

if TYPE_CHECKING:
    from vla_policies.codecs.fast import FastCodec

FORMAT_VERSION = 2
FAST_FORMAT_VERSION = 3  # Only a checkpoint that writes FAST codes has it, so older releases still read the others.
SHORTEST_SIDE = 8  # of an image, as the network sees it
WORDS_LISTED = 60
Config = TypeVar("Config")
Fields = dict[str, Any]


def split_words(task: str) -> list[str]:
    """Letter case, spacing and punctuation carry no meaning here."""
    return re.findall(r"\w+", unicodedata.normalize("NFKC", task).casefold())


@dataclass(frozen=True, kw_only=True)
class ReferenceConfig:
    format_version: ClassVar[int] = FORMAT_VERSION

    rate_hz: int
    cameras: dict[str, list[int]]  # name -> height, width
    longest_side: int  # a larger image is shrunk to this
    keypoints: int  # found in each camera's image
    keypoint_mean: list[float]  # x and y of each, camera after camera
    keypoint_std: list[float]
    action_names: list[str]  # "" where the training data gave none
    action_low: list[float]
    action_high: list[float]
    state_names: list[str]
    state_mean: list[float]
    state_std: list[float]
    pose_columns: list[int | None]  # for each axis, the state value that measures it
    words: list[str]  # word i has id i + 1; 0 pads. A whole sentence is here if another has the same words
    task_words: int = 32  # the longest instruction
    chunk_steps: int = 16
    bins: int = 256
    hidden: int = 128
    layers: int = 3
    heads: int = 4
    intermediate: int = 256

    def __post_init__(self) -> None:
        sizes = ("rate_hz", "longest_side", "keypoints", "task_words", "chunk_steps", "bins")
        for name in (*sizes, "hidden", "layers", "heads", "intermediate"):
            if not _is_size(getattr(self, name)):
                raise ValueError(f"{name} must be a whole number above 0")
        if not all(len(shape) == 2 and all(map(_is_size, shape)) for shape in self.cameras.values()):
            raise ValueError("cameras must give each camera's height and width")
        axes, states = len(self.action_names), len(self.state_names)
        counts = {"action_low": axes, "action_high": axes, "state_mean": states, "state_std": states}
        counts |= dict.fromkeys(("keypoint_mean", "keypoint_std"), 2 * self.keypoints * len(self.cameras))
        for name, count in counts.items():
            values = getattr(self, name)
            if len(values) != count or not np.isfinite(values).all():
                raise ValueError(f"{name} must hold {count} finite numbers")
        if len(self.pose_columns) != axes or not all(
            column is None or 0 <= column < states for column in self.pose_columns
        ):
            raise ValueError(f"pose_columns must hold, for each of {axes} axes, a place in the state or null")
        self.codec()  # which checks the ranges

    @property
    def spec(self) -> PolicySpec:
        return PolicySpec(
            rate_hz=self.rate_hz,
            action_names=tuple(self.action_names),
            state_names=tuple(self.state_names),
            cameras={name: (height, width) for name, (height, width) in self.cameras.items()},
            chunk_steps=self.chunk_steps,
        )

    def codec(self) -> BinCodec:
        return BinCodec(self.action_low, self.action_high, self.bins, self.chunk_steps)

    @property
    def token_count(self) -> int:
        """The size of the decoder's vocabulary."""
        return len(self.action_names) * self.bins

    @property
    def most_chunk_tokens(self) -> int:
        return len(self.action_names) * self.chunk_steps

    def view_shape(self, camera: str) -> tuple[int, int]:
        """The size at which the network sees this camera's image."""
        scale = min(self.longest_side / max(self.cameras[camera]), 1)
        height, width = (max(round(side * scale), SHORTEST_SIDE) for side in self.cameras[camera])
        return height, width

    def pose(self, states: Floats) -> Floats:
        """[..., states] -> the measured value of each axis, [..., axes]; 0 where there is none."""
        pose = np.zeros((*states.shape[:-1], len(self.pose_columns)))
        for axis, column in enumerate(self.pose_columns):
            if column is not None:
                pose[..., axis] = states[..., column]
        return pose

    def knows(self, task: str) -> bool:
        return set(split_words(task)) <= set(self.words)

    def check_task(self, task: str) -> None:
        """A policy that was trained with no instructions reads none, so any will do."""
        if not self.words:
            return
        words = split_words(task)
        if not 0 < len(words) <= self.task_words:
            raise InputError(f"The instruction has {len(words)} words; this policy takes 1 to {self.task_words}.")
        if unknown := [word for word in dict.fromkeys(words) if word not in self.words]:
            raise InputError(f"This policy never learnt {', '.join(map(repr, unknown))}. It knows: {self.vocabulary}.")
        twins = [entry for entry in self.words if " " in entry and set(entry.split()) == set(words)]
        if twins and len(words) > 1 and " ".join(words) not in twins:
            raise InputError(f"These words can mean different things. Say one of: {'; '.join(twins)}.")

    @property
    def vocabulary(self) -> str:
        words = [word for word in self.words if " " not in word]
        return " ".join(words[:WORDS_LISTED]) + (f" ... ({len(words)} words)" if len(words) > WORDS_LISTED else "")

    def word_ids(self, task: str) -> list[int]:
        """Of the words that it knows, padded to one length."""
        words = split_words(task)
        known = [entry for entry in dict.fromkeys([*words, " ".join(words)]) if entry in self.words]
        return [self.words.index(entry) + 1 for entry in known] + [0] * (self.task_words + 1 - len(known))

    def save(self, folder: Path) -> None:
        fields = {"format_version": self.format_version, "family": "reference", **asdict(self)}
        (folder / MANIFEST).write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "ReferenceConfig":
        is_fast = read_json(folder / MANIFEST).get("format_version") == FAST_FORMAT_VERSION
        upgrades: dict[int, Callable[[Fields], Fields]] = {
            1: _from_version_1,
            FORMAT_VERSION: dict,
            FAST_FORMAT_VERSION: dict,
        }
        return read_manifest(FastConfig if is_fast else cls, folder, upgrades)


@dataclass(frozen=True, kw_only=True)
class FastConfig(ReferenceConfig):
    """It writes FAST codes. Its token ids are the bins, in which it reads the pose, an end token, then the codes."""

    format_version: ClassVar[int] = FAST_FORMAT_VERSION

    codes: int  # The size of the BPE's vocabulary.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not _is_size(self.codes):
            raise ValueError("codes must be a whole number above 0")

    @property
    def end_id(self) -> int:
        return super().token_count

    @property
    def token_count(self) -> int:
        return self.end_id + 1 + self.codes

    @property
    def most_chunk_tokens(self) -> int:
        """A code spells at least a byte, a coefficient has at most three, and the codec stops at one too many."""
        return 3 * super().most_chunk_tokens + 1

    def fast_codec(self, folder: Path) -> "FastCodec":
        """With the tokenizer that is saved in `folder`."""
        # Imported here, since a checkpoint is described without the tokenizers package.
        from vla_policies.codecs.fast import FastCodec, FastTokenizer

        tokenizer = FastTokenizer.load(folder)
        if (found := tokenizer.bpe.get_vocab_size()) != self.codes:
            raise InputError(f"The tokenizer in {folder} has {found} codes, not {self.codes}. Restore its files.")
        low = np.array(self.action_low)
        spread = (np.array(self.action_high) - low) / 2
        return FastCodec(
            tokenizer, low + spread, spread, self.chunk_steps, first_id=self.end_id + 1, end_id=self.end_id
        )


def read_manifest(kind: type[Config], folder: Path, upgrades: Mapping[int, Callable[[Fields], Fields]]) -> Config:
    """`upgrades` has, for each format_version that can be read, what turns its fields into those of `kind`."""
    path = folder / MANIFEST
    try:
        fields = dict(json.loads(path.read_bytes()))
        fields.pop("family", None)
        version = fields.pop("format_version", None)
        if version not in list(upgrades):
            *earlier, latest = map(str, upgrades)
            known = f"{', '.join(earlier)} and {latest}" if earlier else latest
            raise ValueError(f"its format_version is {version!r}, and this release reads {known}")
        return tables.build(kind, upgrades[version](fields), if_missing="Restore the file, or train again.")
    except InputError as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    except KeyError as error:
        raise InputError(f"Cannot read {path}: it has no {error}.") from error
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error


def _is_size(value: object) -> bool:
    return isinstance(value, int) and value > 0


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """It had one camera, one keypoint, and each axis among the state's names."""
    camera, shape = fields.pop("camera"), fields.pop("image_shape")
    if not set(fields["action_names"]) <= set(fields["state_names"]):
        raise ValueError("each of action_names must be among state_names")
    return fields | {
        "cameras": {camera: shape},
        "longest_side": max(shape),
        "keypoints": 1,
        "keypoint_mean": [0.0, 0.0],
        "keypoint_std": [1.0, 1.0],
        "pose_columns": [fields["state_names"].index(name) for name in fields["action_names"]],
    }
