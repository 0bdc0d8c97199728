"""Turns a request into text jobs, one for each choice."""

import base64
import binascii
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from vla_runtime.errors import DecodeError, PromptTooLong
from vla_runtime.server.api.errors import ApiError
from vla_runtime.server.api.schema import ChatRequest, CompletionRequest, ImagePart, ImageUrl, Message, TextPart
from vla_runtime.text.job import TextJob
from vla_runtime.text.pictures import MAX_IMAGES, Picture
from vla_runtime.text.prompts import Prompt, Turn
from vla_runtime.text.runner import TextRunner
from vla_runtime.text.settings import Settings

SEEDS = 2**64  # choice i has the seed `seed + i * SEEDS`, so that it is no other request's first choice


def image_urls(request: ChatRequest | CompletionRequest) -> list[ImageUrl]:
    contents = [message.content for message in request.messages] if isinstance(request, ChatRequest) else []
    return [part.image_url for parts in contents for part in parts if isinstance(part, ImagePart)]


def read_pictures(urls: list[ImageUrl], runner: TextRunner) -> list[Picture]:
    with _blaming("messages"):
        files = [_file(image.url) for image in urls[: MAX_IMAGES + 1]]
        runner.prompter.check_images(len(urls))  # before any is decoded
        return [Picture.read(file, tiled=image.detail != "low") for file, image in zip(files, urls, strict=True)]


def make_jobs(
    request: ChatRequest | CompletionRequest, pictures: list[Picture], runner: TextRunner, speculation: str | int
) -> list[TextJob]:
    field = "messages" if isinstance(request, ChatRequest) else "prompt"
    with _blaming(field):
        prompts = _prompts(request, iter(pictures), runner)
        for prompt in prompts:
            runner.tokens.check_length(len(prompt.ids))
    longest, context = max(len(prompt.ids) for prompt in prompts), runner.tokens.context_tokens
    if (asked := request.max_completion_tokens or request.max_tokens) and longest + asked > context:
        raise ApiError(
            400,
            f"The prompt has {longest} tokens and the answer may have {asked}, but the context holds {context}. "
            "Shorten the prompt, or lower the limit.",
            "max_completion_tokens" if request.max_completion_tokens else "max_tokens",
            "context_length_exceeded",
        )
    settings = Settings(
        max_tokens=request.token_limit or context,
        temperature=request.temperature,
        top_k=request.top_k,
        top_p=max(request.top_p, 1e-9),
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        logit_bias={int(token): bias for token, bias in request.logit_bias.items()},
        stop=request.stop,
        logprobs=request.alternatives,
        speculation=speculation,
    )
    with _blaming("logit_bias"):
        runner.tokens.check_tokens(settings.logit_bias)
    seed = secrets.randbelow(SEEDS) if request.seed is None else request.seed % SEEDS
    with _blaming(field):
        jobs = [runner.prepare(p, replace(settings, seed=seed + i * SEEDS)) for p in prompts for i in range(request.n)]
    for job in jobs[-(-runner.tokens.batching.max_batch // 2) :]:
        job.sequence.weight = 0.99  # beyond half a batch, a request's choices give way to later requests
    return jobs


def _prompts(request: ChatRequest | CompletionRequest, pictures: Iterator[Picture], runner: TextRunner) -> list[Prompt]:
    if isinstance(request, CompletionRequest):
        return [runner.prompter.raw(one) if isinstance(one, str) else Prompt(one) for one in request.prompts]
    return [runner.prompter.chat([_turn(message, pictures) for message in request.messages])]


def _turn(message: Message, pictures: Iterator[Picture]) -> Turn:
    role = "system" if message.role == "developer" else message.role
    if isinstance(message.content, str):
        return Turn(role, [message.content])
    return Turn(role, [part.text if isinstance(part, TextPart) else next(pictures) for part in message.content])


def _file(url: str) -> bytes:
    """Only ever from the request's own bytes."""
    if (header := re.match(r"data:[^,]{0,100};base64,", url, re.IGNORECASE)) is None:
        raise DecodeError("An image must be a data URL, as in data:image/png;base64,... No URL or path is fetched.")
    try:
        return base64.b64decode("".join(url[header.end() :].split()), validate=True)
    except (binascii.Error, ValueError) as error:
        raise DecodeError("An image's data URL is not valid base64.") from error


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except DecodeError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else "invalid_value"
        raise ApiError(400, str(error), param, code) from error
