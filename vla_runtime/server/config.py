"""What a server is started with, from keywords and a TOML file. Needs no torch, so that a mistake shows at once."""

import logging
import os
from dataclasses import asdict, dataclass, field, fields
from functools import reduce
from pathlib import Path
from typing import Any

from vla_runtime.common import tables
from vla_runtime.config import MAX_ROBOTS, Batching, EngineOptions, ModelOptions
from vla_runtime.errors import InputError
from vla_runtime.server.gateways.config import GatewayConfig, GrootConfig, OpenpiConfig

PATH_OPTIONS = {"dataset", "backbone", "tokenizer", "action_tokenizer", "statistics"}  # of policies
GATEWAYS = OpenpiConfig.name, GrootConfig.name
ROBOT_OPTIONS = {"bind", "keys", "max_robots", "policy_options", "operator_key", "event_log", *GATEWAYS}


@dataclass(frozen=True, kw_only=True)
class ServedConfig(ModelOptions):
    ref: str


@dataclass(frozen=True, kw_only=True)
class PolicyConfig(ServedConfig):
    policy_options: dict[str, Any] = field(default_factory=dict)
    draft: str | None = None

    @property
    def engine_options(self) -> EngineOptions:
        options = asdict(self)
        return EngineOptions(policy=options.pop("ref"), **options)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ServedConfig):
    draft: str = "lookup"
    kv_cache_mb: float | None = None
    disable_speculation_above: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        Batching(kv_cache_mb=self.kv_cache_mb, disable_speculation_above=self.disable_speculation_above)


@dataclass(frozen=True, kw_only=True)
class ServeConfig:
    policies: dict[str, PolicyConfig] = field(default_factory=dict)
    models: dict[str, ModelConfig] = field(default_factory=dict)
    bind: str = "127.0.0.1:5570"
    keys: str | None = None
    http: str | None = None
    api_key: str | None = None
    operator_key: str | None = None
    event_log: str | None = None
    insecure: bool = False
    max_robots: int | None = None
    max_queue: int = 256
    text_share: float = 0.1
    threads: int | None = None
    stuck_after_s: float | None = None
    openpi: OpenpiConfig | None = None
    groot: GrootConfig | None = None
    replicas: int | None = None
    ray_address: str | None = None

    def __post_init__(self) -> None:
        for name, most in (("max_robots", MAX_ROBOTS), ("max_queue", 65_536), ("threads", 1024), ("replicas", 256)):
            if (value := getattr(self, name)) is not None and not 1 <= value <= most:
                raise InputError(f"{name} must be from 1 to {most}, not {value}.")
        if not 0 < self.text_share <= 0.9:
            raise InputError(f"text_share must be above 0 and at most 0.9, not {self.text_share}.")
        if self.stuck_after_s is not None and self.stuck_after_s < 1:  # An idle loop turns only twice a second.
            raise InputError(f"stuck_after_s must be at least 1, not {self.stuck_after_s}.")
        if self.ray_address is not None and self.replicas is None:
            raise InputError("ray_address needs --replicas.")
        for gateway in self.gateways:
            if self.replicas is not None:
                raise InputError(f"{gateway.name} cannot go with --replicas: its clients cannot be referred to one.")
            if gateway.policy not in self.policies and (gateway.policy is not None or len(self.policies) > 1):
                names = ", ".join(self.policies)
                raise InputError(f"{gateway.name}.policy, in the --config file, must name one of: {names}.")

    @property
    def gateways(self) -> list[GatewayConfig]:
        return [gateway for gateway in (self.openpi, self.groot) if gateway is not None]


def make_config(file: str | Path | None, given: dict[str, Any]) -> ServeConfig:
    """A keyword wins over the file. A model's key at the top of the file is the default for all its models."""
    table = {} if file is None else tables.read_toml(file)
    model_keys, policy_keys = ({own.name for own in fields(kind)} - {"ref"} for kind in (ModelConfig, PolicyConfig))
    known = [*(own.name for own in fields(ServeConfig)), *sorted(model_keys | policy_keys), "policy", "model"]
    tables.check_keys([*table, *given], known)
    for single in given.keys() & {"policy", "model"}:
        table.pop(single, None)
    if file is not None:
        _locate(table, file)
    merged = table | given
    for name in merged.keys() & GATEWAYS:  # an address stands for a table that holds only `bind`
        sides = (side.get(name, {}) for side in (table, given))
        merged[name] = tables.overlaid(*(one if isinstance(one, dict) else {"bind": one} for one in sides))
    if not any([*_refs(merged.get("policy")), *_refs(merged.get("model")), *map(merged.get, ("policies", "models"))]):
        merged["policy"] = "reference"
    if merged.get("model") or merged.get("models"):  # One drafter cannot suit both, so it is then the models'.
        policy_keys -= {"draft"}
    for single, group, shared in (("policy", "policies", policy_keys), ("model", "models", model_keys)):
        named = merged.get(group, {})
        if not isinstance(named, dict) or not all(isinstance(one, dict) for one in named.values()):
            raise InputError(f"{group} must hold a table for each name, as in [{group}.NAME].")
        named = dict(named)
        for ref in _refs(merged.pop(single, None)):
            _add(named, group, ref)
        defaults, overrides = ({key: side[key] for key in shared & side.keys()} for side in (table, given))
        merged[group] = {name: reduce(_overlaid, (defaults, one, overrides)) for name, one in named.items()}
    if not merged["models"] and (idle := sorted(merged.keys() & model_keys - policy_keys)):
        raise InputError(f"{idle[0]} is an option of a text model, and there is no --model.")
    if not merged["policies"] and (idle := sorted(merged.keys() & ROBOT_OPTIONS)):
        raise InputError(f"{idle[0]} is an option for robots, and there is no --policy.")
    return tables.build(ServeConfig, {key: merged[key] for key in merged if key not in model_keys | policy_keys})


def _refs(value: Any) -> list[Any]:
    """`policy` and `model` each hold one reference, or several."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def _add(named: dict[str, Any], group: str, ref: Any) -> None:
    """A table that has this name already keeps its settings, unless they are for another checkpoint."""
    name = str(ref)
    table = named.get(name, {})
    if not isinstance(table, dict):
        return  # The caller refuses it.
    if os.path.abspath(str(table.get("ref", name))) != os.path.abspath(name):  # noqa: PTH100 (It may be no path.)
        message = "[%s.%s] is not served: %s is also given as a reference, and takes its name. Rename the table."
        logging.getLogger(__name__).warning(message, group, name, name)
        table = {}
    named[name] = table | {"ref": ref}


def _overlaid(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """`portable` and `backend` are two ways to make one choice, so either one replaces both."""
    if "backend" in above or above.get("portable") is True:
        below = {key: value for key, value in below.items() if key not in ("portable", "backend")}
    merged: dict[str, Any] = tables.overlaid(below, above)
    return merged


def _locate(table: dict[str, Any], file: str | Path) -> None:
    """Finds the file's paths beside it. A policy or model is still served under its name as written."""
    holders = [table]
    for single, group in (("policy", "policies"), ("model", "models")):
        if isinstance(named := table.setdefault(group, {}), dict):
            for ref in _refs(table.pop(single, None)):
                _add(named, group, ref)
            holders += [one for one in named.values() if isinstance(one, dict)]
    for options in (holder.get("policy_options") for holder in holders):
        if isinstance(options, dict):
            options.update({key: tables.beside(file, options[key]) for key in options.keys() & PATH_OPTIONS})
    for holder in holders:
        holder.update({key: tables.beside(file, holder[key]) for key in holder.keys() & {"ref", "draft", "keys"}})
