"""The robot's end of the wire. An I/O thread owns the socket, so the control thread never waits for it."""

import contextlib
import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import median_high
from typing import TypeVar, get_args

import numpy as np
import zmq
from typing_extensions import Self

from vla_runtime.common.addresses import Address
from vla_runtime.common.clock import SECOND_NS
from vla_runtime.common.compatibility import Layout, check_robot, check_task
from vla_runtime.common.encoding import printable
from vla_runtime.common.events import EventLog
from vla_runtime.common.resizing import Resizing, choose_policy, resize
from vla_runtime.contracts import ActionChunk, ChunkRequest, Image, PolicySpec, RobotSpec
from vla_runtime.control.link import Arrival
from vla_runtime.errors import EngineError, InputError
from vla_runtime.protocol import wire
from vla_runtime.protocol.channel import FIRST_SILENCE_S, Channel
from vla_runtime.protocol.frames import Frames, from_raw, to_jpeg, to_thumbnail
from vla_runtime.protocol.keys import check_name, keys_for
from vla_runtime.protocol.planner_line import PlannerLine

CONNECT_S = 10  # for anything to listen at the address
RECONNECT_S = 120
SILENCE_S = 2  # beyond twice the engine's own time for a chunk
WATCH_EVERY_MS = 50
VERDICT_S = 0.2  # A caller waits this long to hear whether the policy takes a task.
REPORT_EVERY_NS = 400_000_000
VIEW_EVERY_S = 1.0
Answer = TypeVar("Answer")


