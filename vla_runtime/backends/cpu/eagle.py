"""Writes an EAGLE-3 head's whole greedy draft as one function of LLVM IR. `models/heads/eagle.py` is its definition.

A level of a small head takes a few dozen microseconds here, and ten times that as separate calls from Python.
"""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from vla_runtime.backends.cpu import beam
from vla_runtime.backends.cpu.builder import F32, FLOATS, I64, RUN, Body
from vla_runtime.backends.cpu.layers import COLUMNS, inverse_rms, write_operations
from vla_runtime.backends.weights import Architecture

# `draft` takes the addresses of a head and of a call. Each is a row of int64, mostly addresses.
HEAD = (
    *("embedding", "tap_norms", "input_norm", "token_norm", "state_norm", "mlp_norm", "final_norm", "qk_norm"),
    *("fc_kernel", "fc", "qkv_kernel", "qkv", "output_kernel", "output", "gate_up_kernel", "gate_up"),
    *("down_kernel", "down", "head_kernel", "head", "logit_stride", "target_tokens", "window"),
    *("states", "slot_bytes", "keys", "values", "slots", "rope_table"),
    *("stream", "narrow", "wide", "staged", "logits", "beam_columns", "scores", "candidates"),
)
# After these come each sequence's last row, each row's slot in the target's cache, and the columns of the entries.
# `least` is in thousandths of a log-probability. The count of levels that were drafted is written over `levels`.
CALL = ("rows", "sequences", "levels", "least", "longest", "threads")


@dataclass(frozen=True, kw_only=True)
class EagleShape:
    sizes: Architecture
    width: int  # Of the beam.
    tap_columns: tuple[int, ...]  # Where each tap that `fc` reads lies among those that the target keeps.
    tap_hidden: int
    bfloat16_embedding: bool
    norm_before_residual: bool
    norm_output: bool


def eagle_module(shape: EagleShape) -> Any:
    module = ir.Module()
    sizes = shape.sizes
    write_operations(module, sizes, shape.bfloat16_embedding)
    beam.write_selection(module, sizes, shape.width)
    _read_states(module, shape)
    _join(module, shape)
    member = _member(module, shape)
    b = Body(module, "draft", 2)
    call = b.fields(b.function.args[1], CALL)
    products = b.offset(I64(0), call.sequences, shape.width, sizes.intermediate, sizes.hidden)
    b.run_on_team(member, list(b.function.args), products, call.threads)
    b.ret_void()
    return module


def _member(module: Any, shape: EagleShape) -> Any:
    """What each thread of the team does. The first level's rows are the entries, and each later one's are the beam."""
    sizes = shape.sizes
    b = Body(module, "draft_share", 3)
    head_address, call_address, team = b.function.args
    head = b.fields(head_address, HEAD)
    call = b.fields(call_address, CALL)
    last_rows = b.offset(call_address, 8 * len(CALL))
    state_slots = b.offset(last_rows, call.sequences, 8)
    entry_columns = b.offset(state_slots, call.rows, 8)
    beam_rows = b.mul(call.sequences, I64(shape.width))
    least = b.fmul(b.sitofp(call.least, F32), F32(1e-3))

    def step(name: str, *arguments: Any) -> None:
        b.call(module.get_global(name), arguments)
        b.wait_for(team)

    def multiply(name: str, x: Any, rows: Any, out: Any, add_to_out: bool = False) -> None:
        kernel = getattr(head, f"{name}_kernel")
        b.call_address(kernel, getattr(head, name), x, rows, out if add_to_out else I64(0), out, head.staged, team)

    step("read_states", head.states, head.slot_bytes, state_slots, call.rows, head_address, head.narrow)
    multiply("fc", head.narrow, call.rows, head.stream)
    drafted = b.variable(call.levels)
    with b.loop(I64(0), call.levels) as level, b.if_then(b.icmp_signed("<", level, b.load(drafted))):
        is_first = b.icmp_signed("==", level, I64(0))
        columns = b.select(is_first, entry_columns, head.beam_columns)
        rows = b.select(is_first, call.rows, beam_rows)
        cache = (rows, columns, head.keys, head.values, head.slots)
        step("embed", columns, rows, head.embedding, I64(0), head.wide)
        step("join", head.wide, head.stream, rows, head.token_norm, head.state_norm, head.narrow)
        multiply("qkv", head.narrow, rows, head.wide)
        step("rotate_and_cache", head.wide, *cache, head.rope_table, head.qk_norm)
        step("attend", head.wide, *cache, head.window, call.longest, head.narrow)
        with b.if_then(is_first):
            step("keep_rows", head.stream, I64(sizes.hidden), last_rows, call.sequences)
            step("keep_rows", head.narrow, I64(sizes.heads * sizes.head_dim), last_rows, call.sequences)
        rows = b.select(is_first, call.sequences, beam_rows)
        multiply("output", head.narrow, rows, head.stream, add_to_out=True)
        step("norm", head.stream, rows, head.mlp_norm, head.narrow)
        multiply("gate_up", head.narrow, rows, head.wide)
        step("gate", head.wide, rows, head.narrow)
        multiply("down", head.narrow, rows, head.stream, add_to_out=True)
        step("norm", head.stream, rows, head.final_norm, head.narrow)
        multiply("head", head.narrow, rows, head.logits)
        candidates = b.offset(head.candidates, level, beam_rows, 4 * beam.CANDIDATE_FLOATS)
        each = b.select(is_first, I64(1), I64(shape.width))
        step(
            "select", head.logits, head.logit_stride, call.sequences, each, head.target_tokens, head.scores, candidates
        )
        step("follow", head.narrow if shape.norm_output else head.stream, beam_rows, each, candidates, head.wide)
        with b.loop(*b.own_share(beam_rows)) as row:
            at = b.mul(row, I64(4 * sizes.hidden))
            b.external("memcpy", I64, b.add(head.stream, at), b.add(head.wide, at), I64(4 * sizes.hidden))
        tables = b.offset(entry_columns, call.rows, 8 * len(COLUMNS))
        with b.if_then(is_first):
            step("start_beam", head.beam_columns, call.sequences, entry_columns, call.rows, last_rows, tables)
        step("descend", head.beam_columns, call.sequences, level, candidates)
        # Every thread reads the same scores, so all stop together.
        best = b.variable(F32(float("-inf")))
        with b.loop(I64(0), call.sequences) as sequence:
            b.store(b.larger(b.read(F32, b.offset(head.scores, sequence, 4 * shape.width)), b.load(best)), best)
        b.store(b.select(b.fcmp_ordered("<", b.load(best), least), b.offset(level, 1), b.load(drafted)), drafted)
    b.write(b.load(drafted), b.offset(call_address, 8 * CALL.index("levels")))
    b.ret_void()
    return b.function


