"""Turns rows of weights into the product's panels. With torch's copy, this would be most of the time to load."""

from functools import cache
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from vla_runtime.backends.cpu.builder import I32, I64, Body
from vla_runtime.backends.cpu.compile import Library
from vla_runtime.backends.cpu.matmul import Layout

ROWS_AT_ONCE = 8  # Rows often lie 4 KB apart, where they share one set of the cache. More would evict each other.


def transpose(words: Tensor, panels: Tensor, layout: Layout) -> None:
    """Writes [outputs, words] into the first of [panels, words, width]. The outputs fill whole panels."""
    words = words.cpu().contiguous()  # The kernel sees only an address, which must be the host's.
    kernel = _library(layout).function("transpose", 5)
    kernel(words.data_ptr(), panels.data_ptr(), len(words) // layout.width, words.shape[1], torch.get_num_threads())


@cache
def _library(layout: Layout) -> Library:
    return Library(transpose_module, (layout,), layout.lanes)


def transpose_module(layout: Layout) -> Any:
    module = ir.Module()
    word_bytes = 4 if layout.storage in ("float32", "amx") else 2
    word = ir.IntType(8 * word_bytes)
    outputs = list(range(layout.width))
    if layout.storage == "bfloat16":  # A panel's two halves are interleaved, as the product unpacks them.
        outputs = [half * layout.lanes + lane for lane in range(layout.lanes) for half in range(2)]

    b = share = Body(module, "share", 5)
    source, target, panels, words, _ = b.function.args
    with b.loop(*b.own_share(panels)) as panel:
        rows = b.offset(source, panel, words, layout.width * word_bytes)
        for start in range(0, layout.width, ROWS_AT_ONCE):
            places = b.offset(b.offset(target, panel, words, layout.width * word_bytes), start * word_bytes)
            with b.loop(I64(0), words) as column:
                first = b.offset(rows, column, word_bytes)
                run = ir.VectorType(word, ROWS_AT_ONCE)(None)
                for lane, output in enumerate(outputs[start : start + ROWS_AT_ONCE]):
                    run = b.insert_element(run, b.read(word, b.offset(first, words, output * word_bytes)), I32(lane))
                b.write(run, b.offset(places, column, layout.width * word_bytes))
    b.ret_void()

    b = Body(module, "transpose", 5)
    source, target, panels, words, threads = b.function.args
    work = b.mul(b.mul(panels, words), I64(layout.width))
    b.run_on_team(share.function, [source, target, panels, words], work, threads)
    b.ret_void()
    return module
