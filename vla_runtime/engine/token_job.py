"""A chunk that the decoding core writes token by token."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from vla_runtime.contracts import ActionChunk, ChunkRequest, Floats, PolicySpec, Prompt, TokenPolicy
from vla_runtime.decode.decoder import Decoder
from vla_runtime.decode.sampling import Sampling
from vla_runtime.decode.sequence import Drafter, Sequence
from vla_runtime.engine.action_drafter import drafter_for
from vla_runtime.engine.jobs import Job


class TokenJob(Job):
    def __init__(
        self,
        policy: TokenPolicy,
        spec: PolicySpec,
        request: ChunkRequest,
        decoder: Decoder,
        depth: int | None,
        last: Job | None,
    ) -> None:
        super().__init__(policy, spec, request)
        self._policy, self._decoder, self._depth = policy, decoder, depth
        self._sequence: Sequence | None = None
        self._origin: Floats = np.zeros(self.shape[1])
        self._last_actions, self._ticks_since = self.actions, 0  # the last chunk, and how long ago it began
        if last is not None and last.request.episode == request.episode and last.request.tick <= request.tick:
            self._last_actions, self._ticks_since = last.actions, request.tick - last.request.tick

    def weigh(self, weight: float) -> None:
        if self._sequence is not None:
            self._sequence.weight = weight

    def cancel(self) -> None:
        if self._sequence is not None:
            self._decoder.cancel(self._sequence)

    def _begin(self) -> None:
        codec, given = self._policy.codec, self._policy.prompt(self.request.observation)
        prompt = given if isinstance(given, Prompt) else Prompt(rows=given)
        if prompt.origin is not None:
            self._origin = prompt.origin
        sequence = Sequence(
            prompt=prompt.rows,
            two_way=prompt.two_way,
            positions=prompt.positions,
            output=codec.encode(self.request.prefix - self._origin) if getattr(codec, "streams", True) else [],
            max_tokens=self._decoder.context_tokens,  # the grammar ends a chunk
            sampling=Sampling(repetition_penalty=prompt.repetition_penalty, said_before=set(prompt.token_ids)),
            grammar=codec.allowed if prompt.constrained else self._anything_until_the_end,
            drafter=None if self._depth == 0 else self._drafter(),
            depth=self._depth,
        )
        self._decoder.add(sequence)
        self._sequence = sequence

    def _anything_until_the_end(self, output: list[int]) -> Collection[int]:
        try:
            return range(self._decoder.runner.vocabulary) if self._policy.codec.allowed(output) else ()
        except ValueError:  # this may be only a draft. If it is the output, decoding it says what is wrong
            return ()

    def _running(self) -> bool:
        return self._sequence is not None and self._sequence.finish_reason is None

    def _drafter(self) -> Drafter:
        last, ticks = self._last_actions - self._origin, self._ticks_since
        return drafter_for(self._policy.codec, last[ticks:], last[:ticks] if ticks <= len(last) else None)

    def _new_steps(self) -> ActionChunk | None:
        sequence = self._sequence
        assert sequence is not None
        if sequence.finish_reason == "error":
            raise ValueError(sequence.error)
        steps = self._policy.codec.decode(sequence.output)
        if steps.shape[1:] != self.shape[1:]:  # adding the origin would spread one column over all axes
            raise ValueError(f"the policy's chunk has shape {steps.shape}, not {self.shape}")
        self.actions = steps + self._origin
        piece = self._piece(final=sequence.finish_reason is not None)
        if piece is None or not piece.final:
            return piece
        return replace(
            piece, tokens=sequence.chosen_tokens, grammar_tokens=sequence.grammar_tokens, passes=sequence.passes
        )
