"""Keeps a task from passing for part of the prompt around it."""

from collections.abc import Mapping
from typing import Any

from vla_runtime.errors import InputError


def check_plain(task: str, added_tokens: Mapping[int, Any]) -> None:
    for token in added_tokens.values():
        if token.special and (token.content in task or token.content in task.lower()):
            raise InputError(f"The task holds {token.content}, one of the model's own markers. Leave that out.")
