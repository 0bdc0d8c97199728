"""Lets an untrained drafter spend only the time that its guesses have saved. Pure logic.

The planner takes its drafts to be free, but to encode FAST codes takes a third of a small policy's pass.
"""

PROBING_SHARE = 0.01  # It may always spend this share of the time, to see whether its luck has changed.
# These two are in plain steps. A stall of the machine must not pass for a debt that takes long to repay.
MOST_CREDIT = 20.0
MOST_DEBT = 0.3


class DraftingBudget:
    def __init__(self) -> None:
        self._credit = MOST_CREDIT

    def allows(self) -> bool:
        """Counts a step, and says whether the drafter may work in it."""
        if self._credit > 0:
            return True
        self._credit += PROBING_SHARE
        return False

    def spend(self, seconds: float, step_s: float) -> None:
        if step_s > 0:
            self._credit = max(self._credit + PROBING_SHARE - min(seconds / step_s, 1.0), -MOST_DEBT)

    def earn(self, steps: float) -> None:
        self._credit = min(self._credit + steps, MOST_CREDIT)
