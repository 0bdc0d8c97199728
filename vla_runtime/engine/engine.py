"""One policy's sessions and requests, the most urgent first. It does no I/O: its owner calls `submit` and `step`."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

from vla_runtime.common.clock import SECOND_NS
from vla_runtime.common.compatibility import Layout, check_robot, replan_ticks, with_stand_ins
from vla_runtime.config import Batching, EngineOptions, resolve_depth
from vla_runtime.contracts import ActionChunk, AnyPolicy, ChunkRequest, Policy, PolicySpec, TokenPolicy
from vla_runtime.decode.costs import CostCurve
from vla_runtime.decode.decoder import Decoder
from vla_runtime.decode.devices import INT8, resolve_device, resolve_dtype
from vla_runtime.decode.runner import Runner
from vla_runtime.decode.speculator import Speculator
from vla_runtime.engine.call_job import Caller, CallJob
from vla_runtime.engine.jobs import Job
from vla_runtime.engine.loading import load_policy
from vla_runtime.engine.token_job import TokenJob
from vla_runtime.errors import InputError

# For runs that must repeat: the shape of a small policy's cost curve on a CPU, in seconds by rows.
FIXED_COSTS = {1: 0.001, 32: 0.002}
STARTING_NS = 20_000_000  # spent on new prompts in one step, before the running jobs get their pass
FLOOR_TICKS = 6  # added to each robot's time left. With less, an overloaded engine gives up too much throughput
BURST_REQUESTS = 8  # a session that keeps asking at over twice the usual rate...
DEMOTION_NS = SECOND_NS  # ...counts as having this much more time


@dataclass(eq=False)
class Session:
    """One robot."""

    spec: PolicySpec  # the policy's, completed by this robot's
    depth: int | None
    last_job: Job | None = None
    paid_until_ns: int = 0  # each request moves this on; it runs ahead of the clock while the robot asks too often

    @property
    def chunks_per_second(self) -> float:
        return self.spec.rate_hz / replan_ticks(self.spec)


class Engine:
    def __init__(
        self,
        policy: AnyPolicy,
        speculation: str | int = "auto",
        portable: bool = False,
        max_batch: int = EngineOptions.max_batch,
        clock: Callable[[], int] = time.monotonic_ns,
    ) -> None:
        self.policy, self.spec, self.clock = policy, policy.spec, clock
        self._depth, batching = resolve_depth(speculation), Batching(max_batch=max_batch)
        runner = Runner(policy.decoder, portable=portable) if isinstance(policy, TokenPolicy) else None
        self.decoder = None if runner is None else Decoder(runner, batching=batching)
        self._caller = None if isinstance(policy, TokenPolicy) else Caller(policy, max_batch, clock)
        self._jobs: dict[Session, Job] = {}

    @classmethod
    def load(cls, options: EngineOptions) -> "Engine":
        return cls(cls.load_policy(options), options.speculation, options.portable, options.max_batch)

    @staticmethod
    def load_policy(options: EngineOptions) -> AnyPolicy:
        if options.dtype == INT8:
            raise InputError("int8 is for text models: it would change a policy's actions.")
        device = resolve_device(options.device)
        dtype = resolve_dtype(options.dtype, device)
        return load_policy(options.policy, options.policy_options, device=str(device), dtype=dtype)

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    @property
    def dry_at_ns(self) -> int:
        """When the first of the waiting robots runs out of actions."""
        return min(job.dry_at_ns for job in self._jobs.values())

    @property
    def max_batch(self) -> int:
        return self._caller.max_batch if self._caller else cast(Decoder, self.decoder).batching.max_batch

    @property
    def path(self) -> str:
        """How the policy is run, for reports."""
        if self.decoder is None:
            return "one call for each chunk" if self.max_batch == 1 else "one call for each batch of chunks"
        depth = "auto" if self._depth is None else self._depth
        return f"{self.decoder.runner.path}, {self.decoder.runner.device}, depth {depth}"

    def plan_repeatably(self) -> None:
        """Forgets what the planner has learnt, and gives it a fixed cost table in place of this machine's timings."""
        if self.decoder is not None:
            self.decoder.speculator = Speculator(CostCurve(FIXED_COSTS, learns=False), None)

    def open_session(self, task: str, robot: Layout | None = None) -> Session:
        spec = with_stand_ins(self.spec) if robot is None else check_robot(self.spec, robot)
        self.policy.check_task(task)
        return Session(spec, self._depth)

    def submit(self, session: Session, request: ChunkRequest) -> None:
        """Replaces the session's unfinished request, if it has one."""
        self.cancel(session)
        job: Job
        if self.decoder is None:
            job = CallJob(cast(Policy, self.policy), session.spec, request, session.last_job)
        else:
            policy = cast(TokenPolicy, self.policy)
            job = TokenJob(policy, session.spec, request, self.decoder, session.depth, session.last_job)
        job.arrived_ns, price_ns = self.clock(), int(SECOND_NS / session.chunks_per_second / 2)
        owed_ns = max(session.paid_until_ns - job.arrived_ns, 0)
        if owed_ns > BURST_REQUESTS * price_ns:
            job.demoted_ns = DEMOTION_NS
        session.paid_until_ns = job.arrived_ns + min(owed_ns + price_ns, 2 * BURST_REQUESTS * price_ns)
        self._jobs[session] = session.last_job = job

    def cancel(self, session: Session) -> None:
        if (job := self._jobs.pop(session, None)) is not None:
            job.cancel()

    def step(self) -> list[tuple[Session, ActionChunk]]:
        """One pass for the most urgent jobs together. Returns the steps that it verified, and the faults."""
        began_ns = self.clock()
        weights = self.weights(list(self._jobs.values()), began_ns)
        urgent = sorted(weights, key=lambda job: -weights[job])[: self.max_batch]
        if self._caller is not None:
            self._caller.run(cast(list[CallJob], urgent))
        elif self.decoder is not None:
            for job in urgent:
                if job.started_ns is None and (now_ns := self.clock()) - began_ns < STARTING_NS:
                    job.start(now_ns)
            for job, weight in weights.items():
                job.weigh(weight)
            self.decoder.step()
        pieces, now_ns = [], self.clock()
        for session, job in list(self._jobs.items()):
            if job.started_ns is not None and (piece := job.collect(now_ns)) is not None:
                timed = replace(piece, queue_ns=job.started_ns - job.arrived_ns, engine_ns=now_ns - job.started_ns)
                pieces.append((session, timed))
                if piece.final:
                    self.cancel(session)
        return pieces

    def weights(self, jobs: list[Job], now_ns: int) -> dict[Job, float]:
        """About inverse to the time that each robot has left, and 1 for the most urgent."""
        left_ns = {job: max(job.dry_at_ns - now_ns, 0) + FLOOR_TICKS * SECOND_NS // job.spec.rate_hz for job in jobs}
        least_ns = min(left_ns.values(), default=0)
        return {job: least_ns / own_ns for job, own_ns in left_ns.items()}

    def run(self, session: Session, request: ChunkRequest) -> list[ActionChunk]:
        """All pieces of one chunk, for a caller that has the engine to itself."""
        self.submit(session, request)
        pieces = []
        while self.busy:
            pieces += [piece for _, piece in self.step()]
        return pieces
