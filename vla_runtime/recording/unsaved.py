"""What a writer has been sent and has not saved yet, kept for the writer that would replace it."""

from collections import deque

from vla_runtime.recording.messages import EpisodeEnd

KEPT_BYTES = 2**28
Message = tuple[object, int]  # With its size in bytes.


class Unsaved:
    def __init__(self) -> None:
        self._messages: deque[Message] = deque()
        self._bytes = 0
        self._forgotten: deque[int] = deque([0])  # For each unsaved episode, the ticks that there was no room for.
        self._saved_episodes = 0

    @property
    def forgotten_ticks(self) -> int:
        return sum(self._forgotten)

    def add(self, message: object, size: int) -> None:
        self._messages.append((message, size))
        self._bytes += size
        if isinstance(message, EpisodeEnd):
            self._forgotten.append(0)
        while self._bytes > KEPT_BYTES:
            # Only the ends of episodes come before the oldest tick, so its index is its episode's.
            oldest = next(index for index, (_, own) in enumerate(self._messages) if own)
            self._bytes -= self._messages[oldest][1]
            self._forgotten[oldest] += 1
            del self._messages[oldest]

    def note_saved(self, episodes: int) -> None:
        """The oldest episode is on the disk or has been dropped, and the dataset now has so many."""
        self._saved_episodes = episodes
        while self._messages:
            message, size = self._messages.popleft()
            self._bytes -= size
            if isinstance(message, EpisodeEnd):
                self._forgotten.popleft()
                return

    def take(self, episodes: int) -> list[Message]:
        """For a new writer that found so many episodes. The last one may have saved one more than it could report."""
        if episodes > self._saved_episodes:
            self.note_saved(episodes)
        messages = list(self._messages)
        self._messages.clear()
        self._bytes = 0
        self._forgotten = deque([0])
        return messages
