"""A LeKiwi, through the host program that LeRobot runs on it. Needs neither LeRobot nor torch on this side."""

import json
import math
import threading
import time

import numpy as np
import zmq

from vla_runtime.common.addresses import Address
from vla_runtime.contracts import Axis, Floats, Observation, RobotSpec
from vla_runtime.errors import DriverError
from vla_runtime.protocol.frames import from_jpeg

JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll")
# The calibration is on the host, so the ranges come from the configuration.
AXES = (
    *(Axis(f"arm_{joint}.pos", -math.inf, math.inf) for joint in JOINTS),
    Axis("arm_gripper.pos", 0.0, 100.0, "gripper"),
    *(Axis(f"{direction}.vel", -math.inf, math.inf, "velocity") for direction in ("x", "y", "theta")),
)
MAX_AGE_S = 0.3
MAX_FRAME_BYTES = 8 * 2**20


class LeKiwi:
    """The options have the names of LeRobot's own client. Making one waits for an observation, to learn the cameras."""

    def __init__(
        self,
        remote_ip: str,
        port_zmq_cmd: int = 5555,
        port_zmq_observations: int = 5556,
        connect_timeout_s: float = 5,
        rate_hz: int = 30,
    ) -> None:
        host = f"[{remote_ip}]" if ":" in str(remote_ip) else remote_ip
        self._to, self._from = (Address.parse(f"{host}:{p}", "tcp") for p in (port_zmq_cmd, port_zmq_observations))
        self._timeout_s = connect_timeout_s
        with zmq.Context() as context, self._listener(context) as socket:
            if not socket.poll(round(1000 * connect_timeout_s)):
                raise DriverError(f"No LeKiwi host sends at {self._from}. Start lekiwi_host, and check remote_ip.")
            first = _parse(socket.recv_multipart())
        cameras = {name: (image.shape[0], image.shape[1]) for name, image in first.images.items()}
        self.spec = RobotSpec(rate_hz=rate_hz, axes=AXES, state_names=tuple(a.name for a in AXES), cameras=cameras)
        self._newest: tuple[float, Observation | Exception] = -math.inf, first  # and when it came

    def connect(self) -> None:
        self._context, self._closed, self._heard = zmq.Context(), threading.Event(), threading.Event()
        self._commands = socket = self._context.socket(zmq.PUSH)
        socket.conflate, socket.immediate, socket.linger, socket.ipv6 = True, True, 200, ":" in self._to.host
        socket.connect(f"tcp://{self._to}")
        self._thread = threading.Thread(target=self._listen, name="vla-lekiwi", daemon=True)
        self._thread.start()
        if not socket.poll(round(1000 * self._timeout_s), zmq.POLLOUT) or not self._heard.wait(self._timeout_s):
            self.disconnect(release=False)
            raise DriverError(f"The LeKiwi host does not answer at both {self._to} and {self._from}.")

    def observe(self) -> Observation:
        """The host sends no time, and LeRobot's own client would repeat a dead host's last observation."""
        arrived_at, observation = self._newest
        if time.monotonic() - arrived_at > MAX_AGE_S:
            raise TimeoutError(f"the LeKiwi host has sent nothing for over {MAX_AGE_S} s")
        if isinstance(observation, Exception):
            raise ValueError(f"the LeKiwi host's message is unusable: {observation!r}")
        return observation

    def send_action(self, action: Floats) -> None:
        """Always all values: the host needs the wheels' in each command."""
        self._commands.send_json(dict(zip(self.spec.state_names, action.tolist(), strict=True)), zmq.NOBLOCK)

    def disconnect(self, release: bool) -> None:
        """The torque is the host's: it lets go when it ends."""
        self._closed.set()
        self._thread.join()
        self._context.destroy()

    def _listener(self, context: "zmq.Context[zmq.Socket[bytes]]") -> "zmq.Socket[bytes]":
        socket = context.socket(zmq.PULL)
        socket.linger, socket.rcvhwm, socket.maxmsgsize, socket.ipv6 = 0, 2, MAX_FRAME_BYTES, ":" in self._from.host
        socket.connect(f"tcp://{self._from}")
        return socket

    def _listen(self) -> None:
        with self._listener(self._context) as socket:
            last_at, backlog_until = math.inf, 0.0
            while not self._closed.is_set():
                frames = None
                while socket.poll(0 if frames else 50):
                    frames, arrived_at = socket.recv_multipart(), time.monotonic()
                    if arrived_at - last_at > MAX_AGE_S:  # after a stall of the link, old messages come first
                        backlog_until = arrived_at + MAX_AGE_S
                    last_at = arrived_at
                if frames and arrived_at > backlog_until:
                    try:
                        self._newest = arrived_at, _parse(frames)
                    except Exception as error:  # a damaged message raises nearly anything
                        self._newest = arrived_at, error
                    self._heard.set()


def _parse(frames: list[bytes]) -> Observation:
    header = json.loads(frames[0])
    # The host hands RGB to OpenCV, which takes it for BGR.
    images = {name: from_jpeg(jpeg, name)[..., ::-1] for name, jpeg in zip(header["_cams"], frames[1:], strict=True)}
    return Observation(images=images, state=np.array([header[axis.name] for axis in AXES], np.float32))
