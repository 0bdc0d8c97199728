"""Tokens per pass on recorded episodes, whose actions stand in for a target's output through each codec.

A recording has no previous chunk and no predictions past a miss, other than the answer itself. So a drafter sees only
the chunk's verified tokens and, in the rows that say so, the actions before its first tick.

The rows `repeat`, `extrapolate` and `lookup` are baselines: the last value, the last move, and the text drafter.
`action` is the runtime's drafter, and `tree` spends the same depth on a tree, whose chances it learns as the replay
goes on. A codec's `module:factory` is called with `low`, `high` and `chunk_steps`, and with `others`, the episodes to
fit on, if it names them.
"""

import sys
from collections import Counter, abc, defaultdict
from typing import Any, cast

import numpy as np

from vla_runtime.bench.recorded_actions import read_episodes
from vla_runtime.common import plugins
from vla_runtime.common.progress import OnProgress
from vla_runtime.config import resolve_depth
from vla_runtime.contracts import ActionCodec, Floats
from vla_runtime.errors import InputError
from vla_runtime.speculation import verification
from vla_runtime.speculation.acceptance import Acceptance
from vla_runtime.speculation.draft import Draft
from vla_runtime.speculation.drafters import trees
from vla_runtime.speculation.drafters.actions import ActionDrafters
from vla_runtime.speculation.drafters.lookup import LookupDrafter
from vla_runtime.speculation.sequence import Drafter, Sequence

CHUNK_STEPS = 16
FOLDS = 5  # a codec that is fitted never sees the fifth of the episodes that it spells


class SimpleDrafter:
    """The baseline for one token a value: each axis repeats its last value, or with a `pace` of 1, its last move."""

    def __init__(self, codec: ActionCodec, axes: int, pace: int) -> None:
        self._codec, self._axes, self._pace = codec, axes, pace

    def propose(self, sequence: Sequence, depth: int) -> Draft:
        tokens, axes, end = list(sequence.output), self._axes, len(sequence.output) + depth
        while len(tokens) < end and (allowed := self._codec.allowed(tokens)):
            last = tokens[-axes] if len(tokens) >= axes else allowed[0]
            move = last - tokens[-2 * axes] if len(tokens) >= 2 * axes else 0
            tokens.append(min(max(last + self._pace * move, allowed[0]), allowed[-1]))
        return Draft("simple", tokens[len(sequence.output) :])

    def observe(self, sequence: Sequence, predicted: list[int]) -> None:
        pass


def measure(
    *,
    on_progress: OnProgress,
    dataset: str,
    episodes: int = 20,
    depths: abc.Sequence[int] = (12,),
    codecs: abc.Sequence[str] = ("bins", "integers", "fast"),
    fast_tokenizer: str | None = None,
) -> dict[str, Any]:
    tried = sorted({resolve_depth(depth) or 0 for depth in depths})
    recorded = [actions for actions in read_episodes(dataset, episodes) if len(actions) >= CHUNK_STEPS]
    if not recorded:
        raise InputError(f"{dataset} has no episode of {CHUNK_STEPS} frames or more among its first {episodes}.")
    rows = [row for name in dict.fromkeys(codecs) for row in _rows(name, recorded, tried, fast_tokenizer, on_progress)]
    return {
        "dataset": dataset,
        "episodes": len(recorded),
        "chunks": sum(len(actions) // CHUNK_STEPS for actions in recorded),
        "chunk_steps": CHUNK_STEPS,
        "axes": recorded[0].shape[1],
        "replay": rows,
    }


class TreeDrafter:
    """Spends the depth on a tree. What it learns of its categories, it learns from tokens that have been verified."""

    def __init__(self, drafter: trees.Branching, acceptance: Acceptance) -> None:
        self._drafter, self._acceptance, self._known = drafter, acceptance, 0

    def propose(self, sequence: Sequence, depth: int) -> Draft:
        trees.learn(self._drafter, sequence.output, len(sequence.output) - self._known, self._acceptance)
        self._known = len(sequence.output)
        return trees.grow(self._drafter, sequence.output, self._acceptance, depth, depth)[0]

    def observe(self, sequence: Sequence, predicted: list[int]) -> None:
        pass


def replay(codec: ActionCodec, target: list[int], drafter: Drafter, depth: int) -> Sequence:
    """Verifies drafts as the token runner does, for a target that says these tokens."""
    sequence = Sequence(prompt=[], max_tokens=len(target), grammar=codec.allowed)
    sequence.follow_grammar()
    while sequence.finish_reason is None:
        proposed = drafter.propose(sequence, depth)
        draft, allowed = verification.prune(sequence, proposed, depth, sys.maxsize, sys.maxsize)
        # A row that lies past the target's end follows a wrong token, so what it chooses is never read.
        rest = target[len(sequence.output) :]
        chosen = [rest[min(len(path), len(rest) - 1)] for path in draft.paths()]
        verification.commit(sequence, draft, allowed, chosen)
    return sequence


def _rows(
    name: str, recorded: list[Floats], depths: list[int], fast_tokenizer: str | None, on_progress: OnProgress
) -> list[dict[str, Any]]:
    everything, folds = np.concatenate(recorded), min(FOLDS, len(recorded))
    shape = everything.min(axis=0), everything.max(axis=0), CHUNK_STEPS
    chunks = []  # each with its codec, its tokens and the actions before it
    for fold in range(folds):
        others = [actions for number, actions in enumerate(recorded) if number % folds != fold]
        codec = plugins.make("codec", name, *shape, others=others, fast_tokenizer=fast_tokenizer)
        for actions in recorded[fold::folds]:
            for start in range(0, len(actions) - CHUNK_STEPS + 1, CHUNK_STEPS):
                chunks.append((codec, codec.encode(actions[start : start + CHUNK_STEPS]), actions[:start]))
    one_token_a_value = all(len(target) == CHUNK_STEPS * everything.shape[1] for _, target, _ in chunks)
    counts: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
    learnt: dict[tuple[int, str], Acceptance] = defaultdict(Acceptance)
    for done, (codec, target, played) in enumerate(chunks, 1):
        for depth in depths:
            for label, drafter in _drafters(codec, played, one_token_a_value).items():
                if label.startswith("tree"):
                    drafter = TreeDrafter(cast(trees.Branching, drafter), learnt[depth, label])
                sequence = replay(codec, target, drafter, depth)
                counts[depth, label].update(tokens=sequence.chosen_tokens, passes=sequence.passes)
        on_progress(name, done, len(chunks))
    return [
        {
            "codec": name,
            "depth": depth,
            "drafter": label,
            "tokens_per_chunk": own["tokens"] / len(chunks),
            "passes_per_chunk": own["passes"] / len(chunks),
            "tokens_per_pass": own["tokens"] / own["passes"],
        }
        for (depth, label), own in counts.items()
    ]


def _drafters(codec: ActionCodec, played: Floats, one_token_a_value: bool) -> dict[str, Drafter]:
    drafters: dict[str, Drafter] = {"lookup": LookupDrafter()}
    if one_token_a_value:
        axes = played.shape[1]
        drafters = {"repeat": SimpleDrafter(codec, axes, 0), "extrapolate": SimpleDrafter(codec, axes, 1)}
    nothing = played[:0]
    drafter_for = ActionDrafters(codec, played.shape[1]).for_chunk
    for kind in ("action", "tree") if hasattr(drafter_for(nothing), "options") else ("action",):
        drafters |= {kind: drafter_for(nothing), f"{kind}, played": drafter_for(nothing, played)}
    return drafters
