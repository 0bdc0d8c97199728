"""LeRobot's environment configs, and that the plain ids show a policy what LeRobot would."""

import gc
import json
from dataclasses import dataclass

import numpy as np
import pytest
from toy_envs import at_rest, make, needs, run, spec
from vla_envs.gym.packages import choose_gl, free_renderers

from vla_runtime import InputError
from vla_runtime.config import EngineOptions
from vla_runtime.contracts import Observation
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.rollout.simulators import prepare_simulator

envs = pytest.importorskip("lerobot.envs")
processor = pytest.importorskip("lerobot.processor")
pytest.importorskip("gym_pusht")

PUSHT = spec(state=2, cameras={"image": (96, 96)})


@pytest.mark.parametrize(
    ("env", "kind", "task", "policy"),
    [
        ("gym_pusht/PushT-v0", "pusht", "PushT-v0", PUSHT),
        pytest.param(
            "gym_aloha/AlohaInsertion-v0",
            "aloha",
            "AlohaInsertion-v0",
            spec(actions=14, state=14, cameras={"top": (480, 640)}),
            marks=needs("gym_aloha"),
        ),
        pytest.param(
            "Meta-World/push-v3",
            "metaworld",
            "metaworld-push-v3",
            spec(actions=4, state=4, cameras={"image": (480, 480)}),
            marks=[needs("metaworld"), pytest.mark.metaworld],
        ),
    ],
)
def test_the_id_and_the_config_give_what_lerobots_own_environment_gives(env, kind, task, policy):
    choose_gl()
    theirs = envs.make_task_env(envs.make_env_config(kind, task=task))
    start, info = theirs.reset(seed=7)
    actions = np.random.default_rng(0).uniform(0.2, 1, (3, len(policy.action_names))) * (300 if kind == "pusht" else 1)
    steps = [theirs.step(action[None]) for action in actions]
    limit, rate_hz = theirs.descriptor.max_episode_steps, theirs.descriptor.fps
    theirs.close()
    free_renderers()
    for name, options in ((env, {}), (f"lerobot/{kind}", {"task": task})):
        ours = make(name, policy, **options)
        ours.reset(7)
        seen = [ours.observe()]
        for action in actions:
            ours.send_action(action)
            seen.append(ours.observe())
        ours.close()
        assert (seen[0].task, ours.spec.rate_hz) == (info["task"][0], rate_hz)
        assert name != env or ours._env.get_wrapper_attr("_max_episode_steps") == limit
        assert ours.rewards == pytest.approx([step[1][0] for step in steps])
        for one, true in zip(seen, [start, *(step[0] for step in steps)], strict=True):
            (picture,) = (value[0] for key, value in true.items() if "image" in key)
            assert np.array_equal(one.state, true["observation.state"][0])
            assert np.allclose(*one.images.values(), picture, rtol=0, atol=1)  # OpenGL does not repeat its last bit


def test_a_checkpoint_plays_pusht_by_id_alone_as_it_does_in_lerobot(tmp_path):
    import torch
    from tiny_lerobot import Original, save_act

    pixels = {"mean": torch.full((2,), 256.0), "std": torch.full((2,), 40.0)}
    statistics = {"action": pixels, "observation.state": pixels}
    save_act(tmp_path, cameras={"image": (96, 96)}, state=2, action=2, statistics=statistics)
    engine = PolicyRunner.load(EngineOptions(policy=str(tmp_path)))
    simulator = make("gym_pusht/PushT-v0", engine.spec, max_episode_steps=20)
    (episode,) = run(simulator, engine, [5], execution="sync")
    original, theirs, actions = Original(tmp_path), envs.make_task_env(envs.make_env_config("pusht")), []
    seen, _ = theirs.reset(seed=5)
    for _ in range(20):
        shown = Observation(images={"image": seen["observation.image"][0]}, state=seen["observation.state"][0])
        actions.append(original.step(shown))
        seen, *_ = theirs.step(actions[-1][None])
    assert np.abs([tick.command for tick in episode.trace.ticks] - np.array(actions)).max() < 0.01
    assert np.ptp(actions, axis=0).min() > 0.1


def test_a_config_takes_options_and_the_users_task():
    simulator = make("pusht", spec(state=2, scene=16), episode_length=2)
    simulator.reset(0, "nudge it")
    assert (simulator.observe().task, at_rest(simulator).tolist()) == ("nudge it", list(simulator.observe().state[:2]))
    for expected in (None, "timeout", "timeout"):
        simulator.send_action(at_rest(simulator))
        assert simulator.outcome() == expected


