"""Writes the packed matrix product as LLVM IR: out = (x @ weights.T) * scale + add.

Weights lie in panels, [outputs / width, words, width], so that a thread reads one straight run of memory. A tile
multiplies one panel by several rows of x with every sum in a register, which is why a further row is nearly free.
Each sum runs over the inputs in order, so a row's result does not depend on the rows beside it.

Arithmetic is fp32, but against integer weights it is integer: widening those to floats takes longer than reading them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal

from llvmlite import ir

from vla_runtime.backends.cpu import staging
from vla_runtime.backends.cpu.builder import F32, I8, I16, I32, I64, Body

Storage = Literal[
    "float32", "bfloat16", "float16", "int8", "int6", "amx"
]  # The last is bfloat16, laid out for `amx.py`.

# Both entries take the address of these int64s first. `matmul` starts a team of threads. One that is already running
# calls `share`, which can add a residual in place of the bias.
PRODUCT = ("inputs", "words", "weights", "panels", "scale", "bias")
VECTORS = 2  # across a panel
TILES_AT_ONCE = 6  # more rows than this no longer stay in the cache while the weights stream past
PREFETCH_BYTES = 4096
FOURTH_SHIFTS = (6, 4, 2)  # in int6: where the lowest two bits of three weights belong in the fourth


@dataclass(frozen=True)
class Layout:
    storage: Storage
    lanes: int  # floats in a vector register: 8 with AVX2, 16 with AVX-512

    @property
    def is_integer(self) -> bool:
        return self.storage in ("int8", "int6")

    @property
    def width(self) -> int:
        return VECTORS * self.lanes

    @property
    def tile_rows(self) -> int:
        registers = 2 * self.lanes
        return (registers - VECTORS - (6 if self.storage == "int6" else 2)) // VECTORS

    @property
    def bytes_per_word(self) -> int:
        """Of a panel, for each word of a staged row."""
        return self.width * {"float32": 8, "amx": 8, "int6": 3}.get(self.storage, 4) // 2


def matmul_module(layout: Layout) -> Any:
    module = ir.Module()
    tiles = [_tile(module, layout, rows) for rows in range(1, layout.tile_rows + 1)]
    _entry(module, layout, _share(module, layout, tiles))
    return module


def _words_of_weights(b: Body, layout: Layout, address: Any) -> Iterator[list[Any]]:
    """Those that are stored together. int6 has three words as int8, and a fourth in their lowest two bits."""
    if layout.storage != "int6":
        yield _load_weights(b, layout, address)
        return
    plain, wide = replace(layout, storage="int8"), ir.VectorType(I16, 2 * layout.lanes)
    places = [b.offset(address, word * plain.bytes_per_word) for word in range(3)]
    yield from (_load_weights(b, plain, place) for place in places)
    pairs = ir.VectorType(I16, layout.width)  # x86 shifts no single bytes
    parts = [b.and_(b.read(pairs, place), pairs([0x0303] * pairs.count)) for place in places]
    fourth = reduce(
        b.or_, (b.shl(part, pairs([by] * pairs.count)) for part, by in zip(parts, FOURTH_SHIFTS, strict=True))
    )
    fourth = b.bitcast(fourth, ir.VectorType(I8, VECTORS * wide.count))
    halves = (ir.VectorType(I32, wide.count)(list(range(v * wide.count, (v + 1) * wide.count))) for v in range(VECTORS))
    yield [b.sext(b.shuffle_vector(fourth, fourth, half), wide) for half in halves]


def _load_weights(b: Body, layout: Layout, address: Any) -> list[Any]:
    """One word's weights across the panel, widened to fp32 or to pairs of int16."""
    lanes, floats = layout.lanes, ir.VectorType(F32, layout.lanes)
    if layout.storage == "bfloat16":  # the halves of each 32-bit word belong to the first and the second vector
        words = ir.VectorType(I32, lanes)
        pairs = b.read(words, address)
        halves = b.shl(pairs, words([16] * lanes)), b.and_(pairs, words([-0x10000] * lanes))
        return [b.bitcast(half, floats) for half in halves]
    stored, widen, wide = {
        "float32": (floats, b.bitcast, floats),
        "float16": (ir.VectorType(ir.HalfType(), lanes), b.fpext, floats),
        "int8": (ir.VectorType(I8, 2 * lanes), b.sext, ir.VectorType(I16, 2 * lanes)),
    }[layout.storage]
    size = layout.bytes_per_word // VECTORS
    return [widen(b.read(stored, b.offset(address, v * size)), wide) for v in range(VECTORS)]


def _accumulate(b: Body, layout: Layout, value: Any, column: Any, total: Any) -> Any:
    if not layout.is_integer:
        return b.multiply_add(value, column, total)
    pairwise = "llvm.x86.avx512.pmaddw.d.512" if layout.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
    return b.add(b.external(pairwise, total.type, b.bitcast(value, column.type), column), total)


