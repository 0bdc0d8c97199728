"""Who is in the next pass, and with how many rows. It does no tensor work."""

from collections.abc import Callable

from vla_runtime.decode.blocks import BLOCK_TOKENS, BlockPool
from vla_runtime.decode.sequence import Sequence
from vla_runtime.decode.stats import Stats

SHORT_ROWS = 8  # this few, such as a token and those that its grammar fixed, are no prefill


class Scheduler:
    """The heavier go first, and among equals the older. When memory runs out the last give theirs up.

    They are recomputed later, to the same output. The first can always run, since a context fits in the budget.
    """

    def __init__(self, pool: BlockPool, max_batch: int, stats: Stats, on_release: Callable[[Sequence], None]) -> None:
        self.sequences: list[Sequence] = []  # the unfinished ones, by age
        self._pool, self._max_batch, self._stats, self._on_release = pool, max_batch, stats, on_release

    def admit(self) -> list[Sequence]:
        """The sequences for the next pass, each with room for all its tokens so far."""
        queue = sorted(self.sequences, key=lambda sequence: -sequence.weight)
        batch: list[Sequence] = []
        coming: set[bytes] = set()  # blocks that those in the batch are about to fill
        for place, sequence in enumerate(queue):
            if len(batch) == self._max_batch:
                break
            table, keys, cached = sequence.table, sequence.block_keys(), sequence.table.length
            self._pool.share(table, keys)
            unfilled = keys[table.length // BLOCK_TOKENS :]
            follows = bool(unfilled) and unfilled[0] in coming  # then it waits, and takes that block over
            if not follows and not self._make_room(sequence, queue[place + 1 :], len(batch) if cached == 0 else 0):
                if cached == 0:
                    self._pool.release(table)
                break
            if sequence.passes == 0:
                reused = min(table.length - cached, sequence.prompt_length - sequence.reused_tokens)
                sequence.reused_tokens += reused
                self._stats.reused_tokens += reused
            if not follows:
                batch.append(sequence)
                coming.update(unfilled)
        return batch

    def retire(self) -> None:
        for sequence in self.sequences:
            if sequence.finish_reason is not None:
                self._release(sequence)
        self.sequences = [sequence for sequence in self.sequences if sequence.finish_reason is None]

    def _make_room(self, sequence: Sequence, behind: list[Sequence], spare_blocks: int) -> bool:
        """A newcomer leaves a block for each sequence ahead, or it would be the next to give its own up."""
        while not self._pool.reserve(sequence.table, sequence.length, spare_blocks):
            if (last := next((other for other in reversed(behind) if other.table.blocks), None)) is None:
                return False
            self._release(last)
            self._stats.preemptions += 1
        return True

    def _release(self, sequence: Sequence) -> None:
        if sequence.finish_reason == "error":  # NaN gets past a mask, into the rows before it
            self._pool.forget(sequence.table)
        else:
            self._pool.share(sequence.table, sequence.block_keys()[: sequence.table.length // BLOCK_TOKENS])
        self._pool.release(sequence.table)
        self._on_release(sequence)


def share_rows(batch: list[Sequence], prefill_rows: int) -> dict[Sequence, int]:
    """Every sequence that is decoding gets its rows, and long prompts share `prefill_rows`.

    The first prompt gets at least half, so that it ends. The rest goes to the shortest, so that they do not wait.
    A two-way prompt cannot be cut: it goes in whole if it is the first or if there is room, and otherwise waits.
    """
    rows = {sequence: sequence.uncached for sequence in batch if sequence.uncached <= SHORT_ROWS}
    if prompts := [sequence for sequence in batch if sequence not in rows]:
        first = prompts[0]
        rows[first] = first.uncached if first.two_way else min(first.uncached, -(-prefill_rows // 2))
        prefill_rows = max(prefill_rows - rows[first], 0)
        for sequence in sorted(prompts, key=lambda sequence: sequence.uncached - rows.get(sequence, 0)):
            more = min(sequence.uncached - rows.get(sequence, 0), prefill_rows)
            if more and (more == sequence.uncached or not sequence.two_way):
                rows[sequence] = rows.get(sequence, 0) + more
                prefill_rows -= more
    return rows
