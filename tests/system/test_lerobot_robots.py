"""LeRobot's own robots, over a fake motor bus, and a stand-in for the LeKiwi host."""

import gc
import json
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import zmq
from processes import eventually
from toys import LeKiwi, So101

from vla_runtime import DriverError, InputError, check_driver, run_robot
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
