"""Writes a whole pass as one function of LLVM IR. Once the weights have streamed through the cache, Python is slow."""

from typing import Any

from llvmlite import ir

from vla_runtime.backends.cpu.builder import I64, Body
from vla_runtime.backends.cpu.layers import write_operations
from vla_runtime.backends.weights import Architecture

# `forward` takes the addresses of a model and of a pass, then the first stage and the one to stop before. Stage n is
# layer n, and the stage after the last layer is the head. Each of these tables is a row of int64, mostly addresses.
MODEL = (
    *("layers", "layer_count", "embedding", "final_norm", "head_kernel", "head", "logit_stride"),
    *("rope_table", "stream", "narrow", "wide", "staged", "logits", "last_tap", "tap_slot_bytes"),
)
LAYER = (
    *("keys", "values", "slots", "attention_norm", "mlp_norm", "qk_norm", "window", "tap"),
    *("qkv_kernel", "qkv", "output_kernel", "output", "gate_up_kernel", "gate_up", "down_kernel", "down"),
)
# After these come the logit rows, then each one's `low`, then each one's `high`, and then the batch's columns.
PASS = ("rows", "logit_count", "longest", "threads", "given")


def forward_module(sizes: Architecture, bfloat16_embedding: bool) -> Any:
    module = ir.Module()
    write_operations(module, sizes, bfloat16_embedding)
    member = _member(module, sizes)
    b = Body(module, "forward", 4)
    one_pass = b.fields(b.function.args[1], PASS)
    typical_width = b.offset(one_pass.longest, sizes.intermediate + sizes.vocabulary // 32)
    products = b.offset(I64(0), one_pass.rows, typical_width, sizes.hidden)  # In one step of a layer.
    b.run_on_team(member, list(b.function.args), products, one_pass.threads)
    b.ret_void()
    return module


def _member(module: Any, sizes: Architecture) -> Any:
    """What each thread of the team does. The chosen tokens are written over the pass's `low`."""
    b = Body(module, "forward_share", 5)
    model_address, pass_address, first, stop, team = b.function.args
    model = b.fields(model_address, MODEL)
    one_pass = b.fields(pass_address, PASS)
    logit_rows = b.offset(pass_address, 8 * len(PASS))
    lows, highs, columns = (b.offset(logit_rows, one_pass.logit_count, 8 * n) for n in (1, 2, 3))
    stream = model.stream

    def step(name: str, *arguments: Any) -> None:
        b.call(module.get_global(name), arguments)
        b.wait_for(team)

    def multiply(kernel: Any, product: Any, x: Any, rows: Any, out: Any, add_to_out: bool = False) -> None:
        b.call_address(kernel, product, x, rows, out if add_to_out else I64(0), out, model.staged, team)

    def tap(states: Any) -> None:
        with b.if_then(b.icmp_signed("!=", states, I64(0))):
            step("tap", stream, one_pass.rows, columns, states, model.tap_slot_bytes)

    taps_the_end = b.icmp_signed("!=", model.last_tap, I64(0))
    with b.if_then(b.icmp_signed("==", first, I64(0))):
        step("embed", columns, one_pass.rows, model.embedding, one_pass.given, stream)
    with b.loop(first, b.smaller(stop, model.layer_count)) as number:
        layer = b.fields(b.offset(model.layers, number, 8 * len(LAYER)), LAYER)
        cache = (one_pass.rows, columns, layer.keys, layer.values, layer.slots)
        tap(layer.tap)
        step("norm", stream, one_pass.rows, layer.attention_norm, model.narrow)
        multiply(layer.qkv_kernel, layer.qkv, model.narrow, one_pass.rows, model.wide)
        step("rotate_and_cache", model.wide, *cache, model.rope_table, layer.qk_norm)
        step("attend", model.wide, *cache, layer.window, one_pass.longest, model.narrow)
        # After the last attention, a row that needs no logits has left all that it owes in the cache.
        is_last = b.icmp_signed("==", b.offset(number, 1), model.layer_count)
        rows = b.select(b.and_(is_last, b.not_(taps_the_end)), one_pass.logit_count, one_pass.rows)
        with b.if_then(b.icmp_signed("<", rows, one_pass.rows)):
            step("keep_rows", stream, I64(sizes.hidden), logit_rows, rows)
            step("keep_rows", model.narrow, I64(sizes.heads * sizes.head_dim), logit_rows, rows)
        with b.if_then(b.icmp_signed(">", rows, I64(0))):
            multiply(layer.output_kernel, layer.output, model.narrow, rows, stream, add_to_out=True)
            step("norm", stream, rows, layer.mlp_norm, model.narrow)
            multiply(layer.gate_up_kernel, layer.gate_up, model.narrow, rows, model.wide)
            step("gate", model.wide, rows, model.narrow)
            multiply(layer.down_kernel, layer.down, model.narrow, rows, stream, add_to_out=True)
    rows = one_pass.logit_count
    reaches_head = b.icmp_signed(">", stop, model.layer_count)
    with b.if_then(b.and_(reaches_head, taps_the_end)):
        tap(model.last_tap)
        step("keep_rows", stream, I64(sizes.hidden), logit_rows, rows)
    with b.if_then(b.and_(reaches_head, b.icmp_signed(">", rows, I64(0)))):
        step("norm", stream, rows, model.final_norm, model.narrow)
        multiply(model.head_kernel, model.head, model.narrow, rows, model.logits)
        b.call(module.get_global("argmax"), [model.logits, model.logit_stride, rows, lows, highs, lows])
    b.ret_void()
    return b.function
