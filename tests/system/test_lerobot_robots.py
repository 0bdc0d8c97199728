"""LeRobot's own robots and leaders, over a fake motor bus, and a stand-in for the LeKiwi host."""

import gc
import json
import os
import pty
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import forks
import numpy as np
import pytest
import zmq
from processes import eventually
from toys import LeKiwi, So101

from vla_runtime import DriverError, InputError, check_driver, run_robot
from vla_runtime.cli.main import main
from vla_runtime.robot import config as robot_config
from vla_runtime.robot.drivers import make_driver

motors_bus = pytest.importorskip("lerobot.motors.motors_bus")
cv2 = pytest.importorskip("cv2")

LOW, HIGH = 1024, 3072  # encoder steps: 90 degrees each way
PLUGIN = """
from dataclasses import dataclass
import numpy as np
from lerobot.cameras import Camera, CameraConfig
from lerobot.robots import RobotConfig
from lerobot.robots.so_follower import SOFollower, SOFollowerRobotConfig

@CameraConfig.register_subclass("grey")
@dataclass
class GreyConfig(CameraConfig):
    pass

class Grey(Camera):
    is_connected = False
    find_cameras = staticmethod(list)
    def connect(self): self.is_connected = True
    def disconnect(self): self.is_connected = False
    def read(self): return np.full((self.height, self.width, 3), 99, np.uint8)
    async_read = read_latest = read

@RobotConfig.register_subclass("toy_arm")
@dataclass
class ToyArmConfig(SOFollowerRobotConfig):
    pass

class ToyArm(SOFollower):
    pass
"""


class FakeBus:
    """Stands where the serial port's driver would. A motor reaches its goal at once."""

    def __init__(self, bus):
        self.registers, self.goals, self.torque, self.powered = defaultdict(int), [], False, True
        for motor in bus.motors.values():
            start = {"min_position_limit": LOW, "max_position_limit": HIGH, "present_position": 2048}
            start["model_number"] = bus._model_number(motor.model)
            self.registers.update({(motor.id, name): value for name, value in start.items()})

    def read_register_with_error(self, motor, name, retries):
        if not self.powered:
            raise OSError("timeout")
        return self.registers[motor, name], 0

    def sync_read_register_with_error(self, motors, name, retries):
        return [self.read_register_with_error(motor, name, retries) for motor in motors]

    def write_register_with_error(self, motor, name, value, retries):
        self.registers[motor, name] = value
        return 0

    def sync_write_register(self, motors, name, values, retries):
        if name == "goal_position":
            self.goals.append(values)
            self.registers.update({(motor, "present_position"): v for motor, v in zip(motors, values, strict=True)})

    def set_torque(self, motors, enabled, retries):
        self.torque = enabled

    def close(self):
        pass


