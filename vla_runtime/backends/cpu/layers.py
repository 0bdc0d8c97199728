"""Writes the operations between a layer's matrix products as LLVM IR, for one architecture. All are in float32.

Each function is run by every thread of a team, and takes its own share of the work. `columns` is the address of the
batch's columns, which are int64 and lie one after the other in the order of COLUMNS. The block tables follow them.
"""

import math
from typing import Any, NamedTuple

from llvmlite import ir

from vla_runtime.backends.batch import BLOCK_TOKENS, MAX_TREE_NODES
from vla_runtime.backends.choices import NO_TOKEN
from vla_runtime.backends.cpu.builder import F32, FLOATS, I16, I32, I64, INTS, RUN, Body
from vla_runtime.backends.weights import Architecture

COLUMNS = ("tokens", "indices", "positions", "visible", "hidden", "table_starts")
QUERY_FLOATS = 256  # So many stay in registers while the keys go by.


class AttendingHead(NamedTuple):
    """One query head of one row. `scores` is an address, and the last three are variables."""

    query: Any
    scores: Any
    best: Any
    mixed: Any
    weight_sum: Any


def write_operations(module: Any, sizes: Architecture, bfloat16_embedding: bool) -> None:
    """`sizes.hidden` and `sizes.intermediate` must be multiples of RUN."""
    _embed(module, sizes, bfloat16_embedding)
    _norm(module, sizes)
    _gate(module, sizes)
    _rotate_and_cache(module, sizes)
    _attend(module, sizes)
    _tap(module, sizes)
    _keep_rows(module)
    _argmax(module, sizes)


def _embed(module: Any, sizes: Architecture, bfloat16_embedding: bool) -> None:
    """Copies each row from the embedding table or, if its token is negative, from the embeddings that were given."""
    b = Body(module, "embed", 5)
    columns, rows, table, given, out = b.function.args
    with b.loop(*b.own_share(rows)) as row, b.loop(I64(0), I64(sizes.hidden), I64(RUN)) as column:
        token = _entry(b, columns, rows, "tokens", row)
        target = b.offset(out, b.offset(column, row, sizes.hidden), 4)
        with b.if_else(b.icmp_signed("<", token, I64(0))) as (is_given, is_token):
            with is_given:
                element = b.offset(column, b.sub(I64(-1), token), sizes.hidden)
                b.write(b.read(FLOATS, b.offset(given, element, 4)), target)
            with is_token:
                element = b.offset(column, token, sizes.hidden)
                if bfloat16_embedding:
                    upper_halves = b.read(ir.VectorType(I16, RUN), b.offset(table, element, 2))
                    value = b.bitcast(b.shl(b.zext(upper_halves, INTS), INTS([16] * RUN)), FLOATS)
                else:
                    value = b.read(FLOATS, b.offset(table, element, 4))
                b.write(b.fmul(value, _all(sizes.embedding_scale)), target)
    b.ret_void()


def _norm(module: Any, sizes: Architecture) -> None:
    """out = x / sqrt(mean(x^2) + eps) * weight"""
    b = Body(module, "norm", 4)
    x, rows, weight, out = b.function.args
    row_bytes = I64(4 * sizes.hidden)
    start, stop = (b.mul(bound, row_bytes) for bound in b.own_share(rows))
    with b.loop(start, stop, row_bytes) as row:
        squares = b.variable(FLOATS(None))
        with b.loop(I64(0), row_bytes, I64(4 * RUN)) as at:
            value = b.read(FLOATS, b.add(x, b.add(row, at)))
            b.store(b.multiply_add(value, value, b.load(squares)), squares)
        scale = b.spread(inverse_rms(b, b.load(squares), sizes.hidden, sizes.eps), RUN)
        with b.loop(I64(0), row_bytes, I64(4 * RUN)) as at:
            value = b.fmul(b.read(FLOATS, b.add(x, b.add(row, at))), scale)
            b.write(b.fmul(value, b.read(FLOATS, b.add(weight, at))), b.add(out, b.add(row, at)))
    b.ret_void()


