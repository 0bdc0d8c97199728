"""Turns tokens into text, one at a time."""

import re
from typing import Any

PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level vocabulary spells these bytes as themselves, and the others, in order, as the characters from 256 on.
BYTES_BY_CHARACTER = {chr(byte): byte for byte in PRINTABLE_BYTES} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(PRINTABLE_BYTES)))
}


class Detokenizer:
    """Holds back a character that is split across tokens until it is whole."""

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        # A token's spelling can depend on the ones before it (a leading space), so some are always decoded again.
        self._context = [token for token in prompt[-4:] if token >= 0]
        while self._decode(self._context).startswith("\ufffd"):  # half a character would spoil the bytes after it
            del self._context[0]
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        return self.flush(final=False)

    def flush(self, final: bool = True) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._held)
        if len(after) <= len(before) or (after.endswith("\ufffd") and not final):
            return ""
        self._context, self._held = self._held, []
        return after[len(before) :]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))


class TokenBytes:
    """A single token's own bytes, which may be part of a character."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._added = tokenizer, set(tokenizer.added_tokens_decoder)
        decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
        self._byte_level = decoder is not None and b"ByteLevel" in decoder.__getstate__()

    def __call__(self, token: int) -> bytes:
        spelling: str = self._tokenizer.convert_ids_to_tokens(token) or ""  # none, in a vocabulary's padding
        if token in self._added:
            return spelling.encode()
        if self._byte_level:
            return bytes(BYTES_BY_CHARACTER[character] for character in spelling)
        if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        return spelling.replace("\u2581", " ").encode()
