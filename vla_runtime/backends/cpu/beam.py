"""Writes the steps of a beam search as LLVM IR. Each is run by every thread of a team, on its own share.

The beam has `width` rows for each sequence, the likeliest first. A candidate is three floats: its token, its parent's
place in the level before, and its log-probability given that parent.
"""

import math
from typing import Any

from vla_runtime.backends.cpu.builder import F32, FLOATS, I64, RUN, Body
from vla_runtime.backends.cpu.layers import COLUMNS, exp
from vla_runtime.backends.weights import Architecture

CANDIDATE_FLOATS = 3


def write_selection(module: Any, sizes: Architecture, width: int) -> None:
    _select(module, sizes.vocabulary, width)
    _follow(module, sizes.hidden, width)
    _start_beam(module, width)
    _descend(module, width)


def _select(module: Any, vocabulary: int, width: int) -> None:
    """Finds the likeliest paths through each sequence's `each` rows, and writes their log-probabilities to `scores`.

    NaN is never chosen. A place that nothing fills keeps token 0, and has a log-probability of minus infinity.
    """
    b = Body(module, "select", 7)
    logits, stride, sequences, each, target_tokens, scores, candidates = b.function.args
    size = I64(vocabulary)
    nothing = FLOATS([-math.inf] * RUN)
    with b.loop(*b.own_share(sequences)) as sequence:
        own_scores = b.offset(scores, sequence, 4 * width)
        # For each place: the path's score, the draft token, the parent and the token's own log-probability.
        best = [[b.variable(start) for start in (F32(-math.inf), I64(0), I64(0), F32(-math.inf))] for _ in range(width)]
        with b.loop(I64(0), each) as parent:
            row = b.offset(logits, b.offset(parent, sequence, each), stride, 4)
            log_total = _log_sum_exp(b, row, size)
            is_root = b.icmp_signed("==", each, I64(1))
            before = b.select(is_root, F32(0), b.read(F32, b.offset(own_scores, parent, 4)))
            with b.loop(I64(0), size, I64(RUN)) as first:
                run = b.read_run(row, first, size, nothing)
                highest = b.external(f"llvm.vector.reduce.fmax.v{RUN}f32", F32, run)
                may_enter = b.fcmp_ordered(">", b.fadd(b.fsub(highest, log_total), before), b.load(best[-1][0]))
                with b.if_then(may_enter), b.loop(first, b.smaller(b.offset(first, RUN), size)) as token:
                    own = b.fsub(b.read(F32, b.offset(row, token, 4)), log_total)
                    _insert(b, best, [b.fadd(own, before), token, parent, own])
        for place, variables in enumerate(best):
            score, token, parent, own = map(b.load, variables)
            b.write(score, b.offset(own_scores, 4 * place))
            target_token = b.read(I64, b.offset(target_tokens, token, 8))
            candidate = b.offset(candidates, b.offset(I64(place), sequence, width), 4 * CANDIDATE_FLOATS)
            for column, value in enumerate((b.sitofp(target_token, F32), b.sitofp(parent, F32), own)):
                b.write(value, b.offset(candidate, 4 * column))
    b.ret_void()


def _log_sum_exp(b: Body, row: Any, size: Any) -> Any:
    nothing = FLOATS([-math.inf] * RUN)
    highest = b.variable(nothing)
    with b.loop(I64(0), size, I64(RUN)) as first:
        b.store(b.larger(b.read_run(row, first, size, nothing), b.load(highest)), highest)
    peak = b.external(f"llvm.vector.reduce.fmax.v{RUN}f32", F32, b.load(highest))
    total = b.variable(FLOATS(None))
    with b.loop(I64(0), size, I64(RUN)) as first:
        shifted = b.fsub(b.read_run(row, first, size, nothing), b.spread(peak, RUN))
        b.store(b.fadd(b.load(total), exp(b, shifted)), total)
    return b.fadd(peak, b.external("logf", F32, b.total(b.load(total))))


