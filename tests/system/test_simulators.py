"""Gymnasium environments as simulators. Those whose package is missing are skipped."""

import hashlib
import json
import shlex
import subprocess
import sys

import gymnasium
import numpy as np
import PIL.Image
import pytest
from gymnasium import spaces
from toy_envs import Circling, Homing, Puck, at_rest, make, needs, run, spec
from vla_envs.gym.making import prepare
from vla_envs.gym.observations import as_rgb

from vla_runtime import InputError
from vla_runtime.common.compatibility import check_robot
from vla_runtime.contracts import Observation
from vla_runtime.control.safety import Limits
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.rollout.report import headlines, summarise
from vla_runtime.rollout.run import run_rollout
from vla_runtime.rollout.simulators import prepare_simulator

PUCK, PUSHT, BOTH = "toy_envs:toy/Puck-v0", "gym_pusht/PushT-v0", {"state": "at+goal"}


@pytest.mark.parametrize("env", [PUCK, "toy/Puck-v0", "toy/Puck", "toy_envs:Puck"])
def test_an_id_or_a_factory_solves_episodes_under_delay(env):
    episodes = run(make(env, Homing.spec, BOTH, judge="success"), PolicyRunner(Homing()), range(3), delay_ticks=3)
    assert [episode.outcome for episode in episodes] == ["success"] * 3
    assert all(len(episode.rewards) == len(episode.trace.ticks) for episode in episodes)
    assert episodes[0].rewards[0] == episodes[0].rewards[2] < 0  # it stood still until the first chunk


def test_outcomes_tell_a_timeout_from_an_environment_that_does_not_judge():
    assert run(make(PUCK, Homing.spec, BOTH, max_episode_steps=2), PolicyRunner(Homing()))[0].outcome == "timeout"
    assert (
        len(run(make("toy_envs:Puck", Homing.spec, BOTH, vla={"max_ticks": 2}), PolicyRunner(Homing()))[0].rewards) == 2
    )
    report = summarise(episodes := run(make(PUCK, Homing.spec, BOTH, judge=None), PolicyRunner(Homing())))
    assert (report["outcomes"], report["success_rate"], report["success_interval"]) == ({"ended": 1}, None, None)
    assert report["mean_return"] == sum(episodes[0].rewards) < report["mean_max_reward"]
    assert "not judged" in headlines(report)["success"]


def test_cameras_go_by_name_or_by_being_the_only_one():
    policy = spec(cameras={"wrist": (0, 0), "top": (6, 8)})
    images = make(PUCK, policy, cameras=["top", "side", "wrist"]).observe().images
    assert {name: (image.shape, image[-1, 0, 0]) for name, image in images.items()} == {
        "wrist": ((12, 16, 3), 30),
        "top": ((6, 8, 3), 10),
    }
    lone = spec(cameras={"front": (0, 0)})
    assert make(PUCK, lone, cameras=["side"]).observe().images["front"][-1, 0, 0] == 10
    assert make(PUCK, lone).observe().images["front"][-1, 0, 0] == 77  # no camera, so what it draws


def test_a_mapping_joins_slices_and_flips():
    mapping = {
        "observation.state": "goal[-1] + at",
        "environment_state": "goal[:1]",
        "observation.images.front": "pixels.b[::-1, 2:14]",
    }
    seen = make(PUCK, spec(state=3, scene=1, cameras={"front": (12, 12)}), mapping, cameras=["a", "b"]).observe()
    true, _ = Puck().reset(seed=0)
    assert seen.state.tolist() == [true["goal"][1], *true["at"], true["goal"][0]]
    assert seen.images["front"][[0, -1], 0, 0].tolist() == [20, 255]


