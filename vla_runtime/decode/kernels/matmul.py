"""Writes the packed matrix product as LLVM IR: out = (x @ weights.T) * scale + add, always with fp32 arithmetic.

Weights lie in panels, [outputs / width, inputs, width], so that a thread reads one straight run of memory. A tile
multiplies one panel by several rows of x with every sum in a register, which is why a further row is nearly free.
Each sum runs over the inputs in order, so a row's result does not depend on the rows beside it.
"""

from dataclasses import dataclass
from typing import Any, Literal

from llvmlite import ir

from vla_runtime.decode.kernels.builder import F32, I8, I32, I64, POINTER, VOID, Body

Storage = Literal["float32", "bfloat16", "float16", "int8"]

# The arguments of `matmul`, all 64-bit integers. `add_stride` is 0 for a bias, and a row's length for a residual.
ARGUMENTS = ("x", "rows", "inputs", "weights", "panels", "scale", "add", "add_stride", "out", "threads")
PREFETCH_BYTES = 4096
CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class Layout:
    storage: Storage
    lanes: int  # floats in a vector register: 8 with AVX2, 16 with AVX-512

    @property
    def vectors(self) -> int:
        """Across a panel. int8 serves drafters, one row at a time, and needs more sums in flight."""
        return 4 if self.storage == "int8" else 2

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def tile_rows(self) -> int:
        registers = 2 * self.lanes
        return (registers - self.vectors - 2) // self.vectors

    @property
    def bytes_per_input(self) -> int:
        return self.width * {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1}[self.storage]


def matmul_module(layout: Layout) -> Any:
    module = ir.Module()
    tiles = [_tile(module, layout, rows) for rows in range(1, layout.tile_rows + 1)]
    _entry(module, layout, _worker(module, layout, tiles))
    return module


def _load_weights(b: Body, layout: Layout, address: Any) -> list[Any]:
    """One input's weights across the panel, widened to fp32."""
    lanes, floats = layout.lanes, ir.VectorType(F32, layout.lanes)
    if layout.storage == "bfloat16":  # the halves of each 32-bit word belong to the first and the second vector
        words = ir.VectorType(I32, lanes)
        pairs = b.read(words, address)
        halves = b.shl(pairs, words([16] * lanes)), b.and_(pairs, words([-0x10000] * lanes))
        return [b.bitcast(half, floats) for half in halves]
    element, widen = {"float32": (F32, b.bitcast), "float16": (ir.HalfType(), b.fpext), "int8": (I8, b.sitofp)}[
        layout.storage
    ]
    size = layout.bytes_per_input // layout.vectors
    stored = ir.VectorType(element, lanes)
    return [widen(b.read(stored, b.offset(address, v * size)), floats) for v in range(layout.vectors)]


def _tile(module: Any, layout: Layout, rows: int) -> Any:
    """One panel times `rows` rows. Here x is [inputs, rows], and `ahead` is memory to fetch meanwhile."""
    b = Body(module, f"tile{rows}", 9)
    b.function.attributes.add("noinline")
    x, inputs, weights, ahead, scale, add, add_stride, out, out_stride = b.function.args
    floats = ir.VectorType(F32, layout.lanes)
    sums = [[b.variable(floats(None)) for _ in range(layout.vectors)] for _ in range(rows)]
    with b.loop(I64(0), inputs) as k:
        for line in range(0, layout.bytes_per_input, CACHE_LINE_BYTES):
            address = b.inttoptr(b.offset(b.offset(ahead, k, layout.bytes_per_input), line), POINTER)
            b.external("llvm.prefetch.p0", VOID, address, I32(0), I32(2), I32(1))
        columns = _load_weights(b, layout, b.offset(weights, k, layout.bytes_per_input))
        for row in range(rows):
            value = b.spread(b.read(F32, b.offset(b.offset(x, k, 4 * rows), 4 * row)), layout.lanes)
            for total, column in zip(sums[row], columns, strict=True):
                b.store(b.multiply_add(value, column, b.load(total)), total)
    for row in range(rows):
        for v, total in enumerate(sums[row]):
            at = 4 * v * layout.lanes
            result = b.fmul(b.load(total), b.read(floats, b.offset(scale, at)))
            result = b.fadd(result, b.read(floats, b.offset(b.offset(add, add_stride, 4 * row), at)))
            b.write(result, b.offset(b.offset(out, out_stride, 4 * row), at))
    b.ret_void()
    return b.function


def _worker(module: Any, layout: Layout, tiles: list[Any]) -> Any:
    """One thread's share of the panels."""
    b = Body(module, "worker", 1)
    x, rows, inputs, weights, panels, scale, add, add_stride, out, _ = b.shared_arguments(len(ARGUMENTS))
    height, out_stride = _tile_height(b, layout, rows), b.mul(panels, I64(layout.width))
    with b.loop(*b.own_share(panels)) as panel, b.loop(I64(0), rows, height) as row:
        own = b.offset(weights, panel, inputs, layout.bytes_per_input)
        # Later tiles find this panel in the cache, so they fetch the next one.
        is_first = b.icmp_signed("==", row, I64(0))
        ahead = b.select(is_first, b.offset(own, PREFETCH_BYTES), b.offset(own, inputs, layout.bytes_per_input))
        tile_scale, tile_add, tile_out = (b.offset(base, panel, 4 * layout.width) for base in (scale, add, out))
        arguments = [b.offset(x, row, inputs, 4), inputs, own, ahead, tile_scale]
        arguments += [b.offset(tile_add, row, add_stride, 4), add_stride, b.offset(tile_out, row, out_stride, 4)]
        tile_rows = b.smaller(height, b.sub(rows, row))
        for count, tile in enumerate(tiles, 1):
            with b.if_then(b.icmp_signed("==", tile_rows, I64(count))):
                b.call(tile, [*arguments, out_stride])
    b.ret_void()
    return b.function


def _entry(module: Any, layout: Layout, worker: Any) -> None:
    """Transposes x tile by tile, since its rows would compete for the same cache sets, then starts the threads."""
    b = Body(module, "matmul", len(ARGUMENTS))
    x, rows, inputs, *_, threads = b.function.args
    transposed, height = b.allocate(b.mul(rows, inputs)), _tile_height(b, layout, rows)
    with b.loop(I64(0), rows, height) as first:
        count = b.smaller(height, b.sub(rows, first))
        source, target = b.offset(x, first, inputs, 4), b.offset(transposed, first, inputs, 4)
        with b.loop(I64(0), count) as row, b.loop(I64(0), inputs) as k:
            value = b.read(F32, b.offset(source, b.offset(k, row, inputs), 4))
            b.write(value, b.offset(target, b.offset(row, k, count), 4))
    b.run_on_threads(worker, [transposed, *b.function.args[1:]], threads)
    b.free(transposed)
    b.ret_void()


def _tile_height(b: Body, layout: Layout, rows: Any) -> Any:
    """Rows are shared out evenly: 16 rows make two tiles of 8, not 14 and 2."""
    return b.divide_up(rows, b.divide_up(rows, I64(layout.tile_rows)))
