"""A language model, ready to write: the Python API."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeAlias, Unpack

from vla_runtime.config import Batching, Placement
from vla_runtime.errors import DecodeError
from vla_runtime.text.job import Delta, TextJob, Token
from vla_runtime.text.model import DEFAULT_MODEL, TextModel
from vla_runtime.text.pictures import ImageSource, Picture
from vla_runtime.text.prompts import Prompt, Turn
from vla_runtime.text.runner import TextRunner
from vla_runtime.text.settings import Keywords, read_keywords
from vla_runtime.text.structured.calls import Call, joined
from vla_runtime.text.structured.shape import Tool

Chat: TypeAlias = Sequence[Mapping[str, Any]]  # Each has a role and its content, and may have these too.
OPTIONAL_KEYS = {"images", "tool_calls", "tool_call_id"}


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    token_ids: list[int]  # up to the end token, or the one that completed a stop string
    finish_reason: str  # "stop", "tool_calls" or "length"
    seed: int
    tokens_per_second: float  # the prompt's pass included
    tokens_per_pass: float
    prompt_tokens: int
    logprobs: list[dict[str, Any]] | None = None  # for each token of the text: token_id, logprob, and top, by id
    tool_calls: list[dict[str, Any]] | None = None  # As OpenAI writes them, so they can go into the next prompt.


class TextGenerator:
    """`model` and `draft` are folders or Hugging Face ids; `draft` may also be "lookup". Use from one thread.

    A prompt is a user's message, or a list of messages. With `raw`, or a model with no chat template, it is text to
    continue. The other keywords are listed in docs/text.md.
    """

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        *,
        draft: str = "lookup",
        device: str = "auto",
        dtype: str = "auto",
        portable: bool = False,
        backend: str = "auto",
        max_batch: int = Batching.max_batch,
        kv_cache_mb: float | None = None,
        disable_speculation_above: int | None = None,
    ) -> None:
        batching = Batching(
            max_batch=max_batch, kv_cache_mb=kv_cache_mb, disable_speculation_above=disable_speculation_above
        )
        placement = Placement(device=device, dtype=dtype, portable=portable, backend=backend)
        self._runner = TextRunner(TextModel.load(model, draft, placement), batching)
        self._unread: dict[TextJob, deque[tuple[TextJob, Delta]]] = {}  # reading one stream moves all of them on

    @property
    def backend(self) -> str:
        """The back end that runs the model: "torch", "cpu" or "cuda"."""
        return self._runner.tokens.model.backend

    def generate(
        self,
        prompt: str | Chat,
        *,
        images: Sequence[ImageSource] = (),
        raw: bool = False,
        on_text: Callable[[str], object] | None = None,
        **settings: Unpack[Keywords],
    ) -> Completion:
        """`on_text` gets the text as it comes."""
        return self._complete(self._jobs([prompt], images, raw, settings), on_text)[0]

    def generate_batch(
        self, prompts: Iterable[str | Chat], *, raw: bool = False, **settings: Unpack[Keywords]
    ) -> list[Completion]:
        """All prompts together. Each gets the completion that it would get alone."""
        if isinstance(prompts, str):
            raise DecodeError("generate_batch takes a list of prompts. For one, call generate.")
        return self._complete(self._jobs(prompts, (), raw, settings), None)

    def stream(
        self, prompt: str | Chat, *, images: Sequence[ImageSource] = (), raw: bool = False, **settings: Unpack[Keywords]
    ) -> Generator[str, None, None]:
        """The text as it comes. Closing or dropping the iterator cancels the rest."""
        if settings.get("tools") and settings.get("tool_choice") != "none":
            raise DecodeError("stream gives only text. With tools, call generate, and give it on_text for the text.")
        return (delta.text for _, delta in self._run(self._jobs([prompt], images, raw, settings)) if delta.text)

    def stats(self) -> dict[str, Any]:
        """What speculation and the cache have done since the model was loaded."""
        return self._runner.tokens.stats.summary()

    def _jobs(
        self, prompts: Iterable[str | Chat], images: Sequence[ImageSource], raw: bool, keywords: Keywords
    ) -> list[TextJob]:
        settings, shape = read_keywords(keywords)
        compiled = None if shape is None else self._runner.compiler.compile(shape)
        tools = () if shape is None else shape.tools
        return [self._runner.prepare(self._prompt(one, images, raw, tools), settings, compiled) for one in prompts]

    def _prompt(self, prompt: str | Chat, images: Sequence[ImageSource], raw: bool, tools: Sequence[Tool]) -> Prompt:
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise DecodeError("The prompt is empty. Give the model something to answer.")
        if raw and (len(images) or tools or not isinstance(prompt, str)):
            raise DecodeError("A raw prompt is plain text. Messages, tools and images need the chat template.")
        if isinstance(prompt, str) and not len(images) and not tools and (raw or not self._runner.prompter.chats):
            return self._runner.prompter.raw(prompt)
        *earlier, last = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self._runner.prompter.chat([*(_turn(message, ()) for message in earlier), _turn(last, images)], tools)

    def _run(self, jobs: list[TextJob]) -> Generator[tuple[TextJob, Delta], None, None]:
        unread: deque[tuple[TextJob, Delta]] = deque()
        try:
            for job in jobs:
                self._unread[job] = unread
                self._runner.submit(job)
            while unread or any(job.finish_reason is None for job in jobs):
                if not unread:
                    for job, delta in self._runner.step():
                        self._unread[job].append((job, delta))
                elif (error := unread[0][1].error) is not None:
                    remedy = " Try the dtype float32." if "NaN" in error else ""
                    raise DecodeError(f"Generation failed: {error}.{remedy}")
                else:
                    yield unread.popleft()
        finally:
            for job in jobs:
                self._runner.cancel(job)
                self._unread.pop(job, None)

    def _complete(self, jobs: list[TextJob], on_text: Callable[[str], object] | None) -> list[Completion]:
        deltas: dict[TextJob, list[Delta]] = {job: [] for job in jobs}
        started, seconds = time.perf_counter(), {}
        with closing(self._run(jobs)) as run:
            for job, delta in run:
                deltas[job].append(delta)
                seconds[job] = time.perf_counter() - started
                if delta.text and on_text is not None:
                    on_text(delta.text)
        return [_completion(job, deltas[job], seconds[job]) for job in jobs]


def _turn(message: Mapping[str, Any], images: Sequence[ImageSource]) -> Turn:
    if isinstance(message, Mapping) and message.get("tool_calls") and message.get("content") is None:
        message = {**message, "content": ""}
    known = isinstance(message, Mapping) and message.keys() - OPTIONAL_KEYS == {"role", "content"}
    if not known or not isinstance(message["content"], str):
        raise DecodeError(
            "A message is a dict of role, content (a string) and, if it has any, images, tool_calls or a tool_call_id."
        )
    if not all(isinstance(given, list | tuple) for given in (images, message.get("images", ()))):
        raise DecodeError("images must be a list, also when there is only one.")
    pictures = [*map(Picture.read, [*message.get("images", ()), *images])]
    try:
        calls = [
            Call(call["function"]["arguments"], call["id"], call["function"]["name"])
            for call in message.get("tool_calls") or ()
        ]
        if not all(isinstance(text, str) for call in calls for text in (call.arguments, call.id, call.name)):
            raise TypeError
    except (KeyError, TypeError):
        raise DecodeError(
            "Each of tool_calls has an id, and a function with a name and arguments, as strings."
        ) from None
    return Turn(message["role"], [*pictures, message["content"]], calls=calls, call_id=message.get("tool_call_id"))


def _completion(job: TextJob, deltas: list[Delta], seconds: float) -> Completion:
    sequence = job.sequence
    logprobs = [_described(token) for delta in deltas for token in delta.tokens]
    return Completion(
        text="".join(delta.text for delta in deltas),
        token_ids=job.token_ids,
        finish_reason=str(job.finish_reason),
        seed=sequence.sampling.seed,
        tokens_per_second=len(job.token_ids) / seconds,
        tokens_per_pass=len(job.token_ids) / max(sequence.passes, 1),  # A grammar may fix the whole answer.
        prompt_tokens=sequence.prompt_length,
        logprobs=None if sequence.top_logprobs is None else logprobs,
        tool_calls=[call.as_json() for call in joined(piece for delta in deltas for piece in delta.calls)] or None,
    )


def _described(token: Token) -> dict[str, Any]:
    if token.logprobs is None:
        return {}
    return {"token_id": token.id, "logprob": token.logprobs.chosen, "top": dict(token.logprobs.top)}
