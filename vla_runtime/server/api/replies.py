"""Writes deltas as OpenAI's completions, whole or in chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from vla_runtime.server.api.schema import ChatRequest, CompletionRequest
from vla_runtime.text.job import Delta, TextJob, Token
from vla_runtime.text.structured.calls import Call, joined

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Reply(ABC):
    kind: str
    chunk_kind: str
    id_prefix: str

    def __init__(
        self, request: ChatRequest | CompletionRequest, jobs: list[TextJob], token_bytes: Callable[[int], bytes]
    ) -> None:
        self._request, self._jobs, self._token_bytes = request, jobs, token_bytes
        self._head = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": request.model}
        self._streams_usage = request.stream_options is not None and request.stream_options.include_usage

    def whole(self, deltas: list[list[Delta]]) -> Json:
        choices = []
        for index, own in enumerate(deltas):
            text = self._lead(index) + "".join(delta.text for delta in own)
            tokens = [token for delta in own for token in delta.tokens]
            calls = joined(piece for delta in own for piece in delta.calls)
            choices.append(self._choice(index, self._message(text, calls), tokens, own[-1].finish_reason))
        return self._head | {"object": self.kind, "choices": choices, "usage": self._usage()}

    @abstractmethod
    def opening(self) -> list[Json]:
        """The chunks before any text."""

    def chunk(self, index: int, delta: Delta) -> Json:
        return self._chunk([self._choice(index, self._piece(delta), delta.tokens, delta.finish_reason)])

    def closing(self) -> list[Json]:
        return [self._chunk([]) | {"usage": self._usage()}] if self._streams_usage else []

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._streams_usage else {}
        return self._head | {"object": self.chunk_kind, "choices": choices} | usage

    def _choice(self, index: int, content: Json, tokens: list[Token], finish_reason: str | None) -> Json:
        logprobs = None if self._request.alternatives is None else self._logprobs(index, tokens)
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [job.sequence for job in self._jobs[:: self._request.n]]
        prompt, completion = sum(s.prompt_length for s in firsts), sum(len(job.token_ids) for job in self._jobs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(sequence.reused_tokens for sequence in firsts)},
        }

    def _spelling(self, token: int) -> str:
        return self._token_bytes(token).decode(errors="backslashreplace")

    def _lead(self, index: int) -> str:
        return ""

    @abstractmethod
    def _message(self, text: str, calls: list[Call]) -> Json: ...

    @abstractmethod
    def _piece(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, tokens: list[Token]) -> Json: ...


class ChatReply(Reply):
    kind, chunk_kind, id_prefix = "chat.completion", "chat.completion.chunk", "chatcmpl-"

    def opening(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk([self._choice(index, role, [], None)]) for index in range(len(self._jobs))]

    def _message(self, text: str, calls: list[Call]) -> Json:
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if calls:
            message |= {"content": text or None, "tool_calls": [call.as_json() for call in calls]}
        return {"message": message}

    def _piece(self, delta: Delta) -> Json:
        piece: Json = {"content": delta.text} if delta.text else {}
        if delta.calls:
            piece["tool_calls"] = [{"index": call.index} | call.as_json() for call in delta.calls]
        return {"delta": piece}

    def _logprobs(self, index: int, tokens: list[Token]) -> Json:
        content = [
            self._entry(token.id, own.chosen) | {"top_logprobs": [self._entry(*other) for other in own.top]}
            for token in tokens
            if (own := token.logprobs) is not None
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        spelt = list(self._token_bytes(token))
        return {"token": self._spelling(token), "logprob": max(LEAST_LOGPROB, logprob), "bytes": spelt}


class CompletionReply(Reply):
    kind, chunk_kind, id_prefix = "text_completion", "text_completion", "cmpl-"

    def __init__(
        self,
        request: CompletionRequest,
        jobs: list[TextJob],
        token_bytes: Callable[[int], bytes],
        prompt_characters: list[int],
    ) -> None:
        """Only log-probabilities need `prompt_characters`, which has a count for each prompt."""
        super().__init__(request, jobs, token_bytes)
        self._prompt_characters = prompt_characters

    def opening(self) -> list[Json]:
        return [self.chunk(index, Delta(text=lead)) for index in range(len(self._jobs)) if (lead := self._lead(index))]

    def _lead(self, index: int) -> str:
        assert isinstance(self._request, CompletionRequest)
        return str(self._request.prompts[index // self._request.n]) if self._request.echo else ""

    def _message(self, text: str, calls: list[Call]) -> Json:
        return {"text": text}

    def _piece(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _logprobs(self, index: int, tokens: list[Token]) -> Json:
        known = [(token, token.logprobs) for token in tokens if token.logprobs is not None]
        start = self._prompt_characters[index // self._request.n]
        return {
            "tokens": [self._spelling(token.id) for token in tokens],
            "token_logprobs": [max(LEAST_LOGPROB, own.chosen) for _, own in known],
            "top_logprobs": [
                {self._spelling(id_): max(LEAST_LOGPROB, value) for id_, value in (*own.top, (token.id, own.chosen))}
                for token, own in known
            ],
            "text_offset": [start + token.offset for token in tokens],
        }
