"""Writes the packed product for Intel's matrix units (AMX), where 16 rows cost little more than one.

The units multiply bfloat16 and add in fp32. An fp32 input is exactly the sum of three bfloat16 parts, so with weights
that are bfloat16 already, three products give fp32's result. A row's result does not depend on the rows beside it.

A panel is [inputs / 2, 32 outputs, 2 inputs]. The staged rows are [blocks, steps, parts, rows of a block, 32 inputs].
The two entries take the same arguments as those of `matmul.py`.
"""

import ctypes
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from vla_runtime.backends.cpu.builder import FLOATS, I8, I16, I64, INTS, RUN, VOID, Body
from vla_runtime.backends.cpu.matmul import PREFETCH_BYTES, PRODUCT

STEP_INPUTS = 32  # One instruction sums over so many.
PANEL_OUTPUTS = 32
PARTS = 3
TILE_ROWS = 16
LINE_BYTES = 64  # A tile's row, which is also a line of the cache.
STEP_BYTES = 2 * STEP_INPUTS * PANEL_OUTPUTS
STAGED_BYTES = 2**20  # More staged rows than this would not stay in the second-level cache.
# These are the tile registers.
SUMS = (0, 1)
WEIGHTS = (2, 3)
INPUTS = (4, 5, 6)
ARCH_PRCTL = 158
REQUEST_PERMISSION = 0x1023
TILE_DATA = 18


@cache
def is_usable() -> bool:
    """Linux lets a process use the tiles only after it has asked."""
    if not llvm.get_host_cpu_features().get("amx-bf16"):
        return False
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA))) == 0)


def amx_module() -> Any:
    module = ir.Module()
    share = _share(module)
    b = Body(module, "matmul", 5)
    product, x, rows, out, threads = b.function.args
    inputs, words, _, panels, *_ = b.integers(product, len(PRODUCT))
    height, at_once = _blocking(b, rows, words)
    staged_rows = b.smaller(at_once, b.add(rows, height))
    memory = b.allocate(b.offset(I64(RUN), staged_rows, words, PARTS))
    staged = b.and_(b.offset(memory, LINE_BYTES - 1), I64(-LINE_BYTES))
    products = b.offset(I64(0), rows, inputs, panels, PANEL_OUTPUTS)
    b.run_on_team(share, [product, x, rows, I64(0), out, staged], products, threads)
    b.free(memory)
    b.ret_void()
    return module


def _blocking(b: Body, rows: Any, words: Any) -> tuple[Any, Any]:
    """The rows in a block, and the rows that are staged at once. A word is two inputs."""
    height = b.divide_up(rows, b.divide_up(rows, I64(TILE_ROWS)))
    blocks = b.divide_up(I64(STAGED_BYTES), b.offset(I64(0), height, words, 4 * PARTS))
    return height, b.mul(height, blocks)