@pytest.mark.parametrize("policy", [spec(state=2, scene=2), spec(state=4, cameras={"x": (0, 0), "b": (0, 0)})])
def test_what_is_ambiguous_is_refused_with_a_mapping_that_works(policy):
    with pytest.raises(InputError, match=r"It reads: .*state \(\d numbers\).* gives: at \(2 numbers\)") as refusal:
        make(PUCK, policy, cameras=["a", "b"])
    words = shlex.split(str(refusal.value).rpartition("as in: ")[2])
    simulator = make(PUCK, policy, dict(word.split("=") for word in words[1::2]), cameras=["a", "b"])
    assert len(set(simulator.observe().state)) == 4


def test_what_is_drawn_may_be_cropped_and_info_must_last():
    assert make(PUCK, spec(cameras={"x": (0, 0)}), {"x": "render[:, 5:-5]"}).spec.cameras == {"x": (30, 30)}
    simulator = make(PUCK, spec(state=1), {"state": "info.instruction"}, says=1.5)
    simulator.send_action(np.zeros(2))
    with pytest.raises(InputError, match="at first, and now does not"):
        simulator.observe()


def test_with_no_policy_everything_is_offered():
    robot = make(PUCK, None, cameras=["a", "b"]).spec
    assert (robot.rate_hz, robot.state_names) == (20, ("at.0", "at.1", "goal.0", "goal.1"))
    assert robot.cameras == {"a": (12, 16), "b": (12, 16)}


@pytest.mark.parametrize("shape", [(5, 6, 3), (5, 6, 4), (5, 6, 1), (3, 5, 6)])
def test_pictures_of_any_layout_become_rgb(shape):
    picture = np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)
    red = picture[0] if shape[0] == 3 else picture[..., 0]
    assert as_rgb(picture).shape == (5, 6, 3)
    assert np.array_equal(as_rgb(picture)[..., 0], red)
    assert not np.shares_memory(as_rgb(picture), picture)


def test_how_an_unknown_environment_holds(caplog):
    at = Puck().reset(seed=0)[0]["at"].tolist()
    assert at_rest(make(PUCK, spec(state=2), {"state": "at"})).tolist() == [0, 0]
    assert "the action is zero" in caplog.text
    assert at_rest(make(PUCK, spec(state=2), {"state": "at"}, low=0)).tolist() == at
    assert at_rest(make(PUCK, spec(), low=0.5)).tolist() == [0.5, 0.5]  # zero is out of range
    named = spec(action_names=("x", "y"), state_names=("y", "x"))
    assert at_rest(make(PUCK, named, {"state": "at"}, vla={"hold": "position"})).tolist() == at[::-1]
    for policy in (named, spec(action_names=("joint_1", "joint_2"), state_names=("joint_1", "joint_2"))):
        with pytest.raises(InputError, match="Say how they hold"):
            make(PUCK, policy, {"state": "at"})
    caplog.clear()
    simulator = make(PUCK, spec(), vla={"hold": ["position", "delta"], "positions": "at"})
    assert at_rest(simulator).tolist() == [at[0], 0]
    simulator.reset(1)
    assert at_rest(simulator).tolist() == [Puck().reset(seed=1)[0]["at"][0], 0]
    assert not caplog.text


def test_a_camera_of_floats_is_not_swapped_for_the_drawing(monkeypatch):
    monkeypatch.setattr(Puck, "seen", lambda puck: {"wrist": np.zeros((8, 8, 3), np.float32)})
    with pytest.raises(InputError, match="Cannot tell what to give the policy as wrist"):
        make("toy_envs:Puck", spec(cameras={"wrist": (0, 0)}), render_mode="rgb_array")


def test_either_of_an_environment_s_rates_will_do():
    assert [make("Pendulum-v1", spec(1, rate_hz=rate)).spec.rate_hz for rate in (0, 20, 30)] == [30, 20, 30]


def test_a_step_that_raises_is_explained(monkeypatch):
    monkeypatch.setattr(Puck, "step", lambda puck, action: (0, 0, False, {}))
    with pytest.raises(InputError, match="could not take a step"):
        make("toy_envs:Puck", spec()).send_action(np.zeros(2))


