"""Compiles the matrix product in memory for this processor. LLVM comes inside llvmlite: no compiler is needed."""

import ctypes
from functools import cache

import llvmlite.binding as llvm
import torch

from vla_runtime.decode.kernels.codegen import ARGUMENTS, Layout, matmul_ir

# Sharing torch's threads matters: a second pool would fight the first for the same cores.
OPENMP_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


def vector_lanes() -> int | None:
    """16 with AVX-512, 8 with AVX2, or None where the kernel cannot run."""
    features, torch_library = llvm.get_host_cpu_features(), ctypes.CDLL(torch._C.__file__)
    if not all(features.get(name) for name in ("avx2", "fma", "f16c")):
        return None
    if not all(hasattr(torch_library, name) for name in OPENMP_FUNCTIONS):
        return None
    return 16 if features.get("avx512f") else 8


class Kernel:
    def __init__(self, layout: Layout) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        torch_library = ctypes.CDLL(torch._C.__file__)
        for name in OPENMP_FUNCTIONS:
            llvm.add_symbol(name, ctypes.cast(getattr(torch_library, name), ctypes.c_void_p).value)
        processor = "skylake-avx512" if layout.lanes == 16 else "haswell"
        machine = llvm.Target.from_default_triple().create_target_machine(cpu=processor, jit=True)
        module = llvm.parse_assembly(matmul_ir(layout))
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()  # moves the sums into registers
        passes.add_instruction_combine_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        self._code = llvm.create_mcjit_compiler(module, machine)  # owns the memory that `matmul` points to
        self._code.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(ARGUMENTS))
        self.matmul = signature(self._code.get_function_address("matmul"))


@cache
def kernel_for(layout: Layout) -> Kernel:
    return Kernel(layout)
