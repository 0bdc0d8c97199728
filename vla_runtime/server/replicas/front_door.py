"""The front door for robots: answers a hello with the replica that has the most room. No chunk passes through it."""

import contextlib
import time
from collections import defaultdict
from typing import Any

import zmq

from vla_runtime.cluster.replica import Status
from vla_runtime.cluster.roster import DOUBT_S, Member, Roster
from vla_runtime.protocol import wire
from vla_runtime.server.zeromq import READING_S

ARRIVAL_S = 2  # from a referral until the replica's own count surely has that robot


class Door:
    def __init__(self, socket: zmq.Socket[Any], roster: Roster) -> None:
        self._socket, self._roster = socket, roster
        # By replica and session: when it was referred, and how many robots the replica had then.
        self._referred: dict[Member, dict[str, tuple[float, int]]] = defaultdict(dict)

    def step(self, timeout_ms: int) -> None:
        self._socket.poll(timeout_ms)
        began = time.monotonic()
        while self._socket.poll(0) and time.monotonic() < began + READING_S:
            peer, frame, *_ = self._socket.recv_multipart()
            try:
                answer = self.answer(wire.decode(frame))
            except wire.WireError as error:
                answer = wire.Refusal("version" if isinstance(error, wire.OtherVersion) else "malformed", str(error))
            with contextlib.suppress(zmq.Again):
                self._socket.send_multipart([peer, wire.encode(answer)], zmq.NOBLOCK)

    def answer(self, message: wire.Message) -> wire.Message:
        if isinstance(message, wire.Inquiry):
            return wire.Catalogue(self._roster.policies or {})
        if not isinstance(message, wire.Hello):
            return wire.Refusal("session", "This is the front door of replicas, and it keeps no session. Say hello.")
        if not message.follows:
            return wire.Refusal(
                "unfit", "This server has replicas, and this robot cannot be referred to one. Update its vla-runtime."
            )
        return self._refer(message)

    def _refer(self, hello: wire.Hello) -> wire.Message:
        """Whether there is room is for the replica to say. If it refuses, the robot comes back with it in `tried`."""
        now, serving = time.monotonic(), self._roster.serving()
        for referred in self._referred.values():
            referred.pop(hello.session, None)
            while referred and now - referred[oldest := next(iter(referred))][0] > ARRIVAL_S:
                del referred[oldest]
        untried = [(one, own) for one, own in serving if own.referral and own.referral.replica not in hello.tried]
        if not untried:
            return wire.Refusal(
                "full",
                f"No replica took this robot: {len(serving)} of {len(self._roster.members)} are up, "
                "and those are full, or out of its reach. Stop another robot, or add replicas.",
            )
        member, status = min(untried, key=lambda pair: (pair[0].silence_s > DOUBT_S, self._fullness(*pair)))
        self._referred[member][hello.session] = now, status.robots
        assert status.referral is not None
        return status.referral

    def _fullness(self, member: Member, status: Status) -> float:
        """With one more robot, and those on their way: or a burst would all go to the one that was emptiest."""
        referred = self._referred[member]
        expected = next(iter(referred.values()))[1] + len(referred) if referred else 0
        return (max(status.robots, expected) + 1) / status.capacity
