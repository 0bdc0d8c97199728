"""Those that `vla bench text` times: our engine, transformers, and servers that speak OpenAI's API."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from vla_runtime.bench.machine import peak_memory_gb
from vla_runtime.common.progress import OnProgress
from vla_runtime.config import Placement
from vla_runtime.errors import InputError

OURS, TRANSFORMERS = "vla-runtime", "transformers"
PEER_TIMEOUT_S = 1800
MAX_REPLY_BYTES = 2**24


class Answer(NamedTuple):
    text: str
    tokens: int
    prompt_tokens: int
    passes: float | None = None


class Timed(NamedTuple):
    answers: list[Answer]
    seconds: float
    peak_gb: float | None


@dataclass(frozen=True)
class Contender:
    """One that runs here has a process of its own, so that its memory is its own."""

    runtime: str  # or a server's URL
    dtype: str = ""
    model: str = ""
    draft: str = ""
    device: str = ""
    portable: bool = False
    backend: str = "auto"

    @property
    def is_server(self) -> bool:
        return self.runtime not in (OURS, TRANSFORMERS)

    def time(self, mode: str, prompts: list[str], max_tokens: int) -> Timed:
        """The prompts arrive together."""
        answer = _ask_server if self.is_server else _ask_ours if self.runtime == OURS else _ask_transformers
        if not self.is_server:
            _engine(self, mode) if self.runtime == OURS else _stock_models(self)  # loading is not timed
        started = time.perf_counter()
        answers = answer(self, mode, prompts, max_tokens)
        return Timed(answers, time.perf_counter() - started, None if self.is_server else peak_memory_gb())

    def served_as(self) -> str:
        """A server's own words for itself and its model."""
        model = _served_model(self.runtime)
        return f"{model.get('owned_by') or ''} {model['id']}".strip()

    def limits(self) -> dict[str, float]:
        from vla_runtime.bench.bandwidth import decoding_limit

        return decoding_limit(_model(self).network)

    def draft_step(self, bandwidth_gb_per_s: float) -> dict[str, float] | None:
        from vla_runtime.bench.bandwidth import draft_step_ms
        from vla_runtime.models.model import Model

        if (small := _model(self).draft_network) is None:
            return None
        reading_ms = small.weight_bytes / bandwidth_gb_per_s / 1e6
        return {"ms": draft_step_ms(Model(small, max_batch=1)), "reading_its_weights_ms": reading_ms}

    def structured(self, prompts: int, max_tokens: int, concurrent: int, on_progress: OnProgress) -> list[Any]:
        from vla_runtime.bench import text_structured

        return text_structured.measure(_model(self), prompts, max_tokens, concurrent, on_progress)

    def quality(self, prompts: list[str], max_tokens: int) -> dict[str, float]:
        """Against the exact weights, at each token of their own answers."""
        import torch

        from vla_runtime.backends.batch import BlockTable, Segment
        from vla_runtime.models.model import Model

        exact = replace(self, dtype="float32")
        _ask_ours(exact, "auto", prompts, max_tokens)
        answers = [job.sequence for job in _engine(exact, "auto").jobs]
        ours, theirs = (
            torch.cat(
                [model.logits([Segment(BlockTable(), s.tokens[:-1], len(s.output))]) for s in answers]
            ).log_softmax(1)
            for model in (Model(_model(self).network), Model(_model(exact).network))
        )
        return {
            "tokens": len(ours),
            "same_choice": (ours.argmax(1) == theirs.argmax(1)).float().mean().item(),
            "divergence_nats": (theirs.exp() * (theirs - ours)).sum(1).mean().item(),
        }


