"""Reads the user's prompts."""

import json
from pathlib import Path
from typing import Any

from vla_runtime.common.encoding import read_text
from vla_runtime.errors import InputError

MAX_FILE_BYTES = 256 * 2**20
Chat = list[dict[str, str]]
FORMS = '"text", {"prompt": "text"} or {"messages": [{"role": "user", "content": "text"}]}'


def read_prompts(file: str | Path) -> list[Chat]:
    """A .jsonl file has a JSON value on each line, and any other file a prompt. Repeated prompts count once."""
    is_json = Path(file).suffix.lower() == ".jsonl"
    chats = {}
    for number, line in enumerate(read_text(file, MAX_FILE_BYTES).split("\n"), 1):
        if not line.strip():
            continue
        try:
            chat = _as_chat(json.loads(line) if is_json else line.strip())
        except (ValueError, LookupError, TypeError, RecursionError):
            raise InputError(f"Line {number} of {file} is not one of {FORMS}.") from None
        chats[json.dumps(chat)] = chat
    if len(chats) < 2:
        raise InputError(f"{file} must hold two prompts at least, since some are kept for the test.")
    return list(chats.values())


def _as_chat(value: Any) -> Chat:
    """The answer that a conversation may end with is dropped, since the head learns from the model's own."""
    if isinstance(value, dict) and "messages" in value:
        chat = [{"role": message["role"], "content": message["content"]} for message in value["messages"]]
    else:
        chat = [{"role": "user", "content": value["prompt"] if isinstance(value, dict) else value}]
    while chat[-1]["role"] == "assistant":
        chat.pop()
    if not all(isinstance(text, str) and text.strip() for message in chat for text in message.values()):
        raise ValueError
    return chat
