"""The requests that we accept. Anything else is refused by name, never ignored."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from vla_runtime.server.api.errors import ApiError
from vla_runtime.text.settings import MAX_STOP_CHARACTERS, MAX_STOPS, MAX_TOP_LOGPROBS

MAX_CHOICES = 64  # prompts times n
MAX_MESSAGES = 4096
MAX_BIASES = 1024
MAX_VALUES = 2**18  # parsing holds the GIL throughout, and robots may be waiting for it
# OpenAI's options that we lack, each with the values that ask for nothing. Clients often send those unasked.
IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    "annotations": ([],),
    "best_of": (1,),
    "function_call": ("none",),
    "functions": ([],),
    "metadata": ({},),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "top_k": (-1,),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "include_obfuscation": (False,),
}
TOOL_OPTIONS = ("parallel_tool_calls", "tool_choice")  # They ask for nothing only on a route that has no tools.


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields = cls.model_fields
        asked = {
            key: value
            for key, value in data.items()
            if value not in (None, *IDLE_VALUES.get(key, ())) or (key in TOOL_OPTIONS and key in fields)
        }
        # Only the first unknown key is kept, since pydantic holds the GIL while it lists an error for each.
        unknown = next((key for key in asked if key not in fields), None)
        return {key: value for key, value in asked.items() if key in fields or key == unknown}


class StreamOptions(Strict):
    include_usage: bool = False


Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Request(Strict):
    model: str
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=0)  # not OpenAI's, but other servers have it
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)] = []
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: Any = None  # This and a chat's tools are checked by `read_shape`.
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None  # it names the caller, and asks for nothing
    safety_identifier: str | None = None  # Likewise.
    prompt_cache_key: str | None = None  # Prefixes are shared without it.

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def choices(self) -> int:
        return self.n

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases(cls, biases: Any) -> Any:
        """Pydantic would check every entry of a map before it counted them."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            message = f"logit_bias may have {MAX_BIASES} entries at most, and has {len(biases)}."
            raise ApiError(400, message, "logit_bias", "invalid_value")
        return biases

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.max_tokens not in (None, self.token_limit):
            raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
        if self.stream_options is not None and not self.stream:
            raise ApiError(400, "stream_options is only for a request with stream set to true.", "stream_options")
        return self


class TextPart(Strict):
    type: Literal["text"]
    text: str


class ImageUrl(Strict):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


class ImagePart(Strict):
    type: Literal["image_url"]
    image_url: ImageUrl


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class FunctionCall(Strict):
    name: str = Field(max_length=256)
    arguments: str
    parsed_arguments: Any = None  # OpenAI's client adds this to a reply, and sends it back with it.


class ToolCall(Strict):
    id: str = Field(max_length=256)
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int | None = None  # A streamed reply has it.


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    name: str | None = Field(None, max_length=256)  # The chat template may show it.
    content: str | Annotated[list[Part], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    tool_calls: list[ToolCall] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    tool_call_id: str | None = Field(None, max_length=256)
    parsed: Any = None  # OpenAI's client adds this to a reply, and sends it back with it.

    @model_validator(mode="before")
    @classmethod
    def _calls_need_no_content(cls, data: Any) -> Any:
        has_only_calls = isinstance(data, dict) and data.get("tool_calls") and data.get("content") is None
        return data | {"content": ""} if has_only_calls else data


class ChatRequest(Request):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    @model_validator(mode="after")
    def _logprobs_agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs set to true.", "top_logprobs")
        return self


Tokens = Annotated[list[int], Field(min_length=1, fail_fast=True)]


class CompletionRequest(Request):
    prompt: str | Tokens | Annotated[list[str | Tokens], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def token_limit(self) -> int:
        return super().token_limit or 16  # OpenAI's default on this route

    @property
    def prompts(self) -> list[str | list[int]]:
        several: Any = (
            self.prompt if isinstance(self.prompt, list) and type(self.prompt[0]) is not int else [self.prompt]
        )
        return list(several)

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.echo and (self.logprobs is not None or not all(isinstance(prompt, str) for prompt in self.prompts)):
            raise ApiError(400, "echo is supported only for prompts of text, and without logprobs.", "echo")
        if self.choices > MAX_CHOICES:
            raise ApiError(400, f"The number of prompts times n may be {MAX_CHOICES} at most.", "n")
        return self


Kind = TypeVar("Kind", bound=Request)


def parse(body: bytes, kind: type[Kind]) -> Kind:
    if sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise ApiError(413, f"The body may have {MAX_VALUES} commas and brackets at most.", code="request_too_large")
    try:
        data = json.loads(body, parse_int=_whole_number)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {str(error)[:200]}.", code="invalid_json") from error
    if not isinstance(data, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        # Of a union's branches, the one that was followed furthest is the one that was meant.
        first = max(error.errors()[:20], key=lambda one: (len(one["loc"]), not one["type"].endswith("_type")))
        param = _path(data, first["loc"], first["type"] == "missing")
        if first["type"] == "extra_forbidden":
            raise ApiError(400, f"{param} is not supported.", param, "unsupported_parameter") from error
        raise ApiError(400, f"{param}: {first['msg'][:300]}.", param, "invalid_value") from error


def _whole_number(digits: str) -> int:
    """Numbers of thousands of digits are slow to read. Between calls of a Python function, other threads can run."""
    return int(digits)


def _path(data: Any, location: tuple[int | str, ...], missing: bool) -> str:
    """As in messages[0].content, without pydantic's names for a union's branches."""
    path = ""
    for index, step in enumerate(location):
        if isinstance(data, list) and isinstance(step, int):
            data, path = data[step], f"{path}[{step}]"
        elif isinstance(data, dict) and (step in data or (missing and index == len(location) - 1)):
            is_branch = data.get("type") == step and location[index + 1 : index + 2] in ((step,), ("text",))
            if not is_branch:
                data, path = data.get(step), f"{path}.{str(step)[:60]}"
    return path.removeprefix(".")