def _read_states(module: Any, shape: EagleShape) -> None:
    """Lays each row's taps end to end, with whichever of the two norms the head has."""
    b = Body(module, "read_states", 6)
    states, slot_bytes, slots, rows, head_address, out = b.function.args
    head = b.fields(head_address, HEAD)
    tap_bytes = 4 * shape.tap_hidden
    joined = len(shape.tap_columns) * shape.tap_hidden
    with b.loop(*b.own_share(rows)) as row:
        source = b.offset(states, b.read(I64, b.offset(slots, row, 8)), slot_bytes)
        target = b.offset(out, row, 4 * joined)
        for place, column in enumerate(shape.tap_columns):
            tap = b.offset(target, place * tap_bytes)
            b.external("memcpy", I64, tap, b.offset(source, column * tap_bytes), I64(tap_bytes))
            with b.if_then(b.icmp_signed("!=", head.tap_norms, I64(0))):
                _normalise(b, tap, b.offset(head.tap_norms, place * tap_bytes), tap, shape.tap_hidden, shape.sizes.eps)
        with b.if_then(b.icmp_signed("!=", head.input_norm, I64(0))):
            _normalise(b, target, head.input_norm, target, joined, shape.sizes.eps)
    b.ret_void()


def _join(module: Any, shape: EagleShape) -> None:
    """Each row of `out` is the normalised embedding, and then the normalised state."""
    b = Body(module, "join", 6)
    embedded, stream, rows, token_norm, state_norm, out = b.function.args
    hidden = shape.sizes.hidden
    with b.loop(*b.own_share(rows)) as row:
        target = b.offset(out, row, 8 * hidden)
        state = b.offset(stream, row, 4 * hidden)
        _normalise(b, b.offset(embedded, row, 4 * hidden), token_norm, target, hidden, shape.sizes.eps)
        _normalise(b, state, state_norm, b.offset(target, 4 * hidden), hidden, shape.sizes.eps)
        if shape.norm_before_residual:
            b.external("memcpy", I64, state, b.offset(target, 4 * hidden), I64(4 * hidden))
    b.ret_void()


def _normalise(b: Body, source: Any, weight: Any, target: Any, count: int, eps: float) -> None:
    squares = b.variable(FLOATS(None))
    with b.loop(I64(0), I64(4 * count), I64(4 * RUN)) as at:
        value = b.read(FLOATS, b.add(source, at))
        b.store(b.multiply_add(value, value, b.load(squares)), squares)
    scale = b.spread(inverse_rms(b, b.load(squares), count, eps), RUN)
    with b.loop(I64(0), I64(4 * count), I64(4 * RUN)) as at:
        value = b.fmul(b.read(FLOATS, b.add(source, at)), scale)
        b.write(b.fmul(value, b.read(FLOATS, b.add(weight, at))), b.add(target, at))
