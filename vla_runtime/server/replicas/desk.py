"""The operator's routes at the front door: each is put to every replica, and their answers are joined."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from statistics import mean
from urllib.parse import quote

import httpx

from vla_runtime.cluster.replica import Status, Swapped
from vla_runtime.cluster.roster import Member, Roster
from vla_runtime.common.events import RECENT_EVENTS
from vla_runtime.protocol.fleet_client import ORDER_S
from vla_runtime.server.api.errors import ApiError
from vla_runtime.server.operator.routes import Json, unknown_robot

STATUS_S = 1.0  # A frozen replica must not freeze the page.
RELAY_S = 0.1  # A replica's deadline is so much earlier than ours, which leaves time for its answer.
COMMIT_S = 60.0
Replica = tuple[Member, Status]


class DoorDesk:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._is_swapping = False
        # A connection for each request: closing it is what tells the replica that the operator has left.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.AsyncClient(limits=limits, timeout=None, trust_env=False)

    async def status(self, with_frames: bool) -> Json:
        path = "/fleet?frames=1" if with_frames else "/fleet"
        answers = await self._of_all(lambda status: self._call(status, path, None, STATUS_S))
        heard = {member.number: answer for member, answer in answers.items() if not isinstance(answer, ApiError)}
        troubles = [f"Replica {number}: {answer['trouble']}" for number, answer in heard.items() if answer["trouble"]]
        troubles += [
            f"Replica {member.number} does not answer, so its robots are not shown."
            for member in self._roster.members
            if member.number not in heard
        ]
        events = [event | {"replica": number} for number, answer in heard.items() for event in answer["events"]]
        return {
            "robots": _each_once(
                _tagged(robot, number) for number, answer in heard.items() for robot in answer["robots"]
            ),
            "policies": [own | {"replica": number} for number, answer in heard.items() for own in answer["policies"]],
            "load": round(mean([answer["load"] for answer in heard.values()] or [0.0]), 3),
            "trouble": " ".join(troubles) or None,
            "events": sorted(events, key=lambda event: str(event["time"]))[-RECENT_EVENTS:],
        }

    async def order(self, name: str, action: str, texts: dict[str, str], by: str, deadline_s: float) -> Json:
        """Just after a failover two replicas list the robot, and only one can reach it."""
        replicas = [(member, status) for member, status in self._replicas() if name in status.names]
        body = {"by": by} | texts

        async def ask(member: Member, status: Status) -> Json:
            answer = await self._order(status, f"/fleet/robots/{quote(name, safe='')}/{action}", body, deadline_s)
            return _tagged(answer["robots"][0], member.number)

        # A robot that has only just come is not yet among a replica's names.
        asking = [asyncio.ensure_future(ask(*replica)) for replica in replicas or self._replicas()]
        errors = []
        try:
            for next_answer in asyncio.as_completed(asking):
                try:
                    return await next_answer
                except ApiError as error:
                    errors.append(error)
        finally:
            for one in asking:
                one.cancel()
        known = [error for error in errors if error.code != "unknown_robot"]
        if known:
            raise min(known, key=lambda error: error.status)
        raise unknown_robot(name, sorted({name for _, status in self._replicas() for name in status.names}))

    async def pause_all(self, by: str, deadline_s: float) -> Json:
        answers = await self._of_all(lambda status: self._order(status, "/fleet/pause", {"by": by}, deadline_s))
        robots = []
        not_paused = [
            {"id": f"replica {member.number}", "reason": "It is down, and its robots may be on their way to another."}
            for member in self._roster.members
            if member not in answers
        ]
        for member, answer in answers.items():
            if isinstance(answer, ApiError):
                not_paused.append({"id": f"replica {member.number}", "reason": str(answer)})
            else:
                robots += [_tagged(robot, member.number) for robot in answer["robots"]]
                not_paused += [_tagged(robot, member.number) for robot in answer["not_paused"]]
        paused = {robot["id"] for robot in robots}
        return {"robots": robots, "not_paused": [robot for robot in not_paused if robot["id"] not in paused]}

    async def swap(self, policy: str, ref: str, by: str) -> Json:
        if self._is_swapping:
            raise ApiError(409, "Another swap is still loading. Try again when it has ended.", code="swap_in_progress")
        self._is_swapping = True
        try:
            prepared = await self._prepare({"policy": policy, "ref": ref, "by": by})
        except BaseException:
            await asyncio.shield(self._abandon())
            raise
        return await asyncio.shield(self._commit(prepared, policy))

    async def _prepare(self, body: Json) -> list[Replica]:
        replicas = self._replicas()
        preparing = [asyncio.ensure_future(self._prepare_one(*replica, body)) for replica in replicas]
        try:
            checkpoints = set(await asyncio.gather(*preparing))
        finally:
            for one in preparing:
                one.cancel()
        if len(checkpoints) > 1:
            message = "The swap failed, and the old policy keeps serving. The nodes have different files at that path."
            raise ApiError(409, message, code="swap_failed")
        return replicas

    async def _prepare_one(self, member: Member, status: Status, body: Json) -> str:
        """A load may take any time, so it is given up only with the replica, whose node may vanish without a word."""
        call = asyncio.ensure_future(self._call(status, "/fleet/swap/prepare", body, None))
        try:
            while not (await asyncio.wait([call], timeout=STATUS_S))[0]:
                if member.status is None:
                    raise ApiError(503, f"Replica {member.number} was lost, so the old policy keeps serving.")
            return str(call.result()["checkpoint"])
        finally:
            call.cancel()

    async def _abandon(self) -> None:
        try:
            await self._of_all(lambda status: self._call(status, "/fleet/swap/abandon", {}, ORDER_S))
        finally:
            self._is_swapping = False

    async def _commit(self, replicas: list[Replica], policy: str) -> Json:
        """A replica that misses the change is restarted, and then loads the new policy."""
        answers = await self._of_all(lambda status: self._call(status, "/fleet/swap/commit", {}, COMMIT_S), replicas)
        changed = {member: answer for member, answer in answers.items() if not isinstance(answer, ApiError)}
        if not changed:
            await self._abandon()
            raise next(answer for answer in answers.values() if isinstance(answer, ApiError))
        outcome = next(iter(changed.values()))
        self._roster.note_swap(policy, Swapped(outcome["ref"], outcome["checkpoint"]), changed)
        self._is_swapping = False
        return outcome | {"replicas": len(changed)}

    def _replicas(self) -> list[Replica]:
        """One whose engine is stuck still has its robots, and can still be told to pause them."""
        replicas = [(member, status) for member in self._roster.members if (status := member.status) is not None]
        if not replicas:
            raise ApiError(503, "No replica is ready: they are loading or restarting.", code="not_ready")
        return replicas

    async def _of_all(
        self, ask: Callable[[Status], Awaitable[Json]], replicas: list[Replica] | None = None
    ) -> dict[Member, Json | ApiError]:
        async def caught(status: Status) -> Json | ApiError:
            try:
                return await ask(status)
            except ApiError as error:
                return error

        replicas = replicas or self._replicas()
        answers = await asyncio.gather(*(caught(status) for _, status in replicas))
        return {member: answer for (member, _), answer in zip(replicas, answers, strict=True)}

    async def _order(self, status: Status, path: str, body: Json, deadline_s: float) -> Json:
        clock_s = (await self._call(status, "/fleet/clock", None, deadline_s - time.monotonic()))["clock_s"]
        left_s = deadline_s - time.monotonic()
        return await self._call(status, path, body | {"expires_s": clock_s + left_s - RELAY_S}, left_s)

    async def _call(self, status: Status, path: str, body: Json | None, timeout_s: float | None) -> Json:
        headers = {"authorization": f"Bearer {status.api_key}"}
        try:
            async with asyncio.timeout(timeout_s):
                reply = await self._client.request(
                    "GET" if body is None else "POST", status.http + path, json=body, headers=headers
                )
            answer: Json = reply.json()
        except (httpx.HTTPError, TimeoutError, ValueError) as error:
            raise ApiError(504, "The replica did not answer in time.", code="unconfirmed") from error
        if reply.is_error and "not_paused" not in answer:
            raise ApiError(reply.status_code, answer["error"]["message"], code=answer["error"]["code"])
        return answer


def _tagged(robot: Json, replica: int) -> Json:
    """Each replica numbers its unnamed robots from 1."""
    label = robot["id"]
    return robot | {"id": f"#{replica}.{label[1:]}" if label.startswith("#") else label, "replica": replica}


def _each_once(robots: Iterable[Json]) -> list[Json]:
    """A robot that has failed over stays on its old replica's list for a few seconds."""
    by_id = {robot["id"]: robot for robot in sorted(robots, key=lambda robot: -robot["silence_s"])}
    return sorted(by_id.values(), key=lambda robot: (robot["name"] is None, robot["id"]))
