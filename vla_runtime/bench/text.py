"""Greedy text, prompt included, against transformers in each of its modes and dtypes."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

from vla_runtime.bench.machine import Report, peak_memory_gb
from vla_runtime.bench.prompts import CHAT
from vla_runtime.decode.depth import resolve_depth
from vla_runtime.workers import worker_pool

OURS = "vla-runtime"

Generate = Callable[[str, str, int], tuple[list[int], float | None]]  # prompt, mode, limit -> ids, tokens per pass


@dataclass(frozen=True)
class Contender:
    """Each has a process of its own, so that its memory is its own."""

    runtime: str
    dtype: str
    model: str
    draft: str
    device: str
    portable: bool = False


def measure(
    *,
    report: Report,
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    draft: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    max_tokens: int = 64,
    prompts: int = 6,
    depths: tuple[int, ...] = (),
    device: str = "auto",
    dtype: str = "auto",
    portable: bool = False,
) -> dict[str, Any]:
    ours = Contender(OURS, dtype, model, draft, device, portable)
    peers = [Contender("transformers", name, model, draft, device) for name in ("float32", "bfloat16")]
    peer_modes = ["plain", "prompt lookup", *(["assisted"] if draft != "lookup" else [])]
    runs = [(ours, mode) for mode in ("auto", "off", *(str(resolve_depth(depth)) for depth in dict.fromkeys(depths)))]
    runs += [(peer, mode) for peer in peers for mode in peer_modes]
    results: dict[tuple[Contender, str], list[dict[str, Any]]] = defaultdict(list)
    chosen = CHAT[:prompts]
    with ExitStack() as stack:
        workers = {contender: stack.enter_context(worker_pool(1)) for contender in (ours, *peers)}
        for contender, worker in workers.items():  # loads and warms up
            worker.submit(_time, contender, "auto" if contender is ours else "plain", "Hello", 2).result()
        for prompt in chosen:  # all take each prompt in turn, so that the machine's noise falls on all alike
            for contender, mode in runs:
                results[contender, mode].append(
                    workers[contender].submit(_time, contender, mode, prompt, max_tokens).result()
                )
                report("generations", sum(map(len, results.values())), len(runs) * len(chosen))
    rows = [_row(contender, mode, own, results[peers[0], "plain"]) for (contender, mode), own in results.items()]
    best_peer = max(row["tokens_per_second"] for row in rows if row["runtime"] != OURS)
    settings = {"model": model, "draft": draft, "prompts": len(chosen), "max_tokens": max_tokens}
    return settings | {"runs": rows, "auto_over_best_transformers": rows[0]["tokens_per_second"] / best_peer}


def encode(checkpoint: Any, prompt: str) -> list[int]:
    """As transformers' own users do."""
    tokenizer, turn = checkpoint.tokenizer, [{"role": "user", "content": prompt}]
    if not tokenizer.chat_template:
        return list(tokenizer.encode(prompt))
    return list(tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"])


def _row(contender: Contender, mode: str, own: list[dict[str, Any]], reference: list[dict[str, Any]]) -> dict[str, Any]:
    tokens = sum(len(run["ids"]) for run in own)
    passes = sum(len(run["ids"]) / run["tokens_per_pass"] for run in own if run["tokens_per_pass"])
    return {
        "runtime": contender.runtime,
        "dtype": contender.dtype,
        "mode": mode,
        "tokens_per_second": tokens / sum(run["seconds"] for run in own),
        "tokens_per_pass": tokens / passes if passes else None,
        "prompts_equal_to_fp32": sum(a["ids"] == b["ids"] for a, b in zip(own, reference, strict=True)),
        "peak_gb": own[-1]["peak_gb"],
    }


def _time(contender: Contender, mode: str, prompt: str, max_tokens: int) -> dict[str, Any]:
    generate = (_load_ours if contender.runtime == OURS else _load_transformers)(contender)
    started = time.perf_counter()
    ids, tokens_per_pass = generate(prompt, mode, max_tokens)
    seconds = time.perf_counter() - started
    return {"ids": ids, "seconds": seconds, "tokens_per_pass": tokens_per_pass, "peak_gb": peak_memory_gb()}


@cache
def _load_ours(who: Contender) -> Generate:
    from vla_runtime.text.generator import TextGenerator

    generator = TextGenerator(who.model, draft=who.draft, device=who.device, dtype=who.dtype, portable=who.portable)

    def generate(prompt: str, mode: str, max_tokens: int) -> tuple[list[int], float | None]:
        completion = generator.generate(prompt, max_tokens=max_tokens, speculation=mode)
        return completion.token_ids, completion.tokens_per_pass

    return generate


@cache
def _load_transformers(who: Contender) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    from vla_runtime.decode.devices import resolve_device
    from vla_runtime.text.checkpoint import Checkpoint

    checkpoint, device = Checkpoint(who.model), resolve_device(who.device)

    def load(ref: str) -> Any:
        model: Any = AutoModelForCausalLM.from_pretrained(ref, dtype=who.dtype)
        return model.to(device)

    target = load(who.model)
    modes: dict[str, dict[str, Any]] = {"plain": {}, "prompt lookup": {"prompt_lookup_num_tokens": 5}}
    if who.draft != "lookup":
        modes["assisted"] = {"assistant_model": load(who.draft)}

    def generate(prompt: str, mode: str, max_tokens: int) -> tuple[list[int], float | None]:
        ids = torch.tensor([encode(checkpoint, prompt)], device=device)
        greedy = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": sorted(checkpoint.stop_tokens) or None}
        out = target.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, **greedy, **modes[mode]
        )
        return out[0, ids.shape[1] :].tolist(), None

    return generate
