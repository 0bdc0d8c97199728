"""Finds the environment that an id names."""

import difflib
import importlib
import inspect
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

import gymnasium
from gymnasium.envs import registration

from vla_envs.gym import known, lerobot, meta_world
from vla_envs.gym.axes import flat_box
from vla_envs.gym.packages import choose_gl, require
from vla_envs.gym.simulator import GymSimulator
from vla_envs.gym.traits import Maker, Settings, Traits, explained
from vla_runtime.common import plugins, tables
from vla_runtime.common.compatibility import MAX_RATE_HZ
from vla_runtime.contracts import PolicySpec, Simulator
from vla_runtime.errors import InputError

SETTINGS = "vla"
CONVEYOR_ID = "vla/Conveyor-v0"
SET_UPS = {"gym_pusht": known.pusht, "gym_aloha": known.aloha, "vla": known.conveyor}  # by namespace
KNOWN_IDS = (*known.TASKS, CONVEYOR_ID)
MAKE_OPTIONS = ("max_episode_steps", "disable_env_checker")  # gymnasium.make's own


def prepare(
    env: Any, options: Mapping[str, Any], mapping: Mapping[str, str]
) -> Callable[[PolicySpec | None], Simulator]:
    """`env` is an id, or an environment that is already made. Checks what it can without the policy."""
    own = dict(options)
    settings = _settings(own.pop(SETTINGS, {}))
    failed = f"Cannot make the environment {env if isinstance(env, str) else type(env).__name__!r}"
    with explained(failed):
        make = _find(env, own) if isinstance(env, str) else _ready(env)

    def fit(policy: PolicySpec | None) -> Simulator:
        with explained(failed):
            made, traits = make(policy)
        try:
            return GymSimulator(made, traits, settings, mapping, policy)
        except BaseException:
            made.close()
            raise

    return fit


def _settings(table: Any) -> Settings:
    if not isinstance(table, Mapping):
        raise InputError(f"{SETTINGS} is a table of options. Write them as --env-option {SETTINGS}.NAME=VALUE.")
    if isinstance(hold := table.get("hold"), list):
        table = {**table, "hold": ",".join(map(str, hold))}
    settings = tables.build(Settings, table, f"{SETTINGS}.")
    if settings.rate_hz is not None and not 0 < settings.rate_hz <= MAX_RATE_HZ:
        raise InputError(f"{SETTINGS}.rate_hz must be from 1 to {MAX_RATE_HZ}, not {settings.rate_hz}.")
    if settings.max_ticks is not None and settings.max_ticks < 1:
        raise InputError(f"{SETTINGS}.max_ticks must be 1 or more, not {settings.max_ticks}.")
    return settings


def _ready(env: Any) -> Maker:
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"A {type(env).__name__} is not a gymnasium.Env. Give one environment, not a vector of them.")
    flat_box(env.action_space)
    return lambda policy: (env, Traits())


def _find(env: str, options: dict[str, Any]) -> Maker:
    if env != CONVEYOR_ID:
        choose_gl()
    if env.lower().endswith(".json"):
        return lerobot.prepare_file(env, options)
    if env.startswith(lerobot.PREFIX) or env in lerobot.PACKAGES:
        return lerobot.prepare(env.removeprefix(lerobot.PREFIX), options, {})
    module, _, name = env.rpartition(":")
    if found := meta_world.ID.fullmatch(name):
        return meta_world.prepare(name, found[1] or "", options)
    spec = _registered(module, name)
    if spec.entry_point is None:
        raise InputError(f"{spec.id} is a vector of environments. Choose a single one.")
    creator = spec.entry_point if callable(spec.entry_point) else registration.load_env_creator(spec.entry_point)
    parameters = inspect.signature(creator).parameters
    if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        tables.check_keys(options, [*parameters, *MAKE_OPTIONS], of=f" for {spec.id}")
    if spec.id in KNOWN_IDS:
        return lambda policy: SET_UPS[str(spec.namespace)](spec.id, options, policy)
    metadata = getattr(creator, "metadata", None)
    if isinstance(metadata, dict) and "rgb_array" in metadata.get("render_modes", ()) and _draws(parameters):
        options = {"render_mode": "rgb_array", **options}
    return _ready(gymnasium.make(spec.id, **options))


def _draws(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return "render_mode" in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())


def _registered(module: str, name: str) -> registration.EnvSpec:
    """Imports what registers the id: `module` if there is one, else the package that its namespace names."""
    if name not in gymnasium.registry:
        name = next((full for full in KNOWN_IDS if full.endswith(f"/{name}")), name)
    namespace = name.rpartition("/")[0]
    plugins.search_working_folder()
    require(module or namespace)
    if name == CONVEYOR_ID:
        from vla_envs.conveyor.env import register  # brings MuJoCo

        register()
    elif module or (name not in gymnasium.registry and namespace.isidentifier() and find_spec(namespace)):
        importlib.import_module(module or namespace)
    versions = [spec for spec in gymnasium.registry.values() if name in (spec.id, spec.id.rpartition("-v")[0])]
    if versions:
        return max(versions, key=lambda spec: (spec.id == name, spec.version or 0))
    names = sorted(set(entry_points(group=plugins.GROUPS["env"]).names) - {"gymnasium"})
    ids = [*names, *KNOWN_IDS, "Meta-World/push-v3", *(lerobot.PREFIX + kind for kind in lerobot.PACKAGES)]
    spellings = {one.rpartition("/")[2].lower(): one for one in (*gymnasium.registry, *ids)}
    near = difflib.get_close_matches(name.rpartition("/")[2].lower(), spellings, 3, 0.7)
    hint = f" Did you mean {' or '.join(spellings[one] for one in near)}?" if near else ""
    raise InputError(
        f"Unknown env {name!r}.{hint}\nChoose {', '.join(names)}, a Gymnasium id (as module:Id-v0 if a module must "
        f"register it), {lerobot.PREFIX}TYPE or module:factory."
    )
