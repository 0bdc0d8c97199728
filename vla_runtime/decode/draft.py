"""A guess as the target verifies it: a chain, or a tree whose likeliest chain, its trunk, comes first."""

from collections.abc import Collection
from dataclasses import dataclass, field

from vla_runtime.decode.acceptance import Guess
from vla_runtime.decode.sequence import Sequence


@dataclass(slots=True)
class Draft:
    """Row 0 of the logits follows the output, and row i + 1 follows token i."""

    drafter: str
    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # for each token, the row that it follows
    paths: list[list[int]] = field(default_factory=lambda: [[]])  # for each row, the drafted tokens before it
    allowed: list[Collection[int]] | None = None  # for each row, what the grammar allows
    trunk: int = 0  # how many tokens

    def row_after(self, row: int, token: int) -> int | None:
        if row < self.trunk and self.tokens[row] == token:
            return row + 1
        branches = range(self.trunk, len(self.tokens))
        return next((i + 1 for i in branches if self.parents[i] == row and self.tokens[i] == token), None)


def usable(sequence: Sequence, guess: Guess, room: int, vocabulary: int) -> Draft:
    """At most `room` tokens. One that the target could not say, or that ends the output, goes with all after it."""
    grammar, output = sequence.grammar, sequence.output
    draft = Draft(guess.drafter, allowed=[grammar(output)] if grammar else None)
    rows = {-1: 0}  # by the guess's own numbers
    for node in _trunk_first(guess, room):
        token, parent = guess.tokens[node], rows.get(guess.parent(node))
        if parent is None or not 0 <= token < vocabulary or token in sequence.stop_tokens:
            continue
        path = [*draft.paths[parent], token]
        if grammar and draft.allowed is not None:
            if token not in draft.allowed[parent] or not (following := grammar(output + path)):
                continue
            draft.allowed.append(following)
        draft.trunk += parent == draft.trunk == len(draft.tokens)
        draft.tokens.append(token)
        draft.parents.append(parent)
        draft.paths.append(path)
        rows[node] = len(draft.tokens)
    return draft


def _trunk_first(guess: Guess, room: int) -> Collection[int]:
    nodes = range(min(len(guess.tokens), room))
    if guess.parents is None:
        return nodes
    trunk = [-1]
    for node in nodes:
        if guess.parents[node] == trunk[-1]:
            trunk.append(node)
    return [*trunk[1:], *(node for node in nodes if node not in trunk)]
