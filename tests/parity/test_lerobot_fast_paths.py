"""Flow policies on our own transformer, Diffusion's steps in the engine, and LeRobot's networks as graphs."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from cuda_support import needs_interpreter

pytest.importorskip("lerobot")

import tiny_lerobot as tiny
import torch
from lerobot_cases import (
    RELATIVE,
    TASKS,
    TWO,
    Case,
    Robots,
    assert_continues_as_lerobot,
    assert_rounds_as_little_as_lerobot,
    mixed_requests,
)
from safetensors.torch import load_file, save_file
from taping import Taping
from tiny_lerobot import Original, random_request
from vla_policies.lerobot.flow import FlowPolicy

from vla_runtime import inspect_policy
from vla_runtime.backends import choose
from vla_runtime.bench.device_counts import CountingDevice
from vla_runtime.engine.loading import load_policy
from vla_runtime.errors import InputError

CPU = torch.device("cpu")
FLOWS = {
    "pi0": partial(tiny.save_pi, kind="pi0", cameras=TWO, **RELATIVE),
    "pi05": partial(tiny.save_pi, kind="pi05", cameras=TWO, empty_cameras=1, **RELATIVE),
    "pi05 with trained prefixes": partial(tiny.save_pi, kind="pi05", rtc_training_max_delay=3),
    "smolvla": partial(tiny.save_smolvla, cameras=TWO, empty_cameras=1),
    "smolvla, self-attention": partial(tiny.save_smolvla, attention_mode="self_attn", expert_width_multiplier=0.5),
    "smolvla, cross-attention": partial(tiny.save_smolvla, self_attn_every_n_layers=-1, prefix_length=90),
    "smolvla, a short expert": partial(tiny.save_smolvla, num_expert_layers=1, num_vlm_layers=0),
    "smolvla, other frames": partial(tiny.save_smolvla, resize_imgs_with_padding=(48, 48), chunk_size=6),
}
DIFFUSIONS = {
    "ddpm": {"num_inference_steps": None},
    "ddpm, few steps, 15 values": {"horizon": 10, "down_dims": (16,), "clip_sample": False, "beta_schedule": "linear"},
    "ddpm, predicting the sample": {"prediction_type": "sample", "clip_sample_range": 0.3},
    "ddim": {"noise_scheduler_type": "DDIM", "num_inference_steps": 6},
    "ddim, predicting the sample": {
        "noise_scheduler_type": "DDIM",
        "prediction_type": "sample",
        "clip_sample_range": 0.3,
    },
    "an encoder for each camera": {"cameras": TWO, "use_separate_rgb_encoder_per_camera": True, "n_obs_steps": 3},
}
SAVERS = FLOWS | {name: partial(tiny.save_diffusion, **changes) for name, changes in DIFFUSIONS.items()}
SAVERS["act"] = partial(tiny.save_act, cameras=TWO, scene=2)
SAVERS |= {"vqbet": tiny.save_vqbet, "tdmpc": tiny.save_tdmpc, "multi_task_dit": tiny.save_multi_task_dit}
BACKENDS = [
    "torch",
    pytest.param("cpu", marks=pytest.mark.skipif(not choose.cpu_lanes(CPU, torch.float32), reason="it needs AVX2")),
    pytest.param("cuda", marks=needs_interpreter),
]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    @cache
    def saved(name):
        folder = SAVERS[name](tmp_path_factory.mktemp("lerobot") / "checkpoint")
        with tiny.small_gemma():
            return folder, Original(folder)

    def case(name, options=None, **placement):
        folder, original = saved(name)
        with tiny.small_gemma():
            return Case(folder, load_policy(str(folder), options, **placement), original)

    return case


@pytest.fixture
def counter(monkeypatch):
    """Graphs of torch's own operations are recorded on a stand-in, and counted."""
    counter = CountingDevice(CPU, Taping())
    monkeypatch.setattr("vla_policies.lerobot.assembly.recording_device", lambda *_: counter)
    return counter


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", FLOWS)
def test_a_flow_policys_chunks_are_lerobots_alone_and_in_a_mixed_batch(cases, caplog, name, backend):
    case = cases(name, engine_backend=backend)
    requests = mixed_requests(case.policy.spec)
    robots = Robots(case.policy, requests)
    assert isinstance(case.policy, FlowPolicy)
    assert robots.engine.backend == backend
    assert "slower" not in caplog.text
    together = robots.chunks(requests)
    (alone,) = Robots(case.policy, requests[1:2]).chunks(requests[1:2])
    for request, chunk in zip([*requests, requests[1]], [*together, alone], strict=True):
        assert_continues_as_lerobot(case, request, chunk)


