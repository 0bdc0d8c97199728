"""Turns a growing list of tokens into pieces of text."""

from typing import Any


class Detokenizer:
    """Holds back a character that is split across tokens until it is whole."""

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        # A token's spelling can depend on the ones before it (a leading space), so some are always decoded again.
        self._context = prompt[-4:]
        self._taken = 0

    def advance(self, output: list[int], final: bool) -> str:
        fresh = output[self._taken :]
        before, after = self._decode(self._context), self._decode(self._context + fresh)
        if len(after) <= len(before) or (after.endswith("\ufffd") and not final):
            return ""
        self._context, self._taken = fresh, len(output)
        return after[len(before) :]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
