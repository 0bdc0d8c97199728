"""Finds PaliGemma's tokenizer, and writes the task, and pi0.5's state, as openpi does."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from vla_policies.openpi.setups import Setup
from vla_policies.pi.subtask_prompts import action_prompt, cleaned
from vla_policies.reading import reading, small_files
from vla_runtime.contracts import Floats
from vla_runtime.errors import InputError

FILE_NAMES = ("paligemma_tokenizer.model", "tokenizer.model")
HUB_TOKENIZER = "google/paligemma-3b-pt-224"


class Prompts:
    def __init__(self, file: Path, setup: Setup) -> None:
        try:
            from sentencepiece import SentencePieceProcessor
        except ImportError:
            raise InputError("openpi's tokenizer needs a library that is missing: pip install sentencepiece") from None
        self.file = file
        self._setup = setup
        with reading(f"{file} as a SentencePiece model"):
            self._tokenizer = SentencePieceProcessor(model_proto=file.read_bytes())
            self.vocabulary: int = self._tokenizer.vocab_size()
            self._tokenizer.encode("", add_bos=True)
        self.pieces = SentencePieceVocabulary(self._tokenizer)

    def tokens(self, task: str, state: Floats) -> list[int]:
        """`state` is normalised, and not padded."""
        if not self._setup.discrete_state_input:
            return [*self._tokenizer.encode(cleaned(task), add_bos=True), *self._tokenizer.encode("\n")]
        return [*self._tokenizer.encode(action_prompt(task, state), add_bos=True)]

    def check_task(self, task: str) -> None:
        """openpi would cut a long prompt short, and with it the end of the task, or the state."""
        # Each digit is a token, so the highest bins make the longest prompt.
        count = len(self.tokens(task, np.ones(self._setup.platform.state_size)))
        if count > self._setup.max_token_len:
            raise InputError(
                f"The task makes a prompt of {count} tokens, and the policy reads {self._setup.max_token_len}. "
                "Shorten it, or raise --policy-option max_token_len."
            )


class SentencePieceVocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.end_token: int | None = tokenizer.eos_id() if tokenizer.eos_id() >= 0 else None
        self._tokenizer = tokenizer

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_bos=True))

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def is_special(self, token: int) -> bool:
        return bool(self._tokenizer.is_control(token) or self._tokenizer.is_unknown(token))

    def piece(self, token: int) -> str:
        return str(self._tokenizer.id_to_piece(token))

    def token(self, piece: str) -> int | None:
        token: int = self._tokenizer.piece_to_id(piece)
        return None if self.is_special(token) else token


def find_tokenizer(folder: Path, given: str | None) -> Path:
    """Without the option, it is looked for in the checkpoint, in openpi's cache, and on Hugging Face."""
    if given is None:
        cache = Path(os.path.expanduser(os.environ.get("OPENPI_DATA_HOME", "~/.cache/openpi"))) / "big_vision"
        if file := _file_in(folder) or _file_in(cache):
            return file
    elif os.path.isfile(path := os.path.expanduser(given)):  # noqa: PTH113 (Path.is_file may raise)
        return Path(path)
    source = given or HUB_TOKENIZER
    if file := _file_in(small_files(source, "tokenizer")):
        return file
    raise InputError(f"The tokenizer {source} has no {' or '.join(FILE_NAMES)}. Name PaliGemma's SentencePiece file.")


def _file_in(folder: Path) -> Path | None:
    return next(filter(os.path.isfile, (folder / name for name in FILE_NAMES)), None)