def test_more_robots_than_one_prefix_pass_holds(cases):
    case = cases("smolvla")
    requests = [random_request(case.policy.spec, seed, task="go " * seed) for seed in range(7)]
    for request, chunk in zip(requests, Robots(case.policy, requests).chunks(requests), strict=True):
        case.assert_is_lerobots(chunk, request)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "torch") for name in ("pi0", "pi05 with trained prefixes", "smolvla")),
        pytest.param("smolvla", "cuda", marks=needs_interpreter),
    ],
)
def test_windows_of_one_prefix_do_not_see_each_other(cases, name, backend):
    """At a tolerance that nothing meets, each pass keeps one step of its three."""
    case = cases(name, {"tolerance": 1e-9}, engine_backend=backend)
    requests = mixed_requests(case.policy.spec)[1:]
    for request, chunk in zip(requests, Robots(case.policy, requests, 2).chunks(requests), strict=True):
        assert_continues_as_lerobot(case, request, chunk)


@pytest.mark.parametrize("name", ["pi0", "pi05", "smolvla"])
def test_bfloat16_is_about_as_near_to_float32_as_lerobots(cases, name):
    assert_rounds_as_little_as_lerobot(cases(name, dtype=torch.bfloat16))


@needs_interpreter
def test_a_pi05_chunk_is_one_wait_for_any_number_of_robots(cases, monkeypatch):
    counter = CountingDevice(CPU)
    monkeypatch.setattr("vla_runtime.backends.cuda.backend.device_for", lambda _: counter)
    case = cases("pi05", engine_backend="cuda")
    requests = [random_request(case.policy.spec, seed) for seed in range(2)]
    robots = Robots(case.policy, requests)
    alone = counter.count(lambda: robots.chunks([requests[0], None]))
    # The vision tower, the prefix and the four steps are each a replay.
    assert (alone["waits"], alone["replays"], alone["recordings"]) == (1, 6, 0)
    together = counter.count(lambda: robots.chunks(requests))
    assert together | {"other_operations": 0} == alone | {"other_operations": 0}


@needs_interpreter
def test_a_kernel_that_disagrees_with_torch_is_caught_at_load(cases, monkeypatch, caplog):
    monkeypatch.setattr("vla_runtime.backends.cuda.ops.CudaOps.gate", lambda _, both: both.chunk(2, dim=1)[0])
    case = cases("pi05", engine_backend="cuda")
    assert "the cuda back end differs from torch's" in caplog.text
    robots = Robots(case.policy, [request := random_request(case.policy.spec, 1)])
    assert robots.engine.backend == "torch"
    case.assert_is_lerobots(robots.chunks([request])[0], request)


@pytest.mark.parametrize("name", ["pi0", "smolvla", "ddpm"])
@pytest.mark.parametrize("tolerance", [0.0, 0.003])
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_chunk_that_is_not_finite_fails_its_own_robot_alone(cases, name, tolerance):
    case = cases(name, {"tolerance": tolerance})
    good = random_request(case.policy.spec, 1)
    huge = replace(good, observation=replace(good.observation, state=np.array([1e39, -1e39, 0])))
    robots = Robots(case.policy, [good, good], 3)
    bad_piece, good_piece = robots.ask([huge, good])
    assert "NaN or infinity" in bad_piece.fault
    (alone,) = Robots(case.policy, [good], 3).chunks([good])
    case.assert_same(good_piece.actions, alone)
    case.assert_same(robots.chunks([good, None])[0], alone)


def rewrite_weights(folder, change):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(weights), folder / "model.safetensors")


