"""An action codec that writes each value's level in decimal digits, as VLA-0 does."""

from collections.abc import Sequence

from vla_policies.codecs.grid import Grid
from vla_runtime.contracts import Floats


class IntegerCodec:
    """Step after step, each number followed by a space, and the last by `end_id`. Only that token closes a number.

    A `strict` grammar allows only numbers of the grid, with no leading zeros. Otherwise any digit may follow a digit,
    and a number beyond the grid ends the output and fails to decode. So do `minus_id` and, with
    `may_end_early`, an early end: a model that wants those must not be made to say some other number instead.
    """

    def __init__(
        self,
        grid: Grid,
        chunk_steps: int,
        *,
        digit_ids: Sequence[int],
        space_id: int,
        end_id: int,
        leading_space: bool = False,
        strict: bool = True,
        minus_id: int | None = None,
        may_end_early: bool = False,
    ) -> None:
        if len(digit_ids) != 10 or len({*digit_ids, space_id, end_id}) != 12:
            raise ValueError("the ten digits, the space and the end must be twelve different tokens")
        self.grid, self.chunk_steps, self.level_count = grid, chunk_steps, grid.count
        self._digit_ids, self._digits = list(digit_ids), {token: digit for digit, token in enumerate(digit_ids)}
        self._space_id, self._end_id, self._strict = space_id, end_id, strict
        self._minus, self._may_end_early = [] if minus_id is None else [minus_id], may_end_early
        self._lead = [space_id] if leading_space else []
        self._values, self._most_digits = chunk_steps * grid.axes, len(str(grid.count - 1))

    def encode(self, actions: Floats) -> list[int]:
        levels = self.grid.nearest(actions)
        return [token for index, level in enumerate(levels) for token in self.spell(index, level)]

    def decode(self, tokens: Sequence[int]) -> Floats:
        return self.grid.actions(self.read(tokens)[0])

    def allowed(self, tokens: Sequence[int]) -> Sequence[int]:
        if len(tokens) < len(self._lead):
            return self._lead
        if tokens and tokens[-1] in (self._end_id, *self._minus):
            return ()
        start = len(tokens)
        while start and tokens[start - 1] in self._digits:
            start -= 1
        if start == len(tokens):
            return self._digit_ids[: self.level_count] if self._strict else self._digit_ids + self._minus
        number = 0
        for token in tokens[start:]:
            number = 10 * number + self._digits[token]
        if number >= self.level_count or len(tokens) - start > self._most_digits:
            return ()
        digits = self._digit_ids
        if self._strict:
            digits = digits[: max(self.level_count - 10 * number, 0)] if number else []
        closer = self._closer(tokens.count(self._space_id) - len(self._lead))
        return [*digits, closer, *([self._end_id] if self._may_end_early and closer != self._end_id else ())]

    def spell(self, index: int, level: int) -> list[int]:
        """The tokens of the chunk's value number `index`."""
        digits = [self._digit_ids[int(digit)] for digit in str(level)]
        return [*(() if index else self._lead), *digits, self._closer(index)]

    def read(self, tokens: Sequence[int]) -> tuple[list[int], int]:
        """The levels of the closed numbers, and how many tokens they take."""
        if list(tokens[: len(self._lead)]) != self._lead[: len(tokens)]:
            raise ValueError("the numbers do not begin with a space")
        levels, used, number, digits = list[int](), 0, 0, 0
        for position in range(len(self._lead), len(tokens)):
            token = tokens[position]
            if len(levels) == self._values:
                raise ValueError(f"the output goes on after its {self._values} numbers")
            if token in self._digits:
                number, digits = 10 * number + self._digits[token], digits + 1
                if number >= self.level_count or digits > self._most_digits:
                    raise ValueError(f"number {len(levels) + 1} is not one of 0 to {self.level_count - 1}")
            elif digits and token == self._closer(len(levels)):
                levels.append(number)
                used, number, digits = position + 1, 0, 0
            else:
                raise ValueError(f"token {token} has no place in number {len(levels) + 1} of {self._values}")
        return levels, used

    def nearest(self, index: int, begun: Sequence[int], level: int) -> int | None:
        """The level nearest to `level` whose tokens begin with `begun`, if there is one."""
        digits = [self._digits[token] for token in begun if token in self._digits]
        candidates = [level]
        if digits:
            number = int("".join(map(str, digits)))
            spans = [(number * 10**more, (number + 1) * 10**more - 1) for more in range(self._most_digits)]
            candidates = [min(max(level, low), high, self.level_count - 1) for low, high in spans]
        fitting = [one for one in candidates if self.spell(index, one)[: len(begun)] == list(begun)]
        return min(fitting, key=lambda one: abs(one - level), default=None)

    def _closer(self, index: int) -> int:
        return self._end_id if index == self._values - 1 else self._space_id
