"""Makes a draft fit to be verified, and afterwards keeps just the part of it that the target itself chose."""

import time
from collections.abc import Collection

from vla_runtime.backends.batch import MAX_TREE_NODES
from vla_runtime.speculation.draft import Draft
from vla_runtime.speculation.sequence import ANY_TOKEN, Sequence

Allowed = list[Collection[int]]  # For each row of a draft, the tokens that the grammar allows there.


def prune(sequence: Sequence, draft: Draft, room: int, vocabulary: int, window: int) -> tuple[Draft, Allowed]:
    """Keeps at most `room` tokens. One that the target could not say, or that ends the output, goes with all after it.

    `window` is the model's shortest sliding window. The batch's rule takes a row's ancestors in a tree to be inside it.
    """
    deepest = sequence.max_tokens - len(sequence.output) - 1  # The pass adds a token of its own.
    if draft.parents is not None:
        return _prune_tree(sequence, draft.first(min(room, MAX_TREE_NODES)), min(deepest, window - 1), vocabulary)
    grammar = sequence.grammar
    stop_tokens = sequence.stop_tokens
    following = sequence.allowed
    allowed = [following]
    text = sequence.output.copy() if grammar is not None and draft.tokens else []
    deadline = sequence.masking_deadline()
    for token in draft.tokens[: room if room < deepest else deepest]:
        if token not in following or token in stop_tokens or not 0 <= token < vocabulary:
            break
        if grammar is not None:
            text.append(token)
            if time.perf_counter() > deadline or not (following := grammar(text)):
                break
        allowed.append(following)
    return draft.first(len(allowed) - 1), allowed


def _prune_tree(sequence: Sequence, tree: Draft, deepest: int, vocabulary: int) -> tuple[Draft, Allowed]:
    """The likeliest chain goes first, since only the keys of a leading chain lie where the next pass needs them."""
    assert tree.parents is not None
    trunk = [-1]
    branches = []
    for node, parent in enumerate(tree.parents):
        if parent == trunk[-1]:
            trunk.append(node)
        else:
            branches.append(node)
    pruned = Draft(tree.drafter)
    parents = []
    allowed = [sequence.allowed]
    paths: list[list[int]] = [[]]
    rows = {-1: 0}  # By the original tree's numbers.
    deadline = sequence.masking_deadline()
    for node in trunk[1:] + branches:
        if time.perf_counter() > deadline:
            break
        token = tree.tokens[node]
        parent_row = rows.get(tree.parents[node])
        if parent_row is None or len(paths[parent_row]) >= deepest or token not in allowed[parent_row]:
            continue
        if token in sequence.stop_tokens or not 0 <= token < vocabulary:
            continue
        path = [*paths[parent_row], token]
        if following := (ANY_TOKEN if sequence.grammar is None else sequence.grammar(sequence.output + path)):
            rows[node] = len(paths)
            paths.append(path)
            allowed.append(following)
            parents.append(parent_row - 1)
            pruned.tokens.append(token)
    pruned.parents = parents
    if pruned.trunk == len(parents):
        pruned.parents = None
    return pruned, allowed


def accepted_rows(draft: Draft, chosen: list[int]) -> Collection[int]:
    """The rows whose choices count: the first, and each that follows a token which the row before it chose too."""
    if draft.parents is None:
        row = 0
        for token in draft.tokens:
            if token != chosen[row]:
                break
            row += 1
        return range(row + 1)
    rows = [0]
    for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
        if parent + 1 == rows[-1] and token == chosen[parent + 1]:
            rows.append(node + 1)
    return rows


def commit(sequence: Sequence, draft: Draft, allowed: Allowed, chosen: list[int]) -> tuple[int, list[int]]:
    """Appends what the target chose, and rolls the cache back past the rest of the draft.

    Returns how many drafted tokens were accepted, and the rows at which the target had a choice.
    """
    *accepted, last = accepted_rows(draft, chosen)
    output = sequence.output
    # A branch's keys lie in the wrong slots, so the next pass feeds its tokens again.
    in_place = len(accepted) if draft.parents is None else sum(row <= draft.trunk for row in [*accepted, last][1:])
    sequence.table.length = sequence.prompt_length + len(output) + in_place
    sequence.passes += 1
    free_rows = []
    for row in accepted:
        output.append(chosen[row])
        if row == 0 or sequence.is_chosen_from(allowed[row]):
            free_rows.append(row)
    sequence.chosen_tokens += len(free_rows)
    sequence.grammar_tokens += len(accepted) - len(free_rows)
    if last == 0 or sequence.is_chosen_from(allowed[last]):
        free_rows.append(last)
        sequence.commit(chosen[last])
    else:
        sequence.follow_grammar()
    return len(accepted), free_rows