class Mirror(processor.ObservationProcessorStep):
    def observation(self, observation):
        return {"observation.images.flipped": observation["observation.image"].flip(-1)} | {
            "observation.state": observation["observation.state"] / 512
        }

    def transform_features(self, features):
        return features


class FirstTwoScaled(processor.ActionProcessorStep):
    def action(self, action):
        return action[:, :2] * 512

    def transform_features(self, features):
        return features


@envs.EnvConfig.register_subclass("processed_pusht")
@dataclass
class ProcessedPushT(envs.PushtEnvConfig):
    package_name = "gym_pusht"

    def get_env_processors(self):
        return tuple(processor.PolicyProcessorPipeline(steps=[step]) for step in (Mirror(), FirstTwoScaled()))


def test_a_configs_processors_run_on_both_sides():
    plain = make("lerobot/pusht", PUSHT)
    processed = make("lerobot/processed_pusht", spec(actions=3, state=2, cameras={"flipped": (96, 96)}))
    plain.send_action(np.array([128.0, 256]))
    processed.send_action(np.array([0.25, 0.5, 9]))
    assert np.array_equal(processed.observe().state * 512, plain.observe().state)
    assert np.array_equal(processed.observe().images["flipped"], plain.observe().images["image"][:, ::-1])


def test_a_training_runs_config_names_the_environment(tmp_path, caplog):
    import draccus

    saved = draccus.encode(envs.PushtEnvConfig(episode_length=1, fps=5), envs.EnvConfig) | {"of_another_release": 1}
    (file := tmp_path / "train_config.json").write_text(json.dumps({"env": saved}), "utf-8-sig")
    simulator = make(str(file), PUSHT, fps=10)
    simulator.send_action(at_rest(simulator))
    assert (simulator.outcome(), simulator.spec.rate_hz) == ("timeout", 10)
    assert "Not taken from the file: of_another_release." in caplog.text


def test_a_file_cannot_allow_code_to_run(tmp_path, monkeypatch):
    configs = []
    monkeypatch.setattr(envs, "make_env", lambda config: configs.append(config) or {})
    saved = {"type": "envhub", "hub_path": "someone/world", "trust_remote_code": True}
    (file := tmp_path / "env.json").write_text(json.dumps(saved))
    with pytest.raises(InputError):
        make(str(file), PUSHT)
    assert [(config.hub_path, config.trust_remote_code) for config in configs] == [("someone/world", False)]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("lerobot/nope", {}, "no environment 'nope'. Choose aloha"),
        ("lerobot/pusht", {"episode_lenght": 5}, "Did you mean 'episode_length'"),
        ("lerobot/pusht", {"episode_length": "long"}, "do not fit lerobot/pusht"),
        ("lerobot/gym_manipulator", {}, "real-robot environment"),
    ],
)
def test_a_wrong_config_is_refused_at_once(env, options, message):
    with pytest.raises(InputError, match=message):
        prepare_simulator(env, options, {})


@needs("metaworld")
@pytest.mark.metaworld
def test_pictures_outlast_the_task_before():
    policy = spec(actions=4, state=4, cameras={"image": (480, 480)})
    simulator = make("lerobot/metaworld", policy, task="metaworld-push-v3,metaworld-reach-v3")
    simulator.reset(1)
    before = simulator.observe()
    gc.collect()
    simulator.send_action(at_rest(simulator))
    assert before.task == "Reach a goal position"
    assert simulator.observe().images["image"].mean() == pytest.approx(before.images["image"].mean(), abs=1)
    assert before.images["image"].mean() > 50
    simulator.close()


@needs("libero")
def test_libero_takes_turns_at_its_tasks_and_a_seed_repeats():
    policy = spec(actions=7, state=8, cameras={"image": (64, 64), "image2": (64, 64)})
    simulator, seen = make("lerobot/libero", policy, task="libero_spatial", task_ids=[0, 1]), []
    for seed in (2, 1, 2, 0):
        simulator.reset(seed)
        seen.append(simulator.observe())
    assert seen[0].task == seen[3].task != seen[1].task
    assert np.array_equal(seen[0].images["image"], seen[2].images["image"])
    assert not np.array_equal(seen[0].images["image"], seen[3].images["image"])
    assert at_rest(simulator).tolist() == [0] * 6 + [-1]
    for _ in range(10):
        simulator.send_action(at_rest(simulator))
    assert np.abs(simulator.observe().state - seen[3].state).max() < 0.01
    simulator.close()
