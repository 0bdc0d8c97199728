"""A token policy writes chunks, in rollouts or on a dataset's observations."""

import copy
import random
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import count, islice
from pathlib import Path
from typing import Any

from vla_runtime.common import datasets
from vla_runtime.common.clock import VirtualClock, ticks_to_ns
from vla_runtime.common.compatibility import Layout, check_robot
from vla_runtime.config import EngineOptions
from vla_runtime.contracts import PolicySpec
from vla_runtime.control.controller import Pacing
from vla_runtime.engine.fingerprint import fingerprint
from vla_runtime.engine.loading import load_placed_policy, network_for, require_tokens, token_runner
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.errors import InputError
from vla_runtime.models.heads.loading import load_head, target_of
from vla_runtime.rollout.episodes import play
from vla_runtime.rollout.simulators import prepare_simulator
from vla_runtime.rollout.virtual_link import VirtualLink
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.sequence import Sequence
from vla_runtime.speculation.stats import Stats
from vla_runtime.training.samples import Sample, SampleStore

HELD_OUT_EPISODES = 10
FIRST_SEED = 10**6  # The seeds below it stay unseen, for the user's own rollouts.
MAX_DELAY_TICKS = 4  # The delay varies between episodes, so that the head meets prefixes of several lengths.
MAX_FRUITLESS_EPISODES = 5


class Rollouts:
    """Episode i has a seed of its own, and there is no end of them."""

    def __init__(self, spec: PolicySpec, env: str, env_options: dict[str, Any], task: str | None, seed: int) -> None:
        self.total: int | None = None
        self._simulator = prepare_simulator(env, env_options, {}, task)(spec)
        self._task = task
        self._first_seed = FIRST_SEED * (1 + seed)
        check_robot(spec, self._simulator.spec)

    def play(self, runner: PolicyRunner, number: int) -> None:
        simulator = self._simulator
        seed = self._first_seed + number
        simulator.reset(seed, self._task)
        delay_ticks = number % (min(MAX_DELAY_TICKS, runner.spec.chunk_steps // 4) + 1)
        delay_ns = ticks_to_ns(delay_ticks, simulator.spec.rate_hz)
        clock = VirtualClock()
        link = VirtualLink(runner, simulator.observe().task, clock, delay_ns, Layout.of(simulator.spec))
        next(play(simulator, link, clock, Pacing(expected_delay_ns=delay_ns), [seed], self._task))


class Recordings:
    """The dataset's episodes, shuffled."""

    def __init__(self, spec: PolicySpec, dataset: str, task: str | None, seed: int) -> None:
        from vla_runtime.rollout.replay.adapter import Adapter
        from vla_runtime.rollout.replay.dataset import RecordedDataset  # It needs LeRobot.

        self._dataset = RecordedDataset(datasets.locate(dataset), None, task)
        self._adapter = Adapter(spec, self._dataset.layout, {}, None)
        self.total: int | None = len(self._dataset.episodes)
        if self.total < 2:
            raise InputError(f"{dataset} must hold two episodes at least, since some are kept for the test.")
        random.Random(seed).shuffle(self._dataset.episodes)

    def play(self, runner: PolicyRunner, number: int) -> None:
        from vla_runtime.rollout.replay.playing import replay_episodes

        one = copy.copy(self._dataset)
        one.episodes = [self._dataset.episodes[number]]
        replay_episodes(runner, one, self._adapter, None)


class PolicySource:
    """The first episodes are held out."""

    def __init__(
        self,
        options: EngineOptions,
        make_episodes: Callable[[PolicySpec], Rollouts | Recordings],
        inputs: dict[str, Any],
    ) -> None:
        self._policy = require_tokens(load_placed_policy(options), options.policy)
        self.identity = asdict(options) | inputs | {"fingerprint": fingerprint(options, self._policy)}
        self._episodes = make_episodes(self._policy.spec)
        total = self._episodes.total
        self._held_out = HELD_OUT_EPISODES if total is None else min(-(-total // 10), HELD_OUT_EPISODES)
        self.network = network_for(self._policy, options.wanted_backend)
        self.target = target_of(options.policy, self.network)

    def samples(self, taps: tuple[int, ...], earlier: SampleStore) -> Iterator[tuple[Sample, int]]:
        tokens = token_runner(self.network, 1, taps=taps)
        finished: list[Sample] = []
        errors: list[str] = []

        def harvest(sequence: Sequence) -> None:
            if sequence.error is None:
                finished.append(Sample.of(sequence, tokens.model))
            else:
                errors.append(sequence.error)

        tokens.on_finish = harvest
        runner = self._runner(tokens, "off")
        fruitless = 0
        for number in islice(count(), max(earlier.inputs_begun, self._held_out), self._episodes.total):
            self._episodes.play(runner, number)
            fruitless = 0 if finished else fruitless + 1
            if fruitless == MAX_FRUITLESS_EPISODES:
                cause = f" ({errors[-1]})" if errors else ""
                raise InputError(
                    f"The policy wrote no chunk in {fruitless} episodes{cause}. Try it with `vla rollout`."
                )
            yield from ((sample, number + 1) for sample in finished)
            finished.clear()

    def try_out(self, head: Path | None, depth: int) -> Stats:
        loaded = None if head is None else load_head(str(head), self.target.name, self.network)
        tokens = token_runner(self.network, 1, loaded)
        runner = self._runner(tokens, depth)
        for number in range(self._held_out):
            self._episodes.play(runner, number)
        return tokens.stats

    def _runner(self, tokens: TokenRunner, speculation: str | int) -> PolicyRunner:
        return PolicyRunner(self._policy, speculation, max_batch=1, tokens=tokens)
