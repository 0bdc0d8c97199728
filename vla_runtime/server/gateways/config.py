"""Where a gateway listens, and how its clients' keys map onto the policy where that does not go without saying."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgpack

from vla_runtime.common import tables
from vla_runtime.common.addresses import Address
from vla_runtime.common.compatibility import MAX_RATE_HZ, check_task
from vla_runtime.contracts import PolicySpec
from vla_runtime.errors import InputError


@dataclass(frozen=True)
class Span:
    """Values `start` up to, and not including, `end`, as in GR00T's modality.json."""

    start: int
    end: int


@dataclass(frozen=True, kw_only=True)
class GatewayConfig:
    name, scheme = "", ""  # of its option and table; of its address

    bind: str
    policy: str | None = None  # It must be named if the engine serves several.
    task: str | None = None  # for clients that send none
    task_key: str | None = None  # The client's key that holds the task.
    rename_cameras: dict[str, str] = field(default_factory=dict)  # the client's key -> the policy's camera
    state: dict[str, Span] = field(default_factory=dict)  # the client's key -> its place in the policy's state
    rate_hz: int | None = None  # The robots' rate, for admission, if the checkpoint has none. It is 30 by default.
    # The steps that clients play of a chunk, which neither protocol says. Ticks are counted by it, so a wrong number
    # makes drafts worse, and changes which noise a sampling policy draws.
    replan_steps: int | None = None

    def __post_init__(self) -> None:
        Address.parse(self.bind, self.scheme)
        if self.task is not None:
            try:
                check_task(self.task)
            except InputError as error:
                raise InputError(f"{self.name}.task: {error}") from None
        for key, most in (("rate_hz", MAX_RATE_HZ), ("replan_steps", 10_000)):
            if (value := getattr(self, key)) is not None and not 1 <= value <= most:
                raise InputError(f"{self.name}.{key} must be from 1 to {most}, not {value}.")
        if len(set(self.rename_cameras.values())) < len(self.rename_cameras):
            raise InputError(f"{self.name}.rename_cameras gives two keys the same camera. Keep one.")

    @property
    def address(self) -> Address:
        return Address.parse(self.bind, self.scheme)

    def check(self, policy: PolicySpec) -> None:
        tables.check_keys(self.rename_cameras.values(), policy.cameras, of=f" for a camera in [{self.name}]")
        _check_spans(self.state, len(policy.state_names), f"{self.name}.state")
        if self.rate_hz and policy.rate_hz not in (0, self.rate_hz):
            raise InputError(f"{self.name}.rate_hz is {self.rate_hz}, and the policy runs at {policy.rate_hz} Hz.")


@dataclass(frozen=True, kw_only=True)
class OpenpiConfig(GatewayConfig):
    name, scheme = "openpi", "ws"

    bind: str = "127.0.0.1:8000"
    task_key: str = "prompt"
    reply_steps: int | None = None  # for clients that insist on a chunk's length
    metadata: dict[str, Any] = field(default_factory=dict)  # such as the reset_pose that ALOHA's client looks for

    def with_defaults(self, table: Mapping[str, Any]) -> "OpenpiConfig":
        """`table` has the keys of [openpi] that a policy sets for its own clients. The user's values win."""
        defaults = tables.build(OpenpiConfig, table, "openpi.")
        unset = {key: getattr(defaults, key) for key in table if getattr(self, key) in (None, {})}
        return replace(replace(self, **unset), metadata=defaults.metadata | self.metadata)

    def check(self, policy: PolicySpec) -> None:
        super().check(policy)
        if policy.history_ticks:
            raise InputError(
                f"The policy reads {policy.history_ticks} earlier observations, and openpi's clients send none. "
                "Use --groot, or `vla robot`."
            )
        if self.reply_steps is not None and not 1 <= self.reply_steps <= policy.chunk_steps:
            raise InputError(
                f"openpi.reply_steps must be from 1 to the policy's {policy.chunk_steps}, not {self.reply_steps}."
            )
        try:
            msgpack.packb(self.metadata)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"openpi.metadata may hold only text, numbers, lists and tables ({error}).") from None


@dataclass(frozen=True, kw_only=True)
class GrootConfig(GatewayConfig):
    name, scheme = "groot", "tcp"

    bind: str = "127.0.0.1:5555"
    actions: dict[str, Span] = field(default_factory=dict)  # the client's key -> its place in the policy's actions

    def check(self, policy: PolicySpec) -> None:
        super().check(policy)
        _check_spans(self.actions, len(policy.action_names), "groot.actions")


def _check_spans(spans: Mapping[str, Span], width: int, where: str) -> None:
    bounds = sorted((span.start, span.end) for span in spans.values())
    starts, ends = [start for start, _ in bounds], [end for _, end in bounds]
    if spans and ([*starts, width] != [0, *ends] or any(start >= end for start, end in bounds)):
        given = ", ".join(f"{start} to {end}" for start, end in bounds)
        raise InputError(f"{where} must cover the policy's {width} values, 0 to {width}, once each. It has {given}.")
