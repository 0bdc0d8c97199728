"""What a user may say about a LeRobot checkpoint, with `--policy-option KEY=VALUE`."""

from dataclasses import dataclass
from typing import Literal

from vla_policies.subtasks import SubtaskOptions


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The options of every family that is saved in LeRobot's format."""

    rate_hz: int | None = None
    replan_steps: int | None = None
    dataset: str | None = None  # the training data's folder, for its rate and its joints' names
    check_names: bool = True  # off: joints are matched by their order alone
    cameras: str | None = None  # with commas: those to read, where the policy can do without the others
    statistics: str | None = None  # one of several sets, or a dataset whose statistics replace the saved ones
    backbone: str | None = None  # a folder or Hugging Face id, in place of the saved one
    tokenizer: str | None = None  # likewise
    trust_remote_code: bool = False
    as_lerobot_04: bool | None = None  # whether its inputs are made as in that release; by default its files decide


@dataclass(frozen=True, kw_only=True)
class Options(Reading, SubtaskOptions):
    seed: int = 0
    denoising_steps: int | None = None
    tolerance: float | None = None  # how far a drafted denoising step may be off, in normalised units
    temporal_ensemble: float | bool | None = None  # ACT's coefficient; true is the paper's
    rtc: bool | Literal["guided"] | None = None  # on for flow policies; "guided" even if trained with prefixes
    rtc_horizon: int | None = None