def _share(module: Any) -> Any:
    """One thread's part. It stages some of the rows, and then multiplies all of them by its own panels."""
    b = Body(module, "share", 7)
    product, x, all_rows, residual, out, staged, team = b.function.args
    inputs, words, weights, panels, _, bias = b.integers(product, len(PRODUCT))
    outputs = b.mul(panels, I64(PANEL_OUTPUTS))
    has_residual = b.icmp_signed("!=", residual, I64(0))
    add = b.select(has_residual, residual, bias)
    add_stride = b.select(has_residual, outputs, I64(0))
    steps = b.udiv(words, I64(STEP_INPUTS // 2))
    height, at_once = _blocking(b, all_rows, words)
    tile_bytes = b.mul(height, I64(LINE_BYTES))
    block_bytes = b.offset(I64(0), tile_bytes, steps, PARTS)
    first_panel, stop_panel = b.own_share(panels)
    sums = b.stack_bytes(4 * TILE_ROWS * PANEL_OUTPUTS)
    _configure_tiles(b, height)
    b.prefetch(b.offset(weights, first_panel, steps, STEP_BYTES), PREFETCH_BYTES)
    with b.loop(I64(0), all_rows, at_once) as done:
        rows = b.smaller(at_once, b.sub(all_rows, done))
        blocks = b.divide_up(rows, height)
        with b.loop(*b.own_share(rows)) as row:
            target = b.offset(b.offset(staged, b.udiv(row, height), block_bytes), b.urem(row, height), LINE_BYTES)
            _stage(b, b.offset(x, b.add(done, row), inputs, 4), inputs, steps, target, tile_bytes)
        b.wait_for(team)
        # Several blocks share the fetching of the next panel evenly, so that the memory is never idle.
        fetched_bytes = b.mul(b.divide_up(I64(STEP_BYTES // LINE_BYTES), blocks), I64(LINE_BYTES))
        with b.loop(first_panel, stop_panel) as panel, b.loop(I64(0), blocks) as block:
            own = b.offset(weights, panel, steps, STEP_BYTES)
            following = b.offset(weights, b.smaller(b.offset(panel, 1), b.offset(stop_panel, -1)), steps, STEP_BYTES)
            is_alone = b.icmp_signed("==", blocks, I64(1))
            ahead = b.select(is_alone, b.offset(own, PREFETCH_BYTES), b.offset(following, block, steps, fetched_bytes))
            _multiply(b, b.offset(staged, block, block_bytes), tile_bytes, own, steps, ahead, fetched_bytes, sums)
            first = b.mul(block, height)
            with b.loop(I64(0), b.smaller(height, b.sub(rows, first))) as within:
                row = b.add(b.add(done, first), within)
                for start in range(0, PANEL_OUTPUTS, RUN):
                    column = b.offset(I64(start), panel, PANEL_OUTPUTS)
                    total = b.read(FLOATS, b.offset(sums, b.offset(I64(start), within, PANEL_OUTPUTS), 4))
                    total = b.fadd(total, b.read(FLOATS, b.offset(add, b.offset(column, row, add_stride), 4)))
                    b.write(total, b.offset(out, b.offset(column, row, outputs), 4))
        b.wait_for(team)
    _instruction(b, "tilerelease")  # Otherwise each switch of threads would save the tiles' 8 KB.
    b.ret_void()
    return b.function


def _configure_tiles(b: Body, height: Any) -> None:
    """The processor reads a palette's number at byte 0, the tiles' widths from byte 16 and their rows from byte 48."""
    configuration = b.stack_bytes(64)
    b.write(INTS(None), configuration)
    b.write(I8(1), configuration)
    for tile in (*SUMS, *WEIGHTS, *INPUTS):
        b.write(I16(LINE_BYTES), b.offset(configuration, 16 + 2 * tile))
        b.write(I8(TILE_ROWS) if tile in WEIGHTS else b.trunc(height, I8), b.offset(configuration, 48 + tile))
    _instruction(b, "ldtilecfg ($0)", configuration)


def _stage(b: Body, source: Any, inputs: Any, steps: Any, target: Any, tile_bytes: Any) -> None:
    """Each part takes the upper 16 bits of what the parts before it have left."""
    with b.loop(I64(0), steps) as step:
        for start in range(0, STEP_INPUTS, RUN):
            rest = b.read_run(source, b.offset(I64(start), step, STEP_INPUTS), inputs, FLOATS(None))
            for part in range(PARTS):
                bits = b.bitcast(rest, INTS)
                upper = b.trunc(b.lshr(bits, INTS([16] * RUN)), ir.VectorType(I16, RUN))
                b.write(upper, b.offset(b.offset(target, 2 * start), b.offset(I64(part), step, PARTS), tile_bytes))
                rest = b.fsub(rest, b.bitcast(b.and_(bits, INTS([-0x10000] * RUN)), FLOATS))


def _multiply(
    b: Body, block: Any, tile_bytes: Any, panel: Any, steps: Any, ahead: Any, fetched_bytes: Any, sums: Any
) -> None:
    """Writes one block times one panel to `sums`, [rows, 32]. Each step also fetches `fetched_bytes` from `ahead`."""
    for tile in SUMS:
        _instruction(b, f"tilezero %tmm{tile}")
    # Fetches that came in one burst would hold up the tiles' loads, so a third goes after each part.
    third = b.mul(b.divide_up(fetched_bytes, I64(PARTS * LINE_BYTES)), I64(LINE_BYTES))
    with b.loop(I64(0), steps) as step:
        for half, tile in enumerate(WEIGHTS):
            address = b.offset(b.offset(panel, half * LINE_BYTES), step, STEP_BYTES)
            _instruction(b, f"tileloaddt1 ($0,$1), %tmm{tile}", address, I64(2 * LINE_BYTES))
        for part, tile in enumerate(INPUTS):
            address = b.offset(block, b.offset(I64(part), step, PARTS), tile_bytes)
            _instruction(b, f"tileloadd ($0,$1), %tmm{tile}", address, I64(LINE_BYTES))
            for total, weights in zip(SUMS, WEIGHTS, strict=True):
                _instruction(b, f"tdpbf16ps %tmm{weights}, %tmm{tile}, %tmm{total}")
            stop = b.smaller(b.mul(third, I64(part + 1)), fetched_bytes)
            with b.loop(b.mul(third, I64(part)), stop, I64(LINE_BYTES)) as line:
                b.prefetch(b.offset(b.add(ahead, line), step, fetched_bytes), LINE_BYTES)
    for half, tile in enumerate(SUMS):
        _instruction(b, f"tilestored %tmm{tile}, ($0,$1)", b.offset(sums, half * LINE_BYTES), I64(2 * LINE_BYTES))


def _instruction(b: Body, text: str, *registers: Any) -> None:
    constraints = ",".join(["r"] * len(registers) + ["~{memory}"])
    b.asm(ir.FunctionType(VOID, [I64] * len(registers)), text, constraints, registers, side_effect=True)
