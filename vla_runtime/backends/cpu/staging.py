"""Lays a product's rows out for its tiles: [words, rows] for each tile, since rows would compete for cache sets.

A word is one fp32 input or, against integer weights, two int16 inputs. Those rows end with one more word: their step.
"""

from typing import Any

from llvmlite import ir

from vla_runtime.backends.cpu.builder import F32, FLOATS, I16, I32, I64, INTS, RUN, Body

MOST_IN_ALL = 1.6e7  # a row's absolute values, summed: times 128 that fits an int32, with room for their rounding


def stage_floats(b: Body, source: Any, inputs: Any, target: Any, word_stride: Any) -> None:
    with b.loop(I64(0), inputs) as k:
        b.write(b.read(F32, b.offset(source, k, 4)), b.offset(target, k, word_stride))


def stage_integers(b: Body, source: Any, inputs: Any, target: Any, word_stride: Any) -> None:
    """Rounds a row to the finest step at which no sum can overflow. NaN in the row makes the step NaN."""
    largest, total = b.variable(FLOATS(None)), b.variable(FLOATS(None))
    with b.loop(I64(0), inputs, I64(RUN)) as k:
        size = b.external(f"llvm.fabs.v{RUN}f32", FLOATS, b.read_run(source, k, inputs, FLOATS(None)))
        b.store(b.larger(size, b.load(largest)), largest)
        b.store(b.fadd(size, b.load(total)), total)
    by_largest = b.fdiv(b.external(f"llvm.vector.reduce.fmax.v{RUN}f32", F32, b.load(largest)), F32(32767))
    step = b.larger(b.larger(by_largest, F32(1e-30)), b.fdiv(b.total(b.load(total)), F32(MOST_IN_ALL)))
    steps_in_one = b.spread(b.fdiv(F32(1), step), RUN)
    rounder = FLOATS([1.5 * 2**23] * RUN)  # adding it leaves the nearest whole number in the low bits
    with b.loop(I64(0), inputs, I64(RUN)) as k:
        rounded = b.bitcast(b.multiply_add(b.read_run(source, k, inputs, FLOATS(None)), steps_in_one, rounder), INTS)
        words = b.bitcast(b.trunc(rounded, ir.VectorType(I16, RUN)), ir.VectorType(I32, RUN // 2))
        first = b.offset(target, b.udiv(k, I64(2)), word_stride)
        for word in range(RUN // 2):
            b.write(b.extract_element(words, I32(word)), b.offset(first, word, word_stride))
    b.write(step, b.offset(target, b.divide_up(inputs, I64(RUN)), RUN // 2, word_stride))