def test_an_axis_that_nothing_measures_keeps_its_last_command():
    limits = Limits(make(PUCK, spec(), vla={"hold": "delta,gripper"}).spec)
    assert limits.hold(np.array([0.3, 0.7])).tolist() == [0, 0.7]
    assert not limits.measured.any()


def test_actions_are_clipped_to_the_space_unless_told_not_to():
    for settings, sent in ({}, 1), ({"clip": False}, 3):
        assert Limits(make(PUCK, spec(), vla=settings).spec).command(np.full(2, 3.0), np.zeros(2))[0] == sent


def test_a_table_of_actions_is_laid_end_to_end():
    parts, sent = spaces.Dict(arm=spaces.Box(-1, 1, (1, 2)), hand=spaces.Box(-1, 1, (1,))), []
    env = gymnasium.wrappers.TransformAction(Puck(), lambda action: sent.append(action) or action["arm"][0], parts)
    prepare(env, {}, {})(spec(actions=3)).send_action(np.array([0.5, 0.25, 1]))
    assert (sent[0]["arm"].tolist(), sent[0]["hand"].tolist()) == ([[0.5, 0.25]], [1])


def test_the_task_is_the_environments_then_the_users_then_a_default(caplog):
    quiet, telling = make(PUCK, spec()), make(PUCK, spec(), says="go home")
    assert quiet.observe().task == "Complete the task."
    for simulator in (quiet, telling):
        simulator.reset(0, "go away")
    assert (quiet.observe().task, telling.observe().task) == ("go away", "go home")
    assert caplog.text.count("--task is not used") == 1


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Pendulun-v1", {}, "Did you mean Pendulum-v1"),
        ("convyor", {}, "Did you mean conveyor"),
        ("gymnasium", {}, "Unknown env"),
        ("", {}, "Unknown env"),
        ("nowhere/Thing-v0", {}, "module:Id-v0"),
        ("nowhere:Thing-v0", {}, "No module named 'nowhere'"),
        ("CartPole-v1", {}, r"Discrete\(2\), and a policy's are real numbers"),
        ("no.json", {}, "Cannot read no.json"),
        (PUCK, {"camera": []}, "Did you mean 'cameras'"),
        (PUCK, {"low": 5}, "Cannot make the environment"),
        (PUCK, {"vla": {"rate": 5}}, "Did you mean 'rate_hz'"),
        (PUCK, {"vla": {"rate_hz": 0}}, "from 1 to"),
        (PUCK, {"vla": 3}, "table of options"),
        ("toys:Rail", {"vla": {"rate_hz": 5}}, "names its own features"),
        ("toys:Rail", {"speed": 5}, "Unknown key 'speed'"),
    ],
)
def test_refused_before_the_policy_is_loaded(env, options, message):
    with pytest.raises(InputError, match=message) as refusal:
        prepare_simulator(env, options, {})
    assert str(refusal.value).count("\n") <= 1


