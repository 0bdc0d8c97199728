"""The steps from a request to its text jobs. Each refuses what it can, before a later one spends time on it."""

import base64
import binascii
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeAlias

from vla_runtime.errors import DecodeError, PromptTooLong
from vla_runtime.server.api.errors import ApiError
from vla_runtime.server.api.schema import ChatRequest, CompletionRequest, ImagePart, ImageUrl, Message, TextPart
from vla_runtime.text.job import TextJob
from vla_runtime.text.pictures import MAX_IMAGES, Picture
from vla_runtime.text.prompts import Prompt, Prompter, Turn
from vla_runtime.text.runner import TextRunner
from vla_runtime.text.settings import Settings
from vla_runtime.text.structured.calls import Call
from vla_runtime.text.structured.compiler import Compiled
from vla_runtime.text.structured.shape import ShapeError, read_shape

SEEDS = 2**64  # choice i has the seed `seed + i * SEEDS`, so that it is no other request's first choice
PART_CHARACTERS = 16  # A chat's template adds about so many to each message, or part of one.
TOOL_CHARACTERS = 512  # A tool's description has about so many.
BASE64_SLICE = 2**16  # Decoding holds the GIL, so an image is decoded in slices of this many characters.

Source: TypeAlias = str | list[int] | ChatRequest  # What one prompt is made from.


def make_settings(
    request: ChatRequest | CompletionRequest, runner: TextRunner, speculation: str | int
) -> list[Settings]:
    """One for each of a prompt's choices."""
    settings = Settings(
        max_tokens=request.token_limit or runner.tokens.context_tokens,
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
    return [replace(settings, seed=seed + i * SEEDS) for i in range(request.n)]


def has_shape(request: ChatRequest | CompletionRequest) -> bool:
    tool_options = (request.tools, request.tool_choice) if isinstance(request, ChatRequest) else ()
    return any(option is not None for option in (request.response_format, *tool_options))


def compile_shape(request: ChatRequest | CompletionRequest, runner: TextRunner) -> Compiled | None:
    with _blaming("response_format"):
        if isinstance(request, ChatRequest):
            is_parallel = request.parallel_tool_calls is not False
            shape = read_shape(request.response_format, request.tools, request.tool_choice, is_parallel)
        else:
            shape = read_shape(request.response_format)
        return None if shape is None else runner.compiler.compile(shape)


def image_urls(request: ChatRequest | CompletionRequest) -> list[ImageUrl]:
    messages = request.messages if isinstance(request, ChatRequest) else []
    contents = [message.content for message in messages if not isinstance(message.content, str)]
    return [part.image_url for parts in contents for part in parts if isinstance(part, ImagePart)]


def image_files(urls: list[ImageUrl], runner: TextRunner) -> list[bytes]:
    with _blaming("messages"):
        files = [_file(image.url) for image in urls[: MAX_IMAGES + 1]]
        runner.prompter.check_images(len(urls))
    return files


def read_picture(file: bytes, image: ImageUrl) -> Picture:
    with _blaming("messages"):
        return Picture.read(file, tiled=image.detail != "low")


def sources(request: ChatRequest | CompletionRequest) -> list[Source]:
    return [request] if isinstance(request, ChatRequest) else list(request.prompts)


def size_of(source: Source) -> int:
    """In characters or tokens. A chat's images do not count, since they are read by then."""
    if not isinstance(source, ChatRequest):
        return len(source)
    size = len(source.tools or ()) * TOOL_CHARACTERS
    for message in source.messages:
        size += sum(PART_CHARACTERS + len(call.function.arguments) for call in message.tool_calls)
        if isinstance(message.content, str):
            size += PART_CHARACTERS + len(message.content)
        else:
            size += PART_CHARACTERS * len(message.content)
            size += sum(len(part.text) for part in message.content if isinstance(part, TextPart))
    return size


def make_prompt(
    request: ChatRequest | CompletionRequest,
    source: Source,
    pictures: list[Picture],
    prompter: Prompter,
    runner: TextRunner,
    compiled: Compiled | None,
) -> Prompt:
    with _blaming(_prompt_field(request)):
        if isinstance(source, ChatRequest):
            unused = iter(pictures)
            tools = () if compiled is None else compiled.shape.tools
            prompt = prompter.chat([_turn(message, unused) for message in source.messages], tools)
        else:
            prompt = prompter.raw(source) if isinstance(source, str) else Prompt(source)
        runner.tokens.check_length(len(prompt.ids))
    context = runner.tokens.context_tokens
    if (asked := request.max_completion_tokens or request.max_tokens) and len(prompt.ids) + asked > context:
        raise ApiError(
            400,
            f"The prompt has {len(prompt.ids)} tokens and the answer may have {asked}, but the context holds "
            f"{context}. Shorten the prompt, or lower the limit.",
            "max_completion_tokens" if request.max_completion_tokens else "max_tokens",
            "context_length_exceeded",
        )
    return prompt


def make_job(
    request: ChatRequest | CompletionRequest,
    prompt: Prompt,
    settings: Settings,
    runner: TextRunner,
    compiled: Compiled | None,
) -> TextJob:
    with _blaming(_prompt_field(request)):
        return runner.prepare(prompt, settings, compiled)


def count_characters(prompt: str | list[int], runner: TextRunner) -> int:
    return len(
        prompt if isinstance(prompt, str) else b"".join(map(runner.token_bytes, prompt)).decode(errors="replace")
    )


def _prompt_field(request: ChatRequest | CompletionRequest) -> str:
    return "messages" if isinstance(request, ChatRequest) else "prompt"


def _turn(message: Message, pictures: Iterator[Picture]) -> Turn:
    role = "system" if message.role == "developer" else message.role
    calls = [Call(call.function.arguments, call.id, call.function.name) for call in message.tool_calls]
    if isinstance(message.content, str):
        return Turn(role, [message.content], message.name, calls, message.tool_call_id)
    parts = [part.text if isinstance(part, TextPart) else next(pictures) for part in message.content]
    return Turn(role, parts, message.name, calls, message.tool_call_id)


def _file(url: str) -> bytes:
    """Only ever from the request's own bytes."""
    if (header := re.match(r"data:[^,]{0,100};base64,", url, re.IGNORECASE)) is None:
        raise DecodeError("An image must be a data URL, as in data:image/png;base64,... No URL or path is fetched.")
    starts = range(header.end(), len(url), BASE64_SLICE)
    text = "".join(["".join(url[start : start + BASE64_SLICE].split()) for start in starts])
    slices = (text[start : start + BASE64_SLICE] for start in range(0, len(text), BASE64_SLICE))
    try:
        return b"".join([base64.b64decode(piece, validate=True) for piece in slices])
    except (binascii.Error, ValueError) as error:
        raise DecodeError("An image's data URL is not valid base64.") from error


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except DecodeError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else "invalid_value"
        raise ApiError(400, str(error), error.param if isinstance(error, ShapeError) else param, code) from error
