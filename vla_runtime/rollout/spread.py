"""A rollout's episodes on a Ray cluster. Each worker plays as a single process would, a seed at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial

from vla_runtime.cluster import driver
from vla_runtime.cluster.placement import worker_share
from vla_runtime.cluster.remote import Files
from vla_runtime.cluster.spread import spread
from vla_runtime.contracts import PolicySpec
from vla_runtime.rollout.episodes import Episode
from vla_runtime.rollout.plan import Plan, Stage


@dataclass(frozen=True)
class Played:
    episode: Episode
    path: str  # how its worker's engine runs the policy
    backend: str | None
    fitted_to: PolicySpec | None  # what its worker's simulator was made for
    rate_hz: int


@contextmanager
def on_cluster(plan: Plan, seeds: range, ray_address: str, workers: int | None) -> Iterator[Iterator[Played]]:
    """Episodes come as they end, in any order."""
    with driver.joined(ray_address) as nodes:
        devices = [] if plan.engine is None else [plan.engine.device]
        share = worker_share(nodes, devices, cores=2 if devices and plan.clock == "wall" else 1)
        planner = plan.goal.options.planner if plan.goal is not None and plan.server is None else None
        files = Files.named_in(asdict(plan) | {"task": None, "mapping": None, "goal": planner})
        yield spread(partial(_work, plan), seeds, workers or share.places(nodes), share, files, "the episode of seed")


def _work(plan: Plan, seeds: Iterator[int]) -> Iterator[Played]:
    with ExitStack() as stack:
        stage = Stage(plan, stack)
        engine = stack.enter_context(stage.connected())
        for episode in stage.play(engine, seeds):
            yield Played(episode, engine.path, engine.backend, stage.fitted_to, engine.simulator.spec.rate_hz)
