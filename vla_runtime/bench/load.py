"""Text under load: the planner against every fixed depth, and batches against transformers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

from vla_runtime.bench import batched_peer
from vla_runtime.bench.contest import Ask, Contestant, contest
from vla_runtime.bench.prompts import CHAT, EASY, HARD, read_spec_bench
from vla_runtime.common.progress import OnProgress
from vla_runtime.common.workers import worker_pool
from vla_runtime.config import Batching, Placement, resolve_depth
from vla_runtime.errors import InputError
from vla_runtime.text.model import DEFAULT_MODEL, TextModel
from vla_runtime.text.settings import Settings

AUTO, USELESS = "auto", "auto, useless drafters"
PEER_REQUESTS, PEER_ROUNDS = 16, 2


def measure(
    *,
    on_progress: OnProgress,
    model: str = DEFAULT_MODEL,
    draft: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    spec_bench: str | None = None,
    loads: Sequence[int] = (1, 2, 4, 8, 16, 32),
    mix_loads: Sequence[int] = (2, 8),
    depths: Sequence[int] = (1, 2, 4),
    requests: int = 8,
    max_tokens: int = 48,
    peer: bool = True,
    device: str = "auto",
    dtype: str = "auto",
    portable: bool = False,
    backend: str = "auto",
) -> dict[str, Any]:
    if not all(1 <= load <= Batching.max_batch for load in (*loads, *mix_loads)):
        raise InputError(f"A load must be from 1 to {Batching.max_batch} concurrent requests.")
    depths = sorted({depth for depth in map(resolve_depth, depths) if depth})
    greedy, numbers = Settings(max_tokens=max_tokens, seed=0), count(1)
    texts = [text for _, text in read_spec_bench(spec_bench)] if spec_bench else CHAT
    chat = _asks([(text, greedy) for text in texts], numbers)
    pairs = zip(EASY, HARD, strict=True)
    mix = _asks([one for a, b in pairs for one in ((a, greedy), (b, replace(greedy, temperature=1.0)))], numbers)
    loaded = TextModel.load(model, draft, Placement(device=device, dtype=dtype, portable=portable, backend=backend))
    contestants = _contestants(loaded, depths)
    rounds = [("chat", chat, load) for load in loads] + [("mix", mix, load) for load in mix_loads]
    runs, verdicts = [], []
    for done, (prompts, asks, load) in enumerate(rounds, 1):
        rows = contest(contestants, list(islice(asks, max(requests, 2 * load))), load)
        runs += [{"prompts": prompts, **row} for row in rows]
        verdicts.append({"prompts": prompts, "concurrent": load, **_verdict(rows)})
        on_progress("loads", done, len(rounds))
    figures = {"model": model, "draft": draft, "spec_bench": spec_bench, "max_tokens": max_tokens, "runs": runs}
    auto = next(contestant for contestant in contestants if contestant.name == AUTO)
    return (
        figures
        | {"planner": verdicts}
        | (_against_transformers(auto, chat, greedy, model, device, on_progress) if peer else {})
    )


def _asks(kinds: list[tuple[str, Settings]], numbers: Iterator[int]) -> Iterator[Ask]:
    """Numbered, so that none finds its prompt in the cache; with limits 0.5 to 1.5 times the mean, against waves."""
    for (text, settings), number in zip(cycle(kinds), numbers, strict=False):
        limit = max(settings.max_tokens * (2 + number * 3 % 5) // 4, 1)
        yield Ask(f"{number}. {text}", replace(settings, seed=number, max_tokens=limit))


def _contestants(model: TextModel, depths: list[int]) -> list[Contestant]:
    plain = replace(model, draft_network=None, head=None)
    return [
        Contestant("off", plain, 0),
        *(
            Contestant(f"model {depth}", model, depth)
            for depth in depths
            if (model.draft_network or model.head) is not None
        ),
        *(Contestant(f"lookup {depth}", plain, depth) for depth in depths),
        Contestant(AUTO, model, "auto"),
        Contestant(USELESS, model, "auto", useless=True),
    ]


def _verdict(rows: list[dict[str, Any]]) -> dict[str, Any]:
    speeds = {row["mode"]: row["tokens_per_second"] for row in rows}
    auto, useless = speeds.pop(AUTO), speeds.pop(USELESS)
    best = max(speeds, key=speeds.__getitem__)
    return {
        "best_fixed": best,
        "auto_over_best_fixed": auto / speeds[best],
        "auto_over_off": auto / speeds["off"],
        "useless_over_off": useless / speeds["off"],
    }


def _against_transformers(
    ours: Contestant, asks: Iterator[Ask], settings: Settings, model: str, device: str, on_progress: OnProgress
) -> dict[str, Any]:
    """All requests arrive at once and have the same limit, which suits a padded batch best."""
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0])  # tokens, seconds
    peers = [(dtype, mode) for dtype in ("float32", "bfloat16") for mode in batched_peer.MODES]
    with worker_pool(1) as worker:
        for dtype, mode in peers:  # loads and warms up
            worker.submit(batched_peer.time_batch, model, device, dtype, mode, ["Hello"], 2).result()
        for done in range(1, PEER_ROUNDS + 1):
            batch = [replace(ask, settings=settings) for ask in islice(asks, PEER_REQUESTS)]
            contest([ours], batch, PEER_REQUESTS)
            timed = {"vla-runtime": (sum(len(job.token_ids) for job in ours.jobs), ours.seconds)}
            for dtype, mode in peers:
                arguments = model, device, dtype, mode, [ask.text for ask in batch], settings.max_tokens
                timed[f"transformers, {dtype}, {mode}"] = worker.submit(batched_peer.time_batch, *arguments).result()
            for name, figures in timed.items():
                totals[name] = [total + figure for total, figure in zip(totals[name], figures, strict=True)]
            on_progress("rounds against transformers", done, PEER_ROUNDS)
    speeds = {name: tokens / seconds for name, (tokens, seconds) in totals.items()}
    rows = [{"runtime": name, "tokens_per_second": speed} for name, speed in speeds.items()]
    return {"batch_of_16": rows, "auto_over_best_transformers": speeds.pop("vla-runtime") / max(speeds.values())}


def plot(figures: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes, lines = figure.subplots(), defaultdict(list)
    for row in figures["runs"]:
        if row["prompts"] == "chat" and row["mode"] != USELESS:
            lines[row["mode"]].append((row["each_request"], row["tokens_per_second"], row["concurrent"]))
    for mode, points in lines.items():
        style: dict[str, Any] = {"color": "black", "linewidth": 2.5} if mode == AUTO else {"linewidth": 1}
        axes.plot(*list(zip(*points, strict=True))[:2], "--." if "lookup" in mode else "-o", label=mode, **style)
    for x, y, load in lines[AUTO]:
        axes.annotate(str(load), (x, y), xytext=(6, 6), textcoords="offset points")
    axes.set(xlabel="Tokens per second for each request, its prompt included", ylabel="Tokens per second in all")
    axes.set(xlim=0, ylim=0, title="Throughput against speed, by concurrent requests")
    axes.legend(ncols=2)
    figure.savefig(path, dpi=100)
