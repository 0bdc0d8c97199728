"""What a drafter guesses that the target will say."""

from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Draft:
    """A chain of tokens, or a tree. In the pass, row 0 follows the output and row i + 1 follows token i.

    The drafter sorts its tokens into categories that it expects to fare alike, such as by the length of a match.
    An acceptance rate is learnt for each category.
    """

    drafter: str
    tokens: list[int] = field(default_factory=list)
    categories: list[Hashable] = field(default_factory=list)
    parents: list[int] | None = None  # For a tree: the earlier token that each follows, or -1. The likeliest is first.

    def first(self, count: int) -> "Draft":
        if count >= len(self.tokens):
            return self
        return Draft(self.drafter, self.tokens[:count], self.categories[:count], self.parents and self.parents[:count])

    def paths(self) -> list[list[int]]:
        """For each row, the drafted tokens that come before it."""
        paths: list[list[int]] = [[]]
        for node, token in enumerate(self.tokens):
            parent_row = node if self.parents is None else self.parents[node] + 1
            paths.append([*paths[parent_row], token])
        return paths

    def rows_along(self, tokens: list[int]) -> list[int]:
        """Row 0, and then the row after each of these tokens, for as long as the draft holds them as a path."""
        rows = [0]
        for node, token in enumerate(self.tokens):
            if len(rows) > len(tokens):
                break
            parent_row = node if self.parents is None else self.parents[node] + 1
            if parent_row == rows[-1] and token == tokens[len(rows) - 1]:
                rows.append(node + 1)
        return rows

    @property
    def trunk(self) -> int:
        """How many of the first tokens form a chain."""
        for node, parent in enumerate(self.parents or ()):
            if parent != node - 1:
                return node
        return len(self.tokens)


NO_DRAFT = Draft("")
