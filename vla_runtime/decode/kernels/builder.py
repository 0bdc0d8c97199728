"""A few conveniences on llvmlite's builder, for writing kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

I8, I32, I64, F32, VOID = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.VoidType()
POINTER = ir.PointerType()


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

    def spread(self, value: Any, lanes: int) -> Any:
        first = self.insert_element(ir.VectorType(F32, lanes)(None), value, I32(0))
        return self.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self.external(f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)

    def variable(self, value: Any) -> Any:
        """A place for a value that changes in a loop. LLVM turns it into a register."""
        with self.goto_entry_block():
            self.position_at_start(self.block)
            place = self.alloca(value.type)
        self.store(value, place)
        return place

    def run_on_threads(self, worker: Any, arguments: list[Any], threads: Any) -> None:
        """Calls `worker` on each of torch's OpenMP threads. It reads the arguments with `shared_arguments`."""
        job = self.ptrtoint(self.alloca(I64, len(arguments)), I64)
        for index, argument in enumerate(arguments):
            self.write(argument, self.offset(job, 8 * index))
        self.external("GOMP_parallel", VOID, worker, job, self.trunc(threads, I32), I32(0))

    def shared_arguments(self, count: int) -> list[Any]:
        return [self.read(I64, self.offset(self.function.args[0], 8 * index)) for index in range(count)]

    def own_share(self, items: Any) -> tuple[Any, Any]:
        """The start and stop of this thread's run of the items."""
        thread, team = (self.zext(self.external(f, I32), I64) for f in ("omp_get_thread_num", "omp_get_num_threads"))
        share = self.divide_up(items, team)
        start = self.mul(thread, share)
        return start, self.smaller(self.add(start, share), items)

    def allocate(self, floats: Any) -> Any:
        return self.ptrtoint(self.external("malloc", POINTER, self.mul(floats, I64(4))), I64)

    def free(self, address: Any) -> None:
        self.external("free", VOID, self.inttoptr(address, POINTER))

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
