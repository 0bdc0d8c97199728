"""Chooses the drafter for a codec. None of them is trained."""

import numpy as np

from vla_runtime.contracts import ActionCodec, Floats
from vla_runtime.decode.lookup import LookupDrafter
from vla_runtime.decode.sequence import Drafter
from vla_runtime.engine.spectrum_drafter import Spectrum, SpectrumDrafter
from vla_runtime.engine.value_drafter import PACE_STEPS, BinDrafter, Course, DigitDrafter, Spelling

FAR = 1e6  # beyond any axis's range


def drafter_for(codec: ActionCodec, previous: Floats, played: Floats | None = None) -> Drafter:
    """The drafter for one chunk. Both arrays are [steps, axes], and may have no steps.

    `previous` is what the last chunk planned from this one's first tick on, and `played` ends just before that tick.
    """
    axes = previous.shape[1]
    played = previous[:0] if played is None else played[-PACE_STEPS:]
    if isinstance(codec, Spectrum):
        return SpectrumDrafter(codec, previous, played)
    if not getattr(codec, "streams", True):
        return LookupDrafter()
    spelling = codec if isinstance(codec, Spelling) else None

    def levels(actions: Floats) -> list[int]:
        tokens = codec.encode(actions) if len(actions) else []
        return tokens if spelling is None else spelling.read(tokens)[0]

    bottom, top, rest = (levels(np.full((1, axes), value)) for value in (-FAR, FAR, 0.0))
    if not len(bottom) == len(top) == len(rest) == axes:
        return LookupDrafter()
    bounds = [(min(pair), max(pair)) for pair in zip(bottom, top, strict=True)]
    course = Course(bounds, rest, levels(played), levels(previous))
    return BinDrafter(course) if spelling is None else DigitDrafter(course, spelling)
