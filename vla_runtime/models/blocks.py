"""Which blocks of the KV cache belong to which sequences. `backends/cache.py` holds the tensors."""

import heapq
from collections import Counter, OrderedDict

from vla_runtime.backends.batch import BLOCK_TOKENS, BlockTable


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockPool:
    """A full block is known by a key of all tokens up to its end, and outlives its sequence while there is room.

    The pool grows, up to its limit, only when running sequences need more: idle blocks never make it grow.
    """

    def __init__(self, limit_blocks: int = 2**31, start_blocks: int = 0) -> None:
        self.limit_blocks, self.capacity_blocks = limit_blocks, min(start_blocks, limit_blocks)
        self._free = list(range(self.capacity_blocks))  # a heap: low numbers first tends to give a sequence one run
        self._users: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # known by key but unused; the first is evicted first
        self._blocks_by_key: dict[bytes, int] = {}
        self._keys_by_block: dict[int, bytes] = {}

    @property
    def used_blocks(self) -> int:
        return len(self._users)

    def reserve(self, table: BlockTable, tokens: int, spare_blocks: int = 0) -> bool:
        """Makes room for `tokens` in all, unless that would leave less than `spare_blocks` for others."""
        if tokens <= len(table.blocks) * BLOCK_TOKENS:
            return True
        missing = blocks_for(tokens) - len(table.blocks)
        needed = self.used_blocks + missing
        if needed + spare_blocks > self.limit_blocks:
            return False
        if needed > self.capacity_blocks:
            capacity = min(max(2 * self.capacity_blocks, needed), self.limit_blocks)
            self._free += range(self.capacity_blocks, capacity)
            self.capacity_blocks = capacity
        for _ in range(missing):
            block = heapq.heappop(self._free) if self._free else self._evict()
            self._users[block] = 1
            table.blocks.append(block)
        return True

    def share(self, table: BlockTable, keys: list[bytes]) -> None:
        """Takes over the blocks that are known by these keys, and makes known those that the table has filled."""
        for index in range(table.shared, len(keys)):
            end = (index + 1) * BLOCK_TOKENS
            if (known := self._blocks_by_key.get(keys[index])) is not None:
                self._users[known] += 1
                self._idle.pop(known, None)
                for own in table.blocks[index : index + 1]:
                    self._drop(own)
                table.blocks[index : index + 1] = [known]
                table.length = max(table.length, end)
            elif end <= table.length:
                self._blocks_by_key[keys[index]] = table.blocks[index]
                self._keys_by_block[table.blocks[index]] = keys[index]
            else:
                return
            table.shared += 1

    def forget(self, table: BlockTable) -> None:
        """No later sequence will take its blocks over."""
        for block in table.blocks:
            if (key := self._keys_by_block.pop(block, None)) is not None:
                del self._blocks_by_key[key]

    def release(self, table: BlockTable) -> None:
        for block in reversed(table.blocks):  # so that a prefix's end is evicted before its start
            self._drop(block)
        table.blocks, table.length, table.shared = [], 0, 0

    def _drop(self, block: int) -> None:
        self._users[block] -= 1
        if self._users[block] == 0:
            del self._users[block]
            if block in self._keys_by_block:
                self._idle[block] = None
            else:
                heapq.heappush(self._free, block)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._blocks_by_key[self._keys_by_block.pop(block)]
        return block
