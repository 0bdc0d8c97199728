"""The keys of --policy-option, and the set-up that they make."""

from dataclasses import dataclass, fields, replace
from typing import Any

from vla_policies.denoising import checked_tolerance
from vla_policies.openpi.setups import ALOHA, SETUPS, Setup
from vla_policies.subtasks import SUBTASK_OPTIONS, SubtaskOptions
from vla_runtime.common import tables
from vla_runtime.common.compatibility import check_task
from vla_runtime.errors import InputError

MAX_COUNT = 1024
# Each of these replaces the set-up's value of the same name.
OVERRIDES = (
    "statistics",
    "default_prompt",
    "action_horizon",
    "max_token_len",
    "discrete_state_input",
    "relative_actions",
    "adapt_to_pi",
    "deltas",
)


@dataclass(frozen=True, kw_only=True)
class Options(SubtaskOptions):
    setup: str | None = None
    statistics: str | None = None
    tokenizer: str | None = None
    default_prompt: str | None = None
    cameras: str | None = None
    action_horizon: int | None = None
    max_token_len: int | None = None
    discrete_state_input: bool | None = None
    relative_actions: bool | None = None
    adapt_to_pi: bool | None = None
    deltas: bool | None = None
    denoising_steps: int = 10
    tolerance: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        checked_tolerance(self.tolerance)
        for key in ("action_horizon", "max_token_len", "denoising_steps"):
            if (value := getattr(self, key)) is not None and not 1 <= value <= MAX_COUNT:
                raise InputError(f"{key} must be from 1 to {MAX_COUNT}, not {value}.")
        for key in ("statistics", "tokenizer", "default_prompt"):
            if (value := getattr(self, key)) is not None and not value.strip():
                raise InputError(f"{key} is empty. Give it a value, or leave it out.")
        if self.default_prompt is not None:
            check_task(self.default_prompt)


def options_of(setup: Setup) -> tuple[str, ...]:
    """The options that a checkpoint with this set-up takes."""
    refused = set() if setup.is_pi05 else {"discrete_state_input", *SUBTASK_OPTIONS}
    if setup.platform.name != ALOHA.name:
        refused.add("adapt_to_pi")
    return tuple(field.name for field in fields(Options) if field.name not in refused)


def chosen_setup(options: Options) -> Setup:
    names = ", ".join(SETUPS)
    if options.setup is None:
        raise InputError(
            "openpi's folders do not say which robot and transforms they were trained for. Name the configuration, "
            f"as you would to openpi's --policy.config: --policy-option setup=NAME, with one of {names}."
        )
    if options.setup not in SETUPS:
        raise InputError(
            f"There is no setup {options.setup!r}. Choose one of {names}. For a configuration of your own, name the "
            "one that it was copied from, and give what differs as options. openpi's pi0-FAST cannot be served."
        )
    changes: dict[str, Any] = {key: value for key in OVERRIDES if (value := getattr(options, key)) is not None}
    setup = replace(SETUPS[options.setup], **changes)
    if setup.adapt_to_pi and setup.platform.name != ALOHA.name:
        raise InputError(f"adapt_to_pi is for ALOHA, and {options.setup} is for {setup.platform.name}.")
    if setup.discrete_state_input and not setup.is_pi05:
        raise InputError(f"discrete_state_input is for pi0.5, and {options.setup} is for pi0.")
    if options.cameras is None:
        return setup
    wanted = [name.strip() for name in options.cameras.split(",")]
    tables.check_keys(wanted, setup.platform.cameras, of=" in cameras")
    return replace(setup, cameras=tuple(name for name in setup.platform.cameras if name in wanted))
