"""Greedy text, prompt included, against transformers in each of its modes and dtypes, and against other servers.

The figures in docs/performance.md are against llama-server from the source in llama-cpp-python 0.3.38, built with GCC
12 and GGML_NATIVE, without a BLAS library. It had an f16 target, a q8_0 drafter, 2 threads and huge pages. Of its three
settings, the two with `--spec-type draft-simple` were chosen after a short search:

    plain                 -np 8 -kvu
    depth 3               --spec-draft-n-max 3
    depth 8 while sure    --spec-draft-n-max 8 --spec-draft-p-min 0.5 -fa off

llama.cpp rounds otherwise than we do, so it wrote our text for only 10 or 11 of the 12 prompts.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vla_runtime.bench.prompts import CHAT, read_spec_bench
from vla_runtime.bench.text_contenders import OURS, TRANSFORMERS, Contender, Timed
from vla_runtime.common.progress import OnProgress
from vla_runtime.common.workers import worker_pool
from vla_runtime.config import resolve_depth
from vla_runtime.errors import InputError

Run = tuple[Contender, str]  # and its mode
TOGETHER = "together"  # the group of the requests that arrive at once


def measure(
    *,
    on_progress: OnProgress,
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    draft: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    max_tokens: int = 64,
    prompts: int = 6,
    spec_bench: str | None = None,
    concurrent: int = 0,
    depths: Sequence[int] = (),
    peer_urls: Sequence[str] = (),
    transformers: bool = True,
    structured: bool = False,
    device: str = "auto",
    dtype: str = "auto",
    portable: bool = False,
    backend: str = "auto",
) -> dict[str, Any]:
    ours = Contender(OURS, dtype, model, draft, device, portable, backend)
    if structured:
        if spec_bench or depths or peer_urls:
            raise InputError("--structured has its own prompts and modes. Leave out --spec-bench, --depths and peers.")
        settings = {"model": model, "draft": draft, "prompts": prompts, "max_tokens": max_tokens}
        return settings | {"structured": ours.structured(prompts, max_tokens, max(concurrent, 1), on_progress)}
    runs = [(ours, mode) for mode in ("auto", "off", *(str(resolve_depth(depth)) for depth in dict.fromkeys(depths)))]
    stock = [Contender(TRANSFORMERS, name, model, draft, device) for name in ("float32", "bfloat16") if transformers]
    stock_modes = ["plain", "prompt lookup"]
    if stock and draft != "lookup":
        from vla_runtime.models.heads.formats import names_head  # It brings torch, which only the workers need.

        stock_modes += [] if names_head(draft) else ["assisted"]
    runs += [(who, mode) for who in stock for mode in stock_modes]
    runs += [(Contender(url), "as served") for url in dict.fromkeys(peer_urls)]
    asked = [("chat", prompt) for prompt in CHAT] if spec_bench is None else read_spec_bench(spec_bench)
    tasks = [(group, [prompt]) for group, prompt in asked[:prompts]]
    if concurrent:  # numbered, so that no cache has seen them
        tasks.append((TOGETHER, [f"{n + 1}. {CHAT[n % len(CHAT)]}" for n in range(concurrent)]))
    results: dict[Run, list[Timed]] = defaultdict(list)
    with ExitStack() as stack:
        workers = {who: stack.enter_context(worker_pool(1)) for who in (ours, *stock)}

        def timed(who: Contender, *arguments: Any) -> Timed:
            return who.time(*arguments) if who.is_server else workers[who].submit(who.time, *arguments).result()

        for who, mode in reversed(runs):  # loads and warms up; a wrong URL shows first
            timed(who, mode, ["Hello"], 2)
        for done, (group, texts) in enumerate(tasks):  # all take each in turn, so that noise falls on all alike
            for who, mode in runs[done % len(runs) :] + runs[: done % len(runs)]:
                if group != TOGETHER or who.runtime != TRANSFORMERS:
                    results[who, mode].append(timed(who, mode, texts, max_tokens))
            on_progress("prompts", done + 1, len(tasks))
        limit = workers[ours].submit(ours.limits).result()
        draft_step = workers[ours].submit(ours.draft_step, limit["bandwidth_gb_per_s"]).result()
        alone = [prompt for _, prompt in asked[:prompts]]
        lossy = (
            {"int8_quality": workers[ours].submit(ours.quality, alone, max_tokens).result()} if dtype == "int8" else {}
        )
    settings = {"model": model, "draft": draft, "prompts": len(tasks) - bool(concurrent), "max_tokens": max_tokens}
    reference = results[(stock[0], "plain") if stock else (ours, "off")]
    figures = _figures(results, [group for group, _ in tasks], reference, limit)
    return settings | figures | {"draft_step": draft_step} | lossy


def plot(figures: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    if "structured" in figures:  # Its table says it all.
        return
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes, groups, runs = figure.subplots(), [row["group"] for row in figures["groups"]], figures["runs"]
    for number, run in enumerate(runs):
        speeds = run["by_group"]
        places = [groups.index(group) + 0.8 * (number + 0.5) / len(runs) - 0.4 for group in speeds]
        who = {OURS: f"{OURS}, ", TRANSFORMERS: f"{TRANSFORMERS} {run['dtype']}, "}.get(run["runtime"], "")
        axes.bar(places, list(speeds.values()), 0.8 / len(runs), label=who + run["mode"])
    axes.set_xticks(range(len(groups)), groups, parse_math=False)
    axes.set(ylabel="tokens/s, the prompt's pass included")
    for text in axes.legend(fontsize=8).get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=110)


def _figures(
    results: dict[Run, list[Timed]], groups: list[str], reference: list[Timed], limit: dict[str, float]
) -> dict[str, Any]:
    rows = [_row(who, mode, own, groups, reference) for (who, mode), own in results.items()]
    auto, off, *_ = rows
    peers = [row for row in rows if row["runtime"] != OURS]
    by_group = []
    for group, speed in auto["by_group"].items():
        best = max((row["by_group"].get(group, 0) for row in peers), default=0)
        by_group.append(
            {"group": group, "auto": speed, "best_peer": best or None, "ratio": speed / best if best else None}
        )
    best = max((row["tokens_per_second"] for row in peers), default=None)
    return {
        "runs": rows,
        "groups": by_group,
        "auto_over_best_peer": best and auto["tokens_per_second"] / best,
        "plain_decoding_limit": limit,
        "off_over_limit": off["tokens_per_second"] / limit["tokens_per_second"],
    }


def _row(who: Contender, mode: str, own: list[Timed], groups: list[str], reference: list[Timed]) -> dict[str, Any]:
    alone = [run for run, group in zip(own, groups, strict=False) if group != TOGETHER]
    answers, theirs = [run.answers[0] for run in alone], [run.answers[0] for run in reference]
    passes = sum(answer.passes or 0 for answer in answers)
    by_group = {name: [run for run, group in zip(own, groups, strict=False) if group == name] for name in groups}
    return {
        "runtime": who.runtime,
        "dtype": who.dtype,
        "mode": who.served_as() if who.is_server else mode,
        "tokens_per_second": _speed(alone),
        "tokens_per_pass": sum(answer.tokens for answer in answers) / passes if passes else None,
        "prompt_tokens": sum(answer.prompt_tokens for answer in answers),
        "prompts_equal_to_plain": sum(a.text.strip() == b.text.strip() for a, b in zip(answers, theirs, strict=False)),
        "process_peak_gb": own[-1].peak_gb,
        "by_group": {name: _speed(runs) for name, runs in by_group.items() if runs},
    }


def _speed(runs: list[Timed]) -> float:
    return sum(answer.tokens for run in runs for answer in run.answers) / sum(run.seconds for run in runs)