@pytest.fixture(scope="module", autouse=True)
def plugin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    (folder / "lerobot_robot_toy.py").write_text(PLUGIN)
    (folder / "lerobot_robot_toy-1.dist-info").mkdir()
    (folder / "lerobot_robot_toy-1.dist-info/METADATA").write_text("Name: lerobot_robot_toy\nVersion: 1\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield


@pytest.fixture
def buses(monkeypatch):
    opened = []
    monkeypatch.setattr(motors_bus.SerialMotorsBus, "_open_bus", lambda bus: opened.append(FakeBus(bus)) or opened[-1])
    return opened


@pytest.fixture
def options(tmp_path):
    spans = {"drive_mode": 0, "homing_offset": 0, "range_min": LOW, "range_max": HIGH}
    calibration = {name.removesuffix(".pos"): {"id": n, **spans} for n, name in enumerate(So101.NAMES, 1)}
    for name in ("arm", "arm_left", "arm_right"):
        (tmp_path / f"{name}.json").write_text(json.dumps(calibration))
    cameras = {"front": {"type": "grey", "width": 64, "height": 48, "fps": 30}}
    return {"port": str(tmp_path / "port"), "id": "arm", "calibration_dir": str(tmp_path), "cameras": cameras}


def drive(endpoint, robot, options, **more):
    return run_robot(server=endpoint, robot=robot, options=options, task="go", rename_cameras={"front": "top"}, **more)


@pytest.mark.parametrize(("robot", "release"), [("so101_follower", False), ("koch_follower", True), ("toy_arm", False)])
def test_an_arm_stays_within_its_calibration_and_keeps_its_torque(endpoint, buses, options, robot, release):
    drive(endpoint, robot, options, duration_s=3, release=release, limits={"elbow_flex.pos": {"high": 0, "low": -999}})
    gc.collect()
    (bus,) = buses
    assert np.array(bus.goals[-1]) == pytest.approx([HIGH, HIGH, 2048, HIGH, HIGH, HIGH], abs=1)
    assert abs(np.diff([[2048] * 6, *bus.goals], axis=0))[:, :5].max() <= (HIGH - LOW) / 30 + 1
    assert bus.torque == (not release)


def test_two_arms_and_lerobots_own_joint_limits(buses, options):
    arms = {f"{side}_arm_config": {"port": options["port"], "max_relative_target": 5} for side in ("left", "right")}
    driver = make_driver("bi_so_follower", {key: options[key] for key in ("id", "calibration_dir")} | arms)
    assert (driver.spec.axes[6].name, driver.spec.axes[6].high) == (
        "right_shoulder_pan.pos",
        pytest.approx(90, abs=0.1),
    )
    assert check_driver(driver) == []
    assert [bus.torque for bus in buses] == [True, True]
    limited = make_driver("omx_follower", options | {"joint_limits": {"shoulder_lift": [-64, 43]}})
    assert (limited.spec.axes[1].low, limited.spec.axes[1].high) == (-64, 43)


def test_nothing_is_written_to_a_bus_that_has_lost_power(buses, options):
    driver = make_driver("so101_follower", options)
    driver.connect()
    buses[0].powered = False
    for call in (driver.observe, lambda: driver.send_action(np.zeros(6))):
        with pytest.raises(ConnectionError):
            call()
    assert buses[0].goals == []


def test_on_a_lost_bus_wheels_are_still_stopped_and_the_arm_is_left_alone(buses, options):
    robot = (driver := make_driver("lekiwi", options | {"id": "kiwi"}))._robot
    robot.connect(calibrate=False)
    buses[0].powered, written = False, []
    buses[0].sync_write_register = lambda motors, name, values, retries: written.append((name, values))
    for call in (driver.observe, lambda: driver.send_action(np.ones(9))):
        with pytest.raises(ConnectionError):
            call()
    assert written == [("goal_velocity", [0, 0, 0])]


@pytest.mark.parametrize(
    ("robot", "changes", "message"),
    [
        ("so101_follower", {"id": "never_calibrated"}, "No limits are known for shoulder_pan.pos"),
        ("so101_follower", {"prot": "x"}, "'options.prot'. Did you mean 'port'"),
        ("so101_follower", {"cameras": {"front": {"type": "nope"}}}, "do not fit so101_follower"),
        ("so102", {}, "Unknown robot 'so102'. Choose .*so101_follower"),
    ],
)
def test_a_mistake_is_named_before_the_bus_is_opened(endpoint, buses, options, robot, changes, message):
    with pytest.raises(InputError, match=message):
        drive(endpoint, robot, options | changes)
    assert buses == []


def test_motors_with_another_calibration_do_not_move(endpoint, buses, options):
    file = Path(options["calibration_dir"]) / "arm.json"
    file.write_text(file.read_text().replace(str(HIGH), "3000"))
    with pytest.raises(InputError, match="lerobot-calibrate"):
        drive(endpoint, "so101_follower", options)
    assert buses[0].goals == []


@pytest.fixture
def leader_options(options):
    return {"port": options["port"] + "-leader", "id": "arm", "calibration_dir": options["calibration_dir"]}


@pytest.mark.parametrize(
    ("teleop", "changes", "message"),
    [
        ("so101_leeder", {}, "Unknown teleoperator 'so101_leeder'. Choose .*so101_leader"),
        ("so101_leader", {"prot": "x"}, "'teleop_options.prot'. Did you mean 'port'"),
        ("so101_leader", {"use_degrees": False}, "gives shoulder_pan in range_m100_100, and the robot takes it in deg"),
        ("so101_leader", {"port": "port"}, "both have the port"),
        ("so101_leader", {"id": "never_calibrated"}, "teleoperator's motors do not hold the calibration"),
        ("gamepad", None, "It gives delta_x, .* and the robot takes shoulder_pan.pos"),
        (None, {}, "teleop_options need a teleoperator"),
    ],
)
def test_a_teleoperator_is_refused_before_the_robots_bus_is_opened(
    endpoint, buses, options, leader_options, scratch_folder, teleop, changes, message
):
    given = {"calibration_dir": options["calibration_dir"]} if changes is None else leader_options | changes
    with pytest.raises(InputError, match=message):
        drive(endpoint, "so101_follower", options, teleop=teleop, teleop_options=given)
    assert len(buses) == ("calibration" in message)  # That one is the leader's.


TINY_ACT = """
--policy.type=act --policy.device=cpu --policy.push_to_hub=false --policy.pretrained_backbone_weights=null
--policy.chunk_size=4 --policy.n_action_steps=4 --policy.use_vae=false --policy.dim_model=16 --policy.n_heads=1
--policy.dim_feedforward=16 --policy.n_encoder_layers=1 --trackio.enable=false --steps=2 --batch_size=2 --num_workers=0
--dataset.repo_id=local/any --dataset.root=demos --output_dir=trained
"""


def test_a_person_corrects_the_arm_by_keys_and_lerobot_trains_on_that(
    endpoint, buses, options, leader_options, scratch_folder, forked_children, monkeypatch, capsys
):
    datasets = pytest.importorskip("lerobot.datasets")
    keyboard, terminal = pty.openpty()
    for module in ("console", "run"):  # The terminal is not this process's controlling one.
        monkeypatch.setattr(f"vla_runtime.robot.{module}.has_keyboard", lambda: True)
    monkeypatch.setattr("vla_runtime.robot.episodes.REPEAT_NS", 0)
    monkeypatch.setattr("vla_runtime.robot.leader.FRESH_NS", 10**12)  # A busy computer is no failing leader.
    log = Path("events.jsonl")

    def events(*kinds):
        lines = log.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["event"] in kinds]

    def press(key, kind):
        before = len(events(kind))
        os.write(keyboard, key.encode())
        eventually(lambda: len(events(kind)) > before)

    def ticks(count):
        since = len(buses[1].goals)
        eventually(lambda: len(buses[1].goals) >= since + count)

    def operate():
        try:
            eventually(lambda: len(buses) == 2 and buses[1].goals and buses[1].goals[-1][0] > 2200)
            leader, follower = buses
            leader.registers[1, "present_position"] = 2000
            press("\t", "takeover")
            ticks(2)
            held = follower.goals[-1]
            ticks(5)
            assert follower.goals[-1] == held
            while follower.goals[-1][0] > held[0] - 150:
                leader.registers[1, "present_position"] -= 20
                assert leader.registers[1, "present_position"] > LOW
                ticks(1)
            press("\t", "handback")
            eventually(lambda: follower.goals[-1][0] > held[0] - 100)
            for key in "gx":
                press(key, "episode_marked")
                ticks(3)
            press(" ", "pause")
            press("f", "episode_marked")
        finally:
            os.write(keyboard, b"q")

    arguments = ["robot", "--server", endpoint, "--task", "go", "--record", "demos", "--event-log", str(log), "--json"]
    arguments += ["--robot", "so101_follower", "--teleop", "so101_leader", "--rename-camera", "front=top", "--release"]
    arguments += [f"--option={key}={json.dumps(value)}" for key, value in options.items()]
    arguments += [f"--teleop-option={key}={value}" for key, value in leader_options.items()]
    monkeypatch.setattr("signal.signal", lambda *_: None)  # The command would take over this process's signals.
    with os.fdopen(terminal) as stdin, ThreadPoolExecutor() as pool:
        monkeypatch.setattr(sys, "stdin", stdin)
        operator = pool.submit(operate)
        assert main(arguments) == 0
        operator.result()
    os.close(keyboard)
    status = json.loads(capsys.readouterr().out)
    leader, follower = buses
    assert (leader.goals, leader.torque) == ([], False)
    assert abs(np.diff([[2048] * 6, *follower.goals], axis=0))[:, :5].max() <= (HIGH - LOW) / 30 + 1

    marks = events("episode_marked")
    assert [event["mark"] for event in marks] == ["success", "dropped", "failure"]
    dataset = datasets.LeRobotDataset("local/any", root="demos")
    lengths = list(dataset.meta.episodes["length"])
    assert lengths == [marks[0]["frames"], marks[2]["frames"]]
    from lerobot.rollout.configs import DAggerStrategyConfig

    assert DAggerStrategyConfig().extra_dataset_features().items() <= dataset.features.items()
    rows = dataset.hf_dataset.with_format("numpy")
    driven = np.flatnonzero(rows["intervention"][:])
    assert 0 < driven[0] < driven[-1] < lengths[0] - 1
    assert len(driven) == driven[-1] - driven[0] + 1 >= status["teleoperated_ticks"] > 5
    assert np.flatnonzero(rows["next.success"][:]).tolist() == [lengths[0] - 1]
    notes = [json.loads(path.read_text()) for path in sorted(Path("demos/meta/vla_episodes").iterdir())]
    assert [note["outcome"] for note in notes] == ["success", "failure"]
    assert [one["fingerprint"] for one in notes[0]["checkpoints"]] == [status["checkpoint"]]

    assert forks.exit_status(Path(sys.executable).parent / "lerobot-train", *TINY_ACT.split()) == 0
    assert Path("trained/checkpoints/last/pretrained_model/model.safetensors").is_file()


