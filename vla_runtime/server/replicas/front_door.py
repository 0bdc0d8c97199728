"""The front door for robots: answers a hello with the replica that has the most room. No chunk passes through it."""

import contextlib
import time
from collections import defaultdict
from typing import Any

import zmq

from vla_runtime.cluster.replica import Status
from vla_runtime.cluster.roster import DOUBT_S, Member, Roster
from vla_runtime.protocol import wire
from vla_runtime.protocol.keys import Keys
from vla_runtime.server.reception import name_is_taken, refusal_of_name, session_digest
from vla_runtime.server.zeromq import READING_S, caller_of

ARRIVAL_S = 2  # from a referral until the replica's own count surely has that robot


class Door:
    def __init__(self, socket: zmq.Socket[Any], roster: Roster, keys: Keys | None = None) -> None:
        self._socket, self._roster = socket, roster
        self._keys = keys
        self._arriving: dict[str, tuple[str, float]] = {}  # By name: the session's digest, and when it was referred.
        # By replica and session: when it was referred, and how many robots the replica had then.
        self._referred: dict[Member, dict[str, tuple[float, int]]] = defaultdict(dict)

    def step(self, timeout_ms: int) -> None:
        self._socket.poll(timeout_ms)
        began = time.monotonic()
        while self._socket.poll(0) and time.monotonic() < began + READING_S:
            peer, frame, *_ = self._socket.recv_multipart(copy=False)
            try:
                answer = self.answer(wire.decode(frame.buffer), caller_of(peer.bytes, frame).key)
            except wire.WireError as error:
                answer = wire.Refusal("version" if isinstance(error, wire.OtherVersion) else "malformed", str(error))
            with contextlib.suppress(zmq.Again):
                self._socket.send_multipart([peer, wire.encode(answer)], zmq.NOBLOCK)

    def answer(self, message: wire.Message, key: bytes | None = None) -> wire.Message:
        if isinstance(message, wire.Inquiry):
            return wire.Catalogue(self._roster.policies or {})
        if not isinstance(message, wire.Hello):
            return wire.Refusal("session", "This is the front door of replicas, and it keeps no session. Say hello.")
        if not message.follows:
            return wire.Refusal(
                "unfit", "This server has replicas, and this robot cannot be referred to one. Update its vla-runtime."
            )
        return refusal_of_name(message.name, key, self._keys) or self._claim_name(message) or self._refer(message)

    def _claim_name(self, hello: wire.Hello) -> wire.Refusal | None:
        """A robot that fails over keeps its session, and so its name."""
        if hello.name is None:
            return None
        now = time.monotonic()
        self._arriving = {name: claim for name, claim in self._arriving.items() if now - claim[1] <= ARRIVAL_S}
        holders = {status.names[hello.name] for _, status in self._roster.serving() if hello.name in status.names}
        if hello.name in self._arriving:
            holders.add(self._arriving[hello.name][0])
        if holders - {session_digest(hello)}:
            return name_is_taken(hello.name)
        self._arriving[hello.name] = session_digest(hello), now
        return None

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
