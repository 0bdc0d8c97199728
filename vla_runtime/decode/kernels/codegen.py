"""Writes the packed matrix product as LLVM IR: out = (x @ weights.T) * scale + add, always with fp32 arithmetic.

Weights lie in panels, [outputs / width, inputs, width], so that a thread reads one straight run of memory. A tile
multiplies one panel by several rows of x with every sum in a register, which is why a further row is nearly free.
Each sum runs over the inputs in order, so a row's result does not depend on the rows beside it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from llvmlite import ir

Storage = Literal["float32", "bfloat16", "float16", "int8"]

I8, I32, I64, F32, VOID = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.VoidType()
POINTER = ir.PointerType()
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


class Body(ir.IRBuilder):  # type: ignore[misc]
    """Builds one function. Addresses are plain integers until they are used."""

    def __init__(self, module: Any, name: str, argument_count: int) -> None:
        function = ir.Function(module, ir.FunctionType(VOID, [I64] * argument_count), name)
        super().__init__(function.append_basic_block())

    def offset(self, base: Any, *factors: Any) -> Any:
        """base + the product of the factors"""
        product = I64(1)
        for factor in factors:
            product = self.mul(product, I64(factor) if isinstance(factor, int) else factor)
        return self.add(base, product)

    def read(self, kind: Any, address: Any) -> Any:
        return self.load(self.inttoptr(address, POINTER), typ=kind, align=1)

    def write(self, value: Any, address: Any) -> None:
        self.store(value, self.inttoptr(address, POINTER), align=1)

    def external(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), arguments)

    def smaller(self, a: Any, b: Any) -> Any:
        return self.select(self.icmp_signed("<", a, b), a, b)

    def divide_up(self, a: Any, b: Any) -> Any:
        return self.udiv(self.add(a, self.sub(b, I64(1))), b)

    def tile_height(self, rows: Any, layout: Layout) -> Any:
        """Rows are shared out evenly: 16 rows make two tiles of 8, not 14 and 2."""
        return self.divide_up(rows, self.divide_up(rows, I64(layout.tile_rows)))

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any = None) -> Iterator[Any]:
        before, head, inside, after = self.block, *(self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        index = self.phi(I64)
        index.add_incoming(start, before)
        self.cbranch(self.icmp_signed("<", index, stop), inside, after)
        self.position_at_end(inside)
        yield index
        index.add_incoming(self.add(index, step or I64(1)), self.block)
        self.branch(head)
        self.position_at_end(after)


def matmul_ir(layout: Layout) -> str:
    module = ir.Module()
    tiles = [_tile(module, layout, rows) for rows in range(1, layout.tile_rows + 1)]
    _entry(module, layout, _worker(module, layout, tiles))
    return str(module)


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
    sums = [[b.alloca(floats) for _ in range(layout.vectors)] for _ in range(rows)]
    for total in (total for row in sums for total in row):
        b.store(floats(None), total)
    with b.loop(I64(0), inputs) as k:
        for line in range(0, layout.bytes_per_input, CACHE_LINE_BYTES):
            address = b.inttoptr(b.offset(b.offset(ahead, k, layout.bytes_per_input), line), POINTER)
            b.external("llvm.prefetch.p0", VOID, address, I32(0), I32(2), I32(1))
        columns = _load_weights(b, layout, b.offset(weights, k, layout.bytes_per_input))
        for row in range(rows):
            value = b.insert_element(floats(None), b.read(F32, b.offset(b.offset(x, k, 4 * rows), 4 * row)), I32(0))
            spread = b.shuffle_vector(value, value, ir.VectorType(I32, layout.lanes)(None))
            for total, column in zip(sums[row], columns, strict=True):
                b.store(b.external(f"llvm.fma.v{layout.lanes}f32", floats, spread, column, b.load(total)), total)
    for row in range(rows):
        for v, total in enumerate(sums[row]):
            at = 4 * v * layout.lanes
            result = b.fmul(b.load(total), b.read(floats, b.offset(scale, at)))
            result = b.fadd(result, b.read(floats, b.offset(b.offset(add, add_stride, 4 * row), at)))
            b.write(result, b.offset(b.offset(out, out_stride, 4 * row), at))
    b.ret_void()
    return b.function


def _worker(module: Any, layout: Layout, tiles: list[Any]) -> Any:
    """One thread's share of the panels. Its argument is the address of `matmul`'s arguments."""
    b = Body(module, "worker", 1)
    x, rows, inputs, weights, panels, scale, add, add_stride, out, _ = (
        b.read(I64, b.offset(b.function.args[0], 8 * i)) for i in range(len(ARGUMENTS))
    )
    thread, team = (b.zext(b.external(name, I32), I64) for name in ("omp_get_thread_num", "omp_get_num_threads"))
    share, height = b.divide_up(panels, team), b.tile_height(rows, layout)
    first_panel, out_stride = b.mul(thread, share), b.mul(panels, I64(layout.width))
    with (
        b.loop(first_panel, b.smaller(b.add(first_panel, share), panels)) as panel,
        b.loop(I64(0), rows, height) as row,
    ):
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
    job = b.ptrtoint(b.alloca(I64, len(ARGUMENTS)), I64)
    transposed = b.ptrtoint(b.external("malloc", POINTER, b.offset(I64(0), rows, inputs, 4)), I64)
    height = b.tile_height(rows, layout)
    with b.loop(I64(0), rows, height) as first:
        count = b.smaller(height, b.sub(rows, first))
        source, target = b.offset(x, first, inputs, 4), b.offset(transposed, first, inputs, 4)
        with b.loop(I64(0), count) as row, b.loop(I64(0), inputs) as k:
            value = b.read(F32, b.offset(source, b.offset(k, row, inputs), 4))
            b.write(value, b.offset(target, b.offset(row, k, count), 4))
    for i, argument in enumerate([transposed, *b.function.args[1:]]):
        b.write(argument, b.offset(job, 8 * i))
    b.external("GOMP_parallel", VOID, worker, job, b.trunc(threads, I32), I32(0))
    b.external("free", VOID, b.inttoptr(transposed, POINTER))
    b.ret_void()