def test_the_names_of_the_published_pi05_are_read(tmp_path):
    """They have no "model." in front, transformers 4 named the vision tower, and the tied embedding is the head."""
    folder = FLOWS["pi05"](tmp_path / "checkpoint")
    with tiny.small_gemma():
        original = Original(folder)

    def as_published(weights):
        table = next(name for name in weights if name.endswith("language_model.embed_tokens.weight"))
        weights["model.paligemma_with_expert.paligemma.lm_head.weight"] = weights.pop(table)
        return {
            name.removeprefix("model.").replace("vision_tower.", "vision_tower.vision_model."): tensor
            for name, tensor in weights.items()
        }

    rewrite_weights(folder, as_published)
    with tiny.small_gemma():
        case = Case(folder, load_policy(str(folder)), original)
    assert isinstance(case.policy, FlowPolicy)
    request = random_request(case.policy.spec, 1)
    case.assert_is_lerobots(Robots(case.policy, [request]).chunks([request])[0], request)


@pytest.mark.parametrize("name", ["pi0", "smolvla"])
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda weight: None, "is missing"),
        (lambda weight: weight[:-1], "has shape|size mismatch"),
        (lambda weight: weight.index_fill(0, torch.tensor(1), torch.nan), "holds NaN"),
    ],
)
def test_damaged_weights_of_a_flow_policy_are_refused(tmp_path, name, change, complaint):
    folder = FLOWS[name](tmp_path / "checkpoint")

    def damage(weights):
        key = next(key for key in weights if "expert." in key and key.endswith("layers.0.mlp.up_proj.weight"))
        damaged = change(weights.pop(key))
        return weights if damaged is None else weights | {key: damaged}

    rewrite_weights(folder, damage)
    with tiny.small_gemma(), pytest.raises(InputError, match=complaint):
        load_policy(str(folder))


def without_the_last_vision_layer(weights):
    return {name: tensor for name, tensor in weights.items() if "encoder.layers.1." not in name}


def shortened(*endings):
    return lambda weights: {name: t[:-8].clone() if name.endswith(endings) else t for name, t in weights.items()}


@pytest.mark.parametrize("name", ["pi05", "smolvla"])
@pytest.mark.parametrize(
    "damage",
    [
        without_the_last_vision_layer,
        shortened("embed_tokens.weight", "lm_head.weight"),
        shortened("language_model.layers.1.mlp.up_proj.weight", "text_model.layers.1.mlp.up_proj.weight"),
    ],
)
def test_no_size_is_taken_from_the_weights(tmp_path, name, damage):
    folder = FLOWS[name](tmp_path / "checkpoint")
    rewrite_weights(folder, damage)
    with tiny.small_gemma(), pytest.raises(InputError, match=r"is missing|has shape|size mismatch"):
        load_policy(str(folder))


def test_a_pi05_keeps_its_fast_path_with_the_leftovers_that_lerobot_skips(tmp_path):
    folder = FLOWS["pi05"](tmp_path / "checkpoint")
    norm = "paligemma_with_expert.gemma_expert.model.layers.0.input_layernorm.weight"
    rewrite_weights(folder, lambda weights: weights | {"state_proj.weight": torch.ones(32, 8), norm: torch.ones(32)})
    with tiny.small_gemma():
        assert isinstance(load_policy(str(folder)), FlowPolicy)


def test_inputs_that_a_processor_casts_run_on_lerobots_network(tmp_path, caplog):
    folder = FLOWS["pi05"](tmp_path / "checkpoint")

    def cast(pipeline):
        step = next(step for step in pipeline["steps"] if step["registry_name"] == "device_processor")
        step["config"]["float_dtype"] = "bfloat16"

    tiny.edit_json(folder / "policy_preprocessor.json", cast)
    with tiny.small_gemma():
        policy = load_policy(str(folder))
    assert "float_dtype" in caplog.text
    request = random_request(policy.spec, 1)
    assert np.isfinite(Robots(policy, [request]).chunks([request])).all()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"add_image_special_tokens": True}, "add_image_special_tokens"),
        ({"resize_imgs_with_padding": (16, 64)}, "not resized to a square"),
        ({"normalization_mapping": dict.fromkeys(("VISUAL", "STATE", "ACTION"), "MEAN_STD")}, "normalised images"),
    ],
)
def test_a_setting_that_is_not_covered_runs_on_lerobots_network_and_says_so(tmp_path, caplog, changes, named):
    folder = tiny.save_smolvla(tmp_path / "checkpoint", **changes)
    case = Case(folder, load_policy(str(folder)), Original(folder))
    assert named in caplog.text
    assert named in inspect_policy(str(folder))["facts"]["runs on"]
    request = random_request(case.policy.spec, 1)
    case.assert_is_lerobots(Robots(case.policy, [request]).chunks([request])[0], request)


