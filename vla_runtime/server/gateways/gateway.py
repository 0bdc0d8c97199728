"""What the gateways share: a thread with an event loop, the key, and the way from a reading to its chunk."""

import asyncio
import hmac
import threading
from abc import ABC, abstractmethod
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Generic, Self, TypeVar

from vla_runtime.common.compatibility import changes_between
from vla_runtime.contracts import AnyPolicy
from vla_runtime.errors import EngineError, InputError
from vla_runtime.protocol.wire import WireError
from vla_runtime.server.gateways.config import GatewayConfig
from vla_runtime.server.gateways.mapping import KeyMap
from vla_runtime.server.gateways.sessions import Sessions
from vla_runtime.server.heartbeat import Heartbeat
from vla_runtime.server.zeromq import Server

SHUTDOWN_S = 2
Config = TypeVar("Config", bound=GatewayConfig)


class Gateway(ABC, Generic[Config]):
    """It listens once entered, and its clients wait until `open`. Leave it before the server."""

    POLICY_TRAITS: tuple[str, ...] = ()  # The policy's attributes that `_adopt` reads.
    endpoint: str

    def __init__(self, config: Config, api_key: str | None) -> None:
        self.config, self._api_key = config, api_key
        self._heartbeat: Heartbeat | None = None
        self._opened, self._closing = asyncio.Event(), asyncio.Event()

    def __enter__(self) -> Self:
        listening: Future[str] = Future()
        name = f"vla-{self.config.name}"
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run(listening)), name=name, daemon=True)
        self._thread.start()
        self.endpoint = listening.result()
        return self

    def __exit__(self, *_: object) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join(3 * SHUTDOWN_S)

    def attach(self, server: Server) -> None:
        """Once the server has its fleet."""
        self._name = self.config.policy or next(iter(server.fleet.policies))
        runner = server.fleet.policies[self._name].runner
        self._policy = runner.spec
        self._adopt(runner.policy)
        self.config.check(self._policy)
        self._keys = KeyMap(self.config, self._policy)
        self._sessions = Sessions(server.socket.context, self._name, self._policy, self.config)

    def check_replacement(self, name: str, old: AnyPolicy, new: AnyPolicy) -> None:
        """Its clients have been told of the old policy, and these protocols cannot tell them of another."""
        if name != self._name:
            return
        changes = [changes_between(old.spec, new.spec)]
        changes += [trait for trait in self.POLICY_TRAITS if getattr(old, trait, None) != getattr(new, trait, None)]
        if any(changes):
            listed = ", ".join(filter(None, changes))
            raise InputError(f"The {self.config.name} gateway cannot follow a change of {listed}. Restart the engine.")

    def open(self, heartbeat: Heartbeat | None = None) -> None:
        """Once the server is about to step: a client let in sooner would get a chunk for an old observation."""
        self._heartbeat = heartbeat
        self._loop.call_soon_threadsafe(self._opened.set)

    @abstractmethod
    def _listening(self) -> AbstractAsyncContextManager[str]:
        """Serves clients, and gives its endpoint."""

    def _adopt(self, policy: AnyPolicy) -> None:
        """Takes over what the policy knows about this protocol's clients."""

    def _trouble(self) -> str | None:
        """Why a health check fails, if it does."""
        if not self._opened.is_set():
            return "The server is not ready: it is loading."
        return None if self._heartbeat is None else self._heartbeat.trouble()

    def _accepts(self, key: object) -> bool:
        if self._api_key is None or not isinstance(key, str):
            return self._api_key is None
        return hmac.compare_digest(*(text.encode(errors="surrogateescape") for text in (key, self._api_key)))

    async def _run(self, listening: Future[str]) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            async with self._listening() as endpoint:
                listening.set_result(endpoint)
                keeper = asyncio.create_task(self._keep())
                await self._closing.wait()
            keeper.cancel()
        except Exception as error:
            if listening.done():
                raise
            listening.set_exception(error)

    async def _keep(self) -> None:
        await self._opened.wait()
        await self._sessions.keep()


def reason(error: Exception) -> str:
    """What a client is told. It is never a traceback."""
    worded = isinstance(error, InputError | EngineError | WireError)
    return (str(error) if worded else f"The request failed ({type(error).__name__}: {error}).")[:4000]
