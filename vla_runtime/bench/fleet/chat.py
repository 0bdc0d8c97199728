"""A client that keeps a text model busy beside the robots."""

import base64
import json
import time
from itertools import count, pairwise
from typing import Any, Literal

import numpy as np

from vla_runtime.bench.prompts import CHAT
from vla_runtime.bench.served import streamed_chat
from vla_runtime.protocol.frames import to_jpeg

Kind = Literal["chat", "long prompts", "16 sampled", "images"]
LONG_PROMPT_CHARACTERS = 4000


def chat(server: dict[str, Any], kind: Kind, begin_at: float, seconds: float) -> dict[str, Any]:
    """One streamed request after another. The last is read to its end."""
    time.sleep(max(begin_at - time.monotonic(), 0))
    began, tokens, waits, gaps = time.monotonic(), 0, [], [0.0]
    for number in count():
        if (asked_at := time.monotonic()) > began + seconds:
            break
        body = {"model": server["models"][0], "messages": [{"role": "user", "content": _content(kind, number)}]}
        body |= {"max_tokens": 64 if kind == "chat" else 8, "temperature": 0}
        body |= {"n": 16, "temperature": 1, "top_p": 0.9} if kind == "16 sampled" else {}
        body |= {"stream_options": {"include_usage": True}}
        with streamed_chat(server["http"], body) as response:
            events = [(time.monotonic(), json.loads(line[6:])) for line in response if line.startswith(b"data: {")]
        tokens += events[-1][1]["usage"]["completion_tokens"]
        times = [at for at, event in events if any("role" not in choice["delta"] for choice in event["choices"])]
        waits.append(times[0] - asked_at)
        gaps += [later - earlier for earlier, later in pairwise(times)]
    return {
        "requests": len(waits),
        "tokens_per_second": tokens / (time.monotonic() - began),
        "first_text_s": float(np.median(waits)),
        "longest_gap_s": max(gaps),
    }


def _content(kind: Kind, number: int) -> str | list[dict[str, Any]]:
    """No two are alike, so none is found in a cache."""
    text = f"{time.monotonic_ns() % 10**6}. {CHAT[number % len(CHAT)]}"
    if kind != "images":
        return " ".join([text, *CHAT * 10])[:LONG_PROMPT_CHARACTERS] if kind == "long prompts" else text
    jpeg = to_jpeg(np.random.default_rng().integers(0, 256, (480, 640, 3), np.uint8))
    image = {"url": f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}", "detail": "low"}
    return [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What do you see?"}]
