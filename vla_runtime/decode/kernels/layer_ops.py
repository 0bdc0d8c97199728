"""Writes a Llama layer as LLVM IR, for one model's sizes. All between its matrix products is fp32."""

import math
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from vla_runtime.decode.kernels.builder import F32, FLOATS, I32, I64, INTS, RUN, Body

PREFETCH_TOKENS = 16
# `places` is int64 [rows, 2]: each row's position, and the address of the int64 cache slots of positions up to it.
# `layer` takes the addresses of these two tables of int64, then the layer's keys, values and count of slots.
PASS = ("x", "rows", "places", "turns", "end", "scratch", "more_scratch", "threads")
LAYER = ("attention_norm", "mlp_norm", "window")  # then the two `addresses` of qkv, output, gate_up and down


@dataclass(frozen=True)
class Sizes:
    hidden: int  # it and `intermediate` are multiples of RUN
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float

    @property
    def qkv(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim


def layer_module(sizes: Sizes) -> Any:
    module = ir.Module()
    _norm(module, sizes)
    _swiglu(module, sizes)
    _rotate_and_cache(module, sizes)
    _attend(module, sizes)
    _entry(module, sizes, _layer(module))
    return module


def _layer(module: Any) -> Any:
    """What each thread of a team does. Every step takes its own share of the work."""
    b = Body(module, "layer_share", 7)
    one_pass, layer, keys, values, slots, staged, team = b.function.args
    attention_norm, mlp_norm, window, *products = b.integers(layer, len(LAYER) + 8)
    qkv, output, gate_up, down = zip(products[::2], products[1::2], strict=True)
    x, rows, places, turns, end, inner, wide, _ = b.integers(one_pass, len(PASS))

    def step(name: str, *arguments: Any) -> None:
        b.call(module.get_global(name), arguments)
        b.wait_for(team)

    step("norm", x, rows, attention_norm, inner)
    b.call_address(*qkv, inner, rows, I64(0), wide, staged, team)
    step("rotate_and_cache", wide, rows, places, keys, values, slots, turns)
    step("attend", wide, rows, places, keys, values, slots, window, end, inner)
    b.call_address(*output, inner, rows, x, x, staged, team)
    step("norm", x, rows, mlp_norm, inner)
    b.call_address(*gate_up, inner, rows, I64(0), wide, staged, team)
    step("swiglu", wide, rows, inner)
    b.call_address(*down, inner, rows, x, x, staged, team)
    b.ret_void()
    return b.function


def _entry(module: Any, sizes: Sizes, layer: Any) -> None:
    """One call for the whole layer: once the weights have streamed through the cache, Python is slow."""
    b = Body(module, "layer", 5)
    _, rows, _, _, end, *_, threads = b.integers(b.function.args[0], len(PASS))
    widest = max(sizes.hidden, sizes.intermediate, sizes.heads * sizes.head_dim)
    staged = b.allocate(b.mul(rows, I64(widest + RUN)))
    products = b.offset(I64(0), rows, b.offset(end, sizes.intermediate), sizes.hidden)  # in a typical step
    b.run_on_team(layer, [*b.function.args, staged], products, threads)
    b.free(staged)
    b.ret_void()


def _norm(module: Any, sizes: Sizes) -> None:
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
        mean = b.fadd(b.fdiv(b.total(b.load(squares)), F32(sizes.hidden)), F32(sizes.eps))
        scale = b.spread(b.fdiv(F32(1), b.external("llvm.sqrt.f32", F32, mean)), RUN)
        with b.loop(I64(0), row_bytes, I64(4 * RUN)) as at:
            value = b.fmul(b.read(FLOATS, b.add(x, b.add(row, at))), scale)
            b.write(b.fmul(value, b.read(FLOATS, b.add(weight, at))), b.add(out, b.add(row, at)))
    b.ret_void()


def _swiglu(module: Any, sizes: Sizes) -> None:
    """out = gate / (1 + exp(-gate)) * up, from rows of [gate, up]"""
    b = Body(module, "swiglu", 3)
    gate_up, rows, out = b.function.args
    half_bytes = 4 * sizes.intermediate
    with b.loop(*b.own_share(rows)) as row, b.loop(I64(0), I64(half_bytes), I64(4 * RUN)) as at:
        source = b.offset(b.add(gate_up, at), row, 2 * half_bytes)
        gate, up = b.read(FLOATS, source), b.read(FLOATS, b.offset(source, half_bytes))
        silu = b.fdiv(gate, b.fadd(_all(1), _exp(b, b.fneg(gate))))
        b.write(b.fmul(silu, up), b.offset(b.add(out, at), row, half_bytes))
    b.ret_void()


def _rotate_and_cache(module: Any, sizes: Sizes) -> None:
    """Rotates queries and keys in place, and caches keys and values. Caches are [kv_heads, slots, dim]."""
    b = Body(module, "rotate_and_cache", 7)
    qkv, rows, places, keys, values, slots, turns = b.function.args
    dim, head_bytes = sizes.head_dim, 4 * sizes.head_dim
    head_type = ir.VectorType(F32, dim)
    swap_halves = ir.VectorType(I32, dim)([(i + dim // 2) % dim for i in range(dim)])
    with b.loop(*b.own_share(rows)) as row:
        position, own_slots = _place(b, places, row)
        own, turn = b.offset(qkv, row, 4 * sizes.qkv), b.offset(turns, position, 2 * head_bytes)
        cos, signed_sin = b.read(head_type, turn), b.read(head_type, b.offset(turn, head_bytes))
        with b.loop(I64(0), I64(sizes.heads + sizes.kv_heads)) as head:
            address = b.offset(own, head, head_bytes)
            value = b.read(head_type, address)
            b.write(
                b.multiply_add(b.shuffle_vector(value, value, swap_halves), signed_sin, b.fmul(value, cos)), address
            )
        with b.loop(I64(0), I64(sizes.kv_heads)) as head:
            slot = b.offset(_slot(b, own_slots, position), head, slots)
            for cache, first_head in ((keys, sizes.heads), (values, sizes.heads + sizes.kv_heads)):
                value = b.read(head_type, b.offset(own, b.offset(head, first_head), head_bytes))
                b.write(value, b.offset(cache, slot, head_bytes))
    b.ret_void()


def _attend(module: Any, sizes: Sizes) -> None:
    """Each row reads its own slots where they lie, up to its own position: no gather and no mask."""
    b = Body(module, "attend", 9)
    qkv, rows, places, keys, values, slots, window, end, out = b.function.args
    dim, head_bytes = sizes.head_dim, 4 * sizes.head_dim
    head_type, scores = ir.VectorType(F32, dim), b.allocate(b.offset(end, RUN))
    with b.loop(*b.own_share(b.mul(rows, I64(sizes.heads)))) as item:
        head, row = b.udiv(item, rows), b.urem(item, rows)
        position, own_slots = _place(b, places, row)
        stop = b.offset(position, 1)
        start = b.sub(stop, b.smaller(window, stop))
        first_slot = b.mul(b.udiv(head, I64(sizes.heads // sizes.kv_heads)), slots)
        query = b.read(head_type, b.offset(b.offset(qkv, row, 4 * sizes.qkv), head, head_bytes))

        def cached(cache: Any, token: Any) -> Any:
            def address(place: Any) -> Any:
                return b.offset(cache, b.add(first_slot, _slot(b, own_slots, place)), head_bytes)

            b.prefetch(address(b.smaller(b.offset(token, PREFETCH_TOKENS), position)), head_bytes)
            return b.read(head_type, address(token))

        best = b.variable(F32(-math.inf))
        with b.loop(start, stop) as token:
            score = b.fmul(b.total(b.fmul(query, cached(keys, token))), F32(dim**-0.5))
            b.write(score, b.offset(scores, token, 4))
            b.store(b.larger(score, b.load(best)), best)
        b.write(FLOATS(None), b.offset(scores, stop, 4))  # the last run reads past the end
        with b.loop(start, stop, I64(RUN)) as token:
            address = b.offset(scores, token, 4)
            b.write(_exp(b, b.fsub(b.read(FLOATS, address), b.spread(b.load(best), RUN))), address)
        mixed, weight_sum = b.variable(head_type(None)), b.variable(F32(0))
        with b.loop(start, stop) as token:
            weight = b.read(F32, b.offset(scores, token, 4))
            b.store(b.fadd(b.load(weight_sum), weight), weight_sum)
            b.store(b.multiply_add(b.spread(weight, dim), cached(values, token), b.load(mixed)), mixed)
        result = b.fdiv(b.load(mixed), b.spread(b.load(weight_sum), dim))
        b.write(result, b.offset(out, b.offset(head, row, sizes.heads), head_bytes))
    b.free(scores)
    b.ret_void()


def _place(b: Body, places: Any, row: Any) -> tuple[Any, Any]:
    address = b.offset(places, row, 16)
    return b.read(I64, address), b.read(I64, b.offset(address, 8))


def _slot(b: Body, own_slots: Any, position: Any) -> Any:
    return b.read(I64, b.offset(own_slots, position, 8))


def _all(value: float) -> Any:
    return FLOATS([float(value)] * RUN)


def _exp(b: Body, x: Any) -> Any:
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
