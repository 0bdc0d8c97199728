"""Continuous batching: which sequences are in the next pass, and with how many rows. It does no tensor work."""

from collections.abc import Callable
from operator import attrgetter

from vla_runtime.backends.batch import BLOCK_TOKENS
from vla_runtime.models.blocks import BlockPool
from vla_runtime.speculation.sequence import SHORT_ROWS, Sequence
from vla_runtime.speculation.stats import Stats

WEIGHT = attrgetter("weight")


class Batcher:
    """The heavier go first, and among equals the older. When memory runs out, the last are preempted.

    They are recomputed later, to the same output. The first can always run, since a context fits in the budget.
    """

    def __init__(self, pool: BlockPool, max_batch: int, stats: Stats) -> None:
        self.sequences: list[Sequence] = []  # The unfinished ones, by age.
        self._pool = pool
        self._max_batch = max_batch
        self._stats = stats
        self.on_release: Callable[[Sequence], None] = lambda _: None

    def admit(self) -> list[Sequence]:
        """The sequences for the next pass, each with room for all its tokens so far."""
        queue = sorted(self.sequences, key=WEIGHT, reverse=True)
        batch: list[Sequence] = []
        coming: set[bytes] = set()  # The keys of the blocks that those in the batch are about to fill.
        for place, sequence in enumerate(queue):
            if len(batch) == self._max_batch:
                break
            table = sequence.table
            was_cached = table.length
            unfilled = [] if sequence.prompt_ids is None else self._share_prefix(sequence)
            # A sequence waits for a block that another is about to fill, and then takes it over.
            waits = bool(unfilled) and unfilled[0] in coming
            if not waits and sequence.length > len(table.blocks) * BLOCK_TOKENS:
                # A newcomer leaves a block for each sequence ahead of it, or it would be the next to be preempted.
                spare_blocks = 0 if was_cached else len(batch)
                if not self._make_room(sequence, queue[place + 1 :], spare_blocks):
                    if not was_cached:
                        self._pool.release(table)
                    break
            if table.length > was_cached and sequence.passes == 0:
                reused = min(table.length - was_cached, sequence.prompt_length - sequence.reused_tokens)
                sequence.reused_tokens += reused
                self._stats.reused_tokens += reused
            if not waits:
                batch.append(sequence)
                coming.update(unfilled)
        return batch

    def retire(self) -> None:
        if finished := [sequence for sequence in self.sequences if sequence.finish_reason is not None]:
            self.sequences = [sequence for sequence in self.sequences if sequence.finish_reason is None]
            for sequence in finished:
                self._release(sequence)

    def _share_prefix(self, sequence: Sequence) -> list[bytes]:
        """Takes over the blocks that others have cached. Returns the keys of the full blocks that it still lacks."""
        keys = sequence.block_keys()
        self._pool.share(sequence.table, keys)
        return keys[sequence.table.length // BLOCK_TOKENS :]

    def _make_room(self, sequence: Sequence, behind: list[Sequence], spare_blocks: int) -> bool:
        while not self._pool.reserve(sequence.table, sequence.length, spare_blocks):
            if (last := next((other for other in reversed(behind) if other.table.blocks), None)) is None:
                return False
            self._release(last)
            self._stats.preemptions += 1
        return True

    def _release(self, sequence: Sequence) -> None:
        if sequence.finish_reason == "error":  # NaN gets past a mask, into the rows before it.
            self._pool.forget(sequence.table)
        else:
            self._pool.share(sequence.table, sequence.block_keys()[: sequence.table.length // BLOCK_TOKENS])
        self._pool.release(sequence.table)
        self.on_release(sequence)


def chunk_prefills(uncached: dict[Sequence, int], prefill_rows: int) -> dict[Sequence, int]:
    """Every sequence that is decoding gets its rows, and long prompts share `prefill_rows`.

    The first prompt gets at least half, so that it ends. The rest goes to the shortest, so that they do not wait.
    A two-way prompt cannot be cut: it goes in whole if it is the first or if there is room, and otherwise waits.
    """
    rows = {sequence: count for sequence, count in uncached.items() if count <= SHORT_ROWS}
    prompts = [sequence for sequence in uncached if sequence not in rows]
    first = prompts[0]
    rows[first] = uncached[first] if first.two_way else min(uncached[first], -(-prefill_rows // 2))
    prefill_rows = max(prefill_rows - rows[first], 0)
    for sequence in sorted(prompts, key=lambda sequence: uncached[sequence] - rows.get(sequence, 0)):
        more = min(uncached[sequence] - rows.get(sequence, 0), prefill_rows)
        if more and (more == uncached[sequence] or not sequence.two_way):
            rows[sequence] = rows.get(sequence, 0) + more
            prefill_rows -= more
    return rows