def test_the_example_config_makes_an_so101(tmp_path):
    example = robot_config.make_config(Path(__file__).parents[2] / "launch/so101.toml", {})
    driver = make_driver(example.robot, example.options | {"calibration_dir": str(tmp_path)}, example.rate_hz)
    assert (driver.spec.state_names, driver.spec.cameras) == (So101.NAMES, {"front": (480, 640)})


class Host:
    """Speaks as the LeKiwi's host does, but on loopback."""

    ORANGE = np.full((48, 64, 3), (250, 120, 10), np.uint8)

    def __init__(self):
        self.context, self.done, self.commands, self.camera = zmq.Context(), threading.Event(), [], "working"
        self.inward, self.outward = self.context.socket(zmq.PULL), self.context.socket(zmq.PUSH)
        ports = [socket.bind_to_random_port("tcp://127.0.0.1") for socket in (self.inward, self.outward)]
        self.options = {"remote_ip": "127.0.0.1", "port_zmq_cmd": ports[0], "port_zmq_observations": ports[1]}
        self.state = {name: float(n) for n, name in enumerate(LeKiwi.NAMES)}
        self.follows = False

    def run(self):
        while not self.done.wait(1 / 60):
            while self.inward.poll(0):
                self.commands.append(self.inward.recv_json())
                if self.follows:
                    self.state |= self.commands[-1]
            if self.camera != "silent" and self.outward.poll(0, zmq.POLLOUT):
                jpeg = cv2.imencode(".jpg", self.ORANGE)[1] if self.camera == "working" else b""
                self.outward.send_multipart([json.dumps({"_cams": ["front"], **self.state}).encode(), jpeg])