class RemoteLink:
    """`watch` is called on the I/O thread, and raises EngineError once the engine is known to be gone for good."""

    def __init__(
        self,
        server: str,
        robot: RobotSpec,
        task: str,
        *,
        policy: str | None = None,
        keys: str | Path | None = None,
        insecure: bool = False,
        frames: Frames = "auto",
        resize_cameras: Resizing | None = None,
        reconnect_s: float = RECONNECT_S,
        watch: Callable[[], None] = lambda: None,
        policy_may_change: bool = False,
        name: str | None = None,
        wait: bool = False,
        events: EventLog | None = None,
        has_task: bool = True,
    ) -> None:
        """Unless `has_task`, `task` is a goal."""
        check_task(task)
        if name is not None:
            check_name(name)
        self.name = name
        self._events = events or EventLog()
        address = Address.parse(server, "tcp")
        if frames not in get_args(Frames):
            raise InputError(f"frames must be auto, raw or jpeg, not {frames!r}.")
        if resize_cameras not in (None, *get_args(Resizing)):
            raise InputError(f"resize_cameras must be stretch, crop or pad, not {resize_cameras!r}.")
        self._resizing = resize_cameras
        own_sizes = robot.cameras
        if resize_cameras is not None:
            served = served_policies(server, keys, insecure, wait)
            policy, robot = choose_policy(robot, served, policy)
            if not all(map(any, served[policy].cameras.values())):
                logging.getLogger(__name__).warning("The policy resizes frames itself, so resize_cameras does nothing.")
        self._frames, self._watch, self._reconnect_s = frames, watch, reconnect_s
        self._policy_may_change = policy_may_change
        self.longest_outage_s = 0.0
        self.added_delay_ns = 0  # replies are held back this long, to model a slow link
        self._outbox: deque[tuple[wire.Ask, list[zmq.Frame]]] = deque(maxlen=1)  # the newest alone
        self._inbox: deque[Arrival] = deque(maxlen=1024)
        self._questions: deque[tuple[str, Future[str | None]]] = deque()
        self._busy_ns: deque[int] = deque([0], maxlen=5)  # The engine's time over the last chunks.
        self._failure: EngineError | None = None
        self._sent: tuple[int, int, int] | None = None  # a request's id; when encoding began, and ended
        self.stages_ns: dict[str, int] = {}  # of the newest request's first step
        credentials = keys_for(address, keys, insecure, engine=False)
        hello = Layout.of(robot), task, policy
        self._channel = Channel(address, credentials, hello, self._on_piece, insecure, name, wait, has_task)
        try:
            welcome = _await(self._channel, lambda: self._channel.welcome)
            check_robot(welcome.policy, robot)
            _check_request_size(welcome, self._jpeg)
        except BaseException:
            self._channel.close()
            raise
        self.spec, self.path, self.policy = welcome.policy, welcome.path, welcome.name
        # These are the cameras that the policy reads, at the sizes in which `submit` is given their frames.
        self.cameras = {name: (own_sizes[name][0], own_sizes[name][1]) for name in self.spec.cameras}
        self.unchecked = welcome.unchecked
        self.backend = welcome.backend
        self.first_fingerprint = welcome.fingerprint
        self.example_task = task if has_task else welcome.example_task or task
        self.task_planner = PlannerLine(self._channel, self._ring)
        self._server = str(address)
        self._noted: wire.Welcome | None = None  # The last that the event log was told of.
        self._is_connected = False  # As far as the event log knows.
        self._reporter: Callable[[], wire.Report] | None = None
        self._reported: wire.Report | None = None
        self._receipts: deque[tuple[wire.Order, str | None]] = deque()
        self._views: deque[dict[str, zmq.Frame]] = deque(maxlen=1)
        self._shown_at = 0.0  # When the engine last got frames.
        if name is not None and wire.FLEET not in welcome.features:
            logging.getLogger(__name__).warning("The engine's release has no `vla fleet`, so the name does nothing.")
        self._bell, self._ear = socket.socketpair()  # wakes the I/O thread; closing it ends the thread
        self._bell.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="vla-io", daemon=True)
        self._thread.start()

    @property
    def trouble(self) -> str | None:
        return None if self._channel.lost_at is None else self._channel.trouble

    @property
    def fingerprint(self) -> str | None:
        return self._welcome.fingerprint

    @property
    def replaced(self) -> tuple[str, ...]:
        return self._welcome.replaces

    @property
    def busy_ns(self) -> int | None:
        return median_high(self._busy_ns.copy()) if wire.OVERLAP in self._welcome.features else None

    @property
    def _welcome(self) -> wire.Welcome:
        assert self._channel.last_welcome is not None
        return self._channel.last_welcome

    @property
    def sent_bytes(self) -> int:
        return self._channel.sent_bytes

    @property
    def _jpeg(self) -> bool:
        return self._frames == "jpeg" or (self._frames == "auto" and self._channel.beyond_loopback)

    def expect(self, chunk_ns: int) -> None:
        """Now that the engine is warm and has been timed, a far shorter silence means that it is gone."""
        self._channel.silence_s = SILENCE_S + 2 * chunk_ns / SECOND_NS

    def submit(self, request: ChunkRequest) -> None:
        """Copies the observations, since a camera may reuse its buffer."""
        seen = (request.observation, *request.history)
        cameras = tuple(
            name for name, shape in self.cameras.items() if all(_fits(own.images.get(name), shape) for own in seen)
        )
        pictures = [zmq.Frame(np.ascontiguousarray(own.images[name]), copy=True) for own in seen for name in cameras]
        misfits = self.spec.cameras.keys() - set(cameras)  # the engine's fault will say what is wrong with them
        rest = [
            replace(
                own, images={n: np.array(own.images[n]) for n in misfits & own.images.keys()}, state=np.array(own.state)
            )
            for own in seen
        ]
        request = replace(request, observation=rest[0], history=tuple(rest[1:]))
        self._outbox.append((wire.Ask(self._channel.session, request, cameras, self._jpeg), pictures))
        self._shown_at = time.monotonic()
        self._ring()

    def answer_to(self, reporter: Callable[[], wire.Report], on_order: Callable[[wire.Order], None]) -> None:
        """Both are called on the I/O thread. Each order gets one call of `send_receipt`, from any thread."""
        self._channel.on_order = on_order
        self._reporter = reporter
        self._ring()

    def send_receipt(self, order: wire.Order, refusal: str | None) -> None:
        self._receipts.append((order, refusal))
        self._ring()

    def show(self, images: Mapping[str, Image]) -> None:
        """An operator must see the scene before resuming, so a robot that asks for nothing sends frames if watched."""
        if self._channel.wants_view and time.monotonic() - self._shown_at > VIEW_EVERY_S:
            self._shown_at = time.monotonic()
            fitting = [name for name, shape in self.cameras.items() if _fits(images.get(name), shape)]
            self._views.append({name: zmq.Frame(np.ascontiguousarray(images[name]), copy=True) for name in fitting})
            self._ring()

    def check_task(self, task: str) -> Future[str | None]:
        verdict = Future[str | None]()
        self._questions.append((task, verdict))
        self._ring()
        if self.trouble is None:
            wait([verdict], VERDICT_S)
        return verdict

    def check_known(self, tasks: Sequence[str]) -> None:
        """Refuses a planner's list at the start. If the engine is slow to say, it still judges each task chosen."""
        for task in tasks:
            if not (verdict := self.check_task(task)).done():
                return
            if (refusal := verdict.result()) is not None:
                raise InputError(f"The policy refuses {task!r}, which is among the --tasks. {refusal}")

    def _ring(self) -> None:
        with contextlib.suppress(OSError):
            self._bell.send(b"!")

    def poll(self) -> list[Arrival]:
        if self._failure is not None:
            raise self._failure
        arrived, now_ns = [], time.monotonic_ns()
        while self._inbox and self._inbox[0].at_ns <= now_ns:
            arrived.append(self._inbox.popleft())
        return arrived

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bell.close()
        self._thread.join()
        self._ear.close()

    def _run(self) -> None:
        channel = self._channel
        try:
            while True:
                rung = channel.attend(WATCH_EVERY_MS, self._ear.fileno())
                if rung and not self._ear.recv(4096):
                    return
                self._note_changes()
                while self._questions:
                    channel.ask_about(*self._questions.popleft())
                if self._outbox:
                    self._send(*self._outbox.popleft())
                self.task_planner.send()
                self._serve_operator()
                if channel.lost_at is not None:
                    self._watch()
                    self.longest_outage_s = max(self.longest_outage_s, time.monotonic() - channel.lost_at)
                    if self.longest_outage_s > self._reconnect_s:
                        raise EngineError(f"{channel.trouble} It did not come back in {self._reconnect_s:g} s.")
        except EngineError as error:
            self._failure = error
        except Exception as error:
            known = isinstance(error, InputError | wire.WireError)
            self._failure = EngineError(str(error) if known else f"The link failed: {error!r}")
        finally:
            channel.close()

    def _note_changes(self) -> None:
        welcome = self._welcome
        before = self._noted or welcome
        if welcome.fingerprint != before.fingerprint:
            is_swap = before.fingerprint in welcome.replaces
            if not is_swap and not self._policy_may_change:
                raise EngineError("The engine came back with other weights or options.")
            if is_swap:
                self._events.write("swap", checkpoint=welcome.fingerprint, replaced=before.fingerprint)
        self._noted = welcome
        trouble = self.trouble
        if trouble is None and not self._is_connected:
            self._events.write(
                "connected", robot=self.name, server=self._server, policy=welcome.name, checkpoint=welcome.fingerprint
            )
        elif trouble is not None and self._is_connected:
            self._events.write("disconnected", reason=trouble)
        self._is_connected = trouble is None

    def _serve_operator(self) -> None:
        channel = self._channel
        if self._reporter is None or wire.FLEET not in self._welcome.features:
            return
        while self._receipts:
            order, refusal = self._receipts.popleft()
            channel.send(wire.Receipt(channel.session, order.order_id, self._reporter(), refusal))
        report = self._reporter()
        if self._reported is None or _is_news(report, self._reported):
            self._reported = report
            channel.report(report)
        if self._views and channel.lost_at is None:
            pictures = self._views.popleft()
            jpegs = [zmq.Frame(to_thumbnail(self._resized(picture, camera))) for camera, picture in pictures.items()]
            channel.send(wire.View(channel.session, tuple(pictures)), jpegs)

    def _send(self, ask: wire.Ask, pictures: list[zmq.Frame]) -> None:
        began_ns = time.monotonic_ns()
        if ask.jpeg or self._resizing is not None:
            named = zip(cycle(ask.cameras), pictures, strict=False)
            pictures = [self._for_sending(picture, camera, ask.jpeg) for camera, picture in named]
        self._channel.send(ask, pictures)
        self._sent = ask.request.request_id, began_ns, time.monotonic_ns()

    def _for_sending(self, picture: zmq.Frame, camera: str, as_jpeg: bool) -> zmq.Frame:
        """This runs on the I/O thread, so resizing and compressing take no time from a tick."""
        image = self._resized(picture, camera)
        return zmq.Frame(to_jpeg(image) if as_jpeg else image, copy=True)

    def _resized(self, picture: zmq.Frame, camera: str) -> Image:
        image = from_raw(picture.buffer, camera, self.cameras[camera])
        return image if self._resizing is None else resize(image, self.spec.cameras[camera], self._resizing)

    def _on_piece(self, piece: ActionChunk) -> None:
        now_ns = time.monotonic_ns()
        if piece.final and piece.fault is None:
            self._busy_ns.append(piece.queue_ns + piece.engine_ns)
        self._inbox.append(Arrival(piece, now_ns + self.added_delay_ns))
        if self._sent is not None and self._sent[0] == piece.request_id:
            (_, began_ns, sent_ns), self._sent = self._sent, None
            self.stages_ns = {
                "encode": sent_ns - began_ns,
                "network": max(now_ns - sent_ns - piece.queue_ns - piece.engine_ns, 0),
                "queue": piece.queue_ns,
                "engine": piece.engine_ns,
            }


