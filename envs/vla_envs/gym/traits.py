"""What an environment's spaces do not say, from what we know of it and from the user."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import gymnasium

from vla_runtime.contracts import Axis, Floats, PolicySpec
from vla_runtime.errors import InputError, named

Env: TypeAlias = gymnasium.Env[Any, Any]


@dataclass(frozen=True, kw_only=True)
class Traits:
    axes: tuple[Axis, ...] = ()  # none: from the action space, with guessed kinds
    state: str | None = None  # the key of the robot's own state
    state_names: tuple[str, ...] = ()  # of the values under that key
    positions: str | None = None  # what measures the axes, in their order, if the state does not
    task: str = "Complete the task."  # where neither the environment nor the user gives one
    expert: Callable[[], Floats] | None = None  # gives a scripted next action


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The user's `--env-option vla.NAME=VALUE`."""

    rate_hz: int | None = None
    hold: str | None = None  # one kind for all axes, or one for each with commas between
    positions: str | None = None
    clip: bool = True
    stretch: bool = False
    max_ticks: int | None = None


Maker: TypeAlias = Callable[[PolicySpec | None], tuple[Env, Traits]]


@contextmanager
def explained(failed: str) -> Iterator[None]:
    """An environment may refuse its options, or miss a library, with an exception of any class."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = named(error)
        needs_gl = any(word in cause for word in ("OpenGL", "EGL", "GLFW", "gladLoad", "MUJOCO_GL"))
        hint = " With no display, install libegl1 and set MUJOCO_GL=egl." if needs_gl else ""
        raise InputError(f"{failed} ({cause}).{hint}") from error
