"""Chooses the drafter for a codec. None of them is trained."""

from functools import cached_property

import numpy as np

from vla_runtime.contracts import ActionCodec, Floats
from vla_runtime.speculation.drafters.lookup import LookupDrafter
from vla_runtime.speculation.drafters.spectrum import Spectrum, SpectrumDrafter
from vla_runtime.speculation.drafters.values import PACE_STEPS, BinDrafter, Course, DigitDrafter, Spelling
from vla_runtime.speculation.sequence import Drafter

FAR = 1e6  # This is beyond any axis's range.


class ActionDrafters:
    """Makes a drafter for each chunk. What it finds out about the codec, it finds out once."""

    def __init__(self, codec: ActionCodec, axes: int) -> None:
        self._codec = codec
        self._axes = axes
        self._spectrum = codec if isinstance(codec, Spectrum) else None
        self._spelling = codec if isinstance(codec, Spelling) else None

    def for_chunk(self, previous: Floats, played: Floats | None = None) -> Drafter:
        """Both arrays are [steps, axes], and may have no steps.

        `previous` is what the last chunk planned from this one's first tick on. `played` ends just before that tick.
        """
        played = previous[:0] if played is None else played[-PACE_STEPS:]
        if self._spectrum is not None:
            return SpectrumDrafter(self._spectrum, previous, played)
        if self._bounds_and_rest is None:
            return LookupDrafter()
        course = Course(*self._bounds_and_rest, self._levels(played), self._levels(previous))
        return BinDrafter(course) if self._spelling is None else DigitDrafter(course, self._spelling)

    @cached_property
    def _bounds_and_rest(self) -> tuple[list[tuple[int, int]], list[int]] | None:
        """Each axis's lowest and highest level, and its level for zero. None if the codec has no level for each."""
        if not getattr(self._codec, "streams", True):
            return None
        try:
            bottom, top, rest = (self._levels(np.full((1, self._axes), value)) for value in (-FAR, FAR, 0.0))
        except Exception:  # A user's codec may refuse values beyond its range, with any error.
            return None
        if not len(bottom) == len(top) == len(rest) == self._axes:
            return None
        return [(min(pair), max(pair)) for pair in zip(bottom, top, strict=True)], rest

    def _levels(self, actions: Floats) -> list[int]:
        tokens = self._codec.encode(actions) if len(actions) else []
        return tokens if self._spelling is None else self._spelling.read(tokens)[0]
