"""Turns a request's body into jobs, on threads and in small steps, so that one request does not hold up the others."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from vla_runtime.server.api import jobs, schema
from vla_runtime.server.api.schema import ChatRequest, CompletionRequest
from vla_runtime.server.api.service import TextService
from vla_runtime.text.job import TextJob
from vla_runtime.text.pictures import Picture

LONG = 2**14  # A body of more bytes, or a prompt of more characters or tokens, is long.
Result = TypeVar("Result")


class Preparer:
    """Short inputs, long inputs, images and schemas have a thread each.

    A request has one step waiting, so requests take turns. Cancelling a call drops the steps that have not begun.
    """

    def __init__(self) -> None:
        self._short = ThreadPoolExecutor(1, "vla-prompts")
        self._long = ThreadPoolExecutor(1, "vla-long-prompts")
        self._images = ThreadPoolExecutor(1, "vla-images")
        self._schemas = ThreadPoolExecutor(1, "vla-schemas")

    async def parse(self, body: bytes, kind: type[ChatRequest | CompletionRequest]) -> ChatRequest | CompletionRequest:
        request = await _run(self._thread_for(len(body)), schema.parse, body, kind)
        assert isinstance(request, ChatRequest | CompletionRequest)
        return request

    async def make_jobs(self, request: ChatRequest | CompletionRequest, service: TextService) -> list[TextJob]:
        """Gives one job for each choice, or refuses the request at its first fault."""
        runner = service.runner
        settings = await _run(self._short, jobs.make_settings, request, runner, service.speculation)
        compiled = await _run(self._schemas, jobs.compile_shape, request, runner) if jobs.has_shape(request) else None
        pictures = await self._pictures(request, service)
        made = []
        for source in jobs.sources(request):
            thread = self._thread_for(jobs.size_of(source))
            prompter = service.long_prompter if thread is self._long else runner.prompter
            prompt = await _run(thread, jobs.make_prompt, request, source, pictures, prompter, runner, compiled)
            for choice in settings:
                made.append(await _run(thread, jobs.make_job, request, prompt, choice, runner, compiled))
        for job in made[-(-runner.tokens.batching.max_batch // 2) :]:
            job.sequence.weight = 0.99  # Beyond half a batch, a request's choices give way to later requests.
        return made

    async def prompt_characters(self, request: CompletionRequest, service: TextService) -> list[int]:
        """For each prompt, where the offsets of its answer's tokens start."""
        return [
            await _run(self._thread_for(len(prompt)), jobs.count_characters, prompt, service.runner)
            for prompt in request.prompts
        ]

    async def _pictures(self, request: ChatRequest | CompletionRequest, service: TextService) -> list[Picture]:
        if not (urls := jobs.image_urls(request)):
            return []
        files = await _run(self._images, jobs.image_files, urls, service.runner)
        return [await _run(self._images, jobs.read_picture, file, url) for file, url in zip(files, urls, strict=True)]

    def _thread_for(self, size: int) -> ThreadPoolExecutor:
        return self._long if size > LONG else self._short


async def _run(thread: ThreadPoolExecutor, step: Callable[..., Result], *arguments: object) -> Result:
    return await asyncio.get_running_loop().run_in_executor(thread, step, *arguments)
