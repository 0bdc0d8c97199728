"""Measures what one policy's chunks cost, for admission and for /metrics."""

from collections import Counter

from vla_runtime.contracts import ActionChunk

CHUNKS_REMEMBERED = 200


class LoadMeter:
    def __init__(self) -> None:
        self.robots = 0
        self.outcomes: Counter[str] = Counter()
        self._busy_s = 0.0  # This and the count of chunks fade together.
        self._chunks = 0.0
        self._unfinished_s = 0.0
        self.tokens = 0.0  # This and the two below fade too, but start from nothing after the warm-up.
        self.passes = 0.0
        self.counted_chunks = 0.0

    @property
    def chunk_s(self) -> float:
        return self._busy_s / self._chunks if self._chunks else 0.0

    def start_from(self, chunk_s: float | None) -> None:
        """Forgets the warm-up's own chunks, and takes its estimate if it made one."""
        self.outcomes.clear()
        self.tokens = self.passes = self.counted_chunks = 0.0
        self._chunks = 0.0 if chunk_s is None else CHUNKS_REMEMBERED / 2
        self._busy_s = self._chunks * (chunk_s or 0.0)
        self._unfinished_s = 0.0

    def add_time(self, seconds: float) -> None:
        self._unfinished_s += seconds

    def end_chunk(self, last: ActionChunk) -> None:
        """Time counts once it has led to a chunk, and only so much: a process that was frozen has not become slower."""
        self.outcomes["done" if last.fault is None else "fault"] += 1
        if last.fault is None:
            seconds = min(self._unfinished_s, (20 + self.robots) * self.chunk_s) if self._chunks else self._unfinished_s
            kept = 1 - 1 / CHUNKS_REMEMBERED
            self._busy_s = self._busy_s * kept + seconds
            self._chunks = self._chunks * kept + 1
            self.tokens = self.tokens * kept + last.tokens
            self.passes = self.passes * kept + last.passes
            self.counted_chunks = self.counted_chunks * kept + 1
        self._unfinished_s = 0.0
