"""Drafts a chunk value by value, with no training, for codecs that round each value to a level and spell that."""

from bisect import bisect
from collections import abc
from typing import Protocol, runtime_checkable

from vla_runtime.speculation.draft import Draft
from vla_runtime.speculation.sequence import Sequence

PACE_STEPS = 3  # that `next_move` looks back on
LAST_SHARE, EARLIER_SHARE = 1.1, -0.3  # of the last two moves, in the next
SPREAD = 3  # levels on each side of the guess, that a tree may try
PACES = (1, 2, 3, 5, 8)  # levels a step; they sort axes by speed
SLOWEST_MOVE = 2.3  # levels; an unsteady axis that is slower than this most often stands still


@runtime_checkable
class Spelling(Protocol):
    """Values are counted through the chunk, step after step. Neighbouring levels stand for neighbouring values."""

    def spell(self, index: int, level: int) -> list[int]:
        """The tokens of value number `index`."""

    def read(self, tokens: abc.Sequence[int]) -> tuple[list[int], int]:
        """The levels that are spelt in full, and how many tokens they take."""

    def nearest(self, index: int, begun: abc.Sequence[int], level: int) -> int | None:
        """The level nearest to `level` whose tokens begin with `begun`, if there is one."""


def next_move(last: int, earlier: int) -> int:
    """The likeliest move after these two, in levels. A hand slows down and stops more often than it keeps its pace."""
    if last == earlier:
        return last
    move = LAST_SHARE * last + EARLIER_SHARE * earlier
    return round(move) if move * last > 0 and abs(move) >= SLOWEST_MOVE else 0


class Course:
    """Guesses how many levels each axis moves in each step, and adds that to its last verified level.

    Moves survive a miss, where absolute values would all be off by it. They come from the previous chunk at first,
    then from what the target predicted past its last rejection. Where neither says, they follow from the last two.
    Some targets head for a level whatever they were shown, and a move would then overshoot, pass after pass. So an
    axis whose predicted levels have held better than its moves is guessed by those.
    """

    def __init__(self, bounds: list[tuple[int, int]], rest: list[int], played: list[int], previous: list[int]) -> None:
        """All in levels. `rest` is the guess for the first step if nothing was `played` before it, or planned."""
        self._bounds, self._axes = bounds, len(bounds)
        self._before = played or rest  # stands before the output, so that every value has one a step earlier
        self._paced_from = 2 * self._axes + (0 if played else len(rest))  # the first place with a true move behind it
        self._shown = self._before + previous  # the levels that the target last saw
        self._hints: dict[int, tuple[int, int]] = {}  # by place in those: a level, and the move to it
        self._votes = [0] * self._axes  # how much more often a hint's level has held than its move
        self.learn(0, previous)

    def guess(self, known: list[int], count: int) -> list[int]:
        """The levels of the `count` values after the chunk's `known` ones."""
        shown = self._shown = self._before + known
        first, axes, hints, bounds, paced_from = len(shown), self._axes, self._hints, self._bounds, self._paced_from
        for place in range(first, first + count):
            level = shown[-axes]
            if hint := hints.get(place):
                level = hint[0] if self._votes[place % axes] > 0 else level + hint[1]
            elif place >= paced_from:
                earlier = shown[-2 * axes] - shown[-3 * axes] if place >= paced_from + axes else 0
                level += next_move(level - shown[-2 * axes], earlier)
            lowest, highest = bounds[place % axes]
            shown.append(lowest if level < lowest else highest if level > highest else level)
        return shown[first:]

    def options(self, known: list[int]) -> dict[int, abc.Hashable]:
        """Levels for the next value: the guess, standing still, and those around the guess.

        A category says which, and how the axis has been moving, since a slow one is the easier to guess.
        """
        shown, (level,), axes = self._shown, self.guess(known, 1), self._axes
        own, self._shown, place = self._shown, shown, len(self._shown) - 1
        last = own[place - axes] - own[place - 2 * axes] if place >= self._paced_from else None
        motion = place in self._hints, None if last is None else bisect(PACES, abs(last)), level == own[place - axes]
        onwards, (lowest, highest) = -1 if last and last < 0 else 1, self._bounds[place % axes]
        options: dict[int, abc.Hashable] = {level + onwards * off: (*motion, off) for off in range(-SPREAD, SPREAD + 1)}
        if level != own[place - axes]:
            options[own[place - axes]] = *motion, "still"
        return {level: category for level, category in options.items() if lowest <= level <= highest}

    def show(self, levels: list[int]) -> None:
        self._shown = self._before + levels

    def learn(self, first_index: int, levels: list[int]) -> None:
        """A move is measured from the guess that the target was shown, not from its own previous prediction."""
        for place, level in enumerate(levels, len(self._before) + first_index):
            move = level - self._shown[place - self._axes]
            if place in self._hints:
                old_level, old_move = self._hints[place]
                level_error, move_error = abs(level - old_level), abs(move - old_move)
                self._votes[place % self._axes] += int(level_error < move_error) - int(level_error > move_error)
            self._hints[place] = level, move


class BinDrafter:
    """For one token a value, where the token's id serves as its level."""

    def __init__(self, course: Course) -> None:
        self._course, self.options, self.show = course, course.options, course.show

    def propose(self, sequence: Sequence, depth: int) -> Draft:
        # All share a category. A weak guess still earns its row, since the prediction there mends the next draft.
        return Draft("action", self._course.guess(sequence.output, depth), [0] * depth)

    def observe(self, sequence: Sequence, predicted: list[int]) -> None:
        self._course.learn(len(sequence.output), predicted)


class DigitDrafter:
    """For several tokens a value. A token's category is its distance from its value's end."""

    def __init__(self, course: Course, spelling: Spelling) -> None:
        self._course, self._spelling = course, spelling
        self._drafted: list[tuple[int, int, int, list[int]]] = []  # a value's index, level, position and tokens

    def propose(self, sequence: Sequence, depth: int) -> Draft:
        self._drafted = []
        try:
            known, position = self._spelling.read(sequence.output)
        except ValueError:  # the chunk is spoilt, which decoding it will say
            return Draft("digits")
        begun = sequence.output[position:]
        if (first := self._spelling.nearest(len(known), begun, self._course.guess(known, 1)[0])) is None:
            return Draft("digits")
        tokens, categories, wanted = list[int](), list[abc.Hashable](), slice(len(begun), len(begun) + depth)
        for index, level in enumerate([first, *self._course.guess([*known, first], depth)], len(known)):
            spelt = self._spelling.spell(index, level)
            self._drafted.append((index, level, position + len(tokens), spelt))
            tokens += spelt
            categories += reversed(range(len(spelt)))
            if len(tokens) > wanted.stop:  # the pass also predicts the token after the draft
                break
        return Draft("digits", tokens[wanted], categories[wanted])

    def observe(self, sequence: Sequence, predicted: list[int]) -> None:
        for index, level, position, spelt in self._drafted:
            if (start := position - len(sequence.output)) < 0:
                continue
            said = predicted[start : start + len(spelt)]
            agreed = next((count for count, token in enumerate(said) if token != spelt[count]), len(said))
            if agreed == len(spelt):
                self._course.learn(index, [level])
            # What it said after the first token that differs followed a wrong one.
            elif agreed < len(said) and (meant := self._spelling.nearest(index, said[: agreed + 1], level)) is not None:
                self._course.learn(index, [meant])
