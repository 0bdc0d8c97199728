"""The options with which a policy writes its subtask as text, and acts on that. It needs no torch."""

import re
from dataclasses import dataclass, fields
from typing import Literal

from vla_runtime.common.encoding import is_utf8
from vla_runtime.errors import InputError

# Physical Intelligence has published no format. This is the one that openpi's users have had text from.
DEFAULT_PROMPT = "Task: {task}. Subtask: "
PLACEHOLDER = re.compile(r"\{(\w*)\}")
DEFAULT_EVERY_S = 1.0
MAX_EVERY_S = 600
MAX_PROMPT_CHARACTERS = 400
LEAVE_OUT = "Leave out --policy-option subtask."


@dataclass(frozen=True, kw_only=True)
class SubtaskOptions:
    subtask: bool | Literal["wait"] = False  # With "wait", a chunk waits for each text that is due.
    subtask_every_s: float | None = None
    subtask_prompt: str | None = None  # pi0.5's. It holds {task}, and may hold {state}.


SUBTASK_OPTIONS = tuple(field.name for field in fields(SubtaskOptions))


@dataclass(frozen=True, kw_only=True)
class SubtaskSettings:
    waits: bool
    every_s: float
    prompt: str

    def __str__(self) -> str:
        pace = f"every {self.every_s:g} s" if self.every_s else "from each chunk's observation"
        return f"written {pace}, {'while its chunk waits' if self.waits else 'between chunks'}"


def subtask_settings(options: SubtaskOptions) -> SubtaskSettings | None:
    """None if the option is off."""
    every_s = options.subtask_every_s
    if not options.subtask:
        if every_s is not None or options.subtask_prompt is not None:
            raise InputError("subtask_every_s and subtask_prompt do nothing without --policy-option subtask=true.")
        return None
    if every_s is not None and not 0 <= every_s <= MAX_EVERY_S:
        raise InputError(f"subtask_every_s must be from 0 to {MAX_EVERY_S}, not {every_s}.")
    return SubtaskSettings(
        waits=options.subtask == "wait",
        every_s=DEFAULT_EVERY_S if every_s is None else every_s,
        prompt=DEFAULT_PROMPT if options.subtask_prompt is None else _checked_prompt(options.subtask_prompt),
    )


def _checked_prompt(prompt: str) -> str:
    """A line end is awkward to type in a shell, so a backslash and an n stand for one."""
    names = set(PLACEHOLDER.findall(prompt))
    if "task" not in names or not names <= {"task", "state"}:
        raise InputError(
            f"subtask_prompt must hold {{task}}, and may hold {{state}} and no other name, as in {DEFAULT_PROMPT!r}."
        )
    if len(prompt) > MAX_PROMPT_CHARACTERS or not is_utf8(prompt):
        raise InputError(f"subtask_prompt must be valid UTF-8 of at most {MAX_PROMPT_CHARACTERS} characters.")
    return prompt.replace("\\n", "\n")