def _tile(module: Any, layout: Layout, rows: int) -> Any:
    """One panel times `rows` staged rows. `ahead` is memory to fetch meanwhile."""
    b = Body(module, f"tile{rows}", 9)
    b.function.attributes.add("noinline")
    x, words, weights, ahead, scale, add, add_stride, out, out_stride = b.function.args
    word, floats = I32 if layout.is_integer else F32, ir.VectorType(F32, layout.lanes)
    sums = [[b.variable(ir.VectorType(word, layout.lanes)(None)) for _ in range(VECTORS)] for _ in range(rows)]

    def staged(kind: Any, k: Any, row: int) -> Any:
        return b.spread(b.read(kind, b.offset(b.offset(x, k, 4 * rows), 4 * row)), layout.lanes)

    together = 4 if layout.storage == "int6" else 1
    with b.loop(I64(0), words, I64(together)) as k:
        b.prefetch(b.offset(ahead, k, layout.bytes_per_word), together * layout.bytes_per_word)
        for within, columns in enumerate(_words_of_weights(b, layout, b.offset(weights, k, layout.bytes_per_word))):
            for row in range(rows):
                value = staged(word, b.offset(k, within), row)
                for total, column in zip(sums[row], columns, strict=True):
                    b.store(_accumulate(b, layout, value, column, b.load(total)), total)
    for row in range(rows):
        for v, total in enumerate(sums[row]):
            at, result = 4 * v * layout.lanes, b.load(total)
            if layout.is_integer:
                result = b.fmul(b.sitofp(result, floats), staged(F32, words, row))
                result = b.fmul(result, b.read(floats, b.offset(scale, at)))
            result = b.fadd(result, b.read(floats, b.offset(b.offset(add, add_stride, 4 * row), at)))
            b.write(result, b.offset(b.offset(out, out_stride, 4 * row), at))
    b.ret_void()
    return b.function


def _share(module: Any, layout: Layout, tiles: list[Any]) -> Any:
    """One thread's part: for a few tiles' rows at a time, it stages some, then multiplies all by its own panels."""
    b = Body(module, "share", 7)
    product, x, all_rows, residual, out, staged, team = b.function.args
    inputs, words, weights, panels, scale, bias = b.integers(product, len(PRODUCT))
    outputs, staged_words = b.mul(panels, I64(layout.width)), b.offset(words, 1)
    has_residual = b.icmp_signed("!=", residual, I64(0))
    add, add_stride = b.select(has_residual, residual, bias), b.select(has_residual, outputs, I64(0))
    height = b.divide_up(all_rows, b.divide_up(all_rows, I64(layout.tile_rows)))  # 16 rows: two tiles of 8
    at_once, own_panels = b.mul(height, I64(TILES_AT_ONCE)), b.own_share(panels)
    stage = staging.stage_integers if layout.is_integer else staging.stage_floats
    b.prefetch(b.offset(weights, own_panels[0], words, layout.bytes_per_word), PREFETCH_BYTES)
    with b.loop(I64(0), all_rows, at_once) as done:
        rows = b.smaller(at_once, b.sub(all_rows, done))
        with b.loop(*b.own_share(rows)) as row:
            first = b.sub(row, within := b.urem(row, height))
            target = b.offset(b.offset(staged, first, staged_words, 4), within, 4)
            word_stride = b.mul(b.smaller(height, b.sub(rows, first)), I64(4))
            stage(b, b.offset(x, b.add(done, row), inputs, 4), inputs, target, word_stride)
        b.wait_for(team)
        with b.loop(*own_panels) as panel, b.loop(I64(0), rows, height) as first:
            own, row = b.offset(weights, panel, words, layout.bytes_per_word), b.add(done, first)
            # Later tiles find this panel in the cache, so they fetch the next one.
            is_first = b.icmp_signed("==", first, I64(0))
            ahead = b.select(is_first, b.offset(own, PREFETCH_BYTES), b.offset(own, words, layout.bytes_per_word))
            tile_scale, tile_add, tile_out = (b.offset(base, panel, 4 * layout.width) for base in (scale, add, out))
            arguments = [b.offset(staged, first, staged_words, 4), words, own, ahead, tile_scale]
            arguments += [b.offset(tile_add, row, add_stride, 4), add_stride, b.offset(tile_out, row, outputs, 4)]
            tile_rows = b.smaller(height, b.sub(rows, first))
            for count, tile in enumerate(tiles, 1):
                with b.if_then(b.icmp_signed("==", tile_rows, I64(count))):
                    b.call(tile, [*arguments, outputs])
        b.wait_for(team)
    b.ret_void()
    return b.function


def _entry(module: Any, layout: Layout, share: Any) -> None:
    b = Body(module, "matmul", 5)
    product, x, rows, out, threads = b.function.args
    inputs, words, _, panels, *_ = b.integers(product, len(PRODUCT))
    staged = b.allocate(b.mul(b.smaller(rows, I64(TILES_AT_ONCE * layout.tile_rows)), b.offset(words, 1)))
    products = b.offset(I64(0), rows, inputs, panels, layout.width)
    b.run_on_team(share, [product, x, rows, I64(0), out, staged], products, threads)
    b.free(staged)
    b.ret_void()
