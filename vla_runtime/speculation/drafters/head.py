"""Drafts with a head, from the states that the target has left in its cache."""

from collections.abc import Generator
from dataclasses import dataclass, field

from vla_runtime.backends.batch import BLOCK_TOKENS, BlockTable
from vla_runtime.backends.cache import KVCache
from vla_runtime.models import budget
from vla_runtime.models.blocks import BlockPool, blocks_for
from vla_runtime.models.heads.network import HeadNetwork
from vla_runtime.models.heads.passes import ENTRY_ROWS, Candidates, Entries, context_rows, make_passes
from vla_runtime.models.model import Model, Progress
from vla_runtime.models.sampling import noise_key
from vla_runtime.speculation.sequence import SHORT_ROWS, Sequence

SLICED_ENTRY_ROWS = 64  # Beside robots, a long prompt is caught up with in calls of this size.


@dataclass
class Cached:
    table: BlockTable = field(default_factory=BlockTable)
    settled: int = 0  # So many entries were made from the target's true states. The others are made again.
    # The tokens that were accepted from a tree's branch are fed to the target again. Until then, the state of the
    # token at each of these places lies at another place of the target's table.
    displaced: dict[int, int] = field(default_factory=dict)


class HeadDrafter:
    """Its cache catches up with a sequence only when it is asked to draft, however long ago it last did."""

    def __init__(self, head: HeadNetwork, target: Model, max_batch: int) -> None:
        self.head = head
        self.busy_s = 0.0  # The time that all its passes have taken so far.
        self.draft_s = 0.0  # What the last draft took, without any catching up before it.
        self.clock = target.clock
        self._entry_s = 0.0
        self._cached: dict[Sequence, Cached] = {}
        self._preempted_at: dict[Sequence, int] = {}  # In passes.
        room = head.room(max(head.levels))
        blocks = target.pool.limit_blocks + max_batch * blocks_for(room)
        is_fixed = budget.is_allocated_once(target.network)
        self.pool = BlockPool(blocks, blocks if is_fixed else target.pool.capacity_blocks)
        self._cache = KVCache(head.cache_shapes, target.device, target.dtype, self._slots())
        with budget.memory_for("the head's cache and its passes", target.device, "Lower --max-batch or --kv-cache-mb."):
            self._passes = make_passes(head, self._cache, target.cache, target.context_tokens + room, max_batch)

    def is_ready(self, sequence: Sequence) -> bool:
        """It needs the target's states, which a sequence lacks until its first pass, and again after a preemption."""
        if sequence.passes == self._preempted_at.get(sequence, 0) or not sequence.table.length:
            return False
        cached = self._cached.get(sequence)
        return sequence.uncached <= SHORT_ROWS + (0 if cached is None else len(cached.displaced))

    def note_path(self, sequence: Sequence, root: int, rows: list[int]) -> None:
        """After a tree has been verified: the place of its root, and the rows that were accepted, the root's first."""
        cached = self._cached.setdefault(sequence, Cached())
        cached.displaced = {root + depth: root + row for depth, row in enumerate(rows) if row != depth}

    def draft(
        self, sequences: list[Sequence], levels: int, least: float, sliced: bool
    ) -> Generator[Progress, None, dict[Sequence, Candidates]]:
        """A sequence for which its cache has no room is left out. Paths less likely than `least` need not go deeper."""
        wanted = {sequence: own for sequence in sequences if (own := self._entries(sequence, levels)) is not None}
        if not wanted:
            return {}
        self._cache.slots = self._slots()
        entries = list(wanted.values())
        if sum([len(own.tokens) for own in entries]) > context_rows(len(entries)):
            yield from self._catch_up(entries, sliced)
        began = self.clock()
        candidates = yield from self._passes.draft(entries, levels, least)
        self.draft_s = self.clock() - began
        self.busy_s += self.draft_s
        return dict(zip(wanted, candidates, strict=True))

    def release(self, sequence: Sequence) -> None:
        if sequence.finish_reason is None:
            self._preempted_at[sequence] = sequence.passes
        else:
            self._preempted_at.pop(sequence, None)
        if (cached := self._cached.pop(sequence, None)) is not None:
            if sequence.finish_reason == "error":
                self.pool.forget(cached.table)
            self.pool.release(cached.table)

    def _entries(self, sequence: Sequence, levels: int) -> Entries | None:
        cached = self._cached.setdefault(sequence, Cached())
        table = cached.table
        count = sequence.length - 1
        table.length = min(cached.settled, count - 1)  # The draft starts from the last entry, so that is always made.
        if (shareable := (count - 1) // BLOCK_TOKENS) > table.shared:
            self.pool.share(table, _block_keys(sequence, shareable))
        cached.settled = table.length
        if not self.pool.reserve(table, count + self.head.room(levels)):
            return None
        known = sequence.table.length
        places = list(range(table.length, min(known, count)))
        cached.settled += len(places)
        for place in range(cached.settled, count):
            if place in cached.displaced and place == cached.settled:
                cached.settled += 1
            # The target has not yet seen a token that the grammar fixed, so the state before it stands in.
            places.append(cached.displaced.get(place, places[-1] if places else known - 1))
        entries = Entries(table, sequence.head_tokens(table.length + 1, count + 1), sequence.table.slots(places))
        if (sampling := sequence.sampling).temperature:
            entries.temperature = sampling.temperature
            entries.noise_keys = [noise_key(sampling.seed, len(sequence.output) + level) for level in range(levels)]
        return entries

    def _catch_up(self, entries: list[Entries], sliced: bool) -> Generator[Progress, None, None]:
        """Writes all but each sequence's last entry."""
        most_rows = SLICED_ENTRY_ROWS if sliced else ENTRY_ROWS
        while any(len(own.tokens) > 1 for own in entries):
            parts = []
            room = most_rows
            for own in entries:
                if (rows := min(len(own.tokens) - 1, room)) > 0:
                    parts.append(Entries(own.table, own.tokens[:rows], own.slots[:rows]))
                    del own.tokens[:rows], own.slots[:rows]
                    room -= rows
            if sliced:
                yield self._entry_s * (most_rows - room)
            began = self.clock()
            self._passes.write_entries(parts)
            seconds = self.clock() - began
            self.busy_s += seconds
            self._entry_s = seconds / (most_rows - room)

    def _slots(self) -> int:
        return max(self.pool.capacity_blocks, 1) * BLOCK_TOKENS


def _block_keys(sequence: Sequence, count: int) -> list[bytes]:
    """A block's last entry also depends on the token after the block."""
    keys = sequence.block_keys()[:count]
    following = sequence.tokens[BLOCK_TOKENS::BLOCK_TOKENS] if keys else []
    return [b"%b%x" % pair for pair in zip(keys, following, strict=False)]