@pytest.mark.parametrize("name", DIFFUSIONS)
def test_diffusions_steps_are_diffusers(cases, name):
    case = cases(name)
    requests = [random_request(case.policy.spec, seed) for seed in range(2)]
    pieces = Robots(case.policy, requests).ask(requests)
    for request, piece in zip(requests, pieces, strict=True):
        case.assert_is_lerobots(piece.actions, request)
        assert piece.passes == case.original.policy.diffusion.num_inference_steps


@pytest.mark.parametrize(("name", "replays"), [("act", 2), ("ddpm", 22)])
def test_lerobots_network_is_replayed_as_a_graph(cases, counter, caplog, name, replays):
    case = cases(name)
    assert "slower" not in caplog.text
    requests = [random_request(case.policy.spec, seed) for seed in range(11)]
    robots = Robots(case.policy, requests)
    counter.counts.clear()
    for request, chunk in zip(requests, robots.chunks(requests), strict=True):
        case.assert_is_lerobots(chunk, request)
    assert counter.counts["replays"] == replays  # Eleven robots go as eight and three.


@pytest.mark.parametrize(
    ("placement", "fitting", "replays", "said"),
    [({"engine_max_batch": 2}, 8, 3, ""), ({}, 2, 3, "takes 2 robots at a time"), ({}, 0, 0, "without a graph")],
)
def test_graphs_are_recorded_only_for_the_robots_that_are_wanted_and_fit(
    cases, counter, caplog, monkeypatch, placement, fitting, replays, said
):
    record = counter.record

    def record_while_it_fits(work):
        if 2 ** counter.counts["recordings"] > fitting:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return record(work)

    monkeypatch.setattr(counter, "record", record_while_it_fits)
    case = cases("act", **placement)
    assert said in caplog.text
    requests = [random_request(case.policy.spec, seed) for seed in range(5)]
    robots = Robots(case.policy, requests)
    assert counter.counts["recordings"] <= 2
    counter.counts.clear()
    for request, chunk in zip(requests, robots.chunks(requests), strict=True):
        case.assert_is_lerobots(chunk, request)
    assert counter.counts["replays"] == replays


@needs_interpreter
def test_a_flow_policys_cache_is_for_max_batch_robots(cases):
    case = cases("smolvla", engine_backend="cuda", engine_max_batch=1)
    assert case.policy._network._cache.slots < 1000
    requests = mixed_requests(case.policy.spec)[:2]
    for request, chunk in zip(requests, Robots(case.policy, requests).chunks(requests), strict=True):
        assert_continues_as_lerobot(case, request, chunk)


def test_a_flow_policy_on_lerobots_network_is_replayed_with_each_robots_delay(tmp_path, counter, caplog):
    normalised = {"normalization_mapping": dict.fromkeys(("VISUAL", "STATE", "ACTION"), "MEAN_STD")}
    folder = tiny.save_pi(tmp_path / "checkpoint", "pi0", **normalised)
    with tiny.small_gemma():
        case = Case(folder, load_policy(str(folder)), Original(folder))
    assert "without a graph" not in caplog.text
    requests = [random_request(case.policy.spec, n, 3, np.full((n, 3), 2.0), TASKS[n], (32, 48)) for n in range(3)]
    counter.counts.clear()
    for request, chunk in zip(requests, Robots(case.policy, requests).chunks(requests), strict=True):
        assert_continues_as_lerobot(case, request, chunk)
    assert counter.counts["replays"] == 1
    other_size = random_request(case.policy.spec, 1)
    case.assert_is_lerobots(Robots(case.policy, [other_size]).chunks([other_size])[0], other_size)
    assert "without a graph for frames of another size" in caplog.text


