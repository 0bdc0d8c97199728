"""Our chunks are LeRobot's own: alone, in a batch, over the wire, and with each robot's state kept apart."""

import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import pytest
from processes import eventually

pytest.importorskip("lerobot")

import tiny_lerobot as tiny
import torch
from lerobot.configs import RTCAttentionSchedule
from lerobot.policies import RTCConfig
from lerobot.processor import (
    ProcessorStep,
    ProcessorStepRegistry,
)
from lerobot_cases import RELATIVE, TASKS, TWO, Case, Robots, batch_sizes, guided, lerobots_rtc, robot_for
from tiny_lerobot import Original, random_request
from vla_policies.denoising import noise_seed
from vla_policies.lerobot import family

from vla_runtime.bench import calls
from vla_runtime.common.addresses import Address
from vla_runtime.engine.fleet import Fleet
from vla_runtime.engine.loading import load_policy
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.protocol.client import RemoteLink
from vla_runtime.server.loop import Loop
from vla_runtime.server.zeromq import Server

SAVERS = {
    "act": partial(tiny.save_act, cameras=TWO, scene=2),
    "diffusion": partial(tiny.save_diffusion, cameras={"image": (32, 48)}, scene=2),
    "smolvla": partial(tiny.save_smolvla, cameras=TWO, empty_cameras=1),
    "pi0": partial(tiny.save_pi, kind="pi0", cameras=TWO, **RELATIVE),
    "pi05": partial(tiny.save_pi, kind="pi05", empty_cameras=1, **RELATIVE),
    "blind act": partial(tiny.save_act, cameras={}, scene=2),
    "pi05 with memory": partial(
        tiny.save_pi,
        kind="pi05",
        use_visual_memory=True,
        use_proprioceptive_memory=True,
        memory_frames=3,
        memory_stride=2,
        memory_temporal_attention_every=1,
    ),
    "vqbet": tiny.save_vqbet,
    "tdmpc": tiny.save_tdmpc,
    "multi_task_dit": tiny.save_multi_task_dit,
}
FAMILIES, FLOWS = list(SAVERS)[:5], ["smolvla", "pi0", "pi05"]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    @cache
    def case(name):
        folder = SAVERS[name](tmp_path_factory.mktemp("lerobot") / "checkpoint")
        with tiny.small_gemma():
            return Case(folder, load_policy(str(folder)), Original(folder))

    return case


