"""The words around pi0.5's subtask, for either tokenizer, and what a checkpoint needs for it. It needs no torch."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from vla_policies.pi.layout import EMBEDDINGS
from vla_policies.subtasks import LEAVE_OUT, PLACEHOLDER
from vla_runtime.contracts import Floats
from vla_runtime.errors import InputError

# These are the lower edges of the state's 256 bins. A value below them all is written as -1.
BIN_EDGES = np.arange(-128, 128) / 128
# PaliGemma has these for places, masks and FAST's actions. A head that was not trained for subtasks drifts to them.
RESERVED = re.compile(r"<(loc|seg|unused)\d+>")


class Vocabulary(Protocol):
    end_token: int | None

    def encode(self, text: str) -> list[int]:
        """With the token that begins a text."""

    def decode(self, tokens: list[int]) -> str: ...

    def is_special(self, token: int) -> bool:
        """Whether it is a mark, or no token at all."""

    def piece(self, token: int) -> str: ...

    def token(self, piece: str) -> int | None: ...


def cleaned(task: str) -> str:
    return task.strip().replace("_", " ").replace("\n", " ")


def state_bins(state: Floats) -> str:
    """`state` is normalised."""
    return " ".join(str(count - 1) for count in np.searchsorted(BIN_EDGES, state, side="right"))


def action_prompt(task: str, state: Floats) -> str:
    return f"Task: {cleaned(task)}, State: {state_bins(state)};\nAction: "


def check_head(shapes: Mapping[str, tuple[int, ...]], folder: Path) -> None:
    """LeRobot trains the embedding apart from the head, so a table that is there alone cannot stand in for it."""
    table, head = EMBEDDINGS
    if head not in shapes:
        raise InputError(
            f"{folder} cannot write a subtask: its weights hold no language head ({head}). If the head was tied to "
            f"the embedding, save a copy of that under this name. Or leave out --policy-option subtask."
        )
    if shapes[head] != shapes.get(table, shapes[head]):
        raise InputError(
            f"{folder} cannot write a subtask: its language head has shape {list(shapes[head])}, and its embedding "
            f"{list(shapes[table])}. {LEAVE_OUT}"
        )


class SubtaskPrompts:
    def __init__(self, template: str, vocabulary: Vocabulary, most_tokens: int, state_size: int) -> None:
        if vocabulary.end_token is None:
            raise InputError(f"The policy's tokenizer has no token that ends a text, so no subtask would. {LEAVE_OUT}")
        self.reads_state = "{state}" in template
        self.stop_tokens = frozenset(own for own in (vocabulary.end_token, vocabulary.token("\n")) if own is not None)
        self._template = template
        self._vocabulary = vocabulary
        self._most_tokens = most_tokens
        self._longest_state = np.ones(state_size)  # Each digit is a token, so the highest bins are the longest.
        if len(self.tokens("", self._longest_state)) >= most_tokens:
            raise InputError(
                f"subtask_prompt leaves no room for a task in the {most_tokens} tokens that the policy reads."
            )

    def tokens(self, task: str, state: Floats | None) -> list[int]:
        """All names are replaced at once, so braces in a task stay text."""
        values = {"task": cleaned(task), "state": "" if state is None else state_bins(state)}
        if "{task}." in self._template:
            values["task"] = values["task"].removesuffix(".")
        return self._vocabulary.encode(PLACEHOLDER.sub(lambda found: values[found[1]], self._template))

    def check_task(self, task: str) -> None:
        if (count := len(self.tokens(task, self._longest_state))) > self._most_tokens:
            raise InputError(
                f"The task makes a prompt of {count} tokens, and the policy reads {self._most_tokens}. Shorten it."
            )

    def text(self, tokens: list[int]) -> str:
        """Leaving out a token that is no word could turn noise into an instruction."""
        for token in tokens:
            if self._vocabulary.is_special(token) or RESERVED.fullmatch(self._vocabulary.piece(token)):
                raise ValueError(f"it holds the token {self._vocabulary.piece(token)!r}, which is no word")
        return self._vocabulary.decode(tokens)
