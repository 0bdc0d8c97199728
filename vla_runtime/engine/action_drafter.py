"""Drafts a chunk's tokens with no training, in action space."""

import numpy as np
from torch import Tensor

from vla_runtime.contracts import ActionCodec, Floats
from vla_runtime.decode.sequence import Sequence


class ActionDrafter:
    def __init__(self, codec: ActionCodec, shape: tuple[int, int], previous: Floats) -> None:
        self.codec, (self.steps, self.axes) = codec, shape
        self.plan = np.zeros(shape)
        self.plan[: len(previous)] = previous

    def propose(self, sequences: list[Sequence], depths: list[int]) -> list[list[int]]:
        return [[]]

    def observe(self, sequence: Sequence, shown: list[int], logits: Tensor) -> None:
        pass

    def release(self, sequence: Sequence) -> None:
        pass
