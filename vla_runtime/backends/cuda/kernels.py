"""What a transformer layer needs beside cuBLAS's products, in Triton.

The integers that they read are the batch's columns, which `backends/batch.py` explains. A padding row has the index -1.
It may hold anything, NaN included, so it must write to no slot of the cache.
"""

import triton
import triton.language as tl

from vla_runtime.backends import batch
from vla_runtime.backends.cuda import shapes

MAX_TREE_NODES = tl.constexpr(batch.MAX_TREE_NODES)
MAX_SPLITS = tl.constexpr(shapes.MAX_SPLITS)


@triton.jit
def embed(tokens, table, given, stream, SCALE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """One program for each row. A negative token stands for a row of the embeddings that were given."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    token = tl.load(tokens + row)
    if token < 0:
        value = tl.load(given + (-1 - token) * WIDTH + column, inside, 0.0).to(tl.float32)
    else:
        value = tl.load(table + token * WIDTH + column, inside, 0.0).to(tl.float32) * SCALE
    tl.store(stream + row * WIDTH + column, value, inside)


@triton.jit(do_not_specialize=["offset"])
def tap(
    stream,
    states,
    offset,
    indices,
    table_starts,
    blocks,
    SLOT_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
):
    """One program for each row. It copies the row into its slot of `states`, from the column `offset` on."""
    row = tl.program_id(0).to(tl.int64)
    index = tl.load(indices + row)
    if index < 0:
        return
    block = tl.load(blocks + tl.load(table_starts + row) + index // BLOCK_TOKENS)
    slot = block * BLOCK_TOKENS + index % BLOCK_TOKENS
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    tl.store(states + slot * SLOT_WIDTH + offset + column, tl.load(stream + row * WIDTH + column, inside, 0.0), inside)


@triton.jit
def add_norm(
    stream, delta, weight, out, EPS: tl.constexpr, ADD: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """One program for each row: stream += delta, then out = the stream's RMS norm."""
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    here = tl.program_id(0).to(tl.int64) * WIDTH + column
    hidden = tl.load(stream + here, inside, 0.0)
    if ADD:
        hidden += tl.load(delta + here, inside, 0.0).to(tl.float32)
        tl.store(stream + here, hidden, inside)
    normed = hidden * tl.rsqrt(tl.sum(hidden * hidden) / WIDTH + EPS) * tl.load(weight + column, inside, 0.0)
    tl.store(out + here, normed, inside)


@triton.jit
def add_adaptive_norm(
    stream,
    delta,
    last_table,
    table,
    steps,
    out,
    EPS: tl.constexpr,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The same, with each row's scale, shift and gate taken from its step's part of a table."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    here = row * WIDTH + column
    scales = tl.load(steps + row) * 3 * WIDTH + column
    hidden = tl.load(stream + here, inside, 0.0)
    if ADD:
        gates = tl.load(last_table + scales + 2 * WIDTH, inside, 0.0)
        hidden += tl.load(delta + here, inside, 0.0).to(tl.float32) * gates
        tl.store(stream + here, hidden, inside)
    normed = hidden * tl.rsqrt(tl.sum(hidden * hidden) / WIDTH + EPS) * tl.load(table + scales, inside, 0.0)
    tl.store(out + here, normed + tl.load(table + scales + WIDTH, inside, 0.0), inside)


@triton.jit(do_not_specialize=["slots"])
def rotate_and_cache(
    qkv,
    keys,
    values,
    slots,
    indices,
    table_starts,
    blocks,
    rope_table,
    rope_positions,
    rope_axes,
    qk_norm,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QK_NORM: tl.constexpr,
    THREE_AXES: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
):
    """One program for each row and each few of its query, key and value heads."""
    row = tl.program_id(0).to(tl.int64)
    index = tl.load(indices + row)
    if index < 0:
        return
    block = tl.load(blocks + tl.load(table_starts + row) + index // BLOCK_TOKENS)
    slot = block * BLOCK_TOKENS + index % BLOCK_TOKENS
    head = tl.program_id(1).to(tl.int64) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    half = tl.arange(0, DIM // 2)[None, :]
    is_query = head < HEADS
    is_rotated = head < HEADS + KV_HEADS
    inside = head < HEADS + 2 * KV_HEADS
    is_key = is_rotated & ~is_query
    is_value = inside & ~is_rotated
    here = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + half
    low = tl.load(here, inside, 0.0).to(tl.float32)
    high = tl.load(here + DIM // 2, inside, 0.0).to(tl.float32)

    value = values + ((head - HEADS - KV_HEADS) * slots + slot) * DIM + half
    tl.store(value, low, is_value)
    tl.store(value + DIM // 2, high, is_value)

    if QK_NORM:
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + EPS)
        weight = qk_norm + tl.where(is_query, 0, DIM) + half
        low = low * inverse_rms * tl.load(weight)
        high = high * inverse_rms * tl.load(weight + DIM // 2)
    if THREE_AXES:
        position = tl.load(rope_positions + row * 3 + tl.load(rope_axes + half))
    else:
        position = tl.load(rope_positions + row)
    angle = rope_table + position * DIM + half
    cos = tl.load(angle)
    sin = tl.load(angle + DIM // 2)
    rotated_low = low * cos - high * sin
    rotated_high = high * cos + low * sin
    tl.store(here, rotated_low, is_query)
    tl.store(here + DIM // 2, rotated_high, is_query)
    key = keys + ((head - HEADS) * slots + slot) * DIM + half
    tl.store(key, rotated_low, is_key)
    tl.store(key + DIM // 2, rotated_high, is_key)


@triton.jit
def gate(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr):
    """One program for each row and block of columns. The tanh form of GELU is written as a sigmoid, like SiLU."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    x = tl.load(gate_up + row * 2 * WIDTH + column, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + column, inside, 0.0).to(tl.float32)
    argument = 1.5957691216057308 * (x + 0.044715 * x * x * x) if GELU else x
    tl.store(out + row * WIDTH + column, x * tl.sigmoid(argument) * up, inside)


@triton.jit(do_not_specialize=["slots", "window"])
def attend(
    qkv,
    keys,
    values,
    slots,
    window,
    tiles,
    indices,
    positions,
    visible,
    hidden,
    table_starts,
    blocks,
    out,
    parts,
    log_sums,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
):
    """Flash attention over a block table. One program for each tile, key head and split of the keys.

    A tile is (first row, rows), all of one sequence. With one split the result goes to `out`. With more, each split's
    goes to `parts`, and `join` weighs them by `log_sums`. SCALE includes log2(e), since the exponentials are in base 2.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    first_row = tl.load(tiles + tl.program_id(0) * 2).to(tl.int32)
    row_count = tl.load(tiles + tl.program_id(0) * 2 + 1).to(tl.int32)
    if row_count == 0:
        return

    # The query heads that share a key head sit side by side in the tile, so each key is read once for all of them.
    m = tl.arange(0, BLOCK_M)
    d = tl.arange(0, DIM)[None, :]
    row = first_row + m // GROUP
    head = kv_head * GROUP + m % GROUP
    live = m < row_count * GROUP
    query = tl.load(qkv + ((row * (HEADS + 2 * KV_HEADS) + head) * DIM)[:, None] + d, live[:, None], 0.0)
    own_index = tl.load(indices + row, live, 0).to(tl.int32)
    row_start = tl.load(positions + row, live, 2**30).to(tl.int32) - window + 1
    row_stop = tl.load(visible + row, live, 0).to(tl.int32)
    hidden_bits = tl.load(hidden + row, live, 0)
    table = blocks + tl.load(table_starts + first_row)

    tile_start = tl.maximum(tl.min(row_start), 0)
    tile_stop = tl.max(row_stop)
    span = tl.cdiv(tl.cdiv(tile_stop - tile_start, splits), BLOCK_N) * BLOCK_N
    start = tile_start + split * span
    stop = tl.minimum(start + span, tile_stop)
    row_stop = tl.minimum(row_stop, stop)

    highest = tl.full([BLOCK_M], -1e30, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    mixed = tl.zeros([BLOCK_M, DIM], tl.float32)
    for first_key in range(start, stop, BLOCK_N):
        # Lanes past the end read the last key again, which is no more likely to hold NaN than any that the tile sees.
        n = first_key + tl.arange(0, BLOCK_N)
        read = tl.minimum(n, stop - 1)
        slot = tl.load(table + read // BLOCK_TOKENS) * BLOCK_TOKENS + read % BLOCK_TOKENS
        where = ((kv_head.to(tl.int64) * slots + slot) * DIM)[:, None] + d
        distance = tl.minimum(tl.maximum(own_index[:, None] - n[None, :], 0), MAX_TREE_NODES)
        is_hidden = ((hidden_bits[:, None] >> distance.to(tl.int64)) & 1) == 1
        seen = (n[None, :] >= row_start[:, None]) & (n[None, :] < row_stop[:, None]) & ~is_hidden
        score = tl.dot(query, tl.trans(tl.load(keys + where)), input_precision="ieee") * SCALE
        score = tl.where(seen, score, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(score, 1))
        weight = tl.exp2(score - new_highest[:, None])
        fade = tl.exp2(highest - new_highest)
        total = total * fade + tl.sum(weight, 1)
        highest = new_highest
        mixed = tl.dot(weight.to(query.dtype), tl.load(values + where), mixed * fade[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)
    mixed = mixed / total[:, None]
    here = (row * HEADS + head) * splits + split
    if splits == 1:
        tl.store(out + here[:, None] * DIM + d, mixed, live[:, None])
    else:
        tl.store(parts + here[:, None] * DIM + d, mixed, live[:, None])
        tl.store(log_sums + here, highest + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits"])
def join(parts, log_sums, out, splits, DIM: tl.constexpr):
    """One program for each row and query head."""
    here = tl.program_id(0)
    split = tl.arange(0, MAX_SPLITS)
    inside = split < splits
    d = tl.arange(0, DIM)
    log_sum = tl.load(log_sums + here * splits + split, inside, float("-inf"))
    weight = tl.exp2(log_sum - tl.max(log_sum))
    part = tl.load(parts + (here * splits + split)[:, None] * DIM + d[None, :], inside[:, None], 0.0)
    tl.store(out + here * DIM + d, tl.sum(part * weight[:, None], 0) / tl.sum(weight))
