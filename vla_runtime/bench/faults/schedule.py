"""Draws a robot, a policy, a link and their faults from a seed.

Schedules leave out the false readings that no robot could tell from true ones.
"""

from dataclasses import dataclass
from random import Random

RATE_HZ = 30
FAULTY_TICKS = 150  # All faults have ended by this tick.
KINDS = {
    "sensors": ("raises", "flaky", "nan", "spike", "wild", "frozen", "slow"),
    "motors": ("refuses", "power cut", "blind power cut", "jam", "stall"),
    "link": ("down", "loses requests", "loses pieces", "repeats", "late", "reorders"),
    "engine": ("restarts", "restarts as another", "hangs"),
    "policy": ("fails", "nan chunk", "wild chunk", "overshoots"),
    "operator": ("pause", "moves by hand", "new task", "refused task", "stop and go"),
}
LIMP = ("power cut", "blind power cut", "moves by hand")
# The user's own loop sends the commands, so the runtime hears nothing of these.
DRIVER_ONLY = ("refuses", "power cut", "blind power cut", "raises", "flaky", "slow")


@dataclass(frozen=True)
class Fault:
    kind: str
    start: int
    stop: int
    size: float  # From 0 to 1. Each kind reads it in its own way.


@dataclass(frozen=True, kw_only=True)
class Schedule:
    seed: int
    own_loop: bool  # As under `PolicyClient`, and not `vla robot`.
    reach: float  # The config's limits, either side of 0. The driver's are 90.
    first_pose: tuple[float, float]
    sag: float  # The arm rests this far below its target.
    response: float  # The share of the way to its target that it goes in a tick.
    stiction: float  # It does not start to move for less.
    noise: float
    chunk_steps: int
    pieces: int
    delay_ticks: int
    speed: float  # The policy's, for each tick.
    continues_prefix: bool
    homes_at: int | None
    faults: tuple[Fault, ...]


def draw(seed: int) -> Schedule:
    random = Random(seed)
    own_loop = random.random() < 0.3
    reach = random.choice((90.0, 90.0, 35.0))
    chunk_steps = random.choice((16, 16, 30, 50))
    # An arm may lie outside the config's limits when the run begins.
    first_pose = (random.uniform(-60, 60), random.uniform(-20, 20))
    homes_at = random.randrange(30, FAULTY_TICKS) if not own_loop and random.random() < 0.15 else None
    faults: list[Fault] = []
    for _ in range(random.randint(1, 6)):
        kind = random.choice(random.choice(list(KINDS.values())))
        start = random.randrange(FAULTY_TICKS - 5)
        if homes_at is not None and random.random() < 0.3:
            start = min(homes_at + random.randrange(4), FAULTY_TICKS - 5)
        length = random.randint(1, 2) if kind == "spike" else random.choice((1, 2, 5, 12, 30, 80))
        fault = Fault(kind, start, min(start + length, FAULTY_TICKS), random.random())
        applies = kind not in DRIVER_ONLY if own_loop else True
        if applies and not any(_hides(fault, other, own_loop) or _hides(other, fault, own_loop) for other in faults):
            faults.append(fault)
    return Schedule(
        seed=seed,
        own_loop=own_loop,
        reach=reach,
        first_pose=first_pose,
        sag=random.choice((0.0, 1.0, 3.0)),
        response=random.choice((1.0, 0.5, 0.25)),
        stiction=random.choice((0.0, 0.5)),
        noise=random.choice((0.0, 0.05)),
        chunk_steps=chunk_steps,
        pieces=random.choice((1, 1, 3)),
        delay_ticks=random.choice((0, 1, 2, 4, chunk_steps // 2, 3 * chunk_steps // 4)),
        speed=random.choice((0.5, 1.0, 1.9)),
        continues_prefix=random.random() < 0.5,
        homes_at=homes_at,
        faults=tuple(faults),
    )


def _hides(lie: Fault, other: Fault, own_loop: bool) -> bool:
    """Whether a sensor's lie would be one that no robot could tell from the truth."""
    is_near = lie.start <= other.stop + RATE_HZ and other.start <= lie.stop + RATE_HZ // 2
    if is_near and own_loop and lie.kind in ("wild", "nan"):
        return other.kind == "moves by hand"  # The user's loop sends a command even if nobody can see the arm.
    if not is_near or lie.kind not in ("frozen", "spike"):
        return False
    if lie.kind == "frozen":
        # It says that the arm is where it was, while the arm falls, or goes on to where it was sent.
        return other.kind in LIMP
    # Spikes in a row agree with each other. The user's own loop must be answered from one reading as a pause begins.
    first_readings = ("pause", "moves by hand", "stall") if own_loop else ()
    return other.kind in ("spike", *LIMP, *first_readings)