def test_a_network_whose_graph_differs_runs_plainly_and_says_so(cases, counter, caplog, monkeypatch):
    """What it makes on the host depends on its input, so freezing that is wrong."""
    from lerobot.policies.act.modeling_act import ACT

    honest = ACT.forward

    def forward(self, batch):
        state = batch["observation.state"]
        return honest(self, batch | {"observation.state": 50 * torch.tensor(state.numpy())})

    monkeypatch.setattr(ACT, "forward", forward)
    case = cases("act")
    assert "LeRobot's network runs without a graph" in caplog.text
    request = random_request(case.policy.spec, 1)
    case.assert_is_lerobots(Robots(case.policy, [request]).chunks([request])[0], request)


def in_turns(policy):
    """Two robots' chunks, at two ticks."""
    rounds = [
        [
            replace(random_request(policy.spec, 10 * robot + tick, tick, task=TASKS[robot]), episode=0)
            for robot in (0, 1)
        ]
        for tick in (0, 7)
    ]
    robots = Robots(policy, rounds[0])
    return np.array([robots.chunks(requests) for requests in rounds])


@pytest.mark.parametrize("name", ["vqbet", "tdmpc", "multi_task_dit"])
def test_the_modules_of_another_type_are_replayed_as_graphs(cases, counter, caplog, monkeypatch, name):
    case = cases(name)
    assert "slower" not in caplog.text
    counter.counts.clear()
    replayed = in_turns(case.policy)
    assert counter.counts["replays"] >= 4
    monkeypatch.setattr("vla_policies.lerobot.assembly.recording_device", lambda *_: None)
    case.assert_same(replayed, in_turns(cases(name).policy))


class Hidden:
    calls = 0


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_module_that_keeps_state_is_not_replayed(cases, counter, caplog, monkeypatch, is_hidden):
    """The state has no effect at first, so the module's own graph passes its check."""
    from lerobot.policies.vqbet.modeling_vqbet import VQBeTRgbEncoder

    honest = VQBeTRgbEncoder.forward
    reset = VQBeTRgbEncoder.__init__

    def init(self, config):
        reset(self, config)
        self.calls = 0
        self.hidden = Hidden()

    def forward(self, images):
        owner = self.hidden if is_hidden else self
        owner.calls += 1
        return honest(self, images) * (50 if owner.calls == 2 else 1)

    monkeypatch.setattr(VQBeTRgbEncoder, "__init__", init)
    monkeypatch.setattr(VQBeTRgbEncoder, "forward", forward)
    case = cases("vqbet")
    assert case.policy.is_recorded != is_hidden
    assert ("its graphs differ from the plain call" in caplog.text) == is_hidden
    ours = in_turns(case.policy)
    monkeypatch.setattr("vla_policies.lerobot.assembly.recording_device", lambda *_: None)
    case.assert_same(ours, in_turns(cases("vqbet").policy))


def test_a_module_that_remembers_its_first_task_is_not_replayed(cases, counter, caplog, monkeypatch):
    from lerobot.policies.multi_task_dit.modeling_multi_task_dit import CLIPTextEncoder

    honest = CLIPTextEncoder.forward

    def forward(self, *arguments):
        if not hasattr(self, "first"):
            self.first = honest(self, *arguments)
        return self.first.clone()

    monkeypatch.setattr(CLIPTextEncoder, "forward", forward)
    assert not cases("multi_task_dit").policy.is_recorded
    assert "its graphs differ from the plain call" in caplog.text


@pytest.mark.parametrize(("name", "value", "complaint"), [("act", 0.003, "is for"), ("ddim", -1, "from 0 to 0.1")])
def test_a_tolerance_that_does_not_apply_is_refused(cases, name, value, complaint):
    with pytest.raises(InputError, match=complaint):
        cases(name, {"tolerance": value})


def test_a_prompt_may_be_as_long_as_the_saved_tokenizer_step_allows(tmp_path):
    folder = FLOWS["smolvla"](tmp_path / "checkpoint")
    tiny.edit_json(folder / "config.json", {"tokenizer_max_length": 4})
    case = Case(folder, load_policy(str(folder)), Original(folder))
    request = random_request(case.policy.spec, 1, task="wipe the table " * 9)
    case.assert_is_lerobots(Robots(case.policy, [request]).chunks([request])[0], request)
