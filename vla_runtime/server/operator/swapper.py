"""Swaps a served policy: prepares the new one beside it, then has the loop change over. It runs on the HTTP thread."""

import asyncio
import gc
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from vla_runtime.common.collector import collect_frozen
from vla_runtime.common.compatibility import changes_between, replan_ticks
from vla_runtime.common.exclusive import Serving, beside_engine
from vla_runtime.config import EngineOptions
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.engine.replacement import Trial, load_replacement, swap_options, warm_replacement
from vla_runtime.errors import DecodeError, InputError, named
from vla_runtime.server.api.errors import ApiError
from vla_runtime.server.gateways.gateway import Gateway
from vla_runtime.server.loop import Loop
from vla_runtime.server.zeromq import Server

Result = TypeVar("Result")
COLLECTION_S = 0.6  # A full collection takes half of this at most.


@dataclass(frozen=True, kw_only=True)
class Swap:
    policy: str
    ref: str
    by: str
    began: float


class Swapper:
    def __init__(
        self,
        server: Server,
        loop: Loop,
        wake: Callable[[], None],
        options: Mapping[str, EngineOptions],
        gateways: Sequence[Gateway[Any]],
    ) -> None:
        self.options = dict(options)  # By the policy's name, with the reference that it has now.
        self.current: Swap | None = None
        self._server = server
        self._loop = loop
        self._wake = wake
        self._gateways = gateways
        self._loader: threading.Thread | None = None
        self._prepared: PolicyRunner | None = None
        self._loaded_with = EngineOptions()  # The prepared one's.

    @property
    def is_prepared(self) -> bool:
        return self._prepared is not None

    async def prepare(self, policy: str, ref: str, by: str, same_spec: bool = False) -> str | None:
        """Gives the new fingerprint. `commit` or `abandon` must follow, unless it raises."""
        if policy not in self.options:
            message = f"The engine has no policy {policy[:200]!r}. It has: {', '.join(self.options)}."
            raise ApiError(404, message, code="unknown_policy")
        if self.current is not None:
            raise ApiError(409, "Another swap is still loading. Try again when it has ended.", code="swap_in_progress")
        self.current = Swap(policy=policy, ref=ref, by=by, began=time.monotonic())
        self._server.events.write("swap_ordered", policy=policy, ref=ref, by=by)
        loaded = Future[PolicyRunner]()
        # A load cannot be interrupted, and must not keep the server from ending, so it is no executor's.
        arguments = self.current, same_spec, loaded, self._loader
        self._loader = threading.Thread(target=self._load, args=arguments, name="vla-swap", daemon=True)
        self._loader.start()
        self._prepared = await self._awaited(loaded)
        return self._prepared.fingerprint

    async def commit(self) -> dict[str, Any]:
        swap = self.current
        if swap is None or self._prepared is None:
            raise ApiError(409, "No swap is prepared.")
        served = self._server.fleet.policies[swap.policy]
        old = weakref.ref(served.runner.policy)
        changed = self._loop.replace_policy(swap.policy, self._prepared)
        self._wake()
        try:
            await self._awaited(changed)
        finally:
            if self.current is swap:  # It has not been abandoned.
                outcome = self._record(swap)
                self.current = None
                self._prepared = None
                self._free(old)
        return outcome

    def abandon(self, reason: str) -> None:
        if (swap := self.current) is not None:
            self._server.events.write("swap_failed", policy=swap.policy, ref=swap.ref, by=swap.by, reason=reason)
        self.current = None
        self._prepared = None

    def _record(self, swap: Swap) -> dict[str, Any]:
        served = self._server.fleet.policies[swap.policy]
        self.options[swap.policy] = self._loaded_with
        outcome = {
            "policy": swap.policy,
            "ref": self._loaded_with.policy,
            "checkpoint": served.runner.fingerprint,
            "replaced": served.replaced[-1],
            "seconds": round(time.monotonic() - swap.began, 1),
        }
        self._server.events.write("swap", **outcome, by=swap.by)
        return outcome

    def _free(self, policy: weakref.ref[Any]) -> None:
        """A policy may hold cycles, and the one that the server began with is frozen, where no collection looks.

        If a robot could run out of actions meanwhile, that one is left until a later swap needs its memory.
        """
        gc.collect()
        specs = [client.welcome.policy for client in list(self._server.reception.clients.values())]
        reserves_s = [(spec.chunk_steps - replan_ticks(spec)) / spec.rate_hz for spec in specs]
        if policy() is not None and all(seconds > COLLECTION_S for seconds in reserves_s):
            collect_frozen()

    def _load(
        self, swap: Swap, same_spec: bool, loaded: Future[PolicyRunner], earlier: threading.Thread | None
    ) -> None:
        if earlier is not None:  # A swap that was called off may still be loading.
            earlier.join()
        if loaded.cancelled():
            return
        try:
            with beside_engine(Serving(self._loop.step_lock, self._loop.robots_wait)):
                self._loaded_with = swap_options(self.options[swap.policy], swap.ref)
                runner = load_replacement(self._loaded_with)
                self._check(swap.policy, runner, same_spec)
        except Exception as error:  # Whatever a checkpoint does to its loader, the old policy goes on.
            known = isinstance(error, InputError | DecodeError)
            with suppress(InvalidStateError):
                loaded.set_exception(InputError(str(error) if known else f"Its load failed ({named(error)})."))
        else:
            with suppress(InvalidStateError):  # The operator has left.
                loaded.set_result(runner)

    def _check(self, name: str, runner: PolicyRunner, same_spec: bool) -> None:
        fleet = self._server.fleet
        served = fleet.policies[name]
        if same_spec and (changes := changes_between(served.runner.spec, runner.spec)):
            raise InputError(f"Replicas cannot follow a change of {changes}. Restart the server.")
        for gateway in self._gateways:
            gateway.check_replacement(name, served.runner.policy, runner.policy)
        trials = [
            Trial(
                client.label,
                client.hello.robot,
                replace(request, observation=replace(request.observation, task=client.task)),
            )
            for client in self._server.reception.sessions_on(name, runner)
            if (request := client.request) is not None and client.fault is None
        ]
        warm_replacement(runner, trials)
        fleet.check_load(served, runner)

    async def _awaited(self, work: Future[Result]) -> Result:
        try:
            return await asyncio.wrap_future(work)
        except InputError as error:
            self.abandon(str(error))
            raise ApiError(
                409, f"The swap failed, and the old policy keeps serving. {error}", code="swap_failed"
            ) from None
        except asyncio.CancelledError:
            # A change-over that has begun cannot be withdrawn, and ends within one batch.
            if work.cancel() or self._prepared is None or work.exception() is not None:
                self.abandon("Whoever ordered it did not wait for it.")
            raise
