"""A chunk that the decoding core writes token by token."""

from dataclasses import replace

from vla_runtime.contracts import ActionChunk, ChunkRequest, PolicySpec, TokenPolicy
from vla_runtime.decode.decoder import Decoder
from vla_runtime.decode.lookup import LookupDrafter
from vla_runtime.decode.sequence import Drafter, Sequence
from vla_runtime.engine.action_drafter import ActionDrafter, bin_bounds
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
        self._previous = self.actions  # what the last chunk planned for this one's ticks
        if last is not None and last.request.episode == request.episode and last.request.tick <= request.tick:
            self._previous = last.actions[request.tick - last.request.tick :]

    def weigh(self, weight: float) -> None:
        if self._sequence is not None:
            self._sequence.weight = weight

    def cancel(self) -> None:
        if self._sequence is not None:
            self._decoder.cancel(self._sequence)

    def _begin(self) -> None:
        codec = self._policy.codec
        sequence = Sequence(
            prompt=self._policy.prompt(self.request.observation),
            output=codec.encode(self.request.prefix),
            max_tokens=self._decoder.context_tokens,  # the grammar ends a chunk
            grammar=codec.allowed,
            drafter=None if self._depth == 0 else self._drafter(),
            depth=self._depth,
        )
        self._decoder.add(sequence)
        self._sequence = sequence

    def _running(self) -> bool:
        return self._sequence is not None and self._sequence.finish_reason is None

    def _drafter(self) -> Drafter:
        codec = self._policy.codec
        if (bounds := bin_bounds(codec, self.shape[1])) is not None:
            return ActionDrafter(bounds, codec.encode(self._previous))
        return LookupDrafter()

    def _new_steps(self) -> ActionChunk | None:
        sequence = self._sequence
        assert sequence is not None
        if sequence.finish_reason == "error":
            raise ValueError(sequence.error)
        self.actions = self._policy.codec.decode(sequence.output)
        piece = self._piece(final=sequence.finish_reason is not None)
        if piece is None or not piece.final:
            return piece
        return replace(
            piece, tokens=sequence.chosen_tokens, grammar_tokens=sequence.grammar_tokens, passes=sequence.passes
        )
