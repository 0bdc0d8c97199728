"""Compiles kernels for this processor. LLVM comes inside llvmlite: no compiler is needed."""

import ctypes
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import torch

from vla_runtime.backends.cpu.store import cached

# Sharing torch's threads matters: a second pool would fight the first for the same cores.
OPENMP_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
AVX512 = ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


def vector_lanes() -> int | None:
    """16 with AVX-512, 8 with AVX2, or None where the kernels cannot run."""
    features, torch_library = llvm.get_host_cpu_features(), ctypes.CDLL(torch._C.__file__)
    if not all(features.get(name) for name in ("avx2", "bmi2", "fma", "f16c")):
        return None
    if not all(hasattr(torch_library, name) for name in OPENMP_FUNCTIONS):
        return None
    return 16 if all(map(features.get, AVX512)) else 8


class Library:
    """Owns the machine code, so it must outlive the functions taken from it. All their arguments are integers."""

    def __init__(self, write: Callable[..., Any], arguments: tuple[Any, ...], lanes: int) -> None:
        """`write(*arguments)` gives the LLVM module. It is called only if the code is not yet on disk."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        torch_library = ctypes.CDLL(torch._C.__file__)
        for name in OPENMP_FUNCTIONS:
            llvm.add_symbol(name, ctypes.cast(getattr(torch_library, name), ctypes.c_void_p).value)
        processor = "skylake-avx512" if lanes == 16 else "haswell"
        machine = llvm.Target.from_default_triple().create_target_machine(cpu=processor, jit=True)
        compiler = f"{machine.triple} {processor} {llvmlite.__version__} {llvm.llvm_version_info}"
        name = f"{compiler} {_source_digest()} {write.__name__}{arguments}"
        code = cached(name, lambda: _compile(str(write(*arguments)), machine))
        self._code = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._code.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._code.finalize_object()

    def address(self, name: str) -> int:
        return int(self._code.get_function_address(name))

    def function(self, name: str, argument_count: int) -> Callable[..., None]:
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * argument_count)(self.address(name))


@cache
def _source_digest() -> str:
    """Covers the files that write kernels, and those beside the package that give them constants."""
    package = Path(__file__).parent
    files = sorted([*package.glob("*.py"), *package.parent.glob("*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _compile(source: str, machine: Any) -> bytes:
    module, passes = llvm.parse_assembly(source), llvm.create_new_module_pass_manager()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes.add_sroa_pass()  # moves variables into registers
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))
