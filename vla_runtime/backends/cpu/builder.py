"""A few conveniences on llvmlite's builder, for writing kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from llvmlite import ir

from vla_runtime.backends.memory import CACHE_LINE_BYTES

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32, VOID, POINTER = ir.FloatType(), ir.VoidType(), ir.PointerType()
RUN = 16  # floats handled at a time, outside the products
FLOATS, INTS = ir.VectorType(F32, RUN), ir.VectorType(I32, RUN)
MIN_PRODUCTS_PER_THREAD = 100_000  # less work than this does not pay for waking a thread
PATIENT_SPINS = 1000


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

    def read_run(self, floats: Any, first: Any, count: Any, beyond: Any) -> Any:
        """RUN of the `count` floats that lie here, from number `first` on. Lanes past the end come from `beyond`."""
        remaining = self.spread(self.trunc(self.sub(count, first), I32), RUN)
        inside = self.icmp_signed("<", INTS(list(range(RUN))), remaining)
        address = self.inttoptr(self.offset(floats, first, 4), POINTER)
        return self.external(f"llvm.masked.load.v{RUN}f32.p0", FLOATS, address, I32(4), inside, beyond)

    def write(self, value: Any, address: Any) -> None:
        self.store(value, self.inttoptr(address, POINTER), align=1)

    def external(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), arguments)

    def prefetch(self, address: Any, size: int) -> None:
        """Any address may be given."""
        for line in range(0, size, CACHE_LINE_BYTES):
            place = self.inttoptr(self.offset(address, line), POINTER)
            self.external("llvm.prefetch.p0", VOID, place, I32(0), I32(3), I32(1))

    def call_address(self, address: Any, *arguments: Any) -> None:
        """Calls a function of another library."""
        self.call(self.inttoptr(address, ir.FunctionType(VOID, [I64] * len(arguments)).as_pointer()), arguments)

    def smaller(self, a: Any, b: Any) -> Any:
        return self.select(self.icmp_signed("<", a, b), a, b)

    def larger(self, a: Any, b: Any) -> Any:
        """Of floats; `b` if either is NaN."""
        return self.select(self.fcmp_ordered(">", a, b), a, b)

    def total(self, vector: Any) -> Any:
        total = self.external(f"llvm.vector.reduce.fadd.v{vector.type.count}f32", F32, F32(-0.0), vector)
        total.fastmath.add("reassoc")  # a tree of additions, not a chain
        return total

    def divide_up(self, a: Any, b: Any) -> Any:
        return self.udiv(self.add(a, self.sub(b, I64(1))), b)

    def spread(self, value: Any, lanes: int) -> Any:
        first = self.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
        return self.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self.external(f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)

    def variable(self, value: Any) -> Any:
        """A place for a value that changes in a loop. LLVM turns it into a register."""
        place = self._on_stack(value.type)
        self.store(value, place)
        return place

    def stack_bytes(self, size: int) -> Any:
        """The address of some memory that lasts for this call. It starts a line of the cache."""
        place = self._on_stack(ir.ArrayType(I8, size))
        place.align = CACHE_LINE_BYTES
        return self.ptrtoint(place, I64)

    def _on_stack(self, kind: Any) -> Any:
        with self.goto_entry_block():  # in a loop, it would take more of the stack each time round
            self.position_at_start(self.block)
            return self.alloca(kind)

    def run_on_team(self, function: Any, arguments: list[Any], products: Any, most_threads: Any) -> None:
        """Calls `function` on as many of torch's OpenMP threads as `products` pay for. Its last argument is `team`."""
        member = Body(self.module, f"{function.name}_member", 1)
        member.call(function, member.integers(member.function.args[0], len(arguments) + 1))
        member.ret_void()
        job = self.ptrtoint(self._on_stack(ir.ArrayType(I64, len(arguments) + 1)), I64)
        team = self.ptrtoint(self.variable(I64(0)), I64)  # counts the arrivals at `wait_for`
        for index, argument in enumerate([*arguments, team]):
            self.write(argument, self.offset(job, 8 * index))
        paid_for = self.udiv(products, I64(MIN_PRODUCTS_PER_THREAD))
        threads = self.select(self.icmp_signed("==", paid_for, I64(0)), I64(1), self.smaller(paid_for, most_threads))
        self.external("GOMP_parallel", VOID, member.function, job, self.trunc(threads, I32), I32(0))

    def wait_for(self, team: Any) -> None:
        """Until all its threads are here. OpenMP's own barrier makes a system call, which a small model feels."""
        size, counter = self.zext(self.external("omp_get_num_threads", I32), I64), self.inttoptr(team, I64.as_pointer())
        arrived = self.atomic_rmw("add", counter, I64(1), "acq_rel")
        goal = self.add(self.sub(arrived, self.urem(arrived, size)), size)
        spins, (check, spin, after) = self.variable(I64(0)), (self.append_basic_block() for _ in range(3))
        self.branch(check)
        self.position_at_end(check)
        self.cbranch(self.icmp_signed("<", self.load_atomic(counter, "acquire", 8), goal), spin, after)
        self.position_at_end(spin)
        self.external("llvm.x86.sse2.pause", VOID)
        self.store(self.add(self.load(spins), I64(1)), spins)
        with self.if_then(self.icmp_signed(">", self.load(spins), I64(PATIENT_SPINS))):
            self.external("sched_yield", I32)  # the missing thread may be waiting for this core
        self.branch(check)
        self.position_at_end(after)

    def integers(self, address: Any, count: int) -> list[Any]:
        return [self.read(I64, self.offset(address, 8 * index)) for index in range(count)]

    def fields(self, address: Any, names: tuple[str, ...]) -> SimpleNamespace:
        return SimpleNamespace(**dict(zip(names, self.integers(address, len(names)), strict=True)))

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