@pytest.mark.parametrize("name", FAMILIES)
def test_chunks_are_lerobots_alone_and_in_one_batch(cases, name):
    case = cases(name)
    requests = [random_request(case.policy.spec, seed, 3 * seed, task=task) for seed, task in enumerate(TASKS)]
    robots = Robots(case.policy, requests)
    with batch_sizes(case.policy) as sizes:
        together = robots.chunks(requests)
        alone = robots.chunks([None, requests[1], None])[1]
    assert sizes == [3, 1]
    for request, chunk in zip([*requests, requests[1]], [*together, alone], strict=True):
        case.assert_is_lerobots(chunk, request)

    # The comparison can fail: the chunk depends on the frames, far more than the tolerance.
    seen = requests[1].observation
    dark = replace(requests[1], observation=replace(seen, images={key: own // 4 for key, own in seen.images.items()}))
    assert case.distance(robots.chunks([None, dark, None])[1], alone) > 1e-3


@pytest.mark.parametrize("name", FAMILIES)
def test_chunks_are_lerobots_over_the_wire(cases, name):
    case, stop = cases(name), threading.Event()
    requests = [random_request(case.policy.spec, seed, 5, task=task) for seed, task in enumerate(TASKS[:2])]

    def serve():
        loop = Loop(server)
        while not stop.wait(0.001):
            loop.step()

    with Server(Address("127.0.0.1", 0)) as server, ExitStack() as stack:
        server.fleet = Fleet({name: PolicyRunner(case.policy)}, max_robots=2)
        (thread := threading.Thread(target=serve)).start()
        stack.callback(thread.join)
        stack.callback(stop.set)
        links = [stack.enter_context(RemoteLink(server.endpoint, robot_for(own), "go")) for own in requests]
        for link, request in zip(links, requests, strict=True):
            link.submit(request)
        arrivals = [[], []]
        for link, own in zip(links, arrivals, strict=True):
            eventually(lambda link=link, own=own: own.extend(link.poll()) or own)
    for request, (arrival,) in zip(requests, arrivals, strict=True):
        assert arrival.piece.fault is None
        case.assert_is_lerobots(arrival.piece.actions, request)


def test_diffusion_plays_what_lerobots_loop_would(cases):
    case = cases("diffusion")
    spec, request = case.policy.spec, random_request(case.policy.spec, 1)
    assert (spec.chunk_steps, spec.replan_steps, spec.history_ticks) == (15, 6, 1)
    (ours,) = Robots(case.policy, [request]).chunks([request])
    original = case.original
    try:
        original.step(request.history[0])
        original.policy.drop_queued_actions()
        torch.manual_seed(noise_seed(0, request))
        case.assert_same(ours[:6], np.stack([original.step(request.observation) for _ in range(6)]))
    finally:
        original.policy.reset()


def test_noise_follows_the_seed_the_episode_and_the_tick(cases):
    case = cases("smolvla")
    request = random_request(case.policy.spec, 1)
    requests = [request, replace(request, request_id=9), replace(request, episode=2), replace(request, tick=1)]
    first, again, *others = Robots(case.policy, requests).chunks(requests)
    others += Robots(load_policy(str(case.folder), {"seed": 1}), [request]).chunks([request])
    case.assert_same(first, again)
    assert min(case.distance(first, other) for other in others) > 0.1


def test_robots_with_cameras_of_different_sizes_ask_together(cases):
    case = cases("pi0")
    sizes = [(40, 56), (64, 24), (40, 56)]
    requests = [random_request(case.policy.spec, seed, size=size) for seed, size in enumerate(sizes)]
    with batch_sizes(case.policy) as seen:
        chunks = Robots(case.policy, requests).chunks(requests)
    assert seen == [3]
    for request, chunk in zip(requests, chunks, strict=True):
        case.assert_is_lerobots(chunk, request)


def test_relative_actions_start_from_each_robots_own_pose(cases):
    case = cases("pi0")
    near, far = (random_request(case.policy.spec, seed) for seed in (1, 2))
    far = replace(far, observation=replace(far.observation, state=far.observation.state + 100))
    robots = Robots(case.policy, [near, far])
    for requests in ([near, None], [None, far], [near, None], [near, far]):
        for request, chunk in zip(requests, robots.chunks(requests), strict=True):
            if request is not None:
                case.assert_is_lerobots(chunk, request)
                assert (chunk[:, :2].mean() > 50) == (request is far)


@pytest.mark.parametrize("name", FLOWS)
def test_real_time_chunking_gives_each_robot_of_a_batch_its_own_delay(cases, name):
    case, spec = cases(name), cases(name).policy.spec
    turns = [(1, 2), (4, 5), (1, 11), (3, 0)]  # the tick of each robot's second request, and its delay
    first = [random_request(spec, seed) for seed in range(len(turns))]
    robots = Robots(case.policy, first)
    plans = [chunk[tick:] for chunk, (tick, _) in zip(robots.chunks(first), turns, strict=True)]
    second = [random_request(spec, seed, tick, plans[seed][:delay]) for seed, (tick, delay) in enumerate(turns)]
    second = [replace(own, observation=replace(own.observation, state=own.observation.state + 1)) for own in second]
    with batch_sizes(case.policy) as sizes:
        chunks = robots.chunks(second)
    assert sizes == [4]
    with guided(case.original) as original:
        for request, plan, chunk in zip(second[:3], plans, chunks, strict=False):
            case.assert_same(chunk, lerobots_rtc(original, request, plan))
    case.assert_is_lerobots(chunks[3], second[3])  # no delay, so nothing to continue

    unguided = case.original.chunk(second[0], noise_seed(0, second[0]))
    assert np.abs(chunks[0][0] - plans[0][2]).sum() < np.abs(unguided[2] - plans[0][2]).sum() / 2


@pytest.mark.parametrize("change", ["held", "task", "episode"])
def test_real_time_chunking_does_not_continue_a_plan_that_the_robot_has_left(cases, change):
    case, spec = cases("smolvla"), cases("smolvla").policy.spec
    robots = Robots(case.policy, [first := random_request(spec, 1)])
    (plan,) = robots.chunks([first])
    prefix = plan[2:5] + 5 * (change == "held")
    request = random_request(spec, 2 if change == "episode" else 1, 2, prefix, TASKS[change == "task"])
    with guided(case.original) as original:
        case.assert_same(robots.chunks([request])[0], lerobots_rtc(original, request, prefix))


def test_real_time_chunking_takes_its_settings_from_the_checkpoint_and_the_options(tmp_path):
    settings = {"prefix_attention_schedule": RTCAttentionSchedule.EXP, "max_guidance_weight": 3.0}
    folder = tiny.save_smolvla(tmp_path / "own", rtc_config=RTCConfig(enabled=False, **settings))
    case = Case(
        folder, load_policy(str(folder), {"rtc_horizon": 7, "denoising_steps": 6}), Original(folder, num_steps=6)
    )
    first = random_request(case.policy.spec, 1)
    robots = Robots(case.policy, [first])
    (plan,) = robots.chunks([first])
    request = random_request(case.policy.spec, 1, 2, plan[2:4])
    (free,) = Robots(load_policy(str(folder), {"rtc": False, "denoising_steps": 6}), [first]).chunks([request])
    case.assert_same(free, case.original.chunk(request, noise_seed(0, request))[2:])
    with guided(case.original, execution_horizon=7, **settings) as original:
        case.assert_same(robots.chunks([request])[0], lerobots_rtc(original, request, plan[2:]))


def test_pi05_trained_with_prefixes_is_given_them_up_to_the_delay_that_it_has_learnt(tmp_path):
    folder = tiny.save_pi(tmp_path / "own", "pi05", rtc_training_max_delay=3)
    with tiny.small_gemma():
        case = Case(folder, load_policy(str(folder)), Original(folder))
    modes = {0: "trained", 1: "trained", 3: "trained", 4: "guided"}  # by delay
    requests = [random_request(case.policy.spec, delay, 0, np.full((delay, 3), 2.0 + delay)) for delay in modes]
    with batch_sizes(case.policy) as sizes:
        chunks = Robots(case.policy, requests).chunks(requests)
    assert sizes == [4]
    for request, chunk, mode in zip(requests, chunks, modes.values(), strict=True):
        with guided(case.original, mode=mode) as original:
            case.assert_same(chunk, lerobots_rtc(original, request, request.prefix))


def test_temporal_ensembling_is_lerobots_for_each_robot(tmp_path):
    folder = SAVERS["blind act"](tmp_path, temporal_ensemble_coeff=0.3, n_action_steps=1, chunk_size=5)
    case = Case(folder, load_policy(str(folder)), None)
    spec, originals = case.policy.spec, [Original(folder), Original(folder)]
    robots = Robots(case.policy, [random_request(spec, 0)] * 2)
    for tick in range(12):
        episodes = [0, tick // 7]  # the second robot starts again
        requests = [replace(random_request(spec, 2 * tick + robot, tick), episode=episodes[robot]) for robot in (0, 1)]
        if tick == 7:
            originals[1].policy.reset()
        for original, request, chunk in zip(originals, requests, robots.chunks(requests), strict=True):
            case.assert_same(chunk[0], original.step(request.observation))


def test_temporal_ensembling_is_optional_and_aligned_by_tick(cases):
    case = cases("blind act")
    policy = load_policy(str(case.folder), {"temporal_ensemble": 0.5})
    assert (case.policy.spec.replan_steps, policy.spec.replan_steps) == (6, 1)
    requests = [replace(random_request(policy.spec, tick, tick), episode=0) for tick in (0, 3, 15)]
    early, late, last = map(case.original.chunk, requests)
    robots = Robots(policy, requests[:1])
    chunks = [robots.chunks([request])[0] for request in requests]
    case.assert_same(chunks[1][:9], (early[3:] + np.exp(-0.5) * late[:9]) / (1 + np.exp(-0.5)))
    case.assert_same(chunks[1][9:], late[9:])
    case.assert_same(chunks[2], last)


def test_one_robots_nan_spoils_neither_its_neighbour_nor_its_own_next_chunk(cases):
    case = cases("blind act")
    policy = load_policy(str(case.folder), {"temporal_ensemble": True})
    first, second = (replace(random_request(policy.spec, tick, tick), episode=0) for tick in (0, 1))
    huge = replace(first, observation=replace(first.observation, state=np.full(5, 3e38)))
    robots = Robots(policy, [first, first])
    assert [piece.fault is None for piece in robots.ask([first, huge])] == [True, False]
    kept, fresh = robots.chunks([second, second])
    case.assert_is_lerobots(fresh, second)
    both = case.original.chunk(first)[1] + np.exp(-0.01) * fresh[0]
    case.assert_same(kept[0], both / (1 + np.exp(-0.01)))


def test_pi05_with_memory_sees_the_frames_that_lerobots_loop_keeps(cases):
    case = cases("pi05 with memory")
    spec = case.policy.spec
    assert spec.history_ticks == 4
    seen = [random_request(spec, seed).observation for seed in range(6)]
    history = [tuple(seen[max(tick - age, 0)] for age in (4, 3, 2, 1)) for tick in range(6)]
    requests = [
        replace(random_request(spec, 0, tick), observation=seen[tick], history=history[tick]) for tick in range(6)
    ]
    for request, chunk in zip(requests, Robots(case.policy, requests).chunks(requests), strict=True):
        case.assert_is_lerobots(chunk, replace(request, history=()))  # LeRobot's policy keeps its own


@pytest.mark.parametrize(("name", "steps"), [("vqbet", (5, 5)), ("tdmpc", (2, 2)), ("multi_task_dit", (7, 4))])
def test_other_types_play_what_lerobots_loop_would_for_each_robot(cases, name, steps):
    case = cases(name)
    spec, original = case.policy.spec, case.original
    assert (spec.chunk_steps, spec.replan_steps) == steps
    rounds = [
        [replace(random_request(spec, 10 * robot + tick, tick, task=TASKS[robot]), episode=0) for robot in (0, 1)]
        for tick in (0, 7)
    ]
    robots = Robots(case.policy, rounds[0])
    chunks = [robots.chunks(requests) for requests in rounds]
    for robot in (0, 1):
        original.policy.reset()
        for requests, ours in zip(rounds, chunks, strict=True):  # TD-MPC starts each plan from its last
            request = requests[robot]
            for observation in request.history:
                original.step(observation)
            original.policy.drop_queued_actions()
            torch.manual_seed(noise_seed(0, request))
            theirs = np.stack([original.step(request.observation) for _ in range(spec.replan_steps)])
            case.assert_same(ours[robot][: spec.replan_steps], theirs)
    own = case.policy.new_memory()[0]
    assert all(a is b for a, b in zip(own.parameters(), case.policy.network.parameters(), strict=True))


def test_an_unknown_processor_step_keeps_its_state_for_each_robot(tmp_path):
    class Counting(ProcessorStep):
        calls = 0

        def __call__(self, transition):
            self.calls += 1
            return transition | {"action": transition["action"] + self.calls}

        def transform_features(self, features):
            return features

    folder = SAVERS["blind act"](tmp_path)
    case = Case(folder, None, Original(folder))
    tiny.edit_json(folder / "policy_postprocessor.json", lambda own: own["steps"].append({"registry_name": "counting"}))
    with patch.dict(ProcessorStepRegistry._registry, counting=Counting):
        policy = load_policy(str(folder))
    request = random_request(policy.spec, 1)
    robots, plain = Robots(policy, [request, request]), case.original.chunk(request)
    robots.chunks([request, None])
    for count, chunk in zip((2, 1), robots.chunks([request, request]), strict=True):
        case.assert_same(chunk, plain + count)


@pytest.mark.parametrize("name", ["blind act", "pi05 with memory"])
def test_on_lerobots_network_bfloat16_is_its_own_mix_of_precisions(cases, name):
    case = cases(name)
    with tiny.small_gemma():
        policy = load_policy(str(case.folder), dtype=torch.bfloat16)
    halved = any(parameter.dtype == torch.bfloat16 for parameter in policy.network.parameters())
    assert halved == (name != "blind act")
    request = random_request(policy.spec, 1, tick=9)
    (chunk,) = Robots(policy, [request]).chunks([request])
    assert case.distance(chunk, Robots(case.policy, [request]).chunks([request])[0]) < (0.2 if halved else 1e-4)


@pytest.mark.parametrize("name", ["act", "diffusion", "smolvla"])
def test_the_benchmarks_direct_call_is_lerobots(cases, name):
    case = cases(name)
    call = family.direct_call(case.folder, "cpu", torch.float32)
    request = random_request(case.policy.spec, 1)
    torch.manual_seed(noise_seed(0, request))
    case.assert_is_lerobots(call([request])[0], request)
    torch.manual_seed(noise_seed(0, request))
    together = call([request, random_request(case.policy.spec, 2)])
    assert len(together) == 2
    if name != "diffusion":  # There the second robot's noise moves the first's later draws.
        case.assert_is_lerobots(together[0], request)


def test_the_benchmark_times_one_robot_and_several(cases):
    result = calls.measure(
        policy=str(cases("blind act").folder), robots=3, device="cpu", rounds=2, on_progress=lambda *_: None
    )
    assert [row["robots"] for row in result["calls"]] == [1, 3]
    assert all(row["ratio_p25"] <= row["ratio"] <= row["ratio_p75"] for row in result["calls"])