def _gate(module: Any, sizes: Architecture) -> None:
    """out = activation(gate) * up, from rows of [gate, up]. Both activations are the gate times a sigmoid."""
    b = Body(module, "gate", 3)
    gate_up, rows, out = b.function.args
    half_bytes = 4 * sizes.intermediate
    with b.loop(*b.own_share(rows)) as row, b.loop(I64(0), I64(half_bytes), I64(4 * RUN)) as at:
        source = b.offset(b.add(gate_up, at), row, 2 * half_bytes)
        gate = b.read(FLOATS, source)
        up = b.read(FLOATS, b.offset(source, half_bytes))
        argument = gate
        if sizes.gelu:
            cubic = b.multiply_add(b.fmul(gate, gate), _all(0.044715), _all(1))
            argument = b.fmul(b.fmul(gate, _all(2 * math.sqrt(2 / math.pi))), cubic)
        activated = b.fdiv(gate, b.fadd(_all(1), exp(b, b.fneg(argument))))
        b.write(b.fmul(activated, up), b.offset(b.add(out, at), row, half_bytes))
    b.ret_void()


def _rotate_and_cache(module: Any, sizes: Architecture) -> None:
    """Rotates queries and keys in place, and caches keys and values. Caches are [kv_heads, slots, dim]."""
    b = Body(module, "rotate_and_cache", 8)
    qkv, rows, columns, keys, values, slots, rope_table, qk_norm = b.function.args
    dim = sizes.head_dim
    half = dim // 2
    head_bytes = 4 * dim
    head_type = ir.VectorType(F32, dim)

    def shuffled(vector: Any, lanes: list[int]) -> Any:
        return b.shuffle_vector(vector, vector, ir.VectorType(I32, dim)(lanes))

    with b.loop(*b.own_share(rows)) as row:
        heads = b.offset(qkv, row, 4 * sizes.qkv_width)
        angles = b.read(head_type, b.offset(rope_table, _entry(b, columns, rows, "positions", row), head_bytes))
        cos = shuffled(angles, 2 * list(range(half)))
        signed_sin = b.fmul(shuffled(angles, 2 * list(range(half, dim))), head_type([-1.0] * half + [1.0] * half))
        with b.loop(I64(0), I64(sizes.heads + sizes.kv_heads)) as head:
            address = b.offset(heads, head, head_bytes)
            value = b.read(head_type, address)
            if sizes.qk_norm:
                is_key = b.zext(b.icmp_signed(">=", head, I64(sizes.heads)), I64)
                value = b.fmul(value, b.spread(inverse_rms(b, b.fmul(value, value), dim, sizes.eps), dim))
                value = b.fmul(value, b.read(head_type, b.offset(qk_norm, is_key, head_bytes)))
            swapped_halves = shuffled(value, [*range(half, dim), *range(half)])
            b.write(b.multiply_add(swapped_halves, signed_sin, b.fmul(value, cos)), address)
        slot = _own_slot(b, columns, rows, row)
        with b.loop(I64(0), I64(sizes.kv_heads)) as head:
            for cache, first_head in ((keys, sizes.heads), (values, sizes.heads + sizes.kv_heads)):
                value = b.read(head_type, b.offset(heads, b.offset(head, first_head), head_bytes))
                b.write(value, b.offset(cache, b.offset(slot, head, slots), head_bytes))
    b.ret_void()


