"""The shipped flow policy, through the engine."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from cuda_flow_checks import FlowChecks, requests_for
from cuda_support import needs_interpreter
from safetensors.torch import load_file
from vla_envs.conveyor.simulator import Conveyor
from vla_policies.denoising import noise_seed
from vla_policies.reference_flow import train
from vla_policies.reference_flow.family import SHIPPED_CHECKPOINT, load
from vla_policies.reference_flow.network import FlowTransformer

from vla_runtime import InputError, inspect_policy, run_rollout
from vla_runtime.contracts import ChunkRequest
from vla_runtime.engine.loading import load_policy


@pytest.fixture(scope="module")
def policy():
    return load()


@needs_interpreter
class TestInterpreted(FlowChecks):
    @pytest.fixture
    def device(self):
        return torch.device("cpu")


@torch.no_grad()
def test_the_engine_runs_the_network_that_was_trained(policy):
    config = policy.config
    network = FlowTransformer(config)
    network.load_state_dict(load_file(SHIPPED_CHECKPOINT / "model.safetensors"))
    requests = requests_for(policy, 4)
    for request, ours in zip(requests, policy.predict_batch(requests, [None] * 4), strict=True):
        state = request.observation.state
        delay = len(request.prefix)
        words = torch.tensor([config.word_ids(request.observation.task)])
        images = [torch.from_numpy(image)[None] for image in request.observation.images.values()]
        sensed = network.sensing(network.sensing.locator(images, words), torch.tensor(state[None]).float())
        point = torch.from_numpy(np.random.default_rng(noise_seed(0, request)).standard_normal((1, 16, 5), np.float32))
        for step in range(10):
            point[0, :delay] = torch.from_numpy(config.normalised(request.prefix, state))
            point -= 0.1 * network(sensed, words, point, torch.tensor([1 - step / 10]), torch.arange(16)[None] < delay)
        assert ours[delay:] == pytest.approx(config.actions(point[0].numpy(), state)[delay:], abs=1e-4)


@pytest.mark.parametrize("tolerance", [0, 0.03])
def test_it_does_its_task_at_200_ms_of_delay(tmp_path, tolerance):
    options = {"policy": "reference-flow", "policy_options": {"tolerance": tolerance}, "speculation": 3}
    report = run_rollout(**options, episodes=4, latency_ms=200, clock="virtual", pictures=False, out=tmp_path)
    assert report["success_rate"] >= 0.75
    assert report["tokens_per_pass"] is None
    assert report["passes_per_chunk"] < 7 if tolerance else report["passes_per_chunk"] == 10


def test_its_chunk_depends_on_the_image_and_on_the_words(policy):
    world = Conveyor()
    world.reset(1, "put the red block in the left bin")
    seen = world.observe()
    mirrored = {name: image[:, ::-1] for name, image in seen.images.items()}
    observations = [seen, replace(seen, images=mirrored), replace(seen, task="put the blue block in the left bin")]
    requests = [
        ChunkRequest(request_id=0, episode=0, tick=0, observation=own, prefix=np.empty((0, 5))) for own in observations
    ]
    first, *others = policy.predict_batch(requests, [None] * 3)
    assert min(np.abs(first - other)[:, :4].max() for other in others) > 0.05


def test_it_is_small_and_can_be_inspected():
    assert sum(file.stat().st_size for file in SHIPPED_CHECKPOINT.iterdir()) < 10e6
    described = inspect_policy("reference-flow")
    assert (described["kind"], described["problems"]) == ("reference-flow", ())


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"format_version": 2}, "this release reads 1"),
        ({"hidden": 64}, "do not fit"),
        ({"layers": 2}, "no place for"),
        ({"action_scale": [0] * 5}, "action_scale"),
        ({"denoising_steps": 0}, "denoising_steps"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, change, complaint):
    manifest = shutil.copytree(SHIPPED_CHECKPOINT, tmp_path / "copy") / "vla_policy.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(InputError, match=complaint):
        load_policy(str(manifest.parent))


def test_its_recipe_writes_a_checkpoint_that_loads(tmp_path):
    train.train(tmp_path, lambda *_: None, episodes=2, steps=2)
    trained = load_policy(str(tmp_path))
    assert np.isfinite(trained.predict_batch(requests_for(trained, 1), [None])).all()
