"""Drafts for codecs that spell a chunk's frequencies, such as FAST, by encoding the expected chunk."""

from collections import abc
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np

from vla_runtime.contracts import Floats
from vla_runtime.speculation.draft import Draft
from vla_runtime.speculation.sequence import Sequence

# How a chunk is taken to stray from the expected one, in units of one step's unplanned move.
MOVE_MEMORY = 0.8  # the correlation of one step's move with the next
PLANNED_MOVE = 0.3  # in a step that the previous chunk covers
UNKNOWN_START = 100.0
ROUNDING = 0.5
CATEGORIES = 8


@runtime_checkable
class Spectrum(Protocol):
    """Tokens spell coefficients: each axis's lowest frequency, then each one's next."""

    basis: Floats  # [frequencies, steps]

    def transform(self, actions: Floats) -> Floats:
        """[steps, axes] -> coefficients, [frequencies, axes]."""

    def known(self, tokens: abc.Sequence[int]) -> Floats:
        """The coefficients that `tokens` spell so far, in one row."""

    def finish(self, tokens: abc.Sequence[int], coefficients: Floats) -> list[int]:
        """The tokens after `tokens`, if the coefficients that they do not yet spell are these."""


class SpectrumDrafter:
    """Expects the rest of the previous chunk, then stillness, and encodes that again from wherever the output stands.

    A chunk strays smoothly, so its verified low frequencies say how the others have changed too: the draft is their
    mean under a Gaussian model, given those.
    """

    def __init__(self, spectrum: Spectrum, previous: Floats, played: Floats) -> None:
        """It works nothing out until it is first asked, since it rests through most chunks."""
        self._spectrum = spectrum
        self._steps = spectrum.basis.shape[1]
        self._previous = previous[: self._steps]
        self._held = (self._previous if len(self._previous) else played)[-1:]

    @cached_property
    def _expected(self) -> Floats:
        previous = self._previous
        if not len(self._held):
            return np.zeros((len(self._spectrum.basis), previous.shape[1]))
        stillness = self._held.repeat(self._steps - len(previous), axis=0)
        return self._spectrum.transform(np.concatenate([previous, stillness]))

    @cached_property
    def _factor(self) -> Floats:
        step = np.arange(self._steps)
        straying = np.tri(self._steps) * np.where(step < len(self._previous), PLANNED_MOVE, 1.0)  # [steps, moves]
        covariance = straying @ MOVE_MEMORY ** np.abs(step[:, None] - step) @ straying.T
        covariance += ROUNDING**2 * np.eye(self._steps) + (0 if len(self._held) else UNKNOWN_START**2)
        return np.linalg.cholesky(self._spectrum.basis @ covariance @ self._spectrum.basis.T)

    @cached_property
    def _whiten(self) -> Floats:
        return np.linalg.inv(self._factor)

    def propose(self, sequence: Sequence, depth: int) -> Draft:
        try:
            known = self._spectrum.known(sequence.output)[: self._expected.size]
        except ValueError:  # the chunk is spoilt, which decoding it will say
            return Draft("spectrum")
        errors, verified = np.zeros(self._expected.shape), np.zeros(self._expected.shape)
        errors.flat[: len(known)], verified.flat[: len(known)] = known - self._expected.flat[: len(known)], 1
        # Both matrices are lower triangular, so a verified frequency's surprise depends on no later one.
        coefficients = self._expected + self._factor @ (verified * (self._whiten @ errors))
        tokens = self._spectrum.finish(sequence.output, coefficients)[:depth]
        frequency = len(known) // self._expected.shape[1]  # the higher, the likelier to round to nothing
        return Draft("spectrum", tokens, [min(frequency, CATEGORIES - 1)] * len(tokens))

    def observe(self, sequence: Sequence, predicted: list[int]) -> None:
        """After a wrong code of another length, the target's predictions belong to other coefficients."""
