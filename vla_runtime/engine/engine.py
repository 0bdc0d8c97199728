"""Sessions and their requests. It does no I/O: a server or a simulated link calls `submit` and `step`."""

from dataclasses import dataclass
from typing import cast

from vla_runtime.contracts import ActionChunk, ChunkRequest, Policy, TokenPolicy
from vla_runtime.decode.costs import CostCurve
from vla_runtime.decode.decoder import Decoder
from vla_runtime.decode.depth import resolve_depth
from vla_runtime.decode.devices import resolve_device, resolve_dtype
from vla_runtime.decode.runner import Runner
from vla_runtime.decode.speculator import Speculator
from vla_runtime.engine.jobs import CallJob, Job, TokenJob
from vla_runtime.engine.loading import load_policy
from vla_runtime.engine.options import EngineOptions

# For runs that must repeat: the shape of a small policy's cost curve on a CPU, in seconds by rows.
FIXED_COSTS = {1: 0.001, 32: 0.003}


@dataclass(eq=False)
class Session:
    """One robot."""

    depth: int | None
    last_job: Job | None = None


class Engine:
    def __init__(self, policy: Policy | TokenPolicy, speculation: str | int = "auto", portable: bool = False) -> None:
        self.policy, self.spec = policy, policy.spec
        self._depth = resolve_depth(speculation)
        self._decoder = Decoder(Runner(policy.decoder, portable=portable)) if isinstance(policy, TokenPolicy) else None
        self._jobs: dict[Session, Job] = {}

    @classmethod
    def load(cls, options: EngineOptions) -> "Engine":
        device = resolve_device(options.device)
        policy = load_policy(options.policy, device=str(device), dtype=resolve_dtype(options.dtype, device))
        return cls(policy, options.speculation, options.portable)

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    @property
    def path(self) -> str:
        """How the policy is run, for reports."""
        if self._decoder is None:
            return "one call for each chunk"
        depth = "auto" if self._depth is None else self._depth
        return f"{self._decoder.runner.path}, {self._decoder.runner.device}, depth {depth}"

    def plan_repeatably(self) -> None:
        """Forgets what the planner has learnt, and gives it a fixed cost table in place of this machine's timings."""
        if self._decoder is not None:
            self._decoder.speculator = Speculator(CostCurve(FIXED_COSTS, learns=False), None)

    def open_session(self, task: str) -> Session:
        self.policy.check_task(task)
        return Session(self._depth)

    def submit(self, session: Session, request: ChunkRequest) -> None:
        """Replaces the session's unfinished request, if it has one."""
        self.cancel(session)
        job: Job
        if self._decoder is None:
            job = CallJob(cast(Policy, self.policy), request)
        else:
            job = TokenJob(cast(TokenPolicy, self.policy), request, self._decoder, session.depth, session.last_job)
        self._jobs[session] = session.last_job = job

    def cancel(self, session: Session) -> None:
        if (job := self._jobs.pop(session, None)) is not None:
            job.cancel()

    def step(self) -> list[tuple[Session, ActionChunk]]:
        """One pass for all jobs together. Returns the steps that it verified, and the faults."""
        for job in self._jobs.values():
            job.start()
        if self._decoder is not None:
            self._decoder.step()
        pieces = [(session, piece) for session, job in self._jobs.items() if (piece := job.collect()) is not None]
        for session, piece in pieces:
            if piece.final:
                self.cancel(session)
        return pieces

    def run(self, session: Session, request: ChunkRequest) -> list[ActionChunk]:
        """All pieces of one chunk, for a caller that has the engine to itself."""
        self.submit(session, request)
        pieces = []
        while self.busy:
            pieces += [piece for _, piece in self.step()]
        return pieces
