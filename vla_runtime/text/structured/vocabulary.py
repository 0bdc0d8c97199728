"""A tokenizer as llguidance needs it."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper

from vla_runtime.text.detokenizer import TokenBytes

SPECIAL = b"\xff"  # llguidance takes a token that starts with this byte to be no text.
CACHED_TEXTS = 1024
# The tokens that match one of these are let in together where they all fit, which is far quicker than one by one.
IN_A_STRING = r'[^"\\\x00-\x1F\x7F]'
SLICES = ["[a-z ]{1,10}", *(f"{IN_A_STRING}{{1,{most}}}" for most in (4, 7, 10, 14, 30)), f"{IN_A_STRING}+"]


def guidance_tokenizer(tokenizer: Any, stop_tokens: Collection[int], size: int) -> LLTokenizer:
    """It holds the GIL for up to a second or two. `size` is the width of the model's logits."""
    wrapper = TokenizerWrapper(_Spelling(tokenizer, stop_tokens, size))
    return LLTokenizer(wrapper, eos_token=sorted(stop_tokens), slices=SLICES)


class _Spelling:
    """Tokens are spelt as the detokenizer will spell them, so one that it drops, or that ends the answer, is no text.

    llguidance's own reader of tokenizers would fail on a schema that holds the spelling of a special token.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Any, stop_tokens: Collection[int], size: int) -> None:
        special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        special.update(tokenizer.all_special_ids, stop_tokens, range(len(tokenizer), size))
        token_bytes = TokenBytes(tokenizer)
        self.eos_token_id = min(stop_tokens)
        self.tokens = [
            (token not in special and token_bytes(token)) or SPECIAL + b"<%d>" % token for token in range(size)
        ]
        self._ids = {spelling: token for token, spelling in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        self._cached = lru_cache(CACHED_TEXTS)(self._encode)

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for text that the grammar fixes: the tokenizer's own, unless those spell something else."""
        return self._cached(text)

    def _encode(self, text: bytes) -> list[int]:
        # Some tokenizers put a space before a text. A line break that goes first takes it, and is then dropped.
        for lead in ("", "\n") if self._backend is not None else ():
            ids = self._backend.encode(lead + text.decode(), add_special_tokens=False).ids
            spelt = [self.tokens[token] if token < len(self.tokens) else SPECIAL for token in ids]
            for first in range(1, 3) if lead else (0,):
                if b"".join(spelt[first:]) == text:
                    return list(ids[first:])
        return self._longest_first(text)

    def _longest_first(self, text: bytes) -> list[int]:
        ids = []
        while size := next((n for n in range(min(len(text), self._longest), 0, -1) if text[:n] in self._ids), 0):
            ids.append(self._ids[text[:size]])
            text = text[size:]
        return ids