def _attend(module: Any, sizes: Architecture) -> None:
    """Each row reads the keys that it sees where they lie, with no gather and no mask.

    Query heads that share their keys go together, as many as fit the registers, so that a key is loaded once for all.
    """
    b = Body(module, "attend", 9)
    qkv, rows, columns, keys, values, slots, window, longest, out = b.function.args
    dim = sizes.head_dim
    head_bytes = 4 * dim
    head_type = ir.VectorType(F32, dim)
    group = sizes.heads // sizes.kv_heads
    together = max(n for n in range(1, group + 1) if group % n == 0 and (n == 1 or n * dim <= QUERY_FLOATS))
    score_floats = b.offset(longest, RUN)
    scratch = b.allocate(b.mul(score_floats, I64(together)))
    # A hidden key's entry holds anything, and is never used.
    scores = [b.offset(scratch, score_floats, 4 * head) for head in range(together)]
    with b.loop(*b.own_share(b.mul(rows, I64(sizes.heads // together)))) as item:
        first_head = b.mul(b.udiv(item, rows), I64(together))
        row = b.urem(item, rows)
        index, position, stop, hidden = (
            _entry(b, columns, rows, name, row) for name in ("indices", "positions", "visible", "hidden")
        )
        tokens_so_far = b.offset(position, 1)
        start = b.sub(tokens_so_far, b.smaller(window, tokens_so_far))
        table = _block_table(b, columns, rows, row)
        first_slot = b.mul(b.udiv(first_head, I64(group)), slots)
        first_query = b.offset(b.offset(qkv, row, 4 * sizes.qkv_width), first_head, head_bytes)
        heads = [
            AttendingHead(
                query=b.read(head_type, b.offset(first_query, number * head_bytes)),
                scores=scores[number],
                best=b.variable(F32(-math.inf)),
                mixed=b.variable(head_type(None)),
                weight_sum=b.variable(F32(0)),
            )
            for number in range(together)
        ]

        def is_seen(key: Any) -> Any:
            # In a two-way block the distance may be negative, but there nothing is hidden.
            distance = b.and_(b.smaller(b.sub(index, key), I64(MAX_TREE_NODES)), I64(63))
            return b.icmp_signed("==", b.and_(b.lshr(hidden, distance), I64(1)), I64(0))

        def for_each_key(cache: Any, visit: Any, only_seen: bool) -> None:
            last_block = b.udiv(b.sub(stop, I64(1)), I64(BLOCK_TOKENS))

            def block_address(number: Any) -> Any:
                slot = b.offset(first_slot, b.read(I64, b.offset(table, number, 8)), BLOCK_TOKENS)
                return b.offset(cache, slot, head_bytes)

            with b.loop(b.udiv(start, I64(BLOCK_TOKENS)), b.offset(last_block, 1)) as number:
                here = block_address(number)
                ahead = block_address(b.smaller(b.offset(number, 1), last_block))
                first_key = b.mul(number, I64(BLOCK_TOKENS))
                lowest = b.select(b.icmp_signed("<", first_key, start), start, first_key)
                with b.loop(lowest, b.smaller(b.offset(first_key, BLOCK_TOKENS), stop)) as key:
                    within = b.mul(b.sub(key, first_key), I64(head_bytes))
                    b.prefetch(b.add(ahead, within), head_bytes)
                    with b.if_then(is_seen(key) if only_seen else ir.IntType(1)(1)):
                        vector = b.read(head_type, b.add(here, within))
                        for head in heads:
                            visit(head, vector, b.offset(head.scores, key, 4))

        def score_key(head: AttendingHead, key: Any, score_address: Any) -> None:
            score = b.fmul(b.total(b.fmul(head.query, key)), F32(dim**-0.5))
            b.write(score, score_address)
            b.store(b.larger(score, b.load(head.best)), head.best)

        def mix_value(head: AttendingHead, value: Any, weight_address: Any) -> None:
            weight = b.read(F32, weight_address)
            b.store(b.fadd(b.load(head.weight_sum), weight), head.weight_sum)
            b.store(b.multiply_add(b.spread(weight, dim), value, b.load(head.mixed)), head.mixed)

        def attend_row(is_in_tree: bool) -> None:
            for_each_key(keys, score_key, is_in_tree)
            for head in heads:
                b.write(FLOATS(None), b.offset(head.scores, stop, 4))  # The last run reads past the end.
                with b.loop(start, stop, I64(RUN)) as key:
                    address = b.offset(head.scores, key, 4)
                    b.write(exp(b, b.fsub(b.read(FLOATS, address), b.spread(b.load(head.best), RUN))), address)
            for_each_key(values, mix_value, is_in_tree)

        # The loops are written twice, so that a chain pays nothing for the test that a tree needs.
        with b.if_else(b.icmp_signed("!=", hidden, I64(0))) as (in_tree, in_chain):
            with in_tree:
                attend_row(True)
            with in_chain:
                attend_row(False)
        first_result = b.offset(out, b.offset(first_head, row, sizes.heads), head_bytes)
        for number, head in enumerate(heads):
            result = b.fdiv(b.load(head.mixed), b.spread(b.load(head.weight_sum), dim))
            b.write(result, b.offset(first_result, number * head_bytes))
    b.free(scratch)
    b.ret_void()


def _tap(module: Any, sizes: Architecture) -> None:
    """Copies each row of the stream to its slot. `states` is the address of this tap in slot 0."""
    b = Body(module, "tap", 5)
    stream, rows, columns, states, slot_bytes = b.function.args
    row_bytes = 4 * sizes.hidden
    with b.loop(*b.own_share(rows)) as row:
        target = b.offset(states, _own_slot(b, columns, rows, row), slot_bytes)
        b.external("memcpy", I64, target, b.offset(stream, row, row_bytes), I64(row_bytes))
    b.ret_void()


def _keep_rows(module: Any) -> None:
    """Moves the rows that `kept` lists, in rising order, to the front. Threads share the columns, so none overtakes."""
    b = Body(module, "keep_rows", 4)
    x, width, kept, count = b.function.args
    start, stop = b.own_share(width)
    with b.loop(I64(0), count) as row:
        source = b.offset(x, b.read(I64, b.offset(kept, row, 8)), width, 4)
        target = b.offset(x, row, width, 4)
        with b.if_then(b.and_(b.icmp_signed("!=", source, target), b.icmp_signed("<", start, stop))):
            size = b.mul(b.sub(stop, start), I64(4))
            b.external("memcpy", I64, b.offset(target, start, 4), b.offset(source, start, 4), size)
    b.ret_void()


def _argmax(module: Any, sizes: Architecture) -> None:
    """The lowest of the tokens with the highest logit in each row's range, or NO_TOKEN if that is not finite."""
    b = Body(module, "argmax", 6)
    logits, stride, rows, lows, highs, out = b.function.args
    with b.loop(*b.own_share(rows)) as row:
        low = b.read(I64, b.offset(lows, row, 8))
        high = b.smaller(b.read(I64, b.offset(highs, row, 8)), I64(sizes.vocabulary))
        scores = b.offset(logits, row, stride, 4)
        best = b.variable(_all(-math.inf))
        best_runs = b.variable(INTS(None))  # For each lane, the first token of the run in which it found its best.
        with b.loop(low, high, I64(RUN)) as token:
            run = b.read_run(scores, token, high, _all(-math.inf))
            run = b.select(b.fcmp_unordered("uno", run, run), _all(math.inf), run)
            is_better = b.fcmp_ordered(">", run, b.load(best))
            b.store(b.select(is_better, run, b.load(best)), best)
            b.store(b.select(is_better, b.spread(b.trunc(token, I32), RUN), b.load(best_runs)), best_runs)
        highest = b.external(f"llvm.vector.reduce.fmax.v{RUN}f32", F32, b.load(best))
        is_highest = b.fcmp_ordered("==", b.load(best), b.spread(highest, RUN))
        tokens = b.select(is_highest, b.add(b.load(best_runs), INTS(list(range(RUN)))), INTS([2**31 - 1] * RUN))
        token = b.zext(b.external(f"llvm.vector.reduce.smin.v{RUN}i32", I32, tokens), I64)
        is_finite = b.fcmp_ordered("<", b.external("llvm.fabs.f32", F32, highest), F32(math.inf))
        b.write(b.select(is_finite, token, I64(NO_TOKEN)), b.offset(out, row, 8))
    b.ret_void()


def _entry(b: Body, columns: Any, rows: Any, name: str, row: Any) -> Any:
    return b.read(I64, b.offset(columns, b.offset(row, rows, COLUMNS.index(name)), 8))


def _block_table(b: Body, columns: Any, rows: Any, row: Any) -> Any:
    start = b.offset(_entry(b, columns, rows, "table_starts", row), rows, len(COLUMNS))
    return b.offset(columns, start, 8)


def _own_slot(b: Body, columns: Any, rows: Any, row: Any) -> Any:
    index = _entry(b, columns, rows, "indices", row)
    block = b.read(I64, b.offset(_block_table(b, columns, rows, row), b.udiv(index, I64(BLOCK_TOKENS)), 8))
    return b.offset(b.urem(index, I64(BLOCK_TOKENS)), block, BLOCK_TOKENS)


def inverse_rms(b: Body, squares: Any, count: int, eps: float) -> Any:
    mean = b.fadd(b.fdiv(b.total(squares), F32(count)), F32(eps))
    return b.fdiv(F32(1), b.external("llvm.sqrt.f32", F32, mean))


def _all(value: float) -> Any:
    return FLOATS([float(value)] * RUN)


def exp(b: Body, x: Any) -> Any:
    """2^n * e^r with x = n ln 2 + r, good to fp32's last digit. NaN stays NaN."""
    # Beyond the clamp the result no longer matters, and its products would be denormals, which are very slow.
    for comparison, limit in (("<", -50), (">", 50)):
        x = b.select(b.fcmp_ordered(comparison, x, _all(limit)), _all(limit), x)
    rounder = _all(1.5 * 2**23 + 127)  # adding it leaves n + 127, the exponent field of 2^n, in the low bits
    shifted = b.multiply_add(x, _all(1 / math.log(2)), rounder)
    n, ln2_high = b.fsub(shifted, rounder), 355 / 512  # ln 2 in two parts, the first exact in fp32
    r = b.multiply_add(n, _all(ln2_high - math.log(2)), b.multiply_add(n, _all(-ln2_high), x))
    series = _all(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = b.multiply_add(series, r, _all(1 / math.factorial(power)))
    return b.fmul(series, b.bitcast(b.shl(b.bitcast(shifted, INTS), INTS([23] * RUN)), FLOATS))
