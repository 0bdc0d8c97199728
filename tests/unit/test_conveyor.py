import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from vla_envs.conveyor import env, scene
from vla_envs.conveyor.demonstrations import demonstrate
from vla_envs.conveyor.expert import expert_action
from vla_envs.conveyor.simulator import Conveyor
from vla_envs.conveyor.tasks import Task

from vla_runtime import InputError
from vla_runtime.robot.drivers import make_driver


@pytest.fixture(scope="module")
def world():
    return Conveyor()


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")  # actions are radians
def test_gymnasium_accepts_it():
    env.register()
    check_env(gymnasium.make(env.ENV_ID, render_mode="rgb_array").unwrapped)


def test_the_expert_earns_the_reward_and_moves_every_joint():
    gym = env.ConveyorEnv()
    for seed in range(8):
        observation, _ = gym.reset(seed=seed)
        states, ended = [observation["state"]], False
        while not ended:
            observation, reward, terminated, truncated, info = gym.step(expert_action(gym.world))
            states.append(observation["state"])
            ended = terminated or truncated
        assert (reward, terminated, info["outcome"]) == (1, True, "success")
        assert (np.ptp(states, axis=0)[:5] > 0.1).all()


@pytest.mark.parametrize("outcome", ["wrong_block", "wrong_bin", "missed"])
def test_the_rules_judge_what_the_instruction_names(world, outcome):
    world.reset(3, "red block to left bin")
    named, other = world.task, next(colour for colour in world.colours if colour != "red")
    believed = Task("", other, "left") if outcome == "wrong_block" else Task("", "red", "right")
    while world.outcome() is None:
        world.task = believed
        action = np.append(world.data.ctrl, 0) if outcome == "missed" else expert_action(world)
        world.task = named
        world.send_action(action)
    assert world.outcome() == outcome


def test_the_belt_carries_the_blocks_and_the_camera_sees_them(world):
    world.reset(1, "green block to left bin")
    start = world.block_position("green")
    for _ in range(30):
        world.send_action(np.append(world.data.ctrl, 0))
    assert world.block_position("green") - start == pytest.approx([scene.BELT_SPEED, 0, 0], abs=0.002)
    x, y = world.camera.project(world.block_position("green")).astype(int)
    red, green, blue = world.observe().images["front"][y, x].astype(int)
    assert green > 2 * max(red, blue)


def test_an_episode_does_not_depend_on_the_one_before(world):
    demonstrate(world, 9, 16)
    used, fresh = demonstrate(world, 5, 16), demonstrate(Conveyor(), 5, 16)
    assert np.array_equal(used.executed, fresh.executed)
    assert np.array_equal(used.observations[-1].images["front"], fresh.observations[-1].images["front"])


@pytest.mark.parametrize("task", ["put the block in the left bin", "red or blue to the left", "red block"])
def test_a_task_needs_one_colour_and_one_bin(world, task):
    with pytest.raises(InputError, match="one colour"):
        world.reset(0, task)


@pytest.mark.parametrize("action", [[0, 1, -1, 0], [0, np.nan, -1, 0, 0]])
def test_a_bad_action_is_refused(world, action):
    with pytest.raises(InputError, match="5 finite numbers"):
        world.send_action(np.array(action))


def test_the_camera_sees_the_whole_belt(world):
    world.reset(0)
    near_edge = np.array([[x, -0.085, scene.BELT_TOP] for x in np.linspace(-0.05, 0.55, 13)])
    x, y = world.camera.project(near_edge).astype(int).T
    assert (world.observe().images["front"][y, x] < 90).all()


def test_standing_in_for_a_robot_it_has_the_block_that_the_task_names():
    for colour in "red", "green", "blue":
        driver = make_driver("conveyor", {}, task=f"put the {colour} block in the left bin")
        assert colour in driver._robot.colours