def _insert(b: Body, best: list[list[Any]], new: list[Any]) -> None:
    """`best` falls by its first field. The new entry takes its place there, and pushes the later ones down."""
    with b.if_then(b.fcmp_ordered(">", new[0], b.load(best[-1][0]))):
        for variables in best:
            old = [b.load(variable) for variable in variables]
            is_better = b.fcmp_ordered(">", new[0], old[0])
            for variable, ours, theirs in zip(variables, new, old, strict=True):
                b.store(b.select(is_better, ours, theirs), variable)
            new = [b.select(is_better, theirs, ours) for ours, theirs in zip(new, old, strict=True)]


def _follow(module: Any, hidden: int, width: int) -> None:
    """Gives each candidate its parent's state."""
    b = Body(module, "follow", 5)
    states, rows, each, candidates, out = b.function.args
    with b.loop(*b.own_share(rows)) as row:
        parent_row = b.offset(_field(b, candidates, row, 1), b.udiv(row, I64(width)), each)
        source = b.offset(states, parent_row, 4 * hidden)
        b.external("memcpy", I64, b.offset(out, row, 4 * hidden), source, I64(4 * hidden))
    b.ret_void()


def _start_beam(module: Any, width: int) -> None:
    """Sets the beam's columns a level above its first, after each sequence's last entry. They share its block table."""
    b = Body(module, "start_beam", 6)
    columns, sequences, entry_columns, entry_rows, last_rows, tables = b.function.args
    rows = b.mul(sequences, I64(width))
    to_tables = b.sdiv(b.sub(tables, b.offset(columns, rows, 8 * len(COLUMNS))), I64(8))
    with b.loop(*b.own_share(rows)) as row:
        last_row = b.read(I64, b.offset(last_rows, b.udiv(row, I64(width)), 8))
        index, table_start = (
            b.read(I64, _place(b, entry_columns, entry_rows, name, last_row)) for name in ("indices", "table_starts")
        )
        own_index = b.add(b.offset(index, 1 - width), b.urem(row, I64(width)))
        values = {
            "indices": own_index,
            "positions": index,
            "visible": b.offset(own_index, 1),
            "hidden": I64(0),
            "table_starts": b.add(table_start, to_tables),
        }
        for name, value in values.items():
            b.write(value, _place(b, columns, rows, name, row))
    b.ret_void()


def _descend(module: Any, width: int) -> None:
    """Makes the candidates the beam's rows. Each sees what its parent sees, and its parent, and no key between them."""
    b = Body(module, "descend", 4)
    columns, sequences, level, candidates = b.function.args
    rows = b.mul(sequences, I64(width))
    with b.loop(*b.own_share(sequences)) as sequence:
        first = b.mul(sequence, I64(width))
        masks = []
        for place in range(width):
            parent = _field(b, candidates, b.offset(first, place), 1)
            distance = b.select(b.icmp_signed("==", level, I64(0)), I64(place + 1), b.sub(I64(place + width), parent))
            inherited = b.read(I64, _place(b, columns, rows, "hidden", b.add(first, parent)))
            masks.append(b.or_(b.shl(inherited, distance), b.sub(b.shl(I64(1), distance), I64(2))))
        for place, mask in enumerate(masks):
            row = b.offset(first, place)
            b.write(mask, _place(b, columns, rows, "hidden", row))
            b.write(_field(b, candidates, row, 0), _place(b, columns, rows, "tokens", row))
            for name, more in (("indices", width), ("visible", width), ("positions", 1)):
                address = _place(b, columns, rows, name, row)
                b.write(b.offset(b.read(I64, address), more), address)
    b.ret_void()


def _field(b: Body, candidates: Any, row: Any, column: int) -> Any:
    return b.fptosi(b.read(F32, b.offset(b.offset(candidates, 4 * column), row, 4 * CANDIDATE_FLOATS)), I64)


def _place(b: Body, columns: Any, rows: Any, name: str, row: Any) -> Any:
    return b.offset(columns, b.offset(row, rows, COLUMNS.index(name)), 8)
