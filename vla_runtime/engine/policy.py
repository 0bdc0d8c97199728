"""One policy's sessions and requests, the most urgent first. It does no I/O."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import cast

from vla_runtime.common.clock import SECOND_NS
from vla_runtime.common.compatibility import Layout, changes_between, check_robot, replan_ticks, with_stand_ins
from vla_runtime.common.tasks import known_tasks
from vla_runtime.config import EngineOptions, resolve_depth
from vla_runtime.contracts import ActionChunk, AnyPolicy, ChunkRequest, Policy, PolicySpec, TokenPolicy
from vla_runtime.engine.call_job import CallJob
from vla_runtime.engine.fingerprint import fingerprint
from vla_runtime.engine.jobs import Job, Plan
from vla_runtime.engine.load_meter import LoadMeter
from vla_runtime.engine.loading import load_placed_policy, network_for, require_tokens, token_runner
from vla_runtime.engine.reordering import Reordering
from vla_runtime.engine.subtasks import RobotSubtasks, Subtasks
from vla_runtime.engine.token_job import TokenJob
from vla_runtime.errors import InputError
from vla_runtime.models.costs import CostModel
from vla_runtime.models.denoiser import DenoisingPolicy
from vla_runtime.models.heads.loading import load_head
from vla_runtime.models.model import FIXED_COSTS
from vla_runtime.runners.base import Runner, WorkItem
from vla_runtime.runners.denoising import DenoisingRunner
from vla_runtime.runners.opaque import OpaqueRunner
from vla_runtime.runners.subtasks import TokenSubtasks
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.drafters.actions import ActionDrafters

STARTING_NS = 20_000_000  # So long may go on new prompts, before the running chunks get their next pass.
FLOOR_TICKS = 6  # They are added to each robot's time left. With fewer, an overloaded engine gives up much throughput.
REWEIGH_NS = 2_000_000  # Urgency changes little in this time.
BURST_REQUESTS = 8  # A session that asks this many times at over twice the usual rate is demoted.
OVERLAP_RATE = 4  # A robot whose requests overlap may ask this many times as often.
DEMOTION_NS = SECOND_NS  # A demoted session counts as having this much more time.


@dataclass(eq=False)
class Session:
    """One robot."""

    spec: PolicySpec  # The policy's, completed by this robot's.
    depth: int | None
    order: Reordering | None = None  # If the robot lists its joints in another order than the policy.
    last_job: Job | None = None
    inherited_plan: Plan | None = None  # The last from before a swap.
    waiting: tuple[ChunkRequest, int] | None = None  # A request that continues the unfinished one, and when it came.
    paid_until_ns: int = 0  # Each request moves this on. It runs ahead of the clock while the robot asks too often.
    subtasks: RobotSubtasks = field(default_factory=RobotSubtasks)

    @property
    def plan(self) -> Plan | None:
        return self.inherited_plan if self.last_job is None else self.last_job.plan

    @property
    def chunks_per_second(self) -> float:
        return self.spec.rate_hz / replan_ticks(self.spec)


class PolicyRunner(Runner[tuple[Session, ActionChunk]]):
    """Its work items are a token policy's prompts, with their vision passes, and the items of the runner inside it.

    If the policy writes subtasks, their items come in between.
    """

    def __init__(
        self,
        policy: AnyPolicy,
        speculation: str | int = "auto",
        backend: str = "auto",
        max_batch: int = EngineOptions.max_batch,
        clock: Callable[[], int] = time.monotonic_ns,
        tokens: TokenRunner | None = None,
    ) -> None:
        """`tokens` is a runner that has been made for this token policy, as one with a head is."""
        self.policy = policy
        self.spec = policy.spec
        self.clock = clock
        self.meter = LoadMeter()
        self.fingerprint: str | None = None
        self.known_tasks: tuple[str, ...] = ()  # A goal's planner chooses among these.
        self.tokens: TokenRunner | None = None
        self._depth = resolve_depth(speculation)
        self._inner: TokenRunner | OpaqueRunner
        if isinstance(policy, TokenPolicy):
            self._inner = self.tokens = tokens or token_runner(network_for(policy, backend), max_batch)
            self._drafters = ActionDrafters(policy.codec, len(self.spec.action_names))
            self.max_batch = max_batch
        elif isinstance(policy, DenoisingPolicy):
            self._inner = DenoisingRunner(policy, max_batch, clock)
            self.max_batch = self._inner.max_batch
        else:
            self._inner = OpaqueRunner(policy, max_batch, clock)
            self.max_batch = self._inner.max_batch
        self.subtasks: Subtasks | None = None
        if self.tokens is None and (writer := getattr(policy, "subtask_writer", None)) is not None:
            self.subtasks = Subtasks(writer, self.max_batch, clock)
        self.unmetered_ns = 0  # The time for subtasks that are written in the slack, which admission leaves out.
        self._subtask_is_proposed = False
        self._subtask_is_launched = False
        self._jobs: dict[Session, Job] = {}
        self._unstarted: list[Job] = []
        self._starting_ns = 0  # The time spent on prompts since the last pass.
        self._prompt_s = 0.0  # What the last one took.
        self._weighed_at_ns: int | None = None  # None if the jobs have changed since.
        self._deadline_ns = 0
        self._launched_at_ns = 0
        self._inner_is_launched = False

    @classmethod
    def load(cls, options: EngineOptions, fingerprinted: bool = False) -> "PolicyRunner":
        """A fingerprint reads all the weights again, which a benchmark has no need of."""
        policy = load_placed_policy(options)
        taken = fingerprint(options, policy) if fingerprinted else None
        tokens = None
        if options.draft is not None:
            network = network_for(require_tokens(policy, options.policy), options.wanted_backend)
            tokens = token_runner(network, options.max_batch, load_head(options.draft, options.policy, network))
        runner = cls(policy, options.speculation, options.wanted_backend, options.max_batch, tokens=tokens)
        runner.fingerprint = taken
        runner.known_tasks = known_tasks(policy, options.policy, options.policy_options)
        return runner

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    @property
    def backend(self) -> str:
        """A policy that is one call runs its own code, which our back ends have no part in."""
        if isinstance(self._inner, DenoisingRunner):
            return self._inner.denoiser.network.backend
        return "torch" if self.tokens is None else self.tokens.model.backend

    @property
    def path(self) -> str:
        """How the policy is run, for reports."""
        return self._chunks_path() + ("" if self.subtasks is None else ", with subtasks")

    def _chunks_path(self) -> str:
        depth = "auto" if self._depth is None else self._depth
        if isinstance(self._inner, DenoisingRunner):
            denoiser = self._inner.denoiser
            tolerance = cast(DenoisingPolicy, self.policy).tolerance
            steps = f"depth {depth} at tolerance {tolerance:g}" if tolerance and depth else "plain steps"
            return f"{self.backend} back end, {denoiser.method}, {denoiser.device}, {steps}"
        if self.tokens is None:
            graphs = ", in graphs" if getattr(self.policy, "is_recorded", False) else ""
            return f"one call for each {'chunk' if self.max_batch == 1 else 'batch of chunks'}{graphs}"
        head = ", with a head" if self.tokens.model.cache.taps.layers else ""
        return f"{self.tokens.model.path}, {self.tokens.model.device}, depth {depth}{head}"

    def plan_repeatably(self) -> None:
        """Forgets what the planner has learnt, and gives it a fixed cost table in place of this machine's timings."""
        if self.tokens is not None:
            self.tokens.plan_with(CostModel(FIXED_COSTS, learns=False))
        elif isinstance(self._inner, DenoisingRunner):
            self._inner.plan_repeatably()
        if self.subtasks is not None and isinstance(self.subtasks.runner, TokenSubtasks):
            self.subtasks.runner.tokens.plan_with(CostModel(FIXED_COSTS, learns=False))

    def open_session(self, task: str, robot: Layout | None = None) -> Session:
        spec = with_stand_ins(self.spec) if robot is None else check_robot(self.spec, robot)
        self.policy.check_task(task)
        return Session(spec, self._depth, Reordering.between(self.spec, spec))

    def session_like(self, other: Session, task: str, robot: Layout) -> Session:
        """For a robot that has `other` on another policy. Its control loop is built on that spec, which must stay."""
        session = self.open_session(task, robot)
        if changes := changes_between(other.spec, session.spec):
            raise InputError(f"A running robot cannot follow a change of {changes}. Stop it first.")
        return session

    def submit(self, session: Session, request: ChunkRequest) -> None:
        """Replaces the session's unfinished request, unless it needs that one's chunk for its prefix."""
        if session.order is not None:
            request = session.order.for_policy(request)
        if request.prefix_steps > len(request.prefix) and session in self._jobs:
            session.waiting = request, self.clock()
        else:
            self._add(session, request, self.clock())

    def _add(self, session: Session, request: ChunkRequest, now_ns: int) -> None:
        self._drop_job(session)
        period_ns = SECOND_NS / session.chunks_per_second
        if request.prefix_steps > len(request.prefix):
            period_ns /= OVERLAP_RATE
            if (plan := session.plan) is not None:
                request = plan.completed(request)
        job: Job
        if isinstance(self._inner, TokenRunner):
            drafters = None if session.depth == 0 else self._drafters
            policy = cast(TokenPolicy, self.policy)
            job = TokenJob(policy, session.spec, request, session.last_job, self._inner, drafters, session.depth)
        else:
            job = CallJob(
                cast(Policy, self.policy), session.spec, request, session.last_job, self._inner, session.depth
            )
        price_ns = int(period_ns / 2)
        owed_ns = max(session.paid_until_ns - now_ns, 0)
        session.paid_until_ns = now_ns + min(owed_ns + price_ns, 2 * BURST_REQUESTS * price_ns)
        job.arrive(now_ns, DEMOTION_NS if owed_ns > BURST_REQUESTS * price_ns else 0)
        self._jobs[session] = session.last_job = job
        if self.subtasks is not None:
            self.subtasks.assign(session.subtasks, cast(CallJob, job), session.depth)
        if not job.is_held:
            self._unstarted.append(job)
        self._weighed_at_ns = None

    def cancel(self, session: Session) -> None:
        self._drop_job(session)
        if self.subtasks is not None:
            self.subtasks.leave(session.subtasks)

    def _drop_job(self, session: Session) -> None:
        """A subtask that is being written goes on, since the robot's next request can use it."""
        session.subtasks.held = None
        session.waiting = None
        if (job := self._jobs.pop(session, None)) is not None:
            if job.started_ns is None and not job.is_held:
                self._unstarted.remove(job)
            job.cancel()
            self._weighed_at_ns = None

    def propose(self, now_ns: int) -> WorkItem | None:
        if self.subtasks is not None:
            work = self.subtasks.propose(now_ns, self.meter.chunk_s)
            has_chunks = not all(job.is_held for job in self._jobs.values())
            self._subtask_is_proposed = work is not None and (work.deadline_ns is not None or not has_chunks)
            if work is not None and self._subtask_is_proposed:
                return replace(work, runner=self)
        if not self._jobs:
            return None
        if self._weighed_at_ns is None or now_ns - self._weighed_at_ns > REWEIGH_NS:
            self._weigh(now_ns)
        is_prompt = self.tokens is not None and self._unstarted
        return WorkItem(self, self._prompt_s if is_prompt else self._inner.next_item_s, self._deadline_ns)

    def launch(self, work: WorkItem) -> bool:
        self._launched_at_ns = self.clock()
        if self.subtasks is not None and self._subtask_is_proposed:
            self._subtask_is_launched = True
            return self.subtasks.launch(work)
        # A token policy's prompts are an item of their own. For other policies, starting a job only checks it.
        if self._unstarted and self._start_jobs() and self.tokens is not None:
            return False
        self._starting_ns = 0
        self._inner_is_launched = True
        return self._inner.launch(work)

    def finish(self) -> None:
        if self.subtasks is not None and self._subtask_is_launched:
            self._subtask_is_launched = False
            self._unstarted += self.subtasks.finish()
            self._weighed_at_ns = None
            if not self.subtasks.writer.waits:
                self.unmetered_ns += self.clock() - self._launched_at_ns
                return
        if self._inner_is_launched:
            self._inner_is_launched = False
            self._inner.finish()
        self.meter.add_time((self.clock() - self._launched_at_ns) / SECOND_NS)

    def collect(self) -> list[tuple[Session, ActionChunk]]:
        """The verified steps that are due, and the faults."""
        now_ns = self.clock()
        due = [(session, job) for session, job in self._jobs.items() if job.has_news(now_ns)]
        chunks = []
        for session, job in due:
            if (chunk := job.collect(now_ns)) is not None:
                if self.fingerprint is not None:
                    chunk = replace(chunk, fingerprint=self.fingerprint)
                chunks.append((session, chunk if session.order is None else session.order.for_robot(chunk)))
                self._weighed_at_ns = None
                if chunk.final:
                    self.meter.end_chunk(chunk)
                    if self.subtasks is not None and chunk.fault is None:
                        self.subtasks.after_chunk(session.subtasks, cast(CallJob, job), session.depth)
                    if session.waiting is None:
                        self._drop_job(session)
                    else:
                        self._add(session, *session.waiting)
        return chunks

    def now_ns(self) -> int:
        return self.clock()

    def weights(self, jobs: list[Job], now_ns: int) -> list[float]:
        """About inverse to the time that each robot has left, and 1 for the most urgent."""
        left_ns = [max(job.deadline_ns - now_ns, 0) + FLOOR_TICKS * job.tick_ns for job in jobs]
        least_ns = min(left_ns)
        return [least_ns / ns for ns in left_ns]

    def run(self, session: Session, request: ChunkRequest) -> list[ActionChunk]:
        """All parts of one chunk, for a caller that has the runner to itself.

        The subtask that follows from it is written too, so a run on the virtual clock repeats.
        """
        self.submit(session, request)
        chunks = []
        while self._jobs:
            for _, chunk in self.step():
                chunks.append(chunk)
        while self.subtasks is not None and (work := self.subtasks.runner.propose(self.clock())) is not None:
            self.subtasks.launch(work)
            self.subtasks.finish()
        return chunks

    def _weigh(self, now_ns: int) -> None:
        jobs = [job for job in self._jobs.values() if not job.is_held]
        for job, weight in zip(jobs, self.weights(jobs, now_ns), strict=True):
            job.weigh(weight)
        self._deadline_ns = min([job.deadline_ns for job in jobs])
        self._weighed_at_ns = now_ns

    def _start_jobs(self) -> bool:
        """Starts the jobs that are urgent enough for the next batch, and says whether there were any."""
        ready = [job for job in self._jobs.values() if not job.is_held]
        urgent = sorted(ready, key=lambda job: -job.weight)[: self.max_batch]
        started_any = False
        for job in urgent:
            if job.started_ns is None and self._starting_ns < STARTING_NS:
                began_ns = self.clock()
                self._unstarted.remove(job)
                job.start(began_ns)
                took_ns = self.clock() - began_ns
                self._starting_ns += took_ns
                self._prompt_s = took_ns / SECOND_NS
                started_any = True
        return started_any