def served_policies(
    server: str, keys: str | Path | None = None, insecure: bool = False, wait: bool = False
) -> dict[str, PolicySpec]:
    """For a simulator, or a robot's frames, that are made to suit the policy."""
    address = Address.parse(server, "tcp")
    channel = Channel(address, keys_for(address, keys, insecure, engine=False), None, lambda _: None, waits=wait)
    with contextlib.closing(channel):
        return dict(_await(channel, lambda: channel.catalogue).policies)


def _await(channel: Channel, answer: Callable[[], Answer | None]) -> Answer:
    began = connected_at = time.monotonic()
    said = None
    while (given := answer()) is None:
        now = time.monotonic()
        connected_at = now if channel.connected else connected_at  # a referral may come after a long wait
        if channel.waits:
            if channel.trouble != said and now - began > 1:
                said = channel.trouble
                logging.getLogger(__name__).warning("Waiting for the engine. %s", printable(said))
        elif now - began > FIRST_SILENCE_S or now - connected_at > CONNECT_S:
            raise EngineError(f"{channel.trouble} Start one with `vla serve`, or check the address.")
        channel.attend(WATCH_EVERY_MS // 5)
    return given


def _is_news(report: wire.Report, last: wire.Report) -> bool:
    if report.clock_ns - last.clock_ns >= REPORT_EVERY_NS:
        return True
    return (report.state, report.reason, report.task, report.goal) != (last.state, last.reason, last.task, last.goal)


def _check_request_size(welcome: wire.Welcome, jpeg: bool) -> None:
    """Before anything moves. How large a JPEG will be cannot be known."""
    observations = 1 + welcome.policy.history_ticks
    size = observations * sum(3 * height * width for height, width in welcome.policy.cameras.values())
    if observations > wire.MAX_OBSERVATIONS:
        raise InputError(f"The policy reads {observations} observations, and a request holds {wire.MAX_OBSERVATIONS}.")
    if not jpeg and size > welcome.max_message_bytes:
        raise InputError(
            f"A request's pictures would take {size} bytes, and the limit is {welcome.max_message_bytes}. "
            "Use smaller pictures, or --frames jpeg with `vla serve`."
        )


def _fits(image: Image | None, shape: tuple[int, int]) -> bool:
    return image is not None and image.dtype == np.uint8 and image.shape == (*shape, 3)
