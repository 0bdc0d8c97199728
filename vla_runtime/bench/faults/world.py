"""An arm that sags, lags and sticks, and an engine behind a link, both subject to a schedule's faults."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from random import Random

import numpy as np

from vla_runtime.bench.faults.checker import Checker, Chunk
from vla_runtime.bench.faults.schedule import LIMP, RATE_HZ, Fault, Schedule
from vla_runtime.contracts import ActionChunk, Axis, ChunkRequest, Floats, Observation, PolicySpec, RobotSpec
from vla_runtime.control.link import Arrival

SECOND_NS = 10**9
JOINTS = ("lift", "pan")
REFUSED_TASK = "fly"
STAMPS_PER_CHUNK = 100
TURN_AT = 30.0  # The policy sweeps each joint to and fro, this far either side of 0.


def robot_spec(reach: float) -> RobotSpec:
    """The stamp is no motor. Each action writes its chunk and step there, so a command shows where it came from."""
    joints = [Axis(name, -reach, reach, max_step=2.0) for name in JOINTS]
    others = [Axis("wheel", -1, 1, "velocity"), Axis("stamp", 0, 1e9, "gripper", max_step=1e10, start=0)]
    return RobotSpec(rate_hz=RATE_HZ, axes=(*joints, *others), state_names=JOINTS, cameras={})


class World:
    """It is the driver, and the clock: the arm moves as time passes."""

    spec = robot_spec(90.0)

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.checker = Checker(schedule)
        self.random = Random(-schedule.seed)
        self.tick = 0
        self.pose = np.array(schedule.first_pose)
        self.while_stalled: Callable[[], None] = lambda: None  # It stands for the watchdog's thread.
        self._now_ns = 0
        self._target: Floats | None = None  # The motors are off until they take a command.
        self._last_reading = self.pose.copy()
        self._readings = 0

    def fault(self, *kinds: str) -> Fault | None:
        for fault in self.schedule.faults:
            if fault.start <= self.tick < fault.stop and fault.kind in kinds:
                return fault
        return None

    def now_ns(self) -> int:
        return self._now_ns

    def sleep_until(self, deadline_ns: int) -> None:
        self._now_ns = max(self._now_ns, deadline_ns)
        while (self.tick + 1) * SECOND_NS // RATE_HZ <= self._now_ns:
            self._move()
            self.tick += 1
            self.checker.note_tick(self.tick, self.pose, is_limp=self.fault(*LIMP) is not None)

    def stall(self, ticks: int) -> None:
        for _ in range(ticks):
            self.sleep_until((self.tick + 1) * SECOND_NS // RATE_HZ)
            self.while_stalled()

    def observe(self) -> Observation:
        self._readings += 1
        began = self.tick
        state = self._read()
        if slow := self.fault("slow"):
            self.stall(1 + int(25 * slow.size))
        self.checker.note_reading(began, state)
        if state is None:
            raise OSError("The bus timed out.")
        return Observation(state=state, task="go")

    def send_action(self, action: Floats) -> None:
        if self.fault("refuses", "power cut", "blind power cut"):
            self.checker.note_refusal()
            raise OSError("The bus timed out.")
        is_free = self.fault("moves by hand") is not None and self.schedule.own_loop
        self.checker.note_command(action, takes_hold=self._target is None and not is_free)
        if not is_free:
            self._target = action[:2].copy()

    def _read(self) -> Floats | None:
        if self.fault("raises", "blind power cut") or (self.fault("flaky") and self._readings % 2):
            return None
        if self.fault("frozen"):
            return self._last_reading.copy()
        noise = self.schedule.noise
        self._last_reading = self.pose + [self.random.uniform(-noise, noise) for _ in JOINTS]
        state: Floats = self._last_reading.copy()
        if self.fault("nan"):
            state[0] = np.nan
        elif self.fault("wild"):
            state[0] = 250.0
        elif spike := self.fault("spike"):
            state[0] = 180 * spike.size - 90
        return state

    def _move(self) -> None:
        schedule = self.schedule
        if self.fault("power cut", "blind power cut"):
            self._target = None
            self.pose[0] = max(self.pose[0] - 3, -80)
        elif hand := self.fault("moves by hand"):
            # A person can move the arm only if the user's own loop has freed it.
            if schedule.own_loop:
                self._target = None
                if self.tick < hand.stop - 4:
                    self.pose = (self.pose + 3 * hand.size - 1.5).clip(-80, 80)
        elif self._target is not None:
            way = self._target - [schedule.sag, 0] - self.pose
            way[np.abs(way) < schedule.stiction] = 0
            if self.fault("jam"):
                way[1] = 0
            self.pose += schedule.response * way


class FaultyLink:
    """Its policy moves each joint at a steady speed, from the measured pose or from the end of the prefix."""

    first_fingerprint: str | None = "0"
    replaced: tuple[str, ...] = ()
    busy_ns: int | None = 0

    def __init__(self, world: World) -> None:
        names = tuple(axis.name for axis in world.spec.axes)
        steps = world.schedule.chunk_steps
        self.spec = PolicySpec(rate_hz=RATE_HZ, action_names=names, state_names=JOINTS, cameras={}, chunk_steps=steps)
        self._world = world
        self._travelling: list[tuple[int, ActionChunk, int, bool]] = []  # When due, the piece, its chunk, if spoilt.
        self._last: tuple[ChunkRequest, Floats] | None = None
        self._directions = np.ones(len(JOINTS))
        self._chunks = 0

    @property
    def trouble(self) -> str | None:
        return "The link is down." if self._world.fault("down", "restarts", "restarts as another") else None

    @property
    def fingerprint(self) -> str | None:
        world = self._world
        return str(sum(f.kind == "restarts as another" and f.stop <= world.tick for f in world.schedule.faults))

    def check_task(self, task: str) -> Future[str | None]:
        verdict = Future[str | None]()
        verdict.set_result("It cannot fly." if task == REFUSED_TASK else None)
        return verdict

    def submit(self, request: ChunkRequest) -> None:
        world = self._world
        if self.trouble or world.fault("hangs") or (world.fault("loses requests") and world.random.random() < 0.6):
            return
        prefix = self._completed(request)
        actions, first_own_step = self._plan(request, prefix)
        self._last = request, np.concatenate([prefix, actions[len(prefix) :]])
        spoilt_from = self._spoil(actions, len(prefix))
        chunk = Chunk(actions, request.tick + first_own_step, first_own_step, str(self.fingerprint))
        world.checker.chunks[self._chunks] = chunk
        due = world.tick + world.schedule.delay_ticks
        if late := world.fault("late"):
            due += int(30 * late.size)
        if world.fault("fails") or request.observation.task == REFUSED_TASK:
            fault = ActionChunk(request_id=request.request_id, first_step=0, actions=actions[:0], fault="It failed.")
            self._travelling.append((due, fault, self._chunks, True))
            return
        parts = [part for part in np.array_split(range(len(prefix), len(actions)), world.schedule.pieces) if len(part)]
        for number, steps in enumerate(parts):
            piece = ActionChunk(request_id=request.request_id, first_step=int(steps[0]), actions=actions[steps])
            piece = replace(piece, final=number == len(parts) - 1)
            for extra in self._journeys():
                self._travelling.append((due + number + extra, piece, self._chunks, steps[-1] >= spoilt_from))

    def poll(self) -> list[Arrival]:
        world = self._world
        if self.trouble:
            self._travelling.clear()
        arrived = sorted((item for item in self._travelling if item[0] <= world.tick), key=lambda item: item[0])
        self._travelling = [item for item in self._travelling if item[0] > world.tick]
        for _, piece, number, is_spoilt in arrived:
            world.checker.note_piece(number, piece.first_step, len(piece.actions), is_spoilt)
        return [Arrival(piece, world.now_ns()) for _, piece, _, _ in arrived]

    def _completed(self, request: ChunkRequest) -> Floats:
        missing = getattr(request, "prefix_steps", 0) - len(request.prefix)
        if missing <= 0 or self._last is None or self._last[0].episode != request.episode:
            return request.prefix
        first = request.tick - self._last[0].tick + len(request.prefix)
        return np.concatenate([request.prefix, self._last[1][first : first + missing]])

    def _plan(self, request: ChunkRequest, prefix: Floats) -> tuple[Floats, int]:
        """The chunk, and the step at which its own motion starts."""
        schedule = self._world.schedule
        first = len(prefix) if schedule.continues_prefix else 0
        start = prefix[-1, :2] if first else request.observation.state + np.array([schedule.sag, 0])
        self._directions = np.where(np.abs(start) > TURN_AT - 5, -np.sign(start), self._directions)
        steps = np.arange(schedule.chunk_steps)
        path = start + np.outer((steps - first + 1).clip(min=0), schedule.speed * self._directions)
        self._chunks += 1
        stamps = STAMPS_PER_CHUNK * self._chunks + steps
        bounds = np.minimum(start, -TURN_AT), np.maximum(start, TURN_AT)
        return np.column_stack([path.clip(*bounds), np.full(len(steps), 0.5), stamps]), first

    def _spoil(self, actions: Floats, first: int) -> int:
        """Gives the first step that is unfit to play, which may be beyond the chunk."""
        fault = self._world.fault("nan chunk", "wild chunk", "overshoots")
        if fault is None:
            return len(actions)
        step = first + int(fault.size * (len(actions) - first))
        actions[step:, 0] = {"nan chunk": np.nan, "wild chunk": 5000.0, "overshoots": 95.0}[fault.kind]
        return len(actions) if fault.kind == "overshoots" else step

    def _journeys(self) -> list[int]:
        """The extra ticks that each copy of a piece takes."""
        world = self._world
        if world.fault("loses pieces") and world.random.random() < 0.5:
            return []
        if world.fault("reorders"):
            return [world.random.randrange(6)]
        return [0, world.random.randrange(20)] if world.fault("repeats") else [0]
