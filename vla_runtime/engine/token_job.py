"""A chunk that a token runner writes token by token."""

from collections.abc import Collection

from vla_runtime.contracts import ActionChunk, ChunkRequest, Floats, PolicySpec, Prompt, TokenPolicy
from vla_runtime.engine.jobs import Job
from vla_runtime.models.sampling import Sampling
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.drafters.actions import ActionDrafters
from vla_runtime.speculation.sequence import GREEDY, Drafter, Sequence


class TokenJob(Job):
    def __init__(
        self,
        policy: TokenPolicy,
        spec: PolicySpec,
        request: ChunkRequest,
        last: Job | None,
        runner: TokenRunner,
        drafters: ActionDrafters | None,
        depth: int | None,
    ) -> None:
        super().__init__(policy, spec, request)
        self._policy = policy
        self._runner = runner
        self._drafters = drafters
        self._depth = depth
        self._sequence: Sequence | None = None
        self._origin: Floats | None = None  # What the codec's actions are measured from.
        self._decoded_tokens = 0
        self._last_actions = self.actions
        self._ticks_since_last = 0
        if last is not None and last.request.episode == request.episode and last.request.tick <= request.tick:
            self._last_actions = last.actions
            self._ticks_since_last = request.tick - last.request.tick

    def weigh(self, weight: float) -> None:
        self.weight = weight
        if self._sequence is not None:
            self._sequence.weight = weight

    def has_news(self, now_ns: int) -> bool:
        sequence = self._sequence
        if sequence is None:
            return self._error is not None
        if sequence.finish_reason is not None:
            return True
        return now_ns >= self._next_due_ns and len(sequence.output) > self._decoded_tokens

    def cancel(self) -> None:
        if self._sequence is not None:
            self._runner.cancel(self._sequence)

    def _begin(self) -> None:
        codec = self._policy.codec
        given = self._policy.prompt(self.request.observation)
        prompt = given if isinstance(given, Prompt) else Prompt(rows=given)
        self._origin = prompt.origin
        sampling = GREEDY
        if prompt.repetition_penalty != 1:
            sampling = Sampling(repetition_penalty=prompt.repetition_penalty, said_before=set(prompt.token_ids))
        sequence = Sequence(
            prompt=prompt.rows,
            two_way=prompt.two_way,
            positions=prompt.positions,
            output=codec.encode(self._relative(self.request.prefix)) if getattr(codec, "streams", True) else [],
            max_tokens=self._runner.context_tokens,  # It is the grammar that ends a chunk.
            sampling=sampling,
            grammar=codec.allowed if prompt.constrained else self._anything_until_the_end,
            drafter=self._drafter(),
            depth=self._depth,
            weight=self.weight,
        )
        self._decoded_tokens = len(sequence.output)
        self._runner.add(sequence)
        self._sequence = sequence

    def _anything_until_the_end(self, output: list[int]) -> Collection[int]:
        try:
            return range(self._runner.model.vocabulary) if self._policy.codec.allowed(output) else ()
        except ValueError:  # This may be only a draft. If it is the output, decoding it says what is wrong.
            return ()

    def _drafter(self) -> Drafter | None:
        if self._drafters is None:
            return None
        last = self._relative(self._last_actions)
        ticks = self._ticks_since_last
        return self._drafters.for_chunk(last[ticks:], last[:ticks] if ticks <= len(last) else None)

    def _relative(self, actions: Floats) -> Floats:
        return actions if self._origin is None else actions - self._origin

    def _new_steps(self, now_ns: int) -> ActionChunk | None:
        sequence = self._sequence
        assert sequence is not None
        if sequence.finish_reason == "error":
            raise ValueError(sequence.error)
        self._decoded_tokens = len(sequence.output)
        steps = self._policy.codec.decode(sequence.output)
        if steps.shape[1:] != self.shape[1:]:  # Adding the origin would spread one column over all axes.
            raise ValueError(f"the policy's chunk has shape {steps.shape}, not {self.shape}")
        self.actions = steps.astype(float) if self._origin is None else steps + self._origin
        if sequence.finish_reason is None:
            return self._unsent_steps(now_ns, final=False)
        return self._unsent_steps(
            now_ns,
            final=True,
            tokens=sequence.chosen_tokens,
            grammar_tokens=sequence.grammar_tokens,
            passes=sequence.passes,
        )