@pytest.mark.parametrize(
    ("env", "module", "command"),
    [
        ("gym_aloha/AlohaInsertion-v0", "gym_aloha", "pip install gym-aloha"),
        ("Meta-World/push-v3", "metaworld", 'pip install "metaworld'),
        ("PushT-v0", "gym_pusht", r'pip install "\.\[pusht\]"'),
    ],
)
def test_a_missing_package_names_its_install_command(env, module, command, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(gymnasium, "registry", {})
    with pytest.raises(InputError, match=command):
        prepare_simulator(env, {}, {})


@pytest.mark.parametrize(
    ("policy", "mapping", "settings", "message"),
    [
        (spec(actions=3), {}, {}, "3 numbers, and this environment's have 2"),
        (spec(rate_hz=50), {}, {}, "vla.rate_hz=50"),
        (spec(cameras={"a": (16, 16)}), {}, {}, "is 16x16, and the environment's is 12x16"),
        (spec(state=3), {"state": "at"}, {}, "has 3 numbers, and --map gives it 2"),
        (spec(state=2), {"sate": "at"}, {}, "does not read"),
        (spec(state=2), {"state": "qpos"}, {}, "gives no 'qpos'. It gives: at"),
        (spec(state=2), {"state": "at[a:]"}, {}, "Cannot read"),
        (spec(state=2), {"state": "at[0,1]"}, {}, "Cannot read"),
        (spec(state=2), {"state": "at[::0]"}, {}, "Cannot read"),
        (spec(state=2), {"state": "pixels.a"}, {}, "needs numbers"),
        (spec(cameras={"a": (0, 0)}), {"a": "at"}, {}, "needs one uint8 picture"),
        (spec(cameras={"a": (0, 0)}), {"a": "pixels.a[50:]"}, {}, "leaves no RGB picture"),
        (spec(state_names=("at.1", "at.0")), {"state": "at"}, {}, "orders its state"),
        (spec(), {}, {"hold": "position"}, "vla.positions=KEY"),
        (spec(), {}, {"hold": "torque"}, "vla.hold must be"),
        (spec(), {}, {"positions": "at[0]"}, "one number for each"),
    ],
)
def test_a_mismatch_is_refused(policy, mapping, settings, message):
    fit = prepare_simulator(PUCK, {"cameras": ["a"], "vla": settings}, mapping)
    with pytest.raises(InputError, match=message):
        fit(policy)


def test_the_user_may_overrule_the_rate_and_the_shape():
    robot = make(PUCK, spec(rate_hz=50, cameras={"a": (16, 16)}), vla={"rate_hz": 50, "stretch": True}).spec
    assert (robot.rate_hz, robot.cameras) == (50, {"a": (16, 16)})


def test_a_run_that_cannot_be_drawn_still_has_its_report(tmp_path, caplog):
    report = run_rollout("toy_envs:Homing", "toy_envs:Puck", mapping=BOTH, clock="virtual", out=tmp_path)
    assert report["success_rate"] == 1
    assert sorted(file.name for file in tmp_path.iterdir()) == ["report.json", "timeline.png"]
    assert "No rollout.gif was written" in caplog.text


def test_the_conveyor_is_the_same_through_gymnasium():
    direct, policy = make("conveyor", None), spec(actions=5, state=10, cameras={"front": (72, 128)})
    adapted = make("vla/Conveyor-v0", policy)
    for simulator in (direct, adapted):
        simulator.reset(3, "put the red block in the left bin")
    assert check_robot(policy, adapted.spec) == check_robot(policy, direct.spec)
    assert np.array_equal(at_rest(adapted), at_rest(direct))
    while direct.outcome() is None:
        action = adapted.expert_action().astype(np.float32)
        for simulator in (direct, adapted):
            simulator.send_action(action)
    ours, theirs = adapted.observe(), direct.observe()
    assert (adapted.outcome(), ours.task, ours.state.tolist()) == ("success", theirs.task, theirs.state.tolist())
    assert np.array_equal(ours.images["front"], theirs.images["front"])


@needs("gym_pusht")
@pytest.mark.parametrize(
    ("policy", "mode", "keys"),
    [
        (spec(state=5), "state", []),
        (spec(state=2, scene=16), "environment_state_agent_pos", ["agent_pos", "environment_state"]),
        (spec(scene=16), "environment_state_agent_pos", ["environment_state"]),
        (
            spec(state=2, scene=16, cameras={"top": (0, 0)}),
            "environment_state_agent_pos",
            ["agent_pos", "environment_state"],
        ),
        (spec(state=2, cameras={"image": (48, 64)}), "pixels_agent_pos", ["agent_pos"]),
    ],
)
def test_pusht_takes_the_mode_that_the_policy_needs(policy, mode, keys):
    simulator = make(PUSHT, policy)
    true, info = gymnasium.make(PUSHT, obs_type=mode, observation_height=48, observation_width=64).reset(seed=0)
    assert np.allclose(simulator.observe().state, np.concatenate([true[key] for key in keys]) if keys else true)
    assert at_rest(simulator).tolist() == info["pos_agent"].tolist()
    if "image" in policy.cameras:
        assert np.array_equal(simulator.observe().images["image"], true["pixels"])


@needs("gym_pusht")
def test_pusht_by_id_alone_plays_as_a_plain_gymnasium_loop_does(tmp_path):
    options = {"env_options": {"max_episode_steps": 24}, "episodes": 1, "seed": 4, "execution": "sync"}
    report = run_rollout("toy_envs:Circling", PUSHT, clock="virtual", out=tmp_path, **options)
    env, sent = gymnasium.make(PUSHT, obs_type="pixels_agent_pos"), []
    seen, _ = env.reset(seed=4)
    while len(sent) < 24:
        shown = Observation(images={"image": seen["pixels"]}, state=seen["agent_pos"].astype(np.float32))
        for action in Circling().predict(shown, None).astype(np.float32):
            seen, *_ = env.step(action)
            sent.append(action)
    assert report["actions_sha256"] == hashlib.sha256(np.array(sent).tobytes()).hexdigest()
    assert report["by_episode"][0]["task"] == "Push the T-shaped block onto the T-shaped target."
    assert PIL.Image.open(tmp_path / "rollout.gif").n_frames > 10
    assert json.loads((tmp_path / "report.json").read_text())["chunk_jump"]["joins"] == 2


@needs("gym_pusht")
def test_the_robots_process_needs_no_torch_for_an_id():
    code = "import sys; from vla_runtime.rollout.episodes import make_simulator; make_simulator('PushT-v0').render()"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


@needs("gym_aloha")
def test_aloha_reaches_beyond_its_declared_range_and_holds_its_pose():
    simulator = make("gym_aloha/AlohaTransferCube-v0", spec(actions=14, state=14, cameras={"top": (480, 640)}))
    pose = simulator.observe().state
    command = Limits(simulator.spec).command(at_rest(simulator), at_rest(simulator))
    assert command.max() > 1.1
    for _ in range(3):
        simulator.send_action(command)
    assert np.abs(simulator.observe().state - pose).max() < 0.06
    assert simulator.spec.rate_hz == 50


@needs("gym_aloha")
@needs("triton")
def test_torch_can_still_be_loaded_once_opengl_is():
    code = "from vla_runtime.rollout.episodes import make_simulator; make_simulator('AlohaInsertion-v0'); import triton"
    subprocess.run([sys.executable, "-c", code], check=True)


class Scripted(Homing):
    """Meta-World's own script, one step at a time."""

    spec = spec(actions=4, state=39, replan_steps=1)

    def predict(self, observation, prefix):
        from metaworld.policies import SawyerPickPlaceV3Policy

        return np.tile(SawyerPickPlaceV3Policy().get_action(observation.state.astype(float)), (8, 1))


@needs("metaworld")
@pytest.mark.metaworld
@pytest.mark.filterwarnings("ignore:Constant")
def test_meta_world_is_solved_by_its_script_though_the_robot_holds_between_steps():
    simulator = make("Meta-World/pick-place-v3", Scripted.spec)
    episodes = run(simulator, PolicyRunner(Scripted()), (0, 1, 0), delay_ticks=2, execution="sync")
    assert [episode.outcome for episode in episodes] == ["success"] * 3
    assert episodes[0].rewards == episodes[2].rewards != episodes[1].rewards
    holds = [tick.command.tolist() for tick in episodes[0].trace.ticks if tick.request_id is None]
    assert (holds[0], holds[-1]) == ([0, 0, 0, -1], [0, 0, 0, 1])  # open at first, and gripping at the end


@needs("metaworld")
@pytest.mark.metaworld
@pytest.mark.parametrize(("env", "message"), [("Meta-World/MT10", "not one task"), ("metaworld-psh-v3", "'push-v3'")])
def test_meta_world_needs_one_of_its_tasks(env, message):
    with pytest.raises(InputError, match=message):
        prepare_simulator(env, {}, {})
