"""Which action belongs to which tick."""

from vla_runtime.contracts import Floats


class Timeline:
    """A newer chunk replaces an older one tick by tick. Two plans are never averaged: their mean may be no plan."""

    def __init__(self) -> None:
        self._planned: dict[int, tuple[int, Floats]] = {}  # tick -> the request that planned it, and the action

    def place(self, request_id: int, first_tick: int, actions: Floats, now_tick: int) -> int:
        """Returns how many of the actions came in time."""
        timely = {tick: (request_id, action) for tick, action in enumerate(actions, first_tick) if tick >= now_tick}
        self._planned.update(timely)
        return len(timely)

    def peek(self, tick: int) -> Floats | None:
        return self._planned[tick][1] if tick in self._planned else None

    def take(self, tick: int) -> tuple[int, Floats] | tuple[None, None]:
        return self._planned.pop(tick, (None, None))

    def ahead(self, now_tick: int) -> list[Floats]:
        return [action for tick, (_, action) in sorted(self._planned.items()) if tick > now_tick]

    def ticks_left(self, now_tick: int) -> int:
        """Until the end of what is planned."""
        return max(self._planned, default=now_tick - 1) + 1 - now_tick

    def clear(self) -> None:
        self._planned.clear()
