"""Drafts a chunk value by value, with no training, for codecs that round each value to a level and spell that."""

from collections import abc
from typing import Protocol, runtime_checkable

from vla_runtime.decode.acceptance import Guess
from vla_runtime.decode.sequence import Sequence

PACE_STEPS = 3  # that `next_move` looks back on
LAST_SHARE, EARLIER_SHARE = 1.1, -0.3  # of the last two moves, in the next
SLOWEST_MOVE = 2.3  # levels; an unsteady axis that is slower than this most often stands still


@runtime_checkable
class Spelling(Protocol):
    """Values are counted through the chunk, step after step. Neighbouring levels stand for neighbouring values."""

    def spell(self, index: int, level: int) -> list[int]:
        """The tokens of value number `index`."""

    def read(self, tokens: abc.Sequence[int]) -> tuple[list[int], int]:
        """A new list of the levels that are spelt in full, and how many tokens they take."""

    def nearest(self, index: int, begun: abc.Sequence[int], level: int) -> int | None:
        """The level nearest to `level` whose tokens begin with `begun`, if there is one."""


class OneToken:
    """The spelling of a codec with one token for each value: the token's id serves as its level."""

    def spell(self, index: int, level: int) -> list[int]:
        return [level]

    def read(self, tokens: abc.Sequence[int]) -> tuple[list[int], int]:
        return list(tokens), len(tokens)

    def nearest(self, index: int, begun: abc.Sequence[int], level: int) -> int | None:
        return begun[0]


def next_move(last: int, earlier: int) -> int:
    """The likeliest move after these two, in levels. A hand slows down and stops more often than it keeps its pace."""
    if last == earlier:
        return last
    move = LAST_SHARE * last + EARLIER_SHARE * earlier
    return round(move) if move * last > 0 and abs(move) >= SLOWEST_MOVE else 0


class ValueDrafter:
    """Guesses how many levels each axis moves in each step, and adds that to its last verified level.

    Moves survive a miss, where absolute values would all be off by it. They come from the previous chunk at first,
    then from what the target predicted past its last rejection. Where neither says, they follow from the last two.
    """

    def __init__(
        self, spelling: Spelling, bounds: list[tuple[int, int]], rest: list[int], played: list[int], previous: list[int]
    ) -> None:
        """All in levels. `rest` is the guess for the first step if nothing was `played` before it, or planned."""
        self._spelling, self._bounds, self._axes = spelling, bounds, len(bounds)
        self._before = played or rest  # stands before the output, so that every value has one a step earlier
        self._first_true = 0 if played else len(rest)
        self._shown = self._before + previous  # the levels that the target last saw
        self._moves = {at: level - self._shown[at - self._axes] for at, level in enumerate(previous, len(self._before))}
        self._drafted: list[tuple[int, int, list[int]]] = []  # a value's place, its first token's position, its tokens

    def propose(self, sequence: Sequence, depth: int) -> Guess:
        output, spelling = sequence.output, self._spelling
        self._drafted = []
        try:
            levels, position = spelling.read(output)
        except ValueError:  # the chunk is spoilt, which decoding it will say
            return Guess("action")
        shown = self._shown = self._before + levels
        begun, tokens, grades = output[position:], list[int](), list[abc.Hashable]()
        while len(tokens) <= len(begun) + depth:  # one more, since the pass also predicts the token after the draft
            index, level = len(shown) - len(self._before), self._next_level()
            if begun and not tokens:
                if (fitting := spelling.nearest(index, begun, level)) is None:
                    return Guess("action")
                level = fitting
            spelt = spelling.spell(index, level)
            self._drafted.append((len(shown), position + len(tokens), spelt))
            shown.append(level)
            tokens += spelt
            # By place in the number alone: a weak guess still earns its row, whose prediction mends the next draft.
            grades += range(len(spelt) - 1, -1, -1)
        wanted = slice(len(begun), len(begun) + depth)
        return Guess("action", tokens[wanted], grades[wanted])

    def observe(self, sequence: Sequence, predicted: list[int]) -> None:
        """A prediction is measured from the guess that the target was shown, not from its own previous prediction."""
        for at, position, spelt in self._drafted:
            if (start := position - len(sequence.output)) < 0:
                continue
            said, level = predicted[start : start + len(spelt)], self._shown[at]
            agreed = next((n for n, token in enumerate(said) if token != spelt[n]), len(said))
            if agreed < len(said):  # what it said after this token followed a wrong one
                meant = self._spelling.nearest(at - len(self._before), said[: agreed + 1], level)
                level = level if meant is None else meant
            elif agreed < len(spelt):
                break
            self._moves[at] = level - self._shown[at - self._axes]

    def _next_level(self) -> int:
        shown, axes = self._shown, self._axes
        move = self._moves.get(len(shown))
        if move is None:
            steps = (len(shown) - self._first_true) // axes
            last = shown[-axes] - shown[-2 * axes] if steps >= 2 else 0
            move = next_move(last, shown[-2 * axes] - shown[-3 * axes] if steps >= 3 else 0)
        lowest, highest = self._bounds[len(shown) % axes]
        return min(max(shown[-axes] + move, lowest), highest)