def encode(checkpoint: Any, prompt: str) -> list[int]:
    """As transformers' own users do."""
    tokenizer, turn = checkpoint.tokenizer, [{"role": "user", "content": prompt}]
    if not tokenizer.chat_template:
        return list(tokenizer.encode(prompt))
    return list(tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"])


@cache
def _model(who: Contender) -> Any:
    from vla_runtime.text.model import TextModel

    placement = Placement(device=who.device, dtype=who.dtype, portable=who.portable, backend=who.backend)
    return TextModel.load(who.model, who.draft, placement)


@cache
def _engine(who: Contender, mode: str) -> Any:
    """One for each mode, so that none finds a prompt that another has cached."""
    from vla_runtime.bench.contest import Contestant

    return Contestant(mode, _model(who), mode)


def _ask_ours(who: Contender, mode: str, prompts: list[str], max_tokens: int) -> list[Answer]:
    from vla_runtime.bench.contest import Ask
    from vla_runtime.text.settings import Settings

    engine, tokenizer = _engine(who, mode), _model(who).checkpoint.tokenizer
    engine.begin([Ask(prompt, Settings(max_tokens=max_tokens)) for prompt in prompts], len(prompts))
    while not engine.done:
        engine.take_turn()
    return [
        Answer(tokenizer.decode(own.output, skip_special_tokens=True), len(own.output), own.prompt_length, own.passes)
        for own in (job.sequence for job in engine.jobs)
    ]


@cache
def _stock_models(who: Contender) -> tuple[Any, Any, Any]:
    from transformers import AutoModelForCausalLM

    from vla_runtime.backends.choose import resolve_device
    from vla_runtime.text.checkpoint import Checkpoint

    def load(ref: str) -> Any:
        model: Any = AutoModelForCausalLM.from_pretrained(ref, dtype=who.dtype)
        return model.to(resolve_device(who.device))

    return Checkpoint(who.model), load(who.model), None if who.draft == "lookup" else load(who.draft)


def _ask_transformers(who: Contender, mode: str, prompts: list[str], max_tokens: int) -> list[Answer]:
    import torch

    (checkpoint, target, small), (prompt,) = _stock_models(who), prompts
    modes = {"plain": {}, "prompt lookup": {"prompt_lookup_num_tokens": 5}, "assisted": {"assistant_model": small}}
    ids = torch.tensor([encode(checkpoint, prompt)], device=target.device)
    greedy = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": sorted(checkpoint.stop_tokens) or None}
    out = target.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, **greedy, **modes[mode])
    new = out[0, ids.shape[1] :].tolist()
    return [Answer(checkpoint.tokenizer.decode(new, skip_special_tokens=True), len(new), ids.shape[1])]


def _ask_server(who: Contender, mode: str, prompts: list[str], max_tokens: int) -> list[Answer]:
    def ask(prompt: str) -> Answer:
        body = {"model": name, "messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}
        reply = _call(who.runtime, "chat/completions", body | {"temperature": 0})
        text, usage = reply["choices"][0]["message"]["content"], reply["usage"]
        return Answer(text or "", int(usage["completion_tokens"]), int(usage["prompt_tokens"]))

    try:
        name = _served_model(who.runtime)["id"]
        with ThreadPoolExecutor(len(prompts)) as clients:
            return list(clients.map(ask, prompts))
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        raise InputError(f"The peer at {who.runtime} gave no chat completion ({error!r:.300}).") from error


@cache
def _served_model(url: str) -> dict[str, Any]:
    return dict(_call(url, "models")["data"][0])


def _call(url: str, route: str, body: dict[str, Any] | None = None) -> Any:
    parts = urlsplit(url if "://" in url else f"http://{url}")
    connection = (HTTPSConnection if parts.scheme == "https" else HTTPConnection)(parts.netloc, timeout=PEER_TIMEOUT_S)
    path, headers = f"{parts.path.rstrip('/').removesuffix('/v1')}/v1/{route}", {"Content-Type": "application/json"}
    try:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
        response = connection.getresponse()
        reply = response.read(MAX_REPLY_BYTES)
    finally:
        connection.close()
    if response.status != 200:
        raise ValueError(f"status {response.status}: {reply[:200].decode(errors='replace')}")
    return json.loads(reply)