@pytest.fixture
def host():
    host = Host()
    (thread := threading.Thread(target=host.run)).start()
    yield host
    host.done.set()
    thread.join()
    host.context.destroy(linger=0)


def test_we_read_and_command_the_host_as_lerobots_own_client_does(host, tmp_path):
    from lerobot.robots.lekiwi import LeKiwiClient, LeKiwiClientConfig

    theirs, action = LeKiwiClient(LeKiwiClientConfig(**host.options, calibration_dir=tmp_path)), np.arange(9.0) / 2
    theirs.connect()
    seen = theirs.get_observation()
    theirs.send_action(dict(zip(theirs.action_features, action, strict=True)))
    eventually(lambda: host.commands)
    theirs.disconnect()
    (ours := make_driver("lekiwi_client", host.options)).connect()
    observation = ours.observe()
    ours.send_action(action)
    eventually(lambda: len(host.commands) == 2)
    ours.disconnect(False)
    assert list(host.commands[0].items()) == list(host.commands[1].items())
    assert observation.state.tolist() == seen["observation.state"].tolist()
    for image in (seen["front"], Host.ORANGE):
        assert abs(observation.images["front"].astype(int) - image).max() <= 3


def test_a_lekiwis_wheels_stop_while_its_host_or_camera_is_out(endpoint, host):
    def wheels(speed):
        eventually(lambda: len(host.commands) > 10 and {one["x.vel"] for one in host.commands[-10:]} == {speed})

    def outages():
        for state in ("silent", "failing"):
            wheels(0.1)
            host.camera = state
            wheels(0)
            host.camera = "working"
        wheels(0.1)
        finished.set()

    finished, driver = threading.Event(), make_driver("lekiwi_client", host.options)
    send = driver.send_action
    host.follows = True

    def sending(action):
        if finished.is_set() and action[6]:
            raise KeyboardInterrupt
        send(action)

    driver.send_action = sending
    threading.Thread(target=outages, daemon=True).start()
    example = Path(__file__).parents[2] / "launch/lekiwi.toml"
    assert run_robot(config=example, server=endpoint, robot=driver, duration_s=60)["ended"] == "interrupted"
    eventually(lambda: host.commands[-1]["x.vel"] == 0)
    assert host.commands[-1]["arm_shoulder_pan.pos"] > 0


def test_a_host_that_is_not_there(host):
    host.camera = "silent"
    with pytest.raises(DriverError, match="No LeKiwi host"):
        make_driver("lekiwi_client", host.options | {"connect_timeout_s": 0.2})
