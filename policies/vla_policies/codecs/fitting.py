"""Each kind of codec, made for recorded episodes and a vocabulary of its own, so that they can be replayed."""

import os
from collections.abc import Sequence
from pathlib import Path

from vla_policies.codecs.bins import BinCodec
from vla_policies.codecs.fast import FastCodec, FastTokenizer
from vla_policies.codecs.grid import Grid
from vla_policies.codecs.integers import IntegerCodec
from vla_runtime.contracts import Floats
from vla_runtime.errors import InputError

MOST_FITTED_CHUNKS = 20_000


def bins(low: Floats, high: Floats, chunk_steps: int) -> BinCodec:
    return BinCodec(low, high, 256, chunk_steps)


def integers(low: Floats, high: Floats, chunk_steps: int) -> IntegerCodec:
    """0 to 1000, and as in VLA-0 the model itself chooses each space."""
    return IntegerCodec(Grid(low, high, 1001), chunk_steps, digit_ids=range(10), space_id=10, end_id=11, strict=False)


def fast(
    low: Floats, high: Floats, chunk_steps: int, others: Sequence[Floats] = (), fast_tokenizer: str | None = None
) -> FastCodec:
    """The BPE is read from the folder `fast_tokenizer`, or else fitted on `others`, episodes that it will not spell."""
    offset, spread = (low + high) / 2, (high - low) / 2
    if fast_tokenizer is not None:
        tokenizer = FastTokenizer.load(Path(os.path.expanduser(fast_tokenizer)))
    elif chunks := [one[start : start + chunk_steps] for one in others for start in range(len(one) - chunk_steps + 1)]:
        some = chunks[:: len(chunks) // MOST_FITTED_CHUNKS + 1]
        tokenizer = FastTokenizer.fit((chunk - offset) / spread.clip(min=1e-9) for chunk in some)
    else:
        raise InputError("FAST needs a second episode to fit its BPE on. Give --fast-tokenizer, or other --codecs.")
    return FastCodec(tokenizer, offset, spread, chunk_steps, first_id=1, end_id=0)
